"""What a weave's example read of the model, in a form that means the same in any copy of it.

A weave skips the example's Python, so it holds only while the numbers, flags, arrays and layers
that this Python may have looked at are as they were. Each is kept as its path from the model, with
a checksum of what it held. An attribute counts only if the example looked it up.
What marked operations read is no part of that, as they run anew.
"""

import dis
import json
import threading
import zlib
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, filterfalse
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
from treefold._torch.modules import has_lazy_weights


class Checksum(NamedTuple):
    path: str
    size: int
    """How many items it had, or 1 if it is no container."""
    checksum: int
    may_grow: bool
    """Whether examples add to it, as to a vocabulary. Then only its start counts."""


class Checksums(tuple[Checksum, ...]):
    """All that one example read. Weaves that read the same share one, so it is compared once."""

    @cached_property
    def text(self) -> str:
        """JSON for pickles, which write the one string once for all weaves."""
        return json.dumps(self)

    @staticmethod
    @lru_cache(maxsize=1024)
    def restored(stored: str | tuple[Checksum, ...]) -> "Checksums":
        """Return the checksums for a `text`, or for the plain tuple that 812cf98 pickled."""
        rows = json.loads(stored) if isinstance(stored, str) else stored
        return Checksums(map(Checksum._make, rows))


Attribute = tuple[int, str]
"""An object's id, and a name."""


class ModelState:
    """The state of one model that its examples may read, kept up to date for its weaves."""

    def __init__(self, function: object) -> None:
        self._function = function
        self._growing: set[str] = set()
        self._reads: dict[Hashable, Checksums] = {}
        self._search()

    @staticmethod
    def of(namespace: Namespace) -> "ModelState":
        """Return the model's state, brought up to date."""
        state = namespace.learned.of(ModelState, namespace.root)
        state.catch_up(state.snapshot.changes())
        return state

    def has_initialised(self) -> bool:
        """Tell whether a lazy module, whose attributes are not watched yet, has got its weights."""
        return not all(map(has_lazy_weights, self.snapshot.reach.lazy))

    def catch_up(self, changes: Sequence[Change], by_examples: bool = False) -> None:
        """Update the checksums of what has changed, or search anew if the model has new parts."""
        grown = [x.place for x in changes if by_examples and has_only_grown(x)]
        self._growing.update(self._paths.get(place, "") for place in grown)
        counted = [change for change in changes if not self._is_of_buffer(change.place)]
        is_known = all(change.place in self._paths for change in counted)
        if self.has_initialised() or (changes and not (is_known and self.snapshot.renewed())):
            return self._search()
        for change in counted:
            path = self._paths[change.place]
            self._sums[path] = _checksums(change.place, self._sums[path] * has_only_grown(change))
            self._reads.clear()
        return None

    def reads(self, looked_up: Iterable[Attribute], has_inlined: bool) -> Checksums:
        """Return the checksums of all that an example may have read through these attributes.

        If it `has_inlined` a traced function, it may also have read what only operations reach.
        """
        key = frozenset(looked_up), has_inlined
        if key not in self._reads:
            present = [
                Checksum(path, len(sums := self._sums[path]) - 1, sums[-1], path in self._growing)
                for place, path in self._paths.items()
                if self._may_be_read(place, *key)
            ]
            absent = self._absent(self.snapshot.reach if has_inlined else self._near_reach)
            self._reads[key] = Checksums(present + [Checksum(x, 1, 0, False) for x in absent])
        return self._reads[key]

    def _absent(self, reach: Reach) -> list[str]:
        """List the paths of the attributes that would change the example by coming to exist."""
        tables = [x for x in reach.tables if id(x.holder) in self.attributes]
        own = [x for x in tables if x.variables is dictionary_of(x.holder)]
        paths = [self.snapshot.reach.path(x.holder, y) for x in own for y in reach.usage.absent(x)]
        return [path for path in paths if path not in self._sums]

    def _may_be_read(
        self, place: Place[Any], looked_up: frozenset[Attribute], has_inlined: bool
    ) -> bool:
        """Tell whether the last attribute on the way to a place was read, or can be bypassed."""
        reach, holder, name = self.snapshot.reach, place.holder, place.key
        is_near, is_only_way = has_inlined or (id(holder), name) in self._near, True
        while name not in self.attributes.get(id(holder), (None, ()))[1]:
            if holder is None or id(holder) not in reach.found:
                return is_near
            is_only_way &= id(holder) not in reach.met_again
            _, holder, name = reach.found[id(holder)]
        return (id(holder), name) in looked_up or (is_near and not is_only_way)

    @cached_property
    def _near_reach(self) -> Reach:
        """What examples reach without going through a marked operation."""
        reach = Reach(Purpose.WEAVE, enters_operations=False)
        with without_function_modes():
            reach.add([self._function])
        return reach

    @cached_property
    def _near(self) -> set[Attribute]:
        return {(id(place.holder), place.key) for place in self._near_reach.places}

    def first_change(self, reads: Checksums) -> str | None:
        """Return the first path whose checksum differs. Paths that this model lacks are skipped."""
        for path, size, checksum, may_grow in () if reads in self._reads.values() else reads:
            sums = self._sums.get(path)
            is_longer = sums is not None and len(sums) > size + 1 and not may_grow
            if sums is not None and (is_longer or sums[size : size + 1] != [checksum]):
                return path.strip()
        return None

    def _is_of_buffer(self, place: Place[Any]) -> bool:
        return type(place) is Numbers and id(place.holder) in self._buffers

    def _search(self) -> None:
        self.snapshot = snapshot = Snapshot.of(Purpose.WEAVE, [self._function])
        reach = snapshot.reach
        for name in ("_near", "_near_reach"):
            vars(self).pop(name, None)
        # A weave has weights and buffers by name, and reads their numbers when it runs.
        self._buffers = {id(x) for module in reach.modules for x in module.buffers(recurse=False)}
        with without_function_modes():
            snapshot.forget(
                [x for x in reach.places if type(x) is Numbers and _is_weight(x.holder)]
            )
        self._paths: dict[Place[Any], str] = {}
        counts = Counter[str]()
        for place in filterfalse(self._is_of_buffer, reach.places):
            path = reach.path(place.holder, place.key)
            counts[path] += 1
            self._paths[place] = path + " " * (counts[path] - 1)
        self._sums = {path: _checksums(place, []) for place, path in self._paths.items()}
        self._reads.clear()
        self.attributes: dict[int, tuple[object, frozenset[str]]] = {}
        """By id, each object whose lookups can be noticed, and the names that are watched in it."""
        for table in reach.tables:
            if table.variables is dictionary_of(table.holder) and _notices(table.holder):
                is_stock = is_framework(type(table.holder).__module__)
                may_be_listed = reach.usage.lists_attributes and not is_stock
                names = {"training"} if may_be_listed else table.watched
                self.attributes[id(table.holder)] = table.holder, table.watched & names


