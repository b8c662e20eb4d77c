"""Placeholders, and tensors that are made from sizes."""

import builtins
import math
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch

from treefold.graph._core.build import builds, make, same
from treefold.graph._core.convert import (
    axis_of,
    convert,
    dtype_in,
    integer,
    integers,
    operand,
    operands,
)
from treefold.graph._core.dims import Dims, from_sizes, insert, is_known, merge, show, with_rank
from treefold.graph._core.dtypes import (
    FLOATS,
    INDICES,
    NUMBERS,
    DType,
    as_dtype,
    float32,
    float64,
    int32,
    int64,
    uint8,
)
from treefold.graph._core.shapes import as_dims
from treefold.graph._core.tensor import Operand, Operation, Plain, Tensor, TensorLike
from treefold.graph._ops.declarations import docstring, named


def placeholder(dtype: Any, shape: Any = None, name: str | None = None) -> Tensor:
    """A tensor that must be fed in each run that needs it.

    Args:
        dtype: The dtype of its values.
        shape: Its sizes, with `None` for any that vary. Without it, even the rank is unknown.

    Returns:
        A tensor to use as a key of `feed_dict`.

    Examples:
        >>> x = tf.placeholder(tf.int32, [None])
        >>> sess.run(x * 2, {x: [1, 2]}).tolist()
        [2, 4]
    """
    dtype, dims = as_dtype(dtype), as_dims(shape)
    return make("Placeholder", _not_fed, [dtype.name, show(dims)], dtype, dims, name)


def _not_fed(dtype: str, shape: str) -> None:
    raise ValueError(f"a placeholder of dtype {dtype} and shape {shape} was not fed")


@builds
def placeholder_with_default(input: Any, shape: Any, name: str | None = None) -> Tensor:
    """A tensor that may be fed, and otherwise has a given value.

    Args:
        input: The value when nothing is fed.
        shape: Its sizes, with `None` for any that vary.

    Returns:
        A tensor with the dtype of `input`.

    Examples:
        >>> x = tf.placeholder_with_default(1, [])
        >>> x.eval().tolist(), sess.run(x, {x: 5}).tolist()
        (1, 5)
    """
    x, dims = convert(input), as_dims(shape)
    merge(x._dims, dims)
    return Operation("PlaceholderWithDefault", name, same, [x], [(x.dtype, dims)]).outputs[0]


class Filled(Protocol):
    def __call__(self, shape: Any, dtype: Any = float32, name: str | None = None) -> Tensor: ...


class FilledLike(Protocol):
    def __call__(
        self, tensor: TensorLike, dtype: Any = None, name: str | None = None, optimize: bool = True
    ) -> Tensor: ...


def _filled(kind: str, value: int) -> tuple[Filled, FilledLike]:
    other = f"{kind}_like"

    def of_shape(shape: Any, dtype: Any = float32, name: str | None = None) -> Tensor:
        dtype = as_dtype(dtype)
        full = partial(torch.full, fill_value=value, dtype=dtype._torch)
        sizes = integers(shape if dtype_in(shape) or np.ndim(shape) > 1 else as_dims(shape))
        return make(kind, full, [sizes], dtype, from_sizes, name)

    def like(
        tensor: TensorLike, dtype: Any = None, name: str | None = None, optimize: bool = True
    ) -> Tensor:
        x = convert(tensor)
        dtype = x.dtype if dtype is None else as_dtype(dtype)
        if optimize and is_known(x._dims):
            return of_shape(x._dims, dtype, name or other)
        full = partial(torch.full_like, fill_value=value, dtype=dtype._torch)
        return make(other, full, [x], dtype, x._dims, name, differentiable=False)

    doc = docstring(
        kind,
        (f"A tensor filled with {kind}.", "[2]", f"[{value}.0, {value}.0]"),
        "A tensor of `shape`.",
        shape="The sizes of the result.",
        dtype="The dtype of the result.",
    )
    like_doc = docstring(
        other,
        (
            f"{kind.capitalize()} in the shape of another tensor.",
            "[[3, 4]]",
            f"[[{value}, {value}]]",
        ),
        "A tensor of the same shape.",
        tensor="A tensor.",
        dtype="The dtype of the result. By default, that of `tensor`.",
        optimize="If the shape is fully known at build, do not compute `tensor`.",
    )
    return named(kind, of_shape, doc), named(other, like, like_doc)


zeros, zeros_like = _filled("zeros", 0)
ones, ones_like = _filled("ones", 1)


@builds
def fill(dims: Any, value: Any, name: str | None = None) -> Tensor:
    """A tensor with one value everywhere.

    Args:
        dims: The sizes of the result.
        value: A scalar.

    Returns:
        A tensor with the dtype of `value`.

    Examples:
        >>> tf.fill([2, 2], 7).eval().tolist()
        [[7, 7], [7, 7]]
    """

    def shape(value: Dims, sizes: Any) -> Dims:
        with_rank(value, 0)
        return from_sizes(sizes)

    x = convert(value)
    return make("Fill", torch.broadcast_to, [x, integers(dims)], x.dtype, shape, name, check=True)


