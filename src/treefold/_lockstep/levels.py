"""The levels of a group that has been widened, so that several turns or calls run abreast.

The members of the narrowest group are examples, and its level is None.
"""

from collections.abc import Sequence, Set

from treefold._ir.reason import Cause, Reason
from treefold._ragged.arrays import Ints, ints
from treefold._state.effects import Refused


class Level:
    """A wider group. `owners` has the member of the outer level that each of its own serves."""

    def __init__(self, outer: "Level | None", owners: Ints, given: Set[int] = frozenset()) -> None:
        self.outer, self.owners = outer, owners
        self.given: Set[int] = given | outer.given if outer else given
        """The ids of the containers that its members may share, and so must not change."""


def owners_at(wanted: Level | None, level: Level | None, members: Sequence[int]) -> Ints:
    """Return the member of the wanted level that each of these members of a wider one serves."""
    found = ints(members)
    while level is not wanted:
        if level is None:
            raise Refused(Reason(Cause.OTHER, "calls a function that another turn has defined"))
        found, level = level.owners[found], level.outer
    return found
