"""Turn single calls into a short list of batched steps.

A step holds calls with one signature or family, and comes after every step that it reads from. All
work per call is done on whole arrays; only steps and columns are Python objects.
"""

from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np

from treefold._ir.rows import RowType, Slot
from treefold._ir.signature import Signature
from treefold._ir.tape import EXAMPLE, FIRST_LENGTH, FIRST_OPERAND, FIRST_RESULT, Calls
from treefold._plan.flow import (
    Values,
    are_read_alike,
    are_uniform,
    is_differentiable,
    passes_gradients,
    pure_calls,
)
from treefold._plan.layout import Layout
from treefold._plan.order import order_calls, reaching
from treefold._plan.plan import (
    OnDemand,
    Output,
    Plan,
    Step,
    StepType,
    Table,
    TableSteps,
    grouped,
    parts_between,
    records,
)
from treefold._plan.sizes import Groups, Steps
from treefold._ragged.arrays import Bools, Ints, bounds, ints, owners, ranges, slices
from treefold._tuning import counts, thresholds


def make_plan(
    layout: Layout,
    signatures: Sequence[Signature],
    calls: Calls,
    outputs: Sequence[Output],
    max_rows: int | None = None,
    all_needed: bool = False,
    carries: bool = False,
) -> Plan:
    """Plan calls whose operands are in the layout or made by one of them, and add their results.

    Unless `all_needed`, calls that lead to none of `outputs` get steps of their own, which backward
    never enters. In a shared step, their zero gradient times an infinite derivative would put NaN
    into the weights' gradients. If the plan `carries`, large caches stay out of the buffers.
    """
    counts.plans += bool(len(calls.table))
    layout.reserve(calls.values)
    wanted = np.concatenate([ints([]), *(output.values for output in outputs)])
    options = max_rows, all_needed, carries
    ordered, is_uniform = _ordered(layout, signatures, calls, outputs, wanted, *options)
    order, rows, _, present, sizes = ordered
    steps = _Steps(calls, ordered)
    results = steps.columns([x.results for x in present], FIRST_RESULT)
    arguments = steps.columns([x.arguments for x in present], FIRST_OPERAND)
    first = layout.add(results.types(), results.places, results.sizes)
    made = np.arange(first, len(layout.types))
    if layout.stores_all:
        layout.store(made)
    operands = calls.operands[arguments.places]
    wanted_sizes = ints([len(x.values) for x in outputs])
    types, each = [output.type for output in outputs], np.arange(len(outputs) + 1)
    varies = layout.varying or any(x.across_sizes for x in present) or any(x.varies for x in types)
    is_bare = layout.stores_all and not varies
    if is_bare:  # each argument is simply some rows of a buffer
        indices, _, stored = layout.stored_rows(operands)
        reads, of_outputs, more = layout.reads(types, wanted, wanted_sizes, each, len(indices))
        indices, stored = np.concatenate([indices, of_outputs]), np.concatenate([stored, more])
    else:
        reads, indices, stored = layout.reads(
            arguments.types() + types,
            np.concatenate([operands, wanted]),
            np.concatenate([arguments.sizes, wanted_sizes]),
            np.concatenate([arguments.edges[:-1], len(arguments.sizes) + each]),
        )
    offsets, list_edges, lists = steps.offsets([x.lists for x in present], len(indices))
    taken = Values(operands, bounds(arguments.sizes), arguments.edges)
    given = Values(results.places, bounds(results.sizes), results.edges)
    if is_uniform and (checked := _further_results(present, signatures)).any():
        is_read = np.zeros(calls.values, np.bool_)
        is_read[operands] = is_read[wanted] = True
        is_uniform = are_read_alike(given, checked[results.of_columns], is_read)
    table = None
    if layout.stores_all:
        is_plain = np.ones(len(rows), np.bool_)
        for step, own in enumerate([] if is_bare else reads[: len(rows)]):
            is_plain[step] = not any(read.whole or read.pieces for read in own)
        table = Table(
            *(steps.step_types, steps.edges, arguments.edges, taken.edges),
            *(layout.column_of[operands], lists, list_edges, results.edges),
            *(layout.starts[made], results.sizes, first, is_plain),
        )
    if table and is_bare:
        planned: Sequence[Step] = TableSteps(table, present)
    else:
        columns, parts = layout.columns(made), slices(list_edges)
        step_type, call = steps.step_types.tolist(), steps.edges.tolist()

        def some_steps(part: slice) -> list[Step]:
            own = grouped(parts, lists, part), grouped(columns, results.edges, part)
            fields = step_type[part], parts_between(call, part), reads[part], *own, sizes[part]
            return records(Step, *fields, repeat(()))

        planned = OnDemand(some_steps, range(len(rows)))
    return Plan(
        planned,
        [read for (read,) in reads[len(reads) - len(outputs) :]],
        present,
        np.concatenate([indices, offsets]),
        order,
        calls.table[order, EXAMPLE],
        list(layout.columns(stored[stored < first])),
        dict(layout.buffer_sizes),
        table=table,
        operands=taken,
        results=given,
        wanted=outputs,
        is_uniform=is_uniform,
    )


