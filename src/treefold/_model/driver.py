"""Run a list of examples: side by side where that gives the loop's result, and else in a loop.

Nearly always one recorder takes them all. If some turn out to depend on each other, it finishes
those that it can. A few then run in a plain loop, and a new recorder tries the rest.
"""

import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

from torch.overrides import TorchFunctionMode

from treefold._auto.recorder import MODULE_CALLS, AutoRecorder
from treefold._device.asserts import is_late
from treefold._device.random_state import RandomState
from treefold._device.transfers import HOST
from treefold._eager.recorder import EagerRecorder
from treefold._ir.outcome import ChangedOutcome, NeedsLoop
from treefold._ir.values import Setting
from treefold._journal import note
from treefold._model.base import MAX_CALLS, ModelBase
from treefold._model.experience import is_hopeless
from treefold._model.results import Collect, Results, without_steps
from treefold._ops.context import switched
from treefold._pause.isolation import Arguments, Isolation
from treefold._record.builder import CALLS_PER_LEVEL, runaway
from treefold._record.recorder import Job
from treefold._run.blame import may_be_spurious, name_example
from treefold._torch.calls import Args, Kwargs
from treefold._torch.internals import ends_recomputing
from treefold._trace.trace import Sizes
from treefold._tuning import counts


class Looped(NamedTuple):
    """A journal entry: examples run as a plain loop, for this reason."""

    cause: str


class _GivenUp(BaseException):
    """The examples have cost far more than a loop so far, and can start again in one."""


class _Counter(TorchFunctionMode):
    """Stops an example that never ends."""

    def __init__(self, limit: int) -> None:
        self._limit, self.calls = limit, 0

    def count(self) -> None:
        self.calls += 1
        if self.calls > self._limit:
            raise runaway(self._limit)

    def __torch_function__(self, func: Any, _: object, args: Args = (), kwargs: Any = None) -> Any:
        self.count()
        return func(*args, **kwargs) if kwargs else func(*args)


def run_as_python(
    run: Callable[[int], object],
    indices: Sequence[int],
    total: int,
    setting: Setting,
    limit: int | None,
) -> list[object]:
    """Run some of a batch's examples one after another, each with at most `limit` calls.

    Counting torch calls would take a third more time. So unless the user has lowered the limit, it
    is on the calls of modules.
    """
    counter, returned = _Counter(limit := limit or sys.maxsize), list[object]()
    counts.looped_examples += len(indices)
    is_strict, depth = limit < MAX_CALLS, limit // CALLS_PER_LEVEL
    try:
        MODULE_CALLS.start(counter)
        with (
            switched(setting=setting, max_depth=depth, on_module_call=counter.count),
            counter if is_strict else nullcontext(),
        ):
            for index in indices:
                counter.calls = 0
                returned.append(run(index))
    except Exception as error:
        name_example(error, indices[len(returned)], total)
        raise
    finally:
        MODULE_CALLS.stop(counter)
    return returned


