"""Put the calls of marked operations onto one tape.

A call takes one way down. The `TapeSplitter` parts its arguments into operands and a pattern, the
`SignatureCache` finds its signature by that pattern, and the `TapeBuilder` puts it on the tape and
gives pending values. The `Evaluator` later sends the tape on to be planned and run.
"""

from collections import Counter
from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple, Protocol

from treefold._ir.containers import map_leaves
from treefold._ir.outcome import NeedsLoop
from treefold._ir.reason import Cause, Reason
from treefold._ir.structure import Structure
from treefold._ir.tape import Lengths
from treefold._ir.values import Setting
from treefold._journal import current, note
from treefold._ops.context import switched
from treefold._ops.kind import Recorded
from treefold._ops.namespace import Namespace
from treefold._ops.splitter import UnknownMembers, guess_members
from treefold._ops.target import Marked
from treefold._record.arguments import Regrouper, TapeSplitter
from treefold._record.builder import TapeBuilder
from treefold._record.evaluator import Evaluator
from treefold._record.pending import Pending
from treefold._record.placement import Placement
from treefold._record.signatures import SignatureCache
from treefold._record.thread_state import Outside
from treefold._record.weights import Weights
from treefold._run.blame import name_operation
from treefold._run.executor import Executor
from treefold._torch.calls import Args, Kwargs
from treefold._torch.internals import without_function_modes
from treefold._torch.mode import current_mode
from treefold._tuning import counts

_NOT_TRACED = "{} is not traced, since it {}. Its torch calls are recorded one by one"
_MAX_NOTED = 16  # calls that are not traced, which is enough for a warning


class NotTraced(NamedTuple):
    """A journal entry: the Python of a `td.traced` function ran as the example's own."""

    name: str
    reason: Reason


class Job(NamedTuple):
    """One batch on one model: where its names lead, where its values go, and its limit."""

    namespace: Namespace
    setting: Setting
    executor: Executor
    max_calls: int | None


class SplitCall(NamedTuple):
    """A call whose signature is known, with its arguments both split and as they were given."""

    signature: Recorded
    operands: list[int]
    lengths: Lengths
    args: Args
    kwargs: Kwargs


class EffectHandler(Protocol):
    """Does what a call does besides making new values. `_eager` has it."""

    def settled(self, root: object) -> Any:
        """Return arguments or results with a pending value for each deferred or adopted tensor."""

    def prepare_write(self, call: SplitCall) -> bool:
        """Get ready for a call that writes to an argument. Tell whether it must be split again."""

    def record(self, call: SplitCall) -> object:
        """Record a call for which `Recorder.is_usual` does not hold, and return what it would."""


