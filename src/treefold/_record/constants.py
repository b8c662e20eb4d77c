"""The numbers, arrays and real tensors that examples pass to operations.

Each gets a value's number on the tape at once, and they are stacked by type when steps are to run.
A tensor on the host is copied at once. One on a device, where that would launch a kernel, is
borrowed, and copied only if the example is about to write to it. So is one that needs a gradient.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from treefold._device.staged import device_of
from treefold._device.transfers import HOST, moved
from treefold._ir.rows import RowType
from treefold._ir.tape import Tape
from treefold._ir.values import ConstantRows, Setting, changed_after_recording, of_many_sizes
from treefold._ragged.arrays import Array, ints, packed, ranges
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
        """By value, the strides of each tensor that was not contiguous."""
        self._copied: set[int] = set()  # the values of the tensors that were copied at once
        # By type, and for tensors the device that they are on: the rows, by value.
        self._groups = defaultdict[tuple[RowType, torch.device | None], dict[int, Any]](dict)
        self._float = RowType((), setting.dtype)
        self._integers, self._floats = self._groups[_INTEGER, None], self._groups[self._float, None]
        # By their type's device: whole tensors, by the value of their first row.
        self._rows: defaultdict[torch.device | None, dict[int, Tensor]] = defaultdict(dict)
        self._from_tensors: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self.owned: set[int] = set()
        self.is_viewed: Callable[[int], bool] = lambda _: False
        """Whether a value has pending views, which would have to follow a change of its tensor."""
        self.example = 0
        """The index of the example that is giving constants."""
        self.tensors: dict[int, tuple[Tensor, int, int, int]] = {}
        """By id, negated if it was given as rows: each tensor, its version, its value, and the
        example that first gave it. A named tuple would take longer to make."""

    @contextmanager
    def placed(
        self, device: torch.device, stays: Callable[[Tensor], bool] | None
    ) -> Iterator[None]:
        """Open a block in which constants go to a device, except tensors that `stays` picks."""
        before = self._device, self._stays
        self._device, self._stays = self.setting.away(device), stays
        try:
            yield
        finally:
            self._device, self._stays = before

    def add(self, constant: object) -> tuple[RowType, int]:
        """Make a constant of a number, array or tensor, and return its type and value."""
        if self._device is None:
            if type(constant) is int and -(2**63) <= constant < 2**63:
                return _INTEGER, self.add_integer(constant)
            if type(constant) is float:
                return self._float, self.add_float(constant)
        with without_function_modes():
            if not isinstance(constant, Tensor):
                row_type = RowType.of(self.setting.as_tensor(constant)).on(self._device)
                return row_type, self._put(row_type, None, np.array(constant))
            return self.add_tensor(constant)

    def add_tensor(self, x: Tensor) -> tuple[RowType, int]:
        """Make a constant of a tensor, as `add` does. Function modes must be off."""
        device = self._device_for(x) if self._stays else self._device
        type = RowType(x.shape, x.dtype, device)
        value = self._add_tensor(id(x), x, self._groups[type, x.device], 1)
        _, given_version, _, _ = self.tensors[id(x)]
        self._from_tensors[value] = weakref.ref(x), given_version
        if not x.is_contiguous():
            self.strides[value] = x.stride()
        return type, value

    def add_owned(self, x: Tensor) -> tuple[RowType, int]:
        """Make a new constant of a tensor that a pending value stands for and may write to."""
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

    def add_exact(self, type: RowType, row: object) -> int:
        """Make a constant of this type from a number, or an array that nothing will change."""
        if type.dtype.is_floating_point and type.dtype is not self.setting.dtype:
            return self._put(type, HOST, torch.tensor(row, dtype=type.dtype, device=HOST))
        value = self._tape.add_constant()
        self._groups[type, None][value] = row
        return value

    def add_fresh(self, type: RowType, array: Array) -> int:
        """Make a constant of an array that nothing else holds, and whose size may be its own."""
        return self._put(type, HOST, torch.from_numpy(array))

    def add_rows(self, tensor: Tensor) -> tuple[RowType, range]:
        with without_function_modes():
            type, size = RowType.of_rows(tensor).on(self._device_for(tensor)), len(tensor)
            kept = self._rows[type.device]
            first = self._add_tensor(-id(tensor), tensor, kept, size) if size else 0
        return type, range(first, first + size)

    def _add_tensor(self, key: int, tensor: Tensor, kept: dict[int, Tensor], values: int) -> int:
        """Return a tensor's first value. Unless it is in `kept` and unchanged, add it there."""
        now = version(tensor)
        if known := self.tensors.get(key):
            _, before, value, _ = known
            if before != now and self._must_not_change(value):
                raise changed_after_recording(tensor)
            if before == now and value in kept:
                # The version misses writes through NumPy, so a host tensor must be compared.
                was_copied = value in self._copied
                if not was_copied or (tensor.is_cpu and torch.equal(tensor, kept[value])):
                    return value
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

    def copy_borrowed(self, storage: UntypedStorage) -> None:
        """Copy the tensors over this memory that were not copied when they were given."""
        borrowed = self._borrowed.pop(storage.data_ptr(), ()) if self._borrowed else ()
        for kept, value, key in borrowed:
            if value in kept:
                with without_function_modes(), TRAINING.entered():
                    kept[value] = kept[value].clone()
                self.tensors.pop(key, None)

    def release(self, storage: UntypedStorage) -> list[int]:
        """Let some memory change. Return the values that were given from it since it last did."""
        self.copy_borrowed(storage)
        new = list(takewhile(self._last_sorted.__lt__, reversed(self._from_tensors)))
        self._last_sorted = max(new, default=self._last_sorted)
        with without_function_modes():
            for value in new:
                ref, _ = self._from_tensors[value]
                if (x := ref()) is not None:
                    self._by_memory.setdefault(x.untyped_storage(), []).append(value)
        values = self._by_memory.pop(storage, [])
        for value in values:
            ref, _ = self._from_tensors[value]
            self._from_tensors[value] = ref, -1  # which is no tensor's version
            self.tensors.pop(id(ref()), None)
        return values

    def _must_not_change(self, value: int) -> bool:
        """Tell whether a write to a value's tensor would change what recorded calls see."""
        return value not in self._copied or self.is_viewed(value)

    def _put(self, type: RowType, device: torch.device | None, row: object) -> int:
        value = self._tape.add_constant()
        self._groups[type, device][value] = row
        return value

    def restore(self, value: int, row: Any, device: torch.device | None) -> RowType:
        """Put back a constant from a `ConstantRows`, under its own number."""
        place = row.device if isinstance(row, Tensor) else None
        type = RowType.of(row if place else self.setting.as_tensor(np.asarray(row))).on(device)
        self._groups[type, place][value] = row
        return type

    def find(self, value: int, on_host: bool = False) -> Tensor | None:
        """Return a constant's tensor, or None if the value is not held here."""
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
        """Tell whether a value was given as a real tensor, and not as a number or array."""
        return value in self._from_tensors

    def origin(self, value: int) -> Tensor | None:
        """Return the real tensor that a value was given as, if it is alive and unchanged."""
        ref, before = self._from_tensors.get(value, (None, 0))
        x = ref() if ref else None
        return x if x is not None and version(x) == before else None

    def remove(self, value: int) -> None:
        for group in self._groups.values():
            group.pop(value, None)

    def take_back(self, first: int) -> None:
        """Let the tensors from this value on change freely, since no call uses them."""
        while self.tensors:
            _, _, value, _ = next(reversed(self.tensors.values()))
            if value < first:
                break
            self.tensors.popitem()

    def changed(self) -> Iterator[tuple[Tensor, int]]:
        """Yield each tensor that was written to too early, and the example that gave it."""
        for tensor, before, value, example in self.tensors.values():
            if version(tensor) != before and self._must_not_change(value):
                yield tensor, example

    def drain(self, lists: bool = False) -> list[ConstantRows]:
        """Hand over all constants, stacked by type. With `lists`, those of many sizes are not."""
        groups, loose = [], defaultdict[tuple[RowType, torch.device], dict[int, Tensor]](dict)
        many = of_many_sizes(t for (t, d), x in self._groups.items() if d and x) if lists else ()
        with TRAINING.entered():
            for (type, place), group in self._groups.items():
                if place and type.pattern in many:
                    loose[type.pattern, place] |= group
                    group.clear()
                for part in filter(None, _by_origin(group) if place else [group]):
                    items = list(part.values())
                    rows = torch.stack(items) if place else _array(type, items)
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
        self._groups = defaultdict(dict, {key: x for key, x in self._groups.items() if not key[1]})
        for held in (self._rows, self.tensors, self._borrowed, self._copied):
            held.clear()
        return groups

    def forget(self) -> None:
        """Drop all that is known by value, since the values have been renumbered."""
        for values in (self._from_tensors, self.owned, self.strides, self._by_memory):
            values.clear()
        self._last_sorted = -1


