"""Let calls that differ only in sizes share steps, and part them again where that would cost.

Signatures of one family become one kind of step, whose types have -1 for each size that differs.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from treefold._ir.arrays import Ints, bounds, distinct_pairs, ints, ranges, slices, stable_order
from treefold._ir.signature import VARIES, RowType, Signature, Slot
from treefold._plan.plan import Kind

# A size that nearly every example uses, if there are only a few such, is a width of the model.
_NEARLY_ALL, _MAX_WIDTHS = 0.9, 8
# Calls are parted if the longest is over this many times the median, and over this long.
_MAX_SPREAD, _MIN_LONG = 3, 64
_MAX_USES, _MIN_NUMBERS = 4, 2**14


class Kinds:
    """The kinds of step for some calls. `numbers` has each call's signature."""

    def __init__(self, signatures: Sequence[Signature], numbers: Ints, examples: Ints) -> None:
        used = np.bincount(numbers).nonzero()[0]
        self.of_calls = places = used.searchsorted(numbers)
        self._examples, self._signatures = examples, signatures
        self._sizes: dict[int, Any] = {}  # for a kind, a row for each of its signatures
        present = [signatures[number] for number in used.tolist()]
        families: defaultdict[Hashable, list[int]] = defaultdict(list)
        for place, signature in enumerate(present):
            families[signature.family or place].append(place)
        if len(families) == len(present):
            self.all = [
                Kind(n, x.arguments, x.results, x.lists) for n, x in zip(used.tolist(), present)
            ]
            return
        self.all = []
        kinds, rows = np.empty_like(used), np.empty_like(used)
        order, edges = stable_order(places), bounds(counts := np.bincount(places))
        for members in map(ints, families.values()):
            first, parts = present[members[0]], [np.arange(len(members))]
            sizes = (
                np.array([present[x].sizes for x in members.tolist()]) if members[1:].size else None
            )
            if sizes is not None and first.has_widths:
                calls = order[ranges(edges[members], counts[members])]
                parts = _by_width(sizes, counts[members], examples[calls])
            for part in parts:
                own = members[part]
                kinds[own], rows[own] = len(self.all), np.arange(len(own))
                self._add(used.item(own[0]), sizes[part] if len(own) > 1 else None)  # type: ignore[index]
        self.of_calls, self._rows = kinds[places], rows[places]

    def _add(self, number: int, sizes: Any) -> None:
        signature = self._signatures[number]
        slots = signature.arguments, signature.results
        if sizes is not None:
            self._sizes[len(self.all)] = sizes
            same = (sizes == sizes[0]).all(0).tolist()
            start = len(same) - _dimensions(signature.results)
            slots = _patterns(slots[0], iter(same)), _patterns(slots[1], iter(same[start:]))
        self.all.append(Kind(number, *slots, signature.lists, sizes is not None))

    def part_steps(self, order: Ints, rows: Ints) -> tuple[Ints, Ints, list[Any]]:
        """From the calls' order and the steps' rows, new ones, and each step's matrix of sizes."""
        if not self._sizes:
            return order, rows, [None] * len(rows)
        steps: list[tuple[Ints, Any]] = []
        for calls in map(order.__getitem__, slices(bounds(rows))):
            number = self.of_calls.item(calls[0])
            if number not in self._sizes:
                steps.append((calls, None))
                continue
            kind, sizes = self.all[number], self._sizes[number][self._rows[calls]]
            last = sizes.shape[1] - _dimensions(kind.results)
            axes = np.concatenate([sizes[:, : _dimensions(kind.arguments)], sizes[:, last:]], 1)
            uses = _by_use(self._examples[calls], sizes[:, last:])
            for part in [x for use in uses for x in _by_length(use, axes)]:
                steps.append((calls[part], sizes[part]))
        parts, matrices = zip(*steps, strict=True)
        return np.concatenate(parts), ints(list(map(len, parts))), list(matrices)


def _dimensions(slots: Sequence[Slot]) -> int:
    return sum([len(slot.type.shape) for slot in slots])


def _patterns(slots: Sequence[Slot], same: Iterator[bool]) -> tuple[Slot, ...]:
    shapes = [tuple([n if next(same) else VARIES for n in slot.type.shape]) for slot in slots]
    return tuple([Slot(RowType(x, type.dtype), n) for x, (type, n) in zip(shapes, slots)])  # noqa: B905


def _by_width(sizes: Any, calls: Ints, examples: Ints) -> list[Ints]:
    """Part a family's signatures, which have this many `calls` each, by their widths.

    Packing `[n, 64]` with `[n, 128]` would be right, but would leave one number in each row.
    """
    everyone = np.count_nonzero(np.bincount(examples))
    if everyone == len(examples):
        return [np.arange(len(sizes))]
    groups = np.zeros(len(sizes), np.int64)
    for column in sizes.T[(sizes != sizes[0]).any(0)]:
        values = np.sort(column).searchsorted(column)
        users = np.bincount(distinct_pairs(values.repeat(calls), examples)[0])
        if (is_width := users >= _NEARLY_ALL * everyone).sum() <= _MAX_WIDTHS:
            groups = groups * (_MAX_WIDTHS + 1) + (is_width.cumsum() * is_width)[values]
    return [(groups == group).nonzero()[0] for group in dict.fromkeys(groups.tolist())]


def _by_use(examples: Ints, results: Any) -> list[Ints]:
    """Part a large step that holds each example's few uses of a function, such as q, k and v.

    Each use has readers of its own, which would otherwise have to copy their rows out.
    """
    calls, uses = np.arange(len(examples)), np.count_nonzero(examples == examples[0])
    if 1 < uses <= _MAX_USES and not len(calls) % uses and results.prod(1).sum() >= _MIN_NUMBERS:
        grid = stable_order(examples).reshape(-1, uses)
        if (examples[grid[:, 0]] == examples[grid[:, -1]]).all():
            return list(grid.T)
    return [calls]


def _by_length(calls: Ints, axes: Any) -> list[Ints]:
    """Part calls so that none is padded to many times its size for the sake of a few."""
    ordered = np.sort(axes[calls], axis=0)
    longest, median = ordered[-1], ordered[(len(calls) - 1) // 2]
    if not (spread := (longest > _MAX_SPREAD * median) & (longest > _MIN_LONG)).any():
        return [calls]
    axis = spread.argmax()
    is_long = _MAX_SPREAD * axes[calls, axis] >= longest[axis]
    return _by_length(calls[~is_long], axes) + _by_length(calls[is_long], axes)
