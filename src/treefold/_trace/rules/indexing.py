"""Operators that read or write at indices, which for each call point into its own tensor."""

import itertools
import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treefold._device.asserts import require_in_range
from treefold._device.transfers import HOST, nonzero
from treefold._ir.reason import Cause
from treefold._ragged.arrays import bounds, ints, ranges
from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Shapes, Size, on_device, values_of
from treefold._torch.symbols import hint
from treefold._trace.graph import (
    current_graph,
    is_shared,
    on_samples,
    require,
    require_indices,
    sample_of,
)
from treefold._trace.nodes import Unsupported, per_call
from treefold._trace.rules.address import Address, Write, rows_for
from treefold._trace.rules.reductions import highest
from treefold._trace.rules.shapes import SymSize, broadcast, from_end, replaced, require_equal
from treefold._trace.rules.table import Aten, Operand, Single, base_name, emit_one, rule
from treefold._trace.rules.views import run_reshape, sliced

_Indices = Sequence[Tensor | None]
_T = TypeVar("_T")


class _Places(NamedTuple):
    """How indices meet the dimensions of the indexed tensor and of the result."""

    dims: list[int]
    """The dimensions that have an index."""
    follows: dict[int, int]
    """Maps each other dimension to the one of the result that it runs along."""
    trailing: int = 0
    """How many dimensions of the result come after those of the indices."""
    wraps: bool = False
    """Whether an index may be negative."""

    def address(self, x: Any, at: Shapes, indices: Sequence[Operand]) -> Address:
        """Find where the indices lead. An index caches that, as a graph's edges are used often."""
        sizes = x.shapes.sizes if type(x) is Jagged else x.shape
        memo = indices[0].memo if len(indices) == 1 and type(indices[0]) is Jagged else {}
        key = type(x), sizes, at.sizes, self.dims[0], *self.follows.items(), *self[2:]
        key = *key, torch.is_inference_mode_enabled()
        if key in memo:
            known: Address = memo[key]
            return known.of(x)
        coordinates = {}
        for dim, index in zip(self.dims, indices, strict=True):
            index = per_call(index, at.count)
            if not index.tensor.is_cpu:
                longest = int(np.max(values_of(sizes[dim])))
                require_in_range(index.tensor, -longest * self.wraps, longest)
            own = index.shapes.with_sizes([*index.shapes.sizes, *[1] * self.trailing])
            place = rows_for(run_reshape(None, own, index), at).long()
            size = at.spread(sizes[dim])
            place = self._checked(place, size, (x.rows if type(x) is Jagged else x).numel())
            coordinates[dim] = place
        address = Address(x, at, coordinates, self.follows)
        memo[key] = address.of(None)
        return address

    def _checked(self, place: Tensor, size: Tensor | int, beyond: int) -> Tensor:
        """Count indices from the start. One out of range must not reach another call's numbers."""
        if place.is_cpu and type(place) is Tensor:
            limits = size.numpy() if isinstance(size, Tensor) else size
            if ((numbers := place.numpy()) < limits).all() and numbers.min(initial=0) >= 0:
                return place
        if self.wraps:
            place = place.where(place >= 0, place + size)
        is_wrong = (place < 0) | (place >= size)
        if not place.is_cpu:  # asking would wait, so the kernel is left to assert
            return place.masked_fill(is_wrong, beyond)
        if is_wrong.any():
            raise Unsupported("has an index out of range")
        return place


class Reading(NamedTuple):
    """The `run` of a node that reads at indices, which are its last argument."""

    places: _Places

    def address(self, out: Shapes, x: Operand, *args: Any) -> Address:
        indices = _given(args[-1]) if type(args[-1]) is list else [args[-1]]
        return self.places.address(x, out, indices)

    def __call__(self, op: Single, out: Shapes, x: Operand, *args: object) -> Jagged:
        return self.address(out, x, *args).read()


class Writing(NamedTuple):
    """The `run` of a node that writes at indices."""

    places: _Places
    write: Write

    def address(self, at: Shapes, x: Operand, indices: list[Operand]) -> Address:
        plain = list[Operand]()
        for index in _given(indices):
            if _is_mask(index):
                plain += _true_places(
                    per_call(index, at.count), at.sizes[-self.places.trailing - 1]
                )
            else:
                plain.append(index)
        return self.places.address(per_call(x, at.count), at, plain)

    def __call__(
        self, op: Single, out: Shapes, x: Operand, indices: list[Operand], values: Operand
    ) -> Jagged:
        values = per_call(values, out.count)
        return self.address(values.shapes, x, indices).write(self.write, values.rows)

    @property
    def adds(self) -> bool:
        return self.write is _add


