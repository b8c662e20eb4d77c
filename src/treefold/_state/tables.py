"""Tables of variables that are found by name: an object's attributes, or a file's globals."""

import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from types import MemberDescriptorType
from typing import Any

from torch import Tensor

from treefold._state.places import Variable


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
        if not isinstance(self.variables, Slots):
            return Variable.entry(self.holder, self.variables, name)
        slot = self.variables[name]
        ways = (partial(x, self.holder) for x in (slot.__get__, slot.__set__, slot.__delete__))
        return Variable(self.holder, name, *ways)


class Slots(Mapping[str, Any]):
    """The descriptors of attributes that an object keeps outside a dictionary, by name."""

    def __init__(self, descriptors: Mapping[str, object]) -> None:
        self._descriptors = descriptors

    def __getitem__(self, name: str) -> Any:
        return self._descriptors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._descriptors)

    def __len__(self) -> int:
        return len(self._descriptors)


GRADIENT = Slots({"grad": Tensor.grad})


@lru_cache(maxsize=1024)
def slots_of(kind: type) -> Slots:
    bases = [x for x in kind.__mro__ if "__slots__" in vars(x)]
    return Slots(
        {name: x for base in bases for name, x in vars(base).items() if type(x) is _DESCRIPTOR}
    )


_DESCRIPTOR = MemberDescriptorType


def dictionary_of(x: object) -> dict[str, object] | None:
    """Its `__dict__`, found without running any of its own code."""
    try:
        own = vars(x) if isinstance(x, threading.local) else object.__getattribute__(x, "__dict__")
    except AttributeError:
        return None
    return own if isinstance(own, dict) else None
