"""Run the independent turns of a `for` *abreast*: each is a member of one wider group.

The body is then walked once, however many turns there are. What they append to a list is set
aside, and each starts every total from zero. Both are put together afterwards.
"""

import gc
from collections.abc import Iterator, MappingView, Sequence
from functools import reduce
from itertools import chain, islice, pairwise
from operator import add, is_
from typing import Any

import numpy as np

from treefold._ir.containers import leaves
from treefold._lockstep.columns import HandleColumn
from treefold._lockstep.frames import Frame
from treefold._lockstep.handles import Handle, Tensors
from treefold._lockstep.independence import Roles
from treefold._lockstep.levels import Level
from treefold._lockstep.objects import PLAIN, SCALARS, Closure, HeldObject, is_pure
from treefold._lockstep.syntax import Repeat
from treefold._lockstep.variables import (
    Group,
    Same,
    Vector,
    each_of,
    first_of,
    part_of,
    vector_of,
)
from treefold._ragged.arrays import Ints, bounds, ints
from treefold._tuning import thresholds

MAX_WIDTH = 2**15  # the turns or calls of all the examples together
_UNCHANGING = PLAIN | SCALARS | {HeldObject, map, type}  # only a stand-in makes a `map`
_NUMBERS = frozenset([int, float])
_ITEMS_PER_STATEMENT = 4


class InOrder(Exception):
    """The turns or calls that are running abreast depend on each other, or gain nothing from it."""


class StartAgain(Exception):
    """Some turns or calls have been found to need their order, so the batch must be redone."""


class Turns:
    """All the turns that some examples take in a loop, as one `group` with a `frame` of its own."""

    def __init__(self, loop: Repeat, roles: Roles, outer: Frame, examples: Group) -> None:
        assert loop.items is not None
        self._roles, self._outer, self._examples = roles, outer, examples
        given = {name: outer.get(name, examples) for name in (loop.items, *roles.given)}
        self._given = Reached(list(given.values()))
        real = [x for x in roles.lists if x not in outer.appended]  # others are of outer turns
        self._lists = {x: each_of(outer.get(x, examples), len(examples)) for x in real}
        self._require_apart()
        items = items_of(given[loop.items], len(examples))
        self.counts = ints(list(map(len, items)))
        self.owners = np.arange(len(examples)).repeat(self.counts)
        """For each turn, the place of its example."""
        self.group, self.frame = Group(range(len(self.owners))), outer.afresh()
        self.frame.level = Level(outer.level, ints(examples)[self.owners], self._given.ids)
        outer.tally.statements += self._given.cost
        if not self.group:
            return
        vectors = {name: part_of(given[name], self.owners) for name in roles.given}
        self.frame.appended = {name: [] for name in roles.lists}
        vectors |= dict.fromkeys(roles.totals, Same(0))
        vectors[loop.variable] = vector_of(list(chain.from_iterable(items)))
        for name, vector in vectors.items():
            self.frame.variables[name].put(self.group, vector)

    def _require_apart(self) -> None:
        """Raise if a turn could see, under another name, what the earlier ones hand on."""
        lists = list(chain.from_iterable(self._lists.values()))
        ids = set(map(id, lists))
        if set(map(type, lists)) - {list} or len(ids) < len(lists) or ids & self._given.ids:
            raise InOrder
        if self._given.captured & {*self._roles.totals, *self._roles.lists}:
            raise InOrder
        for name, is_in_place in self._roles.totals.items():
            start = self._outer.get(name, self._examples)
            columns = Reached([start]).columns
            classes = set(map(type, each_of(start, len(self._examples))))
            is_seen = is_in_place and not columns.keys().isdisjoint(self._given.columns)
            if classes - _NUMBERS - {Handle} or is_seen:
                raise InOrder
            for x in () if is_in_place else columns:
                x.is_aliased = True  # adding only zeros leaves the total as this very tensor

    def hand_on(self) -> Iterator[tuple[str, Group, Vector]]:
        """Extend the examples' lists, and add up each total that is a Python number.

        For any other total, yield the examples that have added to it, and the sum of their terms.
        """
        if self._given.has_changed():
            raise InOrder
        for name, parts in self.frame.appended.items():
            if parts:
                self._extend(name, parts)
        for name in self._roles.totals:
            terms, counts = self.frame.get(name, self.group), self.counts
            if type(terms) is not Tensors:
                each = each_of(terms, len(self.group))
                if _NUMBERS.issuperset(map(type, each)):
                    self._add_numbers(name, cut(each, counts))
                    continue
                places = [i for i, x in enumerate(each) if not (type(x) is int and x == 0)]
                terms = vector_of([each[i] for i in places])
                counts = np.bincount(self.owners[places], minlength=len(counts))
            starts = Reached([self._outer.get(name, self._examples)]).columns
            if type(terms) is not Tensors or any(
                x.jagged.dtype != terms.columns[0].jagged.dtype for x in starts
            ):
                raise InOrder  # a total may be more precise than its terms
            adding = self._examples.at(np.flatnonzero(counts).tolist())
            yield name, adding, self._outer.joined(sum, terms, counts[counts > 0])

    def _extend(self, name: str, parts: Sequence[tuple[Ints, list[object]]]) -> None:
        turns, items = parts[0]
        if len(parts) > 1:
            turns, items = np.concatenate([x for x, _ in parts]), [y for _, x in parts for y in x]
            order = turns.argsort(kind="stable")
            turns, items = turns[order], [items[i] for i in order.tolist()]
        owners = self.owners[turns]
        if name not in self._lists:
            self._outer.appended[name].append((ints(self._examples)[owners], items))
            return
        counts = np.bincount(owners, minlength=len(self._examples))
        for own, new in zip(self._lists[name], cut(items, counts), strict=True):
            own += new

    def _add_numbers(self, name: str, terms: Sequence[Sequence[float]]) -> None:
        if all(type(x) is int and x == 0 for own in terms for x in own):
            return
        starts = each_of(self._outer.get(name, self._examples), len(self._examples))
        totals = [reduce(add, own, start) for own, start in zip(terms, starts, strict=True)]
        self._outer.variables[name].put(self._examples, vector_of(totals))