def _advanced(x: Tensor, indices: _Indices, count: SymSize = 1) -> tuple[_Places, list[SymSize]]:
    """Return the places and the shape of `x[indices]`, by the rules of advanced indexing.

    A mask acts as one vector for each of its dimensions, which is `count` long.
    """
    each = [index for index in indices for _ in range(_span(index))]
    require(len(each) <= x.dim())
    dims = [dim for dim, index in enumerate(each, -x.dim()) if index is not None]
    middle = broadcast(*[[count] if _is_mask(index) else index.shape for index in _given(each)])
    rest = [dim for dim in range(-x.dim(), 0) if dim not in dims]
    together = dims[-1] - dims[0] == len(dims) - 1
    before = [dim for dim in rest if together and dim < dims[0]]
    after = rest[len(before) :]
    shape = [*[x.shape[dim] for dim in before], *middle, *[x.shape[dim] for dim in after]]
    places = [*range(-len(shape), len(before) - len(shape)), *range(-len(after), 0)]
    return _Places(dims, dict(zip(rest, places, strict=True)), len(after), True), shape


def _is_mask(index: Operand | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _given(indices: Sequence[_T | None]) -> list[_T]:
    return [x for x in indices if x is not None]


@rule("index")
def _index(op: Aten, x: Tensor, indices: _Indices) -> Tensor:
    if any(map(_is_mask, indices)):
        if current_graph().is_torch_call or not all(i.dim() for i in indices if _is_mask(i)):  # type: ignore[union-attr]
            why = "indexes by a mask, so that a shape depends on values,"
            current_graph().refuse(why, Cause.SHAPE_FROM_VALUES)
        _require_masks_fit(x, indices)
        each = [i.nonzero().unbind(1) if i is not None and _is_mask(i) else [i] for i in indices]
        indices = list(itertools.chain(*each))
    places, shape = _advanced(x, indices)
    return emit_one(op, Reading(places), shape, x, indices)


def _along(x: Tensor, dim: int, trailing: int) -> _Places:
    return _Places([dim], {d: d for d in range(-x.dim(), 0)}, trailing)


@rule("index_select gather")
def _gather(op: Aten, x: Tensor, dim: int, index: Tensor, **options: object) -> object:
    if not x.dim() or any(options.values()):
        return NotImplemented
    dim = from_end(dim, x.dim())
    if is_gather := base_name(op) == "gather":
        _require_within(x, dim, index)
        places, shape = _along(x, dim, 0), list(index.shape)
    else:
        require(index.dim() <= 1)
        places, shape = _along(x, dim, -dim - 1), replaced(x.shape, dim, index.numel())

    def run(op: Single, out: Shapes, x: Operand, dim: int, index: Operand) -> Jagged:
        if type(x) is Jagged and dim not in out.varying and _alike(x.shapes, out):
            return Jagged(out, op(x.rows, dim, per_call(index, out.count).rows))
        return places.address(x, out, [index]).read()

    return emit_one(op, run if is_gather else Reading(places), shape, x, dim, index)


@rule("take_along_dim")
def _take_along(op: Aten, x: Tensor, index: Tensor, dim: int | None) -> object:
    if dim is None:
        return x.reshape(-1).gather(0, index.reshape(-1))
    if not x.dim():
        return NotImplemented
    require(x.dim() == index.dim())
    dim = from_end(dim, x.dim())
    shape = broadcast(replaced(x.shape, dim, 1), replaced(index.shape, dim, 1))
    places = index % x.shape[dim] if _takes_along_modulo_size() else index
    whole = x.expand(replaced(shape, dim, x.shape[dim]))
    return whole.gather(dim, places.expand(replaced(shape, dim, index.shape[dim])))


@cache
def _takes_along_modulo_size() -> bool:
    """Tell whether `take_along_dim` wraps an index that is out of range. Older releases raise."""
    with on_samples(), suppress(RuntimeError, IndexError):
        torch.zeros(1, device=HOST).take_along_dim(torch.tensor([-1], device=HOST), 0)
        return True
    return False


def _alike(one: Shapes, other: Shapes) -> bool:
    return (one.varying, one.axes) == (other.varying, other.axes)


def _require_within(x: Tensor, dim: int, index: Tensor) -> None:
    require(index.dim() == x.dim())
    require(all(index.shape[d] <= x.shape[d] for d in range(-x.dim(), 0) if d != dim))


def _written(
    one: Single, write: Write, places: _Places, x: Tensor, indices: _Indices, values: Tensor
) -> Tensor:
    """Add a node that writes `values`, shaped as a read at the indices would be, to a copy of x."""
    return emit_one(one, Writing(places, write), x.shape, x, indices, values)


def _put(table: Tensor, lines: Tensor, values: Tensor) -> Tensor:
    return table.index_put((lines,), values)


def _add(table: Tensor, lines: Tensor, values: Tensor) -> Tensor:
    return table.index_add(0, lines, values.contiguous())


def _reducing(how: str, include_self: bool = True) -> Write:
    def write(table: Tensor, lines: Tensor, values: Tensor) -> Tensor:
        index = lines.view(-1, *[1] * (values.dim() - 1)).expand_as(values)
        return table.scatter_reduce(0, index, values, how, include_self=include_self)

    return write


@rule("index_put")
def _index_put(op: Aten, x: Tensor, indices: _Indices, values: Tensor, accumulate: bool) -> object:
    count = 1  # of the true places in each mask, as the other arguments imply it
    if masks := [index for index in _given(indices) if _is_mask(index)]:
        if not all(mask.dim() for mask in masks):
            return NotImplemented
        _require_masks_fit(x, indices)
        if len(_given(indices)) == 1:
            (mask,), first = (
                masks,
                [*map(_is_mask, indices)].index(True),
            )
            trailing = x.dim() - first - mask.dim()
            if values.dim() <= trailing:  # the same for every place
                if accumulate:
                    return NotImplemented
                return torch.where(mask.bool()[(..., *[None] * trailing)], values, x)
            count = values.shape[-trailing - 1]
        else:
            middle = broadcast(*[i.shape for i in _given(indices) if not _is_mask(i)])
            if not middle or (values.dim() and hint(middle[-1]) == 1):
                return NotImplemented
            count = middle[-1]
    places, shape = _advanced(x, indices, count)
    values = values.view(values.shape[max(values.dim() - len(shape), 0) :]).expand(shape)
    write = _add if accumulate else _put
    return _written(lambda *args: op(*args, accumulate), write, places, x, indices, values)


def _require_masks_fit(x: Tensor, indices: _Indices) -> None:
    starts = itertools.accumulate(map(_span, indices), initial=0)
    for index, start in zip(indices, starts, strict=False):
        if index is not None and _is_mask(index):
            require_equal(index.shape, x.shape[start : start + index.dim()])


def _span(index: Tensor | None) -> int:
    """Count the dimensions that an index applies to."""
    return index.dim() if index is not None and _is_mask(index) else 1


def _true_places(mask: Jagged, count: Size) -> list[Jagged]:
    """Return the indices where each call's mask is true, of which there must be `count`."""
    shapes = mask.shapes.with_sizes([count])
    wanted = shapes.matrix()[:, 0]
    total, flags = int(wanted.sum()), mask.padded(mask.shapes.varying)
    if flags.flatten(1).count_nonzero(1).tolist() != wanted.tolist():
        raise Unsupported("broadcasts to a mask")
    _, *places = nonzero(flags, total).unbind(1)
    return [Jagged.from_flat(shapes, x) for x in places]


@rule("masked_scatter")
def _masked_scatter(op: Aten, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    def run(op: Single, out: Shapes, *operands: Operand) -> Jagged:
        x, mask, source = (per_call(y, out.count) for y in operands)
        wanted = ints(mask.padded(out.varying).reshape(out.count, -1).sum(1).tolist())
        given, numbers = source.shapes.matrix().prod(1), source.flat()
        if (wanted > given).any():
            raise Unsupported("has fewer numbers than its mask asks for")
        if (wanted < given).any():  # what one call leaves over must not go to the next
            used = ranges(bounds(given)[:-1], wanted)
            numbers = numbers.index_select(0, on_device(used, out.device))
        return Jagged.from_flat(out, op(x.flat(), mask.flat(), numbers))

    shape = broadcast(x.shape, mask.shape)
    return emit_one(op, run, shape, x.expand(shape), mask.expand(shape), source)


@rule("index_add index_copy index_fill index_reduce")
def _index_write(
    op: Aten, x: Tensor, dim: int, index: Tensor, values: Any, *args: Any, **kwargs: Any
) -> object:
    if not x.dim():
        if isinstance(values, Tensor) and "fill" not in op.__name__:
            values = values.view(-1)
        return op(x[None], 0, index, values, *args, **kwargs)[0]
    name, dim = base_name(op), from_end(dim, x.dim())
    require(index.dim() <= 1)
    shape = replaced(x.shape, dim, index.numel())
    if name == "index_fill":
        values = values if isinstance(values, Tensor) else x.new_full((), values)
        return torch.ops.aten.index_put(x, [*[None] * (dim + x.dim()), index], values.to(x.dtype))
    require_equal(values.shape, shape)
    if (alpha := kwargs.pop("alpha", 1)) != 1:
        values = values * alpha
    write = {"index_add": _add, "index_copy": _put}.get(name) or _reducing(*args, **kwargs)
    one = _with_one_index(op, dim, *args, **kwargs)
    return _written(one, write, _along(x, dim, -dim - 1), x, [index], values)


def _with_one_index(op: Single, dim: int, *args: object, **kwargs: object) -> Single:
    """Adapt an operator that takes a dimension and an index to the arguments of `index_put`."""
    return lambda x, indices, values: op(x, dim, indices[0], values, *args, **kwargs)


@rule("scatter scatter_add scatter_reduce")
def _scatter(
    op: Aten, x: Tensor, dim: int, index: Tensor, values: Tensor | float, *args: Any, **kwargs: Any
) -> object:
    name = base_name(op)
    if not x.dim() or (name == "scatter" and kwargs):
        return NotImplemented
    dim = from_end(dim, x.dim())
    _require_within(x, dim, index)
    if isinstance(values, Tensor) and values.dim() == x.dim() and _names_whole_rows(x, dim, index):
        return _scatter_rows(op, x, dim, index, values, *args, **kwargs)
    one = _with_one_index(op if isinstance(values, Tensor) else torch.scatter, dim, *args, **kwargs)
    values = values if isinstance(values, Tensor) else x.new_full(index.shape, values)
    require(values.dim() == x.dim())
    for d, size in enumerate(index.shape, -x.dim()):
        if values.shape[d] != size:
            require(size < values.shape[d])
            values = sliced(values, d, 0, size)
    write = {"scatter": _put, "scatter_add": _add}.get(name) or _reducing(*args, **kwargs)
    return _written(one, write, _along(x, dim, 0), x, [index], values)


def _names_whole_rows(x: Tensor, dim: int, index: Tensor) -> bool:
    """Tell whether an index is a vector that was expanded to the tensor's other sizes."""
    others, strides = [d for d in range(-x.dim(), 0) if d != dim], sample_of(index).stride()
    if not others or any(strides[d] or hint(index.shape[d]) < 2 for d in others):
        return False
    return all(index.shape[d] == x.shape[d] and x.shape[d] > 0 for d in others)


def _scatter_rows(
    op: Aten, x: Tensor, dim: int, index: Tensor, values: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Scatter by one index for each row, as graph libraries do, and not for each number."""

    def one(x: Tensor, indices: list[Tensor], values: Tensor) -> Tensor:
        whole = indices[0].view(-1, *[1] * (-dim - 1)).expand_as(values)
        found: Tensor = op(x, dim, whole, values, *args, **kwargs)
        return found

    require(all(n <= m for n, m in zip(index.shape, values.shape, strict=True)))
    for d, size in enumerate(index.shape, -x.dim()):
        values = values if values.shape[d] == size else sliced(values, d, 0, size)
    line = index[tuple([slice(None) if d == dim else 0 for d in range(-x.dim(), 0)])]
    write = {"scatter": _put, "scatter_add": _add}.get(base_name(op)) or _reducing(*args, **kwargs)
    return _written(one, write, _along(x, dim, -dim - 1), x, [line], values)


@rule("max_unpool2d max_unpool3d", symbolic="output_size")
def _unpool(op: Aten, x: Tensor, places: Tensor, sizes: list[SymSize], *_: object) -> Tensor:
    require_equal(x.shape, places.shape)
    first, front = -len(sizes), x.shape[: -len(sizes)]
    zeros = x.new_zeros(*front, math.prod(sizes))
    return zeros.scatter(-1, places.flatten(first), x.flatten(first)).view(*front, *sizes)


@rule("isin")
def _is_in(op: Aten, x: Tensor | float, members: Tensor | float, **options: object) -> object:
    if not (isinstance(x, Tensor) and isinstance(members, Tensor)):
        return NotImplemented
    return (x[..., None] == members.flatten()).any(-1) ^ bool(options.get("invert"))


@rule("take")
def _take(op: Aten, x: Tensor, index: Tensor) -> object:
    return torch.ops.aten.index(x.flatten(), [index])


@rule("put")
def _put_flat(op: Aten, x: Tensor, index: Tensor, values: Tensor, accumulate: bool) -> object:
    require(index.numel() == values.numel())
    flat = torch.ops.aten.index_put(x.flatten(), [index.flatten()], values.flatten(), accumulate)
    return flat.view(x.shape)


@rule("embedding")
def _embedding(
    op: Aten, table: Tensor, ids: Tensor, padding: int, by_frequency: bool, sparse: bool
) -> Tensor:
    def one(table: Tensor, ids: Tensor) -> Tensor:
        return F.embedding(ids, table, None if padding < 0 else padding, sparse=sparse)

    def run(op: Single, out: Shapes, table: Tensor, ids: Jagged) -> Jagged:
        return Jagged(out, op(table, ids.rows))

    if by_frequency or (sparse and not is_shared(table)):
        current_graph().refuse("looks up an embedding whose gradient depends on the whole call")
    require(table.dim() == 2)
    require_indices(ids, table.shape[0])
    if not is_shared(table):
        rows = table.index_select(0, ids.flatten()).view(*ids.shape, table.shape[1])
        return rows if padding < 0 else rows.where((ids != padding)[..., None], rows.detach())
    return emit_one(one, run, [*ids.shape, table.shape[1]], table, ids)


@rule("embedding_bag")
def _embedding_bag(op: Aten, table: Tensor, ids: Tensor, offsets: Tensor, *options: Any) -> object:
    by_frequency, mode, sparse, weights, has_end, *padding = options

    def one(table: Tensor, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> object:
        return op(table, ids, offsets, False, mode, sparse, weights, False, *padding)[0]

    def run(op: Single, out: Shapes, table: Tensor, *others: Operand) -> Jagged:
        ids, offsets = (per_call(x, out.count) for x in others[:2])
        weights = None if others[2] is None else per_call(others[2], out.count).flat()
        own, lengths = offsets.shapes, ids.shapes.matrix()[:, 0]
        starts_late = offsets.rows * (own.position(-1) == 0) != 0
        if ((offsets.rows > own.spread(lengths)) | starts_late).any():
            raise Unsupported("has offsets out of range")
        starts = (offsets.rows + own.spread(bounds(lengths)[:-1])).flatten().to(ids.dtype)
        return Jagged.from_flat(out, op(table, ids.flat(), starts, weights))

    if by_frequency or has_end or not is_shared(table):
        return NotImplemented
    require(ids.dim() == offsets.dim() == 1 and offsets.shape[0] > 0)
    if weights is not None:
        require_equal(weights.shape, ids.shape)
    result = emit_one(one, run, [offsets.shape[0], table.shape[1]], table, ids, offsets, weights)
    return result, *[offsets.new_zeros(0)] * 3  # which only its own derivative uses


@rule("one_hot", symbolic="num_classes")
def _one_hot(op: Aten, x: Tensor, classes: SymSize) -> Tensor:
    if classes < 0:
        current_graph().refuse("calls one_hot without the number of classes")
    return x.new_zeros(*x.shape, classes).scatter(-1, x.unsqueeze(-1), 1)


@rule("bucketize")
def _bucketize(op: Aten, x: Tensor | float, edges: Tensor, **options: object) -> object:
    def run(op: Single, out: Shapes, x: Jagged, edges: Tensor, **options: object) -> Jagged:
        return Jagged(out, op(x.rows.contiguous(), edges, **options))

    if not (isinstance(x, Tensor) and is_shared(edges)):
        return NotImplemented
    return emit_one(op, run, x.shape, x, edges, **options)


@rule("searchsorted")
def _search(op: Aten, edges: Tensor, x: Tensor | float, **options: object) -> object:
    def run(op: Single, out: Shapes, edges: Operand, x: Operand, **options: object) -> Jagged:
        x = per_call(x, out.count)
        if isinstance(edges, Tensor) and edges.dim() == 1:
            return Jagged(out, op(edges, x.rows.contiguous(), **options))
        edges = per_call(edges, out.count)
        padded = edges.padded(edges.shapes.varying, highest(edges.dtype)).contiguous()
        # Where a search ends among unsorted numbers or NaN depends on how many there are.
        is_padded = -1 in edges.shapes.varying
        if is_padded and not (padded.is_cpu and (padded[..., 1:] >= padded[..., :-1]).all()):
            raise Unsupported("searches numbers that may not be sorted")
        values = x.padded() if padded.dim() > 2 else x.padded().reshape(out.count, -1)
        found = op(padded, values.contiguous(), **options).view(out.count, *out.longest)
        places = Jagged(out, padded=found).rows
        return Jagged(out, places.clamp(max=out.spread(edges.shapes.sizes[-1])).to(found.dtype))

    if not isinstance(x, Tensor) or options.get("sorter") is not None:
        return NotImplemented
    if edges.dim() > 1:
        require_equal(edges.shape[:-1], x.shape[:-1])
    return emit_one(op, run, x.shape, edges, x, **options)
