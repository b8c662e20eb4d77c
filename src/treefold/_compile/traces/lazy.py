"""Tensors of one call that are expressions, and are stored only where that is needed or pays.

They have the operators of torch's tensors, and each torch function or method goes to its entry in
`OPERATORS`. So the code that a trace has for one call runs on them as it is, and writes statements.
"""

from collections.abc import Callable, Sequence
from functools import partial, partialmethod, reduce
from typing import Any, NamedTuple

import torch

from treefold._compile.errors import Unfusable
from treefold._compile.formulas import COMPARISONS, COSTLY
from treefold._compile.traces.code import (
    Access,
    Area,
    Assign,
    Combine,
    Expression,
    Instruction,
    Length,
    Lengths,
    Number,
    Real,
    Term,
    covers,
    dense_strides,
    learns,
    parts_of,
    usual,
    volume,
    written,
)

OPERATORS: dict[str, Callable[..., Any]] = {}
DTYPES = torch.float32, torch.float64, torch.int64, torch.int32, torch.bool
_MAX_PARTS = 16  # of an expression, since each of its derivatives repeats much of it
_LANES = 16
_GIVE_FLOATS = {*COSTLY, "div", "reciprocal"} - {"pow"}


class Derivative(NamedTuple):
    """Says that the gradient of `x` is a `formula` of that of `out`, whatever computed `out`."""

    out: "Lazy"
    x: "Lazy"
    formula: Callable[["Lazy"], "Lazy"]


class Code:
    """The statements of a kernel, as they are written."""

    def __init__(self) -> None:
        self.tape: list[Instruction | Derivative] = []
        self.checks: list[Area] = []
        """The areas that must be computed even if nothing reads them, since that may fail."""
        self.shapes: list[Lengths] = []
        """The shapes of the results of the node that is being lowered."""
        self.tangents = 0

    def add(self, statement: Instruction, learning: bool) -> None:
        area, statement.tangents = written(statement), self.tangents
        area.learns |= learning and area.dtype.is_floating_point
        area.tangents, area.writers = area.tangents | self.tangents, area.writers + 1
        self.tape.append(statement)

    def new(
        self, shape: Sequence[Length], dtype: torch.dtype, order: Sequence[int] | None = None
    ) -> "Lazy":
        """Return a tensor in a new area, with its dimensions in this order."""
        if dtype not in DTYPES:
            raise Unfusable(f"it has {str(dtype).removeprefix('torch.')} numbers")
        return Lazy(self, shape, Access(Area(dtype, volume(shape)), dense_strides(shape, order)))

    def full(self, shape: Sequence[Length], number: Number, dtype: torch.dtype) -> "Lazy":
        return Lazy(self, shape, Term("clone", (number,), dtype, dtype))

    def counting(self, shape: Sequence[Length], dim: int) -> "Lazy":
        """Return each number's index along a dimension."""
        strides = [int(x == dim % len(shape) and n != 1) for x, n in enumerate(shape)]
        return Lazy(self, shape, Access(None, tuple(strides)))


def call(function: Callable[..., object] | str, *args: object, **kwargs: object) -> Any:
    """Call a torch function, or the method of this name, on lazy tensors."""
    packet = getattr(function, "overloadpacket", function)
    name = function if isinstance(function, str) else getattr(packet, "__name__", "")
    if name not in OPERATORS or getattr(function, "namespace", "aten") != "aten":
        raise Unfusable(f"it calls {name}")
    return OPERATORS[name](*args, **kwargs)


