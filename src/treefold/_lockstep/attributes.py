"""Give each example its own value of a shared object's attribute, if it assigns that before use.

Models often keep an example's state on `self`, and reset it at the start. No example then sees
what another has left, so the attribute is one more variable. The last example's value stays.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import MemberDescriptorType
from typing import NoReturn

from torch import nn

from treefold._ir.reason import Cause, Reason
from treefold._lockstep.objects import HeldObject, holding, real_attribute
from treefold._lockstep.variables import Failed, Group, Local, Same, Vector, each_of, vector_of
from treefold._state.effects import Refused
from treefold._state.tables import dictionary_of

_IMMUTABLE, _ON_HEAP = 1 << 8, 1 << 9  # among the flags of a class
_Key = tuple[int, str]  # an object's id, and the name of its attribute


class Attributes:
    """The attributes that one batch's examples assign. The real ones stay as they are meanwhile."""

    def __init__(self, is_reached: Callable[[object], bool]) -> None:
        """`is_reached` tells whether the examples can come by an object as a value."""
        self._is_reached = is_reached
        self._values = defaultdict[_Key, Local](Local)
        self._holders: dict[_Key, object] = {}
        self._last: dict[_Key, int] = {}  # the last example that has assigned each
        self._read: set[_Key] = set()  # those whose real values have been read
        self._has_run_real_code = False

    def get(self, holders: Vector, name: str, group: Group) -> Vector:
        """Return each example's value of an attribute of the object that it holds."""
        items = [holders.value] if type(holders) is Same else each_of(holders, len(group))
        keys = {(id(holding(x).value), name) for x in items if type(x) is HeldObject}
        if keys.isdisjoint(self._holders):
            self._read |= keys
            return vector_of([real_attribute(x, name) for x in each_of(holders, len(group))])
        if type(holders) is Same:
            with suppress(Failed):  # unless some of them have not assigned it yet
                return self._values[keys.pop()].get(group)
        _refuse(f"reads what another example has left in {name!r}")

    def put(self, holders: Vector, name: str, group: Group, values: Vector) -> None:
        if type(holders) is not Same or type(holders.value) is not HeldObject:
            _refuse(f"assigns to {name!r} of an object that is not the model's")
        key = id(holder := holding(holders.value).value), name
        if key in self._read or self._has_run_real_code:
            _refuse(f"may read what another example has left in {name!r}")
        is_new = key not in self._holders
        if (is_new and not self._is_only_route(holder, name)) or _has_member(values):
            _refuse(f"assigns to {name!r}, which is no plain attribute")
        self._values[key].put(group, values)
        self._holders[key], self._last[key] = holder, max(group[-1], self._last.get(key, 0))

    def _is_only_route(self, holder: object, name: str) -> bool:
        """Tell whether code can come by an attribute's value only through its name."""
        if not _is_plain(holder, name):
            return False
        return (table := dictionary_of(holder)) is None or not self._is_reached(table)

    def before_real_code(self) -> None:
        """Refuse code that runs for real along with any assignment, which it would not see."""
        self._has_run_real_code = True
        for _, name in self._holders:
            _refuse(f"assigns to {name!r}, and calls code that may read it")

    def last_values(self) -> list[object]:
        """List the values that a loop would leave."""
        return [each_of(self._values[x].get(Group([i])), 1)[0] for x, i in self._last.items()]

    def leave(self, values: Sequence[object]) -> None:
        """Assign the real objects that stand for `last_values`."""
        for key, value in zip(self._last, values, strict=True):
            setattr(self._holders[key], key[1], value)


def _refuse(what: str) -> NoReturn:
    raise Refused(Reason(Cause.EFFECT, what))


def _is_plain(holder: object, name: str) -> bool:
    """Tell whether an assignment runs no code, and only a read of that attribute can see it."""
    cls, own = type(holder), inspect.getattr_static(type(holder), name, None)
    # A base in C, such as `dict` or `SimpleNamespace`, may read attributes in ways of its own.
    is_in_python = all(_is_in_python(x) for x in cls.__mro__[:-1])
    is_usual = cls.__setattr__ in (object.__setattr__, nn.Module.__setattr__)
    if not (is_in_python and is_usual) or name.startswith("__"):
        return False
    if isinstance(holder, nn.Module):
        tables = holder._parameters, holder._buffers, holder._modules, dir(nn.Module())
        if any(name in x for x in tables):
            return False
    return type(own) is MemberDescriptorType or not hasattr(type(own), "__set__")


def _is_in_python(cls: type) -> bool:
    return cls.__flags__ & (_ON_HEAP | _IMMUTABLE) == _ON_HEAP


def _has_member(values: Vector) -> bool:
    """Tell whether any value is one that a module would register, such as a weight."""
    items = values if isinstance(values, list | Same) else ()
    held = (holding(x).value for x in items if type(x) is HeldObject)
    return any(isinstance(x, nn.Parameter | nn.Module | nn.Buffer) for x in held)
