"""Leave large arguments where they are, if a trace only appends to them and attends over them.

A language model's cache is carried from one round to the next. Packing it with those of the other
calls would copy it whole for each token. So the few nodes that touch it run one call at a time, on
`Jagged` tensors that are *apart*, and all other nodes stay batched. This is done only on a CPU,
where small calls are cheap, and only without gradients.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treefold._ragged.jagged import Jagged
from treefold._ragged.room import appended
from treefold._ragged.sizes import Shapes
from treefold._trace.nodes import Node, Values, of_each_call, places_in
from treefold._trace.rules.attention import written_out
from treefold._trace.rules.views import strided
from treefold._trace.trace import Trace
from treefold._tuning import thresholds

_MOVES = (
    torch.cat,
    torch.reshape,
    torch.permute,
    Tensor.expand,
    strided,
    torch.ops.aten.clone.default,
)
_ATTENTION = F.scaled_dot_product_attention, written_out
_LEAST_SHRINKING = 4  # or else joining a product's results costs as much as packing its operand


class _Path(NamedTuple):
    """The nodes that an argument goes through."""

    moves: list[Node]
    """Those that only move or extend it, and so give large results."""
    products: list[Node]
    """Those in which it ends."""
    copies: bool
    """Whether a batch would copy it on the way even if it came packed."""


class Carried:
    """Finds the carried arguments of a trace with these nodes. `with_nodes` makes its variants."""

    def __init__(
        self, nodes: list[Node], trace: Trace, with_nodes: Callable[[list[Node]], Trace]
    ) -> None:
        self._nodes, self._trace, self._with_nodes = nodes, trace, with_nodes
        self._variants: dict[tuple[int, ...], Trace] = {}

    @cached_property
    def _paths(self) -> dict[int, _Path]:
        readers = defaultdict[int, list[Node]](list)
        if any(node.grad for node in self._nodes):
            return {}
        for node in self._nodes:
            for place in set(places_in(node.args)):
                readers[place].append(node)
        made = {place for node in self._nodes for place in node.results}
        given = [x for x in readers if x in self._trace.own and x not in made]
        return {x: path for x in given if (path := self._path(x, readers))}

    def _path(self, start: int, readers: defaultdict[int, list[Node]]) -> _Path | None:
        places, path = [start], _Path([], [], False)
        for node in (node for place in places for node in readers[place]):
            if node.op in _MOVES:
                if node not in path.moves:
                    path.moves.append(node)
                    places += node.results
            elif self._is_product(node):
                path.products.append(node)
            else:
                return None
        is_returned = not set(places).isdisjoint(self._trace.outputs)
        grows = is_returned and any(_appends_to(node, places) for node in path.moves)
        copies = grows or any(x.op in _ATTENTION for x in path.products)
        return path._replace(copies=copies) if copies or path.products else None

    def _is_product(self, node: Node) -> bool:
        if node.op is torch.matmul:  # one with a weight gains too much from a batch
            return all(place in self._trace.own for place in places_in(node.args))
        return node.op in _ATTENTION and not node.is_random

    def slots(self, numbers: Sequence[int]) -> list[int]:
        """List the arguments, and after them the results, that may be apart.

        `numbers` says how many elements each argument of one call has.
        """
        least = thresholds.carried_numbers
        large = [x for x, count in enumerate(numbers) if count >= least and x in self._paths]
        made = {node.results[0] for x in large for node in self._paths[x].moves}
        return large + [x for x, y in enumerate(self._trace.outputs, len(numbers)) if y in made]

    def variant(self, values: Values, shapes: Sequence[Shapes], count: int) -> Trace | None:
        """Return a trace that leaves a step's carried arguments apart, if it has any."""
        chosen = []
        for place, path in self._paths.items():
            x = values[place]
            numbers = x.shapes.numel if isinstance(x, Jagged) else x.numel() * count
            is_large = numbers >= count * thresholds.carried_numbers and not x.requires_grad
            if is_large and (path.copies or (isinstance(x, Jagged) and x.is_apart)):
                results = [shapes[node.result_shapes[0]].numel for node in path.products]
                if _LEAST_SHRINKING * max(results, default=0) <= numbers:
                    chosen.append(place)
        if chosen and (key := tuple(chosen)) not in self._variants:
            self._variants[key] = self._with_nodes(self._nodes_for(chosen))
        return self._variants[key] if chosen else None

    def _nodes_for(self, chosen: Sequence[int]) -> list[Node]:
        moves = {node for x in chosen for node in self._paths[x].moves}
        products = {node for x in chosen for node in self._paths[x].products}
        large = [*chosen, *[node.results[0] for node in moves]]

        def changed(node: Node) -> Node:
            if node in moves:
                return replace(
                    node, run=_moved, op=appended if _appends_to(node, large) else node.op
                )
            return replace(node, run=_multiplied) if node in products else node

        return list(map(changed, self._nodes))


def is_carrying(node: Node) -> bool:
    """Tell whether a node works on tensors that are apart, and so must stay out of kernels."""
    return node.run in (_moved, _multiplied)


def _appends_to(node: Node, places: Sequence[int]) -> bool:
    return node.op is torch.cat and node.args[0][0].place in places


def _moved(op: Callable[..., Tensor], out: Shapes, *args: object, **kwargs: object) -> Jagged:
    calls = of_each_call(list(args), out.count, Jagged.parts)
    return Jagged.apart(out, [op(*own, **kwargs) for own in calls])


def _multiplied(op: Callable[..., Tensor], out: Shapes, *args: object, **kwargs: object) -> Jagged:
    return Jagged(out, _moved(op, out, *args, **kwargs).rows)
