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
    """Take entries or slices of a tensor by their coordinates.

    Args:
        params: The tensor to take from.
        indices: Integers, not negative, whose last axis holds coordinates in `params`.

    Returns:
        A tensor with the other axes of `indices`, then the axes of `params` that are not indexed.

    Examples:
        >>> tf.gather_nd([[1, 2], [3, 4]], [[0, 1], [1, 0]]).eval().tolist()
        [2, 3]
    """
    x = convert(params)
    arguments = [x, indices_of(indices)]
    return make("GatherNd", lambda x, at: x[_coordinates(at)], arguments, x.dtype, _picked, name)


@builds
def scatter_nd(indices: Any, updates: Any, shape: Any, name: str | None = None) -> Tensor:
    """Add values into a tensor of zeros, at given coordinates.

    Args:
        indices: Integers, not negative, whose last axis holds coordinates in the result.
        updates: An entry or slice for each place. Those for the same place add up.
        shape: The sizes of the result.

    Returns:
        A tensor of `shape`, with the dtype of `updates`.

    Examples:
        >>> tf.scatter_nd([[0], [2], [2]], [1, 2, 3], [4]).eval().tolist()
        [1, 0, 5, 0]
    """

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
    """Add margins around a tensor.

    Args:
        tensor: A tensor.
        paddings: `[before, after]` for each axis.
        mode: "CONSTANT", or to mirror the tensor, "SYMMETRIC" (with its edge) or "REFLECT".
        constant_values: The scalar that "CONSTANT" fills in.

    Returns:
        A tensor that is larger by the margins.

    Raises:
        ValueError: If `mode` is none of these.

    Examples:
        >>> tf.pad([1, 2, 3], [[1, 2]], "REFLECT").eval().tolist()
        [2, 1, 2, 3, 2, 1]
    """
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
    """Reverse a tensor along some axes.

    Args:
        tensor: A tensor.
        axis: A list of axes, known at build.

    Returns:
        A tensor of the same shape.

    Examples:
        >>> tf.reverse([[1, 2], [3, 4]], [1]).eval().tolist()
        [[2, 1], [4, 3]]
    """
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
    """Reverse the first `seq_lengths[i]` steps of each sequence.

    Args:
        input: A batch of sequences.
        seq_lengths: A vector with a length for each. Later steps stay in place.
        seq_axis: The axis of the steps.
        batch_axis: The axis of the batch, by default 0.
        seq_dim: An older name for `seq_axis`.
        batch_dim: An older name for `batch_axis`.

    Returns:
        A tensor of the same shape.

    Examples:
        >>> tf.reverse_sequence([[1, 2, 3], [4, 5, 6]], [2, 3], seq_axis=1).eval().tolist()
        [[2, 1, 3], [6, 5, 4]]
    """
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
    """A mask that is true at the first `lengths[i]` places of each row.

    Args:
        lengths: A tensor of integers.
        maxlen: The size of a row. By default, the largest length.
        dtype: The dtype of the result.

    Returns:
        A tensor with the shape of `lengths`, and a last axis of size `maxlen`.

    Examples:
        >>> tf.sequence_mask([1, 2], 3).eval().tolist()
        [[True, False, False], [True, True, False]]
    """
    ends = indices_of(lengths)
    steps = cast(tf_range(reduce_max(ends) if maxlen is None else maxlen), ends.dtype)
    return cast(less(steps, expand_dims(ends, -1)), dtype, name)
