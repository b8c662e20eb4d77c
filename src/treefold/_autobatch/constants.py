"""Numbers, arrays and tensors that an example passes to operations."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treefold._engine.arrays import Ints, ints
from treefold._engine.internals import version, view_base
from treefold._engine.mode import TRAINING
from treefold._engine.signature import RowType
from treefold._engine.tape import Tape

NUMERIC = (int, float, Tensor, np.ndarray, np.number, np.bool_)
_INTEGER = RowType((), torch.int64)


class Setting(NamedTuple):
    """Where values go, and the dtype that Python and NumPy floats take."""

    device: torch.device
    dtype: torch.dtype

    def tensor(self, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value.to(self.device)
        array = np.array(value, dtype=np.int64 if isinstance(value, np.integer) else None)
        if array.dtype.kind not in "biufc" or (isinstance(value, int) and array.dtype.kind == "u"):
            raise TypeError(f"{value!r:.80} cannot be made a tensor; td.shared passes it as it is")
        dtype = self.dtype if array.dtype.kind == "f" else None
        return torch.from_numpy(array).to(self.device, dtype)


def type_of(tensor: Tensor) -> RowType:
    return RowType(tensor.shape, tensor.dtype)


class Group(NamedTuple):
    """Constants of one type. Numbers stay in NumPy, so floats can take whatever dtype runs them."""

    values: Ints
    rows: np.ndarray[Any, Any] | Tensor


class Constants:
    """The constants on a tape that the executor does not have yet."""

    def __init__(self, tape: Tape, setting: Setting) -> None:
        self._tape, self._setting = tape, setting
        self._host = Setting(torch.device("cpu"), setting.dtype)
        self._groups: dict[tuple[RowType, torch.device | None], dict[int, Any]] = {}
        self._integers = self._groups[_INTEGER, None] = {}
        self.example = 0
        """The index of the example that is giving constants."""
        self._float = RowType((), setting.dtype)
        self.tensors: dict[int, tuple[Tensor, int, int, int]] = {}
        """Each tensor by id: itself, its version, its value, and the example that first gave it."""

    def add(self, constant: Any) -> tuple[RowType, int]:
        if type(constant) is int and -(2**63) <= constant < 2**63:
            value = self._tape.add_constant()
            self._integers[value] = constant
            return _INTEGER, value
        if isinstance(constant, Tensor):
            return self._add_tensor(constant)
        if type(constant) is float:
            return self._put(self._float, None, constant)
        return self._put(type_of(self._host.tensor(constant)), None, np.array(constant))

    def _add_tensor(self, tensor: Tensor) -> tuple[RowType, int]:
        known = self.tensors.get(id(tensor))
        if known and known[1] != version(tensor):
            raise changed_after_recording(tensor)
        # The version misses writes through NumPy, so a reused buffer must be copied and compared.
        if known and (tensor.requires_grad or self._same(tensor, known[2])):
            return type_of(tensor), known[2]
        kept = tensor if tensor.requires_grad else tensor.clone()
        type, value = self._put(type_of(tensor), tensor.device, kept)
        self.tensors[id(tensor)] = tensor, version(tensor), value, self.example
        return type, value

    def _same(self, tensor: Tensor, value: int) -> bool:
        on_host = tensor.device.type == "cpu"
        kept = self._groups[type_of(tensor), tensor.device][value]
        return (not on_host and not tensor.is_inference()) or torch.equal(tensor, kept)

    def _put(self, type: RowType, device: torch.device | None, row: Any) -> tuple[RowType, int]:
        value = self._tape.add_constant()
        self._groups.setdefault((type, device), {})[value] = row
        return type, value

    def restore(self, value: int, row: Any) -> RowType:
        """Put back a constant from a `Group`, under its own number."""
        device = row.device if isinstance(row, Tensor) else None
        type = type_of(row if device else self._host.tensor(np.asarray(row)))
        self._groups.setdefault((type, device), {})[value] = row
        return type

    def find(self, value: int) -> Tensor | None:
        for (type, _), group in self._groups.items():
            if value in group:
                return self._setting.tensor(group[value]).to(type.dtype)
        return None

    def remove(self, value: int) -> None:
        for group in self._groups.values():
            group.pop(value, None)

    def changed(self) -> tuple[Tensor, int] | None:
        """A tensor that was written to since it was given, and the example that gave it."""
        for tensor, before, _, example in self.tensors.values():
            if version(tensor) != before:
                return tensor, example
        return None

    def drain(self) -> list[Group]:
        groups = []
        for (type, device), group in self._groups.items():
            for part in _by_origin(group) if device else [group]:
                if part:
                    groups.append(Group(ints(list(part)), _stack(type, device, [*part.values()])))
            group.clear()
        self.tensors.clear()
        return groups


def _by_origin(group: dict[int, Tensor]) -> list[dict[int, Tensor]]:
    """Part tensors that need a gradient, or one that only discarded calls use would get zeros."""
    parts: dict[int | None, dict[int, Tensor]] = {}
    for value, row in group.items():
        parts.setdefault(id(view_base(row)) if row.requires_grad else None, {})[value] = row
    return list(parts.values())


def _stack(type: RowType, device: torch.device | None, rows: Sequence[Any]) -> Any:
    if device is None:
        return np.array(rows, dtype=np.int64 if type == _INTEGER else None)
    with TRAINING.entered():
        return torch.stack(list(rows))


def changed_after_recording(tensor: Tensor) -> RuntimeError:
    return RuntimeError(
        f"a {type_of(tensor)} tensor was changed in place after it was passed to an operation, "
        "which runs later. Pass a clone, or make a new tensor instead of changing this one."
    )
