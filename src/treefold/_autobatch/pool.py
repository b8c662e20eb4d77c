"""Use pending values again once nothing refers to them.

Making and freeing a `Tensor` costs as much as all the rest of recording a call.
"""

import sys
import threading
import weakref
from collections import defaultdict

from treefold._autobatch.pending import Example, Pending
from treefold._engine.internals import tensor_without_storage
from treefold._engine.signature import RowType

_MAX_SPARE = 4096  # for each thread; under 2 MB


class _Spare(threading.local):
    def __init__(self) -> None:
        self.by_type: defaultdict[RowType, list[Pending]] = defaultdict(list)


_spare = _Spare()


class Pool:
    """The pending values of one batch."""

    def __init__(self) -> None:
        self._spare = _spare.by_type
        self._lent: list[Pending] = []
        self._sweep_at = _MAX_SPARE

    def take(self, example: Example, types: tuple[RowType, ...], first: int) -> list[Pending]:
        """Pending values with consecutive numbers."""
        taken = []
        for type in types:
            if spare := self._spare[type]:
                x = spare.pop()
            else:
                x = tensor_without_storage(Pending, type.shape, dtype=type.dtype, device="cpu")
                x.row_type = type
                if len(self._lent) > self._sweep_at:
                    self.sweep()
            x.example, x.value = example, first
            first += 1
            taken.append(x)
        self._lent += taken
        return taken

    def sweep(self) -> list[Pending]:
        """Take back the values that nothing refers to, and return the others."""
        spare, used = self._spare, []
        self._lent.append(object())  # type: ignore[arg-type]  # to count our own references by
        *counts, unused = map(sys.getrefcount, self._lent)
        room = _MAX_SPARE - sum(map(len, spare.values()))
        if room <= 0:  # the model may have moved on to other types
            spare.clear()
        for x, count in zip(self._lent, counts, strict=False):
            if count > unused:
                used.append(x)
            elif room > 0 and not x.__dict__ and not weakref.getweakrefcount(x):
                del x.example
                spare[x.row_type].append(x)
                room -= 1
        self._lent, self._sweep_at = used, max(_MAX_SPARE, 2 * len(used))
        return used
