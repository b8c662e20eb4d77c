"""Without gradients, rewrite a plan so that memory follows the widest level and not the batch.

A buffer's row is used again once nothing will read it, and other columns are freed after their
last use.
"""

from collections import defaultdict

import numpy as np

from treefold._ir.arrays import Ints, ints, stable_order
from treefold._plan.plan import Column, Plan, Read, TableSteps, simple_reads

_MIN_RECYCLED = 2**20  # numbers in the buffers; fewer do not repay the planning
_MANY_STEPS = 256  # and beyond these, it takes as many more


class _Rows:
    """The real row of each of the rows that the plan numbered in one buffer."""

    def __init__(self, size: int) -> None:
        self.real, self.last_read = np.empty(size, np.int64), np.full(size, -1)
        self._free = np.empty(size, np.int64)
        self._spare = self.size = 0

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
        self._free[self._spare : self._spare + len(rows)] = self.real[rows]
        self._spare += len(rows)


def economise(plan: Plan) -> Plan:
    """The same steps in less memory. It must be the batch's only plan, and have no gradients."""
    size = sum(rows * type.numel for type, rows in plan.buffer_sizes.items())
    is_worth_it = plan.steps and size > _MIN_RECYCLED * max(len(plan.steps) / _MANY_STEPS, 1)
    plan = _recycled(plan._replace(steps=list(plan.steps))) if is_worth_it else plan
    return plan if isinstance(plan.steps, TableSteps) else with_frees(plan)


def _recycled(plan: Plan) -> Plan:
    buffers = {type: _Rows(size) for type, size in plan.buffer_sizes.items()}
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
        parts.append(buffers[column.type].take(column.rows))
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
        table = table._replace(
            places=ints([x.rows.start if x.rows else -1 for y in steps for x in y.results])
        )
    return plan._replace(
        steps=steps, indices=indices, stores=stores, buffer_sizes=sizes, recycled=True, table=table
    )


def _is_direct(read: Read) -> bool:
    """Whether it takes rows from a column itself, and not from a buffer."""
    return read.whole or (read.type.varies and bool(read.sources))


def with_frees(plan: Plan) -> Plan:
    """Drop each column that is not stored after its last use. It must be the batch's only plan."""
    last, steps = {}, list(plan.steps)
    for time, step in enumerate(steps):
        last.update({x.number: time for x in step.results if x.rows is None})
        last.update({x.sources[0]: time for x in simple_reads(step.reads) if _is_direct(x)})
    frees = defaultdict(list)
    for column in last.keys() - {x.sources[0] for x in simple_reads(plan.outputs) if _is_direct(x)}:
        frees[last[column]].append(column)
    for time, columns in frees.items():
        steps[time] = steps[time]._replace(frees=columns)
    return plan._replace(steps=steps)