def cut(items: list[Any], counts: Ints) -> list[list[Any]]:
    return [items[start:stop] for start, stop in pairwise(bounds(counts).tolist())]


def items_of(iterables: Vector, count: int) -> list[list[object]]:
    """Return what each of so many examples would loop over."""
    if type(iterables) is Same:
        found = [list(islice(iterables.value, MAX_WIDTH // count + 1))] * count
    else:
        found, left = [], MAX_WIDTH + 1
        for x in each_of(iterables, count):
            found.append(list(islice(x, left)))
            left -= len(found[-1])
    if sum(map(len, found)) > MAX_WIDTH:
        raise InOrder
    return found


def require_small(arguments: Sequence[Vector], turns: int) -> None:
    """Raise if a region's arguments are too large, now that each turn is to get a copy."""
    handles = [x for x in leaves(list(map(first_of, arguments))) if type(x) is Handle]
    numbers = sum(x._column.jagged.tensor.numel() / x._column.count for x in handles)
    if turns * numbers > thresholds.step_numbers:
        raise InOrder


class Reached:
    """The containers and tensors in some vectors, as they are now. Anything else must be fixed."""

    def __init__(self, vectors: Sequence[Vector]) -> None:
        self.ids = set[int]()
        self._containers: list[tuple[Any, list[object]]] = []
        self._found: set[HandleColumn] = set()
        self._seen: dict[int, object] = {}
        self._items = 0
        self.captured = set[str]()
        """The names of the variables that the closures among them read."""
        self._add(vectors)
        self.columns = {x: len(x.successors or ()) for x in self._found}
        """How many rows of each column have been written to."""

    @property
    def cost(self) -> int:
        """How many statements on stand-ins take as long as the search has."""
        return self._items // _ITEMS_PER_STATEMENT

    def _add(self, vectors: Sequence[Vector]) -> None:
        for vector in vectors:
            if type(vector) is Tensors:
                vector.follow()
                self._found.update(vector.columns)
            elif type(vector) is list or type(vector[0]) in (Closure, tuple):  # type: ignore[index]
                self._search(vector)  # type: ignore[arg-type]

    def _search(self, items: Sequence[Any]) -> None:
        self._items += len(items)
        for x in () if _UNCHANGING.issuperset(map(type, items)) else items:
            if (cls := type(x)) is Handle:
                self._found.add(x._follow())
                continue
            if cls in _UNCHANGING or is_pure(x) or id(x) in self._seen:
                continue
            self._seen[id(x)] = x
            if cls is list or cls is dict:
                self.ids.add(id(x))
                self._containers.append((x, held := _held(x)))
                self._search(held)
            elif cls is Closure:
                self.captured.update(names := x._program.captured)
                self._add([y for name in names for y in x._frame.variables[name].vectors()])
            elif isinstance(x, tuple | slice | Iterator | MappingView):
                self._search(gc.get_referents(x))
            else:
                raise InOrder

    def has_changed(self) -> bool:
        is_written = any(len(x.successors or ()) != rows for x, rows in self.columns.items())
        return is_written or not all(
            len(now := _held(x)) == len(before) and all(map(is_, now, before))
            for x, before in self._containers
        )


def _held(x: list[object] | dict[object, object]) -> list[object]:
    return [*x, *x.values()] if isinstance(x, dict) else x[:]
