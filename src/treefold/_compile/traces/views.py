"""Lower the operators that move numbers: views, joins, and reads and writes at indices."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from treefold._compile.errors import Unfusable
from treefold._compile.traces.code import (
    Access,
    Combine,
    Extent,
    Length,
    Lengths,
    dense_strides,
    usual,
    volume,
)
from treefold._compile.traces.lazy import OPERATORS, Lazy, broadcast, pointwise

_MAX_TABLE = 2**17  # numbers in a shared table, for which each thread has a whole gradient
_Lower = TypeVar("_Lower", bound=Callable[..., object])
_Indices = Sequence[Lazy | None]


def lowers(names: str) -> Callable[[_Lower], _Lower]:
    """Make a function the one that lowers these operators."""

    def register(function: _Lower) -> _Lower:
        OPERATORS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def replaced(items: Sequence[Length], dim: int, *new: Length) -> Lengths:
    dim %= len(items)
    return (*items[:dim], *new, *items[dim + 1 :])


@lowers("reshape view")
def _reshape(x: Lazy, *sizes: Any) -> Lazy:
    shape = list(sizes[0] if sizes and isinstance(sizes[0], list | tuple) else sizes)
    if -1 in shape and volume(shape) == -1:
        shape[shape.index(-1)] = volume(x.shape)
    if -1 in shape:
        raise Unfusable("it leaves a size to be worked out")
    old = [dim for dim, size in enumerate(x.shape) if size != 1]
    if [x.shape[dim] for dim in old] == [size for size in shape if size != 1]:
        dims = iter(old)
        return x.along([None if size == 1 else next(dims) for size in shape])
    x = x.dense()
    return Lazy(x.code, shape, x.access._replace(strides=dense_strides(shape)))


@lowers("unsqueeze")
def _unsqueeze(x: Lazy, dim: int) -> Lazy:
    dim %= x.dim() + 1
    return x.along([*range(dim), None, *range(dim, x.dim())])


@lowers("transpose")
def _transpose(x: Lazy, one: int, other: int) -> Lazy:
    order = list(range(x.dim()))
    order[one], order[other] = order[other], order[one]
    return x.along(order)


OPERATORS.update(
    permute=Lazy.along,
    expand=Lazy.expanded,
    expand_as=lambda x, other: x.expanded(other.shape),
    alias=lambda x: x,
)


def narrowed(x: Lazy, dim: int, start: Lengths, length: Length, step: int = 1) -> Lazy:
    """Return a part of a tensor. `start` is a sum."""
    if length == x.shape[dim] and step == 1:
        return x
    x = x.stored()  # so that the rest gets a gradient of zero, and passes on NaN as in a loop
    old = x.access
    moved = [y for first in start if (y := first * old.strides[dim])]
    strides = replaced(old.strides, dim, 0 if length == 1 else old.strides[dim] * step)
    return Lazy(
        x.code, replaced(x.shape, dim, length), Access(old.area, strides, (*old.offset, *moved))
    )


@lowers("strided")
def _strided(x: Lazy, dim: int, start: Length, length: Length, step: int) -> Lazy:
    return narrowed(x, dim, (start,), length, step)


@lowers("select")
def _select(x: Lazy, dim: int, index: Length) -> Lazy:
    if isinstance(index, Extent):
        return read(
            x, {dim % x.dim(): _in_range(x.code.full([], index, torch.int64), x, dim, True)}
        )
    start = (x.shape[dim], index) if index < 0 else (index,)
    return narrowed(x, dim, start, 1).along([d for d in range(x.dim()) if d != dim % x.dim()])


@lowers("split_with_sizes")
def _split(x: Lazy, sizes: Sequence[Length], dim: int) -> list[Lazy]:
    x = x.stored()
    return [narrowed(x, dim, tuple(sizes[:i]), size) for i, size in enumerate(sizes)]


@lowers("unbind")
def _unbind(x: Lazy, dim: int) -> list[Lazy]:
    x = x.stored()
    return [_select(x, dim, index) for index in range(len(x.code.shapes))]


@lowers("flip")
def _flip(x: Lazy, dims: Sequence[int]) -> Lazy:
    for dim in dims:
        x = narrowed(x, dim, (x.shape[dim], -1), x.shape[dim], -1)
    return x


@lowers("cat")
def _cat(parts: Sequence[Lazy], dim: int) -> Lazy:
    first, sizes = parts[0], [x.shape[dim] for x in parts]
    out = first.code.new(replaced(first.shape, dim, first.code.shapes[0][dim]), first.dtype)
    for view, x in zip(_split(out, sizes, dim), parts, strict=True):
        view.assign(x)
    return out


@lowers("_with_part")
def _with_part(x: Lazy, new: Lazy, start: Length, dim: int, step: int) -> Lazy:
    narrowed(out := x.copied(), dim, (start,), new.shape[dim], step).assign(new.simple(), "put")
    return out


def _in_range(index: Lazy, x: Lazy, dim: int, wraps: bool) -> Lazy:
    """Store an index, counted from the start. One that is out of range makes the kernel fail."""
    if index.dtype not in (torch.int64, torch.int32):
        raise Unfusable("it indexes by a mask")
    distinct = index
    if isinstance(own := index.value, Access) and not own.lookups:  # it may have been expanded
        sizes = [n if step else 1 for n, step in zip(index.shape, own.strides, strict=True)]
        distinct = index.along(range(index.dim()), sizes)
    found = pointwise("checked", distinct, x.shape[dim], wraps, dtype=torch.int64).checked()
    return found.expanded(index.shape)


def _at(x: Lazy, indices: dict[int, Lazy]) -> Lazy:
    """Return the view of a stored tensor that advanced indexing at these dimensions reads."""
    dims, middle = sorted(indices), broadcast(*[index.shape for index in indices.values()])
    rest = [dim for dim in range(x.dim()) if dim not in indices]
    before = [dim for dim in rest if dims[-1] - dims[0] == len(dims) - 1 and dim < dims[0]]
    after = rest[len(before) :]
    shape = [*[x.shape[dim] for dim in before], *middle, *[x.shape[dim] for dim in after]]
    spread = [*[None] * len(before), *range(len(middle)), *[None] * len(after)]
    lookups = [
        (index.expanded(middle).along(spread, shape).access, x.access.strides[dim])
        for dim, index in indices.items()
    ]
    view = x.along([*before, *[None] * len(middle), *after], shape).access
    return Lazy(x.code, shape, view._replace(lookups=tuple(lookups)))


def read(x: Lazy, indices: dict[int, Lazy]) -> Lazy:
    """Read at indices that are known to be in range."""
    x = x.stored()
    area = x.area
    if area.role == "shared" and area.learns and usual(area.size) > _MAX_TABLE:
        raise Unfusable("it looks into a large table")
    return _at(x, indices).copied() if area.role == "shared" else _at(x, indices)


def _write(x: Lazy, indices: dict[int, Lazy], values: Lazy, combine: Combine) -> Lazy:
    view = _at(out := x.copied(), indices)
    view.assign(values.expanded(view.shape), combine)
    return out


def _given(x: Lazy, indices: _Indices) -> dict[int, Lazy]:
    return {d: _in_range(y, x, d, True) for d, y in enumerate(indices) if y is not None}


def _along_one(x: Lazy, dim: int, index: Lazy) -> dict[int, Lazy]:
    return {dim % x.dim(): _in_range(index.reshape([volume(index.shape)]), x, dim, False)}


def along_all(x: Lazy, dim: int, index: Lazy) -> dict[int, Lazy]:
    """Return the indices of `gather`, which go with the position along every other dimension."""
    others = {d: x.code.counting(index.shape, d) for d in range(x.dim())}
    return others | {dim % x.dim(): index}


@lowers("index")
def _index(x: Lazy, indices: _Indices) -> Lazy:
    return read(x, _given(x, indices))


@lowers("index_select")
def _index_select(x: Lazy, dim: int, index: Lazy) -> Lazy:
    return read(x, _along_one(x, dim, index))


@lowers("gather")
def _gather(x: Lazy, dim: int, index: Lazy) -> Lazy:
    return read(x, along_all(x, dim, _in_range(index, x, dim, False)))


@lowers("embedding")
def _embedding(
    ids: Lazy, table: Lazy, padding_idx: int | None = None, sparse: bool = False, **others: object
) -> Lazy:
    if sparse and table.area.learns:
        raise Unfusable("it has a sparse gradient")
    rows = read(table, {0: _in_range(ids, table, 0, False)})
    if padding_idx is None:
        return rows
    return pointwise("where", ids.ne(padding_idx).unsqueeze(-1), rows, rows.detach())


@lowers("index_add")
def _index_add(x: Lazy, dim: int, index: Lazy, values: Lazy) -> Lazy:
    return _write(x, _along_one(x, dim, index), values, "sum")


@lowers("scatter_add")
def _scatter_add(x: Lazy, dim: int, index: Lazy, values: Lazy) -> Lazy:
    return _write(x, along_all(x, dim, _in_range(index, x, dim, False)), values, "sum")


@lowers("scatter")
def _scatter(x: Lazy, dim: int, index: Lazy, values: Lazy) -> Lazy:
    return _write(x, along_all(x, dim, _in_range(index, x, dim, False)), values, "put")


@lowers("index_put")
def _index_put(x: Lazy, indices: _Indices, values: Lazy, accumulate: bool) -> Lazy:
    places = list(indices)
    for dim, mask in enumerate(indices):
        if mask is not None and mask.dtype is torch.bool and mask.dim() == 1:
            if sum(y is not None for y in indices) > 1:
                raise Unfusable("it indexes by a mask")
            places[dim] = _true_places(mask, values.shape[dim])
    return _write(x, _given(x, places), values.simple(), "sum" if accumulate else "put")


def _true_places(mask: Lazy, count: Length) -> Lazy:
    """Return the indices where a vector is true. The kernel fails unless there are `count`."""
    code, ones = mask.code, mask.to(torch.int64).stored()
    pointwise("required", ones.sum([0]).eq(count)).checked()
    before = (ones.cumsum(0) - ones).copied()
    zeros = code.full(mask.shape, 0, torch.int64)
    found = _write(zeros, {0: before}, ones * code.counting(mask.shape, 0), "sum")
    return narrowed(found, 0, (), count)


@lowers("masked_scatter")
def _masked_scatter(x: Lazy, mask: Lazy, source: Lazy) -> Lazy:
    if x.dim() != 1 or source.dim() != 1:
        raise Unfusable("it calls masked_scatter on a matrix")
    return _write(x, {0: _true_places(mask, source.shape[0])}, source.simple(), "put")


@lowers("nonzero_static")
def _nonzero(mask: Lazy, size: Length, fill_value: int) -> Lazy:
    if mask.dim() != 1:
        raise Unfusable("it calls nonzero on a matrix")
    return _unsqueeze(_true_places(mask, size), 1)
