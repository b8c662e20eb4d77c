"""Run a tape's calls: early those that a read value waits for, and the rest at the end."""

from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor

from treefold._autobatch.constants import Constants, changed_after_recording
from treefold._autobatch.pending import Pending, PendingGroup
from treefold._engine.arrays import Ints, ints
from treefold._engine.blame import name_example
from treefold._engine.executor import Executor
from treefold._engine.layout import Values
from treefold._engine.mode import TRAINING
from treefold._engine.schedule import discarded_calls
from treefold._engine.signature import RowType
from treefold._engine.tape import Tape

# Rough costs in bytes, which decide when dropping the unused values is worth its copying.
_MIN_GARBAGE, _PER_SIGNATURE, _PER_SLAB, _PER_VALUE = 2**22, 2**12, 2**10, 2**7


def values_of(x: Pending) -> Sequence[int]:
    return x.members if type(x) is PendingGroup else (x.value,)


def all_values_of(pending: Iterable[Pending]) -> list[int]:
    return [value for x in pending for value in values_of(x)]


class Evaluation:
    def __init__(self, tape: Tape, constants: Constants, executor: Executor) -> None:
        self._tape, self._constants, self._executor = tape, constants, executor
        self._early: list[Ints] = []
        self.escaped: list[int] = []
        """Values that were handed out as real tensors, whose uses the tape does not show."""
        self._slabs_counted = self._bytes = 0
        self._limit, self._has_compacted = _MIN_GARBAGE, False
        self.failure: BaseException | None = None
        """What interrupted a run. Values are missing since, so nothing else may run."""

    def compute(self, values: Iterable[int]) -> None:
        self._load_constants()
        if calls := self._tape.ancestors(values, self._executor.layout.has):
            self._early.append(ints(calls))
            self._run(self._early[-1], (), early=True)

    def finish(
        self, outputs: Sequence[Values], kept: Iterable[Pending], last: bool = False
    ) -> list[Tensor]:
        """Run all other calls; return a tensor for each of `outputs`. `last` drops the rest."""
        self._load_constants()
        tape, executor = self._tape, self._executor
        if executor.early_steps:
            outside = ints(self.escaped + all_values_of(kept))
            used = [outside, *(x.numbers for x in outputs)]
            discarded = discarded_calls(tape.signatures, tape.calls(), np.concatenate(used))
            executor.early_steps.mask(discarded)
        if not self._early:
            return self._run(None, outputs, last=last and not (self.escaped or self._has_compacted))
        waiting = np.ones(len(tape), dtype=np.bool_)
        waiting[np.concatenate(self._early)] = False
        return self._run(waiting.nonzero()[0], outputs)

    def worth_compacting(self) -> bool:
        """Backward needs the whole record, so only calls without gradients can be forgotten."""
        return self._size() > self._limit and not any(s.mode.grad for s in self._tape.signatures)

    def compact(self, kept: Sequence[Pending]) -> dict[int, int]:
        """Start afresh with only these values. Return the new number of each."""
        by_type: dict[RowType, dict[int, None]] = {}
        for x in kept:
            type = x.member_type if isinstance(x, PendingGroup) else x.row_type
            by_type.setdefault(type, {}).update(dict.fromkeys(values_of(x)))
        outputs = [Values(type, ints(list(values))) for type, values in by_type.items()]
        with TRAINING.entered():
            tensors = self.finish(outputs, ())
        self._tape.clear()
        self._executor.clear()
        numbers: dict[int, int] = {}
        for values, tensor in zip(by_type.values(), tensors, strict=True):
            new = np.arange(len(values)) + self._tape.add_constant(len(values))
            numbers.update(zip(values, new.tolist(), strict=True))
            self._executor.load(new, tensor)
        for x in kept:
            if isinstance(x, PendingGroup):
                x.value, x.members = -1, [numbers[value] for value in x.members]
            else:
                x.value = numbers[x.value]
        self._early, self.escaped, self._slabs_counted, self._bytes = [], [], 0, 0
        self._limit, self._has_compacted = _MIN_GARBAGE + 2 * self._size(), True
        return numbers

    def require_unchanged_constants(self) -> None:
        if changed := self._constants.changed():
            self.failure = changed_after_recording(changed[0])
            name_example(self.failure, changed[1], self._executor.examples)
        if self.failure:
            raise self.failure

    def _load_constants(self) -> None:
        self.require_unchanged_constants()
        with TRAINING.entered():
            for values, rows in self._constants.drain():
                self._executor.load(values, self._constants.setting.tensor(rows))

    def _run(
        self,
        chosen: Ints | None,
        outputs: Sequence[Values],
        early: bool = False,
        last: bool = False,
    ) -> list[Tensor]:
        tape = self._tape
        calls = tape.calls() if chosen is None else tape.some_calls(chosen)
        try:
            return self._executor.run(
                tape.signatures, calls, outputs, chosen if early else None, last
            )
        except BaseException as error:
            self.failure = error
            raise

    def _size(self) -> int:
        layout, tape, start = self._executor.layout, self._tape, self._slabs_counted
        for slab, type in enumerate(layout.slab_types[start:], start):
            elements = layout.slab_sizes.item(slab) * type.shape.numel()
            self._bytes += _PER_SLAB + elements * type.dtype.itemsize
        self._slabs_counted = len(layout.slab_types)
        records = _PER_VALUE * (tape.values + len(tape)) + _PER_SIGNATURE * len(tape.signatures)
        return self._bytes + records
