"""The function behind an operation, apart from the wrappers that users hold."""

import dis
import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from operator import is_
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch

from treefold._ir.structure import Static, Structure
from treefold._state.reach import Wraps
from treefold._torch.calls import Args, Kwargs
from treefold._torch.mode import Autocast

everywhere: weakref.WeakSet["Marked"] = weakref.WeakSet()
"""All operations, for a weave to find one that its model does not lead to."""


class Target(NamedTuple):
    """What a call calls. Two wrappers around one module have one target, and share steps."""

    function: Callable[..., Any]
    label: str | None = None
    is_torch_call: bool = False
    """Whether it is a torch function that is called for one example, and not a marked one."""
    is_traced: bool = False
    """Whether it is marked with `traced`, and so is written for one example too."""


class ListPlace(NamedTuple):
    """One list among an operation's arguments, with all that its members' type may depend on."""

    operation: Hashable
    first: int
    """The index of its first list among all those of the call."""
    floats: torch.dtype
    autocast: Autocast


class Marked(Wraps):
    """Something that `batched` or `traced` returned. Public attributes are left to the function."""

    _target: Target
    _key: Hashable
    """Equal for wrappers of one operation, for as long as that lives."""
    _last_lists: dict[ListPlace, tuple[Structure, int]]
    """What each list last held and how many lists that made. An empty one is taken to match."""

    _is_operation = True
    _mixes_rows = False
    """Whether the user has said that the calls in a step may affect each other."""

    def _mark(self, target: Target, mixes_rows: bool = False) -> None:
        key = identity(target.function), target.label, target.is_traced, mixes_rows
        vars(self).update(_target=target, _key=key, _last_lists={}, _mixes_rows=mixes_rows)
        everywhere.add(self)

    def _wrapped(self) -> Iterable[object]:
        return [self._target.function]

    def _call_directly(self, args: Args, kwargs: Kwargs) -> object:
        """Run the function's own Python, which knows nothing of `td.shared`."""
        return self._target.function(*_unshared(args), **_unshared(kwargs))


def _unshared(x: Any, depth: int = 3) -> Any:
    """Take off the marks of `td.shared`. A container without any stays the same object."""
    cls = type(x)
    if cls is Static:
        return x.value
    if not depth or cls not in (tuple, list, dict):
        return x
    old = x.values() if cls is dict else x
    if all(map(is_, new := [_unshared(y, depth - 1) for y in old], old)):
        return x
    return dict(zip(x, new, strict=True)) if cls is dict else cls(new)


def may_mix_rows(function: object) -> bool:
    """Tell whether any operation of this function has `mixes_rows`, which no weave stores."""
    own = function, getattr(function, "__func__", None)
    marked = [x._target.function for x in list(everywhere) if x._mixes_rows]
    return isinstance(function, OwnFunction) or any(x == y for x in marked for y in own)


def unmarked(x: object) -> Any:
    """Return the function behind a `batched` or `traced` wrapper, and all else as it is."""
    return x._target.function if isinstance(x, Marked) else x


def identity(x: object) -> Hashable:
    """Return an object's id, or a key that is equal for one method each time it is bound."""
    return (id(x.__self__), id(x.__func__)) if isinstance(x, MethodType) else id(x)


class OwnFunction:
    """A function that treefold itself makes an operation of, and so knows more about."""

    only_moves = False
    """Whether it computes nothing, which leaves nothing to fuse."""

    def before_steps(self) -> None:
        """Do what serves the whole batch, and so must stay out of a step's trace."""


def closed_over(function: object) -> dict[str, object]:
    """Return the variables of enclosing functions that this one reads and does not assign."""
    if type(function) is not FunctionType or not function.__closure__:
        return {}
    assigned = operands_of(function.__code__, "STORE_DEREF")
    return {name: x for name, x in closure_of(function) if name not in assigned}


def closure_of(function: FunctionType) -> Iterator[tuple[str, object]]:
    """Yield the name and value of each variable in a function's closure."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            yield name, cell.cell_contents


@functools.lru_cache(maxsize=2048)
def operands_of(code: CodeType, opname: str) -> list[str]:
    """List the names that the bytecode instructions with this `opname` refer to."""
    return [step.argval for step in dis.get_instructions(code) if step.opname == opname]
