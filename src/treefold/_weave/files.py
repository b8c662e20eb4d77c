"""Save weaves to a file and load them. `format` describes the format.

Later versions are read in the same way. Version 2 has signatures that version 1 could not: those
whose method is "trace", and those that turn a tensor of any length into a list or back, or move one
to another device. A "type" or "group" that is away from the model's device has that device last.

Version 3 adds JSON in the array `reads`. Its "states" are lists of the fields of a `Checksum`, and its
"weaves" has the place there of each weave's own. A file is written in the first version that fits.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterable
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treefold._files import load_tensors, save_tensors
from treefold._ir.containers import Keyed, split_any
from treefold._ir.outcome import TRACE, Outcome
from treefold._ir.rows import RowType, Slot
from treefold._ir.structure import Container, Static
from treefold._ir.tape import Calls
from treefold._ir.values import ConstantRows, PackedList, Value, ValueGroup, with_packed_lists
from treefold._ops.moves import MOVE
from treefold._ops.regrouping import RAGGED_ROWS, STACK, UNBIND
from treefold._ragged.ragged import Ragged
from treefold._record.weights import Recipe
from treefold._torch.mode import Mode
from treefold._weave import format
from treefold._weave.names import Derived, Name, NamedSignature, TorchName
from treefold._weave.reads import Checksum, Checksums
from treefold._weave.weave import Precision, Weave, unstorable

_FORMAT, _VERSION = "treefold weave file", 3
_BUILT_IN = {x._target.label for x in (MOVE, RAGGED_ROWS, STACK, UNBIND)}
_ARRAYS = "bool", "int", "uint", "float", "bfloat", "complex"
_KINDS = {tuple: "tuple", list: "list", torch.Size: "size", slice: "slice", Ragged: "ragged"}
# For each class, its tag and the attributes that the format has, whatever else the class may hold.
_RECORDS: dict[type, tuple[str, str]] = {
    Weave: ("weave", "_calls _signatures _constants _weights _flags _result _precision"),
    Calls: ("calls", "table operands lengths values"),
    ConstantRows: ("group", "values rows"),
    Value: ("stored", "row_type value"),
    ValueGroup: ("members", "member_type members"),
    Precision: ("precision", "dtype autocast"),
    NamedSignature: ("signature", "name label arguments outcome mode"),
    Outcome: ("outcome", "results overwrites views same method"),
    Recipe: ("recipe", "function structure mode result"),
    Derived: ("derived", "recipe"),
    Mode: ("mode", "grad inference autocast"),
    RowType: ("type", "shape dtype"),
    Slot: ("slot", "type list_index"),
    Static: ("whole", "value"),
    Keyed: ("keyed", "container keys"),
    range: ("range", "start stop step"),
    slice: ("slice", "start stop step"),
    complex: ("complex", "real imag"),
    torch.device: ("device", "type index"),
}


def save_weaves(weaves: Iterable[Weave], path: str | os.PathLike[str]) -> None:
    """Write weaves to a safetensors file. If that fails, an earlier file stays as it was.

    Args:
        weaves: What `model.weave` gave.
        path: The file, whose folder must exist.

    Raises:
        TypeError: If an item is no weave, or its result holds an object that cannot be stored.

    Examples:
        >>> model = td.autobatch(td.batched(lambda x: 2 * x, name="double"))
        >>> td.save_weaves([model.weave(3)], "train.safetensors")
        >>> model(td.load_weaves("train.safetensors"))
        tensor([6])
    """
    writer, roots, places = _Writer(), [], []
    states: dict[int, tuple[int, Checksums]] = {}
    for index, weave in enumerate(weaves):
        try:
            if not isinstance(weave, Weave):
                raise TypeError(f"expected a weave from model.weave, not {weave!r:.60}")
            if weave._obstacle:
                raise TypeError(unstorable(weave))
            roots.append(writer.encode(weave))
            places.append(states.setdefault(id(weave._reads), (len(states), weave._reads))[0])
        except Exception as error:
            error.add_note(f"  weave:     {index} (counting from 0)")
            raise
    tensors = {name: torch.cat(parts) for name, parts in writer.arrays.items()}
    if "complex128" in tensors:  # which safetensors has no name for
        tensors["complex128"] = tensors["complex128"].view(torch.float64)
    tensors["index"] = _as_json({"shared": writer.shared, "weaves": roots})
    if any(reads := [x for _, x in states.values()]):
        tensors["reads"], writer.version = _as_json({"states": reads, "weaves": places}), 3
    save_tensors(Path(path), tensors, _FORMAT, writer.version)


def load_weaves(path: str | os.PathLike[str]) -> list[Weave]:
    """Read what `save_weaves` wrote. Classes in the weaves' results must be imported already.

    Args:
        path: The file.

    Returns:
        The weaves, in their order.

    Raises:
        ValueError: If the file is damaged, of another kind, or from a later release.

    Examples:
        >>> model = td.autobatch(td.batched(lambda x: 2 * x, name="double"))
        >>> td.save_weaves([model.weave(3)], "train.safetensors")
        >>> model(td.load_weaves("train.safetensors"))
        tensor([6])
    """
    arrays = load_tensors(Path(path), _FORMAT, _VERSION)
    if "index" not in arrays:
        raise ValueError(f"{path} is damaged: it has no index")
    try:
        weaves = format.read(arrays)
    except LookupError as error:
        if type(error) is KeyError and str(error.args[0]).startswith(_ARRAYS):
            raise ValueError(f"{path} is damaged: it has no array {error}") from None
        raise ValueError(
            f"{path} needs {error.args[0]}, which this program does not have"
        ) from None
    for weave in weaves:
        weave._file, weave._result = os.fspath(path), with_packed_lists(weave._result)
    if "reads" in arrays:
        found = json.loads(arrays["reads"].numpy().tobytes())
        states = [tuple(map(Checksum._make, state)) for state in found["states"]]
        for weave, place in zip(weaves, found["weaves"], strict=True):
            weave._reads = states[place]
    return weaves


def _as_json(x: object) -> Tensor:
    text = json.dumps(x, separators=(",", ":"))
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


class _Writer:
    def __init__(self) -> None:
        self.arrays: dict[str, list[Tensor]] = defaultdict(list)
        self.shared: list[Any] = []
        """Signatures and types, which many weaves have in common."""
        self.version = 1
        self._places: dict[Any, int] = {}
        self._filled: dict[str, int] = defaultdict(int)

    def encode(self, x: Any) -> Any:
        if type(x) not in (NamedSignature, RowType):
            return self._encode(x)
        if x not in self._places:
            if type(x) is NamedSignature and (x.outcome.method == TRACE or x.label in _BUILT_IN):
                self.version = 2
            self.shared.append(self._encode(x))
            self._places[x] = len(self.shared) - 1
        return ["shared", self._places[x]]

    def _encode(self, x: Any) -> Any:
        if type(x) is Slot and x.list_index < 0:
            return self.encode(x.type)
        kind = list if type(x) is PackedList else type(x)
        if x is None or kind in (bool, int, float, str):
            return x
        if kind in _RECORDS:
            tag, fields = _RECORDS[kind]
            if isinstance(x, RowType | ConstantRows) and x.device:
                self.version, fields = 2, f"{fields} device"
            return [tag, *[self.encode(getattr(x, name)) for name in fields.split()]]
        if kind in (tuple, list, torch.Size):
            return [_KINDS[kind], *map(self.encode, x)]
        match x:
            case Container():
                return ["tuple", *map(self.encode, (x.kind, *x.items))]
            case Name():
                return ["name", *x.__reduce__()[1]]
            case TorchName() if path := torch.overrides.resolve_name(x.function):
                return ["function", path]
            case Tensor():
                return ["tensor", *self._appended(x)]
            case np.ndarray() | np.generic() if x.dtype.kind in "biufc":
                tag = "array" if isinstance(x, np.ndarray) else "scalar"
                return [tag, *self._appended(torch.from_numpy(np.array(x)))]
            case type() if x in _KINDS:
                return ["kind", _KINDS[x]]
            case type() if format.is_container(x):
                return ["class", x.__module__, x.__qualname__]
            case Enum():
                return ["enum", kind.__module__, kind.__qualname__, x.name]
        if x is ... or isinstance(x, torch.dtype | torch.layout | torch.memory_format):
            return ["constant", str(x).removeprefix("torch.")]
        if parts := split_any(x):
            return ["container", *map(self.encode, (parts[0], *parts[1]))]
        raise TypeError(
            f"a {kind.__name__} in a weave cannot be saved. "
            "Use numbers, strings, arrays, tuples, lists, dicts and dataclasses."
        )

    def _appended(self, x: Tensor) -> list[Any]:
        dtype = str(x.dtype).removeprefix("torch.")
        self.arrays[dtype].append(x.detach().cpu().flatten())
        self._filled[dtype] += x.numel()
        return [dtype, self._filled[dtype] - x.numel(), *x.shape]
