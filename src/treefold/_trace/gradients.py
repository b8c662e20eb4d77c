"""Trace the gradients that code takes itself, by `autograd.grad` or by `backward`.

Calls are independent, so one backward pass through a step's own operators gives each its gradient.
What is differentiated by passes through an *anchor*, a node whose second result is the tensor that
all its uses flow from. A weight is first repeated for each call, so that each gets its own.
"""

from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from treefold._ir.reason import Cause
from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Shapes
from treefold._torch.calls import Func, Kwargs, tensors_among
from treefold._torch.facts import name_of
from treefold._torch.graph import edge_of, edges_of
from treefold._torch.internals import SET_GRAD, SET_REQUIRES_GRAD
from treefold._trace.graph import Graph, Retry, Tracer, on_samples
from treefold._trace.nodes import OWN, Node, Ref, per_call, places_in
from treefold._trace.prelude import leading_to
from treefold._trace.rules.table import Operand

_MAX_OWN_WEIGHTS = 2**17  # numbers, beyond which a copy for each call costs what batching gains
_OF_LEAVES = {".is_leaf": True, ".requires_grad": True, ".retains_grad": False, ".grad_fn": None}


def _anchor_one(x: Tensor) -> tuple[Tensor, Tensor]:
    anchor = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
    return anchor, anchor


def _anchor(op: object, out: Shapes, x: Operand) -> list[Jagged]:
    return [Jagged(out, y) for y in _anchor_one(per_call(x, out.count).rows)]


def _grad_one(
    outputs: list[Tensor], inputs: list[Tensor], weights: list[Tensor], create_graph: bool
) -> list[Tensor]:
    # Later nodes may go through the same graph, which is freed with the step's values anyway.
    found = torch.autograd.grad(
        outputs, inputs, weights, True, create_graph, materialize_grads=True
    )
    return [x.clone(memory_format=torch.contiguous_format) if 0 in x.stride() else x for x in found]


def _grad(
    op: Func,
    outs: list[Shapes],
    outputs: list[Operand],
    inputs: list[Jagged],
    weights: list[Operand],
    *rest: bool,
) -> list[Jagged]:
    rows = [[per_call(x, outs[0].count).rows for x in own] for own in (outputs, inputs, weights)]
    return list(map(Jagged, outs, op(*rows, *rest)))


def works_on_graph(node: Node) -> bool:
    """Tell whether a node makes an anchor or takes a gradient, which only autograd can do."""
    return node.op in (_anchor_one, _grad_one)


def anchored(graph: Graph, x: Tracer) -> Tracer:
    """Add an anchor for a value that nothing has used yet, and return what is to be used."""
    with torch.enable_grad(), graph.emitting("requires_grad_"):
        used, anchor = graph.add(_anchor_one, _anchor, list(x.shape), False, [x], {})
    used.source, graph.anchors[used.place] = None, anchor.place
    return used


