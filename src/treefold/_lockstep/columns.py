"""Columns of tensors in lockstep, and the history of how each was made.

Every column comes from a *recipe*, which takes columns and gives columns. A recipe holds no column
itself, so the same batch can be made again from the recipes alone.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from treefold._device.transfers import moved
from treefold._ir.rows import VARIES, RowType
from treefold._ragged.arrays import Array, Bools, Ints, bounds
from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Shapes, on_device, values_of
from treefold._run.liveness import Liveness

_MAX_PADDING = 4  # times the real numbers, for a column to be held padded
_LARGE = 2**15  # numbers in a column, from which copying all for the sake of a few does not pay

Recipe = Callable[..., list["HandleColumn"]]
"""Takes a `Store` and some columns, and gives new columns."""


class Made(NamedTuple):
    """One use of a recipe. Its operands are numbered in the order in which columns were made."""

    recipe: Recipe
    operands: list[int]


class Store:
    """Makes the columns of one batch.

    With a `liveness`, backward follows which calls are dead. Any tensor that needs a gradient is
    replaced by what `alias` gives for it. A `history` is filled with the recipes that were used.
    """

    def __init__(
        self,
        liveness: Liveness | None = None,
        alias: Callable[[Tensor], Tensor] = lambda x: x,
        history: list[Made] | None = None,
    ) -> None:
        self.liveness, self.alias, self._history, self._count = liveness, alias, history, 0
        self.is_current = True
        """Whether no statement is waiting to run, which could yet write to a tensor."""
        self.may_ask = False
        """Whether the running statement is just one call, which may give a `Request`."""
        self.lend: Callable[[Array, Tensor], None] | None = None
        """Is told of an array that stands for a tensor's memory. Without it, none can be had."""

    def apply(self, recipe: Recipe, *operands: "HandleColumn") -> list["HandleColumn"]:
        if torch.is_grad_enabled() or not any(x.jagged.requires_grad for x in operands):
            return self.note(recipe, operands, recipe(self, *operands))
        with torch.enable_grad():  # a later reader may need the gradient of what is kept
            return self.note(recipe, operands, recipe(self, *operands))

    def note(
        self, recipe: Recipe, operands: Sequence["HandleColumn"], results: list["HandleColumn"]
    ) -> list["HandleColumn"]:
        """Add to the history a recipe that gives these results, and return them."""
        if self._history is not None:
            self._history.append(Made(recipe, [x.place for x in operands]))
            for x in results:
                x.place, self._count = self._count, self._count + 1
        return results

    def new_numbers(self, count: int) -> Ints | None:
        return self.liveness.new_values(count) if self.liveness else None


