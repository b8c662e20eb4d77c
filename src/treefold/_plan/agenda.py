"""Order a cycle of several kinds of calls in fewer steps than their depths would give.

No schedule has fewer steps of a kind than there are calls of it on one path. So the kind to run
next is the one with the largest share ready of the calls that head its longest remaining paths:
if all are ready, that step brings the bound down by one.
"""

import numpy as np

from treefold._ragged.arrays import Ints, bounds, ints, slices, stable_order


def heights(kinds: Ints, depths: Ints, writers: Ints, readers: Ints) -> Ints:
    """For each call, the most calls of its own kind on a path that starts with it."""
    own = kinds[:, None] == np.unique(kinds)
    most = own.astype(np.int32)  # a column for each kind
    order = stable_order(writers)
    order = order[stable_order(depths[writers[order]])]
    writers, readers = writers[order], readers[order]
    starts = np.flatnonzero(np.diff(writers, prepend=-1))
    levels = np.flatnonzero(np.diff(depths[writers[starts]], prepend=-1, append=-1))
    edges = np.append(starts, len(writers))
    for level in reversed(slices(levels)):
        first, stop = edges[level.start], edges[level.stop]
        after = np.maximum.reduceat(most[readers[first:stop]], starts[level] - first)
        most[writers[starts[level]]] += after
    return ints(most[own])


def lower_bound(kinds: Ints, height: Ints) -> int:
    """No schedule of calls with these `heights` has fewer steps."""
    return sum(int(height[kinds == kind].max()) for kind in np.unique(kinds))


def agenda_order(kinds: Ints, height: Ints, writers: Ints, readers: Ints) -> Ints:
    """The step of each call."""
    kinds = np.unique(kinds, return_inverse=True)[1]
    kind_of = kinds.tolist()
    remaining = [np.bincount(height[kinds == kind]).tolist() for kind in range(max(kind_of) + 1)]
    waiting, height_of = np.bincount(readers, minlength=len(kinds)).tolist(), height.tolist()
    successors = readers[stable_order(writers)].tolist()
    edges = bounds(np.bincount(writers, minlength=len(kinds))).tolist()
    ready: list[list[int]] = [[] for _ in remaining]
    ready_by_height = [[0] * len(counts) for counts in remaining]

    def offer(call: int) -> None:
        ready[kind_of[call]].append(call)
        ready_by_height[kind_of[call]][height_of[call]] += 1

    def merit(kind: int) -> tuple[float, int]:
        counts = remaining[kind]
        while not counts[-1]:
            counts.pop()
        return ready_by_height[kind][len(counts) - 1] / counts[-1], len(ready[kind])

    for call in np.flatnonzero(ints(waiting) == 0).tolist():
        offer(call)
    steps, step = [0] * len(kinds), 0
    while candidates := [kind for kind, calls in enumerate(ready) if calls]:
        kind = max(candidates, key=merit)
        calls, ready[kind] = ready[kind], []
        for call in calls:
            steps[call] = step
            remaining[kind][height_of[call]] -= 1
            ready_by_height[kind][height_of[call]] -= 1
            for reader in successors[edges[call] : edges[call + 1]]:
                waiting[reader] -= 1
                if not waiting[reader]:
                    offer(reader)
        step += 1
    return ints(steps)
