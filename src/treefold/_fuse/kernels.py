"""Cut a joint graph into a forward and a backward kernel, with the gathers and scatters in them.

Both take a flat list: sizes, weights, buffers and their lengths, each argument's rows in its
buffer, offsets, and a tensor per result, followed by what is their own.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from treefold._fuse.analysis import Analysis, Part
from treefold._fuse.hoisting import Head, find_head, find_tail
from treefold._fuse.terms import Term
from treefold._fuse.tracing import Joint, aten, regroup
from treefold._ir.signature import Batch, RowType

Kernel = Callable[[list[Any]], Sequence[Tensor]]


class Backward(NamedTuple):
    kernel: Kernel
    """Also takes the saved tensors, the gradient buffers and their lengths. Adds to those, and
    returns the tensors for `terms` and then those for the tail."""
    types: list[RowType]
    """Those of the gradient buffers."""
    terms: list[Term]
    reaches: list[int]
    """The arguments that get a gradient, from the kernel or the tail."""
    tail: "LateWork | None"


class LateWork(NamedTuple):
    run: Callable[[Sequence[Tensor], Sequence[Tensor]], list[Tensor]]
    """From weights and the steps' tensors, joined, to the gradients of `arguments` and `terms`."""
    needs: int
    arguments: list[int]
    terms: list[Term]


class Compiled:
    """An operation's kernels, for each way in which its steps have fed one another."""

    def __init__(self, joint: Joint) -> None:
        self._analysis = Analysis(joint)
        self._heads: dict[tuple[bool, ...], Head] = {}
        self._kernels: dict[Head, Kernels] = {}
        self.worth_fusing = self._analysis.worth_fusing

    def interpret(self, batch: Batch, weights: Sequence[Tensor]) -> list[Tensor]:
        """The results of the trace itself, to compare with the operation's."""
        joint = self._analysis.joint
        sizes = [*(int(x[-1]) for x in batch.offsets), batch.rows]
        known = joint.bind(sizes, weights, batch.tensors, batch.offsets)
        with torch.no_grad():
            return self._analysis.evaluate(joint.results, known)

    def kernels(self, ready: tuple[bool, ...]) -> "Kernels":
        """`ready` tells which arguments have all their values before the first step."""
        if ready not in self._heads:
            self._heads[ready] = Head() if all(ready) else find_head(self._analysis, ready)
        if (head := self._heads[ready]) not in self._kernels:
            self._kernels[head] = Kernels(self._analysis, head)
        return self._kernels[head]


