"""Loops over the first axis of tensors."""

from collections.abc import Callable
from typing import Any

import torch

from treefold.graph._core.build import builds, make, name_scope
from treefold.graph._core.convert import convert
from treefold.graph._core.dims import Dims, merge, size_at
from treefold.graph._core.dtypes import int32
from treefold.graph._core.nest import flatten, map_nest, pack, require_same
from treefold.graph._core.tensor import Tensor
from treefold.graph._ops.control import require_callable, while_loop
from treefold.graph._ops.tensor_array import TensorArray


class _Rows:
    """A nesting of tensors of one length, to be read row by row."""

    def __init__(self, elems: Any) -> None:
        self.tensors = map_nest(convert, elems)
        tensors = flatten(self.tensors)
        self._length = _length(*[x._dims for x in tensors])
        self.count = make("Length", _count, tensors, int32, ())
        self._arrays = [TensorArray(x.dtype, self.count).unstack(x) for x in tensors]

    def read(self, index: Any) -> Any:
        return pack(self.tensors, [array.read(index) for array in self._arrays])

    def stack(self, like: Any, arrays: list[TensorArray]) -> Any:
        stacked = [array.stack() for array in arrays]
        for x in stacked:
            x._dims = x._dims and (self._length, *x._dims[1:])
        return pack(like, stacked)


def _length(*shapes: Dims) -> int | None:
    if not shapes or () in shapes:
        raise ValueError("elems must hold tensors that are not scalars")
    return size_at(merge(*[(size_at(dims, 0),) for dims in shapes]), 0)


def _count(*tensors: torch.Tensor) -> int | None:
    return _length(*[x.shape for x in tensors])


def _write(arrays: list[TensorArray], index: Any, values: Any) -> list[TensorArray]:
    return [array.write(index, x) for array, x in zip(arrays, flatten(values), strict=True)]


def _as_tuples(nest: Any) -> Any:
    """Lists and tuples count as the same here."""
    if isinstance(nest, dict):
        return {key: _as_tuples(item) for key, item in nest.items()}
    return tuple(map(_as_tuples, nest)) if isinstance(nest, list | tuple) else nest


@builds
def map_fn(
    fn: Callable[[Any], Any],
    elems: Any,
    dtype: Any = None,
    parallel_iterations: int | None = None,
    back_prop: bool = True,
    name: str | None = None,
) -> Any:
    """Apply a function to each row of a tensor, and stack the results.

    Args:
        fn: Builds the result for one row. It is called once, at build.
        elems: A tensor, or a nesting of tensors with the same number of rows.
        dtype: The dtypes of that result, in its nesting. Needed if either differs from `elems`.
        parallel_iterations: Ignored.
        back_prop: If false, no gradient passes through the loop.

    Returns:
        The stacked results, in the nesting of `dtype`.

    Examples:
        >>> tf.map_fn(tf.reduce_sum, tf.constant([[1, 2], [3, 4]])).eval().tolist()
        [3, 7]
    """
    require_callable(fn=fn)
    with name_scope(name, "map"):
        rows = _Rows(elems)
        dtype = map_nest(lambda x: x.dtype, rows.tensors) if dtype is None else dtype

        def body(i: Tensor, arrays: list[TensorArray]) -> Any:
            result = fn(rows.read(i))
            require_same(_as_tuples(dtype), _as_tuples(result), "dtype and fn's result")
            return i + 1, _write(arrays, i, result)

        start = 0, [TensorArray(x, rows.count) for x in flatten(dtype)]
        _, arrays = while_loop(lambda i, _: i < rows.count, body, start, back_prop=back_prop)
        return rows.stack(dtype, arrays)


@builds
def scan(
    fn: Callable[[Any, Any], Any],
    elems: Any,
    initializer: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    *,
    reverse: bool = False,
    name: str | None = None,
) -> Any:
    """Stack each `accumulator = fn(accumulator, row)` over the rows of a tensor.

    Args:
        fn: Builds the next accumulator. It is called once, at build.
        elems: A tensor, or a nesting of tensors with the same number of rows.
        initializer: The first accumulator. By default the first row starts it, and is a result.
        parallel_iterations: Ignored.
        back_prop: If false, no gradient passes through the loop.
        reverse: Whether to go from the last row to the first.

    Returns:
        The accumulators, in the order of the rows.

    Examples:
        >>> tf.scan(lambda total, x: total + x, tf.constant([1, 2, 3])).eval().tolist()
        [1, 3, 6]
    """
    require_callable(fn=fn)
    with name_scope(name, "scan"):
        rows = _Rows(elems)

        def place(i: Any) -> Any:
            return rows.count - 1 - i if reverse else i

        def body(i: Tensor, state: list[Tensor], arrays: list[TensorArray]) -> Any:
            result = fn(pack(first, state), rows.read(index := place(i)))
            require_same(_as_tuples(first), _as_tuples(result), "the accumulator and fn's result")
            state = [convert(x, old.dtype) for x, old in zip(flatten(result), state, strict=True)]
            return i + 1, state, _write(arrays, index, state)

        first = rows.read(place(0)) if initializer is None else map_nest(convert, initializer)
        arrays = [TensorArray(x.dtype, rows.count, element_shape=x._dims) for x in flatten(first)]
        if initializer is None:
            arrays = _write(arrays, place(0), first)
        start = int(initializer is None), flatten(first), arrays
        *_, arrays = while_loop(lambda i, *_: i < rows.count, body, start, back_prop=back_prop)
        return rows.stack(first, arrays)