class HandleColumn:
    """One tensor for each of several calls.

    `numbers` are those by which a `Liveness` knows them. `learns` tells which would need a gradient
    in a loop, and is None if all are alike in that.
    """

    place = -1
    is_group = False
    is_leaf = False
    """Whether the examples have made these tensors require a gradient."""
    is_aliased = False
    """Whether other tensors may share the memory of any, so that a write would not reach those."""
    sources: Sequence[Tensor] = ()
    """The real tensors that it was packed from, if it was."""
    successors: dict[int, tuple["HandleColumn", int]] | None = None
    """For each row that has been written to in place, the column and the row of its new value."""

    def __init__(
        self, store: Store, x: Jagged, numbers: Ints | None = None, learns: Bools | None = None
    ) -> None:
        self.store, self.jagged, self.numbers = store, x, numbers
        self.learns = None if learns is None or learns.all() else learns
        self.count, self.pattern = x.shapes.count, _pattern(x.shapes.rank, x.dtype)

    def __len__(self) -> int:
        return self.count

    @cached_property
    def shapes(self) -> list[torch.Size]:
        return list(map(torch.Size, self.jagged.shapes.matrix().tolist()))

    @cached_property
    def lengths(self) -> Ints:
        return self.jagged.shapes.matrix()[:, 0]

    @cached_property
    def items(self) -> list[complex | None]:
        """The one number of each row, or None for a row with more or fewer."""
        x = self.jagged
        if not x.shapes.varying and x.rows.numel() == self.count:
            return (x.rows.flatten() if x.shapes.rank else x.rows).tolist()
        return [y.item() if y.numel() == 1 else None for y in self.rows]

    @cached_property
    def rows(self) -> Sequence[Tensor]:
        """Each call's tensor, outside autograd. They must not be written to."""
        return self.jagged.detach().unbind()

    @cached_property
    def arrays(self) -> list[Array]:
        """A copy of each call's tensor, which the example may not change."""
        assert self.store.lend is not None
        copy = self.jagged.with_tensor(self.jagged.tensor.detach().clone())
        copy = Jagged(copy.shapes, copy.rows.contiguous())
        self.store.lend(copy.rows.numpy(), copy.rows.clone())
        self.is_aliased = True
        return [x.numpy() for x in copy.unbind()]

    @cached_property
    def _copies(self) -> dict[tuple[torch.device, torch.dtype], "HandleColumn"]:
        return {}

    def copy_on(self, device: torch.device, dtype: torch.dtype) -> "HandleColumn":
        """Return a copy of data on another device. It is shared, so none may write to it."""
        if (device, dtype) not in self._copies:
            x = self.jagged
            copy = Jagged.from_flat(
                Shapes.of(x.shapes.matrix(), device), moved(x.flat().to(dtype), device)
            )
            (column,) = self.store.apply(partial(constant, copy))
            column.is_aliased, self._copies[device, dtype] = True, column
        return self._copies[device, dtype]

    @cached_property
    def slices(self) -> tuple[list["HandleColumn"], Ints]:
        """A column for each index along the first axis, and the calls' rows in each."""
        columns, self.is_aliased = self.store.apply(_sliced, self), True
        for x in columns:
            x.is_aliased = True
        return columns, _has_slice(self.jagged.shapes).cumsum(1) - 1

    @property
    def has_even_rows(self) -> bool:
        """Whether its tensors have a first axis, and differ in no other."""
        shapes = self.jagged.shapes
        return bool(shapes.rank) and shapes.varying in ((), (-shapes.rank,)) and not self.is_group

    def part(self, x: Jagged, calls: Ints) -> "HandleColumn":
        """Return a column for what has been taken from some of this one's calls."""
        numbers = None if self.numbers is None else self.numbers[calls]
        return HandleColumn(
            self.store, x, numbers, None if self.learns is None else self.learns[calls]
        )

    def learning(self) -> Bools:
        is_uniform = self.learns is None
        return np.full(self.count, self.jagged.requires_grad) if is_uniform else self.learns  # type: ignore[return-value]


@cache
def _pattern(rank: int, dtype: torch.dtype) -> RowType:
    return RowType((VARIES,) * rank, dtype)


def packed(tensors: Sequence[Tensor], store: Store) -> list[HandleColumn]:
    """The recipe for a column of real tensors that have one dtype, rank and device."""
    numbers, learns = store.new_numbers(len(tensors)), [x.requires_grad for x in tensors]
    if not any(learns):
        return [HandleColumn(store, Jagged.of(tensors), numbers)]
    with torch.enable_grad():
        given = [store.alias(x) if x.requires_grad else x for x in tensors]
        if store.liveness and numbers is not None:
            for place in np.flatnonzero(learns).tolist():
                given[place] = store.liveness.given(numbers[place : place + 1], given[place])
        return [HandleColumn(store, Jagged.of(given), numbers, np.array(learns))]


def constant(x: Jagged, store: Store) -> list[HandleColumn]:
    """The recipe for data that is packed already, and so is safe from later writes."""
    return [HandleColumn(store, x, store.new_numbers(x.shapes.count))]


def pack(store: Store, tensors: Sequence[Tensor]) -> list[tuple[HandleColumn, int]]:
    """Pack real tensors, and return the column and the row of each."""
    places, found = defaultdict[object, list[int]](list), dict[int, tuple[HandleColumn, int]]()
    for place, x in enumerate(tensors):
        places[x.dtype, x.dim(), x.device].append(place)
    for own in places.values():
        given = [tensors[i] for i in own]
        (column,) = packed(given, store)
        learns = column.jagged.requires_grad
        recipe = partial(packed, given) if learns else partial(constant, column.jagged)
        store.note(recipe, (), [column])
        column.sources, column.is_aliased = given, True  # they stay their owners'
        found.update((place, (column, row)) for row, place in enumerate(own))
    return [found[place] for place in range(len(tensors))]


def taken(calls: Ints, store: Store, column: HandleColumn) -> list[HandleColumn]:
    """The recipe for some of a column's calls."""
    x = column.jagged
    was_padded = x.shapes.varying and x.is_padded and x.is_packed  # so the next reader will pad too
    if was_padded and x.shapes.padded_numel <= _MAX_PADDING * x.shapes.numel:
        x = Jagged(x.shapes, None, x.padded(), x.clean)
    return [column.part(x.take(calls), calls)]


