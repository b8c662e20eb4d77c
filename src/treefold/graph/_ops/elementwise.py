"""Operations that work number by number."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, Protocol

import numpy as np
import torch

from treefold.graph._core.build import builds, make, same
from treefold.graph._core.convert import convert, operand, operands
from treefold.graph._core.dims import Dims, broadcast, compatible, merge, show
from treefold.graph._core.dtypes import (
    ALL,
    FLOATS,
    NUMBERS,
    DType,
    as_dtype,
    boolean,
    float32,
    float64,
    int32,
    int64,
    string,
)
from treefold.graph._core.tensor import OPERATORS, Plain, Tensor, TensorLike
from treefold.graph._ops.declarations import About, docstring, named, tensor_of


class Unary(Protocol):
    def __call__(self, x: Any, name: str | None = None) -> Tensor: ...


class Binary(Protocol):
    def __call__(self, x: Any, y: Any, name: str | None = None) -> Tensor: ...


def _unary(kind: str, about: About, compute: Callable[..., Any], allowed: Sequence[DType]) -> Unary:
    def function(x: Any, name: str | None = None) -> Tensor:
        x = operand(x, allowed)
        return make(kind, compute, [x], x.dtype, x._dims, name)

    doc = docstring(kind, about, "A tensor of the same shape and dtype.", x=tensor_of(allowed))
    return named(kind, function, doc)


def _binary(
    kind: str,
    about: About | None,
    compute: Callable[..., Any],
    on_numbers: Callable[[Any, Any], Any] | None,
    allowed: Sequence[DType] = NUMBERS,
    result: DType | None = None,
    differentiable: bool = True,
) -> Binary:
    """`on_numbers` serves for two scalars that are kept as Python's numbers."""

    def function(x: Any, y: Any, name: str | None = None) -> Tensor:
        x, y = operands([x, y], allowed)
        dtype = result or x.dtype
        if not (on_numbers and x._is_number and y._is_number):
            return make(
                kind, compute, [x, y], dtype, broadcast, name, differentiable=differentiable
            )
        if not dtype.is_integer:
            return make(kind, on_numbers, [Plain(x), Plain(y)], dtype, (), name)
        wrapping = partial(_wrap_around, on_numbers, -torch.iinfo(dtype._torch).min)
        return make(kind, wrapping, [Plain(x), Plain(y)], dtype, (), name)

    gives = f"`{result.name}`" if result else "the same dtype"
    doc = about and docstring(
        kind,
        about,
        f"A tensor of the broadcast shape, in {gives}.",
        x=tensor_of(allowed),
        y="A tensor of the same dtype. The two broadcast.",
    )
    return named(kind, function, doc)


def _wrap_around(combine: Callable[[int, int], int], half: int, x: int, y: int) -> int:
    number = combine(x, y)
    return number if -half <= number < half else (number + half) % (2 * half) - half


