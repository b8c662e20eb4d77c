"""Hand out pending values, and use them again once nothing refers to them.

Making and freeing a `Tensor` costs as much as all the rest of recording a call. A value is taken
back only if its reference count is that of an object which a list alone holds. Both counts are
taken by the same C loop, with no Python frame that a debugger could look into, and any further
holder only raises a count. So a count can cost a reuse, and never cause a wrong one.
"""

import operator
import threading
from collections import defaultdict
from itertools import compress
from sys import getrefcount
from typing import Any
from weakref import getweakrefcount

import torch

from treefold._ir.signature import RowType
from treefold._record.pending import Example, Pending
from treefold._torch.internals import tensor_without_storage

_MAX_SPARE = 2**15  # for each thread; under 15 MB
_CPU = torch.device("cpu")


class _Spare(threading.local):
    def __init__(self) -> None:
        self.by_type: defaultdict[RowType, list[Pending]] = defaultdict(list)


_spare = _Spare()


def placeholder(kind: type[Pending], type: RowType) -> Any:
    x = tensor_without_storage(kind, type.shape, None, None, None, type.dtype, torch.strided, _CPU)
    x.row_type = type
    return x


def _partition(values: list[Any]) -> tuple[list[Pending], list[Pending]]:
    """Those that only this list refers to and that are as good as new, and those in use."""
    held = object()
    alone, shared = map(getrefcount, [object(), held])
    if alone >= shared:  # counts tell nothing here
        return [], values[:]
    unused = [count == alone for count in map(getrefcount, values)]
    clean = [x for x in compress(values, unused) if not (x.__dict__ or getweakrefcount(x))]
    return clean, list(compress(values, map(operator.not_, unused)))


class Pool:
    """The pending values of one batch."""

    def __init__(self) -> None:
        self.free: defaultdict[RowType, list[Pending]] = defaultdict(list)
        """By type, values to pop. When a list is empty, call `refill`."""
        self._lent: defaultdict[RowType, list[Pending]] = defaultdict(list)

    def take(self, example: Example, type: RowType, value: int) -> Pending:
        free = self.free[type]
        x = free.pop() if free else self.refill(type)
        x.example, x.value = example, value
        return x

    def refill(self, type: RowType) -> Pending:
        """Fill the empty list of a type, and pop a value. It grows enough to repay the search."""
        free, spare = self.free[type], _spare.by_type[type]
        found, used = _partition(self._lent[type])
        wanted = max(len(used), 64 if spare else 1) - len(found)
        if wanted > 0:
            found += spare[-wanted:]
            del spare[-wanted:]
        found += [placeholder(Pending, type) for _ in range(len(used) // 4 + 1 - len(found))]
        self._lent[type] = used + found
        free += reversed(found)  # so that those still free are the last that were lent
        return free.pop()

    def sweep(self) -> list[Pending]:
        """Give back the values that nothing refers to, and return the others."""
        spare, in_use = _spare.by_type, []
        room = _MAX_SPARE - sum(map(len, spare.values()))
        if room <= 0:  # the model may have moved on to other types
            spare.clear()
        for type, lent in self._lent.items():
            free = self.free[type]
            del lent[len(lent) - len(free) :]
            found, lent[:] = _partition(lent)
            found += free
            free.clear()
            spare[type] += found[: max(room, 0)]
            room -= len(found)
            in_use += lent
        return in_use
