"""Without gradients, rewrite a plan so that memory follows the widest level and not the batch.

A buffer's row is used again once nothing will read it, and other columns are freed after their
last use. If more plans will follow, the columns that those may read are left as they are.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np

from treefold._ir.rows import RowType
from treefold._plan.layout import Layout
from treefold._plan.order import stable_order
from treefold._plan.plan import Column, Plan, Read, TableSteps, simple_reads
from treefold._ragged.arrays import Ints, ints
from treefold._tuning import counts, thresholds

_MANY_STEPS = 256  # for each such number of steps, planning must save as much again


class _Rows:
    """Maps the rows that a plan numbered in one buffer to real rows, which are used again."""

    def __init__(self, size: int, taken: int = 0) -> None:
        """Start with `taken` rows that belong to earlier plans, and stay where they are."""
        self.real, self.last_read = np.arange(size), np.full(size, -1)
        self._free = np.empty(size, np.int64)
        self._spare, self.size = 0, taken
        self.lasting = taken
        """How many rows, from the first on, are never used again."""

    def take(self, rows: slice) -> Ints:
        count = rows.stop - rows.start
        used = min(count, self._spare)
        self._spare -= used
        real = self.real[rows]
        real[:used] = self._free[self._spare : self._spare + used]
        real[used:] = np.arange(self.size, self.size + count - used)
        self.size += count - used
        return real

    def release(self, rows: Ints) -> None:
        real = self.real[rows]
        real = real[real >= self.lasting] if self.lasting else real
        self._free[self._spare : self._spare + len(real)] = real
        self._spare += len(real)


def economise(plan: Plan) -> Plan:
    """Rewrite a plan to use less memory. It must be the batch's only one, without gradients."""
    if _repays_recycling(plan, {}):
        buffers = {type: _Rows(size) for type, size in plan.buffer_sizes.items()}
        plan = _recycled(plan._replace(steps=list(plan.steps)), buffers)
    return plan if isinstance(plan.steps, TableSteps) else with_frees(plan)


def economise_around(
    plan: Plan, layout: Layout, before: Mapping[RowType, int], kept: Collection[int]
) -> Plan:
    """Rewrite one of several plans to use less memory, leaving the `kept` columns readable.

    `before` has the sizes of the buffers before the plan was made. Columns that last get the rows
    that follow those, and the layout is told. The rows beyond are free again after the plan.
    """
    if _repays_recycling(plan, before):
        plan = plan._replace(steps=list(plan.steps))
        buffers = {x: _Rows(size, before.get(x, 0)) for x, size in plan.buffer_sizes.items()}
        made = [x for step in plan.steps for x in step.results]
        layout.starts[[x.number for x in made]] = -1
        lasting = [x for x in [*plan.stores, *(x for x in made if x.number in kept)] if x.rows]
        for number, type, rows in lasting:
            assert rows is not None
            layout.starts[number] = buffers[type].size
            buffers[type].take(rows)
        for type, own in buffers.items():
            layout.buffer_sizes[type] = own.lasting = own.size
        plan = _recycled(plan, buffers, {x.number for x in lasting})
    return plan if isinstance(plan.steps, TableSteps) else with_frees(plan, kept)


def _repays_recycling(plan: Plan, before: Mapping[RowType, int]) -> bool:
    size = sum((rows - before.get(x, 0)) * x.numel for x, rows in plan.buffer_sizes.items())
    least = thresholds.recycled_numbers * max(len(plan.steps) / _MANY_STEPS, 1)
    return bool(plan.steps) and size > least


def _recycled(plan: Plan, buffers: Mapping[RowType, _Rows], placed: Collection[int] = ()) -> Plan:
    """Rewrite a plan to use buffer rows again. The `placed` columns have their rows already."""
    counts.recycled_plans += 1
    gathers = [(time, x) for time, step in enumerate(plan.steps) for x in simple_reads(step.reads)]
    gathers += [(len(plan.steps), read) for read in simple_reads(plan.outputs)]
    gathers = [(time, read) for time, read in gathers if read.sources and not _is_direct(read)]
    for time, read in gathers:
        buffers[read.type].last_read[plan.indices[read.indices]] = time
    ends = {}
    for type, rows in buffers.items():
        order = stable_order(rows.last_read + 1)
        edges = rows.last_read[order].searchsorted(np.arange(len(plan.steps) + 1))
        ends[type] = order, edges.tolist()

    parts, filled = [plan.indices], len(plan.indices)

    def place(column: Column) -> Column:
        nonlocal filled
        if column.rows is None:
            return column
        own = buffers[column.type]
        parts.append(own.real[column.rows] if column.number in placed else own.take(column.rows))
        filled += len(parts[-1])
        return column._replace(rows=slice(filled - len(parts[-1]), filled))

    stores, steps = list(map(place, plan.stores)), []
    for time, step in enumerate(plan.steps):
        steps.append(step._replace(results=list(map(place, step.results))))
        # Only now, since a fused step writes its results while it reads.
        for type in {read.type for read in simple_reads(step.reads) if read.type in buffers}:
            order, stops = ends[type]
            buffers[type].release(order[stops[time] : stops[time + 1]])
    indices = np.concatenate(parts)
    for _, read in gathers:
        indices[read.indices] = buffers[read.type].real[indices[read.indices]]
    sizes = {type: rows.size for type, rows in buffers.items()}
    if table := plan.table:
        places = [x.rows.start if x.rows else -1 for step in steps for x in step.results]
        table = table._replace(places=ints(places))
    return plan._replace(
        steps=steps, indices=indices, stores=stores, buffer_sizes=sizes, recycled=True, table=table
    )


def _is_direct(read: Read) -> bool:
    """Tell whether a read takes rows from a column itself, and not from a buffer."""
    return read.whole or (read.type.varies and bool(read.sources))


def with_frees(plan: Plan, kept: Collection[int] = ()) -> Plan:
    """Drop each column that is not stored after its last use, unless it is among the `kept`."""
    last, steps = {}, list(plan.steps)
    for time, step in enumerate(steps):
        last.update({x.number: time for x in step.results if x.rows is None})
        last.update({x.sources[0]: time for x in simple_reads(step.reads) if _is_direct(x)})
    frees = defaultdict(list)
    returned = {x.sources[0] for x in simple_reads(plan.outputs) if _is_direct(x)}
    for column in last.keys() - returned.union(kept):
        frees[last[column]].append(column)
    for time, columns in frees.items():
        steps[time] = steps[time]._replace(frees=columns)
    return plan._replace(steps=steps)
