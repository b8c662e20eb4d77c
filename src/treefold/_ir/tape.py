"""Recorded calls, as flat lists of integers.

Values are numbered in the order they appear. A call's results are consecutive numbers, and its
operands all come before them, so the order of recording is always a valid order of execution.

>>> tape = Tape()
>>> x = tape.add_constant()
>>> y = tape.add_call(signature=0, example=0, operands=[x, x], lengths=(), results=1)
>>> tape[0]
Call(signature=0, example=0, first_result=1, operands=[0, 0], lengths=[])
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, filterfalse
from typing import NamedTuple

import numpy as np

from treefold._ir.signature import Signature
from treefold._ragged.arrays import Ints, ints, packed, with_room

# The columns of the table of calls.
SIGNATURE, EXAMPLE, FIRST_RESULT, FIRST_OPERAND, OPERAND_COUNT, FIRST_LENGTH = range(6)
_COLUMNS = 6
Operands = Sequence[int]  # the numbers of the values that a call reads, slot by slot
Lengths = Sequence[int]  # how many members each of a call's lists has


class Calls(NamedTuple):
    """Finished calls, as arrays."""

    table: Ints
    """A row per call, in the order of recording."""
    operands: Ints
    """The values that each call reads, slot by slot."""
    lengths: Ints
    """The length of each of each call's lists."""
    values: int
    """How many values are numbered, constants included."""

    def maker(self, signatures: Sequence[Signature], value: int) -> Signature:
        """Return the signature of the last call whose results do not start after this value."""
        call = bisect_right(self.table[:, FIRST_RESULT], value) - 1
        return signatures[self.table.item(call, SIGNATURE)]

    def select(self, chosen: Ints) -> "Calls":
        """Return only the chosen calls. Operands and lengths stay where they are."""
        return self._replace(table=self.table[chosen])


class Call(NamedTuple):
    signature: int
    example: int
    first_result: int
    operands: list[int]
    lengths: list[int]


