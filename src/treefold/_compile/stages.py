"""Sort an operation's statements into what runs when, and decide what is kept in between.

Torch runs `before` on the weights. The steps then run `forward`. In backward they run `backward`
and add to the arguments' gradients in `scatter`. Last, torch runs `after` on many steps' rows at
once, which gives the weights' gradients by a few large products.
"""

from collections.abc import Callable, Iterable
from functools import reduce
from operator import or_

from treefold._compile.errors import MIXES_ROWS, Unfusable
from treefold._compile.formulas import ADD
from treefold._compile.lowering import Lowering
from treefold._compile.rules import copy, loop
from treefold._compile.statements import Buffer, Eager, Loop, Statement, View, dense_like, read_by
from treefold._plan.flow import states

WEIGHTS = 62
"""The bit that stands for the weights, in a mask with a bit for each argument."""


class Stages:
    def __init__(self, lowering: Lowering) -> None:
        self._lowering, weights = lowering, len(lowering.weights)
        self.weights, self.constants = lowering.weights, lowering.constants
        self.drawn, self.weight_gradients = lowering.drawn, lowering.gradients[:weights]
        self.results = [self._output(slot, x, False) for slot, x in enumerate(lowering.results)]
        gradients = list(enumerate(lowering.gradients[weights:]))
        sums = [self._output(slot, x, True) for slot, x in gradients if x and x.buffer.tangents]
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
        self.forward = [x for x in forward if not isinstance(x, Eager)]
        self.scatter = [y for x in sums for y in x.writers if isinstance(y, Loop)]
        self.backward = [x for x in backward if not (isinstance(x, Eager) or x in self.scatter)]
        if not set(self.after).isdisjoint(backward):
            raise Unfusable(MIXES_ROWS)

        self.reaches = [x.buffer.tangents if x else 0 for _, x in gradients]
        """For each argument, a bit for each result that sends it a gradient."""
        self.serves: dict[Statement, int] = dict.fromkeys(backward, 0)
        """For a statement of backward, a bit for each argument that needs it."""
        for bit, buffers in [(WEIGHTS, self.emitted), *[(x.slot, [x]) for x in sums]]:
            for statement in self._needed(buffers, costly.__contains__):
                self.serves[statement] |= 1 << bit
        self.teaches = reduce(or_, [x.tangents for x in ends], 0)
        """A bit for each result that sends a gradient to a weight."""
        bits = [*self.reaches, *(x.tangents for x in ends)]
        self.states = states(
            [{i for i, x in enumerate(bits) if x >> slot & 1} for slot in range(len(self.results))]
        )

    def _output(self, slot: int, x: View, is_gradient: bool) -> Buffer:
        """Copy `x` to a result, or add it to an argument's gradient."""
        out = dense_like(x, 0)
        out.buffer.role, out.buffer.slot = "gradient" if is_gradient else "result", slot
        loop(self._lowering, out, "{0}", x, combine=ADD if is_gradient else "")
        return out.buffer

    def _emit(self, statement: Eager, costly: set[Buffer]) -> list[Buffer]:
        """Make a statement read only rows that backward writes and can zero. Return those."""
        copies: dict[View, View] = {}
        for x in statement.inputs:
            if x.rows is not None and x.axis is not None and x not in copies:
                is_made = x.buffer.writers and x.buffer.role == "own" and x.buffer not in costly
                is_even = x.shape[x.axis] in (1, x.buffer.size // max(x.strides[x.axis], 1))
                order = [x.axis, *(d for d in range(len(x.shape)) if d != x.axis)]
                copies[x] = x
                if not (is_made and is_even and x.buffer.level is not None):
                    rows = x.permuted(*order)
                    copy(self._lowering, new := dense_like(rows, 0), rows)
                    copies[x] = new.permuted(*map(order.index, range(len(order))))

        def replaced(x: object) -> object:
            if type(x) is list:
                return list(map(replaced, x))
            return copies.get(x, x) if type(x) is View else x

        statement.args = tuple(map(replaced, statement.args))
        statement.inputs = [copies.get(x, x) for x in statement.inputs]
        return [x.buffer for x in copies.values()]

    def _needed(
        self, buffers: Iterable[Buffer], is_given: Callable[[Buffer], bool] = lambda _: False
    ) -> list[Statement]:
        """Return the statements that compute the buffers from those that are given."""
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
