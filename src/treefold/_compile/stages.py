"""Sort an operation's statements into what runs when, and decide what is kept in between.

Torch runs `before` on the weights. The steps then run `forward`. In backward they run `backward`
and add to the arguments' gradients in `scatter`. Last, torch runs `after` on many steps' rows at
once, which gives the weights' gradients by a few large products.
"""

from collections.abc import Callable, Iterable
from typing import Any

from treefold._compile.formulas import ADD
from treefold._compile.lowering import Lowering
from treefold._compile.rules import copy, loop
from treefold._compile.statements import Buffer, Eager, Loop, Statement, View, new_view, read_by
from treefold._compile.watch import MIXES_ROWS, Unfusable

WEIGHTS = 62
"""Among bits for the arguments, that of the weights."""


class Stages:
    def __init__(self, lowering: Lowering) -> None:
        self._lowering, weights = lowering, len(lowering.weights)
        self.weights, self.constants, self.drawn = (
            lowering.weights,
            lowering.constants,
            lowering.drawn,
        )
        self.arguments, self.weight_gradients = lowering.arguments, lowering.gradients[:weights]
        self.results = [self._result(slot, x) for slot, x in enumerate(lowering.results)]
        gradients = list(enumerate(lowering.gradients[weights:]))
        sums = [self._gradient(slot, x) for slot, x in gradients if x and x.buffer.tangents]
        ends = [x.buffer for x in self.weight_gradients if x]
        if any(x.level is not None for x in ends):
            raise Unfusable(MIXES_ROWS)

        forward = self._needed(self.results)
        made = {x.out.buffer for x in forward if not isinstance(x, Eager)}
        costly = {x for x in made if any(y.is_costly for y in x.writers)}
        late = [x for x in self._needed(ends, lambda x: x.level is not None) if type(x) is Eager]
        self.emitted = list(dict.fromkeys(y for x in late for y in self._emit(x, costly)))
        """What backward leaves for `after`."""
        backward = self._needed([*sums, *self.emitted], costly.__contains__)
        read = dict.fromkeys(y for x in backward for y in read_by(x))
        self.saved = [x for x in read if x in costly]
        """Forward keeps these. Backward computes all else again."""
        eager = [x for x in self._in_order([*forward, *backward, *late]) if isinstance(x, Eager)]
        self.before = [x for x in eager if not x.results[0].buffer.tangents]
        self.after = [x for x in eager if x.results[0].buffer.tangents]
        self.forward: list[Any] = [x for x in forward if not isinstance(x, Eager)]
        self.scatter: list[Any] = [x.writers[0] for x in sums]
        self.backward: list[Any] = [x for x in backward if x not in (*eager, *self.scatter)]
        if not set(self.after).isdisjoint(backward):
            raise Unfusable(MIXES_ROWS)

        self.reaches = [x.buffer.tangents if x else 0 for _, x in gradients]
        """For each argument, a bit for each result that sends it a gradient."""
        self.serves: dict[Statement, int] = dict.fromkeys(backward, 0)
        """For a statement of backward, a bit for each argument that needs it."""
        for bit, buffers in [(WEIGHTS, self.emitted), *[(x.slot, [x]) for x in sums]]:
            for statement in self._needed(buffers, costly.__contains__):
                self.serves[statement] |= 1 << bit
        self.teaches = 0
        """A bit for each result that sends a gradient to a weight."""
        for x in ends:
            self.teaches |= x.tangents

    def _result(self, slot: int, x: View) -> Buffer:
        out = new_view(x.dtype, x.shape, x.rows, 0)
        out.buffer.role, out.buffer.slot = "result", slot
        copy(self._lowering, out, x)
        return out.buffer

    def _gradient(self, slot: int, x: View) -> Buffer:
        out = new_view(x.dtype, x.shape, x.rows, 0)
        out.buffer.role, out.buffer.slot = "gradient", slot
        loop(self._lowering, out, "{0}", x, combine=ADD)
        return out.buffer

    def _emit(self, statement: Eager, costly: set[Buffer]) -> list[Buffer]:
        """Let it read only rows that backward makes, so that a dead result's can be zeroed."""
        copies: dict[View, View] = {}
        for x in statement.inputs:
            if x.rows is not None and x.axis is not None and x not in copies:
                is_made = x.buffer.writers and x.buffer.role == "own" and x.buffer not in costly
                is_even = x.shape[x.axis] in (1, x.buffer.size // max(x.strides[x.axis], 1))
                order = [x.axis, *(d for d in range(len(x.shape)) if d != x.axis)]
                copies[x] = x
                if not (is_made and is_even and x.buffer.level is not None):
                    rows = x.permuted(*order)
                    copy(self._lowering, new := new_view(x.dtype, rows.shape, x.rows, 0), rows)
                    copies[x] = new.permuted(*map(order.index, range(len(order))))

        def replaced(x: Any) -> Any:
            return (
                list(map(replaced, x))
                if type(x) is list
                else copies.get(x, x)
                if type(x) is View
                else x
            )

        statement.args, statement.inputs = (
            tuple(map(replaced, statement.args)),
            replaced(statement.inputs),
        )
        return [x.buffer for x in copies.values()]

    def _needed(
        self, buffers: Iterable[Buffer], is_given: Callable[[Buffer], bool] = lambda _: False
    ) -> list[Statement]:
        found: set[Statement] = set()
        stack = list(buffers)
        while stack:
            if not is_given(buffer := stack.pop()):
                for statement in set(buffer.writers) - found:
                    found.add(statement)
                    stack += read_by(statement)
        return self._in_order(found)

    def _in_order(self, statements: Iterable[Statement]) -> list[Statement]:
        chosen = set(statements)
        return [x for x in self._lowering.statements if x in chosen]

    @property
    def is_pure(self) -> bool:
        """Whether equal calls give equal results."""
        read = [y for x in self.forward if isinstance(x, Loop) for y in read_by(x)]
        return not self.drawn and all(x.role != "count" for x in read)
