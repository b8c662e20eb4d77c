"""Convolutions, pooling and resizing, over lengths and image sizes that differ."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treefold._ragged.arrays import Ints, bounds, ranges
from treefold._ragged.forecast import from_sizes
from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Shapes
from treefold._trace.graph import is_shared, require
from treefold._trace.rules.address import Address
from treefold._trace.rules.padding import for_finite, require_finite, with_padding, without_padding
from treefold._trace.rules.reductions import lowest
from treefold._trace.rules.shapes import SymSize
from treefold._trace.rules.table import Aten, Single, base_name, emit_one, rule
from treefold._trace.trace import Unsupported


def _per_axis(values: Sequence[int], axes: int) -> list[int]:
    return list(values) * axes if len(values) == 1 else list(values)


def _on_images(op: Single, x: Tensor, axes: int, *args: object) -> Tensor:
    """Apply an operator for `[batch, channels, *axes]` to a tensor with more leading dimensions."""
    front = x.shape[: -axes - 1]
    result = op(x.reshape(front.numel(), *x.shape[-axes - 1 :]), *args)
    return result.reshape(*front, *result.shape[1:])


def _varies(x: Jagged, axes: int) -> bool:
    """Tell whether any of the last `axes` dimensions differs between the calls."""
    return max(x.shapes.varying, default=-axes - 1) >= -axes


@rule("convolution")
def _convolution(op: Aten, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> object:
    if not is_shared(weight, bias):
        return NotImplemented
    axes, transposed, groups = weight.dim() - 2, options[3], options[5]
    stride, padding, dilation, extra = (_per_axis(options[i], axes) for i in (0, 1, 2, 4))
    inputs, outputs = weight.shape[1] * groups, weight.shape[0]
    inputs, outputs = (outputs, inputs) if transposed else (inputs, outputs)
    require(x.dim() == axes + 2 and x.shape[1] == inputs)
    shape = [x.shape[0], outputs]
    for i, size in enumerate(x.shape[2:]):
        span = dilation[i] * (weight.shape[i + 2] - 1) + 1 - 2 * padding[i]
        long = (size - 1) * stride[i] + span + extra[i]
        shape.append(long if transposed else (size - span) // stride[i] + 1)
        require(size > 0 and shape[-1] > 0)

    def run(op: Single, out: Shapes, x: Jagged, *others: Any) -> Jagged:
        if not _varies(x, axes):
            return Jagged(out, _on_images(op, x.rows, axes, *others))
        if x.shapes.varying == out.varying == (-1,) and stride == [1] and not transposed:
            return _end_to_end(out, x, others[0], others[1], padding[0], dilation[0], groups)
        return with_padding(out, _on_images(op, x.padded(range(-axes, 0)), axes, *others))

    return emit_one(op, run, shape, x, weight, bias, *options)


def _end_to_end(
    out: Shapes, x: Jagged, weight: Tensor, bias: Any, padding: int, dilation: int, groups: int
) -> Jagged:
    """Convolve sequences as one, with zeros between them, and drop the windows that span two."""
    lengths, rows = x.shapes.packing.counts, x.rows.squeeze(-1)
    end = int((lengths + padding).sum())
    places, kept = from_sizes(_places, out.device, lengths, out.packing.counts, padding)
    # Kernels are compiled for each length, so it is rounded up.
    total = end + -end % (1 << max(end.bit_length() - 5, 0))
    rows = rows.new_zeros(total, *rows.shape[1:]).index_copy_(0, places, rows)
    # As an image, the rows can stay as they are, with the channels last. That is twice as fast.
    image = rows.transpose(0, 1).contiguous().unsqueeze(1).permute(0, 3, 1, 2)
    result = F.conv2d(image, weight.unsqueeze(2), bias, 1, (0, padding), (1, dilation), groups)
    require_finite(result)  # or backward would multiply it by the zeros of the dropped windows
    return Jagged(out, result.permute(3, 0, 1, 2).contiguous().index_select(0, kept))


def _places(lengths: Ints, windows: Ints, padding: int) -> list[Ints]:
    starts = bounds(lengths + padding)[:-1]
    return [ranges(starts, lengths), ranges(starts, windows)]


def _pooled_shape(x: Tensor, axes: int, ceil: bool, *options: Sequence[int]) -> list[SymSize]:
    kernel, stride, padding, dilation = (_per_axis(x or options[0], axes) for x in options)
    require(x.dim() in (axes + 1, axes + 2) and all(n > 0 for n in x.shape[-axes - 1 :]))
    shape = list(x.shape)
    for i in range(-axes, 0):
        room = shape[i] + 2 * padding[i] - dilation[i] * (kernel[i] - 1) - 1
        size = (room + (stride[i] - 1) * ceil) // stride[i] + 1
        if ceil:  # the last window must start inside the input
            size = torch.sym_min(size, (shape[i] + padding[i] - 1) // stride[i] + 1)
        require(size > 0)
        shape[i] = size
    return shape


@rule("max_pool1d max_pool2d max_pool3d")
def _max_pool(op: Aten, x: Tensor, *options: Any) -> Tensor:
    axes = int(base_name(op)[-2])

    def run(op: Single, out: Shapes, x: Jagged, *options: object) -> Jagged:
        if not _varies(x, axes):
            return Jagged(out, _on_images(op, x.rows, axes, *options))
        padded = x.padded(range(-axes, 0), lowest(x.dtype))
        return without_padding(out, _on_images(op, padded, axes, *options))

    return emit_one(op, run, _pooled_shape(x, axes, options[4], *options[:4]), x, *options)


@rule("avg_pool1d avg_pool2d avg_pool3d")
def _average_pool(op: Aten, x: Tensor, *options: Any) -> Tensor:
    axes, (kernel, stride, padding, ceil, counts_padding) = int(op.__name__[8]), options[:5]

    def run(op: Single, out: Shapes, x: Jagged, *options: object) -> Jagged:
        if not _varies(x, axes):
            return Jagged(out, _on_images(op, x.rows, axes, *options))
        dims = [dim for dim in x.shapes.varying if dim >= -axes]
        result = _on_images(op, x.padded(dims), axes, *options)
        if any(options[5:]) or not (ceil or (any(padding) and not counts_padding)):
            return with_padding(out, result)
        if counts_padding and any(padding):
            raise Unsupported("counts its padding in a window that is cut short")
        sizes = *[-1] * (out.rank - axes + 1), *x.shapes.longest[-axes:]
        share = _on_images(op, x.shapes.mask(dims).to(x.dtype).expand(sizes), axes, *options)
        return with_padding(out, result / share.masked_fill(share == 0, 1))

    shape = _pooled_shape(x, axes, ceil, kernel, stride, padding, [1])
    return emit_one(op, run, shape, x, *options)


def _bins(x: Tensor, dim: int, bins: SymSize) -> Tensor:
    """Return a `[bins, size]` mask that is true where an adaptive pool's bin holds a place."""
    size = x.shape[dim]
    place = torch.arange(size, device=x.device)
    start = torch.arange(bins, device=x.device)[:, None] * size
    inside: Tensor = (place >= start // bins) & (place * bins < start + size)
    return inside


@rule("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d", symbolic="output_size")
@for_finite
def _adaptive_average(op: Aten, x: Tensor, sizes: list[SymSize]) -> Tensor:
    require(x.dim() > len(sizes) and all(size > 0 for size in x.shape[-len(sizes) :]))
    if all(size == 1 for size in sizes):
        return x.mean(list(range(-len(sizes), 0)), True)
    for dim, size in enumerate(sizes, -len(sizes)):
        # A product with a matrix of weights would spread NaN from one bin to all.
        length, bins = x.shape[dim], torch.arange(size, device=x.device)[:, None]
        starts, stops = bins * length // size, ((bins + 1) * length + size - 1) // size
        places = starts + torch.arange(length // size + 2, device=x.device)
        members = torch.ops.aten.index(x.movedim(dim, 0), [places.clamp(max=length - 1)])
        totals = members.movedim((0, 1), (-2, -1)).masked_fill(places >= stops, 0).sum(-1)
        x = (totals / (stops - starts)[:, 0]).movedim(-1, dim)
    return x


@rule("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d")
@for_finite
def _adaptive_max(op: Aten, x: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
    require(x.dim() > len(sizes))
    index, stride = None, 1
    for dim, size in reversed(list(enumerate(sizes, -len(sizes)))):  # as ties go to the first
        length = x.shape[dim]
        bins = x.movedim(dim, -1).unsqueeze(-2)
        bins = bins if size == 1 else torch.where(_bins(x, dim, size), bins, -math.inf)
        x, place = (y.movedim(-1, dim) for y in bins.max(-1))
        index = place if index is None else index.gather(dim, place) + place * stride
        stride = stride * length
    assert index is not None
    return x, index


@rule("reflection_pad1d reflection_pad2d reflection_pad3d")
@rule("replication_pad1d replication_pad2d replication_pad3d")
def _pad_with_own(op: Aten, x: Tensor, pad: list[int]) -> Tensor:
    reflects = base_name(op).startswith("reflection")

    def run(op: Single, out: Shapes, x: Jagged, pad: list[int]) -> Jagged:
        places = {}
        for dim, before in zip(range(-1, -len(pad), -1), pad[::2], strict=False):
            place, last = out.position(dim) - before, out.spread(x.shapes.sizes[dim]) - 1
            inside = last - (last - place.abs()).abs()
            places[dim] = inside if reflects else place.clamp(min=0).clamp(max=last)
        return Address(x, out, places).read()

    shape = list(x.shape)
    for dim, before, after in zip(range(-1, -len(pad), -1), pad[::2], pad[1::2], strict=False):
        require(shape[dim] > (max(before, after) if reflects else 0))
        shape[dim] += before + after
        require(shape[dim] > 0)
    return emit_one(op, run, shape, x, pad)


@rule("upsample_nearest1d upsample_nearest2d upsample_nearest3d", symbolic="output_size")
@rule("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", symbolic="output_size")
@rule("upsample_bicubic2d", symbolic="output_size")
@for_finite
def _resize(op: Aten, x: Tensor, sizes: list[SymSize] | None, *options: Any) -> object:
    if op._overloadname != "vec" or not x.is_floating_point():
        return NotImplemented
    scales, blends = options[-1], len(options) > 1
    if not all(x == int(x) or x in (0.5, 0.25) for x in scales or ()):
        return NotImplemented  # torch then has special cases
    # Places are found in the precision that torch's kernels use, since they are then rounded.
    dtype = torch.promote_types(x.dtype, torch.float32) if blends else torch.float32
    for dim in range(2, x.dim()):
        old = x.shape[dim]
        new = sizes[dim - 2] if sizes else math.floor(old * scales[dim - 2])
        require(old > 0 and new > 0)
        place = torch.arange(new, dtype=dtype, device=x.device)
        ratio = 1 / scales[dim - 2] if scales else old / new
        step = torch.scalar_tensor(ratio, dtype=dtype, device=x.device)
        if not blends:
            x = x.index_select(dim, (place * step).long().clamp(max=old - 1))
            continue
        if options[0]:
            place = place * ((old - 1) / torch.sym_max(new - 1, 1))
        else:
            place = (place + 0.5) * step - 0.5
        if base_name(op) == "upsample_bicubic2d":
            x = _cubic(x, dim, place)
            continue
        place = place.clamp(min=0)
        low = place.long().clamp(max=old - 1)
        share = (place - low).to(x.dtype).view(-1, *[1] * (x.dim() - dim - 1))
        x = x.index_select(dim, low).lerp(x.index_select(dim, (low + 1).clamp(max=old - 1)), share)
    return x


def _cubic(x: Tensor, dim: int, place: Tensor) -> Tensor:
    """Interpolate along a dimension from each place's four neighbours, with Keys' cubic kernel."""
    a = -0.75  # torch's choice of the kernel's parameter
    neighbours = place.floor() + torch.arange(-1, 3, device=x.device)[:, None]
    gap = (neighbours - place).abs()
    near, far = ((a + 2) * gap - (a + 3)) * gap * gap + 1, a * (((gap - 5) * gap + 8) * gap - 4)
    weights = near.where(gap <= 1, far).view(4, -1, *[1] * (x.dim() - dim - 1))
    indices = neighbours.long().clamp(min=0).clamp(max=x.shape[dim] - 1)
    first, *others = [x.index_select(dim, indices[i]) * weights[i] for i in range(4)]
    return sum(others, first).to(x.dtype)
