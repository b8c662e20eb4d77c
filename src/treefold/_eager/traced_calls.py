"""Record a call of a whole function as one call, by its trace, or say why that cannot be done.

The caller then runs the function's own Python instead, and its torch calls are recorded one by one.
"""

from collections.abc import Hashable, Sequence
from enum import Enum
from itertools import count
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from treefold._eager.preludes import PreludeResult, Preludes
from treefold._eager.torch_recorder import TorchRecorder
from treefold._ir.containers import leaves, map_leaves
from treefold._ir.pattern import Details
from treefold._ir.reason import Cause, Reason
from treefold._ir.signature import Signature
from treefold._journal import current, note
from treefold._ops.objects import Flattened, are_flat
from treefold._ops.target import Marked, Target
from treefold._ops.traced import MAX_BRANCHES, TracedKind
from treefold._ops.traces import Version
from treefold._record.pending import Pending
from treefold._record.recorder import SplitCall
from treefold._state.effects import Refused
from treefold._torch.calls import Args, Kwargs
from treefold._torch.internals import without_function_modes
from treefold._torch.mode import current_mode
from treefold._trace.trace import Trace
from treefold._tuning import counts

_NOT_TRACED = "{} is not traced, since it {}. Its torch calls are recorded one by one"
_MAX_NOTED = 16  # calls that are not traced, which is enough for a warning


class Scope(Enum):
    """How long a reason not to trace a function is likely to hold."""

    CALL, BATCH, ALWAYS = range(3)


class Declined(NamedTuple):
    reason: Reason
    scope: Scope


class NotTraced(NamedTuple):
    """A journal entry: the Python of a function ran as the example's own."""

    name: str
    reason: Reason
    is_marked: bool = True


class Judge(Protocol):
    """Decides whether it pays to trace a function that nobody has marked."""

    def before_probe(self) -> Declined | None:
        """Count a try at tracing, or decline it."""

    def before_use(self, trace: Trace, kind: TracedKind, details: Details) -> Declined | None:
        """Decline a trace that is not worth using."""


class Callee(NamedTuple):
    """A function to trace. Calls with an equal `key` may share a step."""

    target: Target
    key: Hashable
    judge: Judge | None = None
    """None if the user has marked it."""


class _Again(NamedTuple):
    """The call must be split again, since something has been learned or the example has paused."""

    reading: PreludeResult | None = None