class Driver:
    """Runs one batch. `function` runs an example and `arguments` gives its own, by its index."""

    def __init__(
        self,
        model: ModelBase,
        job: Job,
        function: Callable[[int], object],
        arguments: Arguments,
        count: int,
    ) -> None:
        self._model, self._job, self.function, self.arguments = model, job, function, arguments
        self.count, self.setting, self._has_started = count, job.setting, False
        self.collect: Collect = model._collect
        self.sharing = model._sharing(job.namespace)
        self.sizes: Sequence[Sizes] = ()
        """The sizes of the examples, if they differ only in those."""
        self.keywords: Kwargs = {}
        self.recorder: EagerRecorder | None = None
        """The recorder that took all the examples, if any did."""
        self.random: RandomState | None = None
        self.may_give_up = False
        """Whether a loop may take over from a recorder that is losing badly to it."""
        self.has_only_drawn = False
        """Whether the batch has drawn since that state, and is known to have changed nothing."""

    def run(self) -> object:
        """Record as many examples together as can be, and return the batch's result."""
        waiting, returned = deque(range(self.count)), dict[int, object]()
        while waiting or not returned:
            if waiting and self.sharing.to_loop:
                index = waiting.popleft()
                note(Looped(self.sharing.cause))
                returned[index] = self.sharing.run_in_loop(partial(self._run_alone, index))
                continue
            found = self._record(waiting, is_whole=not returned)
            if self.recorder:
                return found
            returned |= found
            waiting = deque([index for index in waiting if index not in found])
        return self._joined([returned[index] for index in range(self.count)])

    def run_as_loop(self) -> Any:
        return self._joined([self._run_alone(index) for index in range(self.count)])

    def _joined(self, returned: list[object]) -> object:
        return without_steps(self.collect, self.setting, self._model._forms, returned)

    def _run_alone(self, index: int) -> object:
        if not self.sharing.has_loop:
            return self._record([index], is_whole=False)[index]
        self._has_started = True
        return run_as_python(self.function, [index], self.count, self.setting, self._job.max_calls)[
            0
        ]

    def _record(self, indices: Sequence[int], is_whole: bool) -> Any:
        """Return the batch's result if `is_whole` and all finish, or else results by index."""
        job, isolation = self._job, Isolation(self.sharing, self.arguments)
        if self._has_started:  # and so the model may have changed
            job = job._replace(namespace=self._model._namespace(), executor=job.executor.afresh())
        self._has_started = True
        try:
            isolation.prepare()
            with AutoRecorder(job, isolation) as recorder:
                recorder.sizes = self.sizes
                recorder.splitter.note_shared(self.keywords.values())
                found = self._finish(recorder, indices, is_whole)
            if self.recorder and self.random and self.random != RandomState.capture(HOST):
                self.has_only_drawn = isolation.has_left_no_trace()
            return found
        except _GivenUp:
            self.sharing.cause = "they share too little work"
            if not isolation.take_back():  # their `finally` blocks have run since it was asked
                raise NeedsLoop(self.sharing.cause) from None
        except NeedsLoop as signal:
            self.sharing.note_conflict(str(signal))
            if not ((self.sharing.has_loop or len(indices) > 1) and isolation.take_back()):
                raise
        except Exception as error:
            is_final = (
                isinstance(error, ChangedOutcome) or is_late(error) or ends_recomputing(error)
            )
            if is_final or not self.sharing.has_loop:
                raise
            # Code may fail just because its tensors are pending or batched. Calls also run after
            # the examples' own code, so a `try` has had no chance at this error, and code has run
            # that a loop would never have come to.
            is_unsure = isolation.catches or may_be_spurious(error, self.setting.device)
            if not ((is_unsure or isolation.has_seen_changes()) and isolation.take_back()):
                raise
            self.sharing.cause = f"they raise {type(error).__name__} when they are batched"
        finally:
            isolation.finish()
        self.sharing.to_loop += len(indices)
        return {}

    def _judge(self, isolation: Isolation) -> None:
        if self.may_give_up and is_hopeless(self._job.executor.tally):
            self.may_give_up = False
            if isolation.may_start_again_unseen():
                raise _GivenUp

    def _finish(self, recorder: EagerRecorder, indices: Sequence[int], is_whole: bool) -> object:
        judge = partial(self._judge, recorder.isolation)
        returned = recorder.run(self.function, indices, self._model._max_examples, judge)
        examples, tape = recorder.examples, recorder.builder.tape
        if withdrawn := recorder.isolation.withdrawn:
            returned = [x for i, x in zip(indices, returned, strict=True) if i not in withdrawn]
            examples = [x for x in examples if x.index not in withdrawn]
        maker = tape.maker if len(tape) else None
        results = Results(self.setting, self._model._forms, examples, maker)
        is_whole = is_whole and not withdrawn
        assemble = (self.collect if is_whole else Results.separate)(results, returned)
        del returned  # so that only values that the user keeps stay readable
        found = assemble(recorder.finish(results.outputs, results.extras))
        if not is_whole:
            return {example.index: x for example, x in zip(examples, found, strict=True)}
        self.recorder = recorder
        return found
