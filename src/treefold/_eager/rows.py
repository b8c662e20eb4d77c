"""Index a tensor row by row in time and memory that are linear in its length.

A step copies each call's operands, so a loop over `y[t]` or `out[t] = h` would copy the whole
tensor for every row. After a few such calls it is unbound, once, and the rest work on its rows.

If it is only read, the rows are views of it. If it is being written to, it is *split*: each row is
a tensor of its own, and the whole is a `Deferred` that stacks them when it is next needed.
"""

import weakref
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treefold._device.staged import DATA
from treefold._eager.aliases import Part
from treefold._eager.deferred import Deferred, defer_in_place, split_rows
from treefold._eager.torch_recorder import TorchRecorder
from treefold._eager.writes import Writes
from treefold._record.pending import Pending
from treefold._torch.calls import Args, Func
from treefold._torch.internals import without_function_modes

_GET, _SET = Tensor.__getitem__, Tensor.__setitem__
_SELECTS = frozenset([Tensor.select, torch.select])
ROW_CALLS = frozenset([_GET, _SET, *_SELECTS, Tensor.narrow, torch.narrow])
_FEW = 4  # calls, which a cell may make to pick its gates
_SMALL = 64  # numbers, which cost as much to copy as one more row costs to keep track of
_ALL = slice(None)
_BASIC = (int, slice, NoneType, EllipsisType)


class _Pick(NamedTuple):
    """An index, as some rows along one axis and an index into what they make."""

    axis: int
    rows: range
    rest: tuple[object, ...]
    """The index into the one row, or into several when they are stacked along the axis."""


@dataclass(slots=True)
class _Use:
    """How often some memory was indexed since it was last unbound, and lately along which axis."""

    calls: int = 0
    axis: int = -1


@dataclass(eq=False)
class _Unbound:
    axis: int
    grad: bool
    group: Pending
    taken: set[int] = field(default_factory=set)
    inner: list["_Unbound"] = field(default_factory=list)
    """Its rows that are unbound in turn, as for `y[0][t]`, which nothing else would keep."""


@dataclass(eq=False)
class _Split:
    axis: int
    before: Pending
    group: Pending
    inference: bool
    rows: dict[int, Pending] = field(default_factory=dict)
    """The rows that were used since the split, as they are now."""