def _further_results(step_types: Sequence[StepType], signatures: Sequence[Signature]) -> Bools:
    """Tell for each result slot of each step type whether it can be dead in a live call."""
    found = [
        len(step_type.results) > 1
        and signatures[step_type.signature].mode.grad
        and is_differentiable(slot.type)
        and not any(signatures[step_type.signature].states[place : place + 1])
        for step_type in step_types
        for place, slot in enumerate(step_type.results)
    ]
    return np.array(found, np.bool_)


def _ordered(
    layout: Layout,
    signatures: Sequence[Signature],
    calls: Calls,
    outputs: Sequence[Output],
    wanted: Ints,
    max_rows: int | None,
    all_needed: bool,
    carries: bool,
) -> tuple[Steps, bool]:
    """Sort calls into steps. Also tell whether each step's calls are live or dead together."""
    numbers, examples, first_results, first_operands, arities, _ = calls.table.T.copy()
    operands = calls.operands
    if len(operands) != arities.sum():  # some calls of a tape
        operands = operands[ranges(first_operands, arities)]

    # A value that is placed already has the writer -1.
    values = np.concatenate([operands, wanted])
    found = np.where(layout.column_of[values] < 0, _writers(first_results, values), -1)
    writers, readers = _edges(found[: len(operands)], owners(arities))
    groups = Groups(signatures, numbers, examples, carries)
    step_types = groups.of_calls
    if not all_needed:
        targets = np.zeros(len(step_types) + 1, dtype=np.bool_)
        targets[found[len(operands) :]] = True
        step_types = step_types + groups.count * ~reaching(targets[:-1], writers, readers)
    has_data = layout.types and thresholds.parts_data
    if has_data and any(signatures[number].kind.is_weightless for number in groups.firsts):
        is_data = layout.is_data[layout.column_of[operands]] > 0
        pure = pure_calls(signatures, numbers, arities, found[: len(operands)], is_data)
        if pure is not None:
            step_types = np.where(
                pure & (step_types < groups.count), step_types + 2 * groups.count, step_types
            )
    steps = groups.steps(step_types, *order_calls(step_types, writers, readers, max_rows))
    firsts = [signatures[number] for number in groups.firsts]
    if all_needed or any(x.is_apart for x in outputs):
        return steps, False
    if not any(x.mode.grad for x in firsts):
        return steps, True
    parts = np.split(found[len(operands) :], bounds([len(x.values) for x in outputs])[1:-1])
    ends = [x[x >= 0] for x, output in zip(parts, outputs) if is_differentiable(output.type)]  # noqa: B905
    has_several = np.array([len(x.results) > 1 for x in firsts])
    if len(ends) > 1 and has_several[groups.of_calls[np.concatenate(ends)]].any():
        return steps, False  # one call may have a result in each output
    passing = np.array(list(map(passes_gradients, firsts)))[groups.of_calls]
    return steps, are_uniform(passing, (writers, readers), ends, steps.order, steps.rows)


