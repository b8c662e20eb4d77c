"""Keep the host's copy of the constants that went to a device.

Reading one of them then needs no wait, and indices can be checked before a kernel meets them.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from treefold._ir.rows import RowType
from treefold._plan.plan import Plan, Read
from treefold._ragged.arrays import Array, Ints, ints, with_room
from treefold._ragged.jagged import Jagged


class KnownColumns(dict[int, Any]):
    """Maps the number of a constant column to its tensor, or list of tensors, on the host."""

    def __init__(self) -> None:
        self._indices = ints([])
        self._origins: dict[RowType, tuple[Ints, Ints]] = {}  # each buffer row's column and row

    def begin(self, plan: Plan) -> None:
        self._indices = plan.indices
        for number, type, place in plan.stores:
            if number in self and not type.dtype.is_floating_point:
                before = self._origins.get(type, (ints([]),) * 2)
                columns, rows = (with_room(x, plan.buffer_sizes[type]) for x in before)
                own = plan.indices[place] if plan.recycled else place
                columns[own], rows[own] = number, np.arange(len(self[number]))
                self._origins[type] = columns, rows

    def integers(
        self, reads: Sequence[Read], tensors: Sequence[Tensor | Jagged]
    ) -> list[tuple[Tensor, Array]]:
        """Return a step's integer arguments whose numbers are known, each with those numbers."""
        found, remaining = [], iter(tensors)
        for read in reads:
            start = read.indices.start
            for size, sources in zip(read.sizes, read.parts, strict=True):
                x, part = next(remaining), slice(start, start := start + size)
                if not x.dtype.is_floating_point and sources and all(y in self for y in sources):
                    numbers = [y.ravel() for y in self._rows(read, part)]
                    found.append((x.rows if isinstance(x, Jagged) else x, np.concatenate(numbers)))
        return found

    def _rows(self, read: Read, part: slice) -> Iterator[Array]:
        for piece in read.pieces:
            yield from self._rows(piece, piece.indices)
        if read.pieces:
            return
        places = self._indices[part]
        if read.whole or read.type.varies:
            groups = [(read.sources[0], places)]
        else:
            columns, rows = (x[places] for x in self._origins[read.type])
            groups = [(number, rows[columns == number]) for number in set(columns.tolist())]
        for number, rows in groups:
            if type(column := self[number]) is list:
                yield from (column[row].numpy() for row in rows.tolist())
            else:
                yield column.numpy()[rows]
