"""Convolutions, pooling and resizing, over lengths and image sizes that differ."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treefold._ragged.arrays import Ints, bounds, ranges
from treefold._ragged.forecast import from_sizes
from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Shapes, Size
from treefold._trace.graph import current_graph, emit, is_shared, require
from treefold._trace.rules.address import Address
from treefold._trace.rules.by_size import by_size
from treefold._trace.rules.padding import for_finite, require_finite, with_padding, without_padding
from treefold._trace.rules.reductions import lowest
from treefold._trace.rules.shapes import SymSize
from treefold._trace.rules.table import Aten, Operand, Results, Single, base_name, emit_one, rule
from treefold._trace.trace import Unsupported, per_call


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


class ConvolutionCosts(NamedTuple):
    """What a convolution costs on a CPU in each way, where reading or writing a number costs 1."""

    alone: float
    """One call at a time."""
    padded: float
    packed: float
    """On packed rows, which is infinite if that cannot be done."""


_MULTIPLICATION = 1 / 16
_KERNEL = 100_000  # to start a convolution
_PADDING = 4  # for each padded number, which is copied, masked and checked
_GATHERED = 2  # for each number in a window
_FEW_CHANNELS, _UNVECTORISED = 4, 4  # torch's kernels are so many times slower with fewer
_PLACE = 40  # to find and fetch each row of a window


def convolution_costs(
    x: Shapes,
    out: Shapes,
    weight: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    transposed: bool,
    groups: int,
) -> ConvolutionCosts:
    """Estimate the costs from counts. `weight` is the weight's shape."""
    axes, window = tuple(range(2 - len(weight), 0)), math.prod(weight[2:])
    each, places = math.prod(weight[1:]) * _MULTIPLICATION, x if transposed else out
    work = each * places.numel
    padded, packed = work, math.inf
    if _is_narrow(x, out, weight, stride, transposed, groups):
        padded += _PADDING * (x.numel + out.numel)
        work *= _UNVECTORISED
    elif _is_end_to_end(x, out, stride, transposed):
        padded += _PADDING * (x.numel + out.numel)
    elif not set(axes).isdisjoint(x.varying):
        padded = each * places.padded_numel
        padded += _PADDING * (x.padded_numel + out.padded_numel)
    if x.varying == out.varying == axes and x.row[0] == groups == 1 and not transposed:
        gathers = window > 1 or max(stride) > 1 or any(padding)
        packed = work + gathers * out.total * window * (_PLACE + _GATHERED * weight[1])
    return ConvolutionCosts(work + _KERNEL * x.count, padded + _KERNEL, packed + _KERNEL)


def _is_end_to_end(x: Shapes, out: Shapes, stride: Sequence[int], transposed: bool) -> bool:
    return x.varying == out.varying == (-1,) and list(stride) == [1] and not transposed


def _is_narrow(
    x: Shapes,
    out: Shapes,
    weight: Sequence[int],
    stride: Sequence[int],
    transposed: bool,
    groups: int,
) -> bool:
    """Tell whether images vary only in height, have few channels, and are about a window wide."""
    is_plain = len(weight) == 4 and stride[0] == groups == 1 and not transposed
    if not (is_plain and x.varying == out.varying == (-2,) and x.device.type == "cpu"):
        return False
    return weight[1] < _FEW_CHANNELS and x.row[-1] <= 2 * weight[-1]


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
        if _is_end_to_end(x.shapes, out, stride, transposed):
            return _end_to_end(out, x, others[0], others[1], padding[0], dilation[0], groups)
        if _is_narrow(x.shapes, out, kernel := others[0].shape, stride, transposed, groups):
            return _as_sequences(out, x, others[0], others[1], stride, padding, dilation)
        if x.tensor.is_cpu:
            costs = convolution_costs(x.shapes, out, kernel, stride, padding, transposed, groups)
            if costs.packed < costs.padded:
                return _by_windows(out, x, others[0], others[1], stride, padding, dilation)
        return with_padding(out, _on_images(op, x.padded(range(-axes, 0)), axes, *others))

    return emit_one(op, run, shape, x, weight, bias, *options)


