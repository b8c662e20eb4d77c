"""Run a tape's calls: early those that a read waits for, and the rest at the end.

In a long run without gradients, the tape starts afresh from the values still in use whenever it has
doubled, so memory follows what the examples hold.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from treefold._ir.arrays import Ints, ints
from treefold._ir.signature import RowType
from treefold._ir.tape import EXAMPLE, FIRST_RESULT, Tape
from treefold._ir.values import changed_after_recording
from treefold._plan.plan import Output
from treefold._plan.planner import discarded_calls
from treefold._record.constants import Constants
from treefold._record.pending import Pending, PendingGroup, member_type_of, values_of
from treefold._run.blame import name_example
from treefold._run.executor import Executor
from treefold._torch.mode import TRAINING

# Rough costs in bytes, which decide when dropping the unused values is worth its copying.
_MIN_GARBAGE, _PER_SIGNATURE, _PER_COLUMN, _PER_VALUE = 2**22, 2**12, 2**10, 2**7
_MAX_GARBAGE = 2**26  # of what cannot be dropped yet


def all_values_of(pending: Iterable[Pending]) -> list[int]:
    return [value for x in pending for value in values_of(x)]


class Evaluator:
    def __init__(self, tape: Tape, constants: Constants, executor: Executor) -> None:
        self._tape, self._constants, self.executor = tape, constants, executor
        self._early: list[Ints] = []
        self.escaped: list[int] = []
        """Values that were handed out as real tensors, whose uses the tape does not show."""
        self._columns_counted = self._bytes = 0
        self._limit = _MIN_GARBAGE
        self.failure: BaseException | None = None
        """What interrupted a run. Values are missing since, so nothing else may run."""
        self.fail: Callable[[int, Exception], None] | None = None
        """Ends one example, where they fail alone. A failed run is then taken back instead."""
        self._settled = 0  # calls that have run, or never will

    def compute(self, values: Iterable[int]) -> None:
        self.load_constants()
        if calls := self._tape.ancestors(values, self.executor.layout.has):
            self._early.append(ints(calls))
            self._run(self._early[-1], (), early=True)

    def compute_examples(self, indices: Sequence[int], outputs: Sequence[Output]) -> list[Any]:
        """Run all that these examples have recorded, and return a tensor for each of `outputs`."""
        table, layout = self._tape.calls().table[self._settled :], self.executor.layout
        layout.reserve(self._tape.values + 1)
        waits = layout.column_of[table[:, FIRST_RESULT]] < 0
        chosen = (waits & np.isin(table[:, EXAMPLE], indices, kind="sort")).nonzero()[0]
        return self._run(self._settled + chosen, outputs, early=True)

    def compute_rest(self) -> None:
        """Run all the calls so far."""
        self.load_constants()
        if len(waiting := self._waiting()):
            self._run(waiting, (), early=True)
        self.abandon_rest()

    def abandon_rest(self) -> None:
        """The calls that have not run are those of failed examples."""
        self._settled, self._early = len(self._tape), []

    def finish(
        self, outputs: Sequence[Output], kept: Iterable[Pending], last: bool = False
    ) -> list[Any]:
        """Run all other calls; return a tensor for each of `outputs`. `last` drops the rest."""
        tape, executor = self._tape, self.executor
        last = last and not executor.layout.types
        self.load_constants()
        if executor.early_steps:
            outside = ints(self.escaped + all_values_of(kept))
            used = [outside, *(x.values for x in outputs)]
            discarded = discarded_calls(tape.signatures, tape.calls(), np.concatenate(used))
            executor.early_steps.mask(discarded)
        if not (self._early or self._settled):
            return self._run(None, outputs, last=last)
        return self._run(self._waiting(), outputs)

    def _waiting(self) -> Ints:
        waiting = np.ones(len(self._tape), dtype=np.bool_)
        waiting[: self._settled] = waiting[np.concatenate([ints([]), *self._early])] = False
        return waiting.nonzero()[0]

    def worth_compacting(self) -> bool:
        """Backward needs the whole record, so only calls without gradients can be forgotten."""
        return self._size() > self._limit and not any(s.mode.grad for s in self._tape.signatures)

    def is_overgrown(self) -> bool:
        return self._size() > self._limit + _MAX_GARBAGE

    def compact(self, kept: Sequence[Pending]) -> dict[int, int]:
        """Start afresh with only these values. Return the new number of each."""
        by_type: dict[RowType, dict[int, None]] = {}
        for x in kept:
            by_type.setdefault(member_type_of(x), {}).update(dict.fromkeys(values_of(x)))
        outputs = [Output(type, ints(list(values))) for type, values in by_type.items()]
        with TRAINING.entered():
            tensors = self.finish(outputs, ())
        self.executor.clear()
        numbers: dict[int, int] = {}
        for (type, values), tensor in zip(by_type.items(), tensors, strict=True):
            new = np.arange(len(values)) + self._tape.add_constant(len(values))
            numbers.update(zip(values, new.tolist(), strict=True))
            self.executor.load(new, tensor, type.device)
        for x in kept:
            if isinstance(x, PendingGroup):
                x.value, x.members = -1, [numbers[value] for value in x.members]
            else:
                x.value = numbers[x.value]
        self._early, self.escaped, self._columns_counted, self._bytes = [], [], 0, 0
        self._settled, self._limit = 0, _MIN_GARBAGE + 2 * self._size()
        return numbers

    def known(self, value: int) -> Tensor | None:
        """The tensor of a constant, or of a value that is computed already."""
        layout = self.executor.layout
        if not layout.has(value):
            return self._constants.find(value)
        with TRAINING.entered():
            return self.executor.read(Output(layout.type_of(value), ints([value])))[0]

    def require_unchanged_constants(self) -> None:
        for tensor, example in self._constants.changed():
            name_example(error := changed_after_recording(tensor), example, self.executor.examples)
            if self.fail:
                self.fail(example, error)
            else:
                self.failure = self.failure or error
        if self.failure:
            raise self.failure

    def load_constants(self) -> None:
        self.require_unchanged_constants()
        try:
            with TRAINING.entered():
                for values, rows, device in self._constants.drain(lists=True):
                    self.executor.load(values, self._constants.setting.as_tensor(rows), device)
        except BaseException as error:
            self.failure = error
            raise

    def _run(
        self,
        chosen: Ints | None,
        outputs: Sequence[Output],
        early: bool = False,
        last: bool = False,
    ) -> list[Any]:
        tape = self._tape
        calls = tape.calls() if chosen is None else tape.calls().select(chosen)
        signatures, columns = tape.signatures, len(self.executor.layout.types)
        if not early:  # its lists take several times the memory of the arrays
            tape.clear()
        try:
            return self.executor.run(signatures, calls, outputs, chosen if early else None, last)
        except BaseException as error:
            if self.fail and early and isinstance(error, Exception):
                self.executor.take_back(columns)
            else:
                self.failure = error
            raise

    def _size(self) -> int:
        layout, tape, start = self.executor.layout, self._tape, self._columns_counted
        for column, type in enumerate(layout.types[start:], start):
            elements = (
                self.executor.numbers_in(column)
                if type.varies
                else layout.sizes.item(column) * type.numel
            )
            self._bytes += _PER_COLUMN + elements * type.dtype.itemsize
        self._columns_counted = len(layout.types)
        records = _PER_VALUE * (tape.values + len(tape)) + _PER_SIGNATURE * len(tape.signatures)
        return self._bytes + records