class TracedCalls:
    def __init__(self, recorder: TorchRecorder) -> None:
        self._recorder, self._builder = recorder, recorder.builder
        self._cache, self._preludes = recorder.signatures, Preludes(recorder)
        self._versions: dict[Hashable, Version] = {}  # the last one seen, by the callee's key
        self._outlined: set[Hashable] = set()  # the callees that have returned objects
        self.has_inlined = False
        """Whether the Python of a marked function has run as the example's own."""

    def marked(self, operation: Marked, args: Args, kwargs: Kwargs) -> object:
        """Record a call of a `td.traced` function, and return what it would."""
        found = self.call(Callee(operation._target, operation._key), args, kwargs)
        if type(found) is not Declined:
            return found
        recorder, self.has_inlined = self._recorder, True
        recorder.evaluator.executor.tally.inlined += 1
        if current.journal or recorder.not_in_steps.total() < _MAX_NOTED:
            name = recorder.namespace.title(operation._target)
            note(NotTraced(name, found.reason))
            recorder.not_in_steps[_NOT_TRACED.format(name, found.reason)] += 1
        return operation._call_directly(args, kwargs)

    def call(self, callee: Callee, args: Args, kwargs: Kwargs) -> object:
        """Record a call and return what it would, or else do nothing and return `Declined`."""
        counts.general_calls += 1
        self._recorder.evaluator.executor.tally.split_calls += 1
        found: object = _Again()
        while type(found) is _Again:
            try:
                found = self._try(callee, args, kwargs, found.reading)
            except Refused as refusal:
                return Declined(refusal.reason, Scope.ALWAYS)
        return found

    def _try(
        self, callee: Callee, args: Args, kwargs: Kwargs, reading: PreludeResult | None
    ) -> object:
        recorder, builder, (target, key, judge) = self._recorder, self._builder, callee
        flat = version = None
        is_flat = key not in self._outlined and are_flat(args) and are_flat(kwargs.values())
        if not (is_flat or recorder.weaving):
            version = self._versions.get(key) or self._cache.version_of(target)
            flat = version.flatten(args, kwargs)
            recorder.evaluator.executor.tally.flattened += len(flat.objects) + len(flat.leaves)
            args, kwargs = (flat.outline, *flat.leaves), {}
        if builder.has_stand_ins:
            args, kwargs = recorder.effects.settled((args, kwargs))
        splitter, first_new = recorder.splitter, builder.tape.values
        with recorder.placement.for_operation(target, (args, kwargs)), without_function_modes():
            pattern = splitter.for_one(target.function, args, kwargs, is_traced=True)
        operands, details, groups = splitter.operands, splitter.details, splitter.groups
        repeats = len(set(operands)) < len(operands)
        same = tuple(map(operands.index, operands)) if repeats else ()
        extra = (groups, same) if groups or same else ()
        kind = self._cache.traced(key, target, pattern, current_mode(), extra, judge is not None)
        self._versions[key] = kind.version
        found: object = kind.signatures.get(details)
        if version and version is not kind.version:
            found = _Again()
        elif repeats and recorder.weaving:  # a weave's signatures would not tell
            found = Declined(Reason(Cause.ARGUMENT, "is given one tensor twice"), Scope.CALL)
        elif found is None:
            found = self._signature(callee, kind, details, operands, groups, reading)
            if flat and flat.meets(kind.version.snapshot.reach.found):
                found = _Again()  # the probe has shown that the model holds one of those objects
        if type(found) is Signature:
            call = SplitCall(found, operands, (), args, kwargs)
            found = self._unfit(call, kind) or self._record(callee, call, flat, repeats)
        if type(found) in (Declined, _Again):  # and so the split's constants go unused
            builder.constants.take_back(first_new)
        return found

    def _signature(
        self,
        callee: Callee,
        kind: TracedKind,
        details: Details,
        operands: list[int],
        groups: Sequence[int],
        reading: PreludeResult | None,
    ) -> Signature[TracedKind] | Declined | _Again:
        """Find the signature of a call that is new on this tape, or whose trace reads values."""
        traces, judge, opened = kind.traces, callee.judge, len(kind.version.flatten.opened)
        if reading and not reading.is_current(traces):
            reading = None
        if reading and reading.trace:
            return self._preludes.signature(kind, details, operands, reading)
        known = None if kind.refusal else traces.recall(kind, details)
        if known is None and not (kind.refusal or traces.needs_outline):
            if not reading and (candidates := self._preludes.candidates(traces, details)):
                return self._read(callee, kind, candidates, details, operands)
            if reading and (reading.has_failed or traces.branches >= MAX_BRANCHES):
                return Declined(reading.reason, Scope.CALL)
            if judge and not kind.why_not_traced(details) and (declined := judge.before_probe()):
                return declined
            before = len(traces.reading)
            signature = self._cache.add_traced(kind, details, operands, groups)
            if len(traces.reading) > before or len(kind.version.flatten.opened) > opened:
                traces.branches += reading is not None
                return _Again()
        else:
            signature = self._cache.add_known(kind, details, known) if known else None
        if signature and judge and (declined := judge.before_use(signature.trace, kind, details)):
            del kind.signatures[details]
            return declined
        if traces.needs_outline and not (signature or kind.outline or self._recorder.weaving):
            self._outlined.add(callee.key)
            return _Again()
        return signature or _why_not(kind, details)

    def _read(
        self,
        callee: Callee,
        kind: TracedKind,
        traces: Sequence[Trace],
        details: Details,
        operands: list[int],
    ) -> Declined | _Again:
        """Wait for the numbers that a call reads, which tell whether one of these traces holds."""
        assert traces[0].prelude is not None
        if self._recorder.weaving:
            return Declined(traces[0].prelude.reason, Scope.BATCH)
        declined = callee.judge and callee.judge.before_use(traces[0], kind, details)
        return declined or _Again(self._preludes.read(kind, traces, details, operands))

    def _unfit(self, call: SplitCall, kind: TracedKind) -> Declined | None:
        """Decline a call whose tensors differ from the sample's in more than their types."""
        signature, is_tensor = call.signature, self._builder.constants.is_tensor
        if any(is_tensor(call.operands[slot]) for slot in signature.outcome.overwrites):
            return Declined(Reason(Cause.EFFECT, "writes to a real tensor"), Scope.CALL)
        if signature.trace.is_particular:
            held = kind.version.snapshot.reach.found
            given = [x for x in leaves((call.args, call.kwargs)) if isinstance(x, Tensor)]
            if what := signature.trace.tells_from_sample(given, held):
                return Declined(Reason(Cause.ARGUMENT, what), Scope.CALL)
        return None

    def _record(
        self, callee: Callee, call: SplitCall, flat: Flattened | None, repeats: bool
    ) -> object:
        recorder, (signature, operands, _, args, kwargs) = self._recorder, call
        trace: Trace = signature.trace
        is_simple = not (flat or kwargs or repeats or trace.groups or trace.prelude)
        if signature.is_plain and is_simple and not trace.is_particular:
            recorder.shortcuts.note(callee.key, signature, args)
        if recorder.is_usual(signature):
            result: Any = self._builder.record(signature, operands, ())
        else:
            result = recorder.effects.record(call)
        if trace.groups:
            places, as_ragged = count(), recorder.groups.as_ragged
            result = map_leaves(
                lambda x: (
                    as_ragged(x) if isinstance(x, Pending) and next(places) in trace.groups else x
                ),
                result,
            )
        return flat.apply(result[0], result[1:]) if flat else result


def _why_not(kind: TracedKind, details: Details) -> Declined:
    if (reason := kind.why_not_traced(details)) is None:  # its next call may have no effect
        return Declined(Reason(Cause.EFFECT, kind.effect or "returns objects"), Scope.CALL)
    is_lasting = reason is kind.traces.obstacle or reason.cause is Cause.MANY_KINDS
    return Declined(reason, Scope.ALWAYS if is_lasting else Scope.BATCH)