class Lazy:
    """A tensor of one call, whose numbers are those of an expression over its shape."""

    def __init__(self, code: Code, shape: Sequence[Length], value: Expression) -> None:
        self.code, self.shape, self.value, self.dtype = code, tuple(shape), value, value.dtype

    @classmethod
    def __torch_function__(cls, func: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        return call(func, *args, **kwargs or {})

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(call, name, self)

    def __bool__(self) -> bool:
        raise Unfusable("it reads a value")

    def dim(self) -> int:
        return len(self.shape)

    @property
    def access(self) -> Access:
        assert isinstance(self.value, Access)
        return self.value

    @property
    def area(self) -> Area:
        assert self.access.area is not None
        return self.access.area

    @property
    def mT(self) -> "Lazy":
        return self.along([*range(self.dim() - 2), -1, -2])

    def _operator(self, name: str, *others: "Lazy | Number") -> "Lazy":
        return pointwise(name, self, *others)

    def _reflected(self, name: str, other: Number) -> "Lazy":
        return pointwise(name, other, self)

    __add__ = __radd__ = partialmethod(_operator, "add")
    __mul__ = __rmul__ = partialmethod(_operator, "mul")
    __sub__, __rsub__ = partialmethod(_operator, "sub"), partialmethod(_reflected, "sub")
    __truediv__, __rtruediv__ = partialmethod(_operator, "div"), partialmethod(_reflected, "div")
    __lt__, __le__ = partialmethod(_operator, "lt"), partialmethod(_operator, "le")
    __gt__, __ge__ = partialmethod(_operator, "gt"), partialmethod(_operator, "ge")
    __and__ = partialmethod(_operator, "logical_and")
    __or__ = partialmethod(_operator, "logical_or")
    __neg__, __invert__ = partialmethod(_operator, "neg"), partialmethod(_operator, "logical_not")
    __matmul__ = partialmethod(lambda self, other: call("matmul", self, other))

    def viewed(self, shape: Sequence[Length], change: Callable[[Access], Access]) -> "Lazy":
        """Return a view, by changing each access in the expression."""

        def changed(x: Any) -> Any:
            if isinstance(x, Term):
                return Term(x.name, tuple(map(changed, x.args)), x.dtype, x.inner)
            if not isinstance(x, Access):
                return x
            x = change(x)
            strides = [0 if n == 1 else y for n, y in zip(shape, x.strides, strict=True)]
            lookups = tuple([(changed(index), stride) for index, stride in x.lookups])
            return x._replace(strides=tuple(strides), lookups=lookups)

        return Lazy(self.code, shape, changed(self.value))

    def along(self, dims: Sequence[int | None], shape: Sequence[Length] = ()) -> "Lazy":
        """Return a view with these dimensions. None adds one, of size 1 or as in `shape`."""
        shape = shape or [1 if dim is None else self.shape[dim] for dim in dims]

        def change(x: Access) -> Access:
            return x._replace(strides=tuple([0 if d is None else x.strides[d] for d in dims]))

        return self.viewed(shape, change)

    def expanded(self, shape: Sequence[Length]) -> "Lazy":
        if self.shape == tuple(shape):
            return self
        if broadcast(self.shape, shape) != tuple(shape):
            raise Unfusable("it broadcasts in a way that depends on the sizes")
        x = self if volume(shape) == volume(self.shape) else self.simple()
        return x.along([*[None] * (len(shape) - self.dim()), *range(self.dim())], shape)

    def simple(self) -> "Lazy":
        """Return the tensor stored, unless it takes no arithmetic, so that it may be read often."""
        names = {x.name for x in parts_of(self.value) if isinstance(x, Term)}
        return self if names <= {"clone", "detach"} else self.copied()

    def stored(self) -> "Lazy":
        """Return the tensor as a strided view of some area."""
        x = self.value
        return self if isinstance(x, Access) and x.area and not x.lookups else self.copied()

    def dense(self) -> "Lazy":
        """Return the tensor as all of an area, in row-major order, with the calls end to end."""
        x = self.value
        is_whole = isinstance(x, Access) and covers(x, self.shape)
        if is_whole and self.area.role in ("own", "call"):
            return self if self.access.strides == dense_strides(self.shape) else self._in_order()
        return self._in_order()

    def _in_order(self) -> "Lazy":
        return self.copied(range(self.dim()))

    def copied(self, order: Sequence[int] | None = None) -> "Lazy":
        """Store the tensor in a new area: in this order, or else in that of what it reads."""
        out = self.code.new(self.shape, self.dtype, self.order() if order is None else order)
        return out.assign(self)

    def order(self) -> Sequence[int]:
        """Return the dimensions in the order of the first operand that has them all."""
        dims = [dim for dim, size in enumerate(self.shape) if size != 1]
        for x in parts_of(self.value):
            if isinstance(x, Access) and all(x.strides[dim] for dim in dims):
                return sorted(range(self.dim()), key=lambda dim: -usual(x.strides[dim]))
        return range(self.dim())

    def assign(self, value: "Lazy", combine: Combine = "") -> "Lazy":
        """Write to this view, broadcasting it or the value, and return the view."""
        shape = broadcast(self.shape, value.shape)
        statement = Assign(shape, self.expanded(shape).access, value.expanded(shape).value, combine)
        self.code.add(statement, learns(value.value) and combine in ("", "put", "sum"))
        return self

    def checked(self) -> "Lazy":
        """Store the tensor whether or not it is read, since computing it may fail."""
        found = self.copied()
        self.code.checks.append(found.area)
        return found

    def with_derivative(self, x: "Lazy", formula: Callable[..., "Lazy"]) -> "Lazy":
        """Store the tensor. The gradient of `x` is then a formula of its gradient and itself."""
        out = self.copied()
        out.area.learns = learns(x.value)
        self.code.tape.append(Derivative(out, x, lambda gradient: formula(gradient, out)))
        return out


def broadcast(*shapes: Sequence[Length]) -> Lengths:
    rank, found = max(map(len, shapes)), list[Length]()
    for sizes in zip(*[[*[1] * (rank - len(x)), *x] for x in shapes], strict=True):
        if len(distinct := set(sizes) - {1}) > 1:
            raise Unfusable("it broadcasts in a way that depends on the sizes")
        found.append(distinct.pop() if distinct else 1)
    return tuple(found)


def _promoted(args: Sequence[Lazy | Number]) -> torch.dtype:
    """Return the common dtype. A trace has cast the operands where one has no dimensions."""
    floats = torch.get_default_dtype()
    dtype = reduce(torch.promote_types, [x.dtype for x in args if isinstance(x, Lazy)], torch.bool)
    for x in args:
        if not (isinstance(x, Lazy | bool) or dtype.is_floating_point):
            dtype = floats if isinstance(x, float | Real) else dtype
            dtype = torch.int64 if dtype is torch.bool else dtype
    return dtype


def pointwise(name: str, *args: Lazy | Number, dtype: torch.dtype | None = None) -> Lazy:
    """Apply an operator of `formulas`, with broadcasting."""
    if not all(isinstance(x, Lazy | Number) for x in args):
        raise Unfusable(f"it calls {name} with an unusual argument")
    tensors = [x for x in args if isinstance(x, Lazy)]
    code, shape = tensors[0].code, broadcast(*[x.shape for x in tensors])
    inner = dtype or _promoted(args[1:] if name == "where" else args)
    if name in _GIVE_FLOATS and not inner.is_floating_point:
        inner = torch.get_default_dtype()
    if inner not in DTYPES:
        raise Unfusable(f"it has {str(inner).removeprefix('torch.')} numbers")
    operands = [x.expanded(shape) if isinstance(x, Lazy) else x for x in args]
    if name in COSTLY:
        operands = [_in_whole_vectors(x) if isinstance(x, Lazy) else x for x in operands]
    values = tuple([x.value if isinstance(x, Lazy) else x for x in operands])
    found = Lazy(
        code, shape, Term(name, values, torch.bool if name in COMPARISONS else inner, inner)
    )
    is_large = sum(1 for _ in parts_of(found.value)) > _MAX_PARTS
    return found.copied() if name in COSTLY or is_large else found


def _in_whole_vectors(x: Lazy) -> Lazy:
    """Store a costly function's operand if its lines are short, so that one loop takes them all."""
    last = next((x.shape[dim] for dim in reversed(x.order()) if x.shape[dim] != 1), 1)
    is_long = isinstance(last, int) and (last % _LANES == 0 or last > 8 * _LANES)
    accesses = [y for y in parts_of(x.value) if isinstance(y, Access)]
    is_flat = len({y.strides for y in accesses}) == 1 and all(covers(y, x.shape) for y in accesses)
    return x if is_long or is_flat else x.copied()
