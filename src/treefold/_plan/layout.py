"""Where each value lives: its column, its row there, and the column's place in a buffer.

A layout lasts across the plans of one batch, so that later steps can read what earlier ones made.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import repeat

import numpy as np

from treefold._ir.rows import RowType
from treefold._plan.order import distinct_pairs, stable_order
from treefold._plan.plan import Column, OnDemand, Read, grouped, parts_between, records
from treefold._ragged.arrays import (
    Bools,
    Ints,
    bounds,
    ints,
    owners,
    packed,
    ranges,
    slices,
    with_room,
)

# Neighbouring tensors of up to this many elements are gathered by one kernel. Beyond, that saves
# nothing, and one of them that is saved for backward would keep the others alive.
_MAX_JOINED = 2**14


class Layout:
    """The columns of one batch, and the column and row of each value."""

    def __init__(self, stores_all: bool = False) -> None:
        self.stores_all = stores_all
        """Whether each tensor is gathered by itself from a buffer, as compiled kernels need."""
        self.column_of, self.row_of = ints([]), ints([])
        """The column of each value and its row there, or -1 until the value is planned."""
        self.types: list[RowType] = []
        self.sizes, self.starts = ints([]), ints([])
        """The rows of each column, and its first row in the buffer or -1 if it is not stored."""
        self.is_data = ints([])
        """For each column, 1 if it is known to need no gradient."""
        self.varying: set[int] = set()
        self.buffer_sizes: dict[RowType, int] = {}

    def has(self, value: int) -> bool:
        return value < len(self.column_of) and self.column_of.item(value) >= 0

    def type_of(self, value: int) -> RowType:
        return self.types[self.column_of.item(value)]

    def reserve(self, values: int) -> None:
        self.column_of, self.row_of = (with_room(x, values) for x in (self.column_of, self.row_of))

    def add(self, types: Sequence[RowType], values: Ints, sizes: Ints) -> int:
        """Place values, given column after column, and return the number of the first column."""
        first = len(self.types)
        self.types += types
        if any(type.varies for type in set(types)):
            self.varying.update([n for n, type in enumerate(types, first) if type.varies])
        self.sizes, self.starts = (with_room(x, len(self.types)) for x in (self.sizes, self.starts))
        self.sizes[first : len(self.types)] = sizes
        self.is_data = with_room(self.is_data, len(self.types))
        self.column_of[values] = np.arange(first, len(self.types)).repeat(sizes)
        self.row_of[values] = ranges(0, sizes)
        return first

    def take_back(self, first: int) -> None:
        """Forget the values in columns from `first` on, which were not computed after all."""
        self.column_of[self.column_of >= first] = -1

    def add_constants(self, type: RowType, values: Ints) -> int:
        self.reserve(int(values.max(initial=-1)) + 1)
        return self.add([type], values, ints([len(values)]))

    def column(self, number: int) -> Column:
        """Return one column, with the buffer rows that it has now."""
        start = self.starts.item(number)
        rows = None if start < 0 else slice(start, start + self.sizes.item(number))
        return Column(number, self.types[number], rows)

    def columns(self, numbers: Ints) -> Sequence[Column]:
        """Return the columns with these numbers, with the buffer rows that they have now."""
        starts, types = self.starts[numbers], self.types
        own, starts, stops = np.stack([numbers, starts, starts + self.sizes[numbers]]).tolist()

        def columns(part: slice) -> list[Column]:
            rows = [None if x.start < 0 else x for x in map(slice, starts[part], stops[part])]
            return records(Column, own[part], map(types.__getitem__, own[part]), rows)

        return OnDemand(columns, range(len(own)))

    def store(self, columns: Ints) -> Ints:
        """Give these columns places in their buffers. Return those that had none."""
        new = columns[self.starts[columns] < 0]
        new = ints(sorted(set(new.tolist()) - self.varying)) if self.varying else _distinct(new)
        types = list(map(self.types.__getitem__, new.tolist()))
        numbers = {type: number for number, type in enumerate(dict.fromkeys(types))}
        step_types = packed(list(map(numbers.__getitem__, types)))
        for type, number in numbers.items():
            own = new[step_types == number]
            edges = self.buffer_sizes.get(type, 0) + bounds(self.sizes[own])
            self.starts[own], self.buffer_sizes[type] = edges[:-1], edges.item(-1)
        return new

    def stored_rows(self, values: Ints) -> tuple[Ints, Ints, Ints]:
        """Store the values' columns. Return each value's row and column, and those newly stored."""
        columns = self.column_of[values]
        stored = self.store(columns)
        return self.starts[columns] + self.row_of[values], columns, stored

    def reads(
        self, types: Sequence[RowType], values: Ints, sizes: Ints, steps: Ints, start: int = 0
    ) -> tuple[Sequence[list[Read]], Ints, Ints]:
        """Plan how to get tensors of these sizes, whose values are given one after another.

        Return the reads of each step, whose tensors `steps` bounds; all their buffer rows; and the
        columns that had to be stored for them. `start` is where the rows will begin in the plan's
        indices, and must be 0 if any type varies.
        """
        columns, rows, edges = self.column_of[values], self.row_of[values], bounds(sizes)
        readers, sources = distinct_pairs(owners(sizes), columns)
        counts = np.bincount(readers, minlength=len(sizes))
        whole = (counts[readers] == 1) & (self.sizes[sources] == sizes[readers])
        if self.stores_all:
            whole &= np.isin(sources, list(self.varying)) if self.varying else False
        if whole.any():  # but perhaps in another order
            own = sizes[readers[whole]]
            in_place = rows[ranges(edges[readers[whole]], own)] == ranges(0, own)
            whole[whole.copy()] = np.logical_and.reduceat(in_place, bounds(own)[:-1])
        stored = self.store(sources[~whole])
        # A stored column gives up its own tensor, so even a whole read of it uses the buffer.
        taken = np.zeros(len(sizes), dtype=np.bool_)
        taken[readers] = whole & (self.starts[sources] < 0)
        flat, firsts = sources.tolist(), bounds(counts)
        indices, loose = self.starts[columns].clip(0) + rows, {}
        if self.varying or any(type.varies for type in set(types)):
            for place in (~taken & (sizes > 0)).nonzero()[0].tolist():
                own = flat[firsts[place] : firsts[place + 1]]
                if types[place].varies or not self.varying.isdisjoint(own):
                    part = slice(*edges[place : place + 2].tolist())
                    loose[place] = self._loose(types[place], own, part, columns, indices)
        taken[list(loose)] = True
        cuts = _joined(types, sizes, taken, steps, 0 if self.stores_all else _MAX_JOINED)
        tensors, of_sources, of_rows = np.stack([cuts, firsts[cuts], edges[cuts] + start]).tolist()
        is_whole, rows_of_each, sources_of_each = taken.tolist(), sizes.tolist(), counts.tolist()

        def reads(part: slice) -> Iterable[Read]:
            own, first = list(parts_between(tensors, part)), tensors[part]
            found = records(
                Read,
                map(types.__getitem__, first),
                map(is_whole.__getitem__, first),
                map(flat.__getitem__, parts_between(of_sources, part)),
                parts_between(of_rows, part),
                map(rows_of_each.__getitem__, own),
                map(sources_of_each.__getitem__, own),
                repeat(()),
                repeat(None),
            )
            return map(loose.get, first, found) if loose else found

        each = partial(grouped, OnDemand(reads, range(len(cuts) - 1)), cuts.searchsorted(steps))
        return OnDemand(each, range(len(steps) - 1)), indices, stored

    def _loose(
        self, type: RowType, sources: list[int], part: slice, columns: Ints, indices: Ints
    ) -> Read:
        """Plan a read that joins pieces of other types, and sort its `indices` by piece."""
        groups: dict[RowType | int, list[int]] = {}
        for source in sources:
            key = source if source in self.varying else self.types[source]
            groups.setdefault(key, []).append(source)
        counts, order = [part.stop - part.start], None
        if len(groups) > 1:
            numbers = {source: n for n, group in enumerate(groups.values()) for source in group}
            keys = ints([numbers[x] for x in sources])[ints(sources).searchsorted(columns[part])]
            counts = np.bincount(keys).tolist()
            if (keys[1:] < keys[:-1]).any():
                indices[part] = indices[part][moved := stable_order(keys)]
                order = moved.argsort()
        places = zip(groups.values(), slices(part.start + bounds(counts)), counts, strict=True)
        pieces = [Read(self.types[x[0]], False, x, rows, [n], [len(x)]) for x, rows, n in places]
        return Read(type, False, sources, part, [sum(counts)], [len(sources)], pieces, order)


def _joined(types: Sequence[RowType], sizes: Ints, alone: Bools, steps: Ints, limit: int) -> Ints:
    """Return the bounds of the reads. Neighbouring tensors of up to `limit` numbers share one."""
    numbers, step_types = sizes * packed([x.numel for x in types]), packed(list(map(id, types)))
    alone = alone | (numbers == 0) | (numbers > limit)
    starts = np.ones(len(types) + 1, np.bool_)
    starts[1:-1] = alone[1:] | alone[:-1] | (step_types[1:] != step_types[:-1])
    starts[steps] = True
    return starts.nonzero()[0]


def _distinct(numbers: Ints) -> Ints:
    lowest = numbers.min(initial=np.iinfo(np.int64).max)
    found: Ints = np.bincount(numbers - lowest).nonzero()[0] + lowest
    return found
