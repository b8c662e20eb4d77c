"""Run a model's examples one after another, where batching has been seen to gain nothing.

Recording costs more than a plain call. So after a batch of plain torch calls whose steps held
hardly more than one each, the next batches of that size are plain loops, and then it tries again.
"""

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from treefold._record.builder import runaway
from treefold._run.blame import name_example
from treefold._run.executor import Executor

_MIN_CALLS, _MIN_ROWS = 200, 3  # fewer calls take no time either way
_LOOPS = 63  # which spreads the cost of each try thinly


class Experience:
    """What a model's last recorded batch says about the next ones. A copy starts afresh."""

    def __init__(self) -> None:
        self._loops = self._examples = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Experience, ()

    def note(self, examples: int, executor: Executor) -> None:
        calls, steps = executor.calls, executor.steps
        is_futile = not executor.has_operations and _MIN_CALLS <= calls < _MIN_ROWS * steps
        self._loops, self._examples = _LOOPS * is_futile, examples

    def says_to_loop(self, examples: int) -> bool:
        self._loops -= 1
        return self._loops >= 0 and 0 < examples < 2 * self._examples


class _Counting(TorchFunctionMode):
    """Stops an example that never ends."""

    def __init__(self, limit: int) -> None:
        self._limit = self._left = limit

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._left -= 1
        if self._left < 0:
            raise runaway(self._limit)
        return func(*args, **kwargs) if kwargs else func(*args)


def loop(function: Callable[[int], Any], count: int, max_calls: int | None) -> list[Any]:
    results = []
    for index in range(count):
        try:
            with _Counting(max_calls or 2**62):
                results.append(function(index))
        except Exception as error:
            name_example(error, index, count)
            raise
    return results