class RowIndexer:
    def __init__(self, recorder: TorchRecorder, writes: Writes) -> None:
        self._recorder, self._builder, self._aliases = recorder, recorder.builder, recorder.aliases
        self._writes, self._weights, self._grad = writes, recorder.weights, torch.is_grad_enabled()
        self._uses: dict[int, _Use] = {}
        self._unbound = weakref.WeakValueDictionary[int, _Unbound]()  # its tensor keeps each
        self._last = -1, -1  # the value that a row was last read from, and the row

    def forget(self) -> None:
        """Drop all that is known by the numbers of values, as the tape has started afresh."""
        self._uses = {}
        self._unbound.clear()

    def index(self, func: Func, args: Args) -> object:
        """Make one of `ROW_CALLS` by rows, or give `NotImplemented` if that would not pay."""
        x, builder = args[0], self._builder
        if type(x) is not Pending:
            x = self._writes.whole_stand_in(x) if type(x) in DATA and self._writes else x
            if type(x) is Deferred and isinstance(split := split_rows(x), _Split):
                return self._index_split(x, split, func, args)
        if type(x) is not Pending or x.row_type.numel <= _SMALL or x.example is not builder.example:
            return NotImplemented
        memory = builder.origins.get(x._value, x._value)
        use = self._uses.get(memory) or self._uses.setdefault(memory, _Use())
        use.calls += 1
        if use.calls <= _FEW or not (pick := self._pick(func, args, x.row_type.shape)):
            return NotImplemented
        unbound = self._unbound.get(x._value) if func is not _SET else None
        if unbound and (unbound.axis, unbound.grad) == (pick.axis, torch.is_grad_enabled()):
            return self._read(x, unbound, pick)
        if use.axis != pick.axis:
            use.axis, use.calls = pick.axis, _FEW
        if use.calls < 2 * _FEW + _SMALL * x.row_type.shape[pick.axis] // x.row_type.numel:
            return NotImplemented
        use.axis = -1
        is_written = func is _SET or (memory != x._value and len(pick.rows) == 1)
        if is_written and (split := self._split(x, pick.axis)):
            return self._index_split(x, split, func, args)
        return NotImplemented if func is _SET else self._read(x, self._unbind(x, pick.axis), pick)

    def _pick(self, func: Func, args: Args, shape: torch.Size) -> _Pick | None:
        index = args[1] if func in (_GET, _SET) else _as_index(func, len(shape), *args[1:])
        if type(index) is int and -shape[0] <= index < shape[0]:  # quickly, as is usual
            return _Pick(0, range(t := index % shape[0], t + 1), ())
        items = index if type(index) is tuple else (index,)
        return _pick([self._plain(x) for x in items], shape, spans=func is _SET)

    def _plain(self, item: object) -> object:
        """Return an integer as an `int`, such as one from a loop over `torch.arange(n)`."""
        if isinstance(item, np.integer):
            return int(item)
        if type(item) is not Tensor or not self._weights.are_surely_data([item]):
            return item
        with without_function_modes():
            is_number = item.dtype is torch.int64 and not item.dim() and item.is_cpu
            return int(item) if is_number and not self._writes.has_adopted(item) else item

    def _unbind(self, x: Pending, axis: int) -> _Unbound:
        unbound = _Unbound(axis, torch.is_grad_enabled(), self._recorder.unbind(x, axis))
        self._unbound[x._value] = x._unbound = unbound
        if self._last[1] == x._value and (outer := self._unbound.get(self._last[0])):
            outer.inner.append(unbound)
        return unbound

    def _read(self, x: Pending, unbound: _Unbound, pick: _Pick) -> object:
        group, builder = unbound.group, self._builder
        if len(pick.rows) == 1:
            value = group.members[pick.rows.start]
            result = builder.pool.take(x.example, group.member_type, value)
            self._last = x._value, value
            if value in unbound.taken:
                builder.conflated.add(value)
            unbound.taken.add(value)
        else:
            values = [group.members[t] for t in pick.rows]
            result = self._recorder.stack(group.member_type, values, pick.axis)
            where = (*[_ALL] * pick.axis, slice(pick.rows.start, pick.rows.stop, pick.rows.step))
            self._aliases.make_roots([result._value])
            self._aliases.make_part(result._value, Part(x._value, x.row_type, where, unbound.grad))
            self._aliases.strides.note_unknown(result._value)
        return self._call(_GET, result, pick.rest) if pick.rest else result

    def _split(self, x: Pending, axis: int) -> _Split | None:
        """Split a tensor into rows. Return None if its memory is shared, except with its rows."""
        others = self._writes.sharers(x) if vars(x).keys() <= {"_unbound"} else None
        if others is None or None in (places := [self._row_of(y, x, axis) for y in others]):
            return None
        inference = torch.is_inference_mode_enabled()
        before = self._builder.pending(x.row_type, x._value)
        with _as_writes_are():
            split = _Split(axis, before, self._recorder.unbind(before, axis), inference)
            self._aliases.make_roots(split.group.members)
            for y, t in zip(others, places, strict=True):
                assert t is not None
                y._value = self._recorder.emit(Tensor.view, self._row(split, t), y.shape)._value
        defer_in_place(self._builder, x, partial(self._join, split), split)
        return split

    def _row_of(self, y: Pending, x: Pending, axis: int) -> int | None:
        """Return which row of `x` the view `y` is, or None if it is no row."""
        place = self._aliases.place(y._value, y.row_type)
        if place is None or place.root != x._value or (place.detached and self._grad) or vars(y):
            return None
        with without_function_modes():
            if y.numel() * x.shape[axis] != x.numel():
                return None
            elements = place.elements.flatten()
            t = int(elements[0]) // x.shape[axis + 1 :].numel() % x.shape[axis]
            row = torch.arange(x.numel(), device="cpu").view(x.shape).select(axis, t)
            return t if torch.equal(elements, row.flatten()) else None

    def _row(self, split: _Split, t: int) -> Pending:
        if t not in split.rows:
            split.rows[t] = self._builder.pending(split.group.member_type, split.group.members[t])
        return split.rows[t]

    def _index_split(self, x: Pending, split: _Split, func: Func, args: Args) -> object:
        pick = self._pick(func, args, x.shape)
        is_usable = split.inference == torch.is_inference_mode_enabled()
        if not (
            pick and is_usable and pick.axis == split.axis and x.example is self._builder.example
        ):
            return NotImplemented
        if len(pick.rows) > 1:
            return self._write_rows(x, split, pick, args[2]) if func is _SET else NotImplemented
        row = self._row(split, pick.rows[0])
        if func is _SET:  # `out[t] += h` ends by assigning the row to itself
            is_same = args[2] is row and not pick.rest
            return None if is_same else self._call(_SET, row, pick.rest or ..., args[2])
        if pick.rest or (self._grad and not torch.is_grad_enabled()):
            return self._call(_GET, row, pick.rest or ...)
        return row

    def _write_rows(self, x: Pending, split: _Split, pick: _Pick, new: object) -> object:
        shape = (*x.shape[: pick.axis], len(pick.rows), *x.shape[pick.axis + 1 :])
        if pick.rest or (isinstance(new, Tensor) and new.shape != shape):
            return NotImplemented
        if isinstance(new, Tensor):
            parts = self._call(Tensor.unbind, self._call(Tensor.clone, new), pick.axis)
        elif type(new) in (bool, int, float):
            parts = [new] * len(pick.rows)
        else:
            return NotImplemented
        if type(x) is not Deferred:  # the new numbers needed the whole
            return NotImplemented
        for t, part in zip(pick.rows, parts, strict=True):
            self._call(_SET, x, (*[_ALL] * pick.axis, t), part)
        return None

    def _join(self, split: _Split) -> Pending:
        """Stack the rows. Those that are still in use are views of the whole from now on."""
        builder, aliases = self._builder, self._aliases
        used = {t: row._value for t, row in split.rows.items()}
        values = [used.get(t, value) for t, value in enumerate(split.group.members)]
        split.rows.clear()
        with _as_writes_are():
            whole = self._recorder.stack(split.group.member_type, values, split.axis)
        aliases.make_roots([whole._value])
        builder.note_successor(whole._value, split.before._value)
        live = [y._value for y in builder.live()]
        owners = {value: aliases.memory(value) for value in live}
        rows = {value: t for t, value in used.items()}
        for row in rows.keys() & owners.values():
            where: tuple[int | slice, ...] = (*[_ALL] * split.axis, rows[row])
            aliases.make_part(row, Part(whole._value, whole.row_type, where))
            builder.conflated.update([row, whole._value])
        for value, owner in owners.items():
            if owner in rows:
                aliases.move(value, whole._value)
        return whole

    def _call(self, func: Func, *args: object) -> Any:
        if func in ROW_CALLS and (result := self.index(func, args)) is not NotImplemented:
            return result
        return self._recorder.torch_calls.call(func, args, {})


