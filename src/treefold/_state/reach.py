"""Open each class of object for a search: find its places, and the objects that it holds."""

import array
import contextvars
import copy
import ctypes
import dataclasses
import gc
import io
import logging
import random
import sys
import threading
import weakref
from _thread import LockType
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ContextDecorator, suppress
from functools import lru_cache, partial, partialmethod
from itertools import chain
from pathlib import PurePath
from types import (
    CellType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
)
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from treefold._device.staged import Staged
from treefold._ir.containers import leaves
from treefold._ir.structure import is_plain
from treefold._ir.values import Placeholder
from treefold._state import places
from treefold._state.caches import CachedResults
from treefold._state.code import (
    PURE,
    is_between_threads,
    is_installed,
    is_standard,
    package_of,
    takes_any_attribute,
)
from treefold._state.extensions import is_foreign
from treefold._state.places import Contents, Field, Gauge, Numbers
from treefold._state.search import ATOMS, CODE, Search
from treefold._state.tables import GRADIENT, VariableTable, dictionary_of, slots_of
from treefold._state.usage import Purpose
from treefold._torch.modules import has_lazy_weights, script_attributes

# Past these sizes a container or array is bulk. An operation's is looked at for each of its calls.
_MAX_ITEMS, _MAX_ITEMS_OF_OPERATION, _BYTES_PER_ITEM = 4096, 256, 16
_MAX_FOLLOWED = 256  # all that lies behind a container of more items is bulk
_MAX_TOTAL_BYTES = 2**27  # of arrays; watching more would cost more than batching gains

_CALLABLES = *CODE, partial, partialmethod, MethodType
_CONSTANT = (
    dataclasses.Field,
    MemberDescriptorType,
    GetSetDescriptorType,
    np.generic,
    np.dtype,
    PurePath,
    CodeType,
    Placeholder,
    Staged,
    range,
    slice,
)
_OUTSIDE = io.IOBase, logging.Logger, random.SystemRandom, torch.UntypedStorage
_IN_MEMORY = io.StringIO, io.BytesIO
_C_DATA = ctypes._SimpleCData, ctypes.Array, ctypes.Structure
_VIEWS: tuple[type, ...] = MappingProxyType, type({}.keys()), type({}.values()), type({}.items())
_CACHED = type(lru_cache(print))
_MEMBERS = "_parameters", "_buffers", "_modules"


class Wraps:
    """A base for treefold's objects that hold some of the user's. Only the latter are watched."""

    _is_operation = False
    _needs_recorder = False
    """Whether it cannot run as plain Python, and so has no loop to fall back on."""

    def _wrapped(self) -> Iterable[object]:
        """Return the user's objects that this one holds."""
        raise NotImplementedError


