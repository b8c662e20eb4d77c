"""Continuous batching: examples start as others finish, and each gets its own result or error.

`stream` and `serve` give it examples and hand out the outcomes. It works only inside `advance`, so
in between, its thread has torch's usual state.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from treefold._eager.recorder import apart
from treefold._ir.outcome import ChangedOutcome, NeedsLoop, StaleOperation
from treefold._model.base import ModelBase
from treefold._model.results import Results
from treefold._model.rounds import Rounds
from treefold._model.stale import out_of_date, unwoven
from treefold._model.ways import run_alone, run_weaves
from treefold._ops.context import switched
from treefold._pause.isolation import Isolation
from treefold._record.pending import Pending
from treefold._record.thread_state import TorchState, restoring
from treefold._run.blame import rename_example
from treefold._run.executor import Executor
from treefold._torch.internals import outside_dynamo
from treefold._torch.settings import current_settings
from treefold._weave.weave import Invocation, Weave

Result = TypeVar("Result")


class Failure(NamedTuple):
    error: BaseException


class Scheduler:
    """It runs without gradients, and otherwise in the state in which it was made.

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
        self._scratch: dict[Any, Any] = {}
        self._calls: dict[int, Invocation] = {}  # all that it was given, until they have an outcome
        self._waiting: set[int] = set()  # those that are to start, or to start again
        self._cancelled: set[int] = set()
        self.held: dict[int, Any] = {}
        """The outcomes that are not final yet."""

    def __len__(self) -> int:
        """The examples in progress."""
        return len(self._calls) - len(self.held)

    @property
    def room(self) -> int:
        """How many may start. None do while memory waits for those in progress to end."""
        if self._rounds and self._rounds.is_full():
            return 0
        return max(self.max_examples - len(self), 0)

    def advance(self, new: dict[int, Invocation]) -> dict[int, Any]:
        """Run one round. Returns a result or a `Failure` for each example that has ended."""
        return self._entered(partial(self._advance, new))

    def cancel(self, index: int) -> None:
        self._cancelled.add(index)
        if self._rounds:
            self._rounds.fail(index, CancelledError())

    def close(self) -> None:
        """Unwind the examples in progress. It can be used again."""
        if self._rounds:
            self._entered(self._close)
        for known in (self._calls, self._waiting, self._cancelled, self.held):
            known.clear()

    def _entered(self, function: Callable[[], Result]) -> Result:
        def run() -> Result:
            state = self._state._replace(settings=current_settings())  # which all threads share
            with apart(), state.entered(), switched(scratch=self._scratch):
                return function()

        result: Result = outside_dynamo(partial(restoring, run, self._model._forget))
        return result

    def _close(self) -> None:
        rounds, self._rounds = self._rounds, None
        if rounds:
            rounds.__exit__()

    def _advance(self, new: dict[int, Invocation]) -> dict[int, Any]:
        self._calls |= new
        woven = [i for i, (args, _) in new.items() if args and isinstance(args[0], Weave)]
        outcomes = self._each_alone_if_need_be(self._replay, woven) if woven else {}
        outcomes = {index: x for index, x in outcomes.items() if x is not _UNWOVEN}
        self._waiting |= new.keys() - outcomes.keys()
        outcomes |= dict.fromkeys(self._waiting & self._cancelled, Failure(CancelledError()))
        self._waiting -= self._cancelled
        if self._waiting and not self._rounds and (sharing := self._model._sharing()).to_loop:
            self._waiting.remove(index := min(self._waiting))
            outcomes[index] = sharing.run_in_loop(partial(self._alone, index))
        elif self._waiting or self._rounds:
            outcomes |= self._side_by_side()
        for index in outcomes:
            del self._calls[index]
        self._cancelled &= self._calls.keys()
        if not self._calls:
            self._scratch.clear()
        return outcomes

    def _replay(self, indices: list[int]) -> Any:
        """A result for each weave. If any is out of date, their examples take their place."""
        examples = [self._calls[index].args for index in indices]
        keywords = {name: x for index in indices for name, x in self._calls[index].kwargs.items()}
        namespace = self._model._namespace()
        if keywords or not (causes := out_of_date(examples, namespace)):
            try:
                return run_weaves(self._model, examples, keywords)
            except StaleOperation as error:
                causes = {0: str(error)}
        self._calls.update(zip(indices, unwoven(examples, causes, namespace), strict=True))
        return [_UNWOVEN] * len(indices)

    def _alone(self, index: int) -> Any:
        try:
            return run_alone(self._model, self._calls[index])
        except Exception as error:
            rename_example(error, index)
            return Failure(error)

    def _arguments(self, index: int) -> Iterable[object]:
        args, kwargs = self._calls[index]
        return *args, *kwargs.values()

    def _side_by_side(self) -> dict[int, Any]:
        starting = sorted(self._waiting)[: self.max_examples]
        if not self._rounds:
            self._rounds = self._new_rounds(starting)
        rounds, isolation = self._rounds, self._rounds.isolation
        starting = [] if isolation.is_closed else starting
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
        if not rounds.running:
            self._close()
        return outcomes

    def _new_rounds(self, starting: list[int]) -> Rounds:
        model, examples = self._model, [self._calls[index].args for index in starting]
        isolation = Isolation(model._sharing(), self._arguments, self._in_order)
        setting = model._setting(namespace := model._namespace(), examples)
        executor = Executor(
            None, setting.device, model._max_rows, model._fuser_for(namespace, setting)
        )
        return Rounds(namespace, setting, executor, model._max_calls, isolation)

    def _queue_withdrawn(self, isolation: Isolation) -> None:
        for index in isolation.withdrawn & self.held.keys():
            if error := isolation.failures.get(index):
                rename_example(error, index)
                self.held[index] = Failure(error)
            else:
                del self.held[index]
                self._waiting.add(index)
                isolation.release(index)

    def _final(self, rounds: Rounds) -> dict[int, Any]:
        """Take the outcomes that nothing can change any more."""
        if not rounds.isolation.may_release():
            return {}
        oldest = min(rounds.running, default=None) if self._in_order else None
        final = [index for index in self.held if oldest is None or index < oldest]
        for index in final:
            rounds.isolation.release(index)
        return {index: self.held.pop(index) for index in final}

    def _take_back(self, isolation: Isolation, signal: NeedsLoop) -> dict[int, Any]:
        """All that have started are to run again in a loop, or else fail for this cause."""
        started, sharing = self._calls.keys() - self._waiting, self._model._sharing()
        self._close()
        self.held.clear()
        sharing.note_conflict(str(signal))
        if not (isolation.take_back() and sharing.has_loop):
            errors = {index: signal.as_error() for index in started}
            for index, error in errors.items():
                rename_example(error, index)
            return {index: Failure(error) for index, error in errors.items()}
        self._waiting |= started
        sharing.to_loop += len(started)
        return {}

    def _round(self, rounds: Rounds, starting: list[int]) -> dict[int, Any]:
        function, running, calls = self._model._function, rounds.running, self._calls
        returned = rounds.record_round(
            {i: partial(function, *calls[i].args, **calls[i].kwargs) for i in starting}
        )
        alive = [index for index, example in running.items() if not example.errors]
        computed = self._each_alone_if_need_be(partial(self._compute, rounds, returned), alive)
        for index, outcome in computed.items():
            if type(outcome) is Failure and isinstance(outcome.error, Exception):
                rounds.fail(index, outcome.error)
        rounds.retry_failed(self._cancelled)
        outcomes = {i: Failure(x[0]) if (x := running[i].errors) else computed[i] for i in returned}
        returned.clear()  # so that only values that the user keeps are in use
        if outcomes:
            rounds.end(outcomes, partial(_gather, rounds))
        if running:
            rounds.finish_round()
        return outcomes

    def _compute(self, rounds: Rounds, returned: dict[int, Any], indices: list[int]) -> list[Any]:
        """Run these examples' calls. Returns the result of each that has ended, or else None."""
        if not (ended := [index for index in indices if index in returned]):
            rounds.evaluator.compute_examples(indices, ())
            return [None] * len(indices)
        examples = [rounds.running[index] for index in ended]
        results = Results(rounds.setting, {}, np.zeros(len(ended), np.int64), examples)
        assemble = self._model._separate(results, [returned[index] for index in ended])
        rounds.evaluator.executor.extras = results.extras
        found = assemble(rounds.evaluator.compute_examples(indices, results.outputs))
        return list(map(dict(zip(ended, found, strict=True)).get, indices))

    def _each_alone_if_need_be(
        self, run: Callable[[list[int]], Sequence[Any]], indices: list[int]
    ) -> dict[int, Any]:
        """The outcome of each example. If they fail together, each half is tried apart."""
        try:
            return dict(zip(indices, run(indices), strict=True)) if indices else {}
        except Exception as error:
            if isinstance(error, ChangedOutcome):
                self._model._forget_outcomes()
            if len(indices) == 1:
                rename_example(error, indices[0])
                return {indices[0]: Failure(error)}
        halves = indices[: len(indices) // 2], indices[len(indices) // 2 :]
        return {i: x for half in halves for i, x in self._each_alone_if_need_be(run, half).items()}


_UNWOVEN = object()


def _gather(rounds: Rounds, values: Sequence[Pending]) -> Any:
    examples = [x.example for x in values]
    results = Results(rounds.setting, {}, np.zeros(len(values), np.int64), examples)
    assemble = results.separate(values)
    rounds.evaluator.executor.extras = results.extras
    return assemble(rounds.evaluator.compute_examples([], results.outputs))
