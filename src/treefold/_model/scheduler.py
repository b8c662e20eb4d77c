"""Continuous batching: examples start as others finish, and each gets its own result or error.

`stream` and `serve` give it examples and hand out the outcomes. It works only inside `advance`, so
in between, its thread has torch's usual state.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from functools import partial
from typing import NamedTuple, TypeVar

from treefold._auto.recorder import traced_where_it_pays
from treefold._eager.recorder import apart
from treefold._ir.outcome import ChangedOutcome, NeedsLoop
from treefold._ir.values import Setting
from treefold._model.base import ModelBase
from treefold._model.driver import Driver, run_as_python
from treefold._model.experience import Experience
from treefold._model.rounds import Rounds
from treefold._model.stepped_rounds import SteppedRounds
from treefold._model.woven import Unwoven, run_weaves
from treefold._ops.context import switched
from treefold._pause.isolation import Isolation
from treefold._record.recorder import Job
from treefold._record.thread_state import TorchState, restoring
from treefold._run.blame import rename_example
from treefold._run.tally import Tally
from treefold._torch.internals import outside_dynamo
from treefold._torch.settings import current_settings
from treefold._weave.weave import Invocation, Weave

_LOOPED_AT_ONCE = 16

Result = TypeVar("Result")
Outcomes = dict[int, object]
"""A result or a `Failure` for each of some examples, by its index."""


class Failure(NamedTuple):
    error: BaseException


class Scheduler:
    """Runs examples as they come: without gradients, but else in the state in which it was made.

    If it is `in_order`, no result is given before those of earlier examples are final. An earlier
    one may yet change state that they share, and the later one must then run again.
    """

    def __init__(self, model: ModelBase, max_examples: int, in_order: bool = False) -> None:
        if not (isinstance(max_examples, int) and max_examples > 0):
            raise ValueError(f"max_examples must be a positive integer, not {max_examples!r}")
        self._model, self.max_examples, self._in_order = model, max_examples, in_order
        with apart():
            state = TorchState.capture()
        self._state = state._replace(mode=state.mode._replace(grad=False))
        self._rounds: Rounds | None = None
        self._resting: Rounds | None = None  # the last ones, while no example is on the tape
        self._stepped = SteppedRounds(model, max_examples, self._learn)
        self._scratch: dict[object, object] = {}
        self._calls: dict[int, Invocation] = {}  # all that it was given, until they have an outcome
        self._waiting: set[int] = set()  # those that are to start, or to start again
        self._cancelled: set[int] = set()
        self._learning: tuple[Experience, Setting] | None = None  # as of the last rounds
        self._rounds_run = self._drained_until = 0  # on the tape, and until which none may start
        self._most = 0  # in progress on the tape at once, since its rounds were last judged
        self.held: Outcomes = {}
        """The outcomes that are not final yet."""

    def __len__(self) -> int:
        """Count the examples in progress."""
        return len(self._calls) - len(self.held)

    @property
    def room(self) -> int:
        """How many may start. None do while memory waits for those in progress to end."""
        if self._rounds and self._rounds.is_full():
            return 0
        return max(self.max_examples - len(self), 0)

    def advance(self, new: dict[int, Invocation]) -> Outcomes:
        """Take new examples, run one round, and return the outcomes of those that have ended."""
        return self._entered(partial(self._advance, new))

    def cancel(self, index: int) -> None:
        self._cancelled.add(index)
        if self._rounds:
            self._rounds.fail(index, CancelledError())

    def close(self) -> None:
        """Unwind the examples in progress. The scheduler can be used again."""
        if self._rounds or self._resting:
            self._entered(self._close)
        self._stepped.close()
        for known in (self._calls, self._waiting, self._cancelled, self.held):
            known.clear()

    def _entered(self, function: Callable[[], Result]) -> Result:
        def run() -> Result:
            state = self._state._replace(settings=current_settings())  # which all threads share
            with apart(), state.entered(), switched(scratch=self._scratch):
                return function()

        return outside_dynamo(partial(restoring, run, self._model._forget))

    def _close(self) -> None:
        rounds, self._rounds, self._resting = self._rounds or self._resting, None, None
        if rounds:
            rounds.__exit__()

    def _advance(self, new: dict[int, Invocation]) -> Outcomes:
        self._calls |= new
        woven = [i for i, (args, _) in new.items() if args and isinstance(args[0], Weave)]
        outcomes = self._each_alone_if_need_be(self._replay, woven)
        self._waiting |= new.keys() - outcomes.keys()
        outcomes |= dict.fromkeys(self._waiting & self._cancelled, Failure(CancelledError()))
        self._waiting -= self._cancelled
        is_idle = not (self._rounds or self._stepped.is_running)
        if self._waiting and is_idle and (sharing := self._model._sharing()).to_loop:
            self._waiting.remove(index := min(self._waiting))
            outcomes[index] = sharing.run_in_loop(partial(self._alone, index))
        elif self._stepped.is_running or (self._waiting and is_idle and self._may_step()):
            outcomes |= self._in_lockstep()
        elif self._waiting and is_idle and self._loop_is_faster():
            # Where each result is awaited by itself, none is to wait for another.
            for index in sorted(self._waiting)[: _LOOPED_AT_ONCE if self._in_order else 1]:
                self._waiting.remove(index)
                outcomes[index] = self._freely(index)
                if type(outcomes[index]) is Failure:
                    break
        elif self._waiting or self._rounds:
            outcomes |= self._side_by_side()
        for index in outcomes:
            del self._calls[index]
        self._cancelled &= self._calls.keys()
        if not self._calls:
            self._scratch.clear()
        return outcomes

    def _replay(self, indices: list[int]) -> Outcomes:
        """Run weaves. If any is out of date, none has an outcome, and their examples are to run."""
        model, examples = self._model, [self._calls[index].args for index in indices]
        kwargs = {name: x for index in indices for name, x in self._calls[index].kwargs.items()}
        found = run_weaves(model, model._job(examples, None), examples, kwargs, model._separate)
        if type(found) is not Unwoven:
            return dict(zip(indices, found, strict=True))
        self._calls.update(zip(indices, found.calls, strict=True))
        return {}

    def _alone(self, index: int) -> object:
        """Run an example that must not overlap with others, and return its outcome."""
        model, call = self._model, self._calls[index]
        try:
            run, job = call.of(model._function), model._job([call.args], None, may_fuse=False)
            driver = Driver(model, job, lambda _: run(), lambda _: call, 1)
            driver.collect = model._separate
            return driver.run_as_loop()[0]
        except Exception as error:
            return _failure(error, index)

    def _loop_is_faster(self) -> bool:
        if self._learning is None:  # earlier streams and batches may have shown it
            namespace, first = self._model._namespace(), self._calls[min(self._waiting)]
            self._learning = Experience.of(namespace), self._model._setting(namespace, [first.args])
        experience, setting = self._learning
        return self._model._may_loop(setting) and experience.says_to_loop(len(self._waiting))

    def _may_step(self) -> bool:
        """Tell whether to start in lockstep, which gets one try even if a loop beat the tape."""
        stepped = self._stepped
        return stepped.is_wanted and (stepped.is_untried or not self._loop_is_faster())

    def _in_lockstep(self) -> Outcomes:
        """Run one round in lockstep. If that fails, all the examples in progress start again."""
        cancelled = self._cancelled - self._waiting
        starting = sorted(self._waiting)[: self.max_examples] if self._stepped.is_open else []
        self._waiting.difference_update(starting)
        results = self._stepped.advance({i: self._calls[i] for i in starting}, cancelled)
        if results is None:
            self._waiting = self._calls.keys() - self.held.keys()
            return {}
        return results | dict.fromkeys(cancelled, Failure(CancelledError()))

    def _learn(self, job: Job, tally: Tally, most: int, has_drawn: bool = False) -> bool:
        """Add some rounds to the model's experience, and tell whether a loop is faster."""
        experience = Experience.of(job.namespace)
        experience.note(tally, most, job.setting.device, has_drawn)
        self._learning = experience, job.setting
        return experience.says_to_loop(most)

    def _freely(self, index: int) -> object:
        """Run an example in less time than batching it would take, and return its outcome."""
        assert self._learning is not None
        (experience, setting), model = self._learning, self._model
        experience.note_loop(len(self._waiting) + 1, 1)
        run = self._calls[index].of(model._function)
        try:
            return run_as_python(lambda _: run(), [0], 1, setting, model._max_calls)[0]
        except Exception as error:
            return _failure(error, index)

    def _judge(self, rounds: Rounds) -> None:
        """Add the latest rounds to the model's experience. If a loop is faster, start no more."""
        tally, self._most = rounds.evaluator.executor.tally, max(self._most, len(rounds.running))
        if rounds.running and tally.examples < len(rounds.running) + self.max_examples:
            return
        if self._model._may_loop(rounds.setting):
            most, has_drawn = self._most or tally.examples, rounds.has_drawn()
            rounds.isolation.is_closed |= self._learn(rounds.job, tally, most, has_drawn)
            self._stepped.note_tape(rounds, has_drawn)
            if self._stepped.is_wanted and self._rounds_run > 2 * self._drained_until:
                # Lockstep needs the tape to be empty, which a slow example may put off for long.
                self._drained_until = self._rounds_run + self._rounds_run // 4
        tally.clear()
        self._most = 0

    def _arguments(self, index: int) -> Iterable[object]:
        args, kwargs = self._calls[index]
        return *args, *kwargs.values()

    def _side_by_side(self) -> Outcomes:
        starting = sorted(self._waiting)[: self.max_examples]
        rounds = self._rounds = self._rounds or self._rounds_for(starting)
        isolation = rounds.isolation
        self._rounds_run += 1
        starting = (
            [] if isolation.is_closed or self._rounds_run <= self._drained_until else starting
        )
        self._waiting.difference_update(starting)
        try:
            rounds.resume()
            for _ in range(rounds.between_looks()):
                self.held |= self._round(rounds, starting)
                self._queue_withdrawn(isolation)
                starting = []
                if not rounds.running:
                    break
            rounds.verify()
            outcomes = self._final(rounds)
        except NeedsLoop as signal:
            return self._take_back(isolation, signal)
        self._judge(rounds)
        if not rounds.running:
            self._drained_until = min(self._drained_until, self._rounds_run)
            if rounds.rest():
                self._rounds, self._resting = None, rounds
            else:
                self._close()
        return outcomes

    def _rounds_for(self, indices: list[int]) -> Rounds:
        """Wake the last rounds for these examples, or else make new ones."""
        job = self._model._job([self._calls[i].args for i in indices], None)
        sharing = self._model._sharing(job.namespace)
        if (rounds := self._resting) and rounds.wake(job, sharing):
            self._resting = None
            return rounds
        self._close()
        return Rounds(job, Isolation(sharing, self._arguments, self._in_order))

    def _queue_withdrawn(self, isolation: Isolation) -> None:
        for index in isolation.withdrawn & self.held.keys():
            if error := isolation.failures.get(index):
                self.held[index] = _failure(error, index)
            else:
                del self.held[index]
                self._waiting.add(index)
                isolation.release(index)

    def _final(self, rounds: Rounds) -> Outcomes:
        """Take the outcomes that nothing can change any more."""
        if not rounds.isolation.may_release():
            return {}
        oldest = min(rounds.running, default=None) if self._in_order else None
        final = [index for index in self.held if oldest is None or index < oldest]
        for index in final:
            rounds.isolation.release(index)
        return {index: self.held.pop(index) for index in final}

    def _take_back(self, isolation: Isolation, signal: NeedsLoop) -> Outcomes:
        """Undo the examples that have started, to run them in a loop. Failing that, they fail."""
        started, sharing = self._calls.keys() - self._waiting, self._model._sharing()
        self._close()
        self.held.clear()
        sharing.note_conflict(str(signal))
        if not (isolation.take_back() and sharing.has_loop):
            return {index: _failure(signal.as_error(), index) for index in started}
        self._waiting |= started
        sharing.to_loop += len(started)
        return {}

    def _round(self, rounds: Rounds, starting: list[int]) -> Outcomes:
        function, running = traced_where_it_pays(self._model._function), rounds.running
        returned = rounds.record_round({i: self._calls[i].of(function) for i in starting})
        alive = [index for index, example in running.items() if not example.errors]
        computed = self._each_alone_if_need_be(partial(self._compute, rounds, returned), alive)
        for index, outcome in computed.items():
            if type(outcome) is Failure and isinstance(outcome.error, Exception):
                rounds.fail(index, outcome.error)
        rounds.retry_failed(self._cancelled)
        outcomes = {i: Failure(x[0]) if (x := running[i].errors) else computed[i] for i in returned}
        returned.clear()  # so that only values that the user keeps are in use
        if outcomes:
            rounds.end(outcomes)
        if running:
            rounds.finish_round()
        return outcomes

    def _compute(self, rounds: Rounds, returned: dict[int, object], indices: list[int]) -> Outcomes:
        """Run these examples' calls, and return the results of those that have ended."""
        if not (ended := [index for index in indices if index in returned]):
            rounds.evaluator.compute_examples(indices, ())
            return {}
        values, owners = [returned[i] for i in ended], [rounds.running[i] for i in ended]
        found = rounds.gather(self._model._separate, values, owners, indices)
        return dict(zip(ended, found, strict=True))

    def _each_alone_if_need_be(
        self, run: Callable[[list[int]], Outcomes], indices: list[int]
    ) -> Outcomes:
        """Run these examples together. If that raises, find the culprits by trying each half."""
        try:
            return run(indices) if indices else {}
        except Exception as error:
            if isinstance(error, ChangedOutcome):
                self._model._forget_outcomes()
            if len(indices) == 1:
                return {indices[0]: _failure(error, indices[0])}
        halves = indices[: len(indices) // 2], indices[len(indices) // 2 :]
        return {i: x for half in halves for i, x in self._each_alone_if_need_be(run, half).items()}


def _failure(error: Exception, index: int) -> Failure:
    rename_example(error, index)
    return Failure(error)
