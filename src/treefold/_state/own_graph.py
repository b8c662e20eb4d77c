"""Tell whether code works only on the part of autograd's graph that it has made itself.

Such work is no effect: it computes gradients, as other code computes values. Anything that adds to
a weight's `grad`, runs a hook or enters an older part of the graph is one.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.weak import WeakTensorKeyDictionary

from treefold._torch.calls import Args, Func, Kwargs, tensors_among
from treefold._torch.graph import edge_of, edges_of, leaf_of, next_node_number, number_of
from treefold._torch.internals import (
    SET_GRAD,
    SET_REQUIRES_GRAD,
    is_transformed,
    without_function_modes,
)

_ON_ONE_TENSOR = Tensor.requires_grad_, SET_REQUIRES_GRAD, SET_GRAD


class OwnGraph:
    """Follows one run of some code. It must be shown the result of each torch call."""

    def __init__(self) -> None:
        self._first, self._made = next_node_number(), WeakTensorKeyDictionary()
        self.is_used = False
        """Whether the code has worked on its graph, other than through `torch.func`."""

    def note(self, result: object, given: Iterable[Tensor]) -> None:
        known = set(map(id, given))
        self._made.update((x, None) for x in tensors_among([result]) if id(x) not in known)

    def admits(self, func: Func, args: Args, kwargs: Kwargs) -> bool:
        """Tell whether a call that works on the graph stays within the code's own part."""
        if is_transformed(args):  # which gives its function tensors of its own
            return func in (*_ON_ONE_TENSOR, torch.autograd.grad)
        self.is_used = True
        if func in _ON_ONE_TENSOR:
            return args[0] in self._made
        with without_function_modes():
            outputs = tensors_among(args[:1])
            inputs = tensors_among(
                [args[1] if func is torch.autograd.grad else kwargs.get("inputs")]
            )
            leaves = (
                self._leaves(outputs) if all(x.requires_grad for x in (*outputs, *inputs)) else None
            )
        if leaves is None or kwargs.get("is_grads_batched"):
            return False
        if func is torch.autograd.grad:
            return len(inputs) == len(args[1])
        is_backward = func in (Tensor.backward, torch.autograd.backward)
        return is_backward and all(x in self._made for x in inputs or leaves)

    def _leaves(self, outputs: Iterable[Tensor]) -> list[Tensor] | None:
        """Return the leaves behind some tensors, or None if the way there is not the code's own."""
        found, nodes = [], list(seen := {edge_of(x)[0] for x in outputs})
        for node in nodes:
            if (leaf := leaf_of(node)) is not None and not leaf._backward_hooks:
                found.append(leaf)
            elif (
                leaf is not None
                or number_of(node) < self._first
                or isinstance(node, BackwardCFunction)
            ):
                return None
            nodes += (new := {target for target, _ in edges_of(node)} - seen)
            seen |= new
        return found
