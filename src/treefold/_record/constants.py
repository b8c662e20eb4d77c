"""The numbers, arrays and real tensors that examples pass to operations.

Each gets a value's number on the tape at once, and they are stacked by type when steps are to run.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treefold._ir.arrays import ints, packed, ranges
from treefold._ir.signature import RowType
from treefold._ir.tape import Tape
from treefold._ir.values import ConstantRows, Setting, changed_after_recording, of_many_sizes
from treefold._torch.internals import version, view_base, without_function_modes
from treefold._torch.mode import TRAINING

_INTEGER = RowType((), torch.int64)


class Constants:
    """The constants on a tape that the executor does not have yet."""

    def __init__(self, tape: Tape, setting: Setting) -> None:
        self._tape, self.setting = tape, setting
        self._host = Setting(torch.device("cpu"), setting.dtype)
        self._groups: dict[tuple[RowType, torch.device | None], dict[int, Any]] = {}
        self._integers = self._groups[_INTEGER, None] = {}
        self._rows: dict[int, Tensor] = {}  # whole tensors, by the value of their first row
        self._from_tensors: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self.owned: set[int] = set()
        self.guarded: set[int] = set()
        """Values whose tensors must not change, as something else would have to follow."""
        self.is_viewed: Callable[[int], bool] = self.guarded.__contains__
        self.example = 0
        """The index of the example that is giving constants."""
        self._float = RowType((), setting.dtype)
        self._floats = self._groups.setdefault((self._float, None), {})
        self.tensors: dict[int, tuple[Tensor, int, int, int]] = {}
        """Each tensor by id: itself, its version, its value, and the example that first gave it.
        One that was given as rows has its id negated."""

    def add(self, constant: Any) -> tuple[RowType, int]:
        if type(constant) is int and -(2**63) <= constant < 2**63:
            return _INTEGER, self.add_integer(constant)
        if type(constant) is float:
            return self._float, self.add_float(constant)
        with without_function_modes():
            if not isinstance(constant, Tensor):
                return self._put(RowType.of(self._host.tensor(constant)), None, np.array(constant))
            return self.add_tensor(constant)

    def add_tensor(self, x: Tensor) -> tuple[RowType, int]:
        """Function modes must be off."""
        key = RowType(x.shape, x.dtype), x.device
        group = self._groups.get(key) or self._groups.setdefault(key, {})
        value = self._add_tensor(id(x), x, group, 1)
        self._from_tensors[value] = weakref.ref(x), self.tensors[id(x)][1]
        return key[0], value

    def add_owned(self, x: Tensor) -> tuple[RowType, int]:
        """A new value for a tensor that a pending value stands for, and so may be written to."""
        with without_function_modes():
            self.tensors.pop(id(x), None)
            row_type, value = self.add_tensor(x)
        self.owned.add(value)
        return row_type, value

    def add_integer(self, number: int) -> int:
        value = self._tape.values
        self._tape.values, self._integers[value] = value + 1, number
        return value

    def add_float(self, number: float) -> int:
        value = self._tape.add_constant()
        self._floats[value] = number
        return value

    def add_exact(self, type: RowType, row: Any) -> int:
        """A number, or an array that nothing else will change, as a value of this type."""
        if type.dtype.is_floating_point and type.dtype is not self.setting.dtype:
            return self._put(type, self._host.device, torch.tensor(row, dtype=type.dtype))[1]
        value, group = self._tape.add_constant(), self._groups.get((type, None))
        if group is None:
            group = self._groups[type, None] = {}
        group[value] = row
        return value

    def add_fresh(self, type: RowType, array: Any) -> int:
        """An array that nothing else holds, and whose size may be its own."""
        return self._put(type, self._host.device, torch.from_numpy(array))[1]

    def add_rows(self, tensor: Tensor) -> tuple[RowType, range]:
        with without_function_modes():
            type, size = RowType.of_rows(tensor), len(tensor)
            first = self._add_tensor(-id(tensor), tensor, self._rows, size) if size else 0
        return type, range(first, first + size)

    def _add_tensor(self, key: int, tensor: Tensor, kept: dict[int, Tensor], values: int) -> int:
        known = self.tensors.get(key)
        if known and known[1] != version(tensor):
            if self._must_not_change(tensor, known[2]):
                raise changed_after_recording(tensor)
            known = None
        # The version misses writes through NumPy, so a reused buffer must be copied and compared.
        if known and known[2] in kept and (tensor.requires_grad or _same(tensor, kept[known[2]])):
            return known[2]
        value = self._tape.add_constant(values)
        kept[value] = tensor if tensor.requires_grad else tensor.clone()
        self.tensors[key] = tensor, version(tensor), value, self.example
        return value

    def _must_not_change(self, tensor: Tensor, value: int) -> bool:
        """Any other has been copied, so the calls that use it see what they would in a loop."""
        return tensor.requires_grad or value in self.guarded or self.is_viewed(value)

    def _put(self, type: RowType, device: torch.device | None, row: Any) -> tuple[RowType, int]:
        value = self._tape.add_constant()
        self._groups.setdefault((type, device), {})[value] = row
        return type, value

    def restore(self, value: int, row: Any) -> RowType:
        """Put back a constant from a `ConstantRows`, under its own number."""
        device = row.device if isinstance(row, Tensor) else None
        type = RowType.of(row if device else self._host.tensor(np.asarray(row)))
        self._groups.setdefault((type, device), {})[value] = row
        return type

    def find(self, value: int) -> Tensor | None:
        for (type, _), group in self._groups.items():
            if value in group:
                return self.setting.tensor(group[value]).to(type.dtype)
        for first, rows in self._rows.items():
            if first <= value < first + len(rows):
                return self.setting.tensor(rows[value - first])
        return None

    def is_tensor(self, value: int) -> bool:
        """Whether this value was given as a real tensor, and not as a number or array."""
        return value in self._from_tensors

    def origin(self, value: int) -> Tensor | None:
        """The real tensor that a value was given as, if it is alive and unchanged."""
        ref, before = self._from_tensors.get(value, (None, 0))
        x = ref() if ref else None
        return x if x is not None and version(x) == before else None

    def remove(self, value: int) -> None:
        for group in self._groups.values():
            group.pop(value, None)

    def take_back(self, first: int) -> None:
        """No call uses the tensors from this value on, so they are free to change."""
        while self.tensors and next(reversed(self.tensors.values()))[2] >= first:
            self.tensors.popitem()

    def changed(self) -> tuple[Tensor, int] | None:
        """A tensor that was written to since it was given, and the example that gave it."""
        for tensor, before, value, example in self.tensors.values():
            if version(tensor) != before and self._must_not_change(tensor, value):
                return tensor, example
        return None

    def drain(self, lists: bool = False) -> list[ConstantRows]:
        """With `lists`, tensors of many sizes are not stacked."""
        groups, loose = [], defaultdict[Any, dict[int, Any]](dict)
        many = of_many_sizes(t for (t, d), x in self._groups.items() if d and x) if lists else ()
        for (type, device), group in self._groups.items():
            if device and type.pattern in many:
                loose[type.pattern, device] |= group
                group.clear()
            for part in _by_origin(group) if device else [group]:
                if part:
                    groups.append(
                        ConstantRows(packed(list(part)), _stack(type, device, [*part.values()]))
                    )
            group.clear()
        for pairs in [sorted(group.items()) for group in loose.values() if group]:
            groups.append(ConstantRows(packed([x for x, _ in pairs]), [x for _, x in pairs]))
        self._groups = {key: group for key, group in self._groups.items() if not key[1]}
        for part in _by_origin(self._rows) if self._rows else ():
            values = ranges(ints(list(part)), ints(list(map(len, part.values()))))
            with TRAINING.entered():
                groups.append(ConstantRows(values, torch.cat(list(part.values()))))
        for held in (self._rows, self.tensors):
            held.clear()
        return groups

    def forget(self) -> None:
        """Values have been renumbered."""
        for values in (self._from_tensors, self.owned, self.guarded):
            values.clear()


def _same(tensor: Tensor, copy: Tensor) -> bool:
    return (not tensor.is_cpu and not tensor.is_inference()) or torch.equal(tensor, copy)


def _by_origin(group: dict[int, Tensor]) -> list[dict[int, Tensor]]:
    """Part tensors that need a gradient, or one that only discarded calls use would get zeros."""
    parts: dict[object, dict[int, Tensor]] = {}
    for value, x in group.items():
        origin = id(view_base(x)) if x.requires_grad else None
        parts.setdefault((origin, x.shape[1:], x.dtype, x.device), {})[value] = x
    return list(parts.values())


def _stack(type: RowType, device: torch.device | None, rows: Sequence[Any]) -> Any:
    if device is None:
        if not type.dtype.is_floating_point:
            return np.array(rows, str(type.dtype).removeprefix("torch."))
        array = np.array(rows)
        return array if array.dtype.kind == "f" else array.astype(float)
    with TRAINING.entered():
        return torch.stack(list(rows))
