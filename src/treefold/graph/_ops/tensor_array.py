"""Lists of tensors that loops write and read, for one run."""

import dataclasses
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch

from treefold.graph._core.build import builds, make, static
from treefold.graph._core.convert import convert, integer, integers, operand
from treefold.graph._core.dims import (
    Dims,
    common,
    from_sizes,
    insert,
    is_known,
    merge,
    replace,
    show,
)
from treefold.graph._core.dtypes import OPAQUE, DType, as_dtype, int32
from treefold.graph._core.shapes import as_dims
from treefold.graph._core.tensor import Tensor
from treefold.graph.errors import UnimplementedError


@dataclass
class _Kind:
    """What all versions of an array share. Writes add to `element` as they are built."""

    dtype: DType
    grows: bool
    read_once: bool
    one_shape: bool
    element: Dims


class _Slots:
    """An array during a run. Autograd follows the tensors through it."""

    def __init__(self, kind: _Kind, size: int) -> None:
        from_sizes([size])
        self._kind, self._size, self._element = kind, size, kind.element
        self._written: dict[int, torch.Tensor | None] = {}  # None once it is read

    def size(self) -> int:
        return self._size

    def write(self, index: int, value: torch.Tensor) -> "_Slots":
        if self._kind.grows and index >= self._size:
            self._size = index + 1
        self._require_slot(index)
        if index in self._written:
            raise ValueError(f"slot {index} of a TensorArray is written twice, or after its read")
        if value.shape != self._element:
            merged = merge(self._element, value.shape)
            self._element = merged if self._kind.one_shape else self._element
        self._written[index] = value
        return self

    def scatter(self, indices: Iterable[int] | None, values: torch.Tensor) -> "_Slots":
        if self._kind.one_shape:
            self._element = merge(self._element, values.shape[1:])
        indices = range(len(values)) if indices is None else list(indices)
        merge((len(indices),), values.shape[:1])
        for index, value in zip(indices, values.unbind(), strict=True):
            self.write(index, value)
        return self

    def read(self, index: int) -> torch.Tensor:
        self._require_slot(index)
        if index not in self._written:
            if not is_known(self._element):
                raise ValueError(
                    f"slot {index} of a TensorArray is unwritten, and of unknown shape"
                )
            self._written[index] = self._zeros()
        if (value := self._written[index]) is None:
            raise ValueError(f"slot {index} is read twice, which needs clear_after_read=False")
        if self._kind.read_once:
            self._written[index] = None
        return value

    def gather(self, indices: Iterable[int] | None) -> torch.Tensor:
        values = list(map(self.read, range(self._size) if indices is None else indices))
        return torch.stack(values) if values else self._zeros(0)

    def concat(self) -> torch.Tensor:
        if self._size:
            return torch.cat(list(map(self.read, range(self._size))))
        self._element = replace(self._element, 0, (0,))
        return self._zeros()

    def detach(self) -> "_Slots":
        cut = copy(self)
        cut._written = {i: x if x is None else x.detach() for i, x in self._written.items()}
        return cut

    def _zeros(self, *leading: int) -> torch.Tensor:
        element: Any = self._element
        if not is_known(element):
            raise UnimplementedError(
                f"an empty TensorArray needs a known element_shape, not {show(element)}"
            )
        return torch.zeros((*leading, *element), dtype=self._kind.dtype._torch)

    def _require_slot(self, index: int) -> None:
        if not 0 <= index < self._size:
            raise IndexError(f"index {index} is out of range for a TensorArray of {self._size}")


