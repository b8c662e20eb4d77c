"""Take examples from an iterator ahead of their turn, though it may reuse one buffer for them all.

A loop uses each item before it asks for the next, so such an iterator works there. Here an item
that the iterator has overwritten is copied from what it held, and later ones are copied at once.
"""

import copy
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Generic, TypeVar

from torch import Tensor

from treefold._state.places import Numbers
from treefold._state.snapshot import Change, Snapshot
from treefold._state.usage import Purpose
from treefold._torch.internals import without_function_modes

Item = TypeVar("Item")


class Source(Generic[Item]):
    def __init__(self, items: Iterable[Item]) -> None:
        self._items, self._is_stored = iter(items), isinstance(items, Sequence | Tensor)
        self._reuses = False

    def take(self, count: int | None, taken: list[Item]) -> None:
        """Add up to this many items to a list, which keeps them even if the iterator raises."""
        if self._is_stored:
            return taken.extend(islice(self._items, count))
        first, snapshots = len(taken), list[Snapshot]()
        try:
            for item in islice(self._items, count):
                snapshots.append(Snapshot.of(Purpose.ARGUMENTS, [item]))
                taken.append(item)
        finally:
            changes = [snapshot.changes() for snapshot in snapshots]
            self._reuses |= any(changes)
            for place, (snapshot, own) in enumerate(zip(snapshots, changes, strict=True), first):
                if self._reuses:
                    taken[place] = _as_it_was(taken[place], snapshot, own)
        return None


def _as_it_was(item: Item, snapshot: Snapshot, changes: Sequence[Change]) -> Item:
    """Copy an item's data as it was before these changes. Modules and weights are shared."""
    if not snapshot.can_undo(changes) or snapshot.reach.opaque:
        raise RuntimeError(
            "the iterable changes an example after it has given it, and examples are taken ahead. "
            "Let it give a new object each time."
        )
    reach = snapshot.reach
    with without_function_modes():
        tensors = [x.holder for x in reach.places if type(x) is Numbers]
        kept = [*reach.modules, *[x for x in tensors if x.requires_grad]]
    with snapshot.restored():
        return copy.deepcopy(item, {id(x): x for x in kept})
