"""The numbers, arrays and real tensors that examples pass to operations.

Each gets a value's number on the tape at once, and they are stacked by type when steps are to run.
A tensor on the host is copied at once. One on a device, where that would launch a kernel, is
borrowed, and copied only if the example is about to write to it. So is one that needs a gradient.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from treefold._device.staged import device_of
from treefold._device.transfers import moved
from treefold._ir.rows import RowType
from treefold._ir.tape import Tape
from treefold._ir.values import ConstantRows, Setting, changed_after_recording, of_many_sizes
from treefold._ragged.arrays import ints, packed, ranges
from treefold._torch.host import HOST
from treefold._torch.internals import version, view_base, without_function_modes
from treefold._torch.mode import TRAINING

_INTEGER = RowType((), torch.int64)


class Constants:
    """The constants on a tape that the executor does not have yet."""

    def __init__(self, tape: Tape, setting: Setting) -> None:
        self._tape, self.setting = tape, setting
        self._device: torch.device | None = None
        self._stays: Callable[[Tensor], bool] | None = None
        # By the address of some memory: the groups that hold tensors over it, with their values
        # and their keys in `tensors`.
        self._borrowed: dict[int, list[tuple[dict[int, Tensor], int, int]]] = {}
        self._by_memory = weakref.WeakKeyDictionary[UntypedStorage, list[int]]()
        self._last_sorted = -1  # of the values in `_from_tensors`, the last that `_by_memory` has
        self.strides: dict[int, tuple[int, ...]] = {}
        """Those of each tensor that was not contiguous."""
        self._copied: set[int] = set()
        self._groups: dict[tuple[RowType, torch.device | None], dict[int, Any]] = {}
        self._integers = self._groups[_INTEGER, None] = {}
        # By their type's device: whole tensors, by the value of their first row.
        self._rows: defaultdict[torch.device | None, dict[int, Tensor]] = defaultdict(dict)
        self._from_tensors: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self.owned: set[int] = set()
        self.is_viewed: Callable[[int], bool] = lambda _: False
        """Whether a value has pending views, which would have to follow a change of its tensor."""
        self.example = 0
        """The index of the example that is giving constants."""
        self._float = RowType((), setting.dtype)
        self._floats = self._groups.setdefault((self._float, None), {})
        self.tensors: dict[int, tuple[Tensor, int, int, int]] = {}
        """Each tensor by id: itself, its version, its value, and the example that first gave it.
        One that was given as rows has its id negated."""

    @contextmanager
    def placed(
        self, device: torch.device, stays: Callable[[Tensor], bool] | None
    ) -> Iterator[None]:
        """A block in which constants go to this device, but for tensors that `stays` picks."""
        before = self._device, self._stays
        self._device, self._stays = self.setting.away(device), stays
        try:
            yield
        finally:
            self._device, self._stays = before

    def add(self, constant: Any) -> tuple[RowType, int]:
        if self._device is None:
            if type(constant) is int and -(2**63) <= constant < 2**63:
                return _INTEGER, self.add_integer(constant)
            if type(constant) is float:
                return self._float, self.add_float(constant)
        with without_function_modes():
            if not isinstance(constant, Tensor):
                row_type = RowType.of(self.setting.as_tensor(constant)).on(self._device)
                return self._put(row_type, None, np.array(constant))
            return self.add_tensor(constant)

    def add_tensor(self, x: Tensor) -> tuple[RowType, int]:
        """Function modes must be off."""
        device = self._device_for(x) if self._stays else self._device
        key = RowType(x.shape, x.dtype, device), x.device
        group = self._groups.get(key)
        group = self._groups.setdefault(key, {}) if group is None else group
        value = self._add_tensor(id(x), x, group, 1)
        self._from_tensors[value] = weakref.ref(x), self.tensors[id(x)][1]
        if not x.is_contiguous():
            self.strides[value] = x.stride()
        return key[0], value

    def add_owned(self, x: Tensor) -> tuple[RowType, int]:
        """A new value for a tensor that a pending value stands for, and so may be written to."""
        with without_function_modes(), self.placed(device_of(x), None):
            self.tensors.pop(id(x), None)
            row_type, value = self.add_tensor(x)
        self.owned.add(value)
        return row_type, value

    def _device_for(self, x: Tensor) -> torch.device | None:
        return self.setting.away(device_of(x)) if self._stays and self._stays(x) else self._device

    def add_integer(self, number: int) -> int:
        value = self._tape.values
        self._tape.values, self._integers[value] = value + 1, number
        return value

    def add_float(self, number: float) -> int:
        value = self._tape.values
        self._tape.values, self._floats[value] = value + 1, number
        return value

    def add_exact(self, type: RowType, row: Any) -> int:
        """A number, or an array that nothing else will change, as a value of this type."""
        if type.dtype.is_floating_point and type.dtype is not self.setting.dtype:
            return self._put(type, HOST, torch.tensor(row, dtype=type.dtype, device=HOST))[1]
        value, group = self._tape.add_constant(), self._groups.get((type, None))
        if group is None:
            group = self._groups[type, None] = {}
        group[value] = row
        return value

    def add_fresh(self, type: RowType, array: Any) -> int:
        """An array that nothing else holds, and whose size may be its own."""
        return self._put(type, HOST, torch.from_numpy(array))[1]

    def add_rows(self, tensor: Tensor) -> tuple[RowType, range]:
        with without_function_modes():
            type, size = RowType.of_rows(tensor).on(self._device_for(tensor)), len(tensor)
            kept = self._rows[type.device]
            first = self._add_tensor(-id(tensor), tensor, kept, size) if size else 0
        return type, range(first, first + size)

    def _add_tensor(self, key: int, tensor: Tensor, kept: dict[int, Tensor], values: int) -> int:
        known, now = self.tensors.get(key), version(tensor)
        if known and known[1] != now:
            if self._must_not_change(known[2]):
                raise changed_after_recording(tensor)
            known = None
        if known and known[2] in kept and self._is_same(tensor, kept[known[2]], known[2]):
            return known[2]
        if tensor.layout != torch.strided or tensor.is_meta:  # raise now, in its own example
            moved(torch.stack([tensor]), self.setting.device)
        value = self._tape.values
        self._tape.values += values
        if tensor.is_cpu and not tensor.requires_grad:
            kept[value] = tensor.clone()
            self._copied.add(value)
        else:
            kept[value], address = tensor, tensor.untyped_storage().data_ptr()
            self._borrowed.setdefault(address, []).append((kept, value, key))
        self.tensors[key] = tensor, now, value, self.example
        return value

    def _is_same(self, tensor: Tensor, kept: Tensor, value: int) -> bool:
        """The version misses writes through NumPy, so a host tensor must be compared."""
        return value not in self._copied or (tensor.is_cpu and torch.equal(tensor, kept))

    def copy_borrowed(self, storage: UntypedStorage) -> None:
        """Copy the tensors over this memory that were not copied when they were given."""
        for kept, value, key in (
            self._borrowed.pop(storage.data_ptr(), ()) if self._borrowed else ()
        ):
            if value in kept:
                with without_function_modes(), TRAINING.entered():
                    kept[value] = kept[value].clone()
                self.tensors.pop(key, None)

    def release(self, storage: UntypedStorage) -> list[int]:
        """Let some memory change. Returns the values that were given from it since it last did."""
        self.copy_borrowed(storage)
        new = list(takewhile(self._last_sorted.__lt__, reversed(self._from_tensors)))
        self._last_sorted = max(new, default=self._last_sorted)
        with without_function_modes():
            for value in new:
                if (x := self._from_tensors[value][0]()) is not None:
                    self._by_memory.setdefault(x.untyped_storage(), []).append(value)
        values = self._by_memory.pop(storage, [])
        for value in values:
            ref = self._from_tensors[value][0]
            self._from_tensors[value] = ref, -1  # which is no tensor's version
            self.tensors.pop(id(ref()), None)
        return values

    def _must_not_change(self, value: int) -> bool:
        """Any other has been copied, so the calls that use it see what they would in a loop."""
        return value not in self._copied or self.is_viewed(value)

    def _put(self, type: RowType, device: torch.device | None, row: Any) -> tuple[RowType, int]:
        value = self._tape.add_constant()
        self._groups.setdefault((type, device), {})[value] = row
        return type, value

    def restore(self, value: int, row: Any, device: torch.device | None) -> RowType:
        """Put back a constant from a `ConstantRows`, under its own number."""
        place = row.device if isinstance(row, Tensor) else None
        type = RowType.of(row if place else self.setting.as_tensor(np.asarray(row))).on(device)
        self._groups.setdefault((type, place), {})[value] = row
        return type

    def find(self, value: int, on_host: bool = False) -> Tensor | None:
        home = self.setting.device
        for (type, _), group in self._groups.items():
            if value in group:
                x = self.setting.as_tensor(group[value]).to(type.dtype)
                return moved(x, HOST if on_host else type.device or home)
        for device, kept in self._rows.items():
            for first, rows in kept.items():
                if first <= value < first + len(rows):
                    return moved(rows[value - first], HOST if on_host else device or home)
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

    def changed(self) -> Iterator[tuple[Tensor, int]]:
        """Each tensor that was written to since it was given, and the example that gave it."""
        for tensor, before, value, example in self.tensors.values():
            if version(tensor) != before and self._must_not_change(value):
                yield tensor, example

    def drain(self, lists: bool = False) -> list[ConstantRows]:
        """With `lists`, tensors of many sizes are not stacked."""
        groups, loose = [], defaultdict[Any, dict[int, Any]](dict)
        many = of_many_sizes(t for (t, d), x in self._groups.items() if d and x) if lists else ()
        with TRAINING.entered():
            for (type, place), group in self._groups.items():
                if place and type.pattern in many:
                    loose[type.pattern, place] |= group
                    group.clear()
                for part in filter(None, _by_origin(group) if place else [group]):
                    rows = _stack(type, place, [*part.values()])
                    groups.append(ConstantRows(packed(list(part)), rows, type.device))
                group.clear()
            for (type, _), group in loose.items():
                if values := sorted(group):
                    tensors = _unborrowed([group[value] for value in values])
                    groups.append(ConstantRows(packed(values), tensors, type.device))
            for device, kept in self._rows.items():
                for part in _by_origin(kept):
                    members = ranges(ints(list(part)), ints(list(map(len, part.values()))))
                    groups.append(ConstantRows(members, torch.cat(list(part.values())), device))
        self._groups = {key: group for key, group in self._groups.items() if not key[1]}
        for held in (self._rows, self.tensors, self._borrowed, self._copied):
            held.clear()
        return groups

    def forget(self) -> None:
        """Values have been renumbered."""
        for values in (self._from_tensors, self.owned, self.strides, self._by_memory):
            values.clear()
        self._last_sorted = -1


def _unborrowed(tensors: list[Tensor]) -> list[Tensor]:
    """Tensors of many sizes, with one copy for all that were borrowed and need no gradient."""
    tensors = [x.clone() if x.requires_grad else x for x in tensors]
    if not (borrowed := [x for x in tensors if not (x.is_cpu or x.requires_grad)]):
        return tensors
    parts = torch.cat([x.flatten() for x in borrowed]).split([x.numel() for x in borrowed])
    copies = {id(x): part.view(x.shape) for x, part in zip(borrowed, parts, strict=True)}
    return [copies.get(id(x), x) for x in tensors]


def _by_origin(group: dict[int, Tensor]) -> list[dict[int, Tensor]]:
    """Part tensors that need a gradient, or one that only discarded calls use would get zeros."""
    parts: dict[object, dict[int, Tensor]] = {}
    for value, x in group.items():
        origin = id(view_base(x)) if x.requires_grad else None
        parts.setdefault((origin, x.shape[1:], x.dtype, x.device, x.layout), {})[value] = x
    return list(parts.values())


def _stack(type: RowType, device: torch.device | None, rows: Sequence[Any]) -> Any:
    if device is None:
        if not type.dtype.is_floating_point:
            return np.array(rows, str(type.dtype).removeprefix("torch."))
        array = np.array(rows)
        return array if array.dtype.kind == "f" else array.astype(float)
    return torch.stack(list(rows))
