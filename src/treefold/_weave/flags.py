"""Notice which modules' `training` flags an example's own code reads, as a weave would freeze them.

Python has no hook for reading one instance's attribute, short of changing its class. But a
dictionary asks a key whether it equals the name that is looked up. So for the time being, the flag
is kept under a key that equals "training" and notes who asked. The class, the flag and the module's
dictionary all compare, copy and pickle as before.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from treefold._ops.context import context

_lock = threading.RLock()


class _Name(str):
    __slots__ = ("module", "reader", "seen")
    module: nn.Module
    reader: object
    seen: dict[int, nn.Module]
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        if context.recorder is self.reader:
            self.seen[id(self.module)] = self.module
        return str.__eq__(self, other)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, ("training",)


def _rename(members: dict[str, Any], old: str, new: str) -> None:
    # One call into C, so that no other thread runs while the flag is out.
    members.update(zip([new], map(members.pop, [old]), strict=False))


@contextmanager
def flags_read(modules: Iterable[nn.Module], reader: object) -> Iterator[dict[int, nn.Module]]:
    """Collects, by id, those of the modules whose flag this recorder's examples read."""
    seen: dict[int, nn.Module] = {}
    names = []
    with _lock:
        try:
            for module in modules:
                if "training" in vars(module):
                    name = _Name("training")
                    name.module, name.reader, name.seen = module, reader, seen
                    _rename(vars(module), "training", name)
                    names.append(name)
            yield seen
        finally:
            for name in names:
                _rename(vars(name.module), name, "training")
