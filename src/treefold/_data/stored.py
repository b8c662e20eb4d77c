"""Weaves in a file: a few long arrays, and JSON that says what is where. Loading runs no code."""

import dataclasses
import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterable
from enum import Enum
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treefold._autobatch.callee import Outcome
from treefold._autobatch.constants import Group
from treefold._autobatch.pending import Stored, StoredGroup
from treefold._autobatch.spec import Whole
from treefold._autobatch.structure import Keyed, join, split_any
from treefold._autobatch.weave import Derived, Name, Portable, Precision, TorchName, Weave
from treefold._autobatch.weights import Recipe
from treefold._engine.mode import Mode
from treefold._engine.ragged import Ragged
from treefold._engine.signature import RowType, Slot
from treefold._engine.tape import Calls
from treefold._files import load_tensors, save_tensors

_FORMAT, _VERSION = "treefold weave file", 1
_FIELDS = ["_calls", "_signatures", "_constants", "_weights", "_flags", "_result", "_precision"]
# The format's own words, which stay as they are when classes move or are renamed.
_TUPLES: dict[str, Any] = {
    "tuple": tuple,
    "list": list,
    "size": torch.Size,
    "calls": Calls,
    "group": Group,
    "keyed": Keyed,
    "mode": Mode,
    "outcome": Outcome,
    "precision": Precision,
    "recipe": Recipe,
    "slot": Slot,
}
_OBJECTS: dict[str, tuple[Any, list[str]]] = {
    "stored": (Stored, ["row_type", "value"]),
    "members": (StoredGroup, ["member_type", "members"]),
    "type": (RowType, ["shape", "dtype"]),
    "whole": (Whole, ["value"]),
    "derived": (Derived, ["recipe"]),
    "range": (range, ["start", "stop", "step"]),
    "slice": (slice, ["start", "stop", "step"]),
    "complex": (complex, ["real", "imag"]),
    "device": (torch.device, ["type", "index"]),
    "weave": (Weave, _FIELDS),
}
_TAGS = {kind: tag for tag, kind in _TUPLES.items()} | {x[0]: tag for tag, x in _OBJECTS.items()}
_TORCH_CONSTANTS = torch.dtype | torch.layout | torch.memory_format


def save_weaves(weaves: Iterable[Weave], path: str | os.PathLike[str]) -> None:
    """Write weaves to a safetensors file. If that fails, an earlier file stays as it was."""
    writer, roots = _Writer(), []
    for index, weave in enumerate(weaves):
        try:
            if not isinstance(weave, Weave):
                raise TypeError(f"expected a weave from model.weave, not {weave!r:.60}")
            roots.append(writer.encode(weave))
        except Exception as error:
            error.add_note(f"  weave:     {index} (counting from 0)")
            raise
    text = json.dumps({"shared": writer.shared, "weaves": roots}, separators=(",", ":"))
    tensors = {name: torch.cat(parts) for name, parts in writer.pools.items()}
    if "complex128" in tensors:  # which safetensors has no name for
        tensors["complex128"] = tensors["complex128"].view(torch.float64)
    tensors["index"] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    save_tensors(Path(path), tensors, _FORMAT, _VERSION)


def load_weaves(path: str | os.PathLike[str]) -> list[Weave]:
    """Read what `save_weaves` wrote. Classes in the weaves' results must be imported already."""
    tensors = load_tensors(Path(path), _FORMAT, _VERSION)
    if "complex128" in tensors:
        tensors["complex128"] = tensors["complex128"].view(torch.complex128)
    index, reader = json.loads(tensors["index"].numpy().tobytes()), _Reader(tensors)
    try:
        for item in index["shared"]:
            reader.shared.append(reader.decode(item))
        weaves: list[Weave] = list(map(reader.decode, index["weaves"]))
    except LookupError as error:
        raise ValueError(
            f"{path} needs {error.args[0]}, which this program does not have"
        ) from None
    for weave in weaves:
        weave._file = os.fspath(path)
    return weaves


