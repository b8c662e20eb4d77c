"""What the calls of one signature do, as a probe found it: their results and their effects."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from treefold._ir.structure import Structure
from treefold._torch.internals import shares_memory

VMAP, TRACE, SINGLY, AT_ONCE = "vmap", "trace", "singly", "at once"
STATIC = -1
"""In place of an argument's slot: a static argument."""
Views = tuple[tuple[int | None, tuple[int, ...]], ...]


class Outcome(NamedTuple):
    """The types of a call's results, what it writes to, and how it can be batched."""

    results: Structure
    overwrites: tuple[int, ...] = ()
    """The argument slots that are written to. Their new values follow the results."""
    views: Views = ()
    """Pairs of a base and the results that view it. A base is a slot, `STATIC`, or None if new."""
    same: bool = False
    """Whether the result is the first argument itself."""
    method: str = VMAP
    """How code for one example is batched: a constant, or the ATen overload to decompose."""


class ChangedOutcome(RuntimeError):
    """An operation did not do what it did when it was probed."""


class NotAnArgument(RuntimeError):
    """Code that is being probed has come by a pending value in some other way."""


class StaleOperation(RuntimeError):
    """An operation that a weave calls has come to have effects, so its calls cannot be put off."""

    def __init__(self, name: str, effect: str) -> None:
        super().__init__(f"the operation {name} now {effect}")


class NeedsLoop(BaseException):
    """The examples do something that only a plain loop is certain to get right.

    The model then undoes what they did, and runs them as a loop. The message reaches the user only
    if that cannot be done, as a `RuntimeError`, so it should name the cause and a way out. No
    `except Exception` of an example's own sees it.
    """

    def as_error(self) -> RuntimeError:
        """Return the error that the user sees when the batch cannot be undone."""
        error = RuntimeError(
            f"the examples must run in a loop, and what they had done by then could not be undone: "
            f"{self}"
        )
        vars(error).update(vars(self))
        return error.with_traceback(self.__traceback__)


def find_views(
    results: Sequence[Tensor], stacked: Sequence[Tensor], static: Sequence[Tensor]
) -> Views:
    """Find the results that share memory with the call's arguments, or with one another."""
    found: dict[int | None, list[int]] = {}
    bases = [*enumerate(stacked), *((STATIC, x) for x in static)]
    strided = {place: x for place, x in enumerate(results) if x.layout == torch.strided}
    # Parts of one tensor count even if they are apart, since at other sizes they may overlap.
    memory = {place: x.untyped_storage().data_ptr() for place, x in strided.items()}
    sharers = Counter(memory.values())
    for place, x in strided.items():
        slot = next((slot for slot, base in bases if shares_memory(x, base)), None)
        if slot is not None or (memory[place] and sharers[memory[place]] > 1):
            found.setdefault(slot, []).append(place)
    return tuple((slot, tuple(places)) for slot, places in found.items())
