"""Find out, for all the paused examples at once, the numbers that their traced calls read.

Those numbers decide which trace holds for a call, and may be sizes of its results. So the example
waits for them, as for any read. Its call then goes on the tape like any other.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from treefold._eager.torch_recorder import TorchRecorder
from treefold._ir.pattern import Details, sizes_in
from treefold._ir.reason import Reason
from treefold._ir.rows import RowType
from treefold._ir.signature import Signature
from treefold._ops.traced import TracedKind
from treefold._ops.traces import Traces
from treefold._plan.plan import Output
from treefold._ragged.arrays import ints
from treefold._ragged.jagged import Jagged, as_jagged
from treefold._trace.trace import Prelude, Trace


class PreludeResult(NamedTuple):
    """What the preludes of a kind's traces have found for one call."""

    traces: Traces
    tried: int
    """How many traces there were to try."""
    reason: Reason
    """What to say if none of them holds."""
    trace: Trace | None = None
    """The one that holds, if any does."""
    numbers: Sequence[float] = ()
    decisions: Sequence[Tensor] = ()
    has_failed: bool = False
    """Whether a prelude raised an error, which one of the calls will raise when it runs alone."""

    def is_current(self, traces: Traces) -> bool:
        """Tell whether it still says all that these traces can about the call."""
        if self.trace:
            return self.trace in traces.reading
        return traces is self.traces and len(traces.reading) == self.tried


class _Request(NamedTuple):
    kind: TracedKind
    traces: Sequence[Trace]
    details: Details
    operands: Sequence[int]


def _prelude(trace: Trace) -> Prelude:
    assert trace.prelude is not None
    return trace.prelude


class Preludes:
    def __init__(self, recorder: TorchRecorder) -> None:
        self._recorder, self._executor = recorder, recorder.evaluator.executor

    @staticmethod
    def candidates(traces: Traces, details: Details) -> list[Trace]:
        """Return the traces that read values, and whose guards before that admit a call."""
        sizes = sizes_in(details)
        return [x for x in traces.reading if _prelude(x).reads[0].check(sizes) is not None]

    def read(
        self, kind: TracedKind, traces: Sequence[Trace], details: Details, operands: Sequence[int]
    ) -> PreludeResult:
        """Pause, and return what these traces' preludes find for a call."""
        needs = [x for i, x in enumerate(operands) if any(i in _prelude(y).needs for y in traces)]
        request = _Request(kind, traces, details, operands)
        return self._recorder.reader.together(self._answer, request, needs)

    def _answer(self, requests: list[_Request]) -> list[PreludeResult]:
        found: dict[int, PreludeResult] = {}
        for kind, trace in dict.fromkeys((x.kind, y) for x in requests for y in x.traces):
            asking = {
                place: x
                for place, x in enumerate(requests)
                if x.kind is kind and trace in x.traces and place not in found
            }
            if asking:
                found |= self._admitted(kind, trace, asking)
        return [found.get(place) or _nothing(x) for place, x in enumerate(requests)]

    def _admitted(
        self, kind: TracedKind, trace: Trace, asking: dict[int, _Request]
    ) -> dict[int, PreludeResult]:
        places, requests, prelude = list(asking), list(asking.values()), _prelude(trace)
        slots = range(len(requests[0].operands))
        arguments = [self._column(requests, i) if i in prelude.needs else None for i in slots]
        with suppress(Exception):
            if not (found := kind.admit(trace, arguments, [sizes_in(x.details) for x in requests])):
                return {}
            decisions, nothing = [x.unbind() for x in found.decisions], _nothing(requests[0])
            return {
                places[call]: nothing._replace(
                    trace=trace,
                    numbers=sizes[-len(prelude.reads) :],
                    decisions=[x[row] for x in decisions],
                )
                for row, (call, sizes) in enumerate(zip(found.calls, found.sizes, strict=True))
            }
        return {place: _nothing(x)._replace(has_failed=True) for place, x in asking.items()}

    def _column(self, requests: Sequence[_Request], slot: int) -> Jagged:
        first, *others = {x.details[slot] for x in requests}
        assert isinstance(first, RowType)
        output = Output(
            first.pattern if others else first, ints([x.operands[slot] for x in requests])
        )
        with torch.no_grad():
            return as_jagged(self._executor.read_column(output))

    def signature(
        self, kind: TracedKind, details: Details, operands: list[int], reading: PreludeResult
    ) -> Signature[TracedKind]:
        """Return the signature of a call that a trace holds for, and add to its operands."""
        assert reading.trace is not None
        recorder, first = self._recorder, len(operands)
        added = list(map(recorder.builder.constants.add, reading.decisions))
        operands += [value for _, value in added]
        details = *details[:first], *[x for x, _ in added], *details[first:], *reading.numbers
        if signature := kind.signatures.get(key := (*details, id(reading.trace))):
            return signature
        known = kind.traces.signature_for(kind, details, reading.trace)
        assert known is not None
        return recorder.signatures.add_known(kind, key, known)


def _nothing(request: _Request) -> PreludeResult:
    traces, reason = request.kind.traces, _prelude(request.traces[0]).reason
    return PreludeResult(traces, len(traces.reading), reason._replace(what="branches on a value"))