def _floor_divide(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return x.detach() // y.detach()


def _larger(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Torch would share the gradient of a tie, all of which belongs to the first."""
    return x.where((x >= y) | x.isnan(), y) if x.requires_grad or y.requires_grad else x.maximum(y)


def _smaller(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return x.where((x <= y) | x.isnan(), y) if x.requires_grad or y.requires_grad else x.minimum(y)


def _equal(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """NumPy compares strings, and gives an array."""
    same = x == y
    return same if isinstance(same, torch.Tensor) else torch.from_numpy(np.asarray(same))


def _unequal(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.as_tensor(x != y)


def _power(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    if not x.is_floating_point() and (y < 0).any():
        raise ValueError("an integer cannot be raised to a negative power")
    if y.requires_grad:  # the logarithm of a negative base would make its gradient NaN
        return x ** y.where(x > 0, y.detach())
    return x**y


add = _binary("add", ("Add `x` and `y`.", "[1, 2], 10", "[11, 12]"), torch.add, operator.add)
subtract = _binary(
    "subtract", ("Subtract `y` from `x`.", "[5, 7], 2", "[3, 5]"), torch.sub, operator.sub
)
multiply = _binary(
    "multiply",
    ("Multiply `x` by `y`, entry by entry.", "[1, 2], 3", "[3, 6]"),
    torch.mul,
    operator.mul,
)
floordiv = _binary(
    "floordiv",
    ("Divide `x` by `y` and round down. No gradient passes.", "[7, -7], 2", "[3, -4]"),
    _floor_divide,
    operator.floordiv,
    differentiable=False,
)
mod = _binary(
    "mod",
    ("The remainder of `x` divided by `y`, with the sign of `y`.", "[7, -7], 3", "[1, 2]"),
    torch.remainder,
    operator.mod,
)
pow = _binary(
    "pow",
    ("Raise `x` to the power `y`, which for integers must not be negative.", "[2, 3], 2", "[4, 9]"),
    _power,
    None,
)
maximum = _binary(
    "maximum",
    ("The larger of `x` and `y`. In a tie, `x` gets the gradient.", "[1, 5], 3", "[3, 5]"),
    _larger,
    max,
)
minimum = _binary(
    "minimum",
    ("The smaller of `x` and `y`. In a tie, `x` gets the gradient.", "[1, 5], 3", "[1, 3]"),
    _smaller,
    min,
)
equal = _binary(
    "equal",
    ("Whether `x == y`, entry by entry.", "[1, 2], 2", "[False, True]"),
    _equal,
    operator.eq,
    (*ALL, string),
    boolean,
)
not_equal = _binary(
    "not_equal",
    ("Whether `x != y`, entry by entry.", "[1, 2], 2", "[True, False]"),
    _unequal,
    operator.ne,
    (*ALL, string),
    boolean,
)
less = _binary(
    "less",
    ("Whether `x < y`, entry by entry.", "[1, 2], 2", "[True, False]"),
    torch.lt,
    operator.lt,
    result=boolean,
)
less_equal = _binary(
    "less_equal",
    ("Whether `x <= y`, entry by entry.", "[2, 3], 2", "[True, False]"),
    torch.le,
    operator.le,
    result=boolean,
)
greater = _binary(
    "greater",
    ("Whether `x > y`, entry by entry.", "[2, 3], 2", "[False, True]"),
    torch.gt,
    operator.gt,
    result=boolean,
)
greater_equal = _binary(
    "greater_equal",
    ("Whether `x >= y`, entry by entry.", "[1, 2], 2", "[False, True]"),
    torch.ge,
    operator.ge,
    result=boolean,
)
logical_and = _binary(
    "logical_and",
    ("Whether both `x` and `y` are true, entry by entry.", "[True, False], True", "[True, False]"),
    torch.logical_and,
    operator.and_,
    [boolean],
)
logical_or = _binary(
    "logical_or",
    ("Whether `x` or `y` is true, entry by entry.", "[True, False], False", "[True, False]"),
    torch.logical_or,
    operator.or_,
    [boolean],
)
_divide = _binary("real_divide", None, torch.div, None, FLOATS)

negative = _unary(
    "negative", ("Flip the sign of each entry.", "[1, -2]", "[-1, 2]"), torch.neg, NUMBERS
)
abs = _unary("abs", ("The absolute value of each entry.", "[1, -2]", "[1, 2]"), torch.abs, NUMBERS)
square = _unary("square", ("The square of each entry.", "[2, -3]", "[4, 9]"), torch.square, NUMBERS)
sqrt = _unary(
    "sqrt", ("The square root of each entry.", "[4.0, 9.0]", "[2.0, 3.0]"), torch.sqrt, FLOATS
)
exp = _unary(
    "exp",
    ("Raise e to the power of each entry.", "[-np.inf, 0.0]", "[0.0, 1.0]"),
    torch.exp,
    FLOATS,
)
log = _unary(
    "log", ("The natural logarithm of each entry.", "[0.0, 1.0]", "[-inf, 0.0]"), torch.log, FLOATS
)
tanh = _unary(
    "tanh",
    ("The hyperbolic tangent of each entry.", "[0.0, 50.0]", "[0.0, 1.0]"),
    torch.tanh,
    FLOATS,
)
sigmoid = _unary(
    "sigmoid",
    ("The logistic function `1 / (1 + exp(-x))` of each entry.", "[0.0, 50.0]", "[0.5, 1.0]"),
    torch.sigmoid,
    FLOATS,
)
rsqrt = _unary(
    "rsqrt",
    ("One over the square root of each entry.", "[4.0, 16.0]", "[0.5, 0.25]"),
    torch.rsqrt,
    FLOATS,
)
sign = _unary(
    "sign", ("The sign of each entry: -1, 0 or 1.", "[-5, 0, 5]", "[-1, 0, 1]"), torch.sign, NUMBERS
)
floor = _unary(
    "floor", ("Round each entry down.", "[1.5, -1.5]", "[1.0, -2.0]"), torch.floor, FLOATS
)
ceil = _unary("ceil", ("Round each entry up.", "[1.5, -1.5]", "[2.0, -1.0]"), torch.ceil, FLOATS)
round = _unary(
    "round",
    (
        "Round each entry to the nearest integer, and a half to the even one.",
        "[1.5, 2.5, 2.6]",
        "[2.0, 2.0, 3.0]",
    ),
    torch.round,
    NUMBERS,
)
sin = _unary(
    "sin",
    ("The sine of each entry, an angle in radians.", "[0.0, np.pi / 2]", "[0.0, 1.0]"),
    torch.sin,
    FLOATS,
)
cos = _unary(
    "cos",
    ("The cosine of each entry, an angle in radians.", "[0.0, np.pi]", "[1.0, -1.0]"),
    torch.cos,
    FLOATS,
)
logical_not = _unary(
    "logical_not",
    ("Swap true and false.", "[True, False]", "[False, True]"),
    torch.logical_not,
    [boolean],
)


@builds
def divide(x: Any, y: Any, name: str | None = None) -> Tensor:
    """Divide `x` by `y` without rounding to an integer.

    Args:
        x: A tensor of numbers.
        y: The divisor, of the same dtype. The two broadcast.

    Returns:
        The quotients. Integers give `float64`.

    Examples:
        >>> tf.divide([1, 7], 2).eval().tolist()
        [0.5, 3.5]
    """
    x, y = (z if z.dtype.is_floating else cast(z, float64) for z in operands([x, y], NUMBERS))
    return _divide(x, y, name or "divide")


OPERATORS["divide"] = divide


@builds
def div(x: Any, y: Any, name: str | None = None) -> Tensor:
    """Divide `x` by `y`: floor division for integers, true division for floats.

    Args:
        x: A tensor of numbers.
        y: The divisor, of the same dtype. The two broadcast.

    Returns:
        The quotients, in that dtype.

    Examples:
        >>> tf.div([7, -7], 2).eval().tolist()
        [3, -4]
    """
    x, y = operands([x, y], NUMBERS)
    return (floordiv if x.dtype.is_integer else _divide)(x, y, name or "div")


@builds
def add_n(inputs: Sequence[Any], name: str | None = None) -> Tensor:
    """Add up tensors of one shape.

    Args:
        inputs: At least one tensor. They share a dtype, and do not broadcast.

    Returns:
        Their sum.

    Examples:
        >>> tf.add_n([[1, 2], [10, 20], [100, 200]]).eval().tolist()
        [111, 222]
    """
    if not (xs := operands(inputs, NUMBERS)):
        raise ValueError("add_n needs at least one tensor")
    return make("AddN", lambda *xs: reduce(torch.add, xs), xs, xs[0].dtype, merge, name, check=True)


@builds
def cast(x: Any, dtype: Any, name: str | None = None) -> Tensor:
    """Convert a tensor to another dtype.

    As integers, floats are truncated toward zero. As `bool`, whatever is not zero is true.

    Args:
        x: A tensor.
        dtype: The dtype of the result.

    Returns:
        A tensor of the same shape.

    Examples:
        >>> tf.cast([1.7, -1.7], tf.int32).eval().tolist()
        [1, -1]
    """
    x, dtype = convert(x), as_dtype(dtype)
    if x.dtype is dtype and name is None:
        return convert(x)
    return make("Cast", torch.Tensor.to, [x, dtype._torch], dtype, x._dims, name)


def _caster(kind: str, dtype: DType, given: str, result: str) -> Unary:
    def function(x: TensorLike, name: str | None = None) -> Tensor:
        return cast(x, dtype, name)

    about = f"Convert a tensor to `{dtype.name}`, as `cast` does.", given, result
    return named(
        kind, function, docstring(kind, about, "A tensor of the same shape.", x="A tensor.")
    )


to_int32 = _caster("to_int32", int32, "[1.7, -1.7]", "[1, -1]")
to_int64 = _caster("to_int64", int64, "[1.7, -1.7]", "[1, -1]")
to_float = _caster("to_float", float32, "[True, False]", "[1.0, 0.0]")


def squared_difference(x: Any, y: Any, name: str | None = None) -> Tensor:
    """Square the difference of two tensors.

    Args:
        x: A tensor of numbers.
        y: A tensor of the same dtype. The two broadcast.

    Returns:
        `(x - y) ** 2`.

    Examples:
        >>> tf.squared_difference([1, 5], 2).eval().tolist()
        [1, 9]
    """
    return square(subtract(x, y), name)


@builds
def identity(input: Any, name: str | None = None) -> Tensor:
    """Pass a value through a new operation, to give it a name or control dependencies.

    Args:
        input: A tensor.

    Returns:
        A tensor with the same value.

    Examples:
        >>> tf.identity([1, 2], name="pair").name
        'pair:0'
    """
    x = convert(input)
    return make("Identity", same, [Plain(x) if x._is_number else x], x.dtype, x._dims, name)


@builds
def stop_gradient(input: Any, name: str | None = None) -> Tensor:
    """Pass a value on, but let no gradient back through it.

    Args:
        input: A tensor.

    Returns:
        A tensor with the same value.

    Examples:
        >>> x = tf.constant(3.0)
        >>> tf.gradients(x * tf.stop_gradient(x), x)[0].eval().tolist()
        3.0
    """
    x, detach = convert(input), operator.methodcaller("detach")
    return make("StopGradient", detach, [x], x.dtype, x._dims, name, differentiable=False)


@builds
def clip_by_value(
    t: Any, clip_value_min: Any, clip_value_max: Any, name: str | None = None
) -> Tensor:
    """Limit each entry to a range.

    Args:
        t: A tensor of numbers.
        clip_value_min: The lower bound, which wins if the bounds cross.
        clip_value_max: The upper bound. Both must broadcast to the shape of `t`.

    Returns:
        `maximum(minimum(t, clip_value_max), clip_value_min)`.

    Examples:
        >>> tf.clip_by_value([-5, 1, 5], 0, 2).eval().tolist()
        [0, 1, 2]
    """

    def compute(x: torch.Tensor, low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
        return _larger(_smaller(x, high), low)

    def shape(x: Dims, low: Dims, high: Dims) -> Dims:
        if not compatible(x, widened := broadcast(broadcast(x, low), high)):
            raise ValueError(f"the bounds must broadcast to shape {show(x)}")
        return merge(x, widened)

    xs = operands([t, clip_value_min, clip_value_max], NUMBERS)
    check = any(bound._dims != () for bound in xs[1:])
    return make("ClipByValue", compute, xs, xs[0].dtype, shape, name, check=check)


@builds
def where(condition: Any, x: Any = None, y: Any = None, name: str | None = None) -> Tensor:
    """Choose entries from two tensors, or find the true entries of one.

    Args:
        condition: A `bool` tensor of the shape of `x`, a scalar, or a vector that chooses rows.
        x: The values where it is true.
        y: The values where it is false. `x` and `y` have one shape, and do not broadcast.

    Returns:
        The chosen values. Without `x` and `y`, a row of `int64` coordinates for each true entry.

    Examples:
        >>> tf.where([True, False], [1, 2], [10, 20]).eval().tolist()
        [1, 20]
        >>> tf.where([True, False, True]).eval().tolist()
        [[0], [2]]
    """
    condition = operand(condition, [boolean])
    if x is None and y is None:
        dims = None, condition.shape.ndims
        return make("Where", torch.nonzero, [condition], int64, dims, name)
    x, y = operands([x, y])
    return make("Select", _select, [condition, x, y], x.dtype, _selected, name, check=True)


def _select(condition: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.where(condition[(..., *[None] * (x.dim() - condition.dim()))], x, y)


def _selected(condition: Dims, x: Dims, y: Dims) -> Dims:
    dims = merge(x, y)
    if not condition or (len(condition) == 1 and dims is None):
        return dims
    return merge(dims, (*condition, *dims[1:]) if len(condition) == 1 and dims else condition)