class _Writer:
    def __init__(self) -> None:
        self.pools: dict[str, list[Tensor]] = defaultdict(list)
        self.shared: list[Any] = []
        """Signatures and types, which many weaves have in common."""
        self._places: dict[Any, int] = {}
        self._filled: dict[str, int] = defaultdict(int)

    def encode(self, x: Any) -> Any:
        if type(x) not in (Portable, RowType):
            return self._encode(x)
        if x not in self._places:
            self.shared.append(self._encode(x))
            self._places[x] = len(self.shared) - 1
        return ["shared", self._places[x]]

    def _encode(self, x: Any) -> Any:
        kind = type(x)
        if x is None or kind in (bool, int, float, str):
            return x
        if tag := _TAGS.get(kind):
            items = x if tag in _TUPLES else [getattr(x, name) for name in _OBJECTS[tag][1]]
            return [tag, *map(self.encode, items)]
        match x:
            case Portable():
                return ["signature", *map(self.encode, x.parts)]
            case Name():
                return ["name", *x.__reduce__()[1]]
            case TorchName() if path := torch.overrides.resolve_name(x.function):
                return ["function", path]
            case Tensor():
                return ["tensor", *self._pooled(x)]
            case np.ndarray() | np.generic() if x.dtype.kind in "biufc":
                tag = "array" if isinstance(x, np.ndarray) else "scalar"
                return [tag, *self._pooled(torch.from_numpy(np.array(x)))]
            case type() if x in _TAGS or x is Ragged:
                return ["kind", _TAGS.get(x, "ragged")]
            case type() if _is_container(x):
                return ["class", x.__module__, x.__qualname__]
            case Enum():
                return ["enum", kind.__module__, kind.__qualname__, x.name]
        if x is ... or isinstance(x, _TORCH_CONSTANTS):
            return ["constant", str(x).removeprefix("torch.")]
        if parts := split_any(x):
            return ["container", *map(self.encode, (parts[0], *parts[1]))]
        raise TypeError(
            f"a {kind.__name__} in a weave cannot be saved. "
            "Use numbers, strings, arrays, tuples, lists, dicts and dataclasses."
        )

    def _pooled(self, x: Tensor) -> list[Any]:
        pool = str(x.dtype).removeprefix("torch.")
        self.pools[pool].append(x.detach().cpu().flatten())
        self._filled[pool] += x.numel()
        return [pool, self._filled[pool] - x.numel(), *x.shape]


class _Reader:
    def __init__(self, pools: dict[str, Tensor]) -> None:
        self._pools = pools
        self.shared: list[Any] = []

    def decode(self, x: Any) -> Any:
        if not isinstance(x, list):
            return x
        tag, *items = x
        if tag == "shared":
            return self.shared[items[0]]
        items = list(map(self.decode, items))
        if tag in _TUPLES:
            return join(_TUPLES[tag], items)
        if tag in _OBJECTS:
            return _OBJECTS[tag][0](*items)
        match tag, *items:
            case "signature", *parts:
                return Portable(*parts)
            case "name", text:
                return Name(text)
            case "function", path:
                return TorchName.from_path(path)
            case (("tensor" | "array" | "scalar"), pool, start, *shape):
                found = self._pools[pool][start : start + torch.Size(shape).numel()].view(shape)
                array = found.clone() if tag == "tensor" else found.numpy()
                return array[()] if tag == "scalar" else array
            case "kind", name:
                return (_TUPLES | {"slice": slice, "ragged": Ragged})[name]
            case "class", module, name if _is_container(kind := _imported(module, name)):
                return kind
            case "enum", module, name, member if issubclass(kind := _imported(module, name), Enum):
                return kind[member]
            case "constant", name if name == "Ellipsis" or isinstance(
                vars(torch)[name], _TORCH_CONSTANTS
            ):
                return vars(torch).get(name, ...)
            case "container", kind, *members:
                return join(kind, members)
        raise LookupError(x)


def _is_container(kind: Any) -> bool:
    return isinstance(kind, type) and (
        issubclass(kind, tuple | dict) or dataclasses.is_dataclass(kind)
    )


def _imported(module: str, name: str) -> Any:
    found = reduce(lambda x, part: getattr(x, part, None), name.split("."), sys.modules.get(module))
    if found is None:
        raise LookupError(f"the class {module}.{name}")
    return found
