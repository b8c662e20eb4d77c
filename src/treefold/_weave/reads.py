"""What a weave's example read of the model, in a form that means the same in any copy of it.

A weave skips the example's Python, so it holds only while the numbers, flags, arrays and layers
that this Python may have looked at are as they were. Each is kept as its path from the model, with
a checksum of what it held. An attribute counts only if the example looked it up.
What marked operations read is no part of that, as they run anew.
"""

import threading
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from treefold._ir.structure import is_plain
from treefold._ops.namespace import Namespace
from treefold._state.code import is_framework
from treefold._state.places import MISSING, Contents, Numbers, Place, same
from treefold._state.reach import Reach, Wraps
from treefold._state.snapshot import Change, Snapshot
from treefold._state.tables import dictionary_of
from treefold._state.usage import Purpose
from treefold._torch.internals import without_function_modes

_INSIDE_TRACED = "traced "  # before the path of what is read by a function that was not traced


class Read(NamedTuple):
    path: str
    size: int
    """How many items it had, or 1 if it is no container."""
    checksum: int
    may_grow: bool
    """Whether it is a container that examples add to, such as a vocabulary. Only its start counts."""


Reads = tuple[Read, ...]
Attribute = tuple[int, str]
"""An object's id, and a name."""


class ModelState:
    """The state of one model that its examples may read, kept up to date for its weaves."""

    def __init__(self, function: object, enters_traced: bool) -> None:
        self._function, self._enters_traced = function, enters_traced
        self._growing: set[str] = set()
        self._reads: dict[frozenset[Attribute], Reads] = {}
        self._search()

    @staticmethod
    def of(namespace: Namespace, enters_traced: bool) -> "ModelState":
        known = namespace.cache.states
        state: ModelState = known.get(enters_traced) or ModelState(namespace.root, enters_traced)
        known[enters_traced] = state
        state.catch_up(state.snapshot.changes())
        return state

    def catch_up(self, changes: Sequence[Change], by_examples: bool = False) -> None:
        grown = [x.place for x in changes if by_examples and has_only_grown(x)]
        self._growing.update(self._paths.get(place, "") for place in grown)
        is_known = all(change.place in self._paths for change in changes)
        if changes and not (is_known and self.snapshot.renewed()):
            return self._search()
        for change in changes:
            path = self._paths[change.place]
            self._sums[path] = _checksums(change.place, self._sums[path] * has_only_grown(change))
            self._reads.clear()
        return None

    def reads(self, looked_up: Iterable[Attribute]) -> Reads:
        """Those of an example that has looked up these attributes. Equal ones are one object."""
        if (key := frozenset(looked_up)) not in self._reads:
            self._reads[key] = tuple(
                Read(path, len(sums := self._sums[path]) - 1, sums[-1], path in self._growing)
                for place, path in self._paths.items()
                if self._may_be_read(place.holder, place.key, key)
            )
        return self._reads[key]

    def _may_be_read(self, holder: object, name: str, looked_up: frozenset[Attribute]) -> bool:
        """It cannot have been if the only way to it is an attribute that was not looked up."""
        reach = self.snapshot.reach
        while name not in self.attributes.get(id(holder), (None, ()))[1]:
            if id(holder) in reach.met_again or id(holder) not in reach.found or holder is None:
                return True
            _, holder, name = reach.found[id(holder)]
        return (id(holder), name) in looked_up

    def first_change(self, reads: Reads) -> str | None:
        """The path of something that is not as it was. What this model lacks is passed over."""
        for path, size, checksum, may_grow in () if reads in self._reads.values() else reads:
            sums = self._sums.get(path)
            is_longer = sums is not None and len(sums) > size + 1 and not may_grow
            if sums is not None and (is_longer or sums[size : size + 1] != [checksum]):
                return path.removeprefix(_INSIDE_TRACED)
        return None

    def _search(self) -> None:
        stops_at = ["batched"] if self._enters_traced else ["batched", "traced"]
        self.snapshot = snapshot = Snapshot(reach := Reach(Purpose.WEAVE, stops_at=stops_at))
        snapshot.add([self._function])
        # A weave has these by name, and reads their numbers when it runs.
        buffers = {id(x) for module in reach.modules for x in module.buffers(recurse=False)}
        numbers = [x for x in reach.places if type(x) is Numbers]
        with without_function_modes():
            snapshot.forget([x for x in numbers if id(x.holder) in buffers or _is_weight(x.holder)])
        self._paths: dict[Place[Any], str] = {}
        counts = Counter[str]()
        for place in reach.places:
            path = _INSIDE_TRACED * self._enters_traced + reach.path(place.holder, place.key)
            counts[path] += 1
            self._paths[place] = path + " " * (counts[path] - 1)
        self._sums = {path: _checksums(place, []) for place, path in self._paths.items()}
        self._reads.clear()
        self.attributes: dict[int, tuple[object, set[str]]] = {}
        """By id, each object whose lookups can be noticed, and the names that are watched in it."""
        for table in reach.tables:
            if table.variables is dictionary_of(table.holder) and _notices(table.holder):
                is_stock = is_framework(type(table.holder).__module__)
                may_be_listed = reach.usage.lists_attributes and not is_stock
                names = {"training"} if may_be_listed else table.watched
                self.attributes[id(table.holder)] = table.holder, names & table.watched


