"""What an operation's joint graph shows: what to keep, what depends on what, what is a layer.

Forward keeps only what is costly or random; backward computes the rest again. Products for the
weights' gradients are singled out, to be made once for many steps.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from treefold._fuse.terms import Term
from treefold._fuse.tracing import Joint, aten
from treefold._fuse.watch import Unfusable
from treefold._run.products import linear

_MIN_CALLS = 3  # fewer leave nothing to fuse
_CHEAP = {aten.cat.default, aten.full.default, aten.clone.default, aten._to_copy.default}

# Inductor would send these to MKL, whatever the processor.
_library = torch.library.Library("treefold", "DEF")
_library.define("product(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_library.impl("product", lambda x, weight, bias: linear(x, weight.t(), bias), "CPU")
torch.library.register_fake(
    "treefold::product", lambda x, weight, _: x.new_empty(x.shape[0], weight.shape[1]), lib=_library
)

Part = tuple[Term, list[Node]]
"""A term of a weight's gradient, with the nodes that it is made from."""


class Analysis:
    def __init__(self, joint: Joint) -> None:
        self.joint = joint
        self.nodes: list[Node] = list(joint.module.graph.nodes)
        sizes, _, arguments, offsets, tangents = joint.inputs
        self.tangents = {x: 1 << tangents.index(x) if x in tangents else 0 for x in self.nodes}
        """For each node, a bit for each tangent that it depends on."""
        for node in self.nodes:
            for x in node.all_input_nodes:
                if isinstance(x.meta.get("val"), Tensor | list | tuple):
                    self.tangents[node] |= self.tangents[x]
        self.by_row = self.descendants([*sizes, *arguments, *offsets, *tangents])
        """The nodes that do not follow from the weights alone."""
        self.forward = ancestors(joint.results)
        self.forward |= {y for x in self.forward for y in x.users if y.target is operator.getitem}
        kept = set(filter(is_costly, self.forward))
        # The gradient of `amax` goes where the input equals the result, to the last bit.
        equalities = [x for x in self.nodes if x.target is aten.eq.Tensor and x not in self.forward]
        compared = ancestors(equalities, self.forward.__contains__) & self.forward
        kept |= set(filter(_is_computed, compared))
        used = ancestors(joint.gradients + joint.weight_gradients, kept.__contains__)
        if any(map(_is_random, used - kept)):
            raise Unfusable("its backward would draw random numbers again")
        self.saved = self.in_order(used & kept)
        self.weights_in_backward = [x in used for x in joint.inputs[1]]
        self.is_pure = not any(_is_random(x) or counts_rows(x) for x in self.nodes)
        """Whether equal calls can be computed once."""

    @property
    def worth_fusing(self) -> bool:
        return sum(not getattr(x.target, "is_view", True) for x in self.forward) >= _MIN_CALLS

    def in_order(self, nodes: set[Node]) -> list[Node]:
        return [node for node in self.nodes if node in nodes]

    def descendants(self, nodes: Iterable[Node]) -> set[Node]:
        """These nodes, and all that they lead to."""
        found = set(nodes)
        for node in self.nodes:
            if not found.isdisjoint(node.all_input_nodes):
                found.add(node)
        return found

    def is_live(self, node: Node | None, live: int) -> bool:
        """Whether a gradient follows from one of the results that have a bit in `live`."""
        return node is not None and bool(self.tangents[node] & live)

    def is_layer(self, node: Any) -> bool:
        """Whether it multiplies rows by a weight."""
        if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
            return False
        *bias, _, weight = node.args
        return weight not in self.by_row and all(shape(x) == shape(weight)[1:] for x in bias)

    def differentiable(self, tracked: Sequence[bool]) -> int:
        """A bit for each result that needs a gradient, given which arguments do."""
        joint, bits = self.joint, 0
        pairs = zip(joint.gradients, tracked, strict=True)
        for node in filter(None, [*joint.weight_gradients, *(x for x, wanted in pairs if wanted)]):
            bits |= self.tangents[node]
        return bits

    def spread(self, live: int, fed_by: Sequence[int]) -> int:
        """Add the results that reach live ones in later steps. `fed_by` has bits by argument."""
        for _ in self.joint.results:
            for node, bits in zip(self.joint.gradients, fed_by, strict=True):
                live |= bits if self.is_live(node, live) else 0
        return live

    def parts(self, live: int) -> list[Part]:
        """Those of the weights' gradients."""
        return [
            (term, nodes)
            for weight, gradient in enumerate(self.joint.weight_gradients)
            if gradient is not None
            for term, nodes in self._parts(weight, gradient, False)
            if any(self.is_live(node, live) for node in nodes)
        ]

    def _parts(self, weight: int, node: Any, transposed: bool) -> Iterator[Part]:
        target, args = node.target, node.args
        if target is aten.permute.default and list(args[1]) == [1, 0]:
            yield from self._parts(weight, args[0], not transposed)
        elif (
            target is aten.add.Tensor
            and not node.kwargs
            and all(shape(x) == shape(node) for x in args)
        ):
            for x in args:
                yield from self._parts(weight, x, transposed)
        elif target is aten.mm.default and shape(args[0])[1] is None:
            yield Term(weight, "product", transposed), list(args)
        elif target is aten.embedding_dense_backward.default and not transposed and not args[4]:
            options = args[2], args[3], weight in self.joint.sparse
            yield Term(weight, "lookup", options=options), list(args[:2])
        else:
            yield Term(weight, "sum", transposed), [node]

    def evaluate(self, wanted: Sequence[Node], known: dict[Node, Any], live: int = -1) -> list[Any]:
        """Run the nodes that are missing. What only dead tangents lead to is zero, never NaN."""
        values = dict(known)
        for node in self.in_order(ancestors(wanted, known.__contains__) - known.keys()):
            target: Any = node.target
            if node.op == "get_attr":
                values[node] = getattr(self.joint.module, target)
                continue
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            if self.is_layer(node):
                value = torch.ops.treefold.product(*args[-2:], args[0] if len(args) == 3 else None)
            else:
                value = target(*args, **kwargs)
            dead = self.tangents[node] and not self.is_live(node, live)
            values[node] = torch.zeros_like(value) if dead and isinstance(value, Tensor) else value
        return [values[node] for node in wanted]


def ancestors(
    nodes: Iterable[Node | None], stop: Callable[[Node], bool] = lambda _: False
) -> set[Node]:
    """These nodes and all that lead to them, as far back as the nodes to `stop` at."""
    found, stack = set(), [node for node in nodes if node is not None]
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += [] if stop(node) else node.all_input_nodes
    return found


def shape(node: Any) -> Any:
    """With None for what is not fixed."""
    if not isinstance(node, Node):
        return None
    return tuple(n if isinstance(n, int) else None for n in node.meta["val"].shape)


def counts_rows(node: Node) -> bool:
    """As `scale_grad_by_freq` does."""
    return node.target is aten.embedding_dense_backward.default and bool(node.args[4])


def is_cheap(node: Node) -> bool:
    """Whether it is a view, a copy or pointwise."""
    tags = getattr(node.target, "tags", ())
    simple = getattr(node.target, "is_view", False) or torch.Tag.pointwise in tags
    return (simple or node.target in _CHEAP) and not _is_random(node)


def is_costly(node: Node) -> bool:
    maker = node.all_input_nodes[0] if node.target is operator.getitem else node
    return _is_computed(node) and not is_cheap(maker)


def _is_computed(node: Node) -> bool:
    return node.op == "call_function" and isinstance(node.meta.get("val"), Tensor)


def _is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
