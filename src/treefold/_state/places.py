"""The places in which Python state is kept: variables, containers, arrays, tensors and generators.

Each place can save what it holds, compare that with what it holds later, and usually put it back.
Torch's function modes must be off meanwhile, or they would take this for the example's own work.
"""

import ctypes
import decimal
import io
import logging
import pickle
import random
from _thread import LockType
from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from itertools import chain
from operator import attrgetter, is_
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any, Final, Generic, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from treefold._ir.structure import is_plain
from treefold._torch.compare import are_identical
from treefold._torch.internals import tracked_version

Saved = TypeVar("Saved", covariant=True)
Descriptor = MemberDescriptorType | GetSetDescriptorType
Container = list[object] | dict[object, object] | set[object] | deque[object]
Generator = random.Random | np.random.RandomState | np.random.BitGenerator | torch.Generator

MISSING: Final = object()
"""What a variable holds before it is assigned."""

UNASSIGNED = AttributeError, ValueError, KeyError
"""The errors that reading an unassigned variable may raise."""

Condition = tuple[str, *tuple[object, ...]]
"""A Python expression with fields such as `{0}`, and then the objects that they stand for."""

_MAX_COPIED = 2**22  # numbers in a tensor; a larger one is watched, but cannot be put back
_MAX_BYTES = 2**13  # of a tensor whose numbers are compared at every check


class Place(ABC, Generic[Saved]):
    """One piece of state. `holder` is the object that has it, and `key` its name there, if any."""

    __slots__ = ("holder", "is_bulk", "key")

    def __init__(self, holder: object, key: str = "") -> None:
        self.holder, self.key = holder, key
        self.is_bulk = False
        """Whether it is large data or code, which costs too much to check at every call."""

    @abstractmethod
    def save(self) -> Saved:
        """Return the present state, in the form that the other methods take as `saved`."""

    @abstractmethod
    def holds(self, saved: Any) -> bool:
        """Tell whether the state is still the one that was saved."""

    @abstractmethod
    def put(self, saved: Any) -> None:
        """Restore the state that `save` returned."""

    @abstractmethod
    def conditions(self, saved: Any) -> list[Condition]:
        """Return quick conditions that all hold only while the saved state is unchanged."""

    @property
    def cost(self) -> int:
        """The time that testing `conditions` takes, in units of one variable's 25 ns."""
        return 1

    def can_put(self, saved: Any) -> bool:
        return True

    def leads_elsewhere(self, old: Any, new: Any) -> bool:
        """Tell whether a change between two saved states may alter which objects can be reached."""
        return False

    @property
    def is_gradient(self) -> bool:
        return self.key == "grad" and hasattr(type(self.holder), "grad_fn")


def same(new: object, old: object) -> bool:
    """Tell whether two values are indistinguishable, except by `is` on a number or string."""
    return new is old or (type(new) is type(old) and is_plain(old) and repr(new) == repr(old))


class Variable(Place[object]):
    """An attribute, a global or a variable of a closure. It is compared by identity."""

    __slots__ = ()

    @abstractmethod
    def save(self) -> object:
        """Return the variable's value, or `MISSING`."""

    @abstractmethod
    def _write(self, value: object) -> None: ...

    @abstractmethod
    def _delete(self) -> None: ...

    def holds(self, saved: object) -> bool:
        return same(self.save(), saved)

    def leads_elsewhere(self, old: object, new: object) -> bool:
        return not (self.is_gradient or all(x is MISSING or is_plain(x) for x in (old, new)))

    def put(self, saved: object) -> None:
        if saved is not MISSING:
            self._write(saved)
        elif self.save() is not MISSING:
            self._delete()


