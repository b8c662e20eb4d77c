"""Pooling over lengths and image sizes that differ."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Shapes
from treefold._trace.graph import emit, require
from treefold._trace.nodes import Unsupported
from treefold._trace.rules.by_size import by_size
from treefold._trace.rules.padding import for_finite, require_finite, with_padding, without_padding
from treefold._trace.rules.reductions import lowest
from treefold._trace.rules.shapes import SymSize
from treefold._trace.rules.table import Aten, Results, Single, base_name, emit_one, rule
from treefold._trace.rules.windows import on_images, per_axis, varies_in_last


def _pooled_shape(x: Tensor, axes: int, ceil: bool, *options: Sequence[int]) -> list[SymSize]:
    kernel, stride, padding, dilation = (per_axis(x or options[0], axes) for x in options)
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
        if not varies_in_last(x, axes):
            return Jagged(out, on_images(op, x.rows, axes, *options))
        padded = x.padded(range(-axes, 0), lowest(x.dtype))
        if axes == 2 and padded.is_cpu:  # the kernel is vectorised only over the channels
            padded = padded.movedim(-3, -1).contiguous().movedim(-1, -3)
        return without_padding(out, on_images(op, padded, axes, *options))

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
        if not varies_in_last(x, axes):
            return Jagged(out, on_images(op, x.rows, axes, *options))
        dims = [dim for dim in x.shapes.varying if dim >= -axes]
        result = on_images(op, x.padded(dims), axes, *options)
        if any(options[5:]) or not (ceil or (any(padding) and not counts_padding)):
            return with_padding(out, result)
        if counts_padding and any(padding):
            raise Unsupported("counts its padding in a window that is cut short")
        sizes = *[-1] * (out.rank - axes + 1), *x.shapes.longest[-axes:]
        share = on_images(op, x.shapes.mask(dims).to(x.dtype).expand(sizes), axes, *options)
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
    if not varies_in_last(x, len(sizes)):
        return Jagged(out, on_images(op, x.rows, len(sizes), sizes))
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