@builds
def range(
    start: Any, limit: Any = None, delta: Any = 1, dtype: Any = None, name: str | None = None
) -> Tensor:
    """Count in equal steps from `start` up to `limit`, or from 0 up to `start`.

    Args:
        start: The first number or, if there is no `limit`, the limit.
        limit: The end, which is left out.
        delta: The step, which may be negative.
        dtype: The dtype of the result. By default, the widest among the three.

    Returns:
        A vector.

    Raises:
        ValueError: If `delta` is zero or leads away from `limit`, and that is known at build.

    Examples:
        >>> tf.range(1, 7, 2).eval().tolist()
        [1, 3, 5]
    """
    given = [0, start, delta] if limit is None else [start, limit, delta]
    tensors = [operand(x, NUMBERS) for x in given]
    for x in tensors:
        with_rank(x._dims, 0)
    widths = [uint8, int32, int64, float32, float64]
    dtype = max((x.dtype for x in tensors), key=widths.index) if dtype is None else as_dtype(dtype)
    if dtype.is_integer and any(x.dtype.is_floating for x in tensors):
        raise TypeError(f"a range of {dtype.name} needs integer bounds")
    bounds = [
        Plain(x) if isinstance(value, Operand) else np.array(value, dtype.name).item()
        for x, value in zip(tensors, given, strict=True)
    ]
    return make("Range", _range, [dtype, *bounds], dtype, lambda *x: (_count(*x),), name)


def _count(dtype: DType, start: Any, limit: Any, delta: Any) -> int | None:
    if None in (start, limit, delta):
        return None
    if delta == 0 or (limit - start) * delta < 0:
        raise ValueError(f"steps of {delta} do not lead from {start} to {limit}")
    if dtype.is_integer:
        return len(builtins.range(start, limit, delta))
    start, limit, delta = map(dtype.as_numpy_dtype, (start, limit, delta))
    return math.ceil(float((limit - start) / delta))


def _range(dtype: DType, start: Any, limit: Any, delta: Any) -> torch.Tensor:
    steps: Any = _count(dtype, start, limit, delta)
    numbers: torch.Tensor = torch.arange(steps, dtype=dtype._torch) * delta + start
    return numbers


@builds
def linspace(start: Any, stop: Any, num: Any, name: str | None = None) -> Tensor:
    """Evenly spaced floats, with both ends.

    Args:
        start: The first float.
        stop: The last float.
        num: How many, at least 1. If 1, there is only `start`.

    Returns:
        A vector of size `num`.

    Examples:
        >>> tf.linspace(0.0, 1.0, 3).eval().tolist()
        [0.0, 0.5, 1.0]
    """

    def compute(start: torch.Tensor, stop: torch.Tensor, count: int) -> torch.Tensor:
        if count < 1:
            raise ValueError(f"num must be positive, not {count}")
        return start.lerp(stop, torch.linspace(0, 1, count, dtype=start.dtype))

    ends = operands([start, stop], FLOATS)
    arguments = [*ends, integer(num)]
    return make("LinSpace", compute, arguments, ends[0].dtype, lambda *x: from_sizes(x[2:]), name)


@builds
def one_hot(
    indices: Any,
    depth: Any,
    on_value: Any = None,
    off_value: Any = None,
    axis: int | None = None,
    dtype: Any = None,
    name: str | None = None,
) -> Tensor:
    """Turn each index into a vector that marks its place.

    Args:
        indices: Integers. One outside `[0, depth)` gives only `off_value`.
        depth: The size of the vectors.
        on_value: The scalar at the index, by default 1.
        off_value: The scalar elsewhere, by default 0.
        axis: The place of the new axis, by default last.
        dtype: The dtype of the result. By default that of the two scalars, or else `float32`.

    Returns:
        A tensor with one more axis than `indices`.

    Examples:
        >>> tf.one_hot([1, -1], 3).eval().tolist()
        [[0.0, 1.0, 0.0], [0.0, 0.0, 0.0]]
    """
    ids, axis = operand(indices, (*INDICES, uint8)), -1 if axis is None else axis_of(axis)
    given = [x for x in (on_value, off_value) if x is not None]
    dtype = as_dtype(dtype) if dtype is not None else operands(given)[0].dtype if given else float32
    on = convert(np.array(1) if on_value is None else on_value, dtype)
    off = convert(np.array(0) if off_value is None else off_value, dtype)
    operands([on, off], [dtype])

    def compute(ids: torch.Tensor, depth: int, on: torch.Tensor, off: torch.Tensor) -> torch.Tensor:
        hot = ids[..., None] == torch.arange(depth)
        return torch.where(hot, on.detach(), off.detach()).movedim(-1, axis)

    def shape(ids: Dims, depth: int | None, on: Dims, off: Dims) -> Dims:
        merge(on, off, ())
        return from_sizes(insert(ids, axis, depth))

    arguments = [ids, integer(depth), on, off]
    return make("OneHot", compute, arguments, dtype, shape, name, differentiable=False)
