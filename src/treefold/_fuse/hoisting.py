"""Find the layers that need not wait for a recurrence, such as an LSTM's on its input.

They can serve many steps with one product: in forward ahead of the steps, as their head, and in
backward after them, as their tail. Only nodes that keep each row to itself move, since the others
would notice that the rows are grouped differently.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.fx import Node

from treefold._fuse.analysis import Analysis, ancestors, counts_rows, is_cheap, is_costly, shape
from treefold._fuse.tracing import aten


class Head(NamedTuple):
    arguments: tuple[int, ...] = ()
    """The places of those that it reads."""
    nodes: tuple[Node, ...] = ()
    """What it gives the steps."""


class Tail(NamedTuple):
    nodes: frozenset[Node] = frozenset()
    """The gradients that it makes."""
    needs: tuple[Node, ...] = ()
    """What the steps give it."""


def find_head(analysis: Analysis, ready: Sequence[bool]) -> Head:
    """`ready` tells for each argument whether all its values are there before the first step."""
    arguments = analysis.joint.inputs[2]
    given = {x for x, is_ready in zip(arguments, ready, strict=True) if is_ready}
    nodes: set[Node] = set()
    for layer in filter(analysis.is_layer, analysis.forward & analysis.by_row):
        needed = ancestors([layer])
        if all(_has_rows(analysis, x) for x in needed & given) and all(
            _keeps_rows_apart(analysis, x) for x in needed - given
        ):
            nodes |= needed
    costly = analysis.in_order(set(filter(is_costly, nodes & analysis.by_row)))
    return Head(tuple(i for i, x in enumerate(arguments) if x in nodes), tuple(costly))


def find_tail(analysis: Analysis, head: Head, wanted: Iterable[Sequence[Node]]) -> Tail:
    """Of the gradients `wanted`, those in one sequence must be made together."""
    if not head.nodes:
        return Tail()
    urgent = ancestors(x for i, x in enumerate(analysis.joint.gradients) if i not in head.arguments)
    layers = [x for x in analysis.nodes if analysis.tangents[x] and analysis.is_layer(x)]
    late = analysis.descendants(x for x in layers if x not in urgent and _has_rows(analysis, x))
    nodes = frozenset(x for together in wanted if not late.isdisjoint(together) for x in together)

    def is_given(node: Node) -> bool:
        return node not in late and _has_rows(analysis, node)

    needed = ancestors(nodes, is_given)
    needs = set(filter(is_given, needed))
    if all(_keeps_rows_apart(analysis, x) or _adds_rows_up(analysis, x) for x in needed - needs):
        return Tail(nodes, tuple(analysis.in_order(needs)))
    return Tail()


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)


def _has_rows(analysis: Analysis, node: Node) -> bool:
    """Whether it has a row per call, of a fixed shape."""
    if not _is_tensor(node) or shape(node)[:1] != (None,) or None in shape(node)[1:]:
        return False
    return bool(node.meta["val"].shape[0].node.expr == analysis.joint.sizes[-1].node.expr)


def _keeps_rows_apart(analysis: Analysis, node: Node) -> bool:
    rows = analysis.joint.inputs[0][-1]
    if node not in analysis.by_row:
        # A random draw, such as dropout on a weight, is made anew for each step.
        return node.op != "call_function" or is_cheap(node)
    if node is rows:
        return True
    sized = getattr(node.target, "is_view", False) or node.target is aten.full.default
    inputs = analysis.by_row.intersection(node.all_input_nodes) - ({rows} if sized else set())
    simple = is_cheap(node) or analysis.is_layer(node) or node.target is aten.embedding.default
    return simple and all(_has_rows(analysis, x) for x in (node, *inputs))


def _adds_rows_up(analysis: Analysis, node: Node) -> bool:
    """Whether it is on the way from the rows to a weight's gradient, which is their sum."""
    if node.op != "call_function" or _has_rows(analysis, node) or counts_rows(node):
        return False
    inputs = analysis.by_row.intersection(node.all_input_nodes)
    linear = bool(analysis.tangents[node]) or getattr(node.target, "is_view", False)
    return linear and all(map(_is_tensor, (node, *inputs)))
