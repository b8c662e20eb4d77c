"""Tables of variables that are found by name: an object's attributes, or a file's globals."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from types import MemberDescriptorType

from treefold._state.places import Descriptor, Entry, Field, Variable
from treefold._torch.internals import GRAD


@dataclass(slots=True)
class Table:
    holder: object
    """The object whose attributes these are, or None for globals."""
    variables: Mapping[str, object]
    is_bulk: bool = False
    names: set[str] | None = None
    """The names that count here, unless they are those that any code mentions."""
    watched: set[str] = field(default_factory=set)
    """The names that have a `Variable` already."""

    def copy(self) -> "Table":
        names = None if self.names is None else set(self.names)
        return replace(self, names=names, watched=set(self.watched))

    def watch(self, name: str) -> Variable:
        self.watched.add(name)
        if type(self.variables) is Slots:
            return Field(self.holder, self.variables[name], name)
        return Entry(self.holder, self.variables, name)


class Slots(dict[str, Descriptor]):
    """The descriptors of attributes that an object keeps outside a dictionary, by name."""


GRADIENT = Slots(grad=GRAD)


@lru_cache(maxsize=1024)
def slots_of(kind: type) -> Slots:
    bases = [x for x in kind.__mro__ if "__slots__" in vars(x)]
    return Slots(
        {
            name: x
            for base in bases
            for name, x in vars(base).items()
            if type(x) is MemberDescriptorType
        }
    )


def dictionary_of(x: object) -> dict[str, object] | None:
    """Its `__dict__`, found without running any of its own code."""
    try:
        own = vars(x) if isinstance(x, threading.local) else object.__getattribute__(x, "__dict__")
    except AttributeError:
        return None
    return own if isinstance(own, dict) else None
