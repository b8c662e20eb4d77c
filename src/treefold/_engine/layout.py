"""Where computed values live, and how to read any list of them.

Each result of a step is a slab: a tensor with a row per value. A slab that is only ever read
whole is handed on as it is. Any other is stored in its type's one buffer, and gathered by index.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from treefold._engine.arrays import (
    Ints,
    bounds,
    distinct_pairs,
    ints,
    owners,
    ranges,
    slices,
    with_room,
)
from treefold._engine.signature import RowType


class Values(NamedTuple):
    """Values of one type, to be read as one tensor."""

    type: RowType
    numbers: Ints


class Read(NamedTuple):
    """How to get one tensor: the only source itself if `whole`, else rows of the type's buffer."""

    type: RowType
    whole: bool
    sources: list[int]
    indices: slice


class Layout:
    """Where each computed value lives. It lasts across schedules, so execution can resume."""

    def __init__(self, stores_all: bool = False) -> None:
        self.stores_all = stores_all
        """Whether no slab is handed on whole, since compiled kernels work on the buffers."""
        self.slab_of = ints([])
        """The slab of each value, or -1 until it is scheduled."""
        self.row_of = ints([])
        self.slab_types: list[RowType] = []
        self.slab_sizes = ints([])
        self.slab_starts = ints([])
        """The first buffer row of each slab, or -1 if it is not stored."""
        self.buffer_sizes: dict[RowType, int] = {}
        self._newly_stored: list[int] = []

    def has(self, value: int) -> bool:
        return value < len(self.slab_of) and self.slab_of.item(value) >= 0

    def add_slabs(self, types: Sequence[RowType], values: Ints, sizes: Ints) -> int:
        """Place values, given slab after slab, and return the number of the first slab."""
        first = len(self.slab_types)
        self.slab_types += types
        self.reserve(int(values.max(initial=-1)) + 1)
        self.slab_of[values] = first + owners(sizes)
        self.row_of[values] = ranges(0, sizes)
        self.slab_sizes[first : first + len(sizes)] = sizes
        return first

    def reads(self, types: Sequence[RowType], values: Ints, sizes: Ints) -> tuple[list[Read], Ints]:
        """Plan reads of these sizes from values given read after read; also their buffer rows."""
        slabs, rows, read = self.slab_of[values], self.row_of[values], owners(sizes)
        edges = bounds(sizes)
        in_place = (
            (rows == ranges(0, sizes))
            & (slabs == slabs[edges[read]])
            & (self.slab_sizes[slabs] == sizes[read])
        )
        scattered = np.bincount(read[~in_place], minlength=len(sizes)) > 0
        scattered |= self.stores_all
        source_reads, sources = distinct_pairs(read, slabs)
        self.store(sources[scattered[source_reads]])
        # A stored slab gives up its own tensor, so even a whole read of it uses the buffer.
        whole = np.zeros(len(sizes), dtype=np.bool_)
        whole[source_reads] = self.slab_starts[sources] < 0

        source_edges = bounds(np.bincount(source_reads, minlength=len(sizes)))
        source_list = sources.tolist()
        lists = [source_list[part] for part in slices(source_edges)]
        reads = list(map(Read, types, whole.tolist(), lists, slices(edges)))
        return reads, self.slab_starts[slabs] + rows

    def take_newly_stored(self) -> list[int]:
        """The slabs that were given a place in a buffer since this was last asked."""
        slabs, self._newly_stored = self._newly_stored, []
        return slabs

    def reserve(self, values: int) -> None:
        self.slab_of = with_room(self.slab_of, values)
        self.row_of = with_room(self.row_of, values)
        self.slab_sizes = with_room(self.slab_sizes, len(self.slab_types))
        self.slab_starts = with_room(self.slab_starts, len(self.slab_types))

    def store(self, slabs: Ints) -> None:
        for slab in sorted(set(slabs[self.slab_starts[slabs] < 0].tolist())):
            self._newly_stored.append(slab)
            type = self.slab_types[slab]
            start = self.slab_starts[slab] = self.buffer_sizes.get(type, 0)
            self.buffer_sizes[type] = start + int(self.slab_sizes[slab])
