"""Where computed values live, and how to read any list of them.

Each result of a step is a block: a tensor with a row per value. A block that is only ever read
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
        """Whether no block is handed on whole, since compiled kernels work on the buffers."""
        self.block_of = ints([])
        """The block of each value, or -1 until it is scheduled."""
        self.row_of = ints([])
        self.block_types: list[RowType] = []
        self.block_sizes = ints([])
        self.block_starts = ints([])
        """The first buffer row of each block, or -1 if it is not stored."""
        self.buffer_sizes: dict[RowType, int] = {}
        self._newly_stored: list[int] = []

    def has(self, value: int) -> bool:
        return value < len(self.block_of) and self.block_of.item(value) >= 0

    def add_blocks(self, types: Sequence[RowType], values: Ints, sizes: Ints) -> int:
        """Place values, given block after block, and return the number of the first block."""
        first = len(self.block_types)
        self.block_types += types
        self.reserve(int(values.max(initial=-1)) + 1)
        self.block_of[values] = first + owners(sizes)
        self.row_of[values] = ranges(0, sizes)
        self.block_sizes[first : first + len(sizes)] = sizes
        return first

    def reads(self, types: Sequence[RowType], values: Ints, sizes: Ints) -> tuple[list[Read], Ints]:
        """Plan reads of these sizes from values given read after read; also their buffer rows."""
        blocks, rows, read = self.block_of[values], self.row_of[values], owners(sizes)
        edges = bounds(sizes)
        in_place = (
            (rows == ranges(0, sizes))
            & (blocks == blocks[edges[read]])
            & (self.block_sizes[blocks] == sizes[read])
        )
        scattered = np.bincount(read[~in_place], minlength=len(sizes)) > 0
        scattered |= self.stores_all
        source_reads, sources = distinct_pairs(read, blocks)
        self.store(sources[scattered[source_reads]])
        # A stored block gives up its own tensor, so even a whole read of it uses the buffer.
        whole = np.zeros(len(sizes), dtype=np.bool_)
        whole[source_reads] = self.block_starts[sources] < 0

        source_edges = bounds(np.bincount(source_reads, minlength=len(sizes)))
        source_list = sources.tolist()
        lists = [source_list[part] for part in slices(source_edges)]
        reads = list(map(Read, types, whole.tolist(), lists, slices(edges)))
        return reads, self.block_starts[blocks] + rows

    def take_newly_stored(self) -> list[int]:
        """The blocks that were given a place in a buffer since this was last asked."""
        blocks, self._newly_stored = self._newly_stored, []
        return blocks

    def reserve(self, values: int) -> None:
        self.block_of = with_room(self.block_of, values)
        self.row_of = with_room(self.row_of, values)
        self.block_sizes = with_room(self.block_sizes, len(self.block_types))
        self.block_starts = with_room(self.block_starts, len(self.block_types))

    def store(self, blocks: Ints) -> None:
        for block in sorted(set(blocks[self.block_starts[blocks] < 0].tolist())):
            self._newly_stored.append(block)
            type = self.block_types[block]
            start = self.block_starts[block] = self.buffer_sizes.get(type, 0)
            self.buffer_sizes[type] = start + int(self.block_sizes[block])
