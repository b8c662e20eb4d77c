"""The shapes of a batch of tensors, whose sizes may differ from call to call.

A size that all calls share is an `int`, and one that varies is an `Axis`. Dimensions are counted
from the end, so that they mean the same with or without a batch axis in front.

>>> shapes = Shapes(2, (size_of(ints([3, 1])), 4), torch.device("cpu"))
>>> shapes.varying, shapes.longest, shapes.packing.owners
((-2,), (3, 4), tensor([0, 0, 0, 1]))
"""

import math
import weakref
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treefold._ir.arrays import Ints, bounds, ints, owners, ranges
from treefold._torch.devices import moved, with_numbers


class Axis:
    """A number for each call. Equal ones are one object, which holds what is worked out of them."""

    def __init__(self, values: Any) -> None:
        self.values, self.key = values, (values.dtype.kind, values.tobytes())
        self.longest = values.max().item()
        self.packings: dict[Hashable, Any] = {}


Size = int | Axis
_axes: weakref.WeakValueDictionary[Hashable, Axis] = weakref.WeakValueDictionary()


def size_of(values: Any) -> Any:
    """An `Axis` of an array's numbers, or a plain number if they are all the same."""
    if not isinstance(values, np.ndarray):
        return values.item() if isinstance(values, np.generic) else values
    key = values.dtype.kind, values.tobytes()
    if (axis := _axes.get(key)) is not None:
        return axis
    if not len(values) or (values == values[0]).all():
        return values[0].item() if len(values) else 0
    return _axes.setdefault(key, Axis(values))


def values_of(size: Any) -> Any:
    """An array or a number, to compute with."""
    return size.values if type(size) is Axis else size


def on_device(array: Any, device: torch.device) -> Tensor:
    if torch.is_inference_mode_enabled():  # it is kept, and backward could not save it
        with torch.inference_mode(False):
            return on_device(array, device)
    return with_numbers(moved(torch.from_numpy(array), device), array)


class Packing:
    """How the cells of some varying axes lie in rows: call after call, each in row-major order."""

    def __init__(self, count: int, sizes: Sequence[Ints], device: torch.device) -> None:
        self._sizes, self._device = sizes, device
        self.counts: Ints = math.prod(sizes[1:], start=sizes[0]) if sizes else np.ones(count, int)
        self.starts = bounds(self.counts)
        self.total: int = self.starts.item(-1)

    @cached_property
    def owners(self) -> Tensor:
        """The call of each row."""
        return on_device(owners(self.counts), self._device)

    @cached_property
    def positions(self) -> list[Tensor]:
        """For each axis, where along it each row is."""
        rest, found = ranges(0, self.counts), []
        for size in self._sizes[:0:-1]:
            rest, position = np.divmod(rest, size.repeat(self.counts))
            found.append(position)
        return [on_device(x, self._device) for x in (rest, *reversed(found))]

    @cached_property
    def slots(self) -> Tensor:
        """Where each row is when all calls are padded to the longest."""
        return on_device(np.flatnonzero(self._real), self._device)

    @cached_property
    def gaps(self) -> Tensor:
        """The other places."""
        return on_device(np.flatnonzero(~self._real), self._device)

    @cached_property
    def sources(self) -> Tensor:
        """The row of each place, or for a gap some row."""
        return on_device(np.maximum(self._real.cumsum() - 1, 0), self._device)

    @cached_property
    def mask(self) -> Tensor:
        """`[calls, *longest]`, true where there is a row."""
        return on_device(self._real, self._device)

    @cached_property
    def _real(self) -> Any:
        real = np.ones(len(self.counts), np.bool_)
        for size in self._sizes:
            own = np.arange(size.max()) < size[:, None]
            real = real[..., None] & np.expand_dims(own, tuple(range(1, real.ndim)))
        return real


class Shapes:
    """The shape of one tensor in each of `count` calls."""

    def __init__(self, count: int, sizes: Sequence[Size], device: torch.device) -> None:
        self.count, self.sizes, self.device, self.rank = count, tuple(sizes), device, len(sizes)
        self.varying: tuple[int, ...] = ()
        self.axes: tuple[Axis, ...] = ()
        row: list[Any] = list(sizes)
        for dim, size in enumerate(sizes, -self.rank):
            if type(size) is Axis:
                self.varying, self.axes, row[dim] = (*self.varying, dim), (*self.axes, size), 1
        self.row: tuple[int, ...] = tuple(row)
        """The shape of one row, which has 1 for each varying axis."""

    @staticmethod
    def of(shapes: Any, device: torch.device) -> "Shapes":
        """From a matrix with a shape in each row."""
        return Shapes(len(shapes), [*map(size_of, ints(shapes).T.copy())], device)

    def with_sizes(self, sizes: Sequence[Size]) -> "Shapes":
        return Shapes(self.count, sizes, self.device)

    def replaced(self, dim: int, size: Size) -> "Shapes":
        sizes = list(self.sizes)
        sizes[dim] = size
        return self.with_sizes(sizes)

    def take(self, calls: Ints) -> "Shapes":
        sizes = [size_of(x.values[calls]) if type(x) is Axis else x for x in self.sizes]
        return Shapes(len(calls), sizes, self.device)

    def matrix(self) -> Ints:
        """A shape in each row."""
        matrix = np.empty((self.count, len(self.sizes)), np.int64)
        for dim, size in enumerate(self.sizes):
            matrix[:, dim] = values_of(size)
        return matrix

    @property
    def longest(self) -> tuple[int, ...]:
        return tuple([x.longest if isinstance(x, Axis) else x for x in self.sizes])

    @property
    def total(self) -> int:
        """The number of rows."""
        return self.packing.total if self.axes else self.count

    @cached_property
    def packing(self) -> Packing:
        known = self.axes[0].packings if self.axes else {}
        if (key := (self.device, *[x.key for x in self.axes[1:]])) not in known:
            known[key] = Packing(self.count, [x.values for x in self.axes], self.device)
        packing: Packing = known[key]
        return packing

    def mask(self, dims: Sequence[int]) -> Tensor:
        """For the padded tensor: true where these varying dimensions have not ended."""
        own = self.with_sizes([x if d in dims else 1 for d, x in enumerate(self.sizes, -self.rank)])
        return own.packing.mask.view(self.count, *own.longest)

    def cells(self) -> Tensor:
        """Where in the flattened padded tensor all the calls' numbers are, in order."""
        sizes = [np.broadcast_to(values_of(size), self.count) for size in self.sizes]
        return Packing(self.count, sizes, self.device).slots

    def position(self, dim: int) -> Tensor:
        """For the rows: where each number is along a dimension."""
        if dim in self.varying:
            return self._down(self.packing.positions[self.varying.index(dim)])
        shape = [1] * (self.rank + 1)
        shape[dim] = self.row[dim]
        return torch.arange(self.row[dim], device=self.device).view(shape)

    def spread(self, number: Any) -> Any:
        """For the rows: each call's own number. One that all share stays a number."""
        if not isinstance(number := values_of(number), np.ndarray):
            return number
        return self._down(on_device(number.repeat(self.packing.counts), self.device))

    def _down(self, x: Tensor) -> Tensor:
        return x.view(len(x), *[1] * self.rank)
