"""Reduce the rows that share an id, and find such ids."""

from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from treefold.graph._core.build import builds, checked, infer, make
from treefold.graph._core.convert import indices_of, integer, operand
from treefold.graph._core.dims import Dims, from_sizes, merge, replace, size_at, with_rank
from treefold.graph._core.dtypes import NUMBERS, int32
from treefold.graph._core.tensor import Operation, Tensor
from treefold.graph._ops.declarations import docstring, named, tensor_of
from treefold.graph._ops.reductions import index_dtype, limits


class Sorted(Protocol):
    def __call__(self, data: Any, segment_ids: Any, name: str | None = None) -> Tensor: ...


class Unsorted(Protocol):
    def __call__(
        self, data: Any, segment_ids: Any, num_segments: Any, name: str | None = None
    ) -> Tensor: ...


def _combine(how: str, rows: torch.Tensor, ids: torch.Tensor, count: int) -> torch.Tensor:
    """An empty segment gets the reduction's neutral value."""
    shape = count, *rows.shape[1:]
    if how in ("sum", "mean"):
        sums = rows.new_zeros(shape).index_add(0, ids, rows)
        if how == "sum":
            return sums
        sizes = _along_rows(ids.bincount(minlength=count).clamp_min(1), rows)
        return sums.div(sizes, rounding_mode=None if rows.is_floating_point() else "trunc")
    lowest, highest = limits(rows.dtype)
    start = rows.new_full(shape, {"prod": 1, "amax": lowest, "amin": highest}[how])
    return start.scatter_reduce(0, _along_rows(ids, rows).expand_as(rows), rows, how)


