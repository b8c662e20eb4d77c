"""Turn Python and NumPy values into tensors. Nothing is promoted."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from treefold.graph._core.build import builds, make, same
from treefold.graph._core.dims import insert, is_known, merge, product, show, with_rank
from treefold.graph._core.dtypes import ALL, INDICES, DType, as_dtype, float32, int32, int64, string
from treefold.graph._core.nest import flatten
from treefold.graph._core.shapes import Dimension, TensorShape, as_dims
from treefold.graph._core.tensor import OPERATORS, Operand, Plain, Tensor


@builds
def convert_to_tensor(value: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """A tensor as it is, and anything else as a constant. Lists that hold tensors are stacked.

    Args:
        value: A tensor, variable, `torch.nn.Parameter`, array, list or number.
        dtype: The dtype that the result must have.

    Returns:
        The tensor.

    Raises:
        ValueError: If `value` is a tensor of another dtype.

    Examples:
        >>> tf.convert_to_tensor([tf.constant(1), 2]).eval().tolist()
        [1, 2]
    """
    wanted = None if dtype is None else as_dtype(dtype)
    tensor = convert(value, wanted, name or "Const")
    if wanted and tensor.dtype is not wanted:
        raise ValueError(f"{tensor!r} is not of dtype {wanted.name}; tf.cast converts it")
    return tensor


def constant(value: Any, dtype: Any = None, shape: Any = None, name: str | None = None) -> Tensor:
    """A tensor with a fixed value.

    Args:
        value: An array, list, number or string, which is copied.
        dtype: By default an array's own, `float32` for floats, and `int32` for ints that fit.
        shape: The result's shape. If there are too few values for it, the last one repeats.

    Returns:
        The tensor.

    Examples:
        >>> tf.constant([1, 2], shape=[2, 2]).eval().tolist()
        [[1, 2], [2, 2]]
    """
    array = to_array(value, None if dtype is None else as_dtype(dtype))
    if shape is not None:
        dims: Any = as_dims(shape)
        if (size := product(dims)) is None or (array.ndim and array.size > size):
            raise ValueError(f"{array.size} values cannot fill shape {show(dims)}")
        blank = b"" if array.dtype == object else 0
        filled = np.full(size, array.flat[-1] if array.size else blank, array.dtype)
        filled[: array.size] = array.ravel()[:size]
        array = filled.reshape(dims)
    if array.dtype == object:
        return make("Const", same, [array], string, array.shape, name)
    value = torch.from_numpy(array)
    tensor = make("Const", same, [value], as_dtype(array.dtype), array.shape, name)
    tensor._constant = value
    return tensor


def to_array(value: Any, dtype: DType | None) -> np.ndarray[Any, Any]:
    """A new array. Python's floats become float32, and its ints int32 if they fit."""
    if isinstance(value, torch.Tensor):
        value = without_gradient(value).numpy(force=True)
    if dtype is string:
        return _strings(value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return np.array(value, (dtype or as_dtype(value.dtype)).name, order="C")
    value = _without_dimensions(value)
    array = np.array(value)
    kind = array.dtype.kind
    if kind in "SU" and dtype is None:
        return _strings(value)
    if kind not in "biuf":
        error = ValueError if any(x is None for x in flatten(value)) else TypeError
        raise error(f"{value!r:.60} cannot be made a tensor")
    if dtype is None and array.dtype == np.int64:
        dtype = int32 if np.array_equal(array, array.astype(np.int32)) else int64
    dtype = dtype or (float32 if kind == "f" else as_dtype(array.dtype))
    converted = array.astype(dtype.name) if kind != "f" or dtype.is_floating else None
    if not array.size or dtype.is_floating or kind == "b":
        return array.astype(dtype.name)
    if converted is None or not dtype.is_integer or not np.array_equal(array, converted):
        raise TypeError(f"{value!r:.60} is not of dtype {dtype.name}, and nothing is promoted")
    return converted


def _strings(value: object) -> NDArray[np.object_]:
    """An array of `bytes`. NumPy's own strings would lose any zero bytes at their end."""
    array = np.array(value, object)
    for index, x in np.ndenumerate(array):
        if not isinstance(x, str | bytes):
            raise TypeError(f"{x!r:.60} is not of dtype string, and nothing is promoted")
        array[index] = x.encode() if isinstance(x, str) else x
    return array


def without_gradient(x: Any) -> Any:
    if isinstance(x, torch.Tensor) and x.requires_grad:
        raise TypeError(
            "a graph would freeze this torch tensor and lose its gradient. "
            "Use the parameter itself, after tf.convert_to_tensor if torch computes with it."
        )
    return x


def _without_dimensions(value: Any) -> Any:
    if isinstance(value, list | tuple | TensorShape):
        return [_without_dimensions(item) for item in value]
    return value.value if isinstance(value, Dimension) else value


def dtype_in(values: Any) -> DType | None:
    """That of the first tensor in a nesting."""
    return next((x.dtype for x in flatten(values) if isinstance(x, Operand)), None)


def convert(value: Any, preferred: DType | None = None, name: str = "literal") -> Tensor:
    """A tensor keeps its dtype; anything else takes the preferred one."""
    if isinstance(value, torch.nn.Parameter):
        value = OPERATORS["borrow"](value)
    if isinstance(value, Operand):
        return value._as_tensor()
    if isinstance(value, list | tuple) and dtype_in(value):
        return stack(value, name=name)
    return constant(value, preferred, name=name)


def operands(values: Iterable[Any], allowed: Sequence[DType] = ALL) -> list[Tensor]:
    """Tensors of one dtype, which is that of the first tensor among them."""
    values = list(values)
    tensors, dtype = [], dtype_in(values)
    for value in values:
        empty = isinstance(value, list | tuple) and not value and float32 not in allowed
        tensors.append(tensor := convert(value, dtype or (allowed[0] if empty else None)))
        if tensor.dtype is not (dtype := dtype or tensor.dtype):
            raise TypeError(f"{tensor!r} is used with {dtype.name} values; tf.cast converts it")
        if dtype not in allowed:
            raise TypeError(f"{tensor!r} must be {' or '.join(x.name for x in allowed)}")
    return tensors


def operand(value: Any, allowed: Sequence[DType] = ALL) -> Tensor:
    return operands([value], allowed)[0]


def indices_of(value: Any) -> Tensor:
    return operand(value, INDICES)


def integer(value: Any) -> int | Plain:
    """An argument that is one integer, which a tensor may give at run time."""
    return Plain(_scalar(value)) if isinstance(value, Operand) else operator.index(value)


def _scalar(value: Operand) -> Tensor:
    x = operand(value, INDICES)
    if x._is_number:
        return x
    return make("Scalar", same, [x], x.dtype, lambda dims: with_rank(dims, 0), check=True)


def integers(value: Any) -> list[int] | Plain:
    """An argument that is a list of integers, such as a shape."""
    if not dtype_in(value):
        array = to_array(value, int64)
        with_rank(array.shape or (1,), 1)
        return list(array.ravel().tolist())
    if isinstance(value, list | tuple):
        value = [_scalar(x) if isinstance(x, Operand) else x for x in value]
    tensor = operand(value, INDICES)
    tensor = stack([tensor]) if tensor._dims == () else tensor
    with_rank(tensor._dims, 1)
    return Plain(tensor)


def fixed_integers(value: Any) -> list[int]:
    """Integers that must be known at build, such as axes."""
    found = integers(value)
    known: list[int] | None = found.tensor._hint if isinstance(found, Plain) else found
    if known is None or not is_known(tuple(known)):
        raise ValueError(f"an axis must be known at build, and {value!r} is not")
    if isinstance(value, Tensor):
        value._feedable = False
    return known


def axis_of(value: Any) -> int:
    (axis,) = fixed_integers(value)
    return axis


@builds
def stack(values: Any, axis: int = 0, name: str | None = None) -> Tensor:
    """Join tensors of one shape along a new axis.

    Args:
        values: The tensors, all of one dtype.
        axis: Where the new axis goes.

    Returns:
        A tensor with one more axis, of size `len(values)`.

    Examples:
        >>> tf.stack([[1, 2], [3, 4]], axis=1).eval().tolist()
        [[1, 3], [2, 4]]
    """
    axis = axis_of(axis)
    if axis == 0 and (isinstance(values, Operand) or not dtype_in(values)):
        return convert(values, name=name or "Stack")
    tensors = operands(values if dtype_in(values) else to_array(values, None))
    joined = make(
        "Stack",
        lambda axis, *xs: torch.stack(xs, axis),
        [axis, *tensors],
        tensors[0].dtype,
        lambda axis, *shapes: insert(merge(*shapes), axis, len(shapes)),
        name,
    )
    if joined._dims == (len(tensors),):
        joined._hint = [x._hint for x in tensors]
    return joined