class TableEntry(Variable):
    """A variable in a table, such as the `__dict__` of its holder."""

    __slots__ = ("_table",)

    def __init__(self, holder: object, table: Mapping[str, object], name: str) -> None:
        super().__init__(holder, name)
        self._table = table

    def save(self) -> object:
        return self._table.get(self.key, MISSING)

    def conditions(self, saved: object) -> list[Condition]:
        if (value := self.save()) is MISSING:
            return [("{1} not in {0}", self._table, self.key)]
        return [("{0}[{1}] is {2}", self._table, self.key, value)]

    def _write(self, value: object) -> None:
        if isinstance(self._table, dict):
            self._table[self.key] = value
        else:  # a class shows only a proxy of its table
            type.__setattr__(cast(type, self.holder), self.key, value)

    def _delete(self) -> None:
        if isinstance(self._table, dict):
            del self._table[self.key]
        else:
            type.__delattr__(cast(type, self.holder), self.key)


class ModuleSetting(TableEntry):
    """A global of Python's own, such as `sys.stdout`. Nothing is watched in what it holds."""

    __slots__ = ()

    def leads_elsewhere(self, old: object, new: object) -> bool:
        return False


class Field(Variable):
    """A variable that its holder keeps outside any table, and gives access to by a descriptor."""

    __slots__ = ("_descriptor",)

    def __init__(self, holder: object, descriptor: Descriptor, name: str) -> None:
        super().__init__(holder, name)
        self._descriptor = descriptor

    def save(self) -> object:
        try:
            return self._descriptor.__get__(self.holder)
        except UNASSIGNED:
            return MISSING

    def conditions(self, saved: object) -> list[Condition]:
        if (value := self.save()) is MISSING:
            return [("{0}() is {1}", self.save, MISSING)]
        return [("{0}({1}) is {2}", self._descriptor.__get__, self.holder, value)]

    def _write(self, value: object) -> None:
        self._descriptor.__set__(self.holder, value)

    def _delete(self) -> None:
        self._descriptor.__delete__(self.holder)


class Contents(Place[list[object]]):
    """The items of a list, set or deque, or the keys and then the values of a dictionary."""

    __slots__ = ("_kind", "is_large")
    holder: Container

    def __init__(self, holder: Container) -> None:
        super().__init__(holder)
        # The built-in class is used throughout, since a subclass may count or refuse accesses.
        self._kind: Any = next(x for x in type(holder).__mro__ if x in _CONTAINERS)
        self.is_large = False
        """Whether it is bulk only because of its length, which quick checks still compare."""

    @property
    def size(self) -> int:
        return int(self._kind.__len__(self.holder))

    @property
    def views(self) -> tuple[Iterable[object], ...]:
        kind, holder = self._kind, self.holder
        if isinstance(holder, dict):
            return kind.keys(holder), kind.values(holder)
        return (holder if type(holder) is kind else _Items(partial(kind.__iter__, holder)),)

    @property
    def cost(self) -> int:
        return 1 + self.size * len(self.views) // 3

    def same_size(self) -> Condition:
        if type(self.holder) is not self._kind:
            return "{0}({1}) == {2}", self._kind.__len__, self.holder, self.size
        size = self.size
        return ("len({0}) == {1}", self.holder, size) if size else ("not {0}", self.holder)

    def conditions(self, saved: object) -> list[Condition]:
        views = self.views if self.size else ()
        return [self.same_size(), *[("all(map(is_, {0}, {1}))", x, list(x)) for x in views]]

    def save(self) -> list[object]:
        return list(chain(*self.views))

    def holds(self, saved: list[object]) -> bool:
        now = self.save()
        if len(now) != len(saved):
            return False
        if self._kind is set:  # whose order changes when it is filled again
            return set(map(id, now)) == set(map(id, saved))
        return all(map(is_, now, saved)) or all(map(same, now, saved))

    def leads_elsewhere(self, old: list[object], new: list[object]) -> bool:
        return not all(map(is_plain, chain(old, new)))

    def put(self, saved: list[object]) -> None:
        kind, half = self._kind, len(saved) // 2
        kind.clear(self.holder)
        if isinstance(self.holder, dict):
            for key, value in zip(saved[:half], saved[half:], strict=True):
                kind.__setitem__(self.holder, key, value)
        else:
            getattr(kind, "update" if kind is set else "extend")(self.holder, saved)


_CONTAINERS = frozenset([list, dict, OrderedDict, set, deque])


