"""Convolutions over lengths and image sizes that differ, and what each way of doing one costs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treefold._ragged.arrays import Ints, bounds, ranges
from treefold._ragged.forecast import from_sizes
from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Shapes
from treefold._trace.graph import is_shared, require
from treefold._trace.rules.padding import require_finite, with_padding
from treefold._trace.rules.table import Aten, Single, emit_one, rule
from treefold._trace.rules.windows import on_images, per_axis, varies_in_last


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
    is_narrow = _is_narrow(x, out, weight, stride, transposed, groups)
    if is_narrow or _is_end_to_end(x, out, stride, transposed):
        padded += _PADDING * (x.numel + out.numel)
        work *= _UNVECTORISED if is_narrow else 1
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
    stride, padding, dilation, extra = (per_axis(options[i], axes) for i in (0, 1, 2, 4))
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
        if not varies_in_last(x, axes):
            return Jagged(out, on_images(op, x.rows, axes, *others))
        if _is_end_to_end(x.shapes, out, stride, transposed):
            return _end_to_end(out, x, others[0], others[1], padding[0], dilation[0], groups)
        if _is_narrow(x.shapes, out, kernel := others[0].shape, stride, transposed, groups):
            return _as_sequences(out, x, others[0], others[1], stride, padding, dilation)
        if x.tensor.is_cpu:
            costs = convolution_costs(x.shapes, out, kernel, stride, padding, transposed, groups)
            if costs.packed < costs.padded:
                return _by_windows(out, x, others[0], others[1], stride, padding, dilation)
        return with_padding(out, on_images(op, x.padded(range(-axes, 0)), axes, *others))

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