class Reach(Search):
    """A search that knows where each class of object keeps its state."""

    @property
    def _max_items(self) -> int:
        return _MAX_ITEMS_OF_OPERATION if self.purpose is Purpose.OPERATION else _MAX_ITEMS

    def _open(self, x: Any, is_bulk: bool) -> None:
        kind: type = type(x)
        if takes_any_attribute(x):
            # Every class in C has such methods, and code that calls one there must name it.
            is_in_its_class = self.found[id(x)][1] is getattr(x, "__objclass__", x)
            return None if is_in_its_class else self.usage.widen()
        if self.purpose is Purpose.OPERATION and _is_open_for_reading(x):
            if not self._is_asked_for(x):
                return self._unused.append((x, is_bulk))
            # A loop over its lines makes no call that a profile hook would see.
            self.unwatched = self.unwatched or f"the readable file {self.path(x)!r}"
        if not self.foreign and is_foreign(x):
            # A model may only keep such an object, as it does its tokenizer.
            is_data = not (callable(x) or dictionary_of(x))
            if self.purpose is Purpose.OPERATION and is_data and not self._is_asked_for(x):
                return self._unused.append((x, is_bulk))
            self.foreign = f"{self.path(x) or kind.__name__!r}, which is not written in Python"
            if self.purpose is Purpose.OPERATION:  # whose calls of it would be skipped
                self.unwatched = self.unwatched or self.foreign
        if kind is tuple or kind is frozenset:
            self._meet_items(x, x, is_bulk)
        elif kind is list or kind is dict:
            self._open_container(x, is_bulk)
        elif self.purpose is Purpose.OPERATION and issubclass(kind, logging.Logger):
            self._keep_seldom(places.of_logger(x))
        elif self.purpose is Purpose.EXAMPLES and kind is LockType and not is_bulk:
            self._keep(places.Held(x), is_bulk)
        elif self.purpose is Purpose.WEAVE and issubclass(kind, threading.Event):
            self._keep(Gauge(x, x.is_set), is_bulk)
        elif kind in _IN_MEMORY and self.purpose is not Purpose.WEAVE:
            self._keep(places.of_buffer(x), is_bulk)
        elif _has_no_state(kind, self.purpose is Purpose.WEAVE) or is_plain(x):
            pass
        elif issubclass(kind, Wraps):
            for inner in x._wrapped() if self._enters_operations or not x._is_operation else ():
                self._meet(inner, x, "", is_bulk)
        elif issubclass(kind, _CALLABLES):
            self._open_callable(x, is_bulk)
        elif issubclass(kind, nn.Module):
            self._open_module(x)
        elif kind in weakref.ProxyTypes:
            self._meet(_referent(x), x, "", is_bulk)
        elif kind.__module__ == "contextlib" and issubclass(kind, ContextDecorator):
            self._meet(getattr(x, "func", None), x, "", is_bulk)  # it starts afresh for each call
        elif package_of(kind.__module__) != "treefold":
            is_known = self._open_data(x, is_bulk)
            if not (self._open_attributes(x, is_bulk) or is_known):
                self._note_opaque(x)

    def _open_container(self, x: places.Container, is_bulk: bool) -> None:
        items = (contents := Contents(x)).save()
        contents.is_large = len(items) > self._max_items and not is_bulk
        self._keep(contents, is_bulk or contents.is_large)
        is_global = isinstance(self.found[id(x)][1], NoneType | ModuleType)
        # A package's large registry of all that it can do is watched, and not what is in it.
        if not (is_bulk and is_global and len(items) > _MAX_FOLLOWED):
            self._meet_items(x, items, is_bulk)

    def _meet_items(self, holder: object, items: Sequence[object], is_bulk: bool) -> None:
        count = len(items)
        self.size += count // 16
        is_bulk = is_bulk or count > _MAX_FOLLOWED
        for place, item in () if ATOMS.issuperset(map(type, items)) else enumerate(items):
            is_far = holder is sys.modules and type(item) is ModuleType  # which leads everywhere
            if type(item) not in ATOMS and not is_far:
                key = items[place % (count // 2)] if isinstance(holder, dict) else place
                self._meet(item, holder, f"[{key!r:.40}]" if type(key) in ATOMS else "", is_bulk)

    def _open_data(self, x: Any, is_bulk: bool) -> bool:
        """Open `x` if it is of a built-in class whose state is known, and tell whether it is."""
        kind = type(x)
        if issubclass(kind, Tensor):
            self._open_tensor(x, is_bulk)
        elif issubclass(kind, list | dict | set | deque):
            self._open_container(x, is_bulk)
        elif issubclass(kind, tuple):
            self._meet_items(x, tuple(tuple.__iter__(x)), is_bulk)
        elif issubclass(kind, np.ndarray):
            self._open_array(x, is_bulk)
        elif issubclass(kind, bytearray | array.array):
            read, write = partial(copy.copy, x), partial(x.__setitem__, slice(None))
            self._keep(Gauge(x, read, write), is_bulk or len(x) > self._max_items)
        elif issubclass(kind, _C_DATA):
            if self.purpose is not Purpose.EXAMPLES:  # for examples, C's memory is outside Python
                write_back = partial(_write_memory, x)
                self._keep(Gauge(x, partial(bytes, x), write_back), is_bulk)
        elif issubclass(kind, np.random.Generator):
            self._meet(x.bit_generator, x, "", is_bulk)
        elif issubclass(kind, places.Generator):
            self.generators.append(places.of_generator(x))
        elif kind is CellType:
            self._keep_variable(Field(x, vars(CellType)["cell_contents"], ""), is_bulk)
        elif kind is contextvars.ContextVar:
            if self.purpose is not Purpose.EXAMPLES:  # each example has a context of its own
                self._keep(places.of_context_variable(x), is_bulk)
                self._meet(x.get(None), x, "", is_bulk)
        elif issubclass(kind, weakref.ref):
            self._meet(weakref.ref.__call__(x), x, "", is_bulk)
        elif kind is memoryview and self.purpose is Purpose.OPERATION:
            self._meet(gc.get_referents(*gc.get_referents(x)), x, "", is_bulk)  # none if released
        elif issubclass(kind, _VIEWS):
            self._meet(gc.get_referents(x)[0], x, "", is_bulk)
        else:
            return False
        return True

    def _open_tensor(self, x: Tensor, is_bulk: bool) -> None:
        if (type(x) is not Tensor and is_lazy(x)) or x.is_nested:
            return
        self.tensors.append(x)
        if self.purpose is Purpose.OPERATION:
            self._keep(places.of_traits(x), True)
        elif not x.is_inference():
            self._keep(numbers := Numbers(x), is_bulk or numbers.is_costly)
        if x.requires_grad and x.is_leaf and self.purpose is not Purpose.WEAVE:
            self._add_table(VariableTable(x, GRADIENT, is_bulk))

    def _open_array(self, x: NDArray[np.generic], is_bulk: bool) -> None:
        self._keep_seldom(places.of_attributes(x, "shape", "dtype"))
        if x.dtype.hasobject:
            self._keep(Gauge(x, lambda: list(map(id, x.flat))), is_bulk or x.size > self._max_items)
            self._meet_items(x, x.ravel().tolist(), is_bulk)
        elif x.flags.writeable or (isinstance(x.base, np.ndarray) and x.base.flags.writeable):
            self.size += min(x.nbytes, _MAX_TOTAL_BYTES) // 2**12
            self._bytes, self.has_arrays = self._bytes + x.nbytes, True
            if self._bytes <= _MAX_TOTAL_BYTES:
                self._keep(places.Array(x), is_bulk or x.nbytes > _BYTES_PER_ITEM * self._max_items)
            else:
                self.unwatched = f"{self.path(x)!r}, a writeable array that is too large to watch"
        elif self.purpose is Purpose.OPERATION:  # the owner of its memory may still write to it
            self._meet(x.base, x, "", is_bulk)

    def _open_attributes(self, x: object, is_bulk: bool) -> bool:
        """Watch an object's `__dict__` and slots, and tell whether it has either."""
        kind: type = type(x)
        own, slots = dictionary_of(x), slots_of(kind)
        if isinstance(x, threading.local):  # which has a dictionary for each thread
            self._keep(Gauge(x, lambda: id(vars(x))), is_bulk)
        if own is not None:  # hardly any of these ever gets an attribute
            is_bare = not own and (isinstance(x, Tensor) or kind is OrderedDict)
            self._add_table(VariableTable(x, own, is_bulk or is_bare))
        if slots:
            self._add_table(VariableTable(x, slots, is_bulk))
        if not (isinstance(x, Tensor) or is_installed(kind.__module__)):
            self._keep_seldom(places.of_attributes(x, "__class__"))
        if kind is _CACHED and not is_installed(str(x.__module__)):
            self._open_cached(x)
        self._meet_class(type(x))
        return own is not None or bool(slots)

    def _open_cached(self, x: Any) -> None:
        """Watch an `lru_cache` and its results, and read its function, which a hit would hide."""
        self._keep_seldom(Gauge(x, lambda: x.cache_info()[1:]))
        self._keep(results := CachedResults(x), False)
        for _, result in results.save():
            self._meet(result, x, "", False)
        if type(inner := x.__wrapped__) is FunctionType:
            self._meet(inner, x, "", False)
            self._read_code(inner.__code__, inner.__globals__, {})

    def _open_module(self, x: nn.Module) -> None:
        own, members = vars(x), [getattr(x, name) for name in _MEMBERS]
        if has_lazy_weights(x):
            return self.lazy.append(x)  # its first call changes it for good, as in a loop
        self.modules.append(x)
        self._keep_seldom(places.of_attributes(x, "__class__"))
        self._packages.update([package_of(base.__module__) for base in type(x).__mro__[:-1]])
        if self.purpose is Purpose.WEAVE and isinstance(x, Iterable):  # which may be added to
            self._keep(
                Gauge(x, lambda: tuple(chain(*[getattr(x, y).keys() for y in _MEMBERS])), key="*"),
                False,
            )
        if isinstance(x, torch.jit.ScriptModule):
            self._open_script(x, {name for own in members for name in own.keys()})  # noqa: SIM118
        for variables in (own, *members):
            if isinstance(variables, dict):
                self._add_table(VariableTable(x, variables))
            else:  # a scripted module's
                for name, member in variables.items():
                    self._meet(member, x, name, False)
        self._meet_class(type(x))

    def _open_script(self, x: torch.jit.ScriptModule, members: set[str]) -> None:
        """Watch what a scripted module keeps in C++, such as its training flag or a state."""

        def read(name: str) -> tuple[list[int], object]:
            value = getattr(x, name)  # the ids come first, as `==` cannot tell tensors apart
            return [id(y) for y in leaves(value) if isinstance(y, Tensor)], value

        def write(name: str, saved: tuple[object, object]) -> None:
            setattr(x, name, saved[1])

        for name, value in script_attributes(x):
            is_data = not any(isinstance(y, torch.ScriptObject) for y in leaves(value))
            if is_data and name not in members and name != "_is_full_backward_hook":
                self._keep(Gauge(x, partial(read, name), partial(write, name), name), False)
                self._meet(value, x, name, False)

    def _note_opaque(self, x: object) -> None:
        """Note an object whose state cannot be seen from Python."""
        kind = type(x)
        name = f"{self.path(x) or 'an argument'!r}, a {kind.__name__}"
        if issubclass(kind, Iterator):
            self.unwatched = self.unwatched or name
        is_value = kind.__hash__ not in (None, object.__hash__) or kind is object
        if not (is_value or callable(x)):
            self.opaque = self.opaque or name
        home = package_of(kind.__module__).lstrip("_")
        is_outside = not is_value and is_standard(home) and home not in PURE
        if self.purpose is Purpose.OPERATION and is_outside:
            self.unwatched = self.unwatched or name  # such as mapped memory or a database


def _is_open_for_reading(x: object) -> bool:
    """Tell whether this is a file that can be read, other than one that is kept in memory."""
    if not issubclass(type(x), io.IOBase) or type(x) in _IN_MEMORY:
        return False
    with suppress(ValueError):  # it is closed
        return cast(io.IOBase, x).readable()
    return False


@lru_cache(maxsize=1024)
def _has_no_state(kind: type, only_reads: bool) -> bool:
    """Tell whether a class is immutable, or serves files or threads, which nothing can undo."""
    # A weave undoes nothing, so it may watch the attributes of a user's own subclass.
    bases = [x for x in kind.__mro__[: 1 if only_reads else None] if x is not threading.local]
    is_shared = any(is_between_threads(x.__module__) for x in bases)
    return is_shared or issubclass(kind, _CONSTANT + _OUTSIDE)


def _write_memory(x: Any, saved: bytes) -> None:
    ctypes.memmove(ctypes.addressof(x), saved, len(saved))


def _referent(proxy: object) -> object:
    """Return the object behind a weak proxy, or None if it is gone."""
    try:
        return getattr(proxy.__sizeof__, "__self__", None)
    except ReferenceError:
        return None
