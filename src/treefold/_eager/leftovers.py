"""Keep a write after the batch from going unseen by a tensor that would share its memory in a loop.

Each value that an example leaves in an object gets memory of its own, once it is first used. If two
would overlap in a loop and one is then written to, using the other raises.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from treefold._eager.aliases import REAL, Aliases
from treefold._ir.outcome import NeedsLoop
from treefold._pause.reading import Ended
from treefold._record.pending import Pending
from treefold._run.executor import Executor
from treefold._torch.internals import tracked_version, without_function_modes


class Overlapping(Ended):
    """The `ValueSource` of some values of an ended batch, which may share memory in a loop."""

    def __init__(self, device: torch.device, executor: Executor) -> None:
        super().__init__(device, executor)
        self._given: dict[int, tuple[Tensor, int]] = {}  # with its first version, by its id

    def materialise(self, x: Pending) -> Tensor:
        own = super().materialise(x)
        with without_function_modes():
            self._given.setdefault(id(own), (own, tracked_version(own)))
            if any(y is not own and tracked_version(y) != old for y, old in self._given.values()):
                raise RuntimeError(
                    f"an example left this {x.row_type} in an object, along with a tensor that may "
                    "share its memory in a loop and has since been changed in place. After a batch "
                    "they are separate. Leave a clone in the object, or take the view afterwards."
                )
        return own

    read = materialise


def overlapping(kept: Sequence[Pending], aliases: Aliases) -> Iterator[list[Pending]]:
    """Yield each set of these values in which some may overlap. The batch must not have ended."""
    by_owner = defaultdict[int, list[Pending]](list)
    for x in kept if len(kept) > 1 else ():
        if type(x) is Pending and (owner := aliases.owner(x._value)) not in (None, REAL):
            by_owner[owner].append(x)
    for values in by_owner.values():
        if len(values) > 1 and not _are_apart(values, aliases):
            yield values


def _are_apart(values: Sequence[Pending], aliases: Aliases) -> bool:
    try:
        places = [aliases.place(x._value, x.row_type) for x in values]
    except NeedsLoop:  # their strides are not known
        return False
    by_root = defaultdict[int, list[Tensor]](list)
    with without_function_modes():
        for place in filter(None, places):
            by_root[place.root].append(place.elements.flatten())
        is_repeated = any((torch.cat(x).bincount() > 1).any() for x in by_root.values())
    return None not in places and not is_repeated
