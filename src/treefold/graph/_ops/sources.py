"""Placeholders, and tensors that are made from sizes."""

import builtins
import math
from functools import partial
from typing import Any

import numpy as np
import torch

from treefold.graph._core.build import builds, make, same
from treefold.graph._core.convert import axis_of, convert, integer, integers, operand, operands
from treefold.graph._core.dims import Dims, from_sizes, insert, merge, show, with_rank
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
from treefold.graph._core.tensor import Operand, Operation, Plain, Tensor


def placeholder(dtype: Any, shape: Any = None, name: str | None = None) -> Tensor:
    """A tensor that must be fed. Without `shape`, even its rank is unknown."""
    dtype, dims = as_dtype(dtype), as_dims(shape)
    return make("Placeholder", _not_fed, [dtype.name, show(dims)], dtype, dims, name)


def _not_fed(dtype: str, shape: str) -> None:
    raise ValueError(f"a placeholder of dtype {dtype} and shape {shape} was not fed")


@builds
def placeholder_with_default(input: Any, shape: Any, name: str | None = None) -> Tensor:
    x, dims = convert(input), as_dims(shape)
    merge(x._dims, dims)
    return Operation("PlaceholderWithDefault", name, same, [x], [(x.dtype, dims)]).outputs[0]


def _filled(kind: str, value: int, shape: Any, dtype: Any, name: str | None) -> Tensor:
    dtype = as_dtype(dtype)
    full = partial(torch.full, fill_value=value, dtype=dtype._torch)
    return make(kind, full, [integers(shape)], dtype, from_sizes, name)


@builds
def zeros(shape: Any, dtype: Any = float32, name: str | None = None) -> Tensor:
    return _filled("zeros", 0, shape, dtype, name)


@builds
def ones(shape: Any, dtype: Any = float32, name: str | None = None) -> Tensor:
    return _filled("ones", 1, shape, dtype, name)


def _filled_like(kind: str, value: int, tensor: Any, dtype: Any, name: str | None) -> Tensor:
    x = convert(tensor)
    dtype = x.dtype if dtype is None else as_dtype(dtype)
    full = partial(torch.full_like, fill_value=value, dtype=dtype._torch)
    return make(kind, full, [x], dtype, x._dims, name, differentiable=False)


@builds
def zeros_like(tensor: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    return _filled_like("zeros_like", 0, tensor, dtype, name)


@builds
def ones_like(tensor: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    return _filled_like("ones_like", 1, tensor, dtype, name)


@builds
def fill(dims: Any, value: Any, name: str | None = None) -> Tensor:
    def shape(value: Dims, sizes: Any) -> Dims:
        with_rank(value, 0)
        return from_sizes(sizes)

    x = convert(value)
    return make("Fill", torch.broadcast_to, [x, integers(dims)], x.dtype, shape, name, check=True)


@builds
def range(
    start: Any, limit: Any = None, delta: Any = 1, dtype: Any = None, name: str | None = None
) -> Tensor:
    """Numbers from `start` up to `limit`, or from 0 up to `start`, in their widest dtype."""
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
    """`num` evenly spaced floats, with both ends."""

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
    """An index outside `[0, depth)` gives only `off_value`."""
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
