"""Operations that work number by number."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, Protocol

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
)
from treefold.graph._core.tensor import OPERATORS, Plain, Tensor


class Unary(Protocol):
    def __call__(self, x: Any, name: str | None = None) -> Tensor: ...


class Binary(Protocol):
    def __call__(self, x: Any, y: Any, name: str | None = None) -> Tensor: ...


def named(kind: str, function: Any) -> Any:
    """Finish a function that a declaration made."""
    function.__name__ = function.__qualname__ = kind
    OPERATORS[kind] = built = builds(function)
    return built


def _unary(kind: str, compute: Callable[..., Any], allowed: Sequence[DType]) -> Unary:
    def function(x: Any, name: str | None = None) -> Tensor:
        x = operand(x, allowed)
        return make(kind, compute, [x], x.dtype, x._dims, name)

    declared: Unary = named(kind, function)
    return declared


def _binary(
    kind: str,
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

    declared: Binary = named(kind, function)
    return declared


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


def _power(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    if not x.is_floating_point() and (y < 0).any():
        raise ValueError("an integer cannot be raised to a negative power")
    if y.requires_grad:  # the logarithm of a negative base would make its gradient NaN
        return x ** y.where(x > 0, y.detach())
    return x**y


add = _binary("add", torch.add, operator.add)
subtract = _binary("subtract", torch.sub, operator.sub)
multiply = _binary("multiply", torch.mul, operator.mul)
floordiv = _binary("floordiv", _floor_divide, operator.floordiv, differentiable=False)
mod = _binary("mod", torch.remainder, operator.mod)
pow = _binary("pow", _power, None)
maximum = _binary("maximum", _larger, max)
minimum = _binary("minimum", _smaller, min)
equal = _binary("equal", torch.eq, operator.eq, ALL, boolean)
not_equal = _binary("not_equal", torch.ne, operator.ne, ALL, boolean)
less = _binary("less", torch.lt, operator.lt, result=boolean)
less_equal = _binary("less_equal", torch.le, operator.le, result=boolean)
greater = _binary("greater", torch.gt, operator.gt, result=boolean)
greater_equal = _binary("greater_equal", torch.ge, operator.ge, result=boolean)
logical_and = _binary("logical_and", torch.logical_and, operator.and_, [boolean])
logical_or = _binary("logical_or", torch.logical_or, operator.or_, [boolean])
_divide = _binary("real_divide", torch.div, None, FLOATS)

negative = _unary("negative", torch.neg, NUMBERS)
abs = _unary("abs", torch.abs, NUMBERS)
square = _unary("square", torch.square, NUMBERS)
sqrt = _unary("sqrt", torch.sqrt, FLOATS)
exp = _unary("exp", torch.exp, FLOATS)
log = _unary("log", torch.log, FLOATS)
tanh = _unary("tanh", torch.tanh, FLOATS)
sigmoid = _unary("sigmoid", torch.sigmoid, FLOATS)
rsqrt = _unary("rsqrt", torch.rsqrt, FLOATS)
sign = _unary("sign", torch.sign, NUMBERS)
floor = _unary("floor", torch.floor, FLOATS)
ceil = _unary("ceil", torch.ceil, FLOATS)
round = _unary("round", torch.round, NUMBERS)
sin = _unary("sin", torch.sin, FLOATS)
cos = _unary("cos", torch.cos, FLOATS)
logical_not = _unary("logical_not", torch.logical_not, [boolean])


@builds
def divide(x: Any, y: Any, name: str | None = None) -> Tensor:
    """True division. Integers give float64."""
    x, y = (z if z.dtype.is_floating else cast(z, float64) for z in operands([x, y], NUMBERS))
    return _divide(x, y, name or "divide")


OPERATORS["divide"] = divide


@builds
def div(x: Any, y: Any, name: str | None = None) -> Tensor:
    """Floor division for integers, true division for floats."""
    x, y = operands([x, y], NUMBERS)
    return (floordiv if x.dtype.is_integer else _divide)(x, y, name or "div")


@builds
def add_n(inputs: Sequence[Any], name: str | None = None) -> Tensor:
    """The sum of tensors of one shape."""
    if not (xs := operands(inputs, NUMBERS)):
        raise ValueError("add_n needs at least one tensor")
    return make("AddN", lambda *xs: reduce(torch.add, xs), xs, xs[0].dtype, merge, name, check=True)


@builds
def cast(x: Any, dtype: Any, name: str | None = None) -> Tensor:
    """Floats are truncated toward zero, and whatever is not zero is true."""
    x, dtype = convert(x), as_dtype(dtype)
    if x.dtype is dtype and name is None:
        return convert(x)
    return make("Cast", torch.Tensor.to, [x, dtype._torch], dtype, x._dims, name)


def to_int32(x: Any, name: str | None = None) -> Tensor:
    return cast(x, int32, name)


def to_int64(x: Any, name: str | None = None) -> Tensor:
    return cast(x, int64, name)


def squared_difference(x: Any, y: Any, name: str | None = None) -> Tensor:
    return square(subtract(x, y), name)


def to_float(x: Any, name: str | None = None) -> Tensor:
    return cast(x, float32, name)


@builds
def identity(input: Any, name: str | None = None) -> Tensor:
    x = convert(input)
    return make("Identity", same, [Plain(x) if x._is_number else x], x.dtype, x._dims, name)


@builds
def stop_gradient(input: Any, name: str | None = None) -> Tensor:
    x, detach = convert(input), operator.methodcaller("detach")
    return make("StopGradient", detach, [x], x.dtype, x._dims, name, differentiable=False)


@builds
def clip_by_value(
    t: Any, clip_value_min: Any, clip_value_max: Any, name: str | None = None
) -> Tensor:
    """`maximum(minimum(t, clip_value_max), clip_value_min)`: of crossed bounds, the lower wins."""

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
    """Choose between `x` and `y`, which do not broadcast; a vector chooses along the first axis.

    Without them, the coordinates of the true entries.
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
