"""Notice when something that a traced function may have read is no longer the same.

From the function, it follows variables, containers, and the attributes whose names occur in the
code that is met on the way. So a flag, a number or a replaced weight makes a trace stale, and an
attribute that the function never names does not.
"""

import dis
import functools
import gc
import logging
import random
import re
import sys
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from itertools import islice
from operator import attrgetter, is_
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from treefold._ir.structure import is_plain
from treefold._ops.namespace import LIBRARIES, global_names
from treefold._ops.target import Marked, same_objects

_MAX_ITEMS, _MAX_OBJECTS = 2000, 20_000  # a larger container is data
_OF_MODULES = """forward training _parameters _buffers _modules _forward_hooks _forward_pre_hooks
_backward_hooks _backward_pre_hooks"""
_BOOKKEEPING = frozenset(vars(nn.Module()))
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState
_MISSING = object()
_traits = attrgetter("shape", "dtype", "device", "requires_grad")


class _Variable:
    """One of an enclosing function, as a mapping from its name."""

    def __init__(self, cell: CellType) -> None:
        self._cell = cell

    def get(self, _: str, missing: Any) -> Any:
        return (gc.get_referents(self._cell) or [missing])[0]


class Watch:
    def __init__(self, root: Any) -> None:
        self._roots, self._names = [root], set(_OF_MODULES.split())
        self._variables: dict[int, _Variable] = {}
        self._own: set[Hashable] = set()  # its counters and logs
        self.obstacle = ""
        """Why no trace of the function can be trusted, if so."""
        self._walk()

    def add(self, root: Any) -> None:
        if not any(root is x for x in self._roots):
            self._roots.append(root)
            self._walk()

    def is_current(self) -> bool:
        now = self._values() + gc.get_referents(*self._containers)
        if not same_objects(now, self._seen):
            return False
        if list(map(len, self._dicts)) != self._lengths and self._named() != self._keys_seen:
            return False
        return self._sizes() == self._sizes_seen

    def changed_value(self) -> str | None:
        """The name of a variable or attribute that now holds another number, flag or tensor."""
        now = self._values()
        if all(map(is_, now, self._seen)):
            return None
        for key, new, old in zip(self._keys, now, self._seen, strict=False):
            is_weight = isinstance(old, Tensor) and key in self._loads
            if new is not old and (is_weight or (is_plain(old) and not _same(new, old))):
                return str(key)
        return None

    def accept_changes(self) -> None:
        """The function has just run. What it only counts or logs in is watched no more."""
        places = zip(self._getters, self._keys, self._values(), self._seen, strict=False)
        for get, key, new, old in places:
            if type(old) in (int, float) and not _same(new, old):
                self._own.add((id(get.__self__), key))
                if self._loads[key] > 1:
                    self.obstacle = f"both changes and reads {key!r}"
        for container, old in zip(self._containers, self._contents, strict=True):
            new = gc.get_referents(container)
            if len(new) > len(old) and not any(isinstance(x, Tensor | nn.Module) for x in new):
                self._own.add(id(container))
        self._walk()

    def _values(self) -> list[Any]:
        return [get(key, _MISSING) for get, key in zip(self._getters, self._keys, strict=True)]

    def _sizes(self) -> list[Any]:
        return [*map(len, self._tables), *map(_traits, self._tensors)]

    def _named(self) -> list[Any]:
        return [self._names & x.keys() for x in self._dicts]

    def _walk(self) -> None:
        known = -1
        while known < len(self._names):  # a new name may lead on from an object that was passed
            known, self._loads = len(self._names), Counter[str]()
            self._getters: list[Any] = []
            self._keys: list[Any] = []
            self._dicts: list[Any] = []  # in which a name may appear
            self._tables: list[Any] = []  # in which any key may
            self._containers: list[Any] = []
            queue, found = list(self._roots), set(map(id, self._roots))
            for x in islice(queue, _MAX_OBJECTS):
                for y in self._near(x):
                    if id(y) not in found and not is_plain(y):
                        found.add(id(y))
                        queue.append(y)
        self.modules = [x for x in queue if issubclass(type(x), nn.Module)]
        if any(issubclass(type(x), _GENERATORS) for x in queue):
            self.obstacle = "has a random generator of Python's or NumPy's"
        self._tensors = [x for x in queue if type(x) in (Tensor, nn.Parameter) and not x.is_nested]
        self._sizes_seen = self._sizes()
        self._lengths, self._keys_seen = list(map(len, self._dicts)), self._named()
        self._contents = list(map(gc.get_referents, self._containers))
        self._seen = self._values() + gc.get_referents(*self._containers)

    def _near(self, x: Any) -> Iterator[Any]:
        kind = type(x)
        if issubclass(kind, Tensor | logging.Logger):
            return
        if issubclass(kind, Marked):
            yield x._target.function
        elif kind is FunctionType:
            yield from self._of_function(x)
        elif kind in (MethodType, staticmethod, classmethod):
            yield from (x.__func__, getattr(x, "__self__", None))
        elif issubclass(kind, ModuleType):
            if _is_own(x.__name__) or x.__name__ == "os":
                yield from self._attributes(vars(x), ())
        elif issubclass(kind, type):
            for base in filter(_is_users, x.__mro__):
                special = [name for name in vars(base) if name.startswith("__")]
                methods = [name for name in special if type(vars(base)[name]) is FunctionType]
                ran_before = ["__init__"] * issubclass(x, nn.Module)
                yield from self._attributes(vars(base), set(methods).difference(ran_before))
        elif issubclass(kind, dict):
            if len(x) <= _MAX_ITEMS:
                self._tables.append(x)
                yield from self._entries(x, list(dict.keys(x)))
            if kind is not dict and (_is_users(kind) or getattr(x, "__dict__", None)):
                yield from (kind, getattr(x, "__dict__", None))
        elif type(own := getattr(x, "__dict__", None)) is dict and kind is not functools.partial:
            # A library's code is not followed, so any attribute may be one that it reads.
            is_stock = any(
                not _is_users(base) for base in kind.__mro__[:-1] if base is not nn.Module
            )
            stock = own.keys() - _BOOKKEEPING if is_stock else ()
            yield from self._attributes(own, stock)
            yield kind
        elif id(x) not in self._own and len(items := gc.get_referents(x)) <= _MAX_ITEMS:
            self._containers.append(x)
            yield from items

    def _of_function(self, function: FunctionType) -> Iterator[Any]:
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            yield from self._entries(self._variables.setdefault(id(cell), _Variable(cell)), [name])
        if not _is_users(function):
            return
        yield from (function.__defaults__, function.__kwdefaults__)
        for code in _codes(function.__code__):
            self._names.update(code.co_names, [x for x in code.co_consts if type(x) is str])
            self._loads.update(_loaded(code))
            yield from self._entries(function.__globals__, set(global_names(code)) - {"len"})
            yield from map(sys.modules.get, _imported(code))

    def _attributes(self, place: Any, others: Iterable[str]) -> Iterator[Any]:
        self._dicts.append(place)
        return self._entries(place, (self._names & place.keys()).union(others))

    def _entries(self, place: Any, keys: Iterable[Any]) -> Iterator[Any]:
        get = dict.get.__get__(place) if isinstance(place, dict) else place.get
        for key in keys:
            if (id(place), key) not in self._own:
                self._getters.append(get)
                self._keys.append(key)
                yield get(key, _MISSING)


def _is_users(x: Any) -> bool:
    return _is_own(str(x.__module__))


@functools.lru_cache(maxsize=1024)
def _is_own(module: str) -> bool:
    """Whether it is neither Python's nor an installed package's, which are too large to follow."""
    path = str(getattr(sys.modules.get(module), "__file__", ""))
    return module.partition(".")[0] not in LIBRARIES and not re.search("(site|dist)-packages", path)


def _same(new: Any, old: Any) -> bool:
    return type(new) is type(old) and bool(new == old)


def _codes(code: CodeType) -> list[CodeType]:
    return [code, *(y for x in code.co_consts if isinstance(x, CodeType) for y in _codes(x))]


@functools.lru_cache(maxsize=1024)
def _loaded(code: CodeType) -> list[str]:
    steps = dis.get_instructions(code)
    return [x.argval for x in steps if x.opname in ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF")]


@functools.lru_cache(maxsize=1024)
def _imported(code: CodeType) -> list[str]:
    return [x.argval for x in dis.get_instructions(code) if x.opname == "IMPORT_NAME"]
