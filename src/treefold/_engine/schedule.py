"""Turn single calls into a short list of batched steps.

A step holds calls with one signature and comes after every step it reads from. Only integers pass
through here, so scheduling needs neither a model nor a device.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from treefold._engine.arrays import Bools, Ints, bounds, ints, owners, ranges, slices, stable_order
from treefold._engine.layout import Layout, Read, Values
from treefold._engine.order import assign_steps, reaching
from treefold._engine.signature import RowType, Signature, Slot
from treefold._engine.tape import (
    FIRST_LENGTH,
    FIRST_OPERAND,
    FIRST_RESULT,
    OPERAND_COUNT,
    SIGNATURE,
    Calls,
)


class Step(NamedTuple):
    kind: int
    """Equal for steps of one signature, except that discarded calls are a kind of their own."""
    signature: Signature
    calls: slice
    reads: list[Read]
    offsets: list[slice]
    first_slab: int


class Plan(NamedTuple):
    steps: list[Step]
    outputs: list[Read]
    indices: Ints
    """Buffer rows and list offsets for all steps, so that one copy takes them to the device."""
    order: Ints
    """The calls, in the order of the steps."""


def schedule(
    layout: Layout,
    signatures: Sequence[Signature],
    calls: Calls,
    outputs: Sequence[Values],
    max_rows: int | None = None,
    all_needed: bool = False,
) -> Plan:
    """Schedule calls whose operands are placed already or made by one of them."""
    layout.reserve(calls.values)
    table = calls.table
    counts = table[:, OPERAND_COUNT]
    operands = calls.operands[ranges(table[:, FIRST_OPERAND], counts)]
    wanted = np.concatenate([ints([]), *(output.numbers for output in outputs)])

    waited_for, writers = _writers(layout, table, operands)
    readers = owners(counts)[waited_for]
    targets = np.full(len(table), all_needed)
    targets[_writers(layout, table, wanted)[1]] = True
    # Discarded calls get steps of their own, which backward never enters. In a shared step a
    # zero gradient times an infinite derivative would put NaN into the weights' gradients.
    used = np.bincount(table[:, SIGNATURE]).nonzero()[0]
    discarded = ~reaching(targets, writers, readers)
    kinds = used.searchsorted(table[:, SIGNATURE]) + len(used) * discarded
    step_of = assign_steps(kinds, writers, readers, max_rows)

    rows = np.bincount(step_of)
    step_kinds = np.empty_like(rows)
    step_kinds[step_of] = kinds
    grouping = _Grouping(calls, step_of, step_kinds)
    present = [signatures[number] for number in used.tolist()] * 2

    results = grouping.by_slot([signature.results for signature in present])
    made = ranges(table[:, FIRST_RESULT], results.per_call)
    first_slab = layout.add_slabs(results.types, made[results.order], results.sizes)
    if layout.stores_all:
        layout.store(first_slab + np.arange(len(results.sizes)))

    arguments = grouping.by_slot([signature.arguments for signature in present])
    reads, indices = layout.reads(
        arguments.types + [output.type for output in outputs],
        np.concatenate([operands[arguments.order], wanted]),
        np.concatenate([arguments.sizes, ints([len(output.numbers) for output in outputs])]),
    )
    offsets, offset_slices = grouping.offsets([s.lists for s in present], len(indices))
    steps = map(
        Step,
        step_kinds.tolist(),
        [present[kind] for kind in step_kinds.tolist()],
        slices(bounds(rows)),
        [reads[part] for part in slices(arguments.per_step)],
        offset_slices,
        (first_slab + results.per_step).tolist(),
    )
    output_reads = reads[len(arguments.types) :]
    return Plan(
        list(steps), output_reads, np.concatenate([indices, offsets]), stable_order(step_of)
    )


def discarded_calls(signatures: Sequence[Signature], calls: Calls, outputs: Ints) -> Bools:
    """Which calls of a whole tape reach none of these values."""
    table = calls.table
    sizes = ints([len(signature.results) for signature in signatures])[table[:, SIGNATURE]]
    for number, signature in enumerate(signatures):
        for slot in signature.results:
            if slot.list_index >= 0:
                own = table[:, SIGNATURE] == number
                sizes[own] += calls.lengths[table[own, FIRST_LENGTH] + slot.list_index] - 1
    writer_of = np.full(calls.values, -1)
    writer_of[ranges(table[:, FIRST_RESULT], sizes)] = owners(sizes)
    writers, readers = writer_of[calls.operands], owners(table[:, OPERAND_COUNT])
    targets = np.zeros(len(table) + 1, dtype=np.bool_)  # the last takes constants
    targets[writer_of[outputs]] = True
    return ~reaching(targets[:-1], writers[writers >= 0], readers[writers >= 0])


def _writers(layout: Layout, table: Ints, values: Ints) -> tuple[Bools, Ints]:
    """Which of the values are still to be made, and the call that makes each of those."""
    missing = layout.slab_of[values] < 0
    return missing, table[:, FIRST_RESULT].searchsorted(values[missing], side="right") - 1


class _Columns(NamedTuple):
    """Values that were listed call by call, regrouped into a column per step and slot."""

    order: Ints
    sizes: Ints
    types: list[RowType]
    per_step: Ints
    """The bounds of each step's columns."""
    per_call: Ints
    """How many values each call has."""


class _Grouping:
    """Regroups what calls list one after another into what steps need side by side."""

    def __init__(self, calls: Calls, step_of: Ints, step_kinds: Ints) -> None:
        self.calls, self.step_of, self.step_kinds = calls, step_of, step_kinds

    def by_slot(self, slots: list[tuple[Slot, ...]]) -> _Columns:
        """Group arguments or results, given the slots of each kind of call."""
        counts = ints([len(kind) for kind in slots])
        call, slot, column, per_step = self._columns(counts)
        list_indices = ints([slot.list_index for kind in slots for slot in kind])
        if (list_indices >= 0).any():
            index = list_indices[bounds(counts)[self.step_kinds[self.step_of[call]]] + slot]
            listed = index >= 0
            members = np.ones_like(call)
            members[listed] = self._lengths(call[listed], index[listed])
            call, column = call.repeat(members), column.repeat(members)
        return _Columns(
            stable_order(column),
            np.bincount(column, minlength=per_step[-1]),
            [slot.type for kind in self.step_kinds.tolist() for slot in slots[kind]],
            per_step,
            np.bincount(call, minlength=len(self.step_of)),
        )

    def offsets(self, lists: list[int], start: int) -> tuple[Ints, list[list[slice]]]:
        """All steps' list offsets, joined, and where each lies if they begin at `start`."""
        if not any(lists):
            return ints([]), [[]] * len(self.step_kinds)
        call, index, column, per_step = self._columns(ints(lists))
        totals = bounds(self._lengths(call, index)[stable_order(column)])
        rows = np.bincount(column, minlength=per_step[-1])
        firsts = bounds(rows)[:-1]
        offsets = totals[ranges(firsts, rows + 1)] - totals[firsts].repeat(rows + 1)
        parts = slices(start + bounds(rows + 1))
        return offsets, [parts[part] for part in slices(per_step)]

    def _columns(self, counts: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        """With `counts` items per kind of call: each item's call, position and column."""
        step_counts = counts[self.step_kinds]
        per_step, call_counts = bounds(step_counts), step_counts[self.step_of]
        call, position = owners(call_counts), ranges(0, call_counts)
        return call, position, per_step[self.step_of[call]] + position, per_step

    def _lengths(self, call: Ints, index: Ints) -> Ints:
        places: Ints = self.calls.table[call, FIRST_LENGTH] + index
        return self.calls.lengths[places]
