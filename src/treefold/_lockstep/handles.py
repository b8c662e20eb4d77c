"""The tensors of examples in lockstep, each of which is a row of some column.

A variable holds a group's tensors as one `Tensors`. Only a statement that runs as Python for each
example gets a `Handle` for each.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import compress, repeat
from operator import attrgetter
from typing import Any, NoReturn

import numpy as np
import torch

from treefold._device.transfers import HOST, exact
from treefold._lockstep.columns import HandleColumn, joined, taken
from treefold._ragged.arrays import Array, Ints, ints

_COLUMN, _ROW = attrgetter("_column"), attrgetter("_row")


class Opaque(Exception):
    """Code has done something to a stand-in that only a trace can do."""


class StandIn:
    """An object on which nothing works, unless a subclass says so."""

    __slots__ = ()

    def __bool__(self) -> bool:
        raise Opaque

    def __contains__(self, item: object) -> bool:
        raise Opaque

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise Opaque

    __eq__ = __ne__ = __repr__ = __format__ = __array__ = _refuse
    __hash__ = __array_ufunc__ = None  # type: ignore[assignment]


class Handle(StandIn):
    """One example's tensor. Python can read it and go through it, and all else needs a trace."""

    __slots__ = ("_column", "_row")

    def __init__(self, column: HandleColumn, row: int) -> None:
        self._column, self._row = column, row

    def _follow(self) -> HandleColumn:
        """Move on to the value that writes in place have left, and return its column."""
        while (successors := self._column.successors) and self._row in successors:
            self._column, self._row = successors[self._row]
        return self._column

    def _current(self) -> HandleColumn:
        column = self._follow() if self._column.successors else self._column
        if column.is_group or not column.store.is_current:
            raise Opaque
        return column

    @property
    def shape(self) -> torch.Size:
        if self._column.is_group:
            raise Opaque
        return self._column.shapes[self._row]

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def __len__(self) -> int:
        if self._column.is_group:
            raise Opaque
        return self._column.lengths.item(self._row)

    def item(self) -> Any:
        if (number := self._current().items[self._row]) is None:
            raise Opaque
        return number

    def tolist(self) -> object:
        return self._current().rows[self._row].tolist()

    def numpy(self) -> Array:
        if (column := self._current()).jagged.requires_grad or not column.store.lend:
            raise Opaque
        return column.arrays[self._row][...]

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> "Handle":
        """Copy data to another device, which no trace can. The whole column goes at once."""
        if not isinstance(device, torch.device | str):  # it is a weight, say
            device, dtype = device.device, device.dtype
        column, device = self._current(), exact(device)
        if column.jagged.requires_grad or device == column.jagged.device:
            raise Opaque
        return Handle(column.copy_on(device, dtype or column.jagged.dtype), self._row)

    def cpu(self) -> "Handle":
        return self.to(HOST)

    def cuda(self) -> "Handle":
        return self.to("cuda")

    def requires_grad_(self, *_: object, **__: object) -> NoReturn:
        """Stand for the method, whose calls are made for a whole group."""
        raise Opaque

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __iter__(self) -> Iterator["Handle"]:
        column, length = self._current(), len(self)
        if column.jagged.requires_grad and not torch.is_grad_enabled():
            raise Opaque  # the slices are kept for all readers, with their gradient
        columns, rows = column.slices
        return map(Handle, columns[:length], rows[:length, self._row].tolist())

    def __reversed__(self) -> Iterator["Handle"]:
        return iter([*self][::-1])