def _unborrowed(tensors: list[Tensor]) -> list[Tensor]:
    """Copy the borrowed tensors in a list, with one kernel for all that need no gradient."""
    tensors = [x.clone() if x.requires_grad else x for x in tensors]
    if not (borrowed := [x for x in tensors if not (x.is_cpu or x.requires_grad)]):
        return tensors
    parts = torch.cat([x.flatten() for x in borrowed]).split([x.numel() for x in borrowed])
    copies = {id(x): part.view(x.shape) for x, part in zip(borrowed, parts, strict=True)}
    return [copies.get(id(x), x) for x in tensors]


def _by_origin(group: dict[int, Tensor]) -> list[dict[int, Tensor]]:
    """Group tensors by their base, or one that only discarded calls use would get zero grads."""
    parts: dict[object, dict[int, Tensor]] = {}
    for value, x in group.items():
        origin = id(view_base(x)) if x.requires_grad else None
        parts.setdefault((origin, x.shape[1:], x.dtype, x.device, x.layout), {})[value] = x
    return list(parts.values())


def _array(type: RowType, rows: list[object]) -> Array:
    if not type.dtype.is_floating_point:
        return np.array(rows, str(type.dtype).removeprefix("torch."))
    array = np.array(rows)
    return array if array.dtype.kind == "f" else array.astype(float)
