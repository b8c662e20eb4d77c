"""Groups of examples, and variables that hold a value for each of their members.

The values of a whole group are one `Vector`, so that most turns of a loop do no work for each
example.
"""

from collections.abc import Iterable, Sequence
from itertools import chain, compress, repeat
from operator import is_, not_
from typing import Any, NamedTuple

from treefold._lockstep.handles import Handle, Tensors
from treefold._lockstep.objects import is_constant
from treefold._ragged.arrays import Ints, ints

_MAX_VIEWS = 3


class Failed(Exception):
    """An example raises an error, or never ends. The tape will say which, and where."""


class Group(list[int]):
    """Some examples, by their numbers, in order. It is never changed."""

    __slots__ = ("_places", "set")

    def __init__(self, members: Iterable[int]) -> None:
        super().__init__(members)
        self.set = frozenset(self)
        self._places: tuple[frozenset[int], Ints] | None = None

    def __or__(self, other: "Group") -> "Group":
        if not (self and other):
            return self if self else other
        return Group(sorted(self + other))

    def places_in(self, larger: "Group") -> Ints:
        if self._places is None or self._places[0] is not larger.set:
            self._places = larger.set, ints(larger).searchsorted(ints(self))
        return self._places[1]

    def at(self, places: Sequence[int]) -> "Group":
        """Return the members in some places, which are in order."""
        if len(places) == len(self):
            return self
        found = Group(map(self.__getitem__, places))
        found._places = self.set, ints(places)
        return found

    def parted(self, truths: Sequence[object]) -> tuple["Group", "Group"]:
        """Return the members for which a test holds, and the others."""
        yes = list(compress(places := range(len(self)), truths))
        if len(yes) in (0, len(places)):
            return (self, NOBODY) if yes else (NOBODY, self)
        return self.at(yes), self.at(list(compress(places, map(not_, truths))))


NOBODY = Group([])


class Same(NamedTuple):
    """One value for all the examples of a group. It is never one that an example could change."""

    value: Any


Vector = Same | Tensors | list[Any]
"""A value for each example of a group."""


def vector_of(items: list[Any]) -> Vector:
    """Return the most compact vector of these items."""
    if type(first := items[0]) is Handle:
        return (set(map(type, items)) == {Handle} and Tensors.of(items)) or items
    is_same = first is items[-1] and all(map(is_, items, repeat(first)))
    return Same(first) if is_same and is_constant(first) else items


def each_of(vector: Vector, count: int) -> list[Any]:
    """Return the value of each example. The list must not be changed."""
    if type(vector) is Same:
        return [vector.value] * count
    return vector.handles() if type(vector) is Tensors else vector  # type: ignore[return-value]


def first_of(vector: Vector) -> Any:
    return vector.first() if type(vector) is Tensors else vector[0]  # type: ignore[index]


def part_of(vector: Vector, places: Ints) -> Vector:
    if type(vector) is list:
        return list(map(vector.__getitem__, places.tolist()))
    return vector.taken(places) if type(vector) is Tensors else vector


def merged(parts: Sequence[tuple[Ints, Vector]], count: int) -> Vector:
    """Put together the vectors of some parts of a group, each of which comes with its places."""
    if len(parts) == 1:
        return parts[0][1]
    if all(type(x) is Tensors for _, x in parts) and (found := Tensors.merged(parts, count)):  # type: ignore[arg-type]
        return found
    items: list[object] = [None] * count
    for places, vector in parts:
        for place, x in zip(places.tolist(), each_of(vector, len(places)), strict=True):
            items[place] = x
    return vector_of(items)


class _Part(NamedTuple):
    holders: frozenset[int]
    """The members of the group that have not been given another value since."""
    group: Group
    vector: Vector


class Local:
    """A local variable. It keeps the vectors that it was given, and the latest that it gave."""

    __slots__ = ("_parts", "_views", "has_lists")

    def __init__(self) -> None:
        self._parts: list[_Part] = []
        self._views: list[_Part] = []  # each is of a part of the group before it
        self.has_lists = False
        """Whether any of its vectors has been a list."""

    def get(self, group: Group) -> Vector:
        if self._parts and (part := self._parts[-1]).holders is group.set:
            return part.vector
        views = self._views
        while (
            views and (part := views[-1]).holders is not group.set and not group.set <= part.holders
        ):
            views.pop()
        if views and part.holders is group.set:
            return part.vector
        left, found = group.set, list[tuple[Ints, Vector]]()
        for holders, own, vector in views[-1:] or reversed(self._parts):
            if len(shared := left & holders) == len(group):
                vector = vector if len(own) == len(group) else part_of(vector, group.places_in(own))
                self._views = [*views[1 - _MAX_VIEWS :], _Part(group.set, group, vector)]
                return vector
            if shared:
                some = own if len(shared) == len(own) else Group(sorted(shared))
                vector = vector if some is own else part_of(vector, some.places_in(own))
                found.append((some.places_in(group), vector))
                if not (left := left - shared):
                    self.put(group, vector := merged(found, len(group)))
                    return vector
        raise Failed

    def vectors(self) -> list[Vector]:
        """List the values that it has for any examples."""
        return [x.vector for x in self._parts]

    def put(self, group: Group, vector: Vector) -> None:
        parts, self.has_lists = self._parts, self.has_lists or type(vector) is list
        if parts and parts[-1].holders is group.set and not self._views:
            parts.pop()
        else:
            self.forget(group)
        parts.append(_Part(group.set, group, vector))

    def forget(self, group: Group) -> None:
        parts, left, self._views = self._parts, group.set, []
        for place in reversed(range(len(parts))):
            holders, own, vector = parts[place]
            if not left.isdisjoint(holders):
                parts[place : place + 1] = [_Part(x, own, vector)] if (x := holders - left) else ()
                if not (left := left - holders):
                    return


def joined_groups(groups: Iterable[Group], like: Group) -> Group:
    """Return all the examples of some groups. If those are the ones of `like`, it is that group."""
    members = list(chain.from_iterable(groups))
    return (
        like
        if len(members) == len(like) and like.set.issuperset(members)
        else Group(sorted(members))
    )
