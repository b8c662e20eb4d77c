"""Resizing, sampling, padding and cutting into patches, for images whose sizes differ."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Shapes, Size
from treefold._trace.graph import current_graph, require
from treefold._trace.nodes import per_call
from treefold._trace.rules.address import Address
from treefold._trace.rules.by_size import by_size
from treefold._trace.rules.padding import for_finite, with_padding
from treefold._trace.rules.shapes import SymSize
from treefold._trace.rules.table import Aten, Operand, Single, base_name, emit_one, rule
from treefold._trace.rules.windows import on_images, per_axis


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
            return on_images(op, x, len(new), list(new))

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
    kernel, dilation, padding, stride = (per_axis(option, 2) for option in options)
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
