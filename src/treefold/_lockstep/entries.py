"""Sort a group's calls by the function that each steps into, and bind their arguments."""

from collections import defaultdict
from collections.abc import Sequence
from types import MethodType
from typing import NamedTuple

import numpy as np
from torch import nn

from treefold._ir.containers import leaves
from treefold._lockstep.callees import Opened, Programs
from treefold._lockstep.frames import Frame
from treefold._lockstep.handles import Handle
from treefold._lockstep.levels import Level, owners_at
from treefold._lockstep.objects import Closure, HeldObject, Lifter, holding
from treefold._lockstep.outside import Call
from treefold._lockstep.program import LoweredFunction
from treefold._lockstep.variables import Group, Same, Vector, part_of, vector_of
from treefold._state.code import is_installed


class Callee(NamedTuple):
    """What tells apart the frames of one statement's calls."""

    program: LoweredFunction
    owner: int | None
    """The id of the object that it is a method of, or None if each call has its own."""
    grad: bool | None


class Bound(NamedTuple):
    """Some calls of one function, with the values that its variables start from."""

    callee: Callee
    group: Group
    variables: dict[str, Vector]


class Entry(NamedTuple):
    """Some members of a group that are about to step into a function."""

    opened: Opened
    outer: Frame | None
    """The frame whose variables the function captures."""
    group: Group
    calls: Sequence[Call]

    @property
    def callee(self) -> Callee:
        program, owner, grad = self.opened
        return Callee(program, None if _is_own(self.calls[0][0]) else id(owner), grad)

    def bound(self, lifter: Lifter, level: Level | None) -> Bound:
        """Bind the arguments, and read what the function captures. The group is of this level."""
        (program, owner, _), calls = self.opened, self.calls
        bind = program.binder(lifter.shared)
        if owner is None:
            values = [bind(*args, **kwargs) for _, args, kwargs in calls]
        elif _is_own(calls[0][0]):
            owners = [lifter.lift(_value_of(x).__self__) for x, _, _ in calls]  # type: ignore[attr-defined]
            values = [bind(x, *y[1], **y[2]) for x, y in zip(owners, calls, strict=True)]
        else:
            first = lifter.shared(owner)
            values = [bind(first, *args, **kwargs) for _, args, kwargs in calls]
        columns = zip(program.parameters, zip(*values, strict=True), strict=True)
        variables = {name: vector_of(list(items)) for name, items in columns}
        for name in program.captured if self.outer else ():
            variables[name] = self._captured(name, level)
        return Bound(self.callee, self.group, variables)

    def _captured(self, name: str, level: Level | None) -> Vector:
        assert self.outer is not None
        if self.outer.level is level:
            return self.outer.get(name, self.group)
        owners, places = np.unique(owners_at(self.outer.level, level, self.group), False, True)
        vector = self.outer.get(name, Group(owners.tolist()))
        return vector if type(vector) is Same else part_of(vector, places)


def entries_of(calls: Sequence[Call], group: Group, programs: Programs) -> list[Entry]:
    """Sort calls by the function that they run. There are no entries if any is to run for real."""
    parts = defaultdict[int, list[int]](list)
    for place, (callee, _, _) in enumerate(calls):
        value = _value_of(callee) if _is_own(callee) else callee
        parts[id(value.__func__ if type(value) is MethodType else value)].append(place)
    found = [_entry(group.at(x), [calls[i] for i in x], programs) for x in parts.values()]
    return [x for x in found if x] if all(found) else []


def _entry(group: Group, calls: Sequence[Call], programs: Programs) -> Entry | None:
    callee: object = calls[0][0]
    if type(callee) is Closure:
        return Entry(Opened(callee._program, None, None), callee._frame, group, calls)
    if type(callee) is not HeldObject:
        return None
    value, is_own = _value_of(callee), _is_own(callee)
    opened = programs.open(value)
    if not isinstance(opened, Opened) or (is_own and type(value) is not MethodType):
        return None
    program, is_models = opened.program, opened.owner is not None and not is_own
    if set().union(*program.assigned.values()) - set(program.parameters[:is_models]):
        return None  # it may change an example's own object, as only real code can
    is_library = is_installed(str(program.function.__module__))
    is_apart = is_own or (is_library and not isinstance(opened.owner, nn.Module))
    if is_apart and {Handle, Closure}.isdisjoint(map(type, leaves(calls[0][1:]))):
        return None
    return Entry(opened, None, group, calls)


def _is_own(callee: object) -> bool:
    return type(callee) is HeldObject and holding(callee).is_own


def _value_of(held: object) -> object:
    assert type(held) is HeldObject
    return holding(held).value
