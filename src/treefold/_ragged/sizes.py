"""The shapes of a batch of tensors, whose sizes may differ from call to call.

A size that all calls share is an `int`, and one that varies is an `Axis`. Dimensions are counted
from the end, so that they mean the same with or without a batch axis in front.

>>> shapes = Shapes(2, (size_of(ints([3, 1])), 4), torch.device("cpu"))
>>> shapes.varying, shapes.longest, shapes.packing.owners
((-2,), (3, 4), tensor([0, 0, 0, 1]))
"""

import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treefold._device.transfers import HOST, moved, with_numbers
from treefold._ragged.arrays import Array, Bools, Ints, bounds, ints, owners, ranges
from treefold._ragged.forecast import from_sizes


class Axis:
    """A size that differs between calls. Equal axes are one object, and so share its cache."""

    def __init__(self, values: Any) -> None:
        self.values, self.key = values, (values.dtype.kind, values.tobytes())
        self.longest = values.max().item()
        self.packings: dict[Hashable, Any] = {}


Size = int | Axis
_axes: weakref.WeakValueDictionary[Hashable, Axis] = weakref.WeakValueDictionary()


def size_of(values: object) -> Any:
    """Return the `Axis` of an array's numbers, or a plain number if they are all the same."""
    if not isinstance(values, np.ndarray):
        return values.item() if isinstance(values, np.generic) else values
    key = values.dtype.kind, values.tobytes()
    if (axis := _axes.get(key)) is not None:
        return axis
    if key[1] == key[1][: values.itemsize] * len(values):  # by bytes, as 0.0 equals -0.0
        return values[0].item() if len(values) else 0
    return _axes.setdefault(key, Axis(values))


def values_of(size: object) -> Any:
    """Return the array of an `Axis`, or any other size as it is."""
    return size.values if type(size) is Axis else size


def on_device(array: Array, device: torch.device) -> Tensor:
    """Return an array as a tensor on a device, whose numbers can be read without a wait."""
    if torch.is_inference_mode_enabled():  # it is kept, and backward could not save it
        with torch.inference_mode(False):
            return on_device(array, device)
    x = torch.from_numpy(array)
    return x if device == HOST else with_numbers(moved(x, device), array)


class Packing:
    """How the cells of some varying axes lie in rows: call after call, each in row-major order."""

    def __init__(self, count: int, sizes: Sequence[Ints], device: torch.device) -> None:
        self._sizes, self._device = sizes, device
        self.counts: Ints = _counts(*sizes) if sizes else np.ones(count, int)
        self.starts = bounds(self.counts)
        self.total: int = self.starts.item(-1)

    @cached_property
    def owners(self) -> Tensor:
        """The call of each row."""
        if not self._sizes:
            return torch.arange(len(self.counts), device=self._device)
        return self._from_sizes(_owners)[0]

    @cached_property
    def positions(self) -> list[Tensor]:
        """For each axis, where along it each row is."""
        return self._from_sizes(_positions)

    @cached_property
    def padding(self) -> "Padding":
        """The indices that pad every call to the longest."""
        return Padding(*self._from_sizes(_padding))

    @cached_property
    def mask(self) -> Tensor:
        """`[calls, *longest]`, true where there is a row."""
        if not self._sizes:
            return torch.ones(len(self.counts), dtype=torch.bool, device=self._device)
        return self._from_sizes(_mask)[0]

    def _from_sizes(self, make: Callable[..., Sequence[Array]]) -> list[Tensor]:
        return from_sizes(make, self._device, *self._sizes)


class Padding(NamedTuple):
    """The indices that spread rows over a larger number of places, and gather them again."""

    slots: Tensor
    """The place of each row."""
    gaps: Tensor
    """The places that hold no row."""
    sources: Tensor
    """The row of each place, or for a gap some row."""


def _counts(*sizes: Ints) -> Ints:
    return math.prod(sizes[1:], start=sizes[0])


def _starts(*sizes: Ints) -> Ints:
    return bounds(_counts(*sizes))[:-1]


def _owners(*sizes: Ints) -> list[Ints]:
    return [owners(_counts(*sizes))]


def _positions(*sizes: Ints) -> list[Ints]:
    rest, found = ranges(0, counts := _counts(*sizes)), []
    for size in sizes[:0:-1]:
        rest, position = np.divmod(rest, size.repeat(counts))
        found.append(position)
    return [rest, *reversed(found)]


