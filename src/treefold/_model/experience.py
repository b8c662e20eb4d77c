"""Learn, from counts, whether batching a model's examples costs more than a loop over them.

After batches that have lost to the loop, the next ones of that size or less are plain loops, and
then batching is tried again. The unit of cost is a small torch call, some 3 microseconds. The costs
here and in `_run/tally.py` were fitted by least squares to the difference in time between a batch
and a loop, over the programs of `field.py`, `zoo.py` and `unbatchable.py` in `benchmarks/`, at 2 to
48 examples.
"""

from collections import Counter
from dataclasses import dataclass

import torch

from treefold._ops.namespace import Namespace
from treefold._run.tally import Tally
from treefold._tuning import thresholds

_COSTS = {
    "calls": 0.5,
    "split_calls": 6,
    "split_torch_calls": 34,
    "seen_calls": 0.4,
    "examples": 80,
    "recorders": 300,
    "pauses": 12,
    "looks": 0.09,
    "compared": 0.008,
    "flattened": 0.08,
    "plans": 110,
    "steps": 36,
    "followed": 50,  # measured by itself, with the garbage collections that it causes
    "regions": 60,
    "accumulated": 1,
    "statements": 0.05,
    "operators": 2.6,
    "varying_operators": 9,
    "varying_calls": 4,
    "uncached": 1 / 3000,
    "packed": 3.8,
    "reads": 38,
    "differentiated": 0.1,
}
_IN_LOCKSTEP = _COSTS | {"varying_calls": 0.4}  # whose calls' sizes are in arrays already
# What a device adds to the cost of each operator and of each read, of which a batch has fewer than
# a loop. These two are estimates: they have not been fitted on a GPU.
_LAUNCH, _WAIT = 2, 5
_PROBE = 3000  # which counts only once a model has met its usual kinds of call
_WARM_UP = 4  # batches
_MIN_LOOPS, _SHARE_OF_TRIES = 63, 0.05
_HOPELESS = 4  # times the cost of a loop
_WHILE_DRAWING = 50  # times the usual loss, before a model that draws random numbers is a loop


def cost_of(tally: Tally) -> float:
    """Return what a batch has taken apart from arithmetic, and from learning its kinds of call."""
    costs = _IN_LOCKSTEP if tally.regions else _COSTS
    return float(sum(getattr(tally, name) * x for name, x in costs.items()))


def is_hopeless(tally: Tally) -> bool:
    """Tell whether a batch in progress has lost so much that a loop had best start it afresh."""
    in_loop, cost = tally.in_loop + tally.seen_calls, cost_of(tally)
    has_lost_much = cost - in_loop >= _WHILE_DRAWING * thresholds.loss_before_loop
    return has_lost_much and cost > _HOPELESS * in_loop and not tally.is_for_batch


@dataclass(slots=True)
class _Record:
    """What is known of the batches of about one size."""

    loss: float = 0
    """That of the last batches that lost, less the gain of the one before them."""
    last: float = 0
    """That of the last batch, if it had any steps."""
    loops: int = 0
    """How many more examples are to run in a loop."""
    may_draw: bool = False


class Experience:
    """What a model's last batches say about the next ones."""

    def __init__(self) -> None:
        self._records: dict[int, _Record] = {}  # by the number of bits in the batch's size
        self._batches = Counter[bool]()  # by whether they ran in lockstep, whose traces are its own

    @staticmethod
    def of(namespace: Namespace) -> "Experience":
        """Return a model's experience under its present training flags."""
        return namespace.learned.of(Experience, key=namespace.flags())

    def note(self, tally: Tally, examples: int, device: torch.device, draws: bool) -> float:
        """Count the work of a batch of so many examples, and return what it lost to a loop.

        A loop draws random numbers in another order. So that a short seeded run has the same draws
        in each batch, one that `draws` is given up only after a large loss.
        """
        self._batches[way := bool(tally.regions)] += 1
        cost = cost_of(tally) + _PROBE * tally.probes * (self._batches[way] > _WARM_UP)
        if device.type != "cpu":
            cost -= _LAUNCH * (tally.operators_in_loop - tally.operators)
            cost -= _WAIT * max(tally.pauses + tally.tests - tally.plans - tally.regions, 0)
        loss = 0 if tally.is_for_batch else cost - tally.in_loop
        record = self._records.setdefault(examples.bit_length(), _Record())
        record.loss = record.loss + loss if loss > 0 else loss
        record.last = loss * bool(tally.steps or tally.regions)
        record.loops = record.loops if loss > 0 else 0
        record.may_draw = record.loss >= _WHILE_DRAWING * thresholds.loss_before_loop
        if record.may_draw or (record.loss >= thresholds.loss_before_loop and not draws):
            in_loop = max(tally.in_loop + tally.seen_calls, 1)
            batches = max(loss / in_loop / _SHARE_OF_TRIES, _MIN_LOOPS)
            record.loops = int(batches) * max(examples, tally.examples)
        return loss

    def says_to_loop(self, examples: int) -> bool:
        return self._looping(examples) is not None

    def has_lost_much(self, examples: int) -> bool:
        """Tell whether one batch alone lost so much that these examples are to run in a loop."""
        record = self._looping(examples)
        return bool(record and record.last >= thresholds.loss_before_loop)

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