class Kernels:
    def __init__(self, analysis: Analysis, head: Head) -> None:
        self.analysis, self.head, self._joint = analysis, head, analysis.joint
        self._arguments, self._results = analysis.joint.argument_slots, analysis.joint.result_slots
        self.types = list(dict.fromkeys(slot.type for slot in self._arguments))
        """Those of the buffers that it reads."""
        self.forward = self._compile_forward()
        """Also takes the head's tensors. Writes the results, and returns what backward needs."""
        self._backwards: dict[tuple[int, tuple[bool, ...]], Backward] = {}

    def run_head(self, weights: Sequence[Tensor], arguments: Sequence[Tensor]) -> list[Tensor]:
        """It runs once for many steps, so it is not compiled."""
        nodes = [self._joint.inputs[2][place] for place in self.head.arguments]
        known = self._known_outside(weights, nodes, arguments)
        return [x.contiguous() for x in self.analysis.evaluate(self.head.nodes, known)]

    def backward(self, live: int, tracked: tuple[bool, ...]) -> Backward:
        """The kernel for when the results in `live` have gradients."""
        if (live, tracked) not in self._backwards:
            self._backwards[live, tracked] = self._compile_backward(live, tracked)
        return self._backwards[live, tracked]

    def _compile_forward(self) -> Kernel:
        analysis, results = self.analysis, self._joint.results

        def forward(*groups: Any) -> list[Tensor]:
            *common, places, hoisted = groups
            known = self._known(*common) | dict(zip(self.head.nodes, hoisted, strict=True))
            values = analysis.evaluate(results + analysis.saved, known)
            for place, x in zip(places, values, strict=False):
                place.copy_(x)
            return [x.contiguous() for x in values[len(results) :]]

        return self._compile(forward, [*self._common_inputs(), self._like(self.head.nodes)])

    def _compile_backward(self, live: int, tracked: tuple[bool, ...]) -> Backward:
        analysis, gradients = self.analysis, self._joint.gradients
        reaches = [i for i, x in enumerate(gradients) if tracked[i] and analysis.is_live(x, live)]
        parts = analysis.parts(live)
        wanted = [[gradients[i]] for i in reaches] + [nodes for _, nodes in parts]
        tail = find_tail(analysis, self.head, wanted)
        late = [i for i in reaches if i in self.head.arguments and gradients[i] in tail.nodes]
        late_parts = [part for part in parts if tail.nodes.issuperset(part[1])]
        scattered = [i for i in reaches if i not in late]
        parts = [part for part in parts if part not in late_parts]
        types = list(dict.fromkeys(self._arguments[i].type for i in scattered))

        def backward(*groups: Any) -> list[Tensor]:
            *common, tangents, saved, gradient_buffers, _ = groups
            known = self._known(*common)
            known.update(zip(self._joint.inputs[4] + analysis.saved, tangents + saved, strict=True))
            found = self._gradients(scattered, parts, tail.needs, known, live)
            for i, gradient in zip(scattered, found, strict=False):
                gradient_buffer = gradient_buffers[types.index(self._arguments[i].type)]
                gradient_buffer.index_put_((common[4][i],), gradient, accumulate=True)
            return found[len(scattered) :]

        def run_tail(weights: Sequence[Tensor], given: Sequence[Tensor]) -> list[Tensor]:
            known = self._known_outside(weights, tail.needs, given)
            return self._gradients(late, late_parts, (), known, live)

        groups = [*self._common_inputs(), self._like(analysis.saved), *self._buffers(types)]
        try:
            kernel = self._compile(backward, groups)
        except Exception as error:  # and it is too late for the default path
            message = (
                f"an operation's backward is not fused, since compiling it raised {error!r:.200}"
            )
            warnings.warn(message, stacklevel=2)

            def kernel(inputs: list[Any]) -> Sequence[Tensor]:
                return backward(*regroup(inputs, groups))

        late_terms = [term for term, _ in late_parts]
        compiled = LateWork(run_tail, len(tail.needs), late, late_terms) if tail.nodes else None
        return Backward(kernel, types, [term for term, _ in parts], reaches, compiled)

    def _gradients(
        self,
        arguments: Sequence[int],
        parts: Sequence[Part],
        others: Sequence[Node],
        known: dict[Node, Any],
        live: int,
    ) -> list[Tensor]:
        """The gradients of these arguments, the tensors for these parts, and `others`."""
        nodes = [self._joint.gradients[i] for i in arguments]
        transposed = set()  # so that both factors of a product have their rows first
        for term, own in parts:
            transposed.update([len(nodes)] if term.kind == "product" else [])
            nodes += own
        values = self.analysis.evaluate([*nodes, *others], known, live)
        return [x.t() if place in transposed else x for place, x in enumerate(values)]

    def _common_inputs(self) -> list[list[Any]]:
        joint = self._joint
        sizes = [joint.sizes[slot.list_index] for slot in self._arguments]
        indices = [joint.symbols.tensor([size], torch.int64) for size in sizes]
        buffers, results = self._buffers(self.types), joint.values(self._results)
        return [joint.sizes, joint.weights, *buffers, indices, joint.offsets, results]

    def _buffers(self, types: Sequence[RowType]) -> list[list[Any]]:
        # Inductor 2.14 loses a length that is not an input itself, if only indexing uses it.
        symbols = self._joint.symbols
        lengths = [symbols.size() for _ in types]
        return [list(map(symbols.rows, lengths, types)), lengths]

    def _like(self, nodes: Sequence[Node]) -> list[Tensor]:
        examples = [node.meta["val"] for node in nodes]
        return [self._joint.symbols.tensor(x.shape, x.dtype) for x in examples]

    def _known(
        self, sizes: Any, weights: Any, buffers: Any, _: Any, indices: Any, offsets: Any
    ) -> dict[Node, Any]:
        gathered = [
            aten._unsafe_index(buffers[self.types.index(slot.type)], [index])
            for slot, index in zip(self._arguments, indices, strict=True)
        ]
        return self._joint.bind(sizes, weights, gathered, offsets)

    def _known_outside(
        self, weights: Sequence[Tensor], nodes: Sequence[Node], tensors: Sequence[Tensor]
    ) -> dict[Node, Any]:
        """What a head or a tail starts from."""
        sizes, weight_nodes, *_ = self._joint.inputs
        values = [len(tensors[0]), *weights, *tensors]
        return dict(zip([sizes[-1], *weight_nodes, *nodes], values, strict=True))

    def _compile(self, function: Callable[..., Any], groups: list[list[Any]]) -> Kernel:
        flat = [x for group in groups for x in group]
        data = groups[1] + groups[2]
        return self._joint.symbols.compile(lambda *x: function(*regroup(x, groups)), flat, data)
