"""Notice which modules' `training` flags an example's own code reads, as a weave would freeze them.

Python has no hook for reading one instance's attribute, short of changing its class. But a
dictionary asks a key whether it equals the name that is looked up. So for the time being, the flag
is kept under a key that equals "training" and notes who asked. The class and the flag are
untouched, and the dictionary equals what it was.
"""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from treefold._ops.context import context

_lock = threading.RLock()
_SETTING = nn.Module.__setattr__.__code__
Flags = dict[int, tuple[nn.Module, bool]]


class _Name(str):
    __slots__ = ("module", "reader", "seen")
    module: nn.Module
    reader: object
    seen: Flags
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        if context.recorder is self.reader and sys._getframe(1).f_code is not _SETTING:
            self.seen[id(self.module)] = self.module, vars(self.module)[self]
        return str.__eq__(self, other)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, ("training",)


def _rename(members: dict[str, Any], old: str, new: str) -> None:
    # One call into C, so that no other thread runs while the flag is out.
    members.update(zip([new], map(members.pop, [old]), strict=False))


@contextmanager
def flags_read(modules: Iterable[nn.Module], reader: object) -> Iterator[Flags]:
    """Collects, by id, those of the modules whose flag this recorder's examples read, with it."""
    seen: Flags = {}
    names = []
    with _lock:
        try:
            for module in {id(x): x for x in modules}.values():
                if "training" in vars(module):
                    name = _Name("training")
                    name.module, name.reader, name.seen = module, reader, seen
                    _rename(vars(module), "training", name)
                    names.append(name)
            yield seen
        finally:
            for name in names:
                name.reader = _lock  # nobody: a shallow copy of the module may keep the key
                _rename(vars(name.module), name, "training")
