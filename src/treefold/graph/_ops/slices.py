"""Sparse gradients, and the operations that keep them sparse."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from treefold.graph._core.build import builds, make
from treefold.graph._core.convert import convert, indices_of, integers, operands
from treefold.graph._core.dims import from_sizes, with_rank
from treefold.graph._core.dtypes import FLOATS
from treefold.graph._core.tensor import Operand, Tensor
from treefold.graph._ops.elementwise import maximum, multiply, sqrt, square
from treefold.graph._ops.reductions import reduce_sum


class IndexedSlicesValue(NamedTuple):
    values: Any
    indices: Any
    dense_shape: Any = None


class IndexedSlices(Operand):
    """Some rows of a tensor that is otherwise zero. Repeated rows add up.

    Args:
        values: The rows.
        indices: A vector with the place of each.
        dense_shape: The whole tensor's shape. Without it, use as a tensor raises `ValueError`.

    Examples:
        >>> tf.identity(tf.IndexedSlices([[1], [2]], [2, 2], [3, 1])).eval().tolist()
        [[0], [0], [3]]
    """

    @builds
    def __init__(self, values: Any, indices: Any, dense_shape: Any = None) -> None:
        self.values, self.indices = convert(values), indices_of(indices)
        self.dense_shape = None if dense_shape is None else indices_of(dense_shape)
        self.graph, self.dtype = self.values.graph, self.values.dtype
        self.name, self.op, self.device = self.values.name, self.values.op, self.values.device

    @builds
    def _as_tensor(self) -> Tensor:
        if self.dense_shape is None:
            raise ValueError("an IndexedSlices needs its dense_shape to become a tensor")
        arguments = [self.values, self.indices, integers(self.dense_shape)]
        return make("ToDense", to_dense, arguments, self.dtype, lambda *x: from_sizes(x[-1]))

    def __repr__(self) -> str:
        return f"IndexedSlices({self.values!r}, {self.indices!r})"


def to_dense(values: torch.Tensor, indices: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return values.new_zeros(shape).index_add(0, indices, values)


@builds
def scalar_mul(scalar: Any, x: Any, name: str | None = None) -> Any:
    """Multiply by a scalar, keeping an `IndexedSlices` sparse.

    Args:
        scalar: The factor, in the dtype of `x`.
        x: A tensor or an `IndexedSlices`.

    Returns:
        `scalar * x`, of the same kind as `x`.

    Examples:
        >>> tf.scalar_mul(2, tf.IndexedSlices([[1, 2]], [5])).values.eval().tolist()
        [[2, 4]]
    """
    if isinstance(x, IndexedSlices):
        return IndexedSlices(scalar_mul(scalar, x.values, name), x.indices, x.dense_shape)
    x, scalar = operands([x, scalar])
    with_rank(scalar._dims, 0)
    return multiply(scalar, x, name)


@builds
def clip_by_global_norm(
    t_list: Sequence[Any], clip_norm: Any, name: str | None = None
) -> tuple[list[Any], Tensor]:
    """Scale tensors by one factor, so that their joint 2-norm is at most `clip_norm`.

    Args:
        t_list: Float tensors or `IndexedSlices`. A `None` among them stays `None`.
        clip_norm: The largest norm to allow.

    Returns:
        The list of scaled tensors, and their joint norm before scaling.

    Raises:
        TypeError: If `t_list` is a single tensor.
        ValueError: If it holds no tensor.

    Examples:
        >>> (a, b), norm = tf.clip_by_global_norm([[3.0], [4.0]], 2.5)
        >>> a.eval().tolist(), b.eval().tolist(), norm.eval().tolist()
        ([1.5], [2.0], 5.0)
    """
    if isinstance(t_list, Operand):
        raise TypeError("clip_by_global_norm takes a list of tensors")
    t_list = list(t_list)
    dense = [x.values if isinstance(x, IndexedSlices) else x for x in t_list if x is not None]
    *parts, limit = operands([*dense, clip_norm], FLOATS)
    if not parts:
        raise ValueError("clip_by_global_norm needs at least one tensor")
    norm = make("global_norm", _global_norm, parts, limit.dtype, (), name)
    scale = limit / maximum(norm, limit)
    return [None if x is None else scalar_mul(scale, _kept(x, limit)) for x in t_list], norm


def global_norm(t_list: Sequence[Any], name: str | None = None) -> Tensor:
    """The 2-norm of several tensors together.

    Args:
        t_list: Float tensors or `IndexedSlices`. A `None` among them is skipped.

    Returns:
        A scalar.

    Raises:
        TypeError: If `t_list` is a single tensor.
        ValueError: If it holds no tensor.

    Examples:
        >>> tf.global_norm([[3.0], None, [4.0]]).eval().tolist()
        5.0
    """
    return clip_by_global_norm(t_list, 1, name)[1]


@builds
def clip_by_norm(t: Any, clip_norm: Any, axes: Any = None, name: str | None = None) -> Any:
    """Scale a tensor so that its 2-norm is at most `clip_norm`.

    Args:
        t: A float tensor or an `IndexedSlices`.
        clip_norm: The largest norm to allow.
        axes: The axes of the norm. By default, all.

    Returns:
        The scaled `t`, of the same kind and shape.

    Examples:
        >>> tf.clip_by_norm([3.0, 4.0], 2.5).eval().tolist()
        [1.5, 2.0]
    """
    if isinstance(t, IndexedSlices):
        return IndexedSlices(
            clip_by_norm(t.values, clip_norm, axes, name), t.indices, t.dense_shape
        )
    x, limit = operands([t, clip_norm], FLOATS)
    return multiply(
        x, limit / sqrt(maximum(reduce_sum(square(x), axes, True), square(limit))), name
    )


def _kept(x: Any, like: Tensor) -> Any:
    return x if isinstance(x, IndexedSlices) else convert(x, like.dtype)


def _global_norm(*parts: torch.Tensor) -> torch.Tensor:
    return torch.stack([(x * x).sum() for x in parts]).sum().sqrt()