def joined(which: Ints, rows: Ints, store: Store, *columns: HandleColumn) -> list[HandleColumn]:
    """The recipe for calls from several columns: for each, `which` one it is in, and its row."""
    parts, rows = list(columns), rows.copy()
    for place, x in enumerate(columns):
        if x.jagged.shapes.numel > _LARGE and (own := which == place).sum() < x.count:
            (parts[place],), rows[own] = taken(rows[own], store, x), np.arange(own.sum())
    jagged, first = [x.jagged for x in parts], parts[0].jagged.shapes
    if first.varying or any(x.may_be_apart or x.shapes.sizes != first.sizes for x in jagged):
        whole = Jagged.join(jagged)
    else:
        whole = Jagged.stacked(torch.cat([x.rows for x in jagged]))
    is_alike = len({x.requires_grad for x in jagged}) == 1 and all(x.learns is None for x in parts)
    numbers = np.concatenate([x.numbers for x in parts]) if store.liveness else None
    learns = None if is_alike else np.concatenate([x.learning() for x in parts])
    calls = bounds([x.count for x in parts])[which] + rows
    return taken(calls, store, HandleColumn(store, whole, numbers, learns))


def _has_slice(shapes: Shapes) -> Bools:
    """Tell for each index along the first axis which calls have a row in the column for it."""
    lengths = shapes.matrix()[:, 0]
    is_packed = shapes.varying == (-shapes.rank,)
    ends = lengths if is_packed else np.full_like(lengths, lengths.max())
    return np.arange(lengths.max())[:, None] < ends


def _sliced(store: Store, column: HandleColumn) -> list[HandleColumn]:
    x, has_slice = column.jagged, _has_slice(column.jagged.shapes)
    indices, calls = has_slice.nonzero()
    edges = bounds(has_slice.sum(1)).tolist()
    if x.shapes.varying == (-x.shapes.rank,):
        rows = on_device(x.shapes.packing.starts[calls] + indices, x.device)
        split = x.rows.squeeze(1).index_select(0, rows).split(np.diff(edges).tolist())
        parts = list(map(Jagged.stacked, split))
    else:
        shapes = x.shapes.with_sizes(x.shapes.sizes[1:])
        parts = [Jagged(shapes, None, y) for y in x.padded().unbind(1)]
    return [column.part(y, calls[i:j]) for y, i, j in zip(parts, edges, edges[1:], strict=False)]


def end_to_end(store: Store, column: HandleColumn) -> list[HandleColumn]:
    """The recipe for all the slices along the first axis, call after call."""
    x, calls = column.jagged, np.arange(column.count).repeat(column.lengths)
    return [column.part(Jagged.stacked(x.rows.flatten(0, 1)), calls)]


def can_stack(shapes: Shapes, joins: bool) -> bool:
    """Tell whether `stacked` suits members of these shapes."""
    return shapes.rank >= joins and shapes.varying in ((), (-shapes.rank,) * joins)


def stacked(counts: Ints, joins: bool, store: Store, members: HandleColumn) -> list[HandleColumn]:
    """The recipe that stacks each so many members, or if it `joins` concatenates them."""
    x, lengths, starts = members.jagged, counts, counts.cumsum() - counts
    if joins:
        lengths = np.add.reduceat(
            np.broadcast_to(values_of(x.shapes.sizes[0]), len(members)), starts
        )
    sizes = np.column_stack([lengths, *(np.full(len(counts), n) for n in x.shapes.row[joins:])])
    numbers, flat = store.new_numbers(len(counts)), x.flat()
    if store.liveness and numbers is not None and members.numbers is not None:
        flat = store.liveness.joined(numbers, members.numbers, counts, flat)
    learns = None if members.learns is None else np.logical_or.reduceat(members.learns, starts)
    return [
        HandleColumn(store, Jagged.from_flat(Shapes.of(sizes, x.device), flat), numbers, learns)
    ]


def summed(store: Store, column: HandleColumn) -> list[HandleColumn]:
    """The recipe for each call's sum along its first axis."""
    x = column.jagged
    total = Jagged.stacked(x.padded(x.shapes.varying).sum(1))
    return [HandleColumn(store, total, column.numbers, column.learns)]
