"""Notice when something that a traced function may have read is no longer the same.

From the function, it follows variables, containers, and the attributes whose names occur in the
code that is met on the way. So a flag, a number or a replaced weight makes a trace stale, and an
attribute that the function never names does not.
"""

import functools
import gc
from collections.abc import Hashable, Iterator, Mapping
from itertools import islice
from operator import is_, is_not
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from treefold._ir.structure import is_plain
from treefold._ops.namespace import LIBRARIES, global_names, is_users
from treefold._ops.target import Marked

_MAX_ITEMS, _MAX_OBJECTS = 2000, 20_000  # a larger container is data
_OF_MODULES = "forward __call__ __getattr__ __getattribute__ training _parameters _buffers _modules"
_HOOKS = "_forward_hooks _forward_pre_hooks _backward_hooks _backward_pre_hooks"
_MISSING = object()


class Watch:
    def __init__(self, root: Any) -> None:
        self._roots, self._names = [root], {*_OF_MODULES.split(), *_HOOKS.split()}
        self._own: set[Hashable] = set()  # places that the function itself changes
        self._walk()

    def add(self, root: Any) -> None:
        if not any(root is x for x in self._roots):
            self._roots.append(root)
            self._walk()

    def is_current(self) -> bool:
        now = self._look()
        return len(now) == len(self._seen) and all(map(is_, now, self._seen))

    def changed_value(self) -> str | None:
        """The name of a variable or attribute that now holds another number, flag or tensor."""
        now = self._values()
        if all(map(is_, now, self._seen)):
            return None
        for key, new, old in zip(self._keys, now, self._seen, strict=False):
            if new is not old and (
                isinstance(old, Tensor) or (is_plain(old) and not _same(new, old))
            ):
                return str(key)
        return None

    def accept_changes(self) -> None:
        """The function has just run. Its counters and logs are watched no more."""
        for place, key, new, old in zip(self._places, self._keys, self._values(), self._seen):  # noqa: B905
            if new is not old and type(old) in (int, float):
                self._own.add((id(place), key))
        for container, old in zip(self._containers, self._contents, strict=True):
            new = gc.get_referents(container)
            changed = len(new) != len(old) or any(map(is_not, new, old))
            if changed and not any(isinstance(x, Tensor | nn.Module) for x in new):
                self._own.add(id(container))
        self._walk()

    def _values(self) -> list[Any]:
        return [place.get(key, _MISSING) for place, key in zip(self._places, self._keys)]  # noqa: B905

    def _look(self) -> list[Any]:
        return self._values() + gc.get_referents(*self._containers)

    def _walk(self) -> None:
        known = -1
        while known < len(self._names):  # a new name may lead on from an object that was passed
            known = len(self._names)
            self._places: list[Mapping[Any, Any]] = []
            self._keys: list[Any] = []
            self._containers: list[Any] = []
            queue, found = list(self._roots), set(map(id, self._roots))
            for x in islice(queue, _MAX_OBJECTS):
                for y in self._near(x):
                    if id(y) not in found and not is_plain(y):
                        found.add(id(y))
                        queue.append(y)
        self.modules = [x for x in queue if issubclass(type(x), nn.Module)]
        self._contents = list(map(gc.get_referents, self._containers))
        self._seen = self._look()

    def _near(self, x: Any) -> Iterator[Any]:
        kind = type(x)
        if issubclass(kind, Tensor):
            return
        if issubclass(kind, Marked):
            yield x._target.function
        elif kind is FunctionType:
            yield from x.__closure__ or ()
            for code in _codes(x.__code__) if is_users(x) else ():
                self._names.update(code.co_names, [y for y in code.co_consts if type(y) is str])
                yield from self._entries(x.__globals__, global_names(code))
        elif kind in (MethodType, functools.partial, property, staticmethod, classmethod, tuple):
            yield from islice(gc.get_referents(x), _MAX_ITEMS)
        elif kind is CellType or issubclass(kind, dict | list | set):
            if id(x) not in self._own and len(items := gc.get_referents(x)) <= _MAX_ITEMS:
                self._containers.append(x)
                yield from items
        elif issubclass(kind, ModuleType):
            if x.__name__.partition(".")[0] not in LIBRARIES:
                yield from self._entries(vars(x), self._names & vars(x).keys())
        elif issubclass(kind, type):
            for base in filter(is_users, x.__mro__):
                yield from self._entries(vars(base), self._names & vars(base).keys())
        elif type(own := getattr(x, "__dict__", None)) is dict:
            # A library's layer reads its own attributes, in code that is not followed.
            stock = issubclass(kind, nn.Module) and not all(map(is_users, kind.__mro__[:-2]))
            names = [n for n in own if n in self._names or (stock and not n.startswith("_"))]
            yield from self._entries(own, names)
            yield kind
        else:
            yield from islice(gc.get_referents(x), _MAX_ITEMS)

    def _entries(self, place: Mapping[Any, Any], keys: Any) -> Iterator[Any]:
        for key in keys:
            if key in place and (id(place), key) not in self._own and key != "len":
                self._places.append(place)
                self._keys.append(key)
                yield place[key]


def _same(new: Any, old: Any) -> bool:
    return type(new) is type(old) and bool(new == old)


def _codes(code: CodeType) -> list[CodeType]:
    return [code, *(y for x in code.co_consts if isinstance(x, CodeType) for y in _codes(x))]
