"""Choose, by counts, the stretches of a trace that run one call at a time.

On a CPU, a convolution over a large image is as quick for one call as for many. Batching it adds
padding, and makes tensors that fall out of the cache. So does plain arithmetic on large tensors.
A *stretch* of nodes may thus run from its start to its end for one call, then for the next. Only
its inputs and results are copied.
Costs are in the units of `rules/convolution.py`: one is the cost of reading or writing a number.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from torch import Tensor

from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Axis, Shapes
from treefold._trace.nodes import SHARED, Node, Ref, places_in
from treefold._trace.rules.convolution import convolution_costs
from treefold._trace.rules.padding import Exact
from treefold._tuning import counts

Run = Callable[[Sequence[Node], list[Any], int], None]
"""Runs some nodes for so many calls. It reads and writes the list of a run's values."""

_WINDOWS = ("conv", "max_pool", "avg_pool", "adaptive_", "upsample_", "group_norm", "instance_norm")
_CALL = 12_000  # of one operator
_RULE = 60_000  # what a rule adds to that
_WEIGHT = 4  # for each number of a weight, which a kernel rearranges at every call
_COPY = 6  # for each number that enters or leaves a stretch
_CACHED = 2**20  # numbers, beyond which a tensor is slower by the factor below
_UNCACHED = 3
_SMALL = 2**13  # numbers in each call's largest image, below which batching always pays
_VARYING = (Jagged, Axis)


class _Unit(NamedTuple):
    """A node, and the nodes of the formula that stands in for it in a batch."""

    node: Node
    formula: list[Node]
    reads: list[int]


class Stretches:
    """Runs a trace's nodes, each in the way that costs least for a step's sizes."""

    def __init__(self, nodes: Sequence[Node], may_part: bool) -> None:
        self._nodes, self._units = nodes, list[_Unit]()
        for node in nodes:
            parts: list[_Unit] = []
            made = node.op.formula if isinstance(node.op, Exact) else ()
            while self._units and self._units[-1].node.results[0] in made:
                parts.insert(0, self._units.pop())
            own = {place for x in _with_formulas(parts) for place in x.results}
            if not own <= {place for x in (*_with_formulas(parts), node) for place in x.frees}:
                self._units, parts, own = self._units + parts, [], set()  # a later node reuses one
            reads = [place for place in places_in(node.args) if place not in own]
            self._units.append(_Unit(node, _with_formulas(parts), reads))
        self._alone = [unit.node for unit in self._units]
        parted = [x for x in nodes if x.depends != SHARED] if may_part else []
        # With no weight to share, large tensors gain nothing from a batch, and leave the cache.
        is_arithmetic = len(parted) > 1 and all(x.work <= x.size for x in parted)
        self._may_be_large = [
            x for x in parted if is_window(x) or (is_arithmetic and x.size >= _SMALL)
        ]

    def run(self, run: Run, values: list[Any], shapes: Sequence[Shapes], count: int) -> None:
        """Run all the nodes for `count` calls."""
        if count == 1:
            return run(self._alone, values, 1)
        if not self._may_be_large:
            return run(self._nodes, values, count)
        images = (x for node in self._may_be_large for x in _results(node, shapes))
        if not any(x.padded_numel >= _SMALL * count and x.device.type == "cpu" for x in images):
            return run(self._nodes, values, count)
        ways = zip(self._choose(values, shapes, count), self._units, strict=True)
        for is_apart, pairs in groupby(ways, lambda pair: pair[0]):
            units = [unit for _, unit in pairs]
            if is_apart:
                _run_apart(run, units, values, count)
            else:
                run(_with_formulas(units), values, count)

    def _choose(self, values: list[Any], shapes: Sequence[Shapes], count: int) -> list[bool]:
        """Tell for each unit whether it runs apart, on the cheapest path through both ways."""
        own = {place: x.shapes for place, x in enumerate(values) if type(x) is Jagged}
        shared = {place: (*x.shape,) for place, x in enumerate(values) if isinstance(x, Tensor)}
        live = sum(x.numel for x in own.values())
        together, apart = (0.0, list[bool]()), (math.inf, list[bool]())
        for unit in self._units:
            node, results = unit.node, _results(unit.node, shapes)
            if node.depends == SHARED:
                shared |= zip(node.results, [x.row for x in results], strict=True)
                costs = 0.0, 0.0
            else:
                own |= zip(node.results, results, strict=True)
                costs = _costs(unit, own, shared, shapes, count)
            switch = _COPY * live + _RULE + _CALL * count
            together, apart = (
                min(together, (apart[0] + switch, apart[1])),
                min(apart, (together[0] + switch, together[1])),
            )
            together = together[0] + costs[0], [*together[1], False]
            apart = apart[0] + costs[1], [*apart[1], True]
            live += sum(own[place].numel for place in node.results if place in own)
            live -= sum(own[place].numel for place in node.frees if place in own)
        return min(together, (apart[0] + _COPY * live, apart[1]))[1]


