"""Run independent calls abreast, so that recursion takes a few steps for each level of its trees.

They are the calls of one `map` or `td.fork`, and the recursive calls of statements that follow one
another. Such a statement waits until a result is needed, and its *siblings* join it meanwhile.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from treefold._lockstep.abreast import MAX_WIDTH, InOrder, Reached, cut, items_of
from treefold._lockstep.entries import Bound, Entry
from treefold._lockstep.levels import Level
from treefold._lockstep.objects import HeldObject, Lifter, holding
from treefold._lockstep.outside import Call
from treefold._lockstep.syntax import Statement
from treefold._lockstep.variables import Group, Vector, each_of, merged, part_of
from treefold._pause.runner import fork
from treefold._ragged.arrays import Ints, ints


class Sibling:
    """One statement's calls, whose arguments must stay as they are until they have all run.

    Each member of the `group` makes one call, or else as many as `counts` says. The `entries`
    number those from 0.
    """

    def __init__(
        self,
        statement: Statement,
        group: Group,
        counts: Ints | None,
        entries: Sequence[Entry],
        lifter: Lifter,
        level: Level | None,
    ) -> None:
        self.statement, self.group, self.counts = statement, group, counts
        self.owners = ints(group) if counts is None else ints(group).repeat(counts)
        self.calls = [x.bound(lifter, Level(level, self.owners)) for x in entries]
        self.given = Reached([x for own in self.calls for x in own.variables.values()])


class Siblings(list[Sibling]):
    """The calls that wait in one frame."""

    @property
    def given(self) -> set[int]:
        """The ids of the containers that they can reach."""
        return set().union(*[x.given.ids for x in self])

    def assign(self, names: Sequence[str]) -> bool:
        """Tell whether any of them is to give one of these variables its value."""
        return any(name in x.statement.stores for x in self for name in names)

    def widened(self, level: Level | None) -> tuple[Level, list[Bound]]:
        """Return a level with a member for each call, and the calls of those members."""
        found, start = list[Bound](), 0
        for sibling in self:
            found += [x._replace(group=Group([start + i for i in x.group])) for x in sibling.calls]
            start += len(sibling.owners)
        if start > MAX_WIDTH:
            raise InOrder
        return Level(level, np.concatenate([x.owners for x in self]), self.given), found

    def results(self, ended: Sequence[tuple[Group, Vector]]) -> Iterator[tuple[Sibling, Vector]]:
        """Share out the results of the wider group. Several calls by one member give a list."""
        if any(x.given.has_changed() for x in self):
            raise InOrder
        count, start = sum(len(x.owners) for x in self), 0
        found = merged([(ints(x), y) for x, y in ended], count) if count else []
        for sibling in self:
            size = len(sibling.owners)
            own = found if size == count else part_of(found, np.arange(start, start + size))
            start += size
            if sibling.counts is not None:
                own = cut(each_of(own, size) if size else [], sibling.counts)
            yield sibling, own


def is_map(statement: Statement, calls: Sequence[Call]) -> bool:
    """Tell whether these are calls of `td.fork`, or of a `map` whose items are taken at once."""
    callee = calls[0][0]
    function = holding(callee).value if type(callee) is HeldObject else None
    if not (function is fork or (function is map and statement.is_exhausted)):
        return False
    most = 2 if function is fork else math.inf
    return all(x is callee and 2 <= len(args) <= most and not kwargs for x, args, kwargs in calls)


def mapped(calls: Sequence[Call]) -> tuple[Ints, list[Call]]:
    """Return how many calls each of these maps makes, and all of those."""
    items: list[list[Any]] = items_of(
        [zip(*args[1:], strict=False) for _, args, _ in calls], len(calls)
    )
    functions: list[Any] = [args[0] for _, args, _ in calls]
    inner: list[Call] = [(f, x, {}) for f, own in zip(functions, items, strict=True) for x in own]
    return ints(list(map(len, items))), inner
