"""What a fused operation is made of: buffers, views of them, and statements for one row.

Each buffer and statement has a level. Level 0 has a row for each call, and each other level a row
for each member of a list. What has no level is shared by all rows, as a weight is.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import Any, Literal, NamedTuple

import torch

from treefold._torch.calls import Operator

Role = Literal["argument", "result", "tangent", "gradient", "offsets", "owners", "count", "own"]


@dataclass(eq=False)
class Buffer:
    dtype: torch.dtype
    size: int
    """The numbers in one row."""
    level: int | None
    role: Role = "own"
    slot: int = 0
    """Which argument or result it is about."""
    writers: list["Statement"] = field(default_factory=list)
    tangents: int = 0
    """A bit for each result whose gradient it follows from."""

    def whole(self) -> "View":
        return View(self, (self.size,), (1,), 0, None if self.level is None else 0)


class Index(NamedTuple):
    """Adds `stride` times a number from `view`, which must be below `size`, to an address."""

    view: "View"
    stride: int
    size: int
    wraps: bool = False


class View(NamedTuple):
    """A tensor as it is for one row."""

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    axis: int | None
    """The dimension that runs over the rows in a batch."""
    level: int | None = None
    """The level of those rows, if it is not the buffer's: a shared buffer may be expanded."""
    lookup: Index | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype

    @property
    def rows(self) -> int | None:
        return self.buffer.level if self.level is None else self.level

    def expanded(self, shape: tuple[int, ...]) -> "View":
        extra = len(shape) - len(self.shape)
        strides = [stride * (n != 1) for n, stride in zip(self.shape, self.strides, strict=True)]
        axis = None if self.axis is None else self.axis + extra
        return self._replace(shape=shape, strides=(*[0] * extra, *strides), axis=axis)

    def permuted(self, *order: int | None) -> "View":
        """Reorder the dimensions. None adds one of size 1."""
        shape = tuple(1 if dim is None else self.shape[dim] for dim in order)
        strides = tuple(0 if dim is None else self.strides[dim] for dim in order)
        axis = order.index(self.axis) if self.axis is not None and self.axis in order else None
        return self._replace(shape=shape, strides=strides, axis=axis)

    def narrowed(self, dim: int, start: int, size: int) -> "View":
        shape = (*self.shape[:dim], size, *self.shape[dim + 1 :])
        return self._replace(shape=shape, offset=self.offset + start * self.strides[dim])

    @property
    def is_dense(self) -> bool:
        """Whether it is all of its buffer, in order."""
        size = 1
        for n, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if n != 1 and stride != size:
                return False
            size *= n
        return size == self.buffer.size and not self.lookup


Operand = View | float | None


def dense_like(x: View, axis: int | None) -> View:
    """Return a contiguous view of a new buffer, with the shape, dtype and level of `x`."""
    strides = tuple(math.prod(x.shape[dim + 1 :]) for dim in range(len(x.shape)))
    return View(Buffer(x.dtype, math.prod(x.shape), x.rows), x.shape, strides, 0, axis)


@dataclass(eq=False)
class Loop:
    """`out = formula(*inputs)` at each place of their common shape, or `combine(out, that)`."""

    out: View
    formula: str
    inputs: list[Operand]
    level: int
    dtype: torch.dtype
    """What it computes in."""
    combine: str = ""
    is_costly: bool = False


@dataclass(eq=False)
class Product:
    """`out = x @ weight`, both dense, for a shared weight."""

    out: View
    x: View
    weight: View
    level: int
    is_costly = True

    @property
    def inputs(self) -> list[View]:
        return [self.x, self.weight]


@dataclass(eq=False)
class Eager:
    """An operator that torch runs for all the rows at once, before the steps or after them."""

    op: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, object]
    results: list[View]
    inputs: list[View]
    is_costly = True


Statement = Loop | Product | Eager
DataKey = Buffer | Product | tuple[str, int]
"""What compiled code gets an address for: a buffer, a packed weight, or a role with a slot."""
Values = dict[DataKey, torch.Tensor]


def tangents_of(buffers: Iterable[Buffer]) -> int:
    """Return a bit for each result whose gradient any of the buffers follows from."""
    return reduce(or_, [x.tangents for x in buffers], 0)


def read_by(statement: Statement) -> list[Buffer]:
    views = [x for x in statement.inputs if isinstance(x, View)]
    indexed = [*views, *([] if isinstance(statement, Eager) else [statement.out])]
    return [x.buffer for x in views] + [x.lookup.view.buffer for x in indexed if x.lookup]