class TensorArray:
    """Slots for tensors, each written once in a run.

    A write returns the array to use from then on.

    Args:
        dtype: The dtype of the elements.
        size: The number of slots.
        dynamic_size: Whether a write past the end adds slots.
        clear_after_read: Unless false, each slot can be read only once.
        infer_shape: Whether all elements must have one shape.
        element_shape: What is known of the elements' shape.

    Raises:
        UnimplementedError: In a run that stacks or joins no elements, if their shape is unknown.

    Examples:
        >>> tf.TensorArray(tf.int32, 2).write(0, 10).write(1, 20).stack().eval().tolist()
        [10, 20]
    """

    @builds
    def __init__(
        self,
        dtype: Any,
        size: Any,
        dynamic_size: bool | None = False,
        clear_after_read: bool | None = True,
        *,
        infer_shape: bool = True,
        element_shape: Any = None,
        name: str | None = None,
    ) -> None:
        self.dtype, size = as_dtype(dtype), integer(size)
        once = clear_after_read is not False
        self._kind = _Kind(
            self.dtype, bool(dynamic_size), once, infer_shape, as_dims(element_shape)
        )
        self._length = None if dynamic_size else static(size)
        self._flow = make("TensorArray", _Slots, [self._kind, size], OPAQUE, None, name)
        self.graph = self._flow.graph

    @builds
    def write(self, index: Any, value: Any, name: str | None = None) -> "TensorArray":
        """Write `value` to slot `index`, and return the array to use from then on."""
        x = self._value(value)
        return self._changed(_Slots.write, integer(index), x, x._dims, name)

    @builds
    def unstack(self, value: Any, name: str | None = None) -> "TensorArray":
        """Write a tensor's rows, from slot 0, and return the array to use from then on."""
        x = self._value(value)
        return self._changed(_Slots.scatter, None, x, replace(x._dims, 0, ()), name)

    @builds
    def scatter(self, indices: Any, value: Any, name: str | None = None) -> "TensorArray":
        """Write a tensor's rows to slots `indices`, and return the array to use from then on."""
        x = self._value(value)
        return self._changed(_Slots.scatter, integers(indices), x, replace(x._dims, 0, ()), name)

    @builds
    def read(self, index: Any, name: str | None = None) -> Tensor:
        """The element in slot `index`. An unwritten slot gives zeros, if its shape is known."""
        return self._read(_Slots.read, [integer(index)], self._kind.element, name)

    @builds
    def stack(self, name: str | None = None) -> Tensor:
        """All elements, stacked along a new first axis."""
        return self._read(_Slots.gather, [None], insert(self._kind.element, 0, self._length), name)

    @builds
    def gather(self, indices: Any, name: str | None = None) -> Tensor:
        """The elements in the slots `indices`, stacked along a new first axis."""
        known = static(indices := integers(indices))
        dims = insert(self._kind.element, 0, None if known is None else len(known))
        return self._read(_Slots.gather, [indices], dims, name)

    @builds
    def concat(self, name: str | None = None) -> Tensor:
        """The elements, joined along their first axis."""
        return self._read(_Slots.concat, [], replace(self._kind.element, 0, (None,)), name)

    @builds
    def size(self, name: str | None = None) -> Tensor:
        """The number of slots, as an `int32` scalar."""
        return make("TensorArraySize", _Slots.size, [self._flow], int32, (), name)

    def _value(self, value: Any) -> Tensor:
        return operand(convert(value, self.dtype), [self.dtype])

    def _changed(
        self, method: Callable[..., Any], where: Any, value: Tensor, element: Dims, name: str | None
    ) -> "TensorArray":
        merged = merge(self._kind.element, element)
        if self._kind.one_shape:
            self._kind.element = merged
        flow = make("TensorArrayWrite", method, [self._flow, where, value], OPAQUE, None, name)
        return self._with_flow(flow)

    def _read(
        self, method: Callable[..., Any], arguments: list[Any], dims: Dims, name: str | None
    ) -> Tensor:
        return make("TensorArrayRead", method, [self._flow, *arguments], self.dtype, dims, name)

    def _or(self, other: Any) -> "TensorArray":
        """An array of which only what it shares with the other is known."""
        if not isinstance(other, TensorArray) or other.dtype is not self.dtype:
            raise ValueError("the branches' TensorArrays differ in dtype")
        array, a, b = copy(self), self._kind, other._kind
        array._kind = a if a is b else dataclasses.replace(a, element=common(a.element, b.element))
        array._length = self._length if self._length == other._length else None
        return array

    def _with_flow(self, flow: Tensor) -> "TensorArray":
        array = copy(self)
        array._flow = flow
        return array