class _Items:
    def __init__(self, iterate: Callable[[], Iterator[object]]) -> None:
        self._iterate = iterate

    def __iter__(self) -> Iterator[object]:
        return self._iterate()


class Gauge(Place[object]):
    """State that is not made of Python objects. A function reads it, and `==` compares it."""

    __slots__ = ("_write", "read")

    def __init__(
        self,
        holder: object,
        read: Callable[[], object],
        write: Callable[[Any], object] | None = None,
        key: str = "",
    ) -> None:
        super().__init__(holder, key)
        self.read, self._write = read, write

    def save(self) -> object:
        return self.read()

    def holds(self, saved: object) -> bool:
        return self.read() == saved

    def conditions(self, saved: object) -> list[Condition]:
        return [("{0}() == {1}", self.read, self.read())]

    def put(self, saved: object) -> None:
        assert self._write is not None
        self._write(saved)

    def can_put(self, saved: object) -> bool:
        return self._write is not None


class Array(Place[bytes]):
    """The numbers in a NumPy array."""

    __slots__ = ()
    holder: NDArray[np.generic]

    def save(self) -> bytes:
        return np.ndarray.tobytes(self.holder)

    def holds(self, saved: bytes) -> bool:
        """Compare in place, since copying a large array takes several times as long."""
        memory = np.ascontiguousarray(self.holder).reshape(-1).view(np.uint8).data
        return len(saved) == len(memory) and saved.startswith(memory)

    def conditions(self, saved: bytes) -> list[Condition]:
        if len(saved) > _MAX_BYTES:
            return [("{0}({1})", self.holds, saved)]
        return [("{0}({1}) == {2}", np.ndarray.tobytes, self.holder, saved)]

    @property
    def cost(self) -> int:
        return 4 + self.holder.nbytes // 250

    def put(self, saved: bytes) -> None:
        x = self.holder
        x[...] = np.frombuffer(saved, x.dtype).reshape(x.shape)

    def can_put(self, saved: bytes) -> bool:
        return self.holder.flags.writeable and len(saved) == self.holder.nbytes


