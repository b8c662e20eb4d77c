"""Notice which attributes an example's own code looks up, since a weave would freeze those.

Python has no hook for reading one instance's attribute, short of changing its class. But a
dictionary asks a key whether it equals the name that is looked up. So for the time being, each
attribute is kept under a key that equals its name and notes who asked. The class and the values are
untouched, and the dictionary equals what it was.
"""

import sys
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from treefold._ops.context import context

_lock = threading.RLock()
_SETTING = nn.Module.__setattr__.__code__


class AttributeLog:
    """The attributes that one recorder's examples have used, by object id and name."""

    def __init__(self, reader: object) -> None:
        self.reader = reader
        self.read: dict[tuple[int, str], tuple[object, object]] = {}
        """For each attribute that was read, its object and what it held."""
        self.written: set[tuple[int, str]] = set()
        """The attributes of modules that were assigned."""


class _Name(str):
    __slots__ = ("holder", "lookups")
    holder: object
    lookups: AttributeLog
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        lookups = self.lookups
        if context.recorder is lookups.reader:
            frame, key = sys._getframe(1), (id(self.holder), str.__str__(self))
            if frame.f_code is _SETTING:
                lookups.written.add(key)
            elif not str(frame.f_globals.get("__name__")).startswith("treefold._state"):
                lookups.read[key] = self.holder, vars(self.holder)[self]
        return str.__eq__(self, other)

    def __reduce__(self) -> tuple[object, ...]:
        return str, (str.__str__(self),)


def _rename(variables: dict[str, object], old: list[str], new: list[str]) -> None:
    """Replace all keys in order, in one call into C so that no thread sees a gap."""
    variables.update(zip(new, map(variables.pop, old), strict=False))


@contextmanager
def noting_lookups(
    attributes: Iterable[tuple[object, Collection[str]]], reader: object
) -> Iterator[AttributeLog]:
    """Log the recorder's lookups of these names in these objects, which must be distinct."""
    lookups, renamed = AttributeLog(reader), []

    def key(holder: object, name: str) -> str:
        found = _Name(name)
        found.holder, found.lookups = holder, lookups
        return found

    with _lock:
        try:
            for holder, names in attributes:
                renamed.append(variables := vars(holder))
                old = list(variables)
                _rename(variables, old, [key(holder, x) if x in names else x for x in old])
            yield lookups
        finally:
            lookups.reader = _lock  # nobody: a shallow copy of an object may keep the keys
            for variables in renamed:
                old = list(variables)
                plain = [sys.intern(str.__str__(x)) if type(x) is _Name else x for x in old]
                _rename(variables, old, plain)
