"""Use pending values again once nothing refers to them.

Making and freeing a `Tensor` costs as much as all the rest of recording a call.
"""

import threading
from collections import defaultdict, deque
from sys import getrefcount
from weakref import getweakrefcount

from treefold._autobatch.pending import Example, Pending
from treefold._engine.internals import tensor_without_storage
from treefold._engine.signature import RowType

_MAX_SPARE = 8192  # for each thread; under 4 MB


class _Spare(threading.local):
    def __init__(self) -> None:
        self.by_type: defaultdict[RowType, list[Pending]] = defaultdict(list)


def _count_when_unused() -> int:
    x = object()
    return getrefcount(x)


_spare, _UNUSED = _Spare(), _count_when_unused()


class Pool:
    """The pending values of one batch. Those of a type wait in a queue for their next use."""

    def __init__(self) -> None:
        self._spare = _spare.by_type
        self._lent: defaultdict[RowType, deque[Pending]] = defaultdict(deque)

    def take(self, example: Example, type: RowType, value: int) -> Pending:
        lent = self._lent[type]
        x = lent.popleft() if lent else self._new(type)
        if getrefcount(x) > _UNUSED or x.__dict__ or getweakrefcount(x):
            lent.append(x)
            x = self._new(type)
        lent.append(x)
        x.example, x.value = example, value
        return x

    def take_all(self, example: Example, types: tuple[RowType, ...], first: int) -> list[Pending]:
        """Pending values with consecutive numbers."""
        return [self.take(example, type, value) for value, type in enumerate(types, first)]

    def sweep(self) -> list[Pending]:
        """Take back the values that nothing refers to, and return the others."""
        spare, used = self._spare, []
        room = _MAX_SPARE - sum(map(len, spare.values()))
        if room <= 0:  # the model may have moved on to other types
            spare.clear()
        for type, lent in self._lent.items():
            for _ in range(len(lent)):
                x = lent.popleft()
                if getrefcount(x) > _UNUSED:
                    lent.append(x)
                    used.append(x)
                elif room > 0 and not x.__dict__ and not getweakrefcount(x):
                    del x.example
                    spare[type].append(x)
                    room -= 1
        return used

    def _new(self, type: RowType) -> Pending:
        if spare := self._spare[type]:
            return spare.pop()
        x: Pending = tensor_without_storage(Pending, type.shape, dtype=type.dtype, device="cpu")
        x.row_type = type
        return x
