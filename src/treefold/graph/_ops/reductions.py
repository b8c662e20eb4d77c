"""Reductions and products. The dtype is kept."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch

from treefold.graph._core.build import builds, make
from treefold.graph._core.convert import axis_of, fixed_integers, operand, operands
from treefold.graph._core.dims import Dims, broadcast, compatible, position, replace, show, size_at
from treefold.graph._core.dtypes import FLOATS, INDICES, NUMBERS, DType, as_dtype, boolean, int64
from treefold.graph._core.tensor import OPERATORS, Tensor
from treefold.graph._ops.declarations import About, docstring, named, tensor_of

Reducer = Callable[[torch.Tensor, list[int]], torch.Tensor]


class Reduction(Protocol):
    def __call__(
        self,
        input_tensor: Any,
        axis: Any = None,
        keepdims: bool = False,
        name: str | None = None,
        reduction_indices: Any = None,
        keep_dims: bool | None = None,
    ) -> Tensor: ...


class Search(Protocol):
    def __call__(
        self,
        input: Any,
        axis: Any = None,
        name: str | None = None,
        dimension: Any = None,
        output_type: Any = int64,
    ) -> Tensor: ...


def either(new: Any, old: Any) -> Any:
    if new is not None and old is not None:
        raise ValueError("the axis is given under both its names")
    return old if new is None else new


def _reduction(
    kind: str, about: About, reducer: Reducer, allowed: Sequence[DType] = NUMBERS
) -> Reduction:
    def function(
        input_tensor: Any,
        axis: Any = None,
        keepdims: bool = False,
        name: str | None = None,
        reduction_indices: Any = None,
        keep_dims: bool | None = None,
    ) -> Tensor:
        x, axis = operand(input_tensor, allowed), either(axis, reduction_indices)
        return _reduce(kind, reducer, x, axis, bool(keepdims or keep_dims), name)

    doc = docstring(
        kind,
        about,
        "A tensor of the same dtype, reduced over those axes.",
        input_tensor=tensor_of(allowed),
        axis="An axis or a list of axes, known at build. By default, all.",
        keepdims="Whether the reduced axes stay, with size 1.",
        reduction_indices="An older name for `axis`.",
        keep_dims="An older name for `keepdims`.",
    )
    return named(kind, function, doc)


def _reduce(
    kind: str, reducer: Reducer, x: Tensor, axis: Any, keep: bool, name: str | None
) -> Tensor:
    arguments = [x, None if axis is None else fixed_integers(axis), keep]
    return make(kind, partial(_apply, reducer), arguments, x.dtype, _reduced, name)


def _positions(axes: list[int] | None, rank: int) -> list[int]:
    return sorted(range(rank) if axes is None else {position(axis, rank) for axis in axes})


def _reduced(dims: Dims, axes: list[int] | None, keep: bool) -> Dims:
    if dims is None:
        return () if axes is None and not keep else None
    gone = _positions(axes, len(dims))
    return tuple(1 if i in gone else n for i, n in enumerate(dims) if keep or i not in gone)


def _apply(reducer: Reducer, x: torch.Tensor, axes: list[int] | None, keep: bool) -> torch.Tensor:
    gone = _positions(axes, x.dim())
    result = reducer(x, gone) if gone else reducer(x[None], [0])  # to torch, no axes means all
    for axis in gone if keep else ():
        result = result.unsqueeze(axis)
    return result


def limits(dtype: torch.dtype) -> tuple[Any, Any]:
    """The values that nothing is below and above."""
    if dtype.is_floating_point:
        return -math.inf, math.inf
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def _sum(x: torch.Tensor, axes: list[int]) -> torch.Tensor:
    return x.sum(axes, dtype=x.dtype)


def _mean(x: torch.Tensor, axes: list[int]) -> torch.Tensor:
    if x.is_floating_point():
        return x.mean(axes)
    count = math.prod(x.shape[axis] for axis in axes)
    return x.sum(axes).div(count or 1, rounding_mode="trunc").to(x.dtype)


def _product(x: torch.Tensor, axes: list[int]) -> torch.Tensor:
    for axis in reversed(axes):
        x = x.prod(axis, dtype=x.dtype)
    return x


def _max(x: torch.Tensor, axes: list[int]) -> torch.Tensor:
    return x.amax(axes) if x.numel() else _sum(x, axes) + limits(x.dtype)[0]


def _min(x: torch.Tensor, axes: list[int]) -> torch.Tensor:
    return x.amin(axes) if x.numel() else _sum(x, axes) + limits(x.dtype)[1]


reduce_sum = _reduction(
    "reduce_sum", ("Add up the entries along axes.", "[[1, 2], [3, 4]], axis=1", "[3, 7]"), _sum
)
reduce_mean = _reduction(
    "reduce_mean",
    (
        "The mean along axes. That of integers is truncated toward zero.",
        "[[1.0, 2.0], [3.0, 4.0]], axis=1",
        "[1.5, 3.5]",
    ),
    _mean,
)
reduce_prod = _reduction(
    "reduce_prod",
    ("Multiply the entries along axes.", "[[1, 2], [3, 4]], axis=1", "[2, 12]"),
    _product,
)
reduce_max = _reduction(
    "reduce_max", ("The largest entry along axes.", "[[1, 2], [3, 4]], axis=1", "[2, 4]"), _max
)
reduce_min = _reduction(
    "reduce_min", ("The smallest entry along axes.", "[[1, 2], [3, 4]], axis=1", "[1, 3]"), _min
)
reduce_logsumexp = _reduction(
    "reduce_logsumexp",
    (
        "The logarithm of the sum of `exp(x)` along axes, without overflow.",
        "[1000.0, 0.0]",
        "1000.0",
    ),
    torch.logsumexp,
    FLOATS,
)
reduce_all = _reduction(
    "reduce_all",
    (
        "Whether all entries along axes are true.",
        "[[True, False], [True, True]], axis=1",
        "[False, True]",
    ),
    torch.all,
    [boolean],
)
reduce_any = _reduction(
    "reduce_any",
    (
        "Whether any entry along axes is true.",
        "[[True, False], [False, False]], axis=1",
        "[True, False]",
    ),
    torch.any,
    [boolean],
)


def _search(kind: str, about: About, find: Callable[[torch.Tensor, int], torch.Tensor]) -> Search:
    def function(
        input: Any,
        axis: Any = None,
        name: str | None = None,
        dimension: Any = None,
        output_type: Any = int64,
    ) -> Tensor:
        x, axis, dtype = operand(input, NUMBERS), either(axis, dimension), index_dtype(output_type)
        return make(
            kind,
            lambda x, axis: find(x, axis).to(dtype._torch),
            [x, 0 if axis is None else axis_of(axis)],
            dtype,
            lambda dims, axis: replace(dims, axis, ()),
            name,
            check=x._dims is None,
        )

    doc = docstring(
        kind,
        about,
        "The indices, without that axis. Of equal entries, the first is taken.",
        input=tensor_of(NUMBERS),
        axis="The axis to search, by default 0.",
        dimension="An older name for `axis`.",
        output_type="`int32` or `int64`.",
    )
    return named(kind, function, doc)


def index_dtype(dtype: Any) -> DType:
    if as_dtype(dtype) not in INDICES:
        raise TypeError(f"indices and sizes are int32 or int64, not {as_dtype(dtype).name}")
    return as_dtype(dtype)


argmax = _search(
    "argmax", ("The index of the largest entry along an axis.", "[10, 30, 20]", "1"), torch.argmax
)
argmin = _search(
    "argmin", ("The index of the smallest entry along an axis.", "[20, 10, 30]", "1"), torch.argmin
)

_NORMS: dict[Any, Reducer] = {
    1: lambda x, axes: x.abs().sum(axes),
    2: lambda x, axes: (x * x).sum(axes).sqrt(),
    math.inf: lambda x, axes: _max(x.abs(), axes),
}


@builds
def norm(
    tensor: Any,
    ord: Any = "euclidean",
    axis: int | None = None,
    keepdims: bool = False,
    name: str | None = None,
    keep_dims: bool | None = None,
) -> Tensor:
    """A vector norm over one axis, or over all numbers.

    At zeros, the 2-norm's gradient is NaN.

    Args:
        tensor: A tensor of floats.
        ord: "euclidean" (the same as 2), 1, 2 or `np.inf`.
        axis: One axis. By default, all numbers count as one vector.
        keepdims: Whether the reduced axes stay, with size 1.
        keep_dims: An older name for `keepdims`.

    Returns:
        The norms.

    Raises:
        ValueError: If `ord` is none of these, or `axis` names several axes.

    Examples:
        >>> tf.norm([3.0, 4.0]).eval().tolist()
        5.0
    """
    if (reducer := _NORMS.get(2 if ord == "euclidean" else ord)) is None:
        raise ValueError(f"ord must be 'euclidean', 1, 2 or np.inf, not {ord!r}")
    if axis is not None and len(fixed_integers(axis)) != 1:
        raise ValueError(f"norm works over one axis or all, not {axis!r}")
    return _reduce(
        "norm", reducer, operand(tensor, FLOATS), axis, bool(keepdims or keep_dims), name
    )


@builds
def matmul(
    a: Any,
    b: Any,
    transpose_a: bool = False,
    transpose_b: bool = False,
    name: str | None = None,
    *,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
) -> Tensor:
    """Multiply matrices, not vectors. Leading axes are a batch, and broadcast.

    Args:
        a: Numbers, `[..., rows, inner]`.
        b: Numbers of the same dtype, `[..., inner, columns]`.
        transpose_a: Whether to swap the last two axes of `a` first.
        transpose_b: The same for `b`.
        adjoint_a: Another name for `transpose_a`, since all numbers are real.
        adjoint_b: Another name for `transpose_b`.

    Returns:
        The products, `[..., rows, columns]`.

    Examples:
        >>> tf.matmul([[1, 2], [3, 4]], [[1], [10]]).eval().tolist()
        [[21], [43]]
    """
    if (transpose_a and adjoint_a) or (transpose_b and adjoint_b):
        raise ValueError("matmul takes either transpose or adjoint for one matrix, not both")
    transpose_a, transpose_b = transpose_a or adjoint_a, transpose_b or adjoint_b

    def transposing(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)

    def shape(a: Dims, b: Dims) -> Dims:
        rows, inner = (size_at(a, axis) for axis in ((-1, -2) if transpose_a else (-2, -1)))
        other, columns = (size_at(b, axis) for axis in ((-1, -2) if transpose_b else (-2, -1)))
        if not compatible((inner,), (other,)):
            raise ValueError(f"shapes {show(a)} and {show(b)} cannot be multiplied")
        batch = broadcast(a and a[:-2], b and b[:-2])
        return None if batch is None else (*batch, rows, columns)

    a, b = operands([a, b], NUMBERS)
    plain = torch.mm if a.shape.ndims == b.shape.ndims == 2 else torch.matmul
    compute = transposing if transpose_a or transpose_b else plain
    return make("MatMul", compute, [a, b], a.dtype, shape, name, check=None in (a._dims, b._dims))


OPERATORS["matmul"] = matmul