class Tensors:
    """A tensor for each example of a group, all of one dtype and rank.

    For each, `which` of the `columns` it is in is None if there is only one. Its `rows` are None if
    they are all of that one's, in order.
    """

    __slots__ = ("_gathered", "_near", "columns", "rows", "which")

    def __init__(
        self, columns: Sequence[HandleColumn], rows: Ints | None = None, which: Ints | None = None
    ) -> None:
        self.columns, self.rows, self.which = columns, rows, which
        self._gathered = columns[0] if rows is None else None
        self._near: tuple[HandleColumn, Ints] | None = None  # a smaller column that has them all

    @staticmethod
    def of(handles: Sequence[Handle]) -> "Tensors | None":
        """Return these tensors as one, or None if they differ in dtype or rank."""
        columns, rows = list(map(_COLUMN, handles)), list(map(_ROW, handles))
        if columns.count(first := columns[0]) == len(columns):
            is_all = len(rows) == first.count and rows == [*range(len(rows))]
            return Tensors((first,), None if is_all else ints(rows))
        places = {x: place for place, x in enumerate(dict.fromkeys(columns))}
        which = ints(list(map(places.__getitem__, columns)))
        return Tensors(list(places), ints(rows), which) if _are_alike(list(places)) else None

    @staticmethod
    def merged(parts: Sequence[tuple[Ints, "Tensors"]], count: int) -> "Tensors | None":
        """Put together parts, each of which comes with its places. None if they are not alike."""
        places, rows, which = dict[HandleColumn, int](), *np.empty((2, count), np.int64)
        for own, x in parts:
            numbers = [places.setdefault(column, len(places)) for column in x.columns]
            which[own] = numbers[0] if x.which is None else ints(numbers)[x.which]
            rows[own] = np.arange(len(own)) if x.rows is None else x.rows
        is_one = len(places) == 1
        return (
            Tensors([*places], rows, None if is_one else which) if _are_alike([*places]) else None
        )

    def taken(self, places: Ints) -> "Tensors":
        columns, which = self.columns, None
        if self.which is not None:
            is_used = np.bincount(which := self.which[places], minlength=len(columns)) > 0
            if len(used := list(compress(columns, is_used.tolist()))) < len(columns):
                columns, which = used, (is_used.cumsum() - 1)[which] if len(used) > 1 else None
        found = Tensors(columns, places if self.rows is None else self.rows[places], which)
        found._near = None if self._gathered is None else (self._gathered, places)
        return found

    def selected(self, indices: Ints) -> "Tensors | None":
        """Return one slice of each along its first axis, or None if that is not as simple."""
        self.follow()
        column, calls = self.columns[0], slice(None) if self.rows is None else self.rows
        x = column.jagged
        if self.which is not None or column.is_group or not x.shapes.rank:
            return None
        lengths = column.lengths[calls]
        is_followed = torch.is_grad_enabled() or not x.requires_grad
        if not (is_followed and indices.min() >= 0 and (indices < lengths).all()):
            return None
        columns, rows = column.slices
        rows = rows[indices, np.arange(column.count)[calls]]
        if (indices == indices[0]).all():
            own = columns[indices[0]]
            return Tensors((own,), None if self.rows is None and len(rows) == own.count else rows)
        used, which = np.unique(indices, return_inverse=True)
        return Tensors([columns[i] for i in used.tolist()], rows, which)

    def first(self) -> Handle:
        column = self.columns[0 if self.which is None else self.which.item(0)]
        return Handle(column, 0 if self.rows is None else self.rows.item(0))

    def handles(self) -> list[Handle]:
        first, which = self.columns[0], self.which
        columns = repeat(first) if which is None else map(self.columns.__getitem__, which.tolist())
        rows = range(first.count) if self.rows is None else self.rows.tolist()
        return list(map(Handle, columns, rows))

    def items(self) -> list[Any]:
        """Return the one number in each tensor."""
        self.follow()
        if self.which is not None or self.columns[0].is_group:
            return list(map(Handle.item, self.handles()))
        items = self.columns[0].items
        if None in items:
            return list(map(Handle.item, self.handles()))
        return items if self.rows is None else [items[i] for i in self.rows.tolist()]

    def follow(self) -> None:
        """Move on to the values that writes in place have left."""
        for column in self.columns:
            if column.successors:
                handles = self.handles()
                before = list(map(_COLUMN, handles))
                if before != list(map(Handle._follow, handles)) and (new := Tensors.of(handles)):
                    self.columns, self.rows, self.which = new.columns, new.rows, new.which
                    self._gathered, self._near = new._gathered, None
                return

    def gathered(self) -> HandleColumn:
        """Return a column that has just these tensors, in order."""
        self.follow()
        if self._gathered is None:
            assert self.rows is not None
            first, near, self._near = self.columns[0], self._near, None
            if near or self.which is None:
                column, rows = near or (first, self.rows)
                (self._gathered,) = first.store.apply(partial(taken, rows), column)
            else:
                recipe = partial(joined, self.which, self.rows)
                (self._gathered,) = first.store.apply(recipe, *self.columns)
        return self._gathered

    def write(self, new: HandleColumn) -> None:
        """Give each tensor the value in its row of another column, as a write in place does."""
        for row, x in enumerate(self.handles()):
            successors = x._column.successors = x._column.successors or {}
            successors[x._row] = new, row


def _are_alike(columns: Sequence[HandleColumn]) -> bool:
    return len({(x.pattern, x.is_group, x.jagged.device) for x in columns}) == 1
