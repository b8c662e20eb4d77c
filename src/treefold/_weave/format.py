"""Turn the parts of a weave into plain items and back, for weave files and for pickles.

An item is a JSON scalar, or a list of a tag and further items. No item names a class of treefold's,
so classes may move freely. Stored items must decode for ever, so a tag never changes its meaning.
In a pickle, an item may also be any object but a list, which stands for itself.
A structure is written as a type, a slot, a static value, or a tuple of a shell and structures.
"""

import json
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from treefold._ir.containers import Keyed, join, leaves, split_any
from treefold._ir.outcome import Outcome
from treefold._ir.rows import RowType, Slot
from treefold._ir.structure import Container, Static, Structure, is_plain
from treefold._ir.tape import Calls
from treefold._ir.values import ConstantRows, PackedList, Value, ValueGroup
from treefold._ragged.arrays import Ints
from treefold._ragged.ragged import Ragged
from treefold._record.weights import Recipe
from treefold._torch.mode import Mode
from treefold._weave.names import Derived, Name, NamedSignature, TorchName, interned

VERSION = 3
Tags = Mapping[str, Callable[..., object]]
"""For each tag, the function that makes its value from the decoded items that follow it."""
Common = NamedSignature | RowType | Derived
"""What many weaves have in common, and is therefore stored once."""

_SCALARS = frozenset([type(None), bool, int, float, str])
_TORCH_CONSTANTS = torch.dtype | torch.layout | torch.memory_format
_SHELLS = {tuple: "tuple", list: "list", torch.Size: "size", slice: "slice", Ragged: "ragged"}
# For each class, its tag and the attributes that the format has, whatever else the class may hold.
_RECORDS: dict[type, tuple[str, ...]] = {
    Calls: ("calls", "table", "operands", "lengths", "values"),
    ConstantRows: ("group", "values", "rows", "device"),
    Value: ("stored", "row_type", "value"),
    ValueGroup: ("members", "member_type", "members"),
    NamedSignature: ("signature", "name", "label", "arguments", "outcome", "mode"),
    Outcome: ("outcome", "results", "overwrites", "views", "same", "method"),
    Recipe: ("recipe", "function", "structure", "mode", "result"),
    Derived: ("derived", "recipe"),
    Mode: ("mode", "grad", "inference", "autocast"),
    RowType: ("type", "shape", "dtype", "device"),
    Slot: ("slot", "type", "list_index"),
    Static: ("whole", "value"),
    Keyed: ("keyed", "container", "keys"),
    range: ("range", "start", "stop", "step"),
    slice: ("slice", "start", "stop", "step"),
    complex: ("complex", "real", "imag"),
    torch.device: ("device", "type", "index"),
}


def _structure(x: object) -> Structure:
    if type(x) is tuple:
        return Container(x[0], tuple(map(_structure, x[1:])))
    if type(x) is RowType:
        return Slot(x)
    return x if isinstance(x, Slot | Static) else Static(None)


def _constant(name: str) -> object:
    if name != "Ellipsis" and not isinstance(vars(torch).get(name), _TORCH_CONSTANTS):
        raise LookupError(f"torch.{name}")
    return vars(torch).get(name, ...)


TAGS: Tags = {record[0]: cls for cls, record in _RECORDS.items()} | {
    "signature": lambda name, label, x, *rest: interned(name, label, _structure(x), *rest),
    "outcome": lambda results, *rest: Outcome(_structure(results), *rest),
    "recipe": lambda function, x, *rest: Recipe(function, _structure(x), *rest),
    "tuple": lambda *items: items,
    "list": lambda *items: list(items),
    "size": lambda *items: torch.Size(items),
    "container": lambda cls, *items: join(cls, items),
    "kind": {name: cls for cls, name in _SHELLS.items()}.__getitem__,
    "name": Name,
    "function": TorchName.from_path,
    "constant": _constant,
}


def decode(item: Any, tags: Tags, done: dict[int, object]) -> Any:
    """Return the value of a tagged list. `done` has the values of lists met before, by id."""
    if (key := id(item)) not in done:
        tag, *parts = item
        if list in map(type, parts):
            parts = [decode(x, tags, done) if type(x) is list else x for x in parts]
        done[key] = tags[tag](*parts)
    return done[key]


def as_json(x: object) -> str:
    return json.dumps(x, separators=(",", ":"))


