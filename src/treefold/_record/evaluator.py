"""Run a tape's calls: early those that a read waits for, and the rest at the end.

Without gradients, memory follows what the examples hold. A large run frees each value after its
last read, unless something still refers to it. And whenever the tape and what is left have doubled,
the tape starts afresh from the values in use.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from torch import Tensor

from treefold._ir.rows import RowType
from treefold._ir.signature import Signature
from treefold._ir.tape import (
    EXAMPLE,
    FIRST_OPERAND,
    FIRST_RESULT,
    OPERAND_COUNT,
    SIGNATURE,
    Calls,
    Tape,
)
from treefold._ir.values import changed_after_recording
from treefold._plan.plan import Output
from treefold._ragged.arrays import Bools, Ints, ints, ranges, with_room
from treefold._record.constants import Constants
from treefold._record.pending import Pending, PendingGroup, member_type_of, values_of
from treefold._run.blame import name_example
from treefold._run.executor import Executor, Needs
from treefold._torch.mode import TRAINING
from treefold._tuning import thresholds

# Rough costs in bytes, which decide when dropping the unused values is worth its copying.
_PER_SIGNATURE, _PER_COLUMN, _PER_VALUE = 2**12, 2**10, 2**7


class Reachable(NamedTuple):
    """The values that examples can still reach."""

    values: Ints
    """The pending values in use, and all that a write through one of them would read."""
    share_memory: bool
    """Whether one of those in use shares its memory with another, or with a real tensor."""


def _may_learn(signature: Signature) -> bool:
    """Tell whether in grad mode a result may need a gradient though no argument does."""
    has_weights = any(signature.kind.weight_sizes) or not signature.kind.is_torch_call
    dtypes = [slot.type.dtype for slot in signature.results]
    return bool(has_weights) and any(x.is_floating_point or x.is_complex for x in dtypes)


class Costs:
    """What the signatures of one tape say about its memory. Each is looked at once."""

    def __init__(self) -> None:
        self.has_gradients = False
        self._bytes, self._count = ints([]), 0

    def of(self, tape: Tape) -> "Costs":
        """Take in the tape's new signatures, and return this object."""
        if new := tape.signatures[self._count :]:
            modes = [x.kind.mode.grad for x in new]
            self.has_gradients = self.has_gradients or any(map(_may_learn, compress(new, modes)))
            self._bytes = with_room(self._bytes, len(tape.signatures))
            self._bytes[self._count : len(tape.signatures)] = [
                0 if grad else sum([type.numel * type.dtype.itemsize for type, _ in x.results])
                for x, grad in zip(new, modes, strict=True)
            ]
            self._count = len(tape.signatures)
        return self

    def bytes_made_by(self, calls: Calls) -> int:
        """Return the bytes of the calls' results, except in grad mode: backward keeps those."""
        return int(self._bytes[calls.table[:, SIGNATURE]].sum())


def all_values_of(pending: Iterable[Pending]) -> list[int]:
    """Return the tape's numbers for these pending values. A group gives those of its members."""
    return [value for x in pending for value in values_of(x)]


