"""Read version 1 of the weave file. This module is frozen: it describes files that exist.

The file has one array for each dtype, and JSON in the array `index`. Its "weaves" has an item for
each weave, and "shared" those that many have in common. An item is a JSON scalar, or a list of a
tag and further items. `_Reader.decode` has every tag. Loading imports nothing and runs no code.

Version 1 wrote a structure as a type, a slot, a shared value or a tuple of a kind and structures.
"""

import dataclasses
import json
import sys
from enum import Enum
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from treefold._ir.containers import Keyed, join
from treefold._ir.outcome import Outcome
from treefold._ir.rows import RowType, Slot
from treefold._ir.structure import Container, Static, Structure
from treefold._ir.tape import Calls
from treefold._ir.values import ConstantRows, Value, ValueGroup
from treefold._ragged.ragged import Ragged
from treefold._record.weights import Recipe
from treefold._torch.mode import Mode
from treefold._weave.names import Derived, Name, NamedSignature, TorchName, interned
from treefold._weave.weave import Precision, Weave

_TORCH_CONSTANTS = torch.dtype | torch.layout | torch.memory_format
_KINDS = {"tuple": tuple, "list": list, "size": torch.Size, "slice": slice, "ragged": Ragged}


def structure(old: Any) -> Structure:
    if type(old) is tuple:
        return Container(old[0], tuple(map(structure, old[1:])))
    if type(old) is RowType:
        return Slot(old)
    return old if isinstance(old, Slot | Static) else Static(None)


def signature(name: Any, label: Any, arguments: Any, outcome: Any, mode: Any) -> NamedSignature:
    return interned(name, label, structure(arguments), outcome, mode)


def outcome(results: Any, overwrites: Any, views: Any, same: bool, method: str) -> Outcome:
    return Outcome(structure(results), overwrites, views, same, method)


def recipe(function: Any, arguments: Any, mode: Mode, result: int) -> Recipe:
    return Recipe(function, structure(arguments), mode, result)


def read(arrays: dict[str, Tensor]) -> list[Weave]:
    """Raises a `LookupError` for a class or function that this program does not have."""
    if "complex128" in arrays:  # which safetensors has no name for
        arrays["complex128"] = arrays["complex128"].view(torch.complex128)
    index, reader = json.loads(arrays["index"].numpy().tobytes()), _Reader(arrays)
    for item in index["shared"]:
        reader.shared.append(reader.decode(item))
    return list(map(reader.decode, index["weaves"]))


class _Reader:
    def __init__(self, arrays: dict[str, Tensor]) -> None:
        self._arrays = arrays
        self.shared: list[Any] = []

    def decode(self, x: Any) -> Any:
        if not isinstance(x, list):
            return x
        if x[0] == "shared":
            return self.shared[x[1]]
        match x[0], *map(self.decode, x[1:]):
            case "stored", type, value:
                return Value(type, value)
            case (("tuple" | "list" | "size") as kind, *items):
                return _KINDS[kind](items)
            case (("tensor" | "array" | "scalar") as tag, dtype, start, *shape):
                found = self._arrays[dtype][start : start + torch.Size(shape).numel()].view(shape)
                array = found.clone() if tag == "tensor" else found.numpy()
                return array[()] if tag == "scalar" else array
            case "weave", calls, signatures, constants, weights, flags, result, precision:
                return Weave(calls, signatures, constants, weights, flags, result, precision)
            case "calls", table, operands, lengths, values:
                return Calls(table, operands, lengths, values)
            case "group", values, rows, *device:
                return ConstantRows(values, rows, *device)
            case "members", type, members:
                return ValueGroup(type, members)
            case "precision", dtype, autocast:
                return Precision(dtype, autocast)
            case "signature", *parts:
                return signature(*parts)
            case "outcome", *parts:
                return outcome(*parts)
            case "recipe", *parts:
                return recipe(*parts)
            case "derived", how:
                return Derived(how)
            case "mode", grad, inference, autocast:
                return Mode(grad, inference, autocast)
            case "type", shape, dtype, *device:
                return RowType(shape, dtype, *device)
            case "slot", type, list_index:
                return Slot(type, list_index)
            case "whole", value:
                return Static(value)
            case "name", text:
                return Name(text)
            case "function", path:
                return TorchName.from_path(path)
            case "kind", name:
                return _KINDS[name]
            case "keyed", container, keys:
                return Keyed(container, keys)
            case "container", kind, *members:
                return join(kind, members)
            case "class", module, name if is_container(kind := _imported(module, name)):
                return kind
            case "enum", module, name, member if issubclass(kind := _imported(module, name), Enum):
                return kind[member]
            case "range", start, stop, step:
                return range(start, stop, step)
            case "slice", start, stop, step:
                return slice(start, stop, step)
            case "complex", real, imaginary:
                return complex(real, imaginary)
            case "device", type, index:
                return torch.device(type, index)
            case "constant", "Ellipsis":
                return ...
            case "constant", name if isinstance(vars(torch)[name], _TORCH_CONSTANTS):
                return vars(torch)[name]
        raise LookupError(x)


def is_container(kind: Any) -> bool:
    return isinstance(kind, type) and (
        issubclass(kind, tuple | dict) or dataclasses.is_dataclass(kind)
    )


def _imported(module: str, name: str) -> Any:
    found = reduce(lambda x, part: getattr(x, part, None), name.split("."), sys.modules.get(module))
    if found is None:
        raise LookupError(f"the class {module}.{name}")
    return found
