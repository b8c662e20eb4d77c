"""Decide which calls share a step, and the order of the steps.

Signatures that feed one another in a circle form a cycle. Cycles run one after another, each by
depth or an agenda, so a signature in no cycle runs once. Calls are numbered in the order of
recording; an edge goes from the call that writes a value to one that reads it, and edges come
sorted by reader. Each call has a group, and only calls of one group share a step.
"""

import numpy as np

from treefold._plan.agenda import agenda_order, heights, lower_bound
from treefold._ragged.arrays import Bools, Ints, distinct_pairs, ints, packed, ranges, stable_order

_MIN_EDGES = 64
_MAX_AGENDA_GROUPS = 8  # its cost grows with their number
_CALLS_PER_STEP = 200  # an agenda orders about this many in the time of the cheapest step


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