def first_change(reads: Reads, namespace: Namespace) -> str | None:
    """The path of something that a weave read, and that this model has otherwise."""
    if not reads:
        return None
    state = ModelState.of(namespace, reads[0].path.startswith(_INSIDE_TRACED))
    return (path := state.first_change(reads)) and path.strip()


def has_only_grown(change: Change) -> bool:
    place, old, new = change
    if not (type(place) is Contents and isinstance(old, list) and isinstance(new, list)):
        return False
    if isinstance(place.holder, set):
        return set(map(id, old)) <= set(map(id, new))
    parts = len(place.views)
    size, start = len(old) // parts, len(new) // parts
    kept = new[:size] + new[start : start + size] * (parts - 1)
    return len(new) >= len(old) and all(map(same, kept, old))


def _notices(holder: object) -> bool:
    """Lookups in a class, a Python module or a function are cached, or go another way."""
    return not isinstance(holder, type | ModuleType | FunctionType | threading.local)


def _is_weight(x: Tensor) -> bool:
    return x.requires_grad or isinstance(x, nn.Parameter)


def _checksums(place: Place[Any], known: list[int]) -> list[int]:
    """That of nothing, and then that of each longer start. Those that are `known` are kept."""
    with without_function_modes():
        if type(place) is Contents:
            items: list[Any] = list(zip(*place.views, strict=True))
            if isinstance(place.holder, set):  # which has no order
                items, known = sorted(map(_text, items)), []
        elif type(place) is Numbers and place.holder.layout == torch.strided:
            items = [place.holder.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()]
        else:
            items = [] if type(place) is Numbers else [place.save()]
    *start, last = known or [0]
    rest = (x if type(x) is bytes else _text(x).encode() for x in items[len(start) :])
    return [*start, *accumulate(rest, lambda total, x: zlib.crc32(x, total), initial=last)]


def _text(x: object) -> str:
    """A value as far as it is not a place of its own, in words that suit any process."""
    kind = type(x)
    if x is MISSING or kind is torch.device or kind is torch.dtype:  # which a weave follows
        return ""
    if isinstance(x, tuple | frozenset):
        texts = list(map(_text, x))
        return repr(texts if isinstance(x, tuple) else sorted(texts))
    if isinstance(x, np.generic):
        return repr(x.item())
    if is_plain(x) or kind is range or kind is slice:
        return repr(x)
    if isinstance(x, FunctionType) and x.__name__ == "<lambda>":
        return repr(x.__code__.co_names)
    if issubclass(kind, Tensor | Wraps):
        return "tensor" if issubclass(kind, Tensor) else "operation"
    if isinstance(x, FunctionType | MethodType | BuiltinFunctionType | type):
        return str(getattr(x, "__name__", ""))
    return kind.__name__
