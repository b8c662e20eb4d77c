"""The places in which Python state is kept: variables, containers, arrays, tensors and generators.

Each place can save what it holds, compare that with what it holds later, and usually put it back.
Torch's function modes must be off meanwhile, or they would take this for the example's own work.
"""

import pickle
import random
from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import chain
from operator import attrgetter, is_
from typing import Any, Final, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from treefold._ir.structure import is_plain
from treefold._torch.compare import are_identical

Saved = TypeVar("Saved")
Container = list[Any] | dict[Any, Any] | set[Any] | deque[Any]
Generator = random.Random | np.random.RandomState | np.random.BitGenerator | torch.Generator

MISSING: Final = object()
"""What a variable holds before it is assigned."""

UNASSIGNED = AttributeError, ValueError, LookupError
"""What reading one may raise then: a slot, a variable of a closure, or a context variable."""

_MAX_COPIED = 2**22  # numbers in a tensor; a larger one is watched, but cannot be put back


class Place(ABC, Generic[Saved]):
    """One piece of state. `holder` is the object that has it, and `key` its name there, if any."""

    __slots__ = ("holder", "is_bulk", "key")

    def __init__(self, holder: object, key: str = "") -> None:
        self.holder, self.key = holder, key
        self.is_bulk = False
        """Whether it is data or code, of which there is too much to look at often."""

    @abstractmethod
    def save(self) -> Saved: ...

    @abstractmethod
    def holds(self, saved: Saved) -> bool:
        """Whether it is as it was when this was saved."""

    @abstractmethod
    def put(self, saved: Saved) -> None: ...

    def can_put(self, saved: Saved) -> bool:
        return True


def same(new: object, old: object) -> bool:
    """Whether no code could tell two values apart, other than by `is` on a number or string."""
    return new is old or (type(new) is type(old) and is_plain(old) and repr(new) == repr(old))


class Variable(Place[object]):
    """An attribute, a global or a variable of a closure. It is compared by identity."""

    __slots__ = ("_delete", "_write", "read")

    def __init__(
        self,
        holder: object,
        key: str,
        read: Callable[[], object],
        write: Callable[[object], object],
        delete: Callable[[], object],
    ) -> None:
        """`read` may raise one of `UNASSIGNED` while the variable has no value."""
        super().__init__(holder, key)
        self.read, self._write, self._delete = read, write, delete

    @staticmethod
    def attribute(holder: object, name: str, key: str | None = None) -> "Variable":
        read, write, delete = (partial(x, holder, name) for x in (getattr, setattr, delattr))
        return Variable(holder, name if key is None else key, read, write, delete)

    @staticmethod
    def entry(holder: object, table: Mapping[str, object], name: str) -> "Variable":
        """The one that `table`, such as the holder's `__dict__`, has by this name."""
        read = partial(table.get, name, MISSING)
        if isinstance(table, dict):
            return Variable(
                holder, name, read, partial(table.__setitem__, name), partial(table.pop, name)
            )
        write = partial(type.__setattr__, holder, name)  # a class shows only a proxy of its table
        return Variable(holder, name, read, write, partial(type.__delattr__, holder, name))

    def save(self) -> object:
        try:
            return self.read()
        except UNASSIGNED:
            return MISSING

    def holds(self, saved: object) -> bool:
        return same(self.save(), saved)

    def put(self, saved: object) -> None:
        if saved is not MISSING:
            self._write(saved)
        elif self.save() is not MISSING:
            self._delete()