def _by_windows(
    out: Shapes, x: Jagged, weight: Tensor, bias: Tensor | None, *options: Sequence[int]
) -> Jagged:
    """Convolve packed rows: gather each result's window into a row, and multiply those."""
    own, rows, kernel = x.shapes, x.rows.flatten(1), weight.shape[2:]
    stride, padding, dilation = options
    if kernel.numel() > 1 or max(stride) > 1 or any(padding):
        lines, inside = torch.zeros((), dtype=torch.int64), torch.tensor(True)
        for i, dim in enumerate(out.varying):
            taps = torch.arange(kernel[i]).view(-1, *[1] * (-dim - 1)) * dilation[i] - padding[i]
            place, size = out.position(dim) * stride[i] + taps, out.spread(own.sizes[dim])
            lines, inside = lines * size + place, inside & (place >= 0) & (place < size)
        lines = lines + out.first_rows(own)
        if any(padding):
            lines, rows = lines.where(inside, own.total), F.pad(rows, (0, 0, 0, 1))
        rows = rows.contiguous().index_select(0, lines.flatten()).view(out.total, -1)
    # As an image with its channels last, the product goes to a faster library than `linear` would.
    image = rows.contiguous()[None, None].permute(0, 3, 1, 2)
    result = F.conv2d(image, weight.movedim(1, -1).reshape(len(weight), -1, 1, 1), bias)
    if any(padding):  # a kernel may skip the zeros, and so not multiply them by infinity
        require_finite(result)
    return Jagged(out, result.permute(0, 2, 3, 1).reshape(out.total, *out.row))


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


def _as_sequences(
    out: Shapes, x: Jagged, weight: Tensor, bias: Tensor | None, *options: Sequence[int]
) -> Jagged:
    """Convolve narrow images as sequences, whose channels are the columns of all their own.

    The weight becomes a band matrix from the columns of the image to those of the result.
    """
    (_, stride), (above, left), (spacing, dilation) = options
    starts = torch.arange(out.row[-1])[:, None, None] * stride - left
    columns = starts + torch.arange(weight.shape[-1]) * dilation
    is_tap = columns == torch.arange(x.shapes.row[-1])[:, None]
    band = torch.einsum("ochk,vwk->ovcwh", weight, is_tap.to(weight.dtype)).flatten(2, 3)
    bias = None if bias is None else bias.repeat_interleave(out.row[-1])

    def merged(own: Shapes) -> Shapes:
        return own.with_sizes([own.sizes[0], own.row[1] * own.row[3], own.sizes[2]])

    sequences = Jagged(merged(x.shapes), x.rows.flatten(2).unsqueeze(-1))
    found = _end_to_end(merged(out), sequences, band.flatten(0, 1), bias, above, spacing, 1)
    return Jagged(out, found.rows.view(out.total, *out.row))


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
        if axes == 2 and padded.is_cpu:  # the kernel is vectorised only over the channels
            padded = padded.movedim(-3, -1).contiguous().movedim(-1, -3)
        return without_padding(out, _on_images(op, padded, axes, *options))

    return emit_one(op, run, _pooled_shape(x, axes, options[4], *options[:4]), x, *options)