def _mask(*sizes: Ints) -> list[Bools]:
    sizes = np.broadcast_arrays(*sizes) if sizes[1:] else sizes
    real, *others = [np.arange(size.max()) < size[:, None] for size in sizes]
    for own in others:
        real = real[..., None] & np.expand_dims(own, tuple(range(1, real.ndim)))
    return [real]


def _slots(*sizes: Ints) -> list[Ints]:
    return [np.flatnonzero(_mask(*sizes)[0])]


def _padding(*sizes: Ints) -> list[Ints]:
    real = _mask(*sizes)[0].ravel()
    return [real.nonzero()[0], (~real).nonzero()[0], np.maximum(real.cumsum() - 1, 0)]


class _Repeated(NamedTuple):
    """Calls `function` on the first `arguments` sizes, and repeats its result for each row."""

    function: Callable[..., Array]
    arguments: int

    def __call__(self, *sizes: Ints) -> list[Array]:
        own, axes = sizes[: self.arguments], sizes[self.arguments :]
        return [self.function(*own).repeat(_counts(*axes) if axes else 1)]


class Shapes:
    """The shape of one tensor in each of `count` calls."""

    def __init__(self, count: int, sizes: Sequence[Size], device: torch.device) -> None:
        self.count, self.sizes, self.device, self.rank = count, tuple(sizes), device, len(sizes)
        self.varying: tuple[int, ...] = ()
        self.axes: tuple[Axis, ...] = ()
        self.row: tuple[int, ...] = self.sizes  # type: ignore[assignment]
        """The shape of one row, which has 1 for each varying axis."""
        if Axis in map(type, sizes):
            row: list[Any] = list(sizes)
            for dim, size in enumerate(sizes, -self.rank):
                if type(size) is Axis:
                    self.varying, self.axes, row[dim] = (*self.varying, dim), (*self.axes, size), 1
            self.row = tuple(row)

    @staticmethod
    def of(shapes: Ints | Sequence[Sequence[int]], device: torch.device) -> "Shapes":
        """Build them from a matrix that has one call's shape in each row."""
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
        """Return a matrix that has one call's shape in each row."""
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

    @property
    def numel(self) -> int:
        """The number of elements in all the calls."""
        return self.total * math.prod(self.row)

    @property
    def padded_numel(self) -> int:
        return self.count * math.prod(self.longest)

    @cached_property
    def packing(self) -> Packing:
        known = self.axes[0].packings if self.axes else {}
        if (key := (self.device, *[x.key for x in self.axes[1:]])) not in known:
            known[key] = Packing(self.count, [x.values for x in self.axes], self.device)
        packing: Packing = known[key]
        return packing

    def mask(self, dims: Sequence[int]) -> Tensor:
        """Return a mask for the padded form, false past the ends of these varying dimensions."""
        own = self.with_sizes([x if d in dims else 1 for d, x in enumerate(self.sizes, -self.rank)])
        return own.packing.mask.view(self.count, *own.longest)

    def cells(self) -> Tensor:
        """Return the index of each real number in the flattened padded form, in order."""
        return from_sizes(_slots, self.device, *map(values_of, self.sizes))[0]

    def position(self, dim: int) -> Tensor:
        """Return each number's index along a dimension, shaped to broadcast with the rows."""
        if dim in self.varying:
            return self._down(self.packing.positions[self.varying.index(dim)])
        shape = [1] * (self.rank + 1)
        shape[dim] = self.row[dim]
        return torch.arange(self.row[dim], device=self.device).view(shape)

    def spread(self, number: object) -> Any:
        """Repeat each call's number for each of its rows. One that all share stays a number."""
        is_own = isinstance(number := values_of(number), np.ndarray)
        return self.spread_by(np.asarray, number) if is_own else number

    def spread_by(self, function: Callable[..., Array], *sizes: object) -> Tensor:
        """Repeat `function(*sizes)` for each row of each call, by way of `from_sizes`."""
        make, given = _Repeated(function, len(sizes)), map(values_of, (*sizes, *self.axes))
        return self._down(from_sizes(make, self.device, *given)[0])  # type: ignore[arg-type]

    def first_rows(self, other: "Shapes") -> Tensor:
        """Return, for each row, where its call's rows start in a tensor of `other` shapes."""
        axes = other.axes
        return self.spread_by(_starts, *axes) if axes else self._down(self.packing.owners)

    def _down(self, x: Tensor) -> Tensor:
        return x.view(len(x), *[1] * self.rank)
