"""The whole recorder: marked calls, pauses, and torch calls that act as they would in a loop."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from threading import get_ident
from types import FrameType
from typing import Any, Literal, Protocol, Self, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import Function

from treefold._eager.aliases import Aliases, held_values
from treefold._eager.classes import hiding_classes
from treefold._eager.deferred import make_deferred_calls
from treefold._eager.effects import Effects
from treefold._eager.functions import apply_function
from treefold._eager.leftovers import Overlapping, overlapping
from treefold._eager.saved import Saved
from treefold._eager.strides import Rehearsal, Strides
from treefold._eager.torch_calls import TorchCalls
from treefold._eager.torch_recorder import TorchRecorder
from treefold._eager.traced_calls import TracedCalls
from treefold._ir.containers import leaves
from treefold._ir.outcome import NeedsLoop
from treefold._ir.rows import RowType
from treefold._ops.context import context, switched
from treefold._pause.isolation import Isolation
from treefold._pause.reading import Ended, Reader
from treefold._pause.runner import Runner, Stop
from treefold._pause.sharing import Sharing
from treefold._plan.plan import Output
from treefold._record.advice import warn_if_slow
from treefold._record.builder import CALLS_PER_LEVEL
from treefold._record.evaluator import all_values_of
from treefold._record.pending import Example, Pending
from treefold._record.recorder import Job
from treefold._run.blame import name_example
from treefold._state.extensions import takes_tensors_in_cpp
from treefold._torch.applying import Apply, Interception
from treefold._torch.frames import profiled, users_line
from treefold._torch.graph import is_spoiled, next_node_number
from treefold._torch.internals import dispatch_mode_count, function_modes, inside_autograd_function
from treefold._torch.patches import script_patches
from treefold._tuning import counts

Result = TypeVar("Result")

_FEW_EXAMPLES = 4
_NOBODY = Example(Ended(torch.device("cpu")), -1)


class EagerRecorder(TorchRecorder):
    """Runs a batch's examples in a `with` block. Without an `isolation`, it makes a weave."""

    effects: Effects
    torch_calls: TorchCalls

    def __init__(self, job: Job, isolation: Isolation | None = None) -> None:
        weaving = isolation is None
        self.isolation = own = isolation or Isolation(Sharing(None))
        super().__init__(job, weaving, lambda: own.seeds)
        self.runner = Runner(self.builder.max_calls // CALLS_PER_LEVEL)
        self.reader = Reader(self, self.runner, own)
        self.examples: list[Example] = []
        self._overlapping: list[list[Pending]] = []
        self._first_node = next_node_number()
        job.executor.tally.recorders += 1
        self.unfollowed = ""
        """How the examples have given a pending value to code that cannot be followed, if so."""
        builder, rehearsal = self.builder, Rehearsal(self.outside, job.executor.device)
        self.aliases = aliases = Aliases(builder, Strides(builder, rehearsal), self._index_tensor)
        builder.constants.is_viewed = lambda value: aliases.owner(value) is not None
        self.evaluator.held = partial(held_values, builder, aliases)
        proxy = weakref.proxy(
            self
        )  # a cycle would keep a batch's tensors until the next collection
        self.effects = Effects(proxy, Saved(builder, aliases, rehearsal))
        self.traced_calls = TracedCalls(proxy)
        self.torch_calls, self._finished = TorchCalls(proxy, self.effects), False

    def _index_tensor(self, value: int) -> Tensor:
        known = self.builder.constants.find(value, on_host=True)
        x = self.builder.pending(RowType((), torch.int64), value)
        return self.reader.read(x) if known is None else known

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Open a block in which this thread's calls come to this recorder."""
        for patch in _PATCHES:
            patch.start(self)
        self.builder.dispatch_modes, self.reader.thread = dispatch_mode_count(), get_ident()
        self.builder.default_dtype = torch.get_default_dtype()
        try:
            testers = self.isolation.class_testers
            classes = hiding_classes(testers) if testers else nullcontext()
            is_watched = self.isolation.passes_tensors_to_cpp
            hook = profiled(self._on_event) if is_watched else nullcontext()
            with switched(recorder=self), self.torch_calls, classes, hook:
                yield
        finally:
            for patch in _PATCHES:
                patch.stop(self)
        self.effects.changes.require_current_reads()

    def _on_event(self, frame: FrameType, event: str, function: object) -> None:
        """Ask for a loop before C++ gets a pending value, which has no data and made-up sizes."""
        if event == "c_call" and takes_tensors_in_cpp(function):
            is_recorded = context.recorder is self and self.torch_calls in function_modes()
            if is_recorded and not inside_autograd_function():
                self.unfollowed = (
                    f"they call a C++ extension at {users_line()}. "
                    "Wrap it in torch.library.custom_op"
                )
                raise NeedsLoop(self.unfollowed)

    def run(
        self,
        function: Callable[[int], object],
        indices: Iterable[int],
        limit: int | None = None,
        after_round: Callable[[], None] = lambda: None,
    ) -> list[Any]:
        """Return `function(index)` for each example, with pending values. None if withdrawn."""
        errors: dict[int, Exception] = {}

        def run_one(example: Example) -> object:
            result, error = self._attempt(example, partial(function, example.index))
            if error is not None and error is self.evaluator.failure:  # which has its own example
                raise error
            # It is raised once the older examples have ended, which it may have needed to wait for.
            if error is not None and example.index not in self.isolation.withdrawn:
                name_example(error, example.index, self.evaluator.executor.examples)
                errors[example.index], example.errors = error, (error,)
                self.isolation.withdraw_from(example.index + 1)
            return result

        self.examples = [Example(self.reader, index) for index in indices]
        self.shortcuts.has_many_examples = len(self.examples) > _FEW_EXAMPLES
        with self.recording(), closing(self.runner) as runner:
            results = runner.start(run_one, self.examples, limit, self._enter)
            while runner.advance():
                self.reader.catch_up(self._compact)
                after_round()
        if not self.weaving:
            self.isolation.verify()
        if failed := errors.keys() - self.isolation.withdrawn:
            raise errors.pop(min(failed))
        for index, failure in self.isolation.failures.items():
            name_example(failure, index, self.evaluator.executor.examples)
            raise failure
        return results

    def _attempt(
        self, example: Example, function: Callable[[], object]
    ) -> tuple[object, Exception | None]:
        """Run one example, unless no more may start. Return its result and its error."""
        if not self.isolation.admit(example):
            return None, None
        self.evaluator.executor.tally.examples += 1
        try:
            result = self.settled(function())
        except Stop:
            return None, None
        except Exception as error:
            self._require_followed()
            return None, error
        else:
            self._require_followed()
            return result, None
        finally:
            self.isolation.end(example)

    def _require_followed(self) -> None:
        """Ask for a loop after such a call, whose error C++ or the example may have caught."""
        if self.unfollowed:
            raise NeedsLoop(self.unfollowed)

    def _enter(self, example: Example | None) -> None:
        self.isolation.switch(example)
        example = example or _NOBODY
        self.builder.example = self.splitter.example = example
        self.builder.constants.example = example.index

    def settled(self, result: Result) -> Result:
        """Return an example's result, with nothing in it or elsewhere still deferred."""
        if self.builder.has_stand_ins:
            make_deferred_calls(self.builder)
            result = self.effects.settled(result)
        return result

    def finish(self, outputs: Sequence[Output], extras: Sequence[Tensor]) -> list[Any]:
        """Run all calls, and return a tensor for each of `outputs` and then of `extras`."""
        self.signatures.require_unchanged_bulk()
        if withdrawn := self.isolation.withdrawn:
            self.evaluator.load_constants()
            remaining = [x.index for x in self.examples if x.index not in withdrawn]
            self.evaluator.compute_examples(remaining, (), later=outputs)
            self.evaluator.abandon_rest()
        if self.effects.changes.has_written:
            self._require_usable_graphs()
        warn_if_slow(self, self.examples, self.reader.alone)
        self.reader.true_places = {}
        has_sizes = (len(x.signatures) > 1 for x in self.signatures.kinds())
        frugal = not self.outside.mode.grad or any(has_sizes)
        kept = self.builder.in_use()
        self.effects.require_unwritten_arrays(x for y in outputs for x in y.values.tolist())
        self._overlapping = list(
            overlapping([x for x in kept if not x.example.errors], self.aliases)
        )
        self.evaluator.executor.extras = extras
        tensors = self.evaluator.finish(outputs, kept, last=frugal and not kept)
        self._finished = True
        return tensors

    def _require_usable_graphs(self) -> None:
        """Ask for a loop if a write has spoiled the graph behind a real tensor that calls use.

        Backward enters that even if those calls are dead, where a loop's would not raise.
        """
        self.evaluator.load_constants()
        roots = self.evaluator.executor.learning_constants
        if is_spoiled(roots, self._first_node) and self.isolation.may_take_back():
            raise NeedsLoop("they write to a tensor that autograd has saved")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """End the batch: values still in use get what they need, and others keep nothing alive."""
        device, self.reader.true_places = self.setting.device, {}
        ended = Ended(device, self.evaluator.executor if self._finished else None)
        kept, nothing = Example(ended, -1), Ended(device)
        for x in self.builder.in_use():
            x.example = x.example if x.example.errors else kept
        for values in self._overlapping if self._finished else ():
            own = Example(Overlapping(device, self.evaluator.executor), -1)
            for x in values:
                x.example = own
        self._overlapping = []
        for example in self.examples:
            example.source = nothing
        self.signatures.forget()
        del self.aliases._number, self.builder.constants.is_viewed  # which close cycles
        if self._finished:
            self.effects.writes.finish()

    def _compact(self) -> None:
        """Start the tape afresh from the values in use, if that is worth its copying."""
        if not self.builder.pins and self.evaluator.worth_compacting():
            counts.compactions += 1
            self.aliases.catch_up()
            self.effects.require_unwritten_arrays(all_values_of(self.builder.in_use()))
            self.aliases.renumber(self.evaluator.compact(self.builder.in_use()))
            for part in (self.signatures, self.builder.constants, self.weights):
                part.forget()
            self.effects.saved.forget()
            self.torch_calls.rows.forget()


class _Running(Protocol):
    recorder: EagerRecorder | Literal[False] | None


running = cast(_Running, context)
"""The thread's context, typed for the entry points through which examples reach their recorder."""


def apart() -> AbstractContextManager[None]:
    """Open a block that runs by itself, on real tensors, even if it is inside an example."""
    recorder = running.recorder
    return recorder.outside.entered() if recorder else nullcontext()


def _handle(function: type[Function], apply: Apply) -> Apply:
    recorder = running.recorder
    return partial(apply_function, recorder.effects, function, apply) if recorder else apply


def _before_script(arguments: object) -> None:
    """Keep pending values from TorchScript, which would see neither their sizes nor strides."""
    if recorder := running.recorder:
        cls = Tensor if recorder.builder.has_stand_ins else Pending
        if any(isinstance(x, cls) for x in leaves(arguments)):
            raise NeedsLoop(
                "a computed value goes to TorchScript that is not traced. Mark such a scripted "
                "function with td.batched"
            )


_PATCHES = Interception(_handle), *script_patches(_before_script)