def first_change(reads: Checksums, namespace: Namespace) -> str | None:
    """Return the path of something that a weave read and that differs in this model, if any."""
    return ModelState.of(namespace).first_change(reads) if reads else None


def has_only_grown(change: Change) -> bool:
    """Tell whether a change only added items to a container, at its end if it has an order."""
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
    """Tell whether `noting_lookups` works on an object. These classes cache or bypass lookups."""
    return not isinstance(holder, type | ModuleType | FunctionType | threading.local)


def _is_weight(x: Tensor) -> bool:
    return x.requires_grad or isinstance(x, nn.Parameter)


def _checksums(place: Place[Any], known: list[int]) -> list[int]:
    """Return a checksum for each prefix of a place's items, of which the first are `known`."""
    with without_function_modes():
        if type(place) is Contents:
            items: Sequence[object] = list(zip(*place.views, strict=True))
            if isinstance(place.holder, set):  # which has no order
                items, known = sorted(map(_text, items)), []
        elif type(place) is Numbers and place.holder.layout == torch.strided:
            items = [place.holder.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()]
        else:
            items = [] if type(place) is Numbers else [place.save()]
    *start, last = known or [0]
    rest = (x if type(x) is bytes else _text(x).encode() for x in items[len(start) :])
    return [*start, *accumulate(rest, lambda total, x: zlib.crc32(x, total), initial=last)]


def _loads_number(step: dis.Instruction) -> bool:
    return step.opname.endswith(("_CONST", "_SMALL_INT")) and type(step.argval) in (int, float)


def _text(x: object) -> str:
    """Describe a value in the same way in any process, leaving out the places inside it."""
    cls = type(x)
    if x is MISSING or cls is torch.device or cls is torch.dtype:  # which a weave follows
        return ""
    if isinstance(x, tuple | frozenset):
        texts = list(map(_text, x))
        return repr(texts if isinstance(x, tuple) else sorted(texts))
    if isinstance(x, np.generic):
        return repr(x.item())
    if is_plain(x) or cls is range or cls is slice:
        return repr(x)
    if isinstance(x, FunctionType) and x.__name__ == "<lambda>":
        steps = list(dis.get_instructions(x))  # which differ between Pythons, but for these parts
        operators = [step.argrepr for step in steps if step.opname == "BINARY_OP"]
        numbers = [step.argval for step in steps if _loads_number(step)]
        return repr((x.__code__.co_names, [y for y in operators if y != "[]"], numbers))
    if issubclass(cls, Tensor | Wraps):
        return "tensor" if issubclass(cls, Tensor) else "operation"
    if isinstance(x, FunctionType | MethodType | BuiltinFunctionType | type):
        return str(getattr(x, "__name__", ""))
    return cls.__name__
