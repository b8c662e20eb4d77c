"""The tensors of examples in lockstep: each is a row of some column, and is gathered when read."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, repeat
from operator import attrgetter
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from treefold._device.transfers import HOST
from treefold._ir.rows import VARIES, RowType
from treefold._ragged.arrays import Ints, ints
from treefold._ragged.jagged import Jagged
from treefold._ragged.ragged import is_group
from treefold._ragged.sizes import Shapes, on_device, values_of
from treefold._run.liveness import Liveness
from treefold._trace.rules import windows

_MAX_PADDING = 4  # times the real numbers, for a column to be held padded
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

    def _refuse(self, *_: object) -> NoReturn:
        raise Opaque

    __eq__ = __ne__ = __repr__ = __format__ = _refuse
    __hash__ = None  # type: ignore[assignment]


class Store:
    """What the columns of one batch have in common."""

    def __init__(self) -> None:
        self.liveness = Liveness()
        self.liveness.is_on = True
        self.is_current = True
        """Whether no statement is waiting to run, which could yet write to a tensor."""
        self.may_join = False
        """Whether the running statement is just one call, whose result can be joined at once."""


class HandleColumn:
    """One tensor for each of several calls. `numbers` are those by which `Liveness` knows them."""

    def __init__(self, store: Store, x: Jagged, numbers: Ints, is_group: bool = False) -> None:
        self.store, self.jagged, self.numbers, self.is_group = store, x, numbers, is_group
        self.pattern = RowType((VARIES,) * x.shapes.rank, x.dtype)
        self._paddings = 0
        self._last: tuple[list[int], Jagged] = [*range(x.shapes.count)], x

    def values(self) -> list["Handle"]:
        return list(map(Handle, repeat(self), range(len(self.numbers))))

    def take(self, rows: list[int]) -> Jagged:
        """Return some of its rows. A loop asks for the same ones until an example leaves it."""
        if rows != self._last[0]:
            is_all = len(rows) == len(self.numbers) and rows == [*range(len(rows))]
            self._last = rows, self.jagged if is_all else self.jagged.take(ints(rows))
        return self._last[1]

    def note_padding(self) -> None:
        """Count a step that has padded it. From the second, it holds that form alone."""
        self._paddings += 1
        x = self.jagged
        is_dense = windows.padded_numbers(x.shapes) <= _MAX_PADDING * windows.numbers(x.shapes)
        if x.shapes.varying and self._paddings == 2 and is_dense:
            with torch.enable_grad():
                self.jagged = Jagged(x.shapes, None, x.padded(x.shapes.varying), x.shapes.varying)
            self._last = [*range(x.shapes.count)], self.jagged

    @cached_property
    def shapes(self) -> list[torch.Size]:
        return list(map(torch.Size, self.jagged.shapes.matrix().tolist()))

    @cached_property
    def items(self) -> list[Any]:
        """The one number of each row, or None for a row with more or fewer."""
        x = self.jagged.detach()
        if not x.shapes.varying and x.rows.numel() == x.shapes.count:
            return x.rows.flatten().tolist()
        return [y.item() if y.numel() == 1 else None for y in x.unbind()]

    @cached_property
    def lists(self) -> Sequence[Tensor]:
        return self.jagged.detach().unbind()

    @cached_property
    def slices(self) -> tuple[list["HandleColumn"], list[int]]:
        """A column for each index along the first axis, and the row of each call in all those.

        The longest calls come first, so that each column can stop at the last one that has a slice.
        """
        x, lengths = self.jagged, self.jagged.shapes.matrix()[:, 0]
        with torch.enable_grad():
            if x.shapes.varying != (-x.shapes.rank,):
                shapes = x.shapes.with_sizes(x.shapes.sizes[1:])
                parts = [Jagged(shapes, None, y) for y in x.padded().unbind(1)]
                return [HandleColumn(self.store, y, self.numbers) for y in parts], [
                    *range(len(lengths))
                ]
            order = np.argsort(-lengths, kind="stable")
            indices, calls = (np.arange(lengths.max())[:, None] < lengths[order]).nonzero()
            rows = on_device(x.shapes.packing.starts[order][calls] + indices, HOST)
            split = x.rows.squeeze(1).index_select(0, rows).split(np.bincount(indices).tolist())
        columns = [
            HandleColumn(self.store, Jagged.stacked(y), self.numbers[order[: len(y)]])
            for y in split
        ]
        return columns, order.argsort().tolist()


class Handle(StandIn):
    """One example's tensor. Python can read it and go through it, and all else needs a trace.

    A write in place gives this very object another row, so that all who hold it see the write.
    """

    __slots__ = ("_column", "_is_aliased", "_row", "_source")

    def __init__(self, column: HandleColumn, row: int, is_aliased: bool = False) -> None:
        self._column, self._row = column, row
        self._is_aliased = is_aliased
        """Whether any other tensor may share its memory, so that a write would not reach that."""
        self._source: Tensor | None = None
        """The real tensor that it stands for, if it was given one."""

    @property
    def _current(self) -> HandleColumn:
        if not self._column.store.is_current or self._column.is_group:
            raise Opaque
        return self._column

    @property
    def shape(self) -> torch.Size:
        return self._current.shapes[self._row]

    def __len__(self) -> int:
        return self.shape[0]

    def item(self) -> Any:
        if (number := self._current.items[self._row]) is None:
            raise Opaque
        return number

    def tolist(self) -> Any:
        return self._current.lists[self._row].tolist()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __iter__(self) -> Iterator["Handle"]:
        if self._column.jagged.requires_grad and not torch.is_grad_enabled():
            raise Opaque  # the slices are kept for all readers, with their gradient
        self._is_aliased, length = True, len(self)
        columns, rows = self._column.slices
        return map(Handle, columns[:length], repeat(rows[self._row]), repeat(True))

    def __reversed__(self) -> Iterator["Handle"]:
        return iter([*self][::-1])


def columns_of(values: Sequence[Handle]) -> set[HandleColumn]:
    return set(map(_COLUMN, values))


def gather(values: Sequence[Handle]) -> tuple[Jagged, Ints]:
    """Return the tensors of values that have one pattern, and their numbers."""
    rows, columns = list(map(_ROW, values)), list(map(_COLUMN, values))
    with torch.enable_grad():  # a later reader may need the gradient of what is kept
        if columns.count(column := columns[0]) == len(columns):
            return column.take(rows), column.numbers[rows]
        distinct = list(dict.fromkeys(columns))
        starts = dict(
            zip(distinct, accumulate((len(x.numbers) for x in distinct), initial=0), strict=False)
        )
        places = ints(list(map(starts.__getitem__, columns))) + rows
        numbers = np.concatenate([x.numbers for x in distinct])[places]
        if len({x.jagged.shapes.sizes for x in distinct}) == 1 and not column.jagged.shapes.varying:
            x = Jagged.stacked(torch.cat([x.jagged.rows for x in distinct])).take(places)
        else:
            x = Jagged.join([x.jagged for x in distinct]).take(places)
    merged = HandleColumn(column.store, x, numbers, column.is_group)  # so that it is done only once
    for row, value in enumerate(values):
        value._column, value._row = merged, row
    return x, numbers


def values_for(store: Store, tensors: Sequence[Tensor]) -> list[Handle]:
    """Pack real tensors into columns. They stay their owners', so nothing may write to them."""
    places, found = defaultdict[object, list[int]](list), dict[int, Handle]()
    for place, x in enumerate(tensors):
        if (
            type(x) is not Tensor
            or x.layout != torch.strided
            or not x.is_cpu
            or vars(x)
            or is_group(x)
        ):
            raise Opaque
        places[x.dtype, x.dim()].append(place)
    for own in places.values():
        numbers, given = store.liveness.new_values(len(own)), [tensors[i] for i in own]
        with torch.enable_grad():
            followed = [
                store.liveness.given(numbers[i : i + 1], x) if x.requires_grad else x
                for i, x in enumerate(given)
            ]
            packed = Jagged.of(followed)
        for place, x, value in zip(
            own, given, HandleColumn(store, packed, numbers).values(), strict=True
        ):
            value._source, value._is_aliased, found[place] = x, True, value
    return [found[place] for place in range(len(tensors))]


def stacked(store: Store, lists: Sequence[Sequence[Handle]], joins: bool) -> tuple[Jagged, Ints]:
    """Stack each list's members, or if it `joins` concatenate them, along the first axis."""
    members, counts = [x for own in lists for x in own], ints(list(map(len, lists)))
    columns = columns_of(members)
    if (
        not counts.all()
        or len({x.pattern for x in columns}) > 1
        or any(x.is_group for x in columns)
    ):
        raise Opaque
    x, numbers = gather(members)
    if x.shapes.rank < joins or set(x.shapes.varying) - ({-x.shapes.rank} if joins else set()):
        raise Opaque
    rest, lengths = x.shapes.row[joins:], counts
    if joins:
        each = np.broadcast_to(values_of(x.shapes.sizes[0]), len(members))
        lengths = np.add.reduceat(each, counts.cumsum() - counts)
    sizes = np.column_stack([lengths, *(np.full(len(lists), n) for n in rest)])
    own = store.liveness.new_values(len(lists))
    rows = store.liveness.joined(own, numbers, counts, x.flat())
    return Jagged.from_flat(Shapes.of(sizes, HOST), rows), own
