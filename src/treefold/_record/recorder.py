"""Put the calls of marked operations onto one tape.

A call takes one way down. The `TapeSplitter` parts its arguments into operands and a pattern, the
`SignatureCache` finds its signature by that pattern, and the `TapeBuilder` puts it on the tape and
gives pending values. The `Evaluator` later sends the tape on to be planned and run.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from treefold._ir.outcome import NeedsLoop
from treefold._ir.structure import Structure
from treefold._ir.tape import Lengths
from treefold._ir.values import Setting
from treefold._ops.context import switched
from treefold._ops.kind import Recorded
from treefold._ops.namespace import Namespace
from treefold._ops.splitter import UnknownMembers, guess_members
from treefold._ops.target import Marked
from treefold._record.arguments import Regrouper, TapeSplitter
from treefold._record.builder import TapeBuilder
from treefold._record.evaluator import Evaluator
from treefold._record.placement import Placement
from treefold._record.signatures import SignatureCache
from treefold._record.thread_state import Outside
from treefold._record.weights import Weights
from treefold._run.blame import name_operation
from treefold._run.executor import Executor
from treefold._torch.calls import Args, Kwargs
from treefold._tuning import counts


class Job(NamedTuple):
    """One batch on one model: where its names lead, where its values go, and its limit."""

    namespace: Namespace
    setting: Setting
    executor: Executor
    max_calls: int | None
    traces: bool = False
    """Whether code that nobody has marked may be traced."""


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
        namespace, setting, executor, max_calls, _ = job
        self.namespace, self.setting, self.weaving = namespace, setting, weaving
        builder = self.builder = TapeBuilder(setting, max_calls)
        self.outside, self.weights = Outside(), Weights(namespace, setting.device)
        self.evaluator = Evaluator(builder.tape, builder.constants, executor)
        self.placement = Placement(builder.constants, self.weights, weaving)
        self.signatures = SignatureCache(
            builder,
            namespace,
            self.outside,
            self.placement,
            self.evaluator.known,
            seeds,
            executor.tally,
        )
        self.shortcuts, self.groups = self.signatures.shortcuts, Regrouper(builder, self.signatures)
        self.splitter = TapeSplitter(builder, self.weights, self.groups)
        self.not_in_steps = Counter[str]()
        """By its cause, each call of a marked function that ran as plain Python."""

    def is_usual(self, signature: Recorded) -> bool:
        """Tell whether a call only makes new values, and is surely in no `autograd.Function`."""
        return signature.is_plain and signature.kind.mode.grad >= self.outside.mode.grad

    def call(self, operation: Marked, args: Args, kwargs: Kwargs) -> object:
        """Record a call of a `td.batched` operation, and return what it would."""
        counts.general_calls += 1
        if self.builder.has_stand_ins:
            args, kwargs = self.effects.settled((args, kwargs))
        try:
            with self.placement.for_operation(operation._target, (args, kwargs)):
                pattern = self._split(operation, args, kwargs)
        except Exception as error:
            name_operation(error, self.namespace.title(operation._target))
            raise
        operands, lengths = self.splitter.operands, self.splitter.lengths
        signature = self.signatures.batched(operation, pattern, operands, lengths)
        if signature.is_plain and args and not kwargs:
            self.shortcuts.note(operation._key, signature, args, operation)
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