class Evaluator:
    """Chooses which of a tape's calls to run, and sends them to the executor."""

    def __init__(self, tape: Tape, constants: Constants, executor: Executor) -> None:
        self._tape, self._constants, self.executor = tape, constants, executor
        self._early: list[Ints] = []
        self._columns_counted = self._bytes = 0
        self._costs = Costs()
        self._limit, self._next_look = thresholds.garbage_bytes, 0
        self.failure: BaseException | None = None
        """What interrupted a run. Values are missing since, so nothing else may run."""
        self.fail: Callable[[int, Exception], None] | None = None
        """In a stream, ends one example. A failed run is then taken back, and is no `failure`."""
        self._settled = 0  # calls that have run, or never will
        self.held: Callable[[], Reachable | None] = lambda: None
        """Gives the values that the examples can still reach, or None if that is not known."""

    def compute(self, values: Iterable[int]) -> None:
        """Run just the calls that these values wait for."""
        self.load_constants()
        if calls := self._tape.ancestors(values, self.executor.layout.has):
            self._early.append(ints(calls))
            self._run(self._early[-1], (), early=True)

    def compute_examples(
        self, indices: Sequence[int], outputs: Sequence[Output], later: Sequence[Output] = ()
    ) -> list[Tensor]:
        """Run all that these examples have recorded, and return a tensor for each of `outputs`.

        `later` will be asked for, though no pending value may refer to them any more.
        """
        table, waits = self._unsettled()
        chosen = (waits & np.isin(table[:, EXAMPLE], indices, kind="sort")).nonzero()[0]
        return self._run(self._settled + chosen, outputs, early=True, later=later)

    def compute_rest(self) -> None:
        """Run all the calls so far."""
        self.load_constants()
        if len(waiting := self._waiting()):
            self._run(waiting, (), early=True)
        self.abandon_rest()

    def abandon_rest(self) -> None:
        """Give up the calls that have not run, which are those of failed examples."""
        self._settled, self._early = len(self._tape), []

    def finish(
        self, outputs: Sequence[Output], kept: Sequence[Pending], last: bool = False
    ) -> list[Tensor]:
        """Run all other calls; return a tensor for each of `outputs`. `last` drops the rest."""
        last = last and not self.executor.layout.types
        self.load_constants()
        if kept:
            self.executor.expect_reads()
        if not (self._early or self._settled):
            return self._run(None, outputs, last=last)
        return self._run(self._waiting(), outputs)

    def _unsettled(self) -> tuple[Ints, Bools]:
        """Return the table of the calls since the last full run, and which have no result yet."""
        table, layout = self._tape.calls().table[self._settled :], self.executor.layout
        layout.reserve(self._tape.values + 1)
        return table, layout.column_of[table[:, FIRST_RESULT]] < 0

    def _waiting(self) -> Ints:
        waiting = np.ones(len(self._tape), dtype=np.bool_)
        waiting[: self._settled] = waiting[np.concatenate([ints([]), *self._early])] = False
        return waiting.nonzero()[0]

    def worth_compacting(self) -> bool:
        """Tell whether the tape should start afresh. With gradients it cannot: backward needs it.

        Views are followed no further after that, and a write through one then raises. So while any
        are held it is put off: for good if the tape has writes, which run in grad mode.
        """
        if (size := self._size()) <= max(self._limit, self._next_look):
            return False
        has_grad_mode = any(x.mode.grad for x in self._tape.signatures)
        if has_grad_mode and self.has_gradients():
            return False
        has_no_views = (held := self.held()) and not held.share_memory
        if has_no_views or (size > 2 * self._limit and not has_grad_mode):
            return True
        self._next_look = size + thresholds.garbage_bytes // 4
        return False

    def is_light(self) -> bool:
        """Tell whether the tape holds so little that it may be kept though nothing uses it."""
        return self._size() <= thresholds.garbage_bytes and not self.has_gradients()

    def has_gradients(self) -> bool:
        """Tell whether any value on the tape may need a gradient."""
        return bool(self.executor.learning_constants) or self._costs.of(self._tape).has_gradients

    def is_overgrown(self) -> bool:
        """Tell whether the tape is far past the size at which it should have started afresh."""
        return self._size() > self._limit + thresholds.max_garbage_bytes

    def compact(self, kept: Sequence[Pending]) -> dict[int, int]:
        """Start afresh with only these values. Return the new number of each."""
        executor, numbers = self.executor, dict[int, int]()

        def renumbered(values: Ints) -> Ints:
            new = np.arange(len(values)) + self._tape.add_constant(len(values))
            numbers.update(zip(values.tolist(), new.tolist(), strict=True))
            return new

        types = {value: member_type_of(x) for x in kept for value in values_of(x)}
        by_type: dict[RowType, list[int]] = {}
        with TRAINING.entered():
            self.finish((), ())
            whole = executor.whole_columns(ints(list(types)))
            for value in sorted(types.keys() - {y for x in whole for y in x.values.tolist()}):
                by_type.setdefault(types[value], []).append(value)
            outputs = [Output(type, ints(values)) for type, values in by_type.items()]
            tensors = self._run(None, outputs) if outputs else []
        executor.clear()
        for column in whole:
            executor.load_whole(renumbered(column.values), column)
        moved = executor.bytes_held()
        for (type, values, _), tensor in zip(outputs, tensors, strict=True):
            executor.load(renumbered(values), tensor, type.device, constant=False)
        for x in kept:
            if isinstance(x, PendingGroup):
                x._value, x.members = -1, [numbers[value] for value in x.members]
            else:
                x._value = numbers[x._value]
        self._early = []
        self._columns_counted = self._bytes = self._settled = self._next_look = 0
        # Only what had to be copied makes the next time costly.
        self._limit = thresholds.garbage_bytes + 2 * self._size() - moved
        return numbers

    def known(self, value: int) -> Tensor | None:
        """Return the tensor of a constant or of a value that is computed already, or else None."""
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
        later: Sequence[Output] = (),
    ) -> list[Tensor]:
        tape = self._tape
        calls = tape.calls() if chosen is None else tape.calls().select(chosen)
        signatures, columns = tape.signatures, len(self.executor.layout.types)
        needs = None if last else self._needs(calls, chosen if early else None, later)
        if not early:  # its lists take several times the memory of the arrays
            tape.clear()
            self._costs = Costs()
        try:
            tensors = self.executor.run(signatures, calls, outputs, early, last, needs)
        except BaseException as error:
            if self.fail and early and isinstance(error, Exception):
                self.executor.take_back(columns)
            else:
                self.failure = error
            raise
        if needs:
            self._bytes = self.executor.bytes_held()
            self._columns_counted = len(self.executor.layout.types)
        return tensors

    def _needs(self, calls: Calls, early: Ints | None, later: Sequence[Output]) -> Needs | None:
        """Return what must outlast a run of these calls, or None if too little can be freed."""
        if not len(calls.table):
            return None
        made = self._costs.of(self._tape).bytes_made_by(calls)
        if made < thresholds.freed_bytes or (held := self.held()) is None:
            return None
        values = [held.values]
        if early is not None:
            table, waits = self._unsettled()
            waits[early - self._settled] = False
            places = ranges(table[waits, FIRST_OPERAND], table[waits, OPERAND_COUNT])
            values.append(self._tape.calls().operands[places])
        return Needs(np.concatenate(values + [x.values for x in later]), self.has_gradients())

    def _size(self) -> int:
        """Estimate the bytes that the tape and the computed values take."""
        tape, columns = self._tape, len(self.executor.layout.types)
        self._bytes += self.executor.bytes_from(self._columns_counted)
        self._columns_counted = columns
        records = _PER_VALUE * (tape.values + len(tape)) + _PER_SIGNATURE * len(tape.signatures)
        return self._bytes + _PER_COLUMN * columns + records