class Numbers(Place[tuple[int, Tensor | None]]):
    """The numbers in a tensor. A weight is compared by version, and most others with a copy."""

    __slots__ = ("_is_copied",)
    holder: Tensor

    def __init__(self, x: Tensor) -> None:
        super().__init__(x)
        self._is_copied = _is_data_on_host(x) and x.numel() <= _MAX_COPIED

    def start_copying(self) -> bool:
        """Compare with a copy from now on, however large that is. Tell whether that is new."""
        is_new = not self._is_copied and _is_data_on_host(self.holder)
        self._is_copied |= is_new
        return is_new

    def conditions(self, saved: object) -> list[Condition]:
        x = self.holder
        # The version misses writes through NumPy or `.data`, and those of BatchNorm.
        if self._is_copied and type(x) is Tensor and x.nbytes <= _MAX_BYTES:
            return [("{0}({1}) == {2}", _bytes, x, _bytes(x))]
        if self.is_costly:
            return [("{0}({1})", self.holds, saved)]
        same_version = "{0}({1}) == {2}", tracked_version, x, tracked_version(x)
        return [same_version, *[("not {0}({1})", is_lent, x)] * self._is_copied]

    @property
    def is_costly(self) -> bool:
        """Whether the tensor is large and must be compared in full, as NumPy can write to it."""
        x = self.holder
        return self._is_copied and x.nbytes > _MAX_BYTES and is_lent(x)

    @property
    def cost(self) -> int:
        return 40 + (self.is_costly and self.holder.nbytes // 250)

    def save(self) -> tuple[int, Tensor | None]:
        copy = self.holder.detach().clone() if self._is_copied else None
        return tracked_version(self.holder), copy

    def holds(self, saved: tuple[int, Tensor | None]) -> bool:
        x, (version, copy) = self.holder, saved
        return tracked_version(x) == version if copy is None else are_identical(x, copy)

    def put(self, saved: tuple[int, Tensor | None]) -> None:
        assert saved[1] is not None
        self.holder.data.copy_(saved[1])

    def can_put(self, saved: tuple[int, Tensor | None]) -> bool:
        return saved[1] is not None and _traits(self.holder) == _traits(saved[1])


def _is_data_on_host(x: Tensor) -> bool:
    is_weight = x.requires_grad or isinstance(x, nn.Parameter)
    return x.is_cpu and x.layout == torch.strided and not is_weight


def is_lent(x: Tensor) -> bool:
    """Tell whether a tensor may share its memory with NumPy, which makes it unresizable."""
    is_plain_tensor = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided
    return is_plain_tensor and x.is_cpu and not x.untyped_storage().resizable()


def _bytes(x: Tensor) -> object:
    """Return a tensor's bytes, or else its version. `numpy()` would make it unresizable."""
    is_one_block = x.is_cpu and x.is_contiguous()
    return ctypes.string_at(x.data_ptr(), x.nbytes) if is_one_block else tracked_version(x)


_traits = attrgetter("shape", "dtype", "device", "requires_grad")


def of_traits(x: Tensor) -> Gauge:
    """Watch a tensor's shape, dtype, device and `requires_grad`: all that a trace depends on."""
    return Gauge(x, partial(_traits, x))


def of_attributes(x: object, *names: str) -> Gauge:
    return Gauge(x, partial(attrgetter(*names), x), key=names[0])


def of_buffer(x: io.StringIO | io.BytesIO) -> Gauge:
    """Watch the contents and the position of a file in memory."""

    def write(saved: tuple[Any, int]) -> None:
        x.seek(0)
        x.truncate(x.write(saved[0]))
        x.seek(saved[1])

    return Gauge(x, lambda: None if x.closed else (x.getvalue(), x.tell()), write)


class Held(Gauge):
    """The state of a lock. Putting it back does nothing, as unwinding an example releases it."""

    def __init__(self, lock: LockType) -> None:
        super().__init__(lock, lock.locked, lambda _: None)


def of_logger(x: logging.Logger) -> Gauge:
    """Watch the settings that decide which messages a logger drops."""
    return Gauge(x, lambda: (x.getEffectiveLevel(), x.disabled, x.manager.disable))


def of_context_variable(x: ContextVar[object]) -> Gauge:
    """Watch a context variable. Its value's id comes first, so that `__eq__` is never called."""
    return Gauge(x, lambda: (id(value := x.get(None)), value), lambda saved: x.set(saved[1]))


_OF_DECIMALS = attrgetter("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
CONTEXTS: Mapping[str, Callable[[], object]] = {
    "decimal": lambda: _OF_DECIMALS(decimal.getcontext()),
    "numpy": lambda: (np.geterr(), np.get_printoptions()),
}
"""By package, a function that reads the settings which its code in C takes from the context."""


def of_generator(x: Generator) -> Gauge:
    if isinstance(x, random.Random):
        return Gauge(x, x.getstate, x.setstate)
    if isinstance(x, torch.Generator):
        return Gauge(
            x,
            lambda: x.get_state().numpy().tobytes(),
            lambda saved: x.set_state(torch.frombuffer(bytearray(saved), dtype=torch.uint8)),
        )
    # NumPy's states hold arrays, which do not compare with `==`.
    if isinstance(x, np.random.RandomState):
        read, write = partial(x.get_state, legacy=False), x.set_state
    else:
        read, write = partial(getattr, x, "state"), partial(setattr, x, "state")
    return Gauge(x, lambda: pickle.dumps(read()), lambda saved: write(pickle.loads(saved)))


def global_generators() -> dict[str, Generator]:
    """Return the generators behind `torch`, `numpy.random` and `random`, by name."""
    on_devices = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return {
        "torch.default_generator": torch.default_generator,
        **{f"torch.cuda.default_generators[{i}]": x for i, x in enumerate(on_devices)},
        "numpy.random": getattr(np.random.rand, "__self__"),  # noqa: B009
        "random": getattr(random.seed, "__self__"),  # noqa: B009
    }
