"""Lower some of a trace's nodes, and sort their statements into forward and backward.

Forward keeps only what it gets from products with weights and from tables. Backward computes all
else again, just before its first use, which is cheaper than fetching it from memory.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch

from treefold._compile.errors import Unfusable
from treefold._compile.traces.code import (
    Area,
    Extent,
    Instruction,
    Lengths,
    Multiply,
    Number,
    Role,
    accesses_of,
    areas_read,
    learns,
    written,
)
from treefold._compile.traces.derivatives import Backward
from treefold._compile.traces.lazy import OPERATORS, Code, Derivative, Lazy, call
from treefold._compile.traces.operators import made, require_finite
from treefold._compile.traces.products import is_weight
from treefold._trace.nodes import Node, Ref, Refs, places_in
from treefold._trace.rules.padding import Exact

_MAX_RESULTS = 62  # which each have a bit


class Operand(NamedTuple):
    """What a kernel knows of a tensor that it is given."""

    shape: Lengths
    dtype: torch.dtype
    role: Role
    learns: bool


def _in_memory(code: Code, shape: Lengths, dtype: torch.dtype, role: Role) -> Lazy:
    """Return a tensor that lies as the rows of a `Jagged` do: with its variable sizes outermost."""
    order = sorted(range(len(shape)), key=lambda dim: not isinstance(shape[dim], Extent))
    x = code.new(shape, dtype, order)
    x.area.role = role
    return x


class Kernel:
    """The statements that compute some results from some operands, and their gradients."""

    def __init__(
        self, operands: Sequence[Operand], compute: Callable[[Code, list[Lazy]], Sequence[Lazy]]
    ) -> None:
        code, self.operands = Code(), operands
        given = [_in_memory(code, *x[:3]) for x in operands]
        for x, operand in zip(given, operands, strict=True):
            x.area.learns = operand.learns
        results = [
            _in_memory(code, x.shape, x.dtype, "call").assign(x) for x in compute(code, given)
        ]
        if len(results) > _MAX_RESULTS:
            raise Unfusable("it has too many results")
        self.inputs, self.results = [x.area for x in given], [x.area for x in results]
        self.shapes = [x.shape for x in results]
        tape, backward = code.tape[:], Backward(code)
        self.tangents = [
            Area(x.dtype, x.size, "call", tangents=1 << i) for i, x in enumerate(self.results)
        ]
        backward.gradients |= {
            x: y for x, y in zip(self.results, self.tangents, strict=True) if x.learns
        }
        backward.run(tape)
        self.gradients = [backward.gradients.get(x) for x in self.inputs]
        self.reaches = [x.tangents if x else 0 for x in self.gradients]
        """For each operand, a bit for each result that sends it a gradient."""
        forward, later = _statements(tape), _statements(code.tape[len(tape) :])
        self.saved: list[Area] = []
        self.backward = self._with_forward(_needed(later, filter(None, self.gradients)), forward)
        self.forward = _needed(forward, [*self.results, *self.saved, *code.checks])
        self.has_sums = any(
            isinstance(x, Multiply) or x.combine in ("sum", "running")
            for x in (*self.forward, *self.backward)
        )

    def _with_forward(
        self, backward: Sequence[Instruction], forward: Sequence[Instruction]
    ) -> list[Instruction]:
        """Put among backward's statements those of forward whose values it needs again."""
        writers, found = defaultdict[Area, list[Instruction]](list), list[Instruction]()
        for statement in forward:
            writers[written(statement)].append(statement)
        stack = list(reversed(backward))
        while stack:
            if (area := next((x for x in areas_read(stack[-1]) if x in writers), None)) is None:
                found.append(stack.pop())
            elif any(map(_is_worth_saving, own := writers.pop(area))):
                self.saved.append(area)
            else:
                stack += reversed(own)
        return found


def _statements(tape: Sequence[Instruction | Derivative]) -> list[Instruction]:
    return [x for x in tape if not isinstance(x, Derivative)]


def _needed(statements: Sequence[Instruction], ends: Iterable[Area]) -> list[Instruction]:
    live, found = set(ends), []
    for statement in reversed(statements):
        if written(statement) in live:
            live.update(areas_read(statement))
            found.append(statement)
    return found[::-1]


def _is_worth_saving(x: Instruction) -> bool:
    if isinstance(x, Multiply):
        return is_weight(x.y)
    return any(y.lookups and y.area and y.area.role == "shared" for y in accesses_of(x))


def run_nodes(
    code: Code,
    nodes: Sequence[Node],
    values: dict[int, Any],
    shapes: Sequence[Lengths],
    numbers: Mapping[int, Number],
) -> None:
    """Run nodes on lazy tensors, and add their results to `values`."""

    def bound(x: Any) -> Any:
        if type(x) is Ref:
            return numbers[x.place] if x.place in numbers else values[x.place]
        return list(map(bound, x)) if type(x) is Refs else x

    uses = Counter(place for node in nodes for place in places_in(node.args))
    for node in nodes:
        code.shapes = [shapes[place] for place in node.result_shapes]
        found = _lowered(code, node, list(map(bound, node.args)))
        results: list[Lazy] = [found] if isinstance(found, Lazy) else list(found)
        for place, x, shape, dtype in zip(
            node.results, results, code.shapes, node.dtypes, strict=True
        ):
            if (x.shape, x.dtype) != (shape, dtype):
                raise Unfusable(f"it calls {node.name} in a way whose result is not foreseen")
            own = x.detach() if learns(x.value) and not node.grad else x
            values[place] = own.simple() if uses[place] > 1 else own


def _lowered(code: Code, node: Node, args: list[Any]) -> Any:
    op = node.op
    if isinstance(op, Exact):
        return list(map(require_finite, args[0]))
    name = getattr(getattr(op, "overloadpacket", op), "__name__", "")
    if not any(isinstance(y, Lazy) for x in args for y in (x if type(x) is list else [x])):
        return made(name, code, node.dtypes[0], args)
    if name not in OPERATORS and isinstance(op, FunctionType | MethodType):
        return op(*args, **node.kwargs)
    return call(op, *args, **node.kwargs)