class Writer(ABC):
    """Encodes values as items. A subclass decides on what files and pickles keep differently."""

    def __init__(self) -> None:
        # A result may hold one container many times, at every depth.
        self._containers: dict[int, tuple[object, object]] = {}

    def encode(self, x: Any) -> object:
        """Return the item for a value."""
        if (cls := type(x)) in _SCALARS:
            return x
        if cls is NamedSignature or cls is RowType or cls is Derived:
            return self._shared(x)
        if cls in _RECORDS:
            return self._shared(x.type) if cls is Slot and x.list_index < 0 else self._record(x)
        if cls is tuple or cls is list or cls is torch.Size:
            return self._container(x, _SHELLS[cls], x)
        if cls is np.ndarray:  # early, as every weave has several
            return self._other(x)
        if cls is PackedList:
            return self._packed(x)
        if cls is Container:
            return ["tuple", *map(self.encode, (x.shell, *x.items))]
        if cls is Name:
            return ["name", *x.__reduce__()[1]]  # which refuses a name that is ambiguous
        if cls is TorchName and (path := torch.overrides.resolve_name(x.function)):
            return ["function", path]
        if isinstance(x, type) and x in _SHELLS:
            return ["kind", _SHELLS[x]]
        if x is ... or isinstance(x, _TORCH_CONSTANTS):
            return ["constant", str(x).removeprefix("torch.")]
        if parts := split_any(x):
            return self._container(x, "container", (parts[0], *parts[1]))
        return self._other(x)

    def _record(self, x: object) -> object:
        tag, *fields = _RECORDS[type(x)]
        return [tag, *[self.encode(getattr(x, name)) for name in fields]]

    def _container(self, x: object, tag: str, members: Sequence[object]) -> object:
        if id(x) not in self._containers:
            self._containers[id(x)] = x, [tag, *map(self.encode, members)]
        return self._containers[id(x)][1]

    def _packed(self, x: PackedList) -> object:
        return self._container(x, "list", x)

    @abstractmethod
    def _shared(self, x: Common) -> object:
        """Encode a value so that it is stored once for all weaves."""

    @abstractmethod
    def _other(self, x: object) -> object:
        """Encode a tensor, an array, a class or any other object."""


# Pickle writes an object only once, so all weaves give it the same item for a common value.
_items: weakref.WeakKeyDictionary[Common, object] = weakref.WeakKeyDictionary()
_decoded: weakref.WeakValueDictionary[Hashable, Common] = weakref.WeakValueDictionary()


class PickleWriter(Writer):
    """Leaves tensors, arrays and the user's own objects in the items, for pickle to write."""

    def _packed(self, x: PackedList) -> object:
        return ["packed", self.encode(x.row_type), x.numbers]

    def _shared(self, x: Common) -> object:
        if (item := _items.get(x)) is None:
            writer = _JsonWriter()
            item = _items[x] = ["json", as_json(writer.encode(x)), tuple(writer.objects)]
        return item

    def _other(self, x: object) -> object:
        return x


class _JsonWriter(Writer):
    """Encodes a common value for a pickle. What JSON cannot hold goes to `objects`."""

    def __init__(self) -> None:
        super().__init__()
        self.objects: list[object] = []

    def _shared(self, x: Common) -> object:
        return self._record(x)

    def _record(self, x: object) -> object:
        # Calls share a step only if such an argument is one object, and pickle keeps it so.
        if type(x) is Static and not is_plain(x.value) and not _has_names(x.value):
            return ["whole", self._other(x.value)]
        return super()._record(x)

    def _other(self, x: object) -> object:
        if type(x) is TorchName:
            return ["callable", self._other(x.function)]
        self.objects.append(x)
        return ["object", len(self.objects) - 1]


def _has_names(value: object) -> bool:
    return any(type(x) in (Name, Derived) for x in leaves(value))


def _from_json(text: str, objects: tuple[object, ...]) -> Common:
    key = (text, Static(objects)) if objects else text
    if (found := _decoded.get(key)) is None:
        tags: Tags = {**TAGS, "object": objects.__getitem__, "callable": TorchName}
        found = _decoded[key] = decode(json.loads(text), tags, {})
    return found


def _from_packed(row_type: RowType | None, numbers: Ints) -> PackedList:
    members = numbers.tolist()
    result = PackedList(members if row_type is None else map(partial(Value, row_type), members))
    result.row_type, result.numbers = row_type, numbers
    return result


PICKLE_TAGS: Tags = {**TAGS, "json": _from_json, "packed": _from_packed}
