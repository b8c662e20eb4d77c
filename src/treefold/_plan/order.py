"""Decide which calls share a step, and the order of the steps.

Signatures that feed one another in a circle form a cycle. Cycles run one after another, each by
depth or an agenda, so a signature in no cycle runs once. Calls are numbered in the order of
recording; an edge goes from the call that writes a value to one that reads it, and edges come
sorted by reader. Each call has a group, and only calls of one group share a step.

No schedule has fewer steps of a group than there are calls of it on one path. So an agenda runs
next the group with the largest share ready of the calls that head its longest remaining paths:
if all are ready, that step brings the bound down by one.
"""

import numpy as np

from treefold._ragged.arrays import Bools, Ints, bounds, ints, packed, ranges, slices

_MIN_EDGES = 64
_MAX_AGENDA_GROUPS = 8  # its cost grows with their number
_CALLS_PER_STEP = 200  # an agenda orders about this many in the time of the cheapest step


def stable_order(keys: Ints) -> Ints:
    """Return the stable argsort of non-negative keys, by NumPy's radix sort if they are small."""
    return (keys.astype(np.uint16) if keys.max(initial=0) < 2**16 else keys).argsort(kind="stable")


def distinct_pairs(left: Ints, right: Ints) -> tuple[Ints, Ints]:
    """Return the distinct pairs in two columns of non-negative numbers, sorted."""
    width = int(right.max(initial=0)) + 1
    codes = left * width + right
    dense = codes.max(initial=0) < 8 * len(codes)
    return np.divmod(np.bincount(codes).nonzero()[0] if dense else np.unique(codes), width)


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


def order_calls(
    groups: Ints, writers: Ints, readers: Ints, max_rows: int | None = None
) -> tuple[Ints, Ints]:
    """Return the calls in the order of their steps, and the size of each step.

    >>> order, sizes = order_calls(ints([0, 1, 0, 1]), writers=ints([0, 2]), readers=ints([1, 3]))
    >>> order.tolist(), sizes.tolist()
    ([0, 2, 1, 3], [2, 2])
    """
    count = int(groups.max(initial=0)) + 1
    cycles = _cycle_ranks(count, groups[writers], groups[readers])
    ranks = cycles[groups]
    within = (ranks[writers] == ranks[readers]).nonzero()[0]
    writers, readers = writers[within], readers[within]
    depths = depths_of(len(groups), writers, readers)
    if len(set(cycles.tolist())) < count:
        _improve(depths, ranks, groups, writers, readers)

    keys = (ranks * (depths.max(initial=0) + 1) + depths) * count + groups
    order = stable_order(keys)
    keys, starts = keys[order], np.ones(len(groups) + 1, dtype=np.bool_)
    starts[1:-1] = keys[1:] != keys[:-1]
    if max_rows is not None:
        starts[:-1] = ranges(0, np.diff(starts.nonzero()[0])) % max_rows == 0
    edges = starts.nonzero()[0]
    return order, edges[1:] - edges[:-1]


def _improve(depths: Ints, ranks: Ints, groups: Ints, writers: Ints, readers: Ints) -> None:
    """Replace the depths in each cycle that an agenda orders in fewer steps."""
    members = np.bincount(distinct_pairs(ranks, groups)[0])
    for rank in np.flatnonzero((members > 1) & (members <= _MAX_AGENDA_GROUPS)):
        inside = ranks == rank
        steps = len(distinct_pairs(depths[inside], groups[inside])[0])
        if steps == depths[inside].max() + 1:  # as short as the longest path
            continue
        numbers, edges = inside.cumsum() - 1, inside[readers]
        own, graph = groups[inside], (numbers[writers[edges]], numbers[readers[edges]])
        height = heights(own, depths[inside], *graph)
        if (steps - lower_bound(own, height)) * _CALLS_PER_STEP > len(own):
            order = agenda_order(own, height, *graph)
            if order.max() + 1 < steps:
                depths[inside] = order


def reaching(targets: Bools, writers: Ints, readers: Ints) -> Bools:
    """Tell for each call whether it is a target, or leads to one."""
    used = targets.copy()
    used[writers] = True
    if used.all():  # every path then ends at a target
        return used
    reached = targets.tolist()
    for writer, reader in zip(writers.data[::-1], readers.data[::-1], strict=True):
        if reached[reader]:
            reached[writer] = True
    return np.array(reached, dtype=np.bool_)


def depths_of(calls: int, writers: Ints, readers: Ints) -> Ints:
    """Return the length of the longest path to each call."""
    found, depth, before = np.zeros(calls, np.int64), 0, 2 * len(writers)
    # Whole levels at a time, as long as that leaves clearly fewer edges.
    while _MIN_EDGES < len(writers) < 0.95 * before:
        depth, before = depth + 1, len(writers)
        found[readers] = depth
        deeper = (found[writers] == depth).nonzero()[0]
        writers, readers = writers[deeper], readers[deeper]
    is_few = 4 * len(writers) < calls  # so that a list of all calls would cost the most
    depths = found.data if is_few else found.tolist()
    for writer, reader in zip(writers.data, readers.data, strict=True):
        if depths[writer] >= depths[reader]:
            depths[reader] = depths[writer] + 1
    return found if is_few else packed(depths)


def _cycle_ranks(nodes: int, tails: Ints, heads: Ints) -> Ints:
    """Number the strongly connected components so that edges never lead to a lower number.

    This is Kosaraju's algorithm: taken in reverse order of finishing a depth-first search, each
    node claims all its unclaimed ancestors.
    """
    successors: list[list[int]] = [[] for _ in range(nodes)]
    predecessors: list[list[int]] = [[] for _ in range(nodes)]
    tails, heads = distinct_pairs(tails, heads)
    for tail, head in zip(tails.tolist(), heads.tolist(), strict=True):
        successors[tail].append(head)
        predecessors[head].append(tail)

    finished, seen = [], [False] * nodes
    stack = list(range(nodes))
    while stack:
        node = stack.pop()
        if node < 0:
            finished.append(~node)
        elif not seen[node]:
            seen[node] = True
            stack += [~node, *successors[node]]

    ranks = [-1] * nodes
    for rank, root in enumerate(reversed(finished)):
        stack = [root]
        while stack:
            node = stack.pop()
            if ranks[node] < 0:
                ranks[node] = rank
                stack += predecessors[node]
    return ints(ranks)