class Recorder:
    """Records one batch, or one weave. `seeds` tells whether examples may seed a generator."""

    effects: EffectHandler

    def __init__(self, job: Job, weaving: bool, seeds: Callable[[], bool]) -> None:
        namespace, setting, executor, max_calls = job
        self.namespace, self.setting, self.weaving = namespace, setting, weaving
        builder = self.builder = TapeBuilder(setting, max_calls)
        self.outside, self.weights = Outside(), Weights(namespace, setting.device)
        self.evaluator = Evaluator(builder.tape, builder.constants, executor)
        self.placement = Placement(builder.constants, self.weights, weaving)
        self.signatures = SignatureCache(
            builder, namespace, self.outside, self.placement, self.evaluator.known, seeds
        )
        self.shortcuts, self.groups = self.signatures.shortcuts, Regrouper(builder, self.signatures)
        self.splitter = TapeSplitter(builder, self.weights, self.groups)
        self.not_in_steps = Counter[str]()
        """By its cause, each call of a marked function that ran as plain Python."""
        self.has_inlined = False
        """Whether the Python of a traced function has run as the example's own."""

    def is_usual(self, signature: Recorded) -> bool:
        """Tell whether a call only makes new values, and is surely in no `autograd.Function`."""
        return signature.is_plain and signature.kind.mode.grad >= self.outside.mode.grad

    def call(self, operation: Marked, args: Args, kwargs: Kwargs) -> object:
        """Record a call of a marked operation, and return what it would."""
        counts.general_calls += 1
        if self.builder.has_stand_ins:
            args, kwargs = self.effects.settled((args, kwargs))
        if operation._target.is_traced:
            return self._call_traced(operation, args, kwargs)
        try:
            with self.placement.for_operation(operation, (args, kwargs)):
                pattern = self._split(operation, args, kwargs)
        except Exception as error:
            name_operation(error, self.namespace.title(operation._target))
            raise
        operands, lengths = self.splitter.operands, self.splitter.lengths
        signature = self.signatures.batched(operation, pattern, operands, lengths)
        if signature.is_plain and args and not kwargs:
            self.shortcuts.note(operation, signature, args)
        if self.is_usual(signature):
            return self.builder.record(signature, operands, lengths)
        if signature.obstacle:
            cause = f"{signature.name} runs one call at a time, since it {signature.obstacle}"
            if self.weaving:
                raise NeedsLoop(cause)
            self.not_in_steps[cause] += 1
        call = SplitCall(signature, operands, lengths, args, kwargs)
        if signature.outcome.overwrites and self.effects.prepare_write(call):
            return self.call(operation, args, kwargs)
        return self.effects.record(call)

    def _split(self, operation: Marked, args: Args, kwargs: Kwargs) -> Structure:
        try:
            return self.splitter.for_batch(operation, args, kwargs)
        except UnknownMembers as error:
            with self.outside.entered(), switched(setting=self.setting):
                guess_members(error, operation, (args, kwargs), self.setting)
        return self._split(operation, args, kwargs)

    def _call_traced(self, operation: Marked, args: Args, kwargs: Kwargs) -> object:
        target, splitter, cache = operation._target, self.splitter, self.signatures
        constants, first_new = self.builder.constants, self.builder.tape.values
        with self.placement.for_operation(operation, (args, kwargs)), without_function_modes():
            pattern = splitter.for_one(target.function, args, kwargs, is_traced=True)
        operands, details, groups = splitter.operands, splitter.details, splitter.groups
        repeats = len(set(operands)) < len(operands)
        if repeats and self.weaving:  # a weave's signatures would not tell
            return self._inline(operation, args, kwargs, first_new)
        same = tuple(map(operands.index, operands)) if repeats else ()
        extra = (groups, same) if groups or same else ()
        kind = cache.traced(operation._key, target, pattern, current_mode(), extra)
        signature = kind.signatures.get(details)
        if signature is None and not kind.refusal:
            signature = cache.add_traced(kind, details, operands, groups)
        written = signature.outcome.overwrites if signature else ()
        if signature is None or any(constants.is_tensor(operands[slot]) for slot in written):
            if current.journal or self.not_in_steps.total() < _MAX_NOTED:
                reason = None if signature else kind.why_not_traced(details)
                effect = "writes to a real tensor" if signature else kind.effect
                note(entry := NotTraced(kind.name, reason or Reason(Cause.EFFECT, effect)))
                self.not_in_steps[_NOT_TRACED.format(*entry)] += 1
            return self._inline(operation, args, kwargs, first_new)
        ragged = signature.trace.groups
        if signature.is_plain and not (kwargs or ragged or repeats):
            self.shortcuts.note(operation, signature, args)
        if self.is_usual(signature):
            result = self.builder.record(signature, operands, ())
        else:
            result = self.effects.record(SplitCall(signature, operands, (), args, kwargs))
        if not ragged:
            return result
        places, as_ragged = count(), self.groups.as_ragged
        return map_leaves(
            lambda x: as_ragged(x) if isinstance(x, Pending) and next(places) in ragged else x,
            result,
        )

    def _inline(self, operation: Marked, args: Args, kwargs: Kwargs, first_new: int) -> object:
        """Run a traced function as the example's own code. The split's constants go unused."""
        self.builder.constants.take_back(first_new)
        self.has_inlined = True
        return operation._target.function(*args, **kwargs)