class Contents(Place[list[object]]):
    """The items of a list, set or deque, or the keys and then the values of a dictionary."""

    __slots__ = ("_kind", "is_large", "size", "views")

    def __init__(self, holder: Container) -> None:
        super().__init__(holder)
        # The built-in class is used throughout, since a subclass may count or refuse accesses.
        kind: Any = next(x for x in type(holder).__mro__ if x in _CONTAINERS)
        self._kind, self.size = kind, partial(kind.__len__, holder)
        self.is_large = False
        """Whether it is bulk only for its size, which alone is then looked at often."""
        self.views: tuple[Iterable[object], ...] = (holder,)
        if isinstance(holder, dict):
            self.views = kind.keys(holder), kind.values(holder)
        elif type(holder) is not kind:
            self.views = (_Items(partial(kind.__iter__, holder)),)

    def save(self) -> list[object]:
        return list(chain(*self.views))

    def holds(self, saved: list[object]) -> bool:
        now = self.save()
        if len(now) != len(saved):
            return False
        if self._kind is set:  # whose order changes when it is filled again
            return set(map(id, now)) == set(map(id, saved))
        return all(map(is_, now, saved)) or all(map(same, now, saved))

    def put(self, saved: list[object]) -> None:
        kind, half = self._kind, len(saved) // 2
        kind.clear(self.holder)
        if isinstance(self.holder, dict):
            for key, value in zip(saved[:half], saved[half:], strict=True):
                kind.__setitem__(self.holder, key, value)
        else:
            (kind.update if kind is set else kind.extend)(self.holder, saved)


_CONTAINERS = frozenset([list, dict, OrderedDict, set, deque])


class _Items:
    def __init__(self, iterate: Callable[[], Any]) -> None:
        self._iterate = iterate

    def __iter__(self) -> Any:
        return self._iterate()


class Gauge(Place[object]):
    """State that is not made of Python objects. It is read as a value, and compared by equality."""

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

    def put(self, saved: object) -> None:
        assert self._write is not None
        self._write(saved)

    def can_put(self, saved: object) -> bool:
        return self._write is not None


class Numbers(Place[tuple[int, Tensor | None]]):
    """The numbers in a tensor, known by its version. Of a small one that is no weight, a copy."""

    __slots__ = ("read",)
    holder: Tensor

    def __init__(self, holder: Tensor) -> None:
        super().__init__(holder)
        self.read = partial(getattr, holder, "_version")

    def save(self) -> tuple[int, Tensor | None]:
        x = self.holder
        is_cheap = x.is_cpu and x.layout == torch.strided and x.numel() <= _MAX_COPIED
        is_copied = is_cheap and not (x.requires_grad or isinstance(x, nn.Parameter))
        return self.read(), x.clone() if is_copied else None

    def holds(self, saved: tuple[int, Tensor | None]) -> bool:
        """The copy also shows writes that the version misses, such as BatchNorm's."""
        x, (version, copy) = self.holder, saved
        if copy is None:
            return bool(self.read() == version)
        return are_identical(x, copy) and not x.requires_grad

    def put(self, saved: tuple[int, Tensor | None]) -> None:
        assert saved[1] is not None
        self.holder.data.copy_(saved[1])

    def can_put(self, saved: tuple[int, Tensor | None]) -> bool:
        return saved[1] is not None and _traits(self.holder) == _traits(saved[1])


_traits = attrgetter("shape", "dtype", "device", "requires_grad")


def of_traits(x: Tensor) -> Gauge:
    """All that a trace or a probe knows of a tensor whose numbers it reads when it runs."""
    return Gauge(x, partial(_traits, x))


def of_array(x: np.ndarray[Any, Any]) -> Gauge:
    def write(saved: bytes) -> None:
        x[...] = np.frombuffer(saved, x.dtype).reshape(x.shape)

    return Gauge(x, partial(np.ndarray.tobytes, x), write if x.flags.writeable else None)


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
    """Those behind the functions of `torch`, `numpy.random` and `random`, by those names."""
    on_devices = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return {
        "torch.default_generator": torch.default_generator,
        **{f"torch.cuda.default_generators[{i}]": x for i, x in enumerate(on_devices)},
        "numpy.random": np.random.rand.__self__,
        "random": random.seed.__self__,
    }
