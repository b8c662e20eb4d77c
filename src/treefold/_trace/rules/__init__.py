"""How each ATen operator runs on calls of different sizes.

A rule is called once, while code is traced, with the operator and tensors whose sizes are symbols.
It returns the results, or `NotImplemented` to leave the call to torch's decomposition. The simplest
rules just call other operators, as `_glu` in `reductions.py` does. The others add a node to the
trace, as this one would. It is only an example, and is not registered:

    from treefold._ragged.jagged import Jagged
    from treefold._ragged.sizes import Shapes
    from treefold._trace.graph import require
    from treefold._trace.rules.shapes import from_end
    from treefold._trace.rules.table import Aten, Operand, Single, emit_one, rule
    from treefold._trace.trace import per_call

    @rule("linalg_cross")
    def _cross(op: Aten, a: Tensor, b: Tensor, *, dim: int = -1) -> object:
        def run(op: Single, out: Shapes, a: Operand, b: Operand, dim: int) -> Jagged:
            a, b = per_call(a, out.count), per_call(b, out.count)
            return Jagged(out, op(a.rows, b.rows, dim=dim))

        if a.shape != b.shape:  # a branch on sizes leaves a guard
            return NotImplemented
        require(a.shape[dim] == 3)
        return emit_one(op, run, a.shape, a, b, dim=from_end(dim, a.dim()))

`emit_one` takes a function for one call, a `run` for many, the result's shape and the arguments.
At each step, `run` gets that function, the result's `Shapes` and the arguments of all the calls.
A tensor arrives as a `Jagged`, or as it is if the calls share it; `per_call` makes either a
`Jagged`. For results of different shapes, give `emit_each` of `_trace/graph.py` a list of shapes.
Its `run` gets a list of `Shapes`, and returns a list of `Jagged`s.

`_ragged/jagged.py` explains the two forms of a `Jagged`. Its `rows` serve if the operator leaves
the varying axes alone, as here, where `dim` is always 3 long. Otherwise use `padded()` and wrap the
result with a function of `padding.py`, or use an `Address` of `address.py`. Count dimensions from
the end, since both forms have one more in front. If `run` raises `Unsupported` of
`_trace/trace.py`, the calls run one at a time.

Put a new rule in one of the modules that are imported below, or add its module to them. After the
operator, it takes the parameters of the schema (`torch.ops.aten.linalg_cross.default._schema`).
Positional ones arrive with their defaults filled in, but keyword-only ones need defaults in the
rule. CONTRIBUTING.md has the other steps, and says how to compare the rule with a loop.
"""

from treefold._trace.rules import (  # noqa: F401 (importing a module registers its rules)
    attention,
    factories,
    indexing,
    losses,
    norms,
    pointwise,
    products,
    recurrent,
    reductions,
    views,
    windows,
)
from treefold._trace.rules.table import RULES

__all__ = ["RULES"]
