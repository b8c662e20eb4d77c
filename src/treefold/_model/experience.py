"""Learn, from counts, whether batching a model's examples costs more than a loop over them.

After batches that have lost to the loop, the next ones of that size or less are plain loops, and then
batching is tried again. Costs are in the torch calls of a loop, some 3 microseconds each. They were
fitted to the times of `benchmarks/field.py` at several batch sizes.
"""

from dataclasses import dataclass

from treefold._ops.namespace import Namespace
from treefold._run.tally import Tally
from treefold._tuning import thresholds

_COSTS = {
    "calls": 1,
    "split_calls": 16,
    "split_torch_calls": 24,
    "seen_calls": 1.8,
    "examples": 35,
    "recorders": 700,
    "pauses": 12,
    "looks": 0.08,
    "plans": 140,
    "steps": 40,
    "operators": 4,
    "varying_operators": 2,
    "packed": 1,
    "reads": 200,
    "differentiated": 0.3,
}
_PROBE = 1000  # which counts only once a model has met its usual kinds of call
_WARM_UP = 4  # batches
_WEIGHTS_PER_CALL = 15_000  # numbers that a loop goes through in the time of a call
_MIN_LOOPS, _SHARE_OF_TRIES = 63, 0.05
_WHILE_DRAWING = 50  # times the usual loss, before a model that draws random numbers is a loop


@dataclass(slots=True)
class _Record:
    """What is known of the batches of about one size."""

    loss: float = 0
    """That of the last batches that lost, less the gain of the one before them."""
    loops: int = 0
    """How many more examples are to run in a loop."""
    may_draw: bool = False


class Experience:
    """What a model's last batches say about the next ones."""

    def __init__(self) -> None:
        self._records: dict[int, _Record] = {}  # by the number of bits in the batch's size
        self._batches = 0

    @staticmethod
    def of(namespace: Namespace) -> "Experience":
        """Return a model's experience under its present training flags."""
        return namespace.learned.of(Experience, key=namespace.flags())

    def note(self, tally: Tally, examples: int, draws: bool = False) -> float:
        """Count the work of a batch of so many examples, and return what it lost to a loop.

        A loop draws random numbers in another order. So that a short seeded run has the same draws
        in each batch, one that `draws` is given up only after a large loss.
        """
        self._batches += 1
        cost = sum(getattr(tally, name) * x for name, x in _COSTS.items())
        cost += _PROBE * tally.probes * (self._batches > _WARM_UP)
        in_loop = tally.loop_operators + tally.spared / _WEIGHTS_PER_CALL
        loss = 0 if tally.beats_any_loop else cost - in_loop
        record = self._records.setdefault(examples.bit_length(), _Record())
        record.loss = record.loss + loss if loss > 0 else loss
        record.may_draw = record.loss >= _WHILE_DRAWING * thresholds.loss_before_loop
        if record.may_draw or (record.loss >= thresholds.loss_before_loop and not draws):
            batches = max(loss / max(in_loop + tally.seen_calls, 1) / _SHARE_OF_TRIES, _MIN_LOOPS)
            record.loops = int(batches) * max(examples, tally.examples)
        return loss

    def says_to_loop(self, examples: int) -> bool:
        return self._looping(examples) is not None

    def is_in_doubt(self, examples: int) -> bool:
        """Tell whether a batch of this size may be, or lead to, a loop."""
        record = self._records.get(examples.bit_length())
        return not record or record.loss >= 0 or self.says_to_loop(examples)

    def note_loop(self, examples: int, done: int, draws: bool = False) -> None:
        """Count examples that have run in a loop, in place of a batch of so many."""
        if record := self._looping(examples):
            record.loops = 0 if draws and not record.may_draw else record.loops - done

    def _looping(self, examples: int) -> _Record | None:
        """Find a batch at least as large that has lost. A smaller one can only lose more."""
        records = (x for bits, x in self._records.items() if bits >= examples.bit_length() > 0)
        return next((x for x in records if x.loops > 0), None)
