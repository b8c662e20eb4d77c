"""Operations that take numbers from other places: by coordinates, by padding, or in reverse."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from treefold.graph._core.build import builds, make
from treefold.graph._core.convert import (
    axis_of,
    convert,
    dtype_in,
    fixed_integers,
    indices_of,
    integers,
    operand,
    operands,
)
from treefold.graph._core.dims import Dims, from_sizes, merge, show, size_at, total, with_rank
from treefold.graph._core.dtypes import NUMBERS, boolean
from treefold.graph._core.tensor import Tensor
from treefold.graph._ops.arrays import expand_dims, reshape
from treefold.graph._ops.elementwise import cast, less
from treefold.graph._ops.reductions import reduce_max
from treefold.graph._ops.sources import range as tf_range


def _coordinates(indices: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if (indices < 0).any():  # which torch would count from the end
        raise ValueError(f"index {indices.min()} is negative")
    return indices.long().unbind(-1)


def _picked(dims: Dims, indices: Dims) -> Dims:
    if dims is None or indices is None or (depth := size_at(indices, -1)) is None:
        return None
    if not 0 < depth <= len(dims):
        raise ValueError(f"shape {show(dims)} cannot be indexed by {depth} coordinates")
    return *indices[:-1], *dims[depth:]


@builds
def gather_nd(params: Any, indices: Any, name: str | None = None) -> Tensor:
    """The entries or slices at the coordinates on the last axis of `indices`."""
    x = convert(params)
    arguments = [x, indices_of(indices)]
    return make("GatherNd", lambda x, at: x[_coordinates(at)], arguments, x.dtype, _picked, name)


@builds
def scatter_nd(indices: Any, updates: Any, shape: Any, name: str | None = None) -> Tensor:
    """Zeros, with `updates` added at the coordinates in `indices`."""

    def compute(at: torch.Tensor, x: torch.Tensor, sizes: list[int]) -> torch.Tensor:
        return x.new_zeros(sizes).index_put(_coordinates(at), x, accumulate=True)

    def rule(at: Dims, dims: Dims, sizes: Any) -> Dims:
        merge(dims, _picked(from_sizes(sizes), at))
        return from_sizes(sizes)

    x = operand(updates, NUMBERS)
    arguments = [indices_of(indices), x, integers(shape)]
    return make("ScatterNd", compute, arguments, x.dtype, rule, name, check=True)


@builds
def pad(
    tensor: Any,
    paddings: Any,
    mode: str = "CONSTANT",
    name: str | None = None,
    constant_values: Any = 0,
) -> Tensor:
    """`paddings` has `[before, after]` for each axis. `mode` may be "REFLECT" or "SYMMETRIC"."""
    if (how := mode.lower()) not in ("constant", "reflect", "symmetric"):
        raise ValueError(f"mode must be 'CONSTANT', 'REFLECT' or 'SYMMETRIC', not {mode!r}")

    def compute(x: torch.Tensor, value: torch.Tensor, margins: list[int]) -> torch.Tensor:
        pairs = list(zip(margins[::2], margins[1::2], strict=True))
        if how == "constant":
            return F.pad(x, sum(pairs[::-1], ()), value=value.item())
        for axis, pair in enumerate(pairs):
            if max(pair) + (how == "reflect") > x.shape[axis]:
                raise ValueError(f"axis {axis} of shape {show(x.shape)} is too short to mirror")
            x = x.index_select(axis, torch.from_numpy(np.pad(range(x.shape[axis]), pair, how)))  # type: ignore[call-overload]
        return x

    def rule(dims: Dims, _: Dims, margins: Any) -> Dims:
        if from_sizes(margins) is None:
            return dims and (None,) * len(dims)
        sizes = with_rank(dims, len(margins) // 2)
        return tuple(map(total, zip(sizes, margins[::2], margins[1::2], strict=True)))

    x = convert(tensor)
    _, value = operands([x, bool(constant_values) if x.dtype is boolean else constant_values])
    if isinstance(paddings, list | tuple) or not dtype_in(paddings):
        margins = integers([n for pair in paddings for n in pair])
    else:
        margins = integers(reshape(paddings, [-1]))
    return make("Pad", compute, [x, value, margins], x.dtype, rule, name, check=True)


@builds
def reverse(tensor: Any, axis: Any, name: str | None = None) -> Tensor:
    x = convert(tensor)
    return make("ReverseV2", torch.flip, [x, fixed_integers(axis)], x.dtype, x._dims, name)


@builds
def reverse_sequence(
    input: Any,
    seq_lengths: Any,
    seq_axis: int | None = None,
    batch_axis: int | None = None,
    name: str | None = None,
    seq_dim: int | None = None,
    batch_dim: int | None = None,
) -> Tensor:
    """Reverse the first `seq_lengths[i]` steps of each sequence."""
    axes = axis_of(batch_axis or batch_dim or 0), axis_of(seq_dim if seq_axis is None else seq_axis)

    def compute(x: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        x, ends = x.movedim(axes, (0, 1)), lengths[:, None]
        merge((len(x),), lengths.shape)
        if ((ends < 0) | (ends > x.shape[1])).any():
            raise ValueError(f"the lengths must be from 0 to {x.shape[1]}")
        steps, rows = torch.arange(x.shape[1]), torch.arange(len(x))[:, None]
        return x[rows, steps.where(steps >= ends, ends - 1 - steps)].movedim((0, 1), axes)

    x = convert(input)
    return make("ReverseSequence", compute, [x, indices_of(seq_lengths)], x.dtype, x._dims, name)


@builds
def sequence_mask(
    lengths: Any, maxlen: Any = None, dtype: Any = boolean, name: str | None = None
) -> Tensor:
    """True at the first `lengths[i]` places of each row."""
    ends = indices_of(lengths)
    steps = cast(tf_range(reduce_max(ends) if maxlen is None else maxlen), ends.dtype)
    return cast(less(steps, expand_dims(ends, -1)), dtype, name)
