"""Let calls that differ only in sizes share steps, and part them again where that would cost.

The calls of a family are ordered as if they had one signature. A step's types then have -1 for each
size that differs among its own calls.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from treefold._ir.rows import VARIES, Slot
from treefold._ir.signature import Signature
from treefold._plan.order import distinct_pairs, stable_order
from treefold._plan.plan import StepType
from treefold._ragged.arrays import Ints, bounds, ints, owners, packed, ranges, slices

# Sizes that nearly every example uses, if there are only a few such, are the model's own widths.
_NEARLY_ALL, _MAX_WIDTHS = 0.9, 8
# Calls are parted if the longest is over this many times the median, and over this long.
_MAX_SPREAD, _MIN_LONG = 3, 64
_MAX_USES, _MIN_NUMBERS = 4, 2**14


class Steps(NamedTuple):
    order: Ints
    """The calls, in the order of their steps."""
    rows: Ints
    numbers: Ints
    """For each step, the index of its step type in `step_types`."""
    step_types: list[StepType]
    sizes: list[Ints | None]


class Groups:
    """Sorts calls into groups that may share a step. `numbers` has each call's signature.

    If the plan `carries`, later ones may append to its large results.
    """

    def __init__(
        self, signatures: Sequence[Signature], numbers: Ints, examples: Ints, carries: bool
    ) -> None:
        self._carries = carries
        used = np.bincount(numbers).nonzero()[0]
        self.of_calls = places = used.searchsorted(numbers)
        self._examples, self._signatures, self._numbers = examples, signatures, numbers
        self._sizes: dict[int, Ints] = {}  # for a family, a row for each of its signatures
        self.firsts, self.count = used.tolist(), len(used)
        found: defaultdict[Hashable, list[int]] = defaultdict(list)
        present = list(map(signatures.__getitem__, self.firsts))
        for place, signature in enumerate(present):
            found[signature.family or place].append(place)
        if len(found) == len(used):
            return
        families, rows = np.empty_like(used), np.empty_like(used)
        enough = _NEARLY_ALL * np.count_nonzero(np.bincount(examples))
        often = (np.bincount(places) >= enough)[places]
        users = np.bincount(distinct_pairs(places[often], examples[often])[0])
        is_fixed = set((users >= enough).nonzero()[0].tolist())
        parts: list[list[int]] = []
        for members in found.values():
            fixed = [x for x in members if x in is_fixed] if is_fixed else []
            if len(fixed) > _MAX_WIDTHS or not present[members[0]].kind.has_widths:
                fixed = []
            rest = [x for x in members if x not in fixed] if fixed else members
            for own in filter(None, [rest, *([x] for x in fixed)]):
                if len(own) > 1:
                    sizes = chain.from_iterable([present[x].sizes for x in own])
                    self._sizes[len(parts)] = np.array(list(sizes)).reshape(len(own), -1)
                parts.append(own)
        counts, joined = ints(list(map(len, parts))), packed(list(chain.from_iterable(parts)))
        families[joined], rows[joined] = owners(counts), ranges(0, counts)
        self.firsts = [used.item(own[0]) for own in parts]
        self.of_calls, self._rows, self.count = families[places], rows[places], len(self.firsts)

    def steps(self, groups: Ints, order: Ints, rows: Ints) -> Steps:
        """Part the steps that `order_calls` made where sizes call for it, and find their types.

        A group is a family's number, or that plus a multiple of `count`.
        """
        of_steps = groups[order[bounds(rows)[:-1]]]
        if not self._sizes:
            step_types = [self._step_type(number, None) for number in self.firsts]
            return Steps(order, rows, of_steps, step_types * 3, [None] * len(rows))
        known: dict[tuple[int, StepType], int] = {}
        steps: list[tuple[Ints, int, Ints | None]] = []
        for part, group in zip(slices(bounds(rows)), of_steps.tolist(), strict=True):
            for calls, sizes in self._parted(order[part], group % self.count):
                step_type = self._step_type(self._numbers.item(calls[0]), sizes)
                if sizes is not None:
                    step_type = step_type._replace(signature=self.firsts[group % self.count])
                steps.append((calls, known.setdefault((group, step_type), len(known)), sizes))
        parts, numbers, matrices = zip(*steps, strict=True)
        rows, step_types = ints(list(map(len, parts))), [step_type for _, step_type in known]
        return Steps(np.concatenate(parts), rows, ints(numbers), step_types, list(matrices))

    def _parted(self, calls: Ints, family: int) -> list[tuple[Ints, Ints | None]]:
        """Part calls into steps, each with its matrix of sizes or None if those are all equal."""
        if family not in self._sizes or len(calls) == 1:
            return [(calls, None)]
        signature, rows = self._signatures[self.firsts[family]], self._rows[calls]
        sizes, examples = self._sizes[family][rows], self._examples[calls]
        last, parts = sizes.shape[1] - _dimensions(signature.results), [np.arange(len(calls))]
        if signature.kind.has_widths and np.bincount(examples).max() > 1:
            parts = _by_use(examples, sizes[:, last:]) or _by_width(sizes, examples)
        if self._sizes[family].max(initial=0) > _MIN_LONG:
            axes = np.concatenate(
                [sizes[:, : _dimensions(signature.arguments)], sizes[:, last:]], 1
            )
            parts = [x for part in parts for x in by_length(part, axes)]
        if len(parts) == 1:
            return [(calls, sizes if rows.min() < rows.max() else None)]
        return [(calls[x], None if (rows[x] == rows[x[0]]).all() else sizes[x]) for x in parts]

    def _step_type(self, number: int, sizes: Ints | None) -> StepType:
        signature = self._signatures[number]
        arguments, results = signature.arguments, signature.results
        if sizes is not None:
            same = (sizes == sizes[0]).all(0).tolist()
            start = len(same) - _dimensions(results)
            arguments = _patterns(arguments, iter(same))
            results = _patterns(results, iter(same[start:]))
        if carried := self._carries and signature.kind.carried(signature):
            # A column whose type varies is never copied into a buffer.
            slots = [
                x.type.erased if i in carried else x for i, x in enumerate(arguments + results)
            ]
            arguments, results = tuple(slots[: len(arguments)]), tuple(slots[len(arguments) :])
        is_across = sizes is not None or bool(carried)
        return StepType(number, arguments, results, signature.lists, is_across)


def _dimensions(slots: Sequence[Slot]) -> int:
    return sum([len(slot.type.shape) for slot in slots])


def _patterns(slots: Sequence[Slot], same: Iterator[bool]) -> tuple[Slot, ...]:
    shapes = [tuple([n if next(same) else VARIES for n in slot.type.shape]) for slot in slots]
    return tuple([Slot(type.sized(x), n) for x, (type, n) in zip(shapes, slots)])  # noqa: B905


def _by_width(sizes: Ints, examples: Ints) -> list[Ints]:
    """Part a step's calls by their widths.

    Packing `[n, 64]` with `[n, 128]` would be right, but would leave one number in each row.
    """
    everyone = np.count_nonzero(np.bincount(examples))
    groups = np.zeros(len(sizes), np.int64)
    for column in sizes.T[(sizes != sizes[0]).any(0)]:
        values = np.sort(column).searchsorted(column)
        users = np.bincount(distinct_pairs(values, examples)[0])
        if (is_width := users >= _NEARLY_ALL * everyone).sum() <= _MAX_WIDTHS:
            groups = groups * (_MAX_WIDTHS + 1) + (is_width.cumsum() * is_width)[values]
    return [(groups == group).nonzero()[0] for group in dict.fromkeys(groups.tolist())]


def _by_use(examples: Ints, results: Ints) -> list[Ints]:
    """Part a large step that holds each example's few uses of a function, such as q, k and v.

    Each use has readers of its own, which would otherwise have to copy their rows out.
    """
    calls, uses = np.arange(len(examples)), np.count_nonzero(examples == examples[0])
    if 1 < uses <= _MAX_USES and not len(calls) % uses and results.prod(1).sum() >= _MIN_NUMBERS:
        grid = stable_order(examples).reshape(-1, uses)
        if (examples[grid[:, 0]] == examples[grid[:, -1]]).all():
            return list(grid.T)
    return []


def by_length(calls: Ints, axes: Ints) -> list[Ints]:
    """Part calls so that none is padded to many times its size for the sake of a few."""
    if axes.max(initial=0) <= _MIN_LONG:
        return [calls]
    ordered = np.sort(axes[calls], axis=0)
    longest, median = ordered[-1], ordered[(len(calls) - 1) // 2]
    if not (spread := (longest > _MAX_SPREAD * median) & (longest > _MIN_LONG)).any():
        return [calls]
    axis = spread.argmax()
    is_long = axes[calls, axis] > max(longest[axis] / _MAX_SPREAD, 2 * median[axis])
    return by_length(calls[~is_long], axes) + by_length(calls[is_long], axes)