def is_window(node: Node) -> bool:
    return node.name.startswith(_WINDOWS)


def _with_formulas(units: Sequence[_Unit]) -> list[Node]:
    return [node for unit in units for node in (*unit.formula, unit.node)]


def _results(node: Node, shapes: Sequence[Shapes]) -> list[Shapes]:
    return [shapes[place] for place in node.result_shapes]


def _costs(
    unit: _Unit,
    own: dict[int, Shapes],
    shared: dict[int, tuple[int, ...]],
    shapes: Sequence[Shapes],
    count: int,
) -> tuple[float, float]:
    """Return what a unit costs for all the calls together, and for one call at a time."""
    node = unit.node
    tensors = [own[place] for place in (*unit.reads, *node.results) if place in own]
    weights = _WEIGHT * sum(math.prod(shared[place]) for place in unit.reads if place in shared)
    together = _RULE + weights + sum(_moved(x.numel) for x in tensors)
    apart = count * (_CALL + weights + sum(_moved(x.numel / count) for x in tensors))
    for part in unit.formula:
        together += _RULE + 2 * sum(_moved(x.numel) for x in _results(part, shapes))
    if node.name == "convolution" and type(x := node.args[1]) is Ref and x.place in shared:
        _, _, _, stride, padding, _, transposed, _, groups = node.args
        costs = convolution_costs(
            tensors[0], tensors[-1], shared[x.place], stride, padding, transposed, groups
        )
        return together + min(costs.padded, costs.packed), apart + costs.alone
    if is_window(node) and not unit.formula:
        together += sum(_COPY * x.padded_numel for x in tensors if x.varying)
    return together, apart


def _moved(count: float) -> float:
    """Return the cost of reading or writing a tensor with so many numbers."""
    return count * (_UNCACHED if count > _CACHED else 1)


def _run_apart(run: Run, units: Sequence[_Unit], values: list[Any], count: int) -> None:
    """Run a stretch for each call in turn, and join the results that later nodes read."""
    counts.stretches += 1
    nodes = [unit.node for unit in units]
    # What follows from weights alone is computed once, and must last until the last call.
    run([replace(node, frees=()) for node in nodes if node.depends == SHARED], values, 1)
    own = [node for node in nodes if node.depends != SHARED]
    freed = {place for node in _with_formulas(units) for place in node.frees}
    reads = {place for unit in units for place in unit.reads}
    given = {place: _split(values[place]) for place in reads if type(values[place]) in _VARYING}
    kept = {x: list[Tensor]() for node in own for x in node.results if x not in freed}
    for call in range(count):
        single = values.copy()
        for place, parts in given.items():
            single[place] = parts[call]
        run(own, single, 1)
        for place, results in kept.items():
            results.append(single[place])
    for place, results in kept.items():
        values[place] = Jagged.of(results)
    for place in freed:
        values[place] = None


def _split(x: Jagged | Axis) -> Sequence[object]:
    """Return the tensor or the number that each call has."""
    if isinstance(x, Axis):
        return list(x.values.tolist())
    if x.is_packed:
        return x.unbind()
    pairs = zip(x.tensor.unbind(), x.shapes.matrix().tolist(), strict=True)
    return [padded[tuple(map(slice, shape))] for padded, shape in pairs]
