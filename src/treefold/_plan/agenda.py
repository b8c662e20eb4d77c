"""Order a cycle of several groups of calls in fewer steps than their depths would give.

No schedule has fewer steps of a group than there are calls of it on one path. So the group to run
next is the one with the largest share ready of the calls that head its longest remaining paths:
if all are ready, that step brings the bound down by one.
"""

import numpy as np

from treefold._ragged.arrays import Ints, bounds, ints, slices, stable_order


def heights(groups: Ints, depths: Ints, writers: Ints, readers: Ints) -> Ints:
    """Return, for each call, the most calls of its own group on a path that starts with it."""
    own = groups[:, None] == np.unique(groups)
    most = own.astype(np.int32)  # a column for each group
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


def lower_bound(groups: Ints, height: Ints) -> int:
    """Return a number of steps that no schedule of calls with these `heights` can beat."""
    return sum(int(height[groups == group].max()) for group in np.unique(groups))


def agenda_order(groups: Ints, height: Ints, writers: Ints, readers: Ints) -> Ints:
    """Schedule the calls by the agenda, and return the step of each."""
    groups = np.unique(groups, return_inverse=True)[1]
    group_of = groups.tolist()
    remaining = [
        np.bincount(height[groups == group]).tolist() for group in range(max(group_of) + 1)
    ]
    waiting, height_of = np.bincount(readers, minlength=len(groups)).tolist(), height.tolist()
    successors = readers[stable_order(writers)].tolist()
    edges = bounds(np.bincount(writers, minlength=len(groups))).tolist()
    ready: list[list[int]] = [[] for _ in remaining]
    ready_by_height = [[0] * len(counts) for counts in remaining]

    def offer(call: int) -> None:
        ready[group_of[call]].append(call)
        ready_by_height[group_of[call]][height_of[call]] += 1

    def merit(group: int) -> tuple[float, int]:
        counts = remaining[group]
        while not counts[-1]:
            counts.pop()
        return ready_by_height[group][len(counts) - 1] / counts[-1], len(ready[group])

    for call in np.flatnonzero(ints(waiting) == 0).tolist():
        offer(call)
    steps, step = [0] * len(groups), 0
    while candidates := [group for group, calls in enumerate(ready) if calls]:
        group = max(candidates, key=merit)
        calls, ready[group] = ready[group], []
        for call in calls:
            steps[call] = step
            remaining[group][height_of[call]] -= 1
            ready_by_height[group][height_of[call]] -= 1
            for reader in successors[edges[call] : edges[call + 1]]:
                waiting[reader] -= 1
                if not waiting[reader]:
                    offer(reader)
        step += 1
    return ints(steps)
