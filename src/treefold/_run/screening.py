"""Keep the dead calls of a step out of the gradients that leave it, in one backward pass.

A dead call gets a gradient of zero, so what it adds to a weight's gradient is zero, or else NaN
where zero meets an infinity. So a gradient that is finite is right as it is. Any other is replaced
by that of a rerun of the live calls.
"""

import cmath
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.autograd.graph import Node

from treefold._run.weights import added, is_total, screen_use
from treefold._torch.graph import Edge, Exit, edges_of, exits_from, is_cast_of_leaf, number_of
from treefold._torch.internals import after_backward_pass, backward_pass_id

Gradients = tuple[Tensor | None, ...]
Totals = dict[Edge, Tensor | None]


class StepGraph:
    """The nodes that a step has made. `roots` has the edge of each differentiable result."""

    def __init__(self, roots: dict[int, Edge], numbers: range) -> None:
        self.roots, self._numbers = roots, numbers

    def _is_inside(self, node: Node) -> bool:
        return number_of(node) in self._numbers and not _is_shared(node)

    def exits(self, result: int, seen: set[Edge]) -> list[Exit]:
        root = self.roots[result]
        return list(exits_from(root, self._is_inside, seen)) if self._is_inside(root[0]) else []

    def targets(self, result: int) -> list[Edge]:
        """Return the edges of the arguments and weights that a result depends on."""
        return [x.target for x in self.exits(result, set())] or [self.roots[result]]


def _is_shared(node: Node) -> bool:
    """Tell whether a node stands for weights in several steps, though the first made it."""
    return is_total(node) or is_cast_of_leaf(node)


def is_finite(x: Tensor) -> bool:
    """Tell whether the sum is finite. If it merely overflows, the False costs only time."""
    x = x.detach()
    dense = x.coalesce().values() if x.is_sparse else x
    return cmath.isfinite(dense.sum(dtype=torch.float32 if x.itemsize < 4 else None).item())


class Screen:
    """Hooks a step's nodes until the pass ends, to replace gradients that dead calls spoil.

    `rerun` gives the live calls' gradient for each of some targets, or None if it cannot.
    """

    def __init__(
        self,
        graph: StepGraph,
        rerun: Callable[[set[Edge]], Totals | None],
        has_dead_results: bool,
    ) -> None:
        self._rerun, self._pass = rerun, backward_pass_id()
        self._sent: dict[Edge, Tensor | None] = {}
        self._replaced: set[Edge] = set()
        seen: set[Edge] = set()
        exits = [x for result in graph.roots for x in graph.exits(result, seen)]
        self._uses = Counter(edge for x in exits for edge in _behind(x.target))
        self.targets = set(self._uses)
        by_node: dict[Node, list[Exit]] = defaultdict(list)
        undo = []
        for x in exits:
            if is_total(x.target[0]):
                edges = _behind(x.target)
                must_see, see = partial(self._must_see, edges), partial(self._see_all, edges)
                undo.append(screen_use(x.node, must_see, see))
            else:
                by_node[x.node].append(x)
        for node in {x for x, _ in seen} if has_dead_results else by_node:
            undo.append(node.register_hook(partial(self._hook, by_node.get(node, ()))).remove)
        after_backward_pass(lambda: [x() for x in undo])

    def _hook(self, exits: Sequence[Exit], sent: Gradients, given: Gradients) -> Gradients | None:
        if backward_pass_id() != self._pass:
            return None
        if all(x is None for x in given):  # a `Function` would turn these into zeros
            return (None,) * len(sent)
        found = list(sent)
        for _, place, target in exits:
            found[place] = self._see(_behind(target)[0], sent[place])
        return tuple(found)

    def _must_see(self, edges: Sequence[Edge], x: Tensor, gradient: Tensor) -> bool:
        """Tell whether a use of a deferred weight must compute its gradient now, to be checked."""
        if backward_pass_id() != self._pass:
            return False
        is_only_use = all(self._uses[edge] == 1 for edge in edges)
        return torch.is_grad_enabled() or not (is_only_use and is_finite(x) and is_finite(gradient))

    def _see_all(self, edges: Sequence[Edge], gradients: Sequence[Tensor | None]) -> Gradients:
        return tuple(map(self._see, edges, gradients))

    def _see(self, edge: Edge, gradient: Tensor | None) -> Tensor | None:
        """Return the gradient to send along an edge in place of this one."""
        if gradient is None or edge in self._replaced:
            return None
        # A second derivative would enter the dead calls again, through a finite gradient too.
        if (torch.is_grad_enabled() or not is_finite(gradient)) and self._right is not None:
            self._replaced.add(edge)
            if (right := self._right.get(edge)) is None:
                return None
            sent = self._sent.get(edge)
            return (right if sent is None else right - sent).to(gradient.dtype)
        if self._uses[edge] > 1:
            self._sent[edge] = added(self._sent.get(edge), gradient)
        return gradient

    @cached_property
    def _right(self) -> Totals | None:
        return self._rerun(self.targets)


def _behind(target: Edge) -> list[Edge]:
    """Return the edges of the weights that a shared node stands for, or else the target."""
    return edges_of(target[0]) if _is_shared(target[0]) else [target]