@rule("max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool_with_places(op: Aten, x: Tensor, *options: Any) -> object:
    def run(op: Single, out: Shapes, x: Jagged, *options: object) -> list[Jagged]:
        def stacked(x: Tensor) -> Results:
            results = op(x.flatten(0, -axes - 2), *options)
            return [y.unflatten(0, x.shape[: -axes - 1]) for y in results]

        return by_size(stacked, [out, out], axes, [x])

    axes = int(base_name(op)[8])
    return tuple(emit(op, run, _pooled_shape(x, axes, options[4], *options[:4]), x, *options))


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


def _bins(size: SymSize | Tensor, places: SymSize, bins: SymSize, device: torch.device) -> Tensor:
    """Return a `[bins, places]` mask that is true where an adaptive pool's bin holds a place."""
    place = torch.arange(places, device=device)
    start = torch.arange(bins, device=device)[:, None] * size
    inside: Tensor = (place >= start // bins) & (place * bins < start + size)
    return inside


@rule("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d", symbolic="output_size")
@for_finite
def _adaptive_average(op: Aten, x: Tensor, sizes: list[SymSize]) -> Tensor:
    require(x.dim() > len(sizes) and all(size > 0 for size in x.shape[-len(sizes) :]))
    if all(size == 1 for size in sizes):
        return x.mean(list(range(-len(sizes), 0)), True)
    is_usual = x.is_cpu and x.dtype in (torch.float32, torch.float64)
    if is_usual and {*map(type, sizes)} == {int} and not torch.is_grad_enabled():
        return emit_one(op, _by_products, [*x.shape[: -len(sizes)], *sizes], x, sizes)
    for dim, size in enumerate(sizes, -len(sizes)):
        # A product with a matrix of weights would spread NaN from one bin to all.
        length, bins = x.shape[dim], torch.arange(size, device=x.device)[:, None]
        starts, stops = bins * length // size, ((bins + 1) * length + size - 1) // size
        places = starts + torch.arange(length // size + 2, device=x.device)
        members = torch.ops.aten.index(x.movedim(dim, 0), [places.clamp(max=length - 1)])
        totals = members.movedim((0, 1), (-2, -1)).masked_fill(places >= stops, 0).sum(-1)
        x = (totals / (stops - starts)[:, 0]).movedim(-1, dim)
    return x


def _by_products(op: Single, out: Shapes, x: Jagged, sizes: list[int]) -> Jagged:
    """Average bins by a product along each axis. That is right only for finite numbers.

    A gradient cannot be checked for that, so this serves only without one.
    """
    if not _varies(x, len(sizes)):
        return Jagged(out, _on_images(op, x.rows, len(sizes), sizes))
    result, lengths = x.padded(), x.shapes.matrix()
    for dim, size in reversed(list(enumerate(sizes, -len(sizes)))):
        length = torch.from_numpy(lengths[:, dim, None, None])
        inside = _bins(length, x.shapes.longest[dim], size, x.device).to(x.dtype)
        lines = result.movedim(dim, -1)
        means = lines.flatten(1, -2) @ (inside / inside.sum(-1, True)).mT
        result = means.view(*lines.shape[:-1], size).movedim(-1, dim)
    require_finite(result)
    return Jagged(out, padded=result)


@rule("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d")
@for_finite
def _adaptive_max(op: Aten, x: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
    require(x.dim() > len(sizes))
    index, stride = None, 1
    for dim, size in reversed(list(enumerate(sizes, -len(sizes)))):  # as ties go to the first
        length = x.shape[dim]
        bins = x.movedim(dim, -1).unsqueeze(-2)
        if size != 1:
            bins = torch.where(_bins(length, length, size, x.device), bins, -math.inf)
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
    if current_graph().autocast:  # which resizes in float32
        x = x.to(torch.promote_types(x.dtype, torch.float32))
    scales, blends = options[-1], len(options) > 1
    if not all(x == int(x) or x in (0.5, 0.25) for x in scales or ()):
        return _resize_by_size(op, x, sizes, *options)  # torch then has special cases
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


@rule("_upsample_bilinear2d_aa _upsample_bicubic2d_aa", symbolic="output_size")
@rule("_upsample_nearest_exact1d _upsample_nearest_exact2d", symbolic="output_size")
@rule("_upsample_nearest_exact3d", symbolic="output_size")
def _resize_by_size(op: Aten, x: Tensor, sizes: list[SymSize] | None, *options: Any) -> object:
    def one(x: Tensor, new: list[int]) -> object:
        return op(x, None if scales else new, *options)

    def run(op: Single, out: Shapes, x: Operand, new: list[Size]) -> Jagged:
        def stacked(x: Tensor, *new: int) -> Tensor:
            return _on_images(op, x, len(new), list(new))

        return by_size(stacked, [out], len(new), [per_call(x, out.count)], new)[0]

    if op._overloadname != "vec":
        return NotImplemented
    scales = options[-1]
    new = sizes or [math.floor(old * k) for old, k in zip(x.shape[2:], scales, strict=True)]
    require(all(size > 0 for size in [*x.shape[1:], *new]))
    return emit_one(one, run, [*x.shape[:2], *new], x, new)


@rule("grid_sampler grid_sampler_2d grid_sampler_3d")
def _sample(op: Aten, x: Tensor, grid: Tensor, *options: object) -> Tensor:
    def run(op: Single, out: Shapes, x: Operand, grid: Operand, *options: object) -> Jagged:
        def stacked(x: Tensor, grid: Tensor) -> Tensor:
            result = op(x.flatten(0, 1), grid.flatten(0, 1), *options)
            return result.view(*x.shape[:2], *result.shape[1:])

        x, grid = per_call(x, out.count), per_call(grid, out.count)
        if x.shapes.varying:  # coordinates are relative to an image's size
            return by_size(stacked, [out], out.rank, [x, grid])[0]
        return with_padding(out, stacked(x.rows, grid.padded(grid.shapes.varying)))

    require(x.shape[0] == grid.shape[0] and grid.shape[-1] == x.dim() - 2)
    require(all(size > 0 for size in x.shape[2:]))
    return emit_one(op, run, [*x.shape[:2], *grid.shape[1:-1]], x, grid, *options)


def _patches(
    x: Tensor, image: Sequence[SymSize], *options: Sequence[int]
) -> tuple[Tensor, list[SymSize], list[int]]:
    """Find the patches of `unfold` and `fold` in an image that has been padded and flattened.

    Return their `[kernel, patches]` places, the padded image's shape, and the padding.
    """
    kernel, dilation, padding, stride = (_per_axis(option, 2) for option in options)
    shape = [size + 2 * extra for size, extra in zip(image, padding, strict=True)]
    places = []
    for i, size in enumerate(shape):
        count = (size - dilation[i] * (kernel[i] - 1) - 1) // stride[i] + 1
        require(count > 0 and image[i] > 0)
        taps = torch.arange(kernel[i], device=x.device)[:, None] * dilation[i]
        places.append(taps + torch.arange(count, device=x.device) * stride[i])
    grid = places[0][:, None, :, None] * shape[1] + places[1][:, None]
    return grid.flatten(2).flatten(0, 1), shape, padding


@rule("im2col")
def _unfold_patches(op: Aten, x: Tensor, *options: Sequence[int]) -> Tensor:
    require(x.shape[-3] > 0)
    places, _, (top, left) = _patches(x, x.shape[-2:], *options)
    flat = torch.constant_pad_nd(x, [left, left, top, top]).flatten(-2)
    found: Tensor = torch.ops.aten.index(flat, [*[None] * (flat.dim() - 1), places])
    return found.flatten(-3, -2).clone()


@rule("col2im", symbolic="output_size")
def _fold_patches(op: Aten, x: Tensor, image: list[SymSize], *options: Sequence[int]) -> object:
    places, shape, (top, left) = _patches(x, image, *options)
    require(x.shape[-2] > 0 and x.shape[-1] == places.shape[1])
    values = x.unflatten(-2, (-1, places.shape[0])).flatten(-2)
    totals = x.new_zeros(*values.shape[:-1], math.prod(shape))
    padded = totals.index_add(-1, places.flatten(), values).unflatten(-1, shape)
    return padded.narrow(-2, top, image[0]).narrow(-1, left, image[1]).clone()
