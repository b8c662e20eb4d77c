"""How each ATen operator runs on calls of different sizes.

A rule is called once, while code is traced, with the operator and tensors whose sizes are symbols.
It returns the results, or `NotImplemented` to leave the call to torch's decomposition. The simplest
rules just call other operators, as `_glu` in `reductions.py` does. The others add a node:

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
Packed `rows` serve if the operator leaves the varying axes alone, as here, where `dim` is always 3
long. Otherwise use `padded` with `padding.py`, or an `Address`. If `run` raises `Unsupported`, the
calls run one at a time. Count dimensions from the end, since both forms have one more in front.

To add a rule, put it in one of the modules below, with the parameters of the operator's schema
(`torch.ops.aten.linalg_cross.default._schema`). Positional ones arrive with their defaults filled
in. Then compare it with a loop: `python tests/operators.py linalg.cross`.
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
