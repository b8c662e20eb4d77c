"""Without gradients, use a buffer's row again once nothing will read it.

Memory then follows the widest level of a batch, and not its size.
"""

from collections import defaultdict

import numpy as np

from treefold._engine.arrays import Ints
from treefold._engine.layout import Layout
from treefold._engine.schedule import Plan
from treefold._engine.signature import RowType


class _Rows:
    """The real row of each of the rows that the schedule numbered in one buffer."""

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


def recycle(layout: Layout, plan: Plan) -> dict[int, Ints]:
    """Point the plan's reads at fewer rows, and return the rows of each stored slab."""
    buffers: dict[RowType, _Rows] = {x: _Rows(size) for x, size in layout.buffer_sizes.items()}
    gathers = [(time, x) for time, step in enumerate(plan.steps) for x in step.reads]
    gathers += [(len(plan.steps), read) for read in plan.outputs]
    gathers = [(time, read) for time, read in gathers if read.sources and not read.whole]
    for time, read in gathers:
        buffers[read.type].last_read[plan.indices[read.indices]] = time
    ends = {}
    for type, rows in buffers.items():
        order = rows.last_read.argsort(kind="stable")
        ends[type] = (
            order,
            rows.last_read[order].searchsorted(np.arange(len(plan.steps) + 1)).tolist(),
        )

    places, slab = {}, 0
    for time, step in enumerate(plan.steps):
        while slab < step.first_slab + len(step.signature.results):
            if (start := layout.slab_starts.item(slab)) >= 0:
                own = slice(start, start + layout.slab_sizes.item(slab))
                places[slab] = buffers[layout.slab_types[slab]].take(own)
            slab += 1
        # Only now, since a fused step writes its results while it reads.
        for type in {read.type for read in step.reads if read.type in buffers}:
            order, edges = ends[type]
            buffers[type].release(order[edges[time] : edges[time + 1]])
    for _, read in gathers:
        plan.indices[read.indices] = buffers[read.type].real[plan.indices[read.indices]]
    layout.buffer_sizes.update({type: rows.size for type, rows in buffers.items()})
    return places


def last_uses(layout: Layout, plan: Plan) -> dict[int, list[int]]:
    """The slabs outside the buffers that each step, by its first call, is the last to use."""
    last = {}
    for step in plan.steps:
        made = range(step.first_slab, step.first_slab + len(step.signature.results))
        read = [x.sources[0] for x in step.reads if x.whole]
        last.update({x: step.calls.start for x in (*made, *read) if layout.slab_starts[x] < 0})
    unneeded = defaultdict(list)
    for slab in last.keys() - {x.sources[0] for x in plan.outputs if x.whole}:
        unneeded[last[slab]].append(slab)
    return unneeded
