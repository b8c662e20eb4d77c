"""Tables of variables that are found by name: an object's attributes, or a file's globals."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from types import MemberDescriptorType

from treefold._state.places import Descriptor, Field, TableEntry, Variable
from treefold._torch.internals import GRAD


@dataclass(slots=True)
class VariableTable:
    holder: object
    """The object whose attributes these are, or None for globals."""
    variables: Mapping[str, object]
    is_bulk: bool = False
    names: set[str] | None = None
    """The names that matter in this table. None means all that any code mentions."""
    watched: frozenset[str] = frozenset()
    """The names that already have a place."""

    def copy(self) -> "VariableTable":
        names = None if self.names is None else set(self.names)
        return replace(self, names=names)

    def take_in(self, names: list[str]) -> list[str]:
        """Mark these names as watched, and return them."""
        if names:
            self.watched = _interned(self.watched.union(names))
        return names

    def variable(self, name: str) -> Variable:
        if type(self.variables) is Slots:
            return Field(self.holder, self.variables[name], name)
        return TableEntry(self.holder, self.variables, name)


@lru_cache(maxsize=256)
def _interned(names: frozenset[str]) -> frozenset[str]:
    """Return one shared copy of a set, since thousands of tables have the same few names."""
    return names


class Slots(dict[str, Descriptor]):
    """The descriptors of attributes that an object keeps outside a dictionary, by name."""


GRADIENT = Slots(grad=GRAD)


@lru_cache(maxsize=1024)
def slots_of(kind: type) -> Slots:
    bases = [x for x in kind.__mro__ if "__slots__" in vars(x)]
    members = [item for base in bases for item in vars(base).items()]
    return Slots({name: x for name, x in members if type(x) is MemberDescriptorType})


def dictionary_of(x: object) -> dict[str, object] | None:
    """Return an object's `__dict__` or None, without running any of the object's own code."""
    try:
        own = vars(x) if isinstance(x, threading.local) else object.__getattribute__(x, "__dict__")
    except AttributeError:
        return None
    return own if isinstance(own, dict) else None
