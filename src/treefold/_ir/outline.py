"""Outlines of objects: all about them but their tensors and numbers, and how to build them again.

An object is described by its class, its items and its attributes. No code of its own runs for that,
so one mechanism serves a dict, a dataclass, a library's cache and a user's own class.
"""

import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from treefold._ir.structure import Plain, Static

_BUILT_IN = (torch.Size, tuple, list, OrderedDict, defaultdict, dict, SimpleNamespace, object)
_POINTER = tuple.__itemsize__
_NO_KEY = object()

PART, LEAF, OLD_LEAF, SEALED, CONSTANT = range(5)
Reference = tuple[int, Any]
"""One of the above, with an index, or for a constant its `Static`."""
Name = str | int
"""An attribute's name, or a slot's index in the layout."""


class ClassLayout(NamedTuple):
    """Where the objects of one class keep their state."""

    base: Any
    """The built-in class that holds their items, if they have any."""
    slots: tuple[MemberDescriptorType, ...] = ()
    has_dictionary: bool = False

    def contents(self, x: Any) -> tuple[list[object], dict[Name, object]]:
        """Return an object's items and attributes. A dict's items are keys and values, in turn."""
        base, slots, has_dictionary = self
        if base is object or base is SimpleNamespace:
            items = []
        elif issubclass(base, dict):
            items = list(chain.from_iterable(base.items(x)))
        else:
            items = [x()] if base is weakref.ref else list(base.__iter__(x))
        attributes = object.__getattribute__(x, "__dict__").copy() if has_dictionary else {}
        for place, slot in enumerate(slots):
            with suppress(AttributeError):
                attributes[place] = slot.__get__(x)
        return items, attributes

    def fill(self, x: object, items: list[object], attributes: dict[Any, object]) -> None:
        """Make an object hold just these contents. A tuple has its items already."""
        base, slots, has_dictionary = self
        if base is list:
            list.__setitem__(x, slice(None), items)  # type: ignore[call-overload]
        elif issubclass(base, dict):
            _refill(base, x, items[::2], items[1::2])
        for place, slot in enumerate(slots):
            with suppress(AttributeError):
                if place in attributes:
                    slot.__set__(x, attributes.pop(place))
                else:
                    slot.__delete__(x)
        if has_dictionary:
            _refill(
                dict, object.__getattribute__(x, "__dict__"), [*attributes], attributes.values()
            )


def _is_same_key(old: object, new: object) -> bool:
    return old is new or (type(old) is type(new) and type(old) in (str, int) and old == new)


def _refill(base: Any, x: object, keys: list[object], values: Iterable[object]) -> None:
    """Make a dict hold just these items. If it only gains keys, its iterators keep their places."""
    if base.__len__(x) and not all(map(_is_same_key, base.keys(x), chain(keys, [_NO_KEY]))):
        base.clear(x)
    for key, value in zip(keys, values, strict=True):
        base.__setitem__(x, key, value)


@lru_cache(maxsize=1024)
def layout_of(cls: type) -> ClassLayout | None:
    """Return a class's layout, or None if a copy of its items and attributes would not do."""
    if cls is weakref.ref:
        return ClassLayout(cls)
    base: Any = next(x for x in _BUILT_IN if issubclass(cls, x))
    own = [x for x in cls.__mro__ if "__slots__" in vars(x) or x is defaultdict]
    slots = [x for y in own for x in vars(y).values() if type(x) is MemberDescriptorType]
    has_state_in_c = cls.__basicsize__ > base.__basicsize__ + _POINTER * (len(slots) + 2)
    is_code = issubclass(cls, type | ModuleType | nn.Module) or cls.__module__.startswith(
        "treefold"
    )
    if cls is object or has_state_in_c or is_code or hasattr(cls, "__del__"):
        return None
    with suppress(TypeError):  # which Python raises for a class that is written in C
        base.__new__(cls)
        return ClassLayout(base, tuple(slots), bool(cls.__dictoffset__))
    return None


class OutlinePart(NamedTuple):
    """One object of an outline."""

    cls: Any
    items: tuple[Reference, ...]
    names: tuple[Name, ...]
    attributes: tuple[Reference, ...]


class Outline(Plain):
    """Some objects without their leaves: their tensors and numbers, and the code that they hold.

    The outline of what a call leaves behind starts with the parts of its arguments. It has None for
    each of those that is unchanged.
    """

    def __init__(
        self,
        root: Reference,
        parts: Sequence[OutlinePart | None],
        sealed: Sequence[tuple[type, Hashable]] = (),
    ) -> None:
        self.root, self.parts, self.sealed = root, tuple(parts), tuple(sealed)
        """For each object that is left out, its class, and for a string the name that it has."""
        self._hash = hash((root, self.parts, self.sealed))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return other is self or (type(other) is Outline and vars(self) == vars(other))

    def __repr__(self) -> str:
        return "<objects>"

    def constants(self) -> list[object]:
        """List the classes of its parts, and the constants that they hold."""
        parts = [x for x in self.parts if x]
        references = [y for x in parts for y in (*x.items, *x.attributes)]
        return [*(x.cls for x in parts), *(x.value for how, x in references if how == CONSTANT)]

    def build(
        self,
        leaves: Sequence[object],
        sealed: Sequence[object] = (),
        objects: list[Any] | None = None,
        old_leaves: Sequence[object] = (),
    ) -> Any:
        """Make the objects and return the root. Those that `objects` has already are changed.

        The new ones are added to that list.
        """
        made = [] if objects is None else objects
        tables = {LEAF: leaves, OLD_LEAF: old_leaves, SEALED: sealed}
        builder = _Builder(self.parts, tables, made, old := len(made))
        made += [None] * (len(self.parts) - old)
        for place in range(old):
            if self.parts[place]:
                builder.make(place)
        return builder.value(self.root)


class _Builder(NamedTuple):
    """Makes the objects of an outline. The first `old` exist already, and are only filled."""

    parts: Sequence[OutlinePart | None]
    tables: dict[int, Sequence[object]]
    made: list[object]
    old: int

    def value(self, reference: Reference) -> object:
        how, x = reference
        if how == PART:
            return self.make(x) if self.made[x] is None else self.made[x]
        found = x if how == CONSTANT else self.tables[how][x]
        return found.value if type(found) is Static else found

    def make(self, place: int) -> object:
        part, made, value = self.parts[place], self.made, self.value
        assert part is not None
        cls, items, names, attributes = part
        layout = layout_of(cls)
        assert layout is not None
        if is_fixed := issubclass(cls, tuple | weakref.ref):
            own = list(map(value, items))  # which may lead back to this object, and make it
            if made[place] is None:
                made[place] = cls(own[0]) if cls is weakref.ref else layout.base.__new__(cls, own)
        elif place >= self.old:
            made[place] = layout.base.__new__(cls)
        own = [] if is_fixed else list(map(value, items))
        layout.fill(made[place], own, dict(zip(names, map(value, attributes), strict=True)))
        return made[place]
