"""Stand-ins for all that is neither a tensor nor a plain value, on which no code of its own runs.

Statements without tensors run as Python for each example. They must have no effect, whichever way
they go. So they get the model and their arguments only as stand-ins that can be looked into.
"""

import builtins
import inspect
import math
from collections import OrderedDict, _tuplegetter  # type: ignore[attr-defined]
from collections.abc import Iterator, Sequence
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

import torch
from torch import Tensor, nn

from treefold._ir.containers import leaves
from treefold._lockstep.columns import Handle, Opaque, StandIn, Store, values_for
from treefold._lockstep.expressions import ITERATORS
from treefold._record.arguments import MAX_STACKED_REUSED
from treefold._state.code import words

PLAIN = frozenset([int, float, bool, complex, str, bytes, NoneType, EllipsisType, range])
PLAIN |= {torch.dtype, torch.device, torch.Size}
_BUILT_IN = words("len min max abs int float bool range round list tuple sorted all any divmod pow")
_PURE = [*(getattr(builtins, x) for x in _BUILT_IN), *vars(math).values()]
_PURE_IDS = {id(x) for x in _PURE if isinstance(x, BuiltinFunctionType | type)}
_SEQUENCES = frozenset([tuple, list, nn.ModuleList, nn.Sequential, nn.ParameterList])
_MAPPINGS = frozenset([dict, OrderedDict, nn.ModuleDict, nn.ParameterDict])
_BIND_ONLY = FunctionType, staticmethod, MemberDescriptorType, _tuplegetter
_MISSING = object()
GRAD_MODES = {torch.no_grad: torch.no_grad(), torch.enable_grad: torch.enable_grad()}
"""One manager of each class, which stands for all that a `with` is given."""


def is_pure(x: object) -> bool:
    """Tell whether something is one of Python's functions that only compute a result."""
    return id(x) in _PURE_IDS


def is_named_tuple(cls: type) -> bool:
    return cls.__bases__ == (tuple,) and "_fields" in vars(cls)


class Lifter:
    """Makes the one stand-in for each object of a batch."""

    def __init__(self, store: Store) -> None:
        self.store, self._known = store, dict[int, object]()
        self._kept: list[object] = []  # since they are known by id

    def add_tensors(self, examples: object) -> None:
        """Pack the tensors in the examples' containers together, before any is asked for."""
        given = [x for x in leaves(examples) if type(x) is Tensor]
        tensors = list({id(x): x for x in given}.values())
        if len(tensors) < len(given):  # each example would get a copy of a large one
            last = {id(x): i for i, x in enumerate(given)}
            large = {
                id(x): x
                for i, x in enumerate(given)
                if last[id(x)] > i and x.numel() > MAX_STACKED_REUSED
            }
            tensors = [x for x in tensors if id(x) not in large]
            list(map(self.shared, large.values()))
        self._known.update(zip(map(id, tensors), values_for(self.store, tensors), strict=True))

    def close(self) -> None:
        """Let go of the stand-ins, which refer to this lifter, and so would hold their tensors."""
        self._known.clear()

    def shared(self, x: object) -> Any:
        """Return the stand-in for something that all examples can reach."""
        return self.lift(x, False)

    def named(self, name: str, x: object) -> object:
        """The same for a global. Only by their own names do the makers of iterators work."""
        return x if name in ITERATORS and x is getattr(builtins, name) else self.shared(x)

    def lift(self, x: Any, is_own: bool = True) -> Any:
        if (cls := type(x)) in PLAIN or is_pure(x):
            return x
        if cls is tuple and PLAIN.issuperset(map(type, x)):
            return x
        if (found := self._known.get(id(x))) is None:
            is_data = is_own and cls is Tensor
            found = (
                values_for(self.store, [x])[0] if is_data else HeldObject(Holding(x, self, is_own))
            )
            self._known[id(x)] = found
            self._kept.append(x)
        return found


class Holding(NamedTuple):
    value: Any
    lifter: Lifter
    is_own: bool
    """Whether it came from an example's arguments, so that its tensors are that one's data."""

    def part(self, x: object) -> Any:
        return self.lifter.lift(x, self.is_own and not isinstance(self.value, nn.Module))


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
        x = self.__holding.value
        if type(x) in _MAPPINGS and name in ("keys", "values", "items", "get"):
            found = self.__get if name == "get" else getattr({key: self[key] for key in self}, name)
        else:
            found = self.__holding.part(_attribute(x, name))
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
        if type(key) not in PLAIN:
            raise Opaque
        return self.__holding.part(x[key])

    def __call__(self, *args: Any, **kwargs: Any) -> object:
        function, lifter, _ = self.__holding
        if function is sum and not any(type(x) is Handle for x in _items(args)):
            return sum(*args, **kwargs)
        joins = function is torch.stack or function is torch.cat
        if lifter.store.may_join and (joins or (function is sum and len(args) == 1)):
            return Joining(function, *args, **kwargs)
        if any(function is x for x in GRAD_MODES) and not (args or kwargs):
            return lifter.shared(GRAD_MODES[function])
        is_of_list = function is torch.tensor and args and type(args[0]) is list
        if is_of_list and PLAIN.issuperset(map(type, leaves([args, kwargs]))):
            return lifter.lift(torch.tensor(*args, **kwargs))
        raise Opaque


def holding(x: HeldObject) -> Holding:
    found: Holding = object.__getattribute__(x, "_HeldObject__holding")
    return found


def _items(args: Sequence[Any]) -> Sequence[object]:
    return args[0] if args and type(args[0]) in (list, tuple) else ()


def _attribute(x: object, name: str) -> object:
    """Return an attribute, unless finding it could run any code but `nn.Module`'s own."""
    cls, own = type(x), inspect.getattr_static(x, name, _MISSING)
    if type(cls.__getattribute__) is not WrapperDescriptorType:
        raise Opaque
    if own is _MISSING:
        if getattr(cls, "__getattr__", None) is not nn.Module.__getattr__:
            raise Opaque
    elif (
        cls is not ModuleType and hasattr(type(own), "__get__") and not isinstance(own, _BIND_ONLY)
    ):
        raise Opaque
    return getattr(x, name)
