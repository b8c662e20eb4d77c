"""Count how each trace is run, and go over to kernels for those that are run often.

A kernel takes as constants the sizes that have never changed, and as one variable those that have
always been equal. A step that departs from that runs in torch, and leads to a more general kernel.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from torch import Tensor

from treefold._compile.errors import Unfusable
from treefold._compile.timetable import Pending, Timetable
from treefold._compile.traces.code import Extent, Number, Real
from treefold._compile.traces.kernel import Operand
from treefold._compile.traces.segments import Segments, Step
from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Axis, Shapes
from treefold._trace.cost import Run
from treefold._trace.nodes import Values, inputs_of, places_in
from treefold._trace.trace import Trace

_MAX_VARIANTS = 8


class _Pattern:
    """What has held for all the steps so far: which numbers were equal, and which constant."""

    def __init__(
        self, numbers: Sequence[Any], learns: Sequence[bool], may_fix: Sequence[bool]
    ) -> None:
        self._constants = [
            x if fixes and type(x) is int else None
            for x, fixes in zip(numbers, may_fix, strict=True)
        ]
        self._firsts = [0 if fixes else i for i, fixes in enumerate(may_fix)]
        self._are_floats = [_is_float(x) for x in numbers]
        self.learns = list(learns)
        self.widen(numbers, learns)

    def widen(self, numbers: Sequence[Any], learns: Sequence[bool]) -> None:
        firsts = dict[tuple[int, Any], int]()
        self._firsts = [
            firsts.setdefault(x, i) for i, x in enumerate(zip(self._firsts, numbers, strict=True))
        ]
        self._constants = [
            x if x == y else None for x, y in zip(self._constants, numbers, strict=True)
        ]
        self.learns = [x or y for x, y in zip(self.learns, learns, strict=True)]
        pairs = list(enumerate(zip(self._firsts, self._constants, strict=True)))
        self._variables = [i for i, (first, x) in pairs if x is None and first == i]
        self._expected = itemgetter(
            *[first if x is None else len(pairs) + i for i, (first, x) in pairs], -1, -1
        )

    def variables(self, numbers: list[Any], learns: Sequence[bool]) -> tuple[Any, ...] | None:
        """Return the values of the variables in a step, or None if it departs from the pattern."""
        fits = self._expected([*numbers, *self._constants, None]) == (*numbers, None, None)
        if fits and (learns == self.learns or all(map(bool.__le__, learns, self.learns))):
            return tuple([numbers[i] for i in self._variables])
        return None

    def symbols(self) -> list[Number]:
        """Return each number as a kernel has it."""
        found = list[Number]()
        for first, x, is_float in zip(self._firsts, self._constants, self._are_floats, strict=True):
            variable = -1 if x is not None else self._variables.index(first)
            found.append(
                x if x is not None else Real(variable) if is_float else Extent(1, (variable,))
            )
        return found


def _is_float(x: object) -> bool:
    return type(x.longest if type(x) is Axis else x) is float


def name_of(trace: Trace) -> str:
    return f"the trace at {trace.nodes[0].line}"


class TraceTier:
    """One trace on its way from torch to compiled code. It holds no reference to the trace."""

    def __init__(
        self, trace: Trace, timetable: Timetable, refuse: Callable[[str, Exception], None]
    ) -> None:
        self._timetable, self._refuse = timetable, weakref.WeakMethod(refuse)
        self._inputs = inputs_of(trace.nodes, trace.numbers)
        self._own = [x for x in self._inputs if x in trace.own]
        self._is_random = any(x.is_random for x in trace.nodes)
        self._pattern: _Pattern | None = None
        self._segments: Segments | None = None
        self._pending: Pending | None = None
        self._variants = self._steps = 0
        self._is_refused, self._lock = False, threading.RLock()

    def run(
        self,
        trace: Trace,
        values: Values,
        shapes: Sequence[Shapes],
        count: int,
        run: Run,
        kept: dict[object, Any],
    ) -> bool | None:
        """Run a step by kernels and return True, or else count it.

        The answer is then None if kernels are on their way, and False if there will be none.
        """
        if self._is_refused or (self._is_random and count == 1):  # whose draws follow its strides
            return False
        try:
            with self._lock:
                variables, segments = self._variables(trace, values), self._segments
        except Exception as error:
            self._is_refused = True
            if refuse := self._refuse():
                refuse(name_of(trace), error)
            return False
        if variables is None or segments is None:
            return None
        segments.run(Step(values, shapes, count, run, variables, kept))
        return True

    def _variables(self, trace: Trace, values: Values) -> tuple[Any, ...] | None:
        """Return the variables of a step if it has kernels, and else work towards those."""
        numbers = [values[place] for place in trace.numbers]
        for place in self._own:
            numbers += x.shapes.sizes if type(x := values[place]) is Jagged else x.shape
        learns = [values[place].requires_grad for place in self._inputs]
        if (pattern := self._pattern) is None:
            sizes = {place for shape in trace.shapes for place in places_in(shape)}
            may_fix = [x in sizes for x in trace.numbers] + [True] * (
                len(numbers) - len(trace.numbers)
            )
            pattern = self._pattern = _Pattern(numbers, learns, may_fix)
        if (variables := pattern.variables(numbers, learns)) is None:
            pattern.widen(numbers, learns)
            self._segments, self._pending, self._steps = None, None, 0
            variables = pattern.variables(numbers, learns)
        if self._segments is None:
            self._steps += 1
            if self._timetable.is_due(self._steps):
                self._start(trace, values, pattern)
        if self._segments and self._pending and (library := self._timetable.library(self._pending)):
            self._segments.load(library)
            self._pending = None
        if self._segments and self._segments.is_wrong:
            raise Unfusable("its compiled code gives other values than it does")
        return None if self._pending else variables

    def _start(self, trace: Trace, values: Values, pattern: _Pattern) -> None:
        self._variants += 1
        if self._variants > _MAX_VARIANTS:
            raise Unfusable("its sizes keep varying in new ways")
        symbols: Any = iter(pattern.symbols())
        numbers, given = {place: next(symbols) for place in trace.numbers}, dict[int, Operand]()
        for place, learns in zip(self._inputs, pattern.learns, strict=True):
            x: Tensor | Jagged = values[place]
            if place in trace.own:
                rank = x.shapes.rank if isinstance(x, Jagged) else x.dim()
                given[place] = Operand(
                    tuple([next(symbols) for _ in range(rank)]), x.dtype, "call", learns
                )
            else:
                given[place] = Operand(tuple(x.shape), x.dtype, "shared", learns)  # type: ignore[union-attr]
        segments = Segments(trace, given, numbers)
        if segments.segments:
            self._pending = self._timetable.start(segments.source, name_of(trace), segments.size)
        self._segments, self._is_refused = segments, not segments.segments
