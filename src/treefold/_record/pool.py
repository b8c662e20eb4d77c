"""Hand out pending values, and use them again once nothing refers to them.

Making and freeing a `Tensor` costs as much as all the rest of recording a call. A value is taken
back only if its reference count is that of an object which a list alone holds. Both counts are
taken by the same C loop, with no Python frame that a debugger could look into, and any further
holder only raises a count. So a count can cost a reuse, and never cause a wrong one.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Container
from sys import getrefcount

import torch

from treefold._device.transfers import HOST
from treefold._ir.rows import RowType
from treefold._record.pending import Example, Pending
from treefold._torch.internals import tensor_without_storage

_MAX_SPARE = 2**15  # for each thread; under 15 MB
_REFILL = 256  # few enough to be still in the cache when they are searched


class _Spare(threading.local):
    def __init__(self) -> None:
        self.by_type: defaultdict[RowType, list[Pending]] = defaultdict(list)


_spare = _Spare()


def forget_spare_values() -> None:
    """Drop this thread's spare values, since an interrupt may have left one in two lists."""
    _spare.by_type.clear()


def placeholder(cls: type[Pending], type: RowType) -> Pending:
    """Make a new pending value of this class, outside any pool."""
    shape, dtype = type.proxy.shape, type.dtype  # torch's own code does not look at more
    x: Pending = tensor_without_storage(cls, shape, None, None, None, dtype, torch.strided, HOST)
    x.row_type = type
    return x


def _partition(values: list[Pending]) -> tuple[list[Pending], list[Pending]]:
    """Return the values that only this list holds and that are as new, and those in use."""
    if not values:
        return [], []
    held = object()
    alone, shared = map(getrefcount, [object(), held])
    if alone >= shared:  # counts tell nothing here
        return [], values[:]
    counts = list(map(getrefcount, values))
    found, used = values[:], []
    if counts.count(alone) < len(counts):
        found = [x for x, count in zip(values, counts, strict=True) if count == alone]
        used = [x for x, count in zip(values, counts, strict=True) if count != alone]
    if any(map(vars, found)) or any(map(weakref.getweakrefcount, found)):
        found = [x for x in found if not (vars(x) or weakref.getweakrefcount(x))]
    return found, used


class Pool:
    """The pending values of one batch."""

    def __init__(self) -> None:
        self.free: defaultdict[RowType, list[Pending]] = defaultdict(list)
        """By `proxy` type, values to pop. When a list is empty, call `refill`."""
        self._young: dict[RowType, list[Pending]] = {}  # the last refill, the free ones last
        self._old: defaultdict[RowType, list[Pending]] = defaultdict(list)
        self._parked = defaultdict[Example, list[Pending]](list)  # set aside by `in_use_by`
        self._added: weakref.WeakValueDictionary[int, Pending] = weakref.WeakValueDictionary()
        self._searched: dict[RowType, int] = {}  # how many were in use at the last full search

    def take(self, example: Example, type: RowType, value: int) -> Pending:
        free = self.free[type.proxy]
        x = free.pop() if free else self.refill(type.proxy)
        x.example, x.row_type, x._value = example, type, value
        return x

    def refill(self, type: RowType) -> Pending:
        """Fill the empty list of a type, and pop a value.

        Most values die young, so the others are searched only when their number has doubled.
        """
        old, spare = self._old[type], _spare.by_type[type]
        found, used = _partition(self._young.pop(type, []))
        old += used
        if not spare and len(old) > 2 * self._searched.get(type, _REFILL):
            del used
            spare[:], old[:] = _partition(old)
            self._searched[type] = max(len(old), _REFILL)
        if (missing := min(len(old) + len(found) + 8, _REFILL) - len(found)) > 0:
            found += spare[-missing:] or [placeholder(Pending, type) for _ in range(missing)]
            del spare[-missing:]
        self._young[type] = found
        self.free[type] += reversed(found)
        return self.free[type].pop()

    def add(self, x: Pending) -> None:
        """Note a value that may have been made elsewhere, for as long as it is in use."""
        self._added[id(x)] = x

    def in_use_by(self, example: Example) -> list[Pending]:
        """Return an example's values in use. Others' are set aside, so as not to be met again."""
        self._unpark([example])
        found = self._sweep()
        for old in self._old.values():
            for x in old:
                self._parked[x.example].append(x)
            old.clear()
        own = {id(x): x for x in (*found, *self._added.values()) if x.example is example}
        return list(own.values())

    def sweep(self) -> list[Pending]:
        """Give back the values that nothing refers to, and return the others."""
        self._unpark(list(self._parked))
        return list({id(x): x for x in (*self._sweep(), *self._added.values())}.values())

    def let_go(self, examples: Container[Example]) -> None:
        """Stop following the values of these examples. Call it after a `sweep`."""
        for old in self._old.values():
            old[:] = [x for x in old if x.example not in examples]
        for key in [key for key, x in self._added.items() if x.example in examples]:
            del self._added[key]

    def _unpark(self, examples: list[Example]) -> None:
        for example in examples:
            parked = self._parked.pop(example, [])
            while parked:
                self._old[parked[-1].row_type.proxy].append(parked.pop())

    def _sweep(self) -> list[Pending]:
        spare, in_use = _spare.by_type, []
        room = _MAX_SPARE - sum(map(len, spare.values()))
        if room <= 0:  # the model may have moved on to other types
            spare.clear()
        for type, old in self._old.items():
            young, free = self._young.pop(type, []), self.free[type]
            old += young[: len(young) - len(free)]
            young.clear()
            found, old[:] = _partition(old)
            found += free
            free.clear()
            spare[type] += found[: max(room, 0)]
            room -= len(found)
            in_use += old
        return in_use
