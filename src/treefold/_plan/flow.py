"""Which values each step of a plan reads and makes, for following gradients row by row.

A backward pass may start from only some of a batch's results. The calls that lead to those are
*live*, and the others are *dead*. A step is *uniform* if its calls are always live or dead
together. Backward then needs no care: a loop would enter all of those calls, or none.
"""

from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np

from treefold._ir.rows import RowType
from treefold._ir.signature import Signature
from treefold._plan.order import reaching
from treefold._ragged.arrays import Bools, Ints, bounds, ints, owners

_MAX_OUTPUTS = 4  # each takes a search of the calls; with more, steps count as not uniform


def pure_calls(
    signatures: Sequence[Signature], numbers: Ints, counts: Ints, writers: Ints, is_data: Bools
) -> Bools | None:
    """Tell for each call whether it only turns data into data. Return None if no call does.

    In one step with a prediction, such a call's result would come to need a gradient.
    `writers` has each operand's call, or -1. For the latter, `is_data` tells whether it is data.
    """
    pure = ints([x.kind.is_weightless for x in signatures]).astype(np.bool_)[numbers]
    readers = owners(counts)
    pure[readers[(writers < 0) & ~is_data]] = False
    edges = (writers >= 0) & pure[readers]
    pure[readers[edges & ~pure[writers]]] = False
    edges &= pure[readers]
    if pure.sum() == len(np.unique(readers[edges])):  # none starts from data alone
        return None
    found = pure.tolist()
    for writer, reader in zip(writers[edges].tolist(), readers[edges].tolist(), strict=True):
        found[reader] = found[reader] and found[writer]
    return np.array(found, np.bool_)


class Values(NamedTuple):
    """The operands or the results of all steps, slot after slot."""

    numbers: Ints
    edges: Ints
    """The bounds of each slot's numbers."""
    slots: Ints
    """The bounds of each step's slots."""

    def of_steps(self, start: int, stop: int) -> Ints:
        edges, slots = self.edges, self.slots
        return self.numbers[edges.item(slots.item(start)) : edges.item(slots.item(stop))]

    def by_slot(self, step: int) -> list[Ints]:
        numbers, edges, slots = self.numbers, self.edges.data, self.slots.data
        return [numbers[edges[x] : edges[x + 1]] for x in range(slots[step], slots[step + 1])]


NO_VALUES = Values(ints([]), ints([0]), ints([0]))


def is_differentiable(type: RowType) -> bool:
    return type.dtype.is_floating_point or type.dtype.is_complex


def states(sources: Sequence[Set[object]]) -> list[bool]:
    """Tell which results are the further states of a recurrence, such as an LSTM's cell.

    Nothing reads those of a sequence's last call. They count as live with their call, or else every
    such model would pay for dead calls at each step. That changes no gradient, since the first
    result follows from all their `sources` too.
    """
    return [place > 0 and own <= sources[0] for place, own in enumerate(sources)]


def passes_gradients(signature: Signature) -> bool:
    return (
        signature.mode.grad
        and any(is_differentiable(slot.type) for slot in signature.results)
        and not (signature.kind.is_torch_call and signature.name.endswith("detach"))
    )


def are_uniform(
    passing: Bools, edges: tuple[Ints, Ints], ends: Sequence[Ints], order: Ints, rows: Ints
) -> bool:
    """Tell whether all calls of each step lead to the same differentiable outputs.

    `passing` says of each call whether gradients pass through it, and `edges` are the writers and
    readers of values. `ends` has the calls that make each differentiable output.
    """
    if len(ends) > _MAX_OUTPUTS:
        return False
    if len(ends) <= 1 and passing.all():  # the planner has parted the calls that reach no output
        return True
    writers, readers = (x[passing[edges[1]]] for x in edges)
    for calls in ends:
        targets = ~passing
        targets[calls] = True
        if not _all_or_none(reaching(targets, writers, readers)[order], rows).all():
            return False
    return True


def are_read_alike(results: Values, checked: Bools, read: Bools) -> bool:
    """Tell whether in each `checked` column, either all the values are `read` or none is."""
    return bool(_all_or_none(read[results.numbers], np.diff(results.edges))[checked].all())


def _all_or_none(flags: Bools, sizes: Ints) -> Bools:
    counts = np.diff(bounds(flags)[bounds(sizes)])
    alike: Bools = (counts == 0) | (counts == sizes)
    return alike