def plan_reading(layout: Layout, output: Output) -> Plan:
    """Return a plan without steps, which reads values that are computed already."""
    none = ints([])
    sizes = ints([len(output.values)])
    (reads,), indices, stored = layout.reads([output.type], output.values, sizes, ints([0, 1]))
    stores, sizes_now = list(layout.columns(stored)), {**layout.buffer_sizes}
    return Plan([], reads, [], indices, none, none, stores, sizes_now, wanted=[output])


def _writers(first_results: Ints, values: Ints) -> Ints:
    """Return each value's writer: the last call whose results do not start after it."""
    if (size := values.max(initial=0) + 1) > 8 * len(values):  # a few calls of a long tape
        return first_results.searchsorted(values, side="right") - 1
    started: Ints = np.bincount(first_results, minlength=size).cumsum()
    return started[values] - 1


def _edges(writers: Ints, readers: Ints) -> tuple[Ints, Ints]:
    """Return the edges between calls, without the repeats from reading a state's several parts."""
    new = writers >= 0
    new[1:] &= (writers[1:] != writers[:-1]) | (readers[1:] != readers[:-1])
    chosen = new.nonzero()[0]
    return writers[chosen], readers[chosen]


class _Columns(NamedTuple):
    """The calls' operands or results, regrouped into a column for each step and slot."""

    places: Ints
    """Where each item was, column after column."""
    sizes: Ints
    edges: Ints
    """The bounds of each step's columns."""
    slots: list[Slot]
    of_columns: Ints
    """Each column's place in `slots`."""

    def types(self) -> list[RowType]:
        return list(map([slot.type for slot in self.slots].__getitem__, self.of_columns.tolist()))


class _Steps:
    """Calls in the order of their steps. A cell is one slot of one call."""

    def __init__(self, calls: Calls, steps: Steps) -> None:
        self._calls, self._order, self._rows = calls, steps.order, steps.rows
        self.step_types, self.edges = steps.numbers, bounds(steps.rows)

    def columns(self, slots: list[tuple[Slot, ...]], first: int) -> _Columns:
        """Regroup operands or results by each step type's slots. `first` is a table column."""
        firsts = self._calls.table[:, first].copy()
        arities = ints([len(step_type) for step_type in slots])
        call, position, sizes, edges = self._cells(arities)
        flat = [slot for step_type in slots for slot in step_type]
        of_columns = ranges(bounds(arities)[self.step_types], arities[self.step_types])
        if any(slot.list_index >= 0 for slot in flat):
            index = ints([slot.list_index for slot in flat])[of_columns].repeat(sizes)
            members, listed = np.ones_like(call), index >= 0
            members[listed] = self._lengths(call[listed], index[listed])
            # A cell's items come after those of the call's earlier slots.
            of_calls = np.empty_like(self._order)
            of_calls[self._order] = arities[self.step_types].repeat(self._rows)
            cell, in_call_order = bounds(of_calls)[call], np.empty_like(members)
            in_call_order[cell + position] = members
            before = bounds(in_call_order)
            places = ranges(firsts[call] + before[cell + position] - before[cell], members)
            sizes = np.diff(bounds(members)[bounds(sizes)])
        else:
            places = firsts[call] + position
        return _Columns(places, sizes, edges, flat, of_columns)

    def offsets(self, lists: list[int], start: int) -> tuple[Ints, Ints, Ints]:
        """Return all list offsets, each list's bounds from `start`, and each step's bounds."""
        if not any(lists):
            return ints([]), ints([start]), np.zeros(len(self.step_types) + 1, np.int64)
        call, index, rows, edges = self._cells(ints(lists))
        totals, firsts = bounds(self._lengths(call, index)), bounds(rows)[:-1]
        offsets = totals[ranges(firsts, rows + 1)] - totals[firsts].repeat(rows + 1)
        return offsets, start + bounds(rows + 1), edges

    def _cells(self, arities: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        """Return each cell's call and slot, the columns' sizes, and each step's column bounds."""
        arities = arities[self.step_types]
        rows = self._rows.repeat(arities)
        call = self._order[ranges(self.edges[:-1].repeat(arities), rows)]
        return call, ranges(0, arities).repeat(rows), rows, bounds(arities)

    def _lengths(self, call: Ints, index: Ints) -> Ints:
        places: Ints = self._calls.table[call, FIRST_LENGTH] + index
        return self._calls.lengths[places]
