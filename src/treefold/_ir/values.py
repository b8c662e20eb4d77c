"""The forms that a value takes outside the buffers.

A `Placeholder` is a tensor that stands for one, and a `Value` is its bare number and type. Numbers
and arrays that an example gives become tensors by the model's `Setting`.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treefold._device.transfers import moved
from treefold._ir.rows import RowType
from treefold._ragged.arrays import Ints, packed
from treefold._ragged.ragged import is_group
from treefold._torch.internals import without_function_modes

NUMERIC = (int, float, Tensor, np.ndarray, np.number, np.bool_)


class Value:
    """A value's type and number, such as in a weave's result."""

    __slots__ = ("row_type", "value")

    def __init__(self, row_type: RowType, value: int) -> None:
        self.row_type, self.value = row_type, value


class ValueGroup:
    """The numbers of the members of a `td.ragged` list."""

    __slots__ = ("member_type", "members")

    def __init__(self, member_type: RowType, members: Sequence[int]) -> None:
        self.member_type, self.members = member_type, members


class PackedList(list[Any]):
    """A list of integers, or of `Value`s of one type, that also has their numbers as an array."""

    __slots__ = ("numbers", "row_type")
    numbers: Ints
    row_type: RowType | None


def with_packed_lists(x: object) -> Any:
    """Pack the outer lists of a weave's result, since they may have an item for each node."""
    if type(x) is tuple:
        return tuple([y if type(y) is tuple else with_packed_lists(y) for y in x])
    if type(x) is dict:
        return {key: y if type(y) is dict else with_packed_lists(y) for key, y in x.items()}
    if type(x) is not list or (classes := set(map(type, x))) not in ({Value}, {int}):
        return x
    result = PackedList(x)
    if classes == {int}:
        result.numbers, result.row_type = np.array(x), None
        return result if result.numbers.dtype == np.int64 else x
    result.numbers, result.row_type = packed([y.value for y in x]), x[0].row_type
    return result if len({y.row_type for y in x}) == 1 else x


class ConstantRows(NamedTuple):
    """Constants of one type. Numbers stay in NumPy, so floats can take whatever dtype runs them."""

    values: Ints
    rows: Any
    """An array or a tensor. A list of tensors if they differ in sizes, but not in rank or dtype."""
    device: torch.device | None = None
    """As in their `RowType`. The rows may not be there yet."""


def of_many_sizes(types: Iterable[RowType]) -> set[RowType]:
    """Return the patterns that so many of these types have that they are best stored as one."""
    return {pattern for pattern, n in Counter(x.pattern for x in types).items() if n > 2}


class Setting(NamedTuple):
    """Where a model's values go, and the dtype that Python and NumPy floats take."""

    device: torch.device
    dtype: torch.dtype
    is_spread: bool = False
    """Whether some of its weights are on another device."""

    def tensor(self, value: object) -> Tensor:
        return moved(self.as_tensor(value), self.device)

    def as_tensor(self, value: object) -> Any:
        """Convert a number or array to a host tensor. A tensor or a list is returned as it is."""
        if isinstance(value, Tensor | list):
            return value
        array = np.array(value, dtype=np.int64 if isinstance(value, np.integer) else None)
        if array.dtype.kind not in "biufc" or (isinstance(value, int) and array.dtype.kind == "u"):
            raise TypeError(f"{value!r:.80} cannot be made a tensor; td.shared passes it as it is")
        x = torch.from_numpy(array)
        return x.to(self.dtype) if array.dtype.kind == "f" else x

    def away(self, device: torch.device) -> torch.device | None:
        """Return the device for a `RowType`, which is None if it is the model's own."""
        return None if device == self.device else device


class Placeholder(Tensor):
    """A tensor without numbers that stands for a value of one example, or for a group of them."""

    __slots__ = ("_value", "example", "row_type")
    example: Any
    row_type: RowType
    _value: int
    """Its number on the tape. Users' code may look for a `value` on any object."""
    member_type: RowType
    members: Sequence[int] = ()

    def _materialise(self) -> Tensor:
        raise NotImplementedError


def number_of(x: Value | Placeholder) -> int:
    """Return a value's number on the tape."""
    return x.value if isinstance(x, Value) else x._value


def materialise(x: object) -> Any:
    """Return a placeholder's real tensor, computing it if need be, or any other value as it is."""
    return x._materialise() if isinstance(x, Placeholder) else x


def is_list(x: object) -> bool:
    """Tell whether a value is a list, or a `td.ragged` group that counts as one."""
    return isinstance(x, list | ValueGroup) or (isinstance(x, Tensor) and is_group(x))


def members_of(x: Tensor | ValueGroup | list[object]) -> Sequence[object]:
    """Return the members of a value for which `is_list` holds."""
    if isinstance(x, Placeholder | ValueGroup):
        return [Value(x.member_type, value) for value in x.members]
    with without_function_modes():
        return x if isinstance(x, list) else x.unbind()


def changed_after_recording(tensor: Tensor) -> RuntimeError:
    return RuntimeError(
        f"a {RowType.of(tensor)} tensor was changed in place after it was passed to an operation, "
        "which runs later. Pass a clone, or make a new tensor instead of changing this one. "
        "Change a weight or a buffer between batches."
    )
