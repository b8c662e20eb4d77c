"""Stand-ins for all that is neither a tensor nor a plain value, on which no code of its own runs.

Statements without tensors run as Python for each example. They must have no effect, whichever way
they go. So they get the model and their arguments only as stand-ins that can be looked into.
"""

import builtins
import inspect
import math
from collections import OrderedDict, _tuplegetter  # type: ignore[attr-defined]
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import (
    BuiltinFunctionType,
    EllipsisType,
    FunctionType,
    MemberDescriptorType,
    ModuleType,
    NoneType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from treefold._lockstep.columns import Store, pack
from treefold._lockstep.expressions import ITERATORS
from treefold._lockstep.handles import Handle, Opaque, StandIn
from treefold._ragged.ragged import is_group
from treefold._record.arguments import MAX_STACKED_REUSED
from treefold._state.code import words

PLAIN = frozenset([int, float, bool, complex, str, bytes, NoneType, EllipsisType, range])
PLAIN |= {torch.dtype, torch.device, torch.Size}
SCALARS = frozenset(np.dtype(x).type for x in "?bhilqBHILQefdFD")
"""The classes of NumPy's numbers."""
_AS_THEY_ARE = PLAIN | SCALARS
_NOBODYS = nn.Module, FunctionType, ModuleType, type  # even as arguments, these are the model's
_BUILT_IN = words("len min max abs int float bool range round list tuple sorted all any divmod pow")
_PURE = [*(getattr(builtins, x) for x in _BUILT_IN), *vars(math).values(), *SCALARS]
_PURE_IDS = {id(x) for x in _PURE if isinstance(x, BuiltinFunctionType | type)}
_SEQUENCES = frozenset([tuple, list, nn.ModuleList, nn.Sequential, nn.ParameterList])
_MAPPINGS = frozenset([dict, OrderedDict, nn.ModuleDict, nn.ParameterDict])
_BIND_ONLY = classmethod, staticmethod, MemberDescriptorType, _tuplegetter
_MISSING = object()
GRAD_MODES = {torch.no_grad: torch.no_grad(), torch.enable_grad: torch.enable_grad()}
"""One manager of each class, which stands for all that a `with` is given."""


def is_pure(x: object) -> bool:
    """Tell whether something is one of Python's functions that only compute a result."""
    return id(x) in _PURE_IDS


def is_named_tuple(cls: type) -> bool:
    return cls.__bases__ == (tuple,) and "_fields" in vars(cls)


def is_constant(x: Any) -> bool:
    """Tell whether examples can share a value, since nothing that they do can change it."""
    if (cls := type(x)) is HeldObject:
        return not holding(x).is_own
    if cls is tuple:
        return all(map(is_constant, x))
    return cls in _AS_THEY_ARE or is_pure(x) or cls is Closure


class Lifter:
    """Makes the stand-ins of a batch.

    Examples get NumPy's arrays as they are, so `watch` is called first, to save what they may
    change.
    """

    def __init__(self, store: Store, watch: Callable[[], None]) -> None:
        self.store, self._watch, self._known = store, watch, dict[int, Any]()
        self._kept: list[object] = []  # since they are known by id
        self.assigned = frozenset[str]()
        """The names of the attributes that examples assign, whose real values may be stale."""
        self.packed: list[Handle] = []
        self.views: set[int] = set()
        """The ids of the tensors that stand for a view which each example has taken itself."""
        self.is_simple: dict[tuple[type, str], bool] = {}
        """For an attribute of a class's objects, whether reading it runs none of their code."""

    def add_tensors(self, given: Iterable[object]) -> None:
        """Pack the tensors among these objects together, before any is asked for."""
        tensors = dict[int, Tensor]()
        for x in given:
            if type(x) is Tensor and id(x) not in self._known:
                if id(x) in tensors and x.numel() > MAX_STACKED_REUSED:  # each would get a copy
                    self.shared(tensors.pop(id(x)))
                elif x.layout == torch.strided and not (vars(x) or is_group(x)):
                    tensors[id(x)] = x
                else:
                    raise Opaque
        handles = [Handle(*x) for x in pack(self.store, list(tensors.values()))]
        self._known.update(zip(tensors, handles, strict=True))
        self._kept += tensors.values()
        self.packed += handles

    def forget(self) -> None:
        """Let go of the stand-ins, which refer to this lifter, and of all that they have read."""
        for x in self._known.values():
            if type(x) is HeldObject:
                vars(x).clear()
        self._known, self._kept, self.packed, self.is_simple = {}, [], [], {}
        self.views = set()

    def shared(self, x: object) -> Any:
        """Return the stand-in for something that all examples can reach."""
        return self.lift(x, False)

    def common_view(self, x: Tensor) -> Any:
        """Return one stand-in for equal views of a shared tensor, which spares each a copy."""
        self.views.add(id(x))
        return self.shared(x)

    def named(self, name: str, x: object) -> object:
        """The same for a global. Only by their own names do the makers of iterators work."""
        return x if name in ITERATORS and x is getattr(builtins, name) else self.shared(x)

    def lift(self, x: Any, is_own: bool = True) -> Any:
        if (cls := type(x)) in _AS_THEY_ARE or is_pure(x):
            return x
        if cls is np.ndarray and x.dtype.type in SCALARS:
            self._watch()
            return x
        if cls is tuple and _AS_THEY_ARE.issuperset(map(type, x)):
            return x
        if (found := self._known.get(id(x))) is not None:
            return found
        if is_own and cls is Tensor:
            self.add_tensors([x])
            return self._known[id(x)]
        if is_own and not issubclass(cls, (*_NOBODYS, Tensor)):
            return HeldObject(Holding(x, self, True))
        self._kept.append(x)
        return self._known.setdefault(id(x), HeldObject(Holding(x, self, False)))


class Holding(NamedTuple):
    value: Any
    lifter: Lifter
    is_own: bool
    """Whether it came from an example's arguments, so that its tensors are that one's data."""

    def part(self, x: object) -> Any:
        return self.lifter.lift(x, self.is_own)


class Closure(StandIn):
    """A function that an example has defined. It reads the variables of the `frame` that did."""

    __slots__ = ("_frame", "_program")

    def __init__(self, program: Any, frame: Any) -> None:
        self._program, self._frame = program, frame


class Joining(StandIn):
    """A list of one example's tensors that is to be joined, together with those of the others."""

    __slots__ = ("_function", "_members")

    def __init__(self, function: object, members: object, dim: int = 0) -> None:
        if type(members) not in (list, tuple) or set(map(type, members)) != {Handle} or dim != 0:  # type: ignore[call-overload]
            raise Opaque
        self._function, self._members = function, list[Handle](members)  # type: ignore[call-overload]


class HeldObject(StandIn):
    """Any other object. Its attributes and items can be read, if that runs none of its code."""

    __slots__ = ("__dict__", "__holding")

    def __init__(self, holding: Holding) -> None:
        self.__holding = holding

    def __getattr__(self, name: str) -> object:
        x, lifter, is_own = self.__holding
        if name in lifter.assigned:  # as `str.format` may ask for one
            raise Opaque
        if type(x) in _MAPPINGS and name in ("keys", "values", "items", "get"):
            found = self.__get if name == "get" else getattr({key: self[key] for key in self}, name)
        elif type(x) in (Tensor, torch.nn.Parameter) and name in ("device", "dtype"):
            found = getattr(x, name)
        else:
            found = self.__holding.part(_attribute(x, name, lifter.is_simple))
        if not is_own:  # which code that runs for real may change
            vars(self)[name] = found
        return found

    def __get(self, key: object, default: object = None) -> object:
        return self[key] if key in self else default  # noqa: SIM401

    def __container(self) -> Any:
        cls = type(x := self.__holding.value)
        if not (cls in _SEQUENCES or cls in _MAPPINGS or is_named_tuple(cls)):
            raise Opaque
        return x

    def __len__(self) -> int:
        return len(self.__container())

    def __bool__(self) -> bool:
        cls = type(self.__holding.value)
        return not (hasattr(cls, "__bool__") or hasattr(cls, "__len__")) or bool(len(self))

    def __contains__(self, key: object) -> bool:
        if type(x := self.__container()) in _MAPPINGS and type(key) in PLAIN:
            return key in x
        return key in [*self]

    def __iter__(self) -> Iterator[object]:
        return map(self.__holding.part, self.__container())

    def __reversed__(self) -> Iterator[object]:
        return iter([*self][::-1])

    def __getitem__(self, key: object) -> object:
        x = self.__container()
        if type(key) is slice and type(x) in (list, tuple):
            return type(x)(map(self.__holding.part, x[key]))
        if type(key) not in _AS_THEY_ARE:
            raise Opaque
        return self.__holding.part(x[key])

    def __call__(self, *args: Any, **kwargs: Any) -> object:
        function, lifter, _ = self.__holding
        if function is sum and not any(type(x) is Handle for x in _items(args)):
            return sum(*args, **kwargs)
        joins = function is torch.stack or function is torch.cat
        if lifter.store.may_ask and (joins or (function is sum and len(args) == 1)):
            return Joining(function, *args, **kwargs)
        if any(function is x for x in GRAD_MODES) and not (args or kwargs):
            return lifter.shared(GRAD_MODES[function])
        raise Opaque


def holding(x: HeldObject) -> Holding:
    found: Holding = object.__getattribute__(x, "_HeldObject__holding")
    return found


def real_attribute(x: Any, name: str) -> object:
    """Return the stand-in for an attribute's real value, even if examples assign that name."""
    if type(x) is not HeldObject:
        return getattr(x, name)
    return holding(x).part(_attribute(holding(x).value, name, holding(x).lifter.is_simple))


def _items(args: Sequence[Any]) -> Sequence[object]:
    return args[0] if args and type(args[0]) in (list, tuple) else ()


def _attribute(x: object, name: str, is_simple: dict[tuple[type, str], bool]) -> object:
    """Return an attribute, unless finding it could run any code but `nn.Module`'s own."""
    if (found := is_simple.get(key := (type(x), name))) is None or isinstance(x, type):
        found = is_simple[key] = _is_simple(x, name)
    if not (found or (type(x) is ModuleType and name in vars(x))):
        raise Opaque
    return getattr(x, name)


def _is_simple(x: object, name: str) -> bool:
    cls, own = (
        type(x),
        inspect.getattr_static(x if isinstance(x, type) else type(x), name, _MISSING),
    )
    if type(cls.__getattribute__) is not WrapperDescriptorType or cls is ModuleType:
        return False
    if own is _MISSING:
        return getattr(cls, "__getattr__", nn.Module.__getattr__) is nn.Module.__getattr__
    if (get := getattr(type(own), "__get__", None)) is None or isinstance(own, _BIND_ONLY):
        return True
    return callable(own) and type(get) is WrapperDescriptorType  # a function, in Python or in C