def _as_writes_are() -> AbstractContextManager[None]:
    """Turn gradients on: a tensor that is written to under no_grad keeps its own, so rows must."""
    return torch.set_grad_enabled(not torch.is_inference_mode_enabled())


def _as_index(func: Func, rank: int, *numbers: int) -> tuple[int | slice, ...]:
    """Return the index that `select` or `narrow` amounts to, or an empty one if it is unusual."""
    if list(map(type, numbers)) != [int] * (2 if func in _SELECTS else 3):
        return ()
    axis, start = numbers[:2]
    if not -rank <= axis < rank or (numbers[2:] and (numbers[2] != 1 or start < 0)):
        return ()
    return *[_ALL] * (axis % rank), start if func in _SELECTS else slice(start, start + 1)


def _pick(items: list[Any], shape: torch.Size, spans: bool) -> _Pick | None:
    """Pick rows by an index's first integer, or else its narrowest slice (long with `spans`)."""
    count = next((i for i, x in enumerate(items) if type(x) not in _BASIC), len(items))
    if dots := [i for i, x in enumerate(items) if x is ...]:
        missing = len(shape) - sum(x is not None for x in items) + 1
        if count < len(items) or dots[1:] or missing < 0:
            return None
        items[dots[0] : dots[0] + 1] = [_ALL] * missing
        count = len(items)
    places = [i for i in range(count) if items[i] is not None]
    if len(places) > len(shape):
        return None
    slices = []
    for axis, place in enumerate(places):
        item, size = items[place], shape[axis]
        if type(item) is int:
            rest = _rest(items, place)
            return _Pick(axis, range(size)[item:][:1], rest) if -size <= item < size else None
        if all(type(x) in (int, NoneType) for x in (item.start, item.stop, item.step)):
            rows = range(size)[item] if item.step is None or item.step > 0 else range(0)
            if 0 < len(rows) <= size // (2 if spans else _FEW):
                slices.append((len(rows), axis, place, rows))
    if not slices:
        return None
    length, axis, place, rows = min(slices)
    return _Pick(axis, rows, _rest(items, place, None if length == 1 else _ALL))


def _rest(items: list[object], place: int, *instead: object) -> tuple[object, ...]:
    """Return the index with one item replaced or left out, or `()` if that changes nothing."""
    rest = (*items[:place], *instead, *items[place + 1 :])
    is_all = (type(x) is slice and x.start is x.stop is x.step is None for x in rest)
    return () if all(is_all) else rest
