"""Lower matrix products: to the runtime's, or to loops where a side is too short for that."""

from treefold._compile.errors import Unfusable
from treefold._compile.traces.code import Access, Combine, Extent, Multiply, learns, usual, volume
from treefold._compile.traces.lazy import OPERATORS, Lazy, broadcast

_SHORT = 4  # columns, below which most of a vector would be wasted
MAX_WEIGHT = 2**20
"""The numbers in a weight beyond which packing it for each batch costs more than a kernel saves."""


def is_weight(x: Access) -> bool:
    """Tell whether a matrix is the same for all calls, so that it can be packed once."""
    is_fixed = Extent not in map(type, (*x.strides, *x.offset)) and not any(x.strides[:-2])
    return is_fixed and bool(x.area and x.area.role == "shared") and not x.lookups


def _is_weight(x: Lazy) -> bool:
    return isinstance(x.value, Access) and is_weight(x.value) and type(volume(x.shape[-2:])) is int


def multiply_into(out: Lazy, x: Lazy, y: Lazy, combine: Combine = "") -> Lazy:
    """Write or add the product of two stored stacks of matrices to a view, and return that."""
    if out.shape[-1] != 1 and out.access.strides[-1] != 1:
        if out.access.strides[-2] == 1:
            multiply_into(out.mT, y.mT, x.mT, combine)
            return out
        return out.assign(multiply_into(out.code.new(out.shape, out.dtype), x, y), combine)
    statement = Multiply((*x.shape, y.shape[-1]), out.access, x.access, y.access, combine)
    out.code.add(statement, learns(x.value) or learns(y.value))
    return out


def _matmul(x: Lazy, y: Lazy) -> Lazy:
    if min(x.dim(), y.dim()) < 2 or x.shape[-1] != y.shape[-2] or x.dtype != y.dtype:
        raise Unfusable("it multiplies tensors whose sizes fit only by chance")
    stack, rows, width = broadcast(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1]
    is_float, depth = x.dtype.is_floating_point, x.shape[-1]
    if is_float and _is_weight(y) and usual(width) >= _SHORT:
        if usual(depth * width) > MAX_WEIGHT:
            raise Unfusable("it multiplies by a large weight")
        total = volume([*stack, rows])
        flat = x.expanded([*stack, rows, depth]).dense().reshape([total, depth])
        found = multiply_into(x.code.new([total, width], x.dtype), flat, y.along([-2, -1]))
        return found.reshape([*stack, rows, width])  # type: ignore[no-any-return]
    if is_float and _is_weight(x) and usual(rows) >= _SHORT:
        return _matmul(y.mT, x.mT).mT
    if not is_float or min(usual(rows), usual(width)) < _SHORT:
        return (x.unsqueeze(-1) * y.unsqueeze(-3)).sum([-2], dtype=x.dtype)  # type: ignore[no-any-return]
    x, y = x.stored().expanded([*stack, rows, depth]), y.stored().expanded([*stack, depth, width])
    return multiply_into(x.code.new([*stack, rows, width], x.dtype), x, y)


def _linear(x: Lazy, weight: Lazy, bias: Lazy | None = None) -> Lazy:
    found = _matmul(x.unsqueeze(-2), weight.transpose(0, 1)).select(-2, 0)
    return found if bias is None else found + bias  # type: ignore[no-any-return]


OPERATORS.update(matmul=_matmul, linear=_linear)