class Leaves:
    """Handles the calls by which traced code works on its own graph, and asks about its leaves."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._leaves = graph, list[Tracer]()
        self._grads: dict[int, Tensor | None] = {}  # by the id of a leaf

    def is_leaf(self, x: object) -> bool:
        return id(x) in self._grads

    def answer(self, func: Func, x: Tracer) -> object:
        """Give an attribute of a leaf, such as its `grad`."""
        self._require_data([x])
        return self._grads[id(x)] if name_of(func) == ".grad" else _OF_LEAVES[name_of(func)]

    def call(self, func: Func, args: Any, kwargs: Kwargs) -> object:
        graph, x = self._graph, args[0]
        if func is torch.autograd.grad:
            found = self._gradients(x, args[1], kwargs.get("grad_outputs"), kwargs)
            zeros = kwargs.get("materialize_grads")
            return tuple(
                [
                    torch.zeros_like(y) if g is None and zeros else g
                    for g, y in zip(found, args[1], strict=True)
                ]
            )
        if name_of(func) == "backward":
            weights = kwargs.get("gradient", kwargs.get("grad_tensors"))
            self._backward(tensors_among([x]), weights, kwargs)
            return None
        if func == SET_GRAD and self.is_leaf(x):
            self._grads[id(x)] = args[1]
            return None
        is_on = (
            func in (Tensor.requires_grad_, SET_REQUIRES_GRAD)
            and [*args[1:], *kwargs.values(), True][0]
        )
        if not is_on or type(x) is not Tracer or graph.is_input(x):
            graph.refuse("works on autograd's graph", Cause.EFFECT)
        self.make_leaf(x)
        return x if func is Tensor.requires_grad_ else None

    def make_leaf(self, x: Tracer) -> Tracer:
        graph = self._graph
        if not graph.current(x).sample.requires_grad:
            graph.point(x, anchored(graph, x))
            x.again = partial(graph.refuse, "writes to the memory of a leaf", Cause.EFFECT)
            x.renewed, self._grads[id(x)] = partial(self._renewed, x), None
            self._leaves.append(x)
        return x

    def _renewed(self, x: Tracer, new: Tensor) -> Tracer:
        """Return a leaf's value after a write, which is a leaf again."""
        self._require_data([x])
        return anchored(self._graph, self._graph.current(new.detach().clone()))

    def close(self) -> None:
        for x in self._leaves:
            del x.renewed

    def _backward(self, outputs: list[Tensor], weights: object, options: Kwargs) -> None:
        leaves = tensors_among([options.get("inputs")]) or self._leaves
        if not all(map(self.is_leaf, leaves)):
            self._graph.refuse("works on autograd's graph", Cause.EFFECT)
        self._require_data([*outputs, *leaves])
        for x, new in zip(leaves, self._gradients(outputs, leaves, weights, options), strict=True):
            if (old := self._grads[id(x)]) is None:
                self._grads[id(x)] = None if new is None else new.clone()
            elif new is not None:
                with torch.set_grad_enabled(bool(options.get("create_graph"))):
                    self._grads[id(x)] = old + new if torch.is_grad_enabled() else old.add_(new)

    def _require_data(self, tensors: Sequence[Tensor], but: Container[int] = ()) -> None:
        """Note the arguments behind some tensors. In a loop, their own graphs would take part."""
        graph, places = self._graph, [x.place for x in self._graph.current(list(tensors))]
        nodes = leading_to(places, [x for x in graph.nodes if x.grad and x.name != "detach"])
        behind = {*places, *(place for node in nodes for place in places_in(node.args))}
        if any(getattr(graph.constants[x], "grad_fn", None) for x in behind):
            graph.refuse("differentiates through a tensor that was computed before", Cause.EFFECT)
        graph.data.update(x for x in behind if x not in but)

    def _gradients(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], weights: Any, options: Kwargs
    ) -> list[Tracer | None]:
        graph = self._graph
        outputs, own = graph.current(list(outputs)), graph.current(list(inputs))
        weights = [weights] if isinstance(weights, Tensor) else weights or [None] * len(outputs)
        weights = [
            torch.ones_like(x) if y is None else y for x, y in zip(outputs, weights, strict=True)
        ]
        self._require_own(own)
        if given := [x.place for x in own if graph.is_input(x)]:  # any other may follow from these
            self._require_data(outputs, but=given if len(given) == 1 else ())
        with on_samples(grad=True):
            reached = _reached([x.sample for x in outputs])
            used = [x for x in own if x.sample.requires_grad and edge_of(x.sample) in reached]
        if not {x.place for x in used}.issuperset(given):  # an argument's graph may yet reach it
            graph.refuse("takes a gradient by a tensor that it has not used", Cause.EFFECT)
        if not used:
            return [None] * len(own)
        shapes, create_graph = [list(x.shape) for x in used], bool(options.get("create_graph"))
        with torch.enable_grad(), graph.emitting("grad"):
            found = graph.add(
                _grad_one, _grad, shapes, True, [outputs, used, weights, create_graph], {}
            )
        node = graph.nodes[-1]
        node.args = (node.args[0], type(node.args[1])(map(self._anchor_of, used)), *node.args[2:])
        by_input = dict(zip(map(id, used), found, strict=True))
        return [by_input.get(id(x)) for x in own]

    def _require_own(self, inputs: Sequence[Tracer]) -> None:
        """Start again with a copy for each call of the weights that any input follows from."""
        graph = self._graph
        if not (shared := [x.place for x in inputs if x.depends != OWN]):
            return
        behind = {*shared, *(x for y in leading_to(shared, graph.nodes) for x in places_in(y.args))}
        weights = {id(x): x for place in behind if (x := graph.constants[place]) is not None}
        new = {
            key: x for key, x in weights.items() if x.requires_grad and key not in graph.own_weights
        }
        graph.own_weights |= new
        if not new or sum(x.numel() for x in graph.own_weights.values()) > _MAX_OWN_WEIGHTS:
            graph.refuse(
                "takes each example's gradient by large or given weights", Cause.LITTLE_WORK
            )
        graph.must_retry = True
        raise Retry

    def _anchor_of(self, x: Tracer) -> Ref:
        """Return a value's anchor. If it has none, put one behind the node that made it."""
        graph = self._graph
        if x.place not in graph.anchors:
            at = max((i for i, y in enumerate(graph.nodes) if x.place in y.results), default=-1)
            graph.anchors[x.place] = anchor = len(graph.constants)
            graph.constants.append(None)
            like: Node = replace(
                graph.nodes[-1], name="requires_grad_", op=_anchor_one, run=_anchor
            )
            shape = graph.place_of_shape(x.shape)
            graph.nodes.insert(
                at + 1, replace(like, args=(Ref(x.place),), results=[x.place, anchor], shapes=shape)
            )
        return Ref(graph.anchors[x.place])


def _reached(outputs: Sequence[Tensor]) -> set[object]:
    """Return the edges of autograd's graph that lead to some tensors."""
    edges = list(seen := {edge_of(x) for x in outputs})
    for node, _ in edges:
        edges += (new := set(edges_of(node)) - seen)
        seen |= new
    return set(seen)