def _along_rows(x: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return x.view(len(x), *[1] * (rows.dim() - 1))


def _fill_empty(x: torch.Tensor, ids: torch.Tensor, value: Any) -> torch.Tensor:
    return x.masked_fill(_along_rows(ids.bincount(minlength=len(x)) == 0, x), value)


def _sorted_segments(how: str, data: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    if (ids.diff(prepend=ids.new_zeros(1)) < 0).any():
        raise ValueError("segment ids must not be negative or decrease")
    result = _combine(how, data, ids.long(), int(ids[-1]) + 1 if len(ids) else 0).to(data.dtype)
    return _fill_empty(result, ids, 0) if how in ("amax", "amin") else result


def _unsorted_segments(how: str, data: torch.Tensor, ids: torch.Tensor, count: int) -> torch.Tensor:
    rows, ids = data.reshape(ids.numel(), *data.shape[ids.dim() :]), ids.flatten().long()
    if len(ids):
        lowest, highest = map(int, ids.aminmax())
        if highest >= count:
            raise ValueError(f"segment id {highest} is out of range for {count} segments")
        if lowest < 0:
            rows, ids = rows[ids >= 0], ids[ids >= 0]
    result = _combine(how, rows, ids, count).to(data.dtype)
    if how in ("amax", "amin") and data.is_floating_point():
        largest = torch.finfo(data.dtype).max
        return _fill_empty(result, ids, -largest if how == "amax" else largest)
    return result


def _sorted_shape(data: Dims, ids: Dims) -> Dims:
    merge((size_at(data, 0),), ids)
    return replace(data, 0, (None,))


def _unsorted_shape(data: Dims, ids: Dims, count: int | None) -> Dims:
    if data is None or ids is None:
        return None
    merge(data[: len(ids)], ids)
    return from_sizes([count, *data[len(ids) :]])


def _segments(
    what: str, how: str, noun: str, example: str, empty: tuple[str, str]
) -> tuple[Sorted, Unsorted]:
    """The last three are for the docstrings. `empty` is for sorted ids, then for unsorted ones."""
    kind, other = f"segment_{what}", f"unsorted_segment_{what}"

    def in_order(data: Any, segment_ids: Any, name: str | None = None) -> Tensor:
        x, compute = operand(data, NUMBERS), partial(_sorted_segments, how)
        arguments = [x, indices_of(segment_ids)]
        return make(kind, compute, arguments, x.dtype, _sorted_shape, name, check=True)

    def any_order(
        data: Any, segment_ids: Any, num_segments: Any, name: str | None = None
    ) -> Tensor:
        x, compute = operand(data, NUMBERS), partial(_unsorted_segments, how)
        arguments = [x, indices_of(segment_ids), integer(num_segments)]
        return make(other, compute, arguments, x.dtype, _unsorted_shape, name, check=True)

    summary = f"The {noun} of the rows that share an id"
    returns = "A row for each id {}. An id without rows gets {}."
    sorted_doc = docstring(
        kind,
        (f"{summary}, for sorted ids.", "[2.0, 3.0, 4.0], [0, 0, 1]", example),
        returns.format("up to the last", empty[0]),
        data=tensor_of(NUMBERS),
        segment_ids="A vector with an id for each row. Ids must not be negative or decrease.",
    )
    unsorted_doc = docstring(
        other,
        (f"{summary}, for ids in any order.", "[2.0, 4.0, 3.0], [0, 1, 0], 2", example),
        returns.format("below `num_segments`", empty[1]),
        data=tensor_of(NUMBERS),
        segment_ids="Ids, shaped as the first axes of `data`. A negative one drops its row.",
        num_segments="The number of rows in the result. Every id must be below it.",
    )
    return named(kind, in_order, sorted_doc), named(other, any_order, unsorted_doc)


segment_sum, unsorted_segment_sum = _segments("sum", "sum", "sum", "[5.0, 4.0]", ("0", "0"))
segment_mean, unsorted_segment_mean = _segments("mean", "mean", "mean", "[2.5, 4.0]", ("0", "0"))
segment_max, unsorted_segment_max = _segments(
    "max", "amax", "maximum", "[3.0, 4.0]", ("0", "the lowest finite value")
)
segment_min, unsorted_segment_min = _segments(
    "min", "amin", "minimum", "[2.0, 4.0]", ("0", "the highest finite value")
)
segment_prod, unsorted_segment_prod = _segments("prod", "prod", "product", "[6.0, 4.0]", ("1", "1"))


class Unique(NamedTuple):
    y: Tensor
    idx: Tensor


class UniqueWithCounts(NamedTuple):
    y: Tensor
    idx: Tensor
    count: Tensor  # type: ignore[assignment]


@builds
def unique_with_counts(x: Any, out_idx: Any = int32, name: str | None = None) -> UniqueWithCounts:
    """Find and count a vector's distinct values, in order of first occurrence.

    Args:
        x: A vector.
        out_idx: The dtype of `idx` and `count`: `int32` or `int64`.

    Returns:
        A named tuple of the values `y`, of `idx` with `y[idx] == x`, and of each value's `count`.

    Examples:
        >>> [x.eval().tolist() for x in tf.unique_with_counts([7, 5, 7])]
        [[7, 5], [0, 1, 0], [2, 1]]
    """
    x, dtype = operand(x), index_dtype(out_idx)

    def compute(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        values, ids, counts = x.detach().unique(return_inverse=True, return_counts=True)
        order = _combine("amin", torch.arange(len(x)), ids, len(values)).argsort()
        return values[order], order.argsort()[ids].to(dtype._torch), counts[order].to(dtype._torch)

    vector = partial(with_rank, rank=1)
    results = [(x.dtype, (None,)), (dtype, infer("Unique", vector, [x])), (dtype, (None,))]
    operation = Operation(
        "Unique", name, checked(compute, vector, [x]), [x], results, differentiable=False, many=True
    )
    return UniqueWithCounts(*operation.outputs)


def unique(x: Any, out_idx: Any = int32, name: str | None = None) -> Unique:
    """Find a vector's distinct values, in order of first occurrence.

    Args:
        x: A vector.
        out_idx: The dtype of `idx`: `int32` or `int64`.

    Returns:
        A named tuple of the values `y`, and of `idx` with `y[idx] == x`.

    Examples:
        >>> [x.eval().tolist() for x in tf.unique([7, 5, 7])]
        [[7, 5], [0, 1, 0]]
    """
    return Unique(*unique_with_counts(x, out_idx, name)[:2])
