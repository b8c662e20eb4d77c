"""Operators that only move numbers, to places that follow from sizes."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treefold._device.transfers import HOST
from treefold._ragged.arrays import Ints, bounds, ranges
from treefold._ragged.forecast import from_sizes
from treefold._ragged.jagged import Jagged, Pad
from treefold._ragged.sizes import Axis, Padding, Shapes, Size, size_of, values_of
from treefold._torch.symbols import hint, pinned
from treefold._trace.graph import emit, emit_each, require, with_put
from treefold._trace.nodes import per_call
from treefold._trace.rules.address import Address, moved, rows_for, with_rank
from treefold._trace.rules.shapes import Dims, SymSize, dims_of, from_end, replaced, require_equal
from treefold._trace.rules.table import Aten, Operand, Results, Single, base_name, emit_one, rule

_NO_END = 2**62


def reshaped(x: Tensor, shape: Sequence[SymSize]) -> Tensor:
    """Add a node that reshapes `x`, without a guard that the shape fits."""
    view = emit_one(torch.reshape, run_reshape, shape, x, list(shape))
    with_put(view, lambda old, new: reshaped(new, old.shape))
    return view


def run_reshape(op: object, out: Shapes, x: Operand, *_: object) -> Jagged:
    x = per_call(x, out.count)
    if not (out.varying or x.shapes.varying):
        return Jagged(out, x.rows.reshape(out.count, *out.row))
    if x.shapes.axes != out.axes or _between(x.shapes) != _between(out):
        return Jagged.from_flat(out, x.flat())
    shape = (out.total, *out.row) if x.is_packed else (out.count, *out.longest)
    return moved(x, out, x.tensor.reshape(shape))


def _between(shapes: Shapes) -> list[int]:
    """Count the numbers that the fixed axes hold before, between and after the varying ones."""
    edges = [-1, *[dim + shapes.rank for dim in shapes.varying], shapes.rank]
    return [math.prod(shapes.row[start + 1 : stop]) for start, stop in pairwise(edges)]


def _inferred(old: Sequence[SymSize], new: Sequence[SymSize]) -> list[SymSize]:
    """Return the new sizes of a reshape, with any -1 worked out, and guard that they fit."""
    unknown = [dim for dim, size in enumerate(new) if size < 0]
    require(len(unknown) <= 1 and all(new[dim] == -1 for dim in unknown))
    left, right = list(old), [x for dim, x in enumerate(new) if dim not in unknown]
    if unknown:
        require(all(size != 0 for size in right))
    for size in list(right):  # cancel what both have, so that the formulas stay simple
        same = (i for i, x in enumerate(left) if is_same(x, size))
        if (place := next(same, None)) is not None:
            del left[place], right[next(i for i, x in enumerate(right) if x is size)]
    total, known = math.prod(left), math.prod(right)
    if not unknown:
        require(total == known or math.prod(old) == math.prod(new))
        return list(new)
    require(not right or total % known == 0)
    return replaced(new, unknown, total // known if right else total)


def is_same(one: SymSize, other: SymSize) -> bool:
    """Tell whether two sizes are known to be equal, without leaving a guard."""
    return (one == other) is True


@rule("view reshape _unsafe_view", symbolic="size shape")
def _view(op: Aten, x: Tensor, shape: list[SymSize] | torch.dtype) -> object:
    return reshaped(x, _inferred(x.shape, shape)) if type(shape) is list else NotImplemented


@rule("unflatten", symbolic="sizes")
def _unflatten(op: Aten, x: Tensor, dim: int, sizes: list[SymSize]) -> Tensor:
    shape, dim = list(x.shape), from_end(dim, x.dim()) + x.dim()
    return reshaped(x, [*shape[:dim], *_inferred([shape[dim]], sizes), *shape[dim + 1 :]])


@rule("flatten")
def _flatten(op: Aten, x: Tensor, start: int, end: int) -> Tensor:
    if not x.dim():
        return reshaped(x, [1])
    shape, (start, end) = list(x.shape), (from_end(d, x.dim()) + x.dim() for d in (start, end))
    require(start <= end)
    joined = math.prod(shape[start : end + 1])
    return x if start == end else reshaped(x, [*shape[:start], joined, *shape[end + 1 :]])


@rule("unsqueeze")
def _unsqueeze(op: Aten, x: Tensor, dim: int) -> Tensor:
    shape = list(x.shape)
    shape.insert(from_end(dim, x.dim() + 1) + x.dim() + 1, 1)
    return reshaped(x, shape)


@rule("squeeze")
def _squeeze(op: Aten, x: Tensor, dim: Dims = None) -> Tensor:
    dims = dims_of(x, dim) if x.dim() and dim != [] else []
    return reshaped(x, [n for d, n in enumerate(x.shape, -x.dim()) if d not in dims or n != 1])


@rule("permute")
def _permute(op: Aten, x: Tensor, dims: list[int]) -> object:
    def run(op: Single, out: Shapes, x: Jagged, order: list[int]) -> Jagged:
        with_batch, sources = [0, *order], [order[dim] for dim in out.varying]
        if sources == sorted(sources):
            return moved(x, out, x.tensor.permute(with_batch))
        padded = x.padded().permute(with_batch)
        return Jagged(out, padded=padded, clean=[d for d in out.varying if order[d] in x.clean])

    order = [from_end(dim, x.dim()) for dim in dims]
    inverse = sorted(range(len(order)), key=order.__getitem__)
    view = emit_one(torch.permute, run, [x.shape[dim] for dim in order], x, order)
    return with_put(view, lambda _, new: new.permute(inverse))


@rule("transpose t")
def _transpose(op: Aten, x: Tensor, one: int = 0, other: int = -1) -> Tensor:
    order = list(range(x.dim()))
    if order:
        order[one], order[other] = order[other], order[one]
    return x.permute(order)


@rule("expand broadcast_to", symbolic="size")
def _expand(op: Aten, x: Tensor, sizes: list[SymSize], **_: object) -> Tensor:
    def run(op: Single, out: Shapes, x: Operand, _: object) -> Jagged:
        x = per_call(x, out.count)
        if not x.is_packed and x.shapes.varying == out.varying:
            return moved(x, out, with_rank(x.tensor, out.rank).expand(out.count, *out.longest))
        return Jagged(out, rows_for(x, out).expand(out.total, *out.row))

    shape = list(sizes)
    require(len(shape) >= x.dim())
    for dim, size in enumerate(x.shape, -x.dim()):
        if shape[dim] == -1:
            shape[dim] = size
        elif not is_same(size, 1):
            require(size == shape[dim] if hint(size) == hint(shape[dim]) else size == 1)
    require(all(size >= 0 for size in shape))
    return emit_one(Tensor.expand, run, shape, x, shape)


@rule("repeat", symbolic="repeats")
def _repeat(op: Aten, x: Tensor, repeats: list[SymSize]) -> Tensor:
    def run(op: Single, out: Shapes, x: Operand, repeats: list[Size]) -> Jagged:
        x = per_call(x, out.count)
        sizes = enumerate(x.shapes.sizes, -x.shapes.rank)
        places = {d: out.position(d) % out.spread(n) for d, n in sizes if repeats[d] != 1 and n}
        return Address(x, out, places).read()

    require(len(repeats) >= x.dim() and all(times >= 0 for times in repeats))
    sizes = [1] * (len(repeats) - x.dim()) + list(x.shape)
    shape = [n * times for n, times in zip(sizes, repeats, strict=True)]
    return emit_one(op, run, shape, x, repeats)


def strided(x: Tensor, dim: int, start: int, length: int, step: int) -> Any:
    return torch.ops.aten.slice.Tensor(x, dim, start, start + length * step, step)


def _run_slice(
    op: object, out: Shapes, x: Operand, dim: int, start: Any, length: Any, step: int
) -> Jagged:
    if type(x) is Jagged and Axis not in map(type, (x.shapes.sizes[dim], start, length)):
        return moved(x, out, strided(x.tensor, dim, start, length, step))
    if type(x) is Jagged and start == 0 and step == 1 and length is x.shapes.sizes[dim]:
        return x
    return Address(x, out, {dim: out.position(dim) * step + out.spread(start)}).read()


def sliced(x: Tensor, dim: int, start: SymSize, length: SymSize, step: int = 1) -> Tensor:
    """Add a node that takes `length` items along `dim`, without a guard that they exist."""
    shape = replaced(x.shape, dim, length)
    view = emit_one(strided, _run_slice, shape, x, dim, start, length, step)
    with_put(view, lambda old, new: _with_slice(old, new, dim, start, step))
    return view


def _with_part(x: Tensor, new: Tensor, start: int, dim: int, step: int) -> Tensor:
    return x.slice_scatter(new, dim, start, start + new.shape[dim] * step, step)


def _with_slice(x: Tensor, new: Tensor, dim: int, start: SymSize, step: int) -> Tensor:
    def run(op: Single, out: Shapes, x: Operand, new: Operand, start: Size, *_: int) -> Jagged:
        return _put(per_call(x, out.count), per_call(new, out.count), dim, start, step)

    return emit_one(_with_part, run, x.shape, x, new, start, dim, step)


def _put(x: Jagged, new: Jagged, dim: int, start: Size, step: int = 1) -> Jagged:
    at = new.shapes
    address = Address(x, at, {dim: at.position(dim) * step + at.spread(start)})
    return address.write(lambda table, *lines: table.index_copy(0, *lines), new.rows.to(x.dtype))


@rule("slice", symbolic="start end")
def _slice(
    op: Aten, x: Tensor, dim: int, start: SymSize | None, end: SymSize | None, step: int
) -> Tensor:
    dim = from_end(dim, x.dim())
    size = x.shape[dim]

    def clamped(place: SymSize) -> Any:
        if type(place) is int and place in (0, _NO_END):
            return size if place else 0
        return torch.sym_max(place + size, 0) if place < 0 else torch.sym_min(place, size)

    require(step > 0)
    start = clamped(0 if start is None else start)
    end = clamped(_NO_END if end is None or (type(end) is int and end > _NO_END) else end)
    length = end if is_same(start, 0) else torch.sym_max(end - start, 0)
    if step == 1 and is_same(start, 0) and is_same(end, size):
        whole: Tensor = torch.ops.aten.alias(x)
        return whole
    return sliced(x, dim, start, length if step == 1 else (length + step - 1) // step, step)


@rule("narrow", symbolic="start length")
def _narrow(op: Aten, x: Tensor, dim: int, start: SymSize | Tensor, length: SymSize) -> object:
    if isinstance(start, Tensor):
        return NotImplemented
    dim = from_end(dim, x.dim())
    start = start + x.shape[dim] if start < 0 else start
    require(start >= 0 and length >= 0 and start + length <= x.shape[dim])
    return sliced(x, dim, start, length)


@rule("select", symbolic="index")
def _select(op: Aten, x: Tensor, dim: int, index: SymSize) -> object:
    def run(op: Single, out: Shapes, x: Operand, dim: int, index: Any) -> Jagged:
        if type(x) is Jagged and Axis not in map(type, (x.shapes.sizes[dim], index)):
            return moved(x, out, x.tensor.select(dim, index))
        if type(x) is Jagged and dim == -x.shapes.rank and x.shapes.varying in ((), (dim,)):
            starts = from_sizes(
                _selected, out.device, out.count, *map(values_of, (x.shapes.sizes[0], index))
            )
            return Jagged(out, x.rows.flatten(0, 1).index_select(0, starts[0]))
        follows = {d: d + (d < dim) for d in range(-out.rank - 1, 0)}
        size = x.shapes.sizes[dim] if isinstance(x, Jagged) else x.shape[dim]
        place = out.spread(index) % out.spread(size) if wraps else out.spread(index)
        return Address(x, out, {dim: place}, follows).read()

    dim, shape = from_end(dim, x.dim()), list(x.shape)
    size = shape.pop(dim)
    require(-size <= index < size)
    wraps = type(index) is not int  # a test of its sign would leave a guard
    index = index + size if not wraps and index < 0 else index

    def put(old: Tensor, new: Tensor) -> Tensor:
        return _with_slice(old, new.unsqueeze(dim), dim, index % size if wraps else index, 1)

    return with_put(emit_one(Tensor.select, run, shape, x, dim, index), put)


def _selected(count: int, lengths: Any, index: Any) -> list[Ints]:
    """Return the row that each call selects, among those of all the calls."""
    is_even = type(lengths) is int
    starts = np.arange(0, count * lengths, lengths) if is_even else lengths.cumsum() - lengths
    return [starts + index % lengths]


@rule("slice_scatter select_scatter", symbolic="start end index")
def _scatter_part(op: Aten, x: Tensor, new: Tensor, *where: SymSize | None) -> Tensor:
    result = x.clone()
    part = getattr(torch.ops.aten, base_name(op).split("_")[0])(result, *where)
    require_equal(part.shape, new.shape)
    part.copy_(new)
    return result


@rule("split_with_sizes unsafe_split_with_sizes", symbolic="split_sizes")
def _split_with_sizes(op: Aten, x: Tensor, sizes: list[SymSize], dim: int) -> object:
    def run(op: object, outs: list[Shapes], x: Operand, sizes: list[Any], dim: int) -> list[Jagged]:
        if type(x) is Jagged and Axis not in map(type, sizes):
            parts = x.tensor.split_with_sizes(sizes, dim)
            return [moved(x, out, part) for out, part in zip(outs, parts, strict=True)]
        starts = map(size_of, accumulate(map(values_of, sizes), initial=0))
        return [
            _run_slice(None, out, x, dim, start, size, 1)
            for out, start, size in zip(outs, starts, sizes, strict=False)
        ]

    dim = from_end(dim, x.dim())
    require(all(size >= 0 for size in sizes) and sum(sizes) == x.shape[dim])
    shapes = [replaced(x.shape, dim, size) for size in sizes]
    return emit_each(torch.split_with_sizes, run, shapes, x, sizes, dim)


@rule("split unsafe_split", symbolic="split_size")
def _split(op: Aten, x: Tensor, size: Any, dim: int) -> Results:
    if type(size) is not list:
        total = x.shape[dim]
        count = 1 if total == 0 else pinned((total + size - 1) // size)
        size = [size] * (count - 1) + [total - size * (count - 1)]
    return x.split_with_sizes(size, dim)


@rule("chunk unsafe_chunk")
def _chunk(op: Aten, x: Tensor, chunks: int, dim: int) -> object:
    require(chunks > 0)
    total = x.shape[dim]
    return x.split([0] * chunks if total == 0 else (total + chunks - 1) // chunks, dim)


@rule("unbind")
def _unbind(op: Aten, x: Tensor, dim: int) -> object:
    def run(op: Single, out: Shapes, x: Jagged, dim: int) -> list[Jagged]:
        return [moved(x, out, part) for part in x.tensor.unbind(dim)]

    dim, shape = from_end(dim, x.dim()), list(x.shape)
    return emit(torch.unbind, run, shape, x, dim) if pinned(shape.pop(dim)) else []


@rule("cat")
def _cat(op: Aten, tensors: list[Tensor], dim: int) -> Tensor:
    def run(op: Single, out: Shapes, tensors: list[Operand], dim: int) -> Jagged:
        parts = [per_call(x, out.count) for x in tensors]
        sizes = [x.shapes.sizes[dim] for x in parts]
        if Axis not in map(type, sizes):
            return Jagged(out, torch.cat([x.rows for x in parts], dim))
        if {out.varying, *[x.shapes.varying for x in parts]} <= {(dim,), ()} and out.varying:
            return _interleaved(out, parts, dim)
        result = Jagged(out, torch.empty(out.total, *out.row, dtype=dtype, device=out.device))
        for x, start in zip(parts, accumulate(map(values_of, sizes), initial=0), strict=False):
            result = _put(result, x, dim, start)
        return result

    rank, dtype = max(x.dim() for x in tensors), tensors[0].dtype
    for x in tensors:
        dtype = torch.promote_types(dtype, x.dtype)
        require(x.dim() == rank or (x.dim() == 1 and x.shape[0] == 0))  # which torch skips
    tensors, dim = [x.to(dtype) for x in tensors if x.dim() == rank], from_end(dim, rank)
    for x in tensors:
        require_equal(replaced(x.shape, dim, 0), replaced(tensors[0].shape, dim, 0))
    shape = replaced(tensors[0].shape, dim, sum(x.shape[dim] for x in tensors))
    return emit_one(torch.cat, run, shape, tensors, dim)


def _interleaved(out: Shapes, parts: Sequence[Jagged], dim: int) -> Jagged:
    """Join along the only axis that varies: lay the rows end to end, and sort them by call."""
    lengths, known = [x.shapes.sizes[dim] for x in parts], out.axes[0].packings
    if (key := ("joined", out.device, *[getattr(x, "key", x) for x in lengths])) not in known:
        sizes = (out.count, *map(values_of, lengths))
        known[key] = Padding(*from_sizes(_joining, out.device, *sizes))
    rows = [x.rows_along((dim,)) for x in parts]
    if out.device != HOST or any(x.requires_grad for x in rows):
        return Jagged(out, Pad.apply(torch.cat(rows), known[key], 0))
    joined = rows[0].new_empty(out.total, *out.row)  # a long cache is copied once, and not twice
    for x, slots in zip(rows, known[key].slots.split(list(map(len, rows))), strict=True):
        joined.index_copy_(0, slots, x)
    return Jagged(out, joined)


def _joining(count: int, *lengths: Any) -> list[Ints]:
    sizes = np.stack([np.broadcast_to(x, count) for x in lengths])
    sources = ranges(bounds(sizes.ravel())[:-1].reshape(-1, count).T.ravel(), sizes.T.ravel())
    slots = np.empty_like(sources)
    slots[sources] = np.arange(len(sources))
    return [slots, sources[:0], sources]


@rule("stack")
def _stack(op: Aten, tensors: list[Tensor], dim: int) -> Tensor:
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim)


@rule("constant_pad_nd", symbolic="pad")
def _pad(op: Aten, x: Tensor, pad: list[SymSize], value: float) -> Tensor:
    require(len(pad) % 2 == 0)
    for dim, before, after in zip(range(-1, -len(pad), -1), pad[::2], pad[1::2], strict=False):
        start = -before if before < 0 else 0
        if before < 0 or after < 0:
            x = x.narrow(dim, start, x.shape[dim] - start + (after if after < 0 else 0))
        left, right = (
            [] if is_same(n, 0) or n < 0 else [x.new_full(replaced(x.shape, dim, n), value)]
            for n in (before, after)
        )
        x = torch.cat([*left, x, *right], dim)
    return x if pad else x.clone()


@rule("flip")
def _flip(op: Aten, x: Tensor, dims: list[int]) -> Tensor:
    def run(op: Single, out: Shapes, x: Jagged, dims: list[int]) -> Jagged:
        places = {dim: out.spread(out.sizes[dim]) - 1 - out.position(dim) for dim in dims}
        return Address(x, out, places).read()

    return emit_one(op, run, x.shape, x, dims_of(x, dims)) if dims and x.dim() else x.clone()


@rule("roll", symbolic="shifts")
def _roll(op: Aten, x: Tensor, shifts: list[SymSize], dims: list[int]) -> Tensor:
    def run(op: Single, out: Shapes, x: Operand, shift: Size, dim: int) -> Jagged:
        place = (out.position(dim) - out.spread(shift)) % out.spread(out.sizes[dim] or 1)
        return Address(x, out, {dim: place}).read()

    if not dims:
        return x.flatten().roll(shifts, 0).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = emit_one(torch.roll, run, x.shape, x, shift, from_end(dim, x.dim()))
    return x


@rule("unfold")
def _unfold(op: Aten, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    def run(op: Single, out: Shapes, x: Jagged, dim: int, size: int, step: int) -> Jagged:
        follows = {d: d - 1 for d in range(-out.rank, 0)}
        place = out.position(dim - 1) * step + out.position(-1)
        return Address(x, out, {dim: place}, follows).read()

    dim = from_end(dim, x.dim())
    require(step > 0 and x.shape[dim] >= size)
    shape = [*replaced(x.shape, dim, (x.shape[dim] - size) // step + 1), size]
    return emit_one(op, run, shape, x, dim, size, step)


@rule("diagonal")
def _diagonal(op: Aten, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    def run(op: Single, out: Shapes, x: Jagged, *_: object) -> Jagged:
        along = out.position(-1)
        places = {first: along + max(-offset, 0), second: along + max(offset, 0)}
        return Address(x, out, places, dict(zip(rest, range(-out.rank, -1), strict=True))).read()

    first, second = from_end(first, x.dim()), from_end(second, x.dim())
    rest = [dim for dim in range(-x.dim(), 0) if dim not in (first, second)]
    length = torch.sym_min(x.shape[first] - max(-offset, 0), x.shape[second] - max(offset, 0))
    shape = [*[x.shape[dim] for dim in rest], torch.sym_max(length, 0)]
    view = emit_one(op, run, shape, x, offset, first, second)
    return with_put(view, partial(_with_diagonal, offset)) if (first, second) == (-2, -1) else view


def _with_diagonal(offset: int, x: Tensor, new: Tensor) -> Tensor:
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape[-2:])
    before = max(-offset, 0)
    by_row = torch.constant_pad_nd(new, [before, x.shape[-2] - before - new.shape[-1]])
    return torch.where(rows[:, None] + offset == columns, by_row[..., None], x)


@rule("diag_embed")
def _diag_embed(op: Aten, x: Tensor, offset: int, first: int, second: int) -> object:
    if offset:
        return NotImplemented
    diagonal = torch.eye(x.shape[-1], dtype=torch.bool, device=x.device)
    return x.unsqueeze(-1).where(diagonal, x.new_zeros(())).movedim((-2, -1), (first, second))


@rule("permute_copy squeeze_copy unsqueeze_copy transpose_copy t_copy expand_copy diagonal_copy")
@rule("alias_copy unfold_copy")
@rule("view_copy narrow_copy", symbolic="size start length")
def _copied(op: Aten, *args: object, **options: object) -> Tensor:
    view: Single = getattr(torch.ops.aten, base_name(op).removesuffix("_copy"))
    return view(*args, **options).clone()


@rule("trace")
def _trace(op: Aten, x: Tensor) -> Tensor:
    require(x.dim() == 2)
    return x.diagonal().sum()


@rule("linalg_diagonal")
def _last_diagonal(
    op: Aten, x: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1
) -> Tensor:
    return x.diagonal(offset, dim1, dim2)


@rule("rot90")
def _rotate(op: Aten, x: Tensor, turns: int, dims: list[int]) -> Tensor:
    flipped = x.flip([[], dims[1:], dims, dims[:1]][turns % 4])
    return flipped.transpose(dims[0], dims[1]).clone() if turns % 2 else flipped


@rule("block_diag")
def _block_diagonal(op: Aten, blocks: list[Tensor]) -> object:
    if not blocks or any(size == 0 for x in blocks for size in x.shape):
        return NotImplemented  # torch's derivative treats an empty block in a way of its own
    blocks = [x[(None,) * (2 - x.dim())] for x in blocks]
    *starts, total = accumulate([x.shape[1] for x in blocks], initial=0)
    pairs = zip(blocks, starts, strict=True)
    return torch.cat([torch.constant_pad_nd(x, [at, total - at - x.shape[1]]) for x, at in pairs])


@rule("pixel_shuffle")
def _pixel_shuffle(op: Aten, x: Tensor, n: int) -> Tensor:
    *front, channels, height, width = x.shape
    require(channels % (n * n) == 0)
    grid = reshaped(x, [*front, channels // (n * n), n, n, height, width]).movedim(
        (-4, -3), (-3, -1)
    )
    return reshaped(grid, [*front, channels // (n * n), height * n, width * n]).clone()


@rule("pixel_unshuffle")
def _pixel_unshuffle(op: Aten, x: Tensor, n: int) -> Tensor:
    *front, channels, height, width = x.shape
    require(height % n == 0 and width % n == 0)
    grid = reshaped(x, [*front, channels, height // n, n, width // n, n]).movedim(
        (-3, -1), (-4, -3)
    )
    return reshaped(grid, [*front, channels * n * n, height // n, width // n]).clone()


@rule("channel_shuffle")
def _channel_shuffle(op: Aten, x: Tensor, groups: int) -> object:
    return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2).clone()
