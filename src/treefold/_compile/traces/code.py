"""What a kernel is made of: areas of memory, accesses to them, and statements for one call.

A size that differs between calls is a *variable*. So a size or a stride is a constant times some
variables, and an offset is a sum of such products.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

_USUAL = 32  # what a variable is taken to be, to put loops in order


@dataclass(frozen=True, slots=True)
class Extent:
    """A constant times some variables, which are given by their numbers and in order."""

    factor: int
    variables: tuple[int, ...]

    def __mul__(self, other: "Length") -> "Length":
        variables = tuple(sorted(self.variables + variables_of(other)))
        return Extent(factor, variables) if (factor := self.factor * factor_of(other)) else 0

    __rmul__ = __mul__


class Real(NamedTuple):
    """A variable that is a float."""

    variable: int


Length = int | Extent
Lengths = tuple[Length, ...]
Number = bool | int | float | Extent | Real


def factor_of(x: Length) -> int:
    return x.factor if isinstance(x, Extent) else x


def variables_of(x: Length) -> tuple[int, ...]:
    return x.variables if isinstance(x, Extent) else ()


def volume(sizes: Sequence[Length]) -> Length:
    return math.prod(sizes)


def usual(x: Length) -> int:
    return int(abs(factor_of(x)) * _USUAL ** len(variables_of(x)))


def dense_strides(shape: Sequence[Length], order: Sequence[int] | None = None) -> Lengths:
    """Return the strides of a tensor whose dimensions lie in this order, the outermost first."""
    order = range(len(shape)) if order is None else order
    strides = {dim: volume([shape[x] for x in order[i + 1 :]]) for i, dim in enumerate(order)}
    return tuple([0 if size == 1 else strides[dim] for dim, size in enumerate(shape)])


Role = Literal["own", "call", "picked", "shared"]


@dataclass(eq=False, slots=True)
class Area:
    """Memory with `size` numbers for each call.

    The calls lie end to end, in the kernel's `own` memory or in a tensor that has a part for each
    `call`. A `picked` one has each call's part in a place that is given. All use a `shared` one.
    """

    dtype: torch.dtype
    size: Length
    role: Role = "own"
    learns: bool = False
    """Whether its numbers follow from any that need a gradient."""
    writers: int = 0
    tangents: int = 0
    """In backward, a bit for each result whose gradient it follows from."""


class Access(NamedTuple):
    """A strided view of an area. Without an area, its values are the addresses themselves."""

    area: Area | None
    strides: Lengths
    offset: Lengths = ()
    lookups: tuple[tuple["Access", Length], ...] = ()
    """Indices, each of which is multiplied by a stride and added to the address."""

    @property
    def dtype(self) -> torch.dtype:
        return self.area.dtype if self.area else torch.int64

    def with_lookups(self) -> Iterator["Access"]:
        yield self
        for index, _ in self.lookups:
            yield from index.with_lookups()


@dataclass(eq=False, frozen=True, slots=True)
class Term:
    """A pointwise operator of `formulas` on other terms, whose numbers it takes as `inner`."""

    name: str
    args: tuple["Expression | Number", ...]
    dtype: torch.dtype
    inner: torch.dtype


Expression = Term | Access


def parts_of(x: Expression | Number) -> Iterator[Expression | Number]:
    """Yield an expression and all that is in it."""
    yield x
    for arg in x.args if isinstance(x, Term) else ():
        yield from parts_of(arg)


def learns(x: Expression | Number) -> bool:
    if isinstance(x, Access):
        return bool(x.area and x.area.learns)
    is_open = isinstance(x, Term) and x.dtype.is_floating_point and x.name != "detach"
    return is_open and any(map(learns, x.args))  # type: ignore[union-attr]


Combine = Literal["", "put", "sum", "amax", "amin", "shift", "running"]


@dataclass(eq=False, slots=True)
class Assign:
    """For each index in a shape, `out` gets the `value`, or is combined with it.

    `put` replaces numbers that were there. `shift` is a maximum that may overlook NaN, and
    `running` writes the sum so far along the last dimension.
    """

    shape: Lengths
    out: Access
    value: Expression
    combine: Combine = ""
    tangents: int = 0
    """In backward, it runs only if one of these results has a gradient."""


@dataclass(eq=False, slots=True)
class Multiply:
    """`out` gets `x @ y`, or that is added. The shape is the stack's, then rows, depth, width."""

    shape: Lengths
    out: Access
    x: Access
    y: Access
    combine: Combine = ""
    tangents: int = 0


Instruction = Assign | Multiply


def accesses_of(x: Instruction) -> list[Access]:
    """List all of a statement's accesses, with its `out` first."""
    given = (x.x, x.y) if isinstance(x, Multiply) else parts_of(x.value)
    return [z for y in (x.out, *given) if isinstance(y, Access) for z in y.with_lookups()]


def areas_read(x: Instruction) -> list[Area]:
    return [y.area for y in accesses_of(x)[1:] if y.area]


def written(x: Instruction) -> Area:
    assert x.out.area is not None
    return x.out.area


def covers(x: Access, shape: Sequence[Length]) -> bool:
    """Tell whether an access has each number of its area just once."""
    left = [(stride, size) for stride, size in zip(x.strides, shape, strict=True) if size != 1]
    reached: Length = 1
    while step := next((pair for pair in left if pair[0] == reached), None):
        left.remove(step)
        reached = reached * step[1]
    return bool(x.area and x.area.size == reached) and not (left or x.offset or x.lookups)
