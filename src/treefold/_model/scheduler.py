"""Continuous batching: examples start as others finish, and each gets its own result or error.

`stream` and `serve` give it examples and hand out the outcomes. It works only inside `advance`, so
in between, its thread has torch's usual state.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from treefold._ir.outcome import ChangedOutcome
from treefold._model.results import Assemble, Results
from treefold._ops.context import switched
from treefold._ops.memory import forget_outcomes
from treefold._record.pending import Pending
from treefold._record.recorder import apart
from treefold._record.rounds import Rounds
from treefold._record.state import TorchState, restoring
from treefold._run.blame import rename_example
from treefold._torch.internals import outside_dynamo
from treefold._torch.settings import current_settings
from treefold._weave.weave import Weave

Result = TypeVar("Result")


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Failure(NamedTuple):
    error: BaseException


class Model(Protocol):
    _function: Callable[..., Any]

    def _rounds(self, examples: Sequence[Any]) -> Rounds: ...
    def _run_weaves(self, examples: list[tuple[Any, ...]], kwargs: dict[str, Any]) -> Any: ...
    def _separate(self, results: Results, returned: Sequence[Any]) -> Assemble: ...


class Scheduler:
    """It runs without gradients, and otherwise in the state in which it was made."""

    def __init__(self, model: Model, max_examples: int) -> None:
        if not (isinstance(max_examples, int) and max_examples > 0):
            raise ValueError(f"max_examples must be a positive integer, not {max_examples!r}")
        self._model, self.max_examples = model, max_examples
        with apart():
            state = TorchState.capture()
        self._state = state._replace(mode=state.mode._replace(grad=False))
        self._rounds: Rounds | None = None
        self._scratch: dict[Any, Any] = {}

    def __len__(self) -> int:
        """The examples in progress."""
        return len(self._rounds.running) if self._rounds else 0

    @property
    def room(self) -> int:
        """How many may start. None do while memory waits for those in progress to end."""
        if self._rounds and self._rounds.evaluator.is_overgrown():
            return 0
        return self.max_examples - len(self)

    def advance(self, new: dict[int, Call]) -> dict[int, Any]:
        """Run one round. Returns a result or a `Failure` for each example that has ended."""
        return self._entered(partial(self._advance, new))

    def cancel(self, index: int) -> None:
        if self._rounds:
            self._rounds.fail(index, CancelledError())

    def close(self) -> None:
        """Unwind the examples in progress. It can be used again."""
        if self._rounds:
            self._entered(self._close)

    def _entered(self, function: Callable[[], Result]) -> Result:
        def run() -> Result:
            state = self._state._replace(settings=current_settings())  # which all threads share
            with apart(), state.entered(), switched(scratch=self._scratch):
                return function()

        result: Result = outside_dynamo(partial(restoring, run))
        return result

    def _close(self) -> None:
        rounds, self._rounds = self._rounds, None
        if rounds:
            rounds.__exit__()

    def _advance(self, new: dict[int, Call]) -> dict[int, Any]:
        woven = [i for i, (args, _) in new.items() if args and isinstance(args[0], Weave)]
        outcomes = _each_alone_if_need_be(partial(self._replay, new), woven) if woven else {}
        raw = {index: call for index, call in new.items() if index not in outcomes}
        if raw and not self._rounds:
            self._rounds = self._model._rounds([args for args, _ in raw.values()])
        if self._rounds:
            outcomes |= self._round(self._rounds, raw)
        if not len(self):
            self._close()
            self._scratch.clear()
        return outcomes

    def _replay(self, calls: dict[int, Call], indices: list[int]) -> Any:
        keywords = {name: x for index in indices for name, x in calls[index].kwargs.items()}
        return self._model._run_weaves([calls[index].args for index in indices], keywords)

    def _round(self, rounds: Rounds, new: dict[int, Call]) -> dict[int, Any]:
        function, running = self._model._function, rounds.running
        returned = rounds.record_round(
            {index: partial(function, *args, **kwargs) for index, (args, kwargs) in new.items()}
        )
        alive = [index for index, example in running.items() if not example.errors]
        computed = _each_alone_if_need_be(partial(self._compute, rounds, returned), alive)
        for index, outcome in computed.items():
            if type(outcome) is Failure and isinstance(outcome.error, Exception):
                rounds.fail(index, outcome.error)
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


def _gather(rounds: Rounds, values: Sequence[Pending]) -> Any:
    examples = [x.example for x in values]
    results = Results(rounds.setting, {}, np.zeros(len(values), np.int64), examples)
    assemble = results.separate(values)
    rounds.evaluator.executor.extras = results.extras
    return assemble(rounds.evaluator.compute_examples([], results.outputs))


def _each_alone_if_need_be(
    run: Callable[[list[int]], Sequence[Any]], indices: list[int]
) -> dict[int, Any]:
    """The outcome of each example. If they fail together, each half is tried apart."""
    try:
        return dict(zip(indices, run(indices), strict=True)) if indices else {}
    except Exception as error:
        if isinstance(error, ChangedOutcome):
            forget_outcomes()
        if len(indices) == 1:
            rename_example(error, indices[0])
            return {indices[0]: Failure(error)}
    half = len(indices) // 2
    return _each_alone_if_need_be(run, indices[:half]) | _each_alone_if_need_be(run, indices[half:])
