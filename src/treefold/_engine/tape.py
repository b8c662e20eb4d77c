"""Recorded calls as flat integer arrays.

Values are numbered in the order they appear. A call's results are consecutive numbers, and its
operands all come before them, so the order of recording is always a valid order of execution.
"""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import filterfalse
from struct import Struct
from typing import NamedTuple

import numpy as np

from treefold._engine.arrays import Ints, bounds, ints, ranges
from treefold._engine.signature import Signature

# The columns of the table of calls.
SIGNATURE, EXAMPLE, FIRST_RESULT, FIRST_OPERAND, OPERAND_COUNT, FIRST_LENGTH = range(6)
_COLUMNS = 6
_row = Struct(f"{_COLUMNS}q").pack


class Calls(NamedTuple):
    table: Ints
    """A row per call, in the order of recording."""
    operands: Ints
    """The values that each call reads, slot by slot."""
    lengths: Ints
    """The length of each of each call's lists."""
    values: int
    """How many values are numbered, constants included."""


class Call(NamedTuple):
    signature: int
    example: int
    first_result: int
    operands: Sequence[int]
    lengths: Sequence[int]


class Tape:
    """Calls as they are being recorded."""

    def __init__(self) -> None:
        self.signatures: list[Signature] = []
        self.values = 0
        self._table = array("q")
        self._operands = array("q")
        self._lengths = array("q")

    def __len__(self) -> int:
        return len(self._table) // _COLUMNS

    def __getitem__(self, index: int) -> Call:
        signature, example, result, operand, count, length = self._table[
            index * _COLUMNS : (index + 1) * _COLUMNS
        ]
        lengths = self._lengths[length : length + self.signatures[signature].lists]
        return Call(signature, example, result, self._operands[operand : operand + count], lengths)

    def signatures_from(self, start: int) -> Iterator[Signature]:
        """The signature of each call from this one on."""
        return map(self.signatures.__getitem__, self._table[start * _COLUMNS :: _COLUMNS])

    @classmethod
    def replay(cls, signatures: Sequence[Signature], calls: Calls) -> Iterator[Call]:
        """Finished calls, one by one."""
        tape = cls()
        tape.signatures += signatures
        tape._table.frombytes(calls.table.tobytes())
        tape._operands.frombytes(calls.operands.tobytes())
        tape._lengths.frombytes(calls.lengths.tobytes())
        return map(tape.__getitem__, range(len(tape)))

    def add_constant(self, count: int = 1) -> int:
        """Number values that no call makes, and return the first."""
        self.values += count
        return self.values - count

    def add_call(
        self, signature: int, example: int, operands: list[int], lengths: list[int], results: int
    ) -> int:
        """Record a call and return the number of its first result."""
        first = self.values
        self.values = first + results
        self._table.frombytes(
            _row(signature, example, first, len(self._operands), len(operands), len(self._lengths))
        )
        self._operands.fromlist(operands)
        if lengths:
            self._lengths.fromlist(lengths)
        return first

    def clear(self) -> None:
        self.signatures.clear()
        self.values = 0
        del self._table[:], self._operands[:], self._lengths[:]

    def ancestors(self, values: Iterable[int], known: Callable[[int], bool]) -> list[int]:
        """The calls that these values wait for, in order. Constants must be `known`."""
        found: set[int] = set()
        stack, table, operands = list(values), self._table, self._operands
        with memoryview(table) as view, view[FIRST_RESULT::_COLUMNS] as first_results:
            for value in filterfalse(known, stack):
                if (call := bisect_right(first_results, value) - 1) not in found:
                    found.add(call)
                    start = table[call * _COLUMNS + FIRST_OPERAND]
                    stack += operands[start : start + table[call * _COLUMNS + OPERAND_COUNT]]
        return sorted(found)

    def some_calls(self, chosen: Ints) -> Calls:
        """Only these calls, in time that does not depend on how many others there are."""
        whole, operands, lengths = (
            np.frombuffer(x, np.int64) for x in (self._table, self._operands, self._lengths)
        )
        whole = whole.reshape(-1, _COLUMNS)
        table, last = whole[chosen], chosen == len(whole) - 1
        list_stops = np.where(last, len(lengths), whole[chosen + ~last, FIRST_LENGTH])
        lists = list_stops - table[:, FIRST_LENGTH]
        operands = operands[ranges(table[:, FIRST_OPERAND], table[:, OPERAND_COUNT])]
        lengths = lengths[ranges(table[:, FIRST_LENGTH], lists)]
        table[:, FIRST_OPERAND] = bounds(table[:, OPERAND_COUNT])[:-1]
        table[:, FIRST_LENGTH] = bounds(lists)[:-1]
        return Calls(table, operands, lengths, self.values)

    def calls(self) -> Calls:
        table = ints(self._table).reshape(-1, _COLUMNS)
        return Calls(table, ints(self._operands), ints(self._lengths), self.values)


def merge(
    examples: Sequence[Calls], signatures: Iterable[Sequence[int]], first_examples: Ints
) -> Calls:
    """Join calls that were recorded apart. Values are renumbered to follow one another.

    `signatures` gives, for each example, the common number of each of its own signatures.
    """
    tables, operands, lengths, values = zip(*examples, strict=True)
    numbers = list(signatures)
    sizes = [len(table) for table in tables]
    first_values = bounds(values)
    operand_counts = [len(part) for part in operands]

    shift = np.zeros((len(examples), _COLUMNS), dtype=np.int64)
    shift[:, SIGNATURE] = bounds([len(part) for part in numbers])[:-1]
    shift[:, EXAMPLE] = first_examples
    shift[:, FIRST_RESULT] = first_values[:-1]
    shift[:, FIRST_OPERAND] = bounds(operand_counts)[:-1]
    shift[:, FIRST_LENGTH] = bounds([len(part) for part in lengths])[:-1]
    table = np.concatenate(tables) + shift.repeat(sizes, axis=0)
    table[:, SIGNATURE] = ints([n for part in numbers for n in part])[table[:, SIGNATURE]]
    joined = np.concatenate(operands) + first_values[:-1].repeat(operand_counts)
    return Calls(table, joined, np.concatenate(lengths), int(first_values[-1]))
