"""Cut a joint graph into a forward and a backward kernel, with the gathers and scatters in them.

Forward keeps only what is costly or random; backward gathers the arguments and computes the rest
again. Products for the weights' gradients are left out, to be made once for many steps.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from treefold._engine.products import linear
from treefold._engine.signature import Batch, Signature
from treefold._fuse.stretch import Backward, Term
from treefold._fuse.tracing import Joint, aten, regroup
from treefold._fuse.watch import Unfusable

_MIN_CALLS = 3  # fewer leave nothing to fuse
_CHEAP = {aten.cat.default, aten.full.default, aten.clone.default, aten._to_copy.default}

# Inductor would send these to MKL, whatever the processor.
_library = torch.library.Library("treefold", "DEF")
_library.define("product(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_library.impl("product", lambda x, weight, bias: linear(x, weight.t(), bias), "CPU")
torch.library.register_fake(
    "treefold::product", lambda x, weight, _: x.new_empty(x.shape[0], weight.shape[1]), lib=_library
)


def compile_operation(
    function: Callable[[Batch], Any],
    signature: Signature,
    weights: Sequence[Tensor],
    alike: Sequence[int],
) -> "Kernels | None":
    joint = Joint(function, signature, weights, alike)
    computing = [x for x in _ancestors(joint.results) if not getattr(x.target, "is_view", True)]
    return Kernels(joint, signature) if len(computing) >= _MIN_CALLS else None


def _ancestors(
    nodes: Iterable[Node | None], stop: Callable[[Node], bool] = lambda _: False
) -> set[Node]:
    found, stack = set(), [node for node in nodes if node is not None]
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += [] if stop(node) else node.all_input_nodes
    return found


def _is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _counts_rows(node: Node) -> bool:
    """As `scale_grad_by_freq` does."""
    return node.target is aten.embedding_dense_backward.default and bool(node.args[4])


def _is_costly(node: Node) -> bool:
    if not isinstance(node.meta.get("val"), Tensor) or node.op != "call_function":
        return False
    maker = node.all_input_nodes[0] if node.target is operator.getitem else node
    target: Any = maker.target
    cheap = target.is_view or torch.Tag.pointwise in target.tags or target in _CHEAP
    return _is_random(maker) or not cheap


class Kernels:
    def __init__(self, joint: Joint, signature: Signature) -> None:
        self._joint, self._arguments, self._results = joint, signature.arguments, signature.results
        self.types = list(dict.fromkeys(slot.type for slot in signature.arguments))
        """Those of the buffers that it reads."""
        sizes, _, arguments, offsets, tangents = joint.inputs
        self._tangents = dict.fromkeys(joint.module.graph.nodes, 0)
        """For each node, a bit for each tangent that it depends on."""
        self._by_row = {*sizes, *arguments, *offsets, *tangents}
        for node in self._tangents:
            if node in tangents:
                self._tangents[node] = 1 << tangents.index(node)
            for x in node.all_input_nodes:
                self._tangents[node] |= (
                    self._tangents[x] if isinstance(x.meta.get("val"), Tensor | list | tuple) else 0
                )
                self._by_row.update([node] if x in self._by_row else [])
        forward = _ancestors(joint.results)
        forward |= {y for x in forward for y in x.users if y.target is operator.getitem}
        kept = set(filter(_is_costly, forward))
        used = _ancestors(joint.gradients + joint.weight_gradients, kept.__contains__)
        if any(map(_is_random, used - kept)):
            raise Unfusable("its backward would draw random numbers again")
        self._saved = [node for node in self._tangents if node in used & kept]
        self.is_pure = not any(_is_random(x) or _counts_rows(x) for x in self._tangents)
        """Whether equal calls can be computed once."""
        self.forward = self._compile_forward()
        self._backwards: dict[tuple[int, tuple[bool, ...]], Backward] = {}

    def differentiable(self, tracked: Sequence[bool]) -> int:
        """A bit for each result that needs a gradient, given which arguments do."""
        joint, bits = self._joint, 0
        pairs = zip(joint.gradients, tracked, strict=True)
        for node in filter(None, [*joint.weight_gradients, *(x for x, wanted in pairs if wanted)]):
            bits |= self._tangents[node]
        return bits

    def spread(self, live: int, fed_by: Sequence[int]) -> int:
        """Add the results that reach live ones in later steps. `fed_by` has bits by argument."""
        for _ in self._results:
            for node, bits in zip(self._joint.gradients, fed_by, strict=True):
                live |= bits if node is not None and self._tangents[node] & live else 0
        return live

    def backward(self, live: int, tracked: tuple[bool, ...]) -> Backward:
        """The kernel for when the results in `live` have gradients."""
        if (live, tracked) not in self._backwards:
            self._backwards[live, tracked] = self._compile_backward(live, tracked)
        return self._backwards[live, tracked]

    def _common_inputs(self) -> list[list[Any]]:
        """Sizes, weights, buffers, each argument's rows in its buffer, offsets, and results."""
        joint = self._joint
        buffers = [joint.symbols.rows(joint.symbols.size(), type) for type in self.types]
        indices = [
            joint.symbols.tensor([joint.sizes[x.list_index]], torch.int64) for x in self._arguments
        ]
        return [
            joint.sizes,
            joint.weights,
            buffers,
            indices,
            joint.offsets,
            joint.values(self._results),
        ]

    def _known(
        self, sizes: Any, weights: Any, buffers: Any, indices: Any, offsets: Any, *rest: Any
    ) -> dict[Node, Any]:
        gathered = [
            aten._unsafe_index(buffers[self.types.index(slot.type)], [index])
            for slot, index in zip(self._arguments, indices, strict=True)
        ]
        nodes = [node for group in self._joint.inputs for node in group]
        return dict(zip(nodes, [*sizes, *weights, *gathered, *offsets, *rest[0]], strict=True))

    def _compile(self, function: Callable[..., Any], groups: list[list[Any]]) -> Any:
        flat = [x for group in groups for x in group]
        data = groups[1] + groups[2]
        return self._joint.symbols.compile(lambda *x: function(*regroup(x, groups)), flat, data)

    def _compile_forward(self) -> Any:
        def forward(*groups: Any) -> list[Tensor]:
            values = self._evaluate(self._joint.results + self._saved, self._known(*groups))
            for place, node in zip(groups[-1], self._joint.results, strict=True):
                place.copy_(values[node])
            return [values[node].contiguous() for node in self._saved]

        return self._compile(forward, self._common_inputs())

    def _compile_backward(self, live: int, tracked: tuple[bool, ...]) -> Backward:
        joint = self._joint

        def is_live(node: Node | None) -> bool:
            return node is not None and bool(self._tangents[node] & live)

        scattered = [i for i, node in enumerate(joint.gradients) if tracked[i] and is_live(node)]
        parts = [
            part
            for weight, node in enumerate(joint.weight_gradients)
            if node is not None
            for part in self._terms(weight, node, False)
            if any(map(is_live, part[1]))
        ]
        types = list(dict.fromkeys(self._arguments[i].type for i in scattered))

        def backward(*groups: Any) -> list[Tensor]:
            *common, saved, twins = groups
            known = self._known(*common) | dict(zip(self._saved, saved, strict=True))
            wanted = [joint.gradients[i] for i in scattered] + [
                x for _, nodes in parts for x in nodes
            ]
            values = self._evaluate(wanted, known, live)
            for i in scattered:
                twin = twins[types.index(self._arguments[i].type)]
                twin.index_put_((common[3][i],), values[joint.gradients[i]], accumulate=True)
            return [
                values[x].t() if term.kind == "product" and place == 0 else values[x]
                for term, nodes in parts
                for place, x in enumerate(nodes)
            ]

        common = self._common_inputs()
        saved = [
            joint.symbols.tensor(x.meta["val"].shape, x.meta["val"].dtype) for x in self._saved
        ]
        twins = [joint.symbols.rows(joint.symbols.size(), type) for type in types]
        kernel = self._compile(backward, [*common, saved, twins])
        return Backward(kernel, scattered, types, [term for term, _ in parts])

    def _terms(self, weight: int, node: Any, transposed: bool) -> Iterator[tuple[Term, list[Node]]]:
        """A weight's gradient as a sum of terms, with the nodes that each is made from."""
        target, args = node.target, node.args
        if target is aten.permute.default and list(args[1]) == [1, 0]:
            yield from self._terms(weight, args[0], not transposed)
        elif (
            target is aten.add.Tensor
            and not node.kwargs
            and all(_shape(x) == _shape(node) for x in args)
        ):
            for x in args:
                yield from self._terms(weight, x, transposed)
        elif target is aten.mm.default and not isinstance(_shape(args[0])[1], int):
            yield Term(weight, "product", transposed), list(args)
        elif target is aten.embedding_dense_backward.default and not transposed and not args[4]:
            options = args[2], args[3], weight in self._joint.sparse
            yield Term(weight, "lookup", options=options), list(args[:2])
        else:
            yield Term(weight, "sum", transposed), [node]

    def _evaluate(
        self, wanted: list[Node], values: dict[Node, Any], live: int = -1
    ) -> dict[Node, Any]:
        """Run the nodes that are missing. What only dead tangents lead to is zero, never NaN."""
        needed = _ancestors(wanted, values.__contains__)
        for node, tangents in self._tangents.items():
            if node not in needed or node in values:
                continue
            target: Any = node.target
            if node.op == "get_attr":
                values[node] = getattr(self._joint.module, target)
                continue
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            if self._is_layer(node):
                value = torch.ops.treefold.product(*args[-2:], args[0] if len(args) == 3 else None)
            else:
                value = target(*args, **kwargs)
            dead = tangents and not tangents & live and isinstance(value, Tensor)
            values[node] = torch.zeros_like(value) if dead else value
        return values

    def _is_layer(self, node: Any) -> bool:
        """Whether it multiplies rows by a weight."""
        if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
            return False
        *bias, _, weight = node.args
        return weight not in self._by_row and all(_shape(x) == _shape(weight)[1:] for x in bias)


def _shape(node: Any) -> Any:
    """With None for what is not fixed."""
    if not isinstance(node, Node):
        return None
    return tuple(n if isinstance(n, int) else None for n in node.meta["val"].shape)