class Tape:
    """Calls as they are being recorded. A signature is known by its place in `signatures`."""

    def __init__(self) -> None:
        self.signatures: list[Signature] = []
        self.values = 0
        self.table: list[int] = []
        self.operands: list[int] = []
        self.lengths: list[int] = []
        """These three are as in `Calls`. They are never replaced, as shortcuts append to them."""
        self._first_results: list[int] = []  # a column of the table, to search in
        self._arrays, self._copied = [ints([])] * 3, [0] * 3

    @classmethod
    def of(cls, calls: Calls) -> "Tape":
        tape = cls()
        tape.table, tape.operands, tape.lengths = (x.ravel().tolist() for x in calls[:3])
        tape.values = calls.values
        return tape

    def __len__(self) -> int:
        return len(self.table) // _COLUMNS

    def __getitem__(self, index: int) -> Call:
        row = self.table[index * _COLUMNS : (index + 2) * _COLUMNS]
        signature, example, result, operand, count, length = row[:_COLUMNS]
        lengths = self.lengths[length : row[-1] if len(row) > _COLUMNS else None]
        return Call(signature, example, result, self.operands[operand : operand + count], lengths)

    def signatures_from(self, start: int) -> Iterator[Signature]:
        """Yield the signature of each call, from the call with this index on."""
        return map(self.signatures.__getitem__, self.table[start * _COLUMNS :: _COLUMNS])

    def add_signature(self, signature: Signature) -> None:
        """Give a signature its number on this tape."""
        signature.number = len(self.signatures)
        self.signatures.append(signature)

    def add_constant(self, count: int = 1) -> int:
        """Number values that no call makes, and return the first."""
        self.values += count
        return self.values - count

    def add_call(
        self, signature: int, example: int, operands: Operands, lengths: Lengths, results: int
    ) -> int:
        """Record a call and return the number of its first result."""
        first, all_operands, all_lengths = self.values, self.operands, self.lengths
        self.values = first + results
        self.table += signature, example, first, len(all_operands), len(operands), len(all_lengths)
        all_operands += operands
        if lengths:
            all_lengths += lengths
        return first

    def clear(self) -> None:
        for numbers in (self.table, self.operands, self.lengths, self._first_results):
            numbers.clear()
        self.signatures, self.values = [], 0
        self._arrays, self._copied = [ints([])] * 3, [0] * 3

    def ancestors(self, values: Iterable[int], known: Callable[[int], bool]) -> list[int]:
        """List the calls that these values wait for, in order. Constants must be `known`."""
        table, operands, first_results = self.table, self.operands, self._starts()
        found: set[int] = set()
        stack = list(values)
        for value in filterfalse(known, stack):
            if (call := bisect_right(first_results, value) - 1) not in found:
                found.add(call)
                start = table[call * _COLUMNS + FIRST_OPERAND]
                stack += operands[start : start + table[call * _COLUMNS + OPERAND_COUNT]]
        return sorted(found)

    def replace(self, old: int, new: int, has_run: Callable[[int], bool]) -> bool:
        """Make the calls that read `old` read `new`. Return False if one of them has run.

        `has_run` is given a call's first result.
        """
        table, operands, calls = self.table, self.operands, range(len(self))
        maker = bisect_right(self._starts(), old)
        place = table[maker * _COLUMNS + FIRST_OPERAND] if maker < len(calls) else len(operands)
        with suppress(ValueError):
            while True:
                place = operands.index(old, place)
                call = bisect_right(calls, place, key=lambda i: table[i * _COLUMNS + FIRST_OPERAND])
                if has_run(table[(call - 1) * _COLUMNS + FIRST_RESULT]):
                    return False
                operands[place] = new
                if place < self._copied[1]:
                    self._arrays[1][place] = new
        return True

    def maker(self, value: int) -> Signature:
        """Return the signature of the last call whose results do not start after this value."""
        return self.signatures[self.table[(bisect_right(self._starts(), value) - 1) * _COLUMNS]]

    def _starts(self) -> list[int]:
        known = self._first_results
        known += self.table[len(known) * _COLUMNS + FIRST_RESULT :: _COLUMNS]
        return known

    def calls(self) -> Calls:
        """Return all calls so far as arrays. Only those added since the last time are copied."""
        parts = []
        for i, numbers in enumerate([self.table, self.operands, self.lengths]):
            start, stop = self._copied[i], len(numbers)
            if stop > start > 0:
                self._arrays[i] = with_room(self._arrays[i], stop)
                self._arrays[i][start:stop] = packed(numbers[start:])
            elif stop > start:
                self._arrays[i] = packed(numbers)
            self._copied[i] = stop
            parts.append(self._arrays[i][:stop])
        return Calls(parts[0].reshape(-1, _COLUMNS), parts[1], parts[2], self.values)


def merge(parts: Sequence[Calls], signatures: Sequence[Sequence[int]], examples: Ints) -> Calls:
    """Join calls that were recorded apart. Values are renumbered to follow one another.

    For each part, `signatures` has the common number of each of its own signatures, and `examples`
    the number of its first example.
    """
    tables, operands, lengths, values = zip(*parts, strict=True)
    sizes = ints([[*map(len, x)] for x in (tables, operands, lengths, signatures)] + [values])
    _, first_operand, first_length, first_signature, first_value = sizes.cumsum(1) - sizes
    shift = np.zeros((len(parts), _COLUMNS), dtype=np.int64)
    shift[:, SIGNATURE], shift[:, EXAMPLE] = first_signature, examples
    shift[:, FIRST_RESULT], shift[:, FIRST_OPERAND] = first_value, first_operand
    shift[:, FIRST_LENGTH] = first_length
    table = np.concatenate(tables)
    table += shift.repeat(sizes[0], axis=0)
    table[:, SIGNATURE] = ints([*chain.from_iterable(signatures)])[table[:, SIGNATURE]]
    joined = np.concatenate(operands) + first_value.repeat(sizes[1])
    return Calls(table, joined, np.concatenate(lengths), sum(values))
