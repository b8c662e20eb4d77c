"""Run a batch's examples side by side, each pausing when it needs a value."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, closing
from functools import partial
from typing import Any, TypeVar

import torch

from treefold._pause.isolation import Isolation
from treefold._pause.reading import Ended, Reader
from treefold._pause.runner import Runner, Stop
from treefold._pause.sharing import Sharing
from treefold._record.builder import CALLS_PER_LEVEL
from treefold._record.pending import Example
from treefold._record.recorder import Job, Recorder
from treefold._run.blame import name_example

Result = TypeVar("Result")

_FEW_EXAMPLES = 4
_NOBODY = Example(Ended(torch.device("cpu")), -1)


class PausingRecorder(Recorder, ABC):
    """A recorder that runs its examples. Without an `isolation` it weaves, and none may pause."""

    def __init__(self, job: Job, isolation: Isolation | None = None) -> None:
        weaving = isolation is None
        self.isolation = own = isolation or Isolation(Sharing(None))
        super().__init__(job, weaving, lambda: own.seeds)
        self.runner = Runner(self.builder.max_calls // CALLS_PER_LEVEL)
        self.reader = Reader(self, self.runner, own)
        self.examples: list[Example] = []
        self.unfollowed = ""
        """The message for a call that came from code which cannot be followed, if one has."""

    @abstractmethod
    def recording(self) -> AbstractContextManager[None]:
        """Open a block in which this thread's calls come to this recorder."""

    @abstractmethod
    def settled(self, result: Result) -> Result:
        """Return an example's result, with nothing in it or elsewhere still deferred."""

    @abstractmethod
    def _compact(self) -> None:
        """Start the tape afresh from the values in use, if that is worth its copying."""

    def run(
        self, function: Callable[[int], object], indices: Iterable[int], limit: int | None = None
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
        try:
            return self.settled(function()), None
        except Stop:
            return None, None
        except Exception as error:
            if (cause := self.unfollowed) and cause not in str(error):  # TorchScript drops it
                error.add_note(cause)
            return None, error
        finally:
            self.isolation.end(example)

    def _enter(self, example: Example | None) -> None:
        self.isolation.switch(example)
        example = example or _NOBODY
        self.builder.example = self.splitter.example = example
        self.builder.constants.example = example.index
