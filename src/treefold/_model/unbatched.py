"""Run a model's examples one after another, where batching has been seen to gain nothing.

Recording costs more than a plain call. So after batches of plain torch calls that shared hardly any
work, the next batches of that size are plain loops, and then it tries again. Only rounding may show
the change, so a model that draws random numbers stays batched: a loop draws in another order.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.overrides import TorchFunctionMode

from treefold._eager.recorder import EagerRecorder
from treefold._ops.context import switched
from treefold._record.builder import CALLS_PER_LEVEL, runaway
from treefold._run.blame import name_example
from treefold._torch.calls import Args
from treefold._tuning import counts

# Costs, in the calls of a loop. They are about a third of the true ones, to favour batching.
_STEP, _PLAN, _READ, _PROBE, _WITHOUT_SHORTCUT = 3, 7, 3, 50, 2
_WEIGHTS_PER_CALL = 15_000  # numbers that a loop goes through in the time of a call
_MIN_COST, _MAX_LOSS = 100, 400  # less takes no time either way
_WARM_UP = 4  # batches, in which any model meets new kinds of call
_LOOPS = 63  # which spreads the cost of each try thinly


class Looped(NamedTuple):
    """A journal entry: examples run as a plain loop, for this reason."""

    cause: str


class Experience:
    """What a model's last recorded batches say about the next ones."""

    def __init__(self) -> None:
        self.loops = 0
        """How many more batches are to run as loops."""
        self._examples = self._batches = 0
        self._loss = 0.0  # of the last futile batches, less the gain of the one before them

    def note(self, recorder: EagerRecorder) -> bool:
        """Count a batch that has run, and tell whether the next ones had better be loops."""
        examples, tally = len(recorder.examples), recorder.evaluator.executor.tally
        cost = _STEP * tally.steps + _PLAN * tally.plans + _READ * tally.reads
        self._batches += 1
        if self._batches > _WARM_UP:
            cost += _PROBE * recorder.signatures.probes
            cost += _WITHOUT_SHORTCUT * recorder.torch_calls.without_shortcut
        loss = cost - tally.calls - tally.spared / _WEIGHTS_PER_CALL
        is_futile = loss > 0 and cost >= _MIN_COST and not tally.has_operations
        self._loss = self._loss + loss if is_futile else min(loss, 0)
        self.loops, self._examples = _LOOPS * (self._loss >= _MAX_LOSS), examples
        return self.loops > 0

    def says_to_loop(self, examples: int) -> bool:
        return self.loops > 0 and 0 < examples < 2 * self._examples


class _Counting(TorchFunctionMode):
    """Stops an example that never ends."""

    def __init__(self, limit: int) -> None:
        self._limit = self._left = limit

    def __torch_function__(self, func: Any, _: object, args: Args = (), kwargs: Any = None) -> Any:
        self._left -= 1
        if self._left < 0:
            raise runaway(self._limit)
        return func(*args, **kwargs) if kwargs else func(*args)


def run_plainly(run: Callable[[int], object], index: int, total: int, limit: int | None) -> object:
    """Run one example of a batch as ordinary Python, with at most `limit` torch calls."""
    limit = limit or sys.maxsize
    counts.looped_examples += 1
    try:
        with switched(max_depth=limit // CALLS_PER_LEVEL), _Counting(limit):
            return run(index)
    except Exception as error:
        name_example(error, index, total)
        raise
