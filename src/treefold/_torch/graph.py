"""Look into autograd's graph: the nodes that some code has made, and the edges out of them."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from treefold._torch.internals import after_backward_pass, saved_tensor_hook

Edge = tuple[Node, int]
"""A node, and which of its forward's results a gradient is for."""

next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
"""Returns the number of the next node that this thread will make."""
retains_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph


class Exit(NamedTuple):
    """An edge that leaves a part of the graph: the gradient in this `place` of `node`."""

    node: Node
    place: int
    target: Edge


def number_of(node: Node) -> int:
    return node._sequence_nr()


def edge_of(x: Tensor) -> Edge:
    return x.grad_fn or torch.autograd.graph.get_gradient_edge(x).node, x.output_nr


def edges_of(node: Node) -> list[Edge]:
    return [(target, place) for target, place in node.next_functions if target is not None]


def leaf_of(node: Node) -> Tensor | None:
    """Return the tensor to whose `grad` a node adds, or None for any other kind of node."""
    return node.variable if type(node) is torch._C._functions.AccumulateGrad else None  # type: ignore[attr-defined]


def is_cast_of_leaf(node: Node) -> bool:
    """Tell whether a node casts a leaf. Autocast caches such casts, so many calls may share one."""
    return node.name() == "ToCopyBackward0" and leaf_of(edges_of(node)[0][0]) is not None


def exits_from(root: Edge, is_inside: Callable[[Node], bool], seen: set[Edge]) -> Iterator[Exit]:
    """Yield the edges that leave the nodes which are inside. It skips and extends `seen`.

    A node that stands for many operators has `feeds`: for each result, the places of the edges that
    its gradient goes on to. `seen` has a node with the place of each edge that has been followed.
    """
    stack = [root]
    for node, result in stack:
        feeds = getattr(node, "feeds", None)
        for place, (target, own) in enumerate(node.next_functions):
            if target is None or (feeds and place not in feeds[result]) or (node, place) in seen:
                continue
            seen.add((node, place))
            if is_inside(target):
                stack.append((target, own))
            else:
                yield Exit(node, place, (target, own))


def _behind(
    roots: Iterable[Node], is_wanted: Callable[[Node], bool] = lambda _: True
) -> list[Node]:
    """List the nodes that backward comes to from these, as long as it passes wanted ones."""
    nodes = list(filter(is_wanted, dict.fromkeys(roots)))
    seen = set(nodes)
    for node in nodes:
        new = {target for target, _ in edges_of(node)} - seen
        seen |= new
        nodes += filter(is_wanted, new)
    return nodes


def runs_python(x: Tensor) -> bool:
    """Tell whether backward from this tensor would come to an `autograd.Function`."""
    nodes = _behind([x.grad_fn] if x.grad_fn else [])
    return any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in nodes)


def is_spoiled(roots: Iterable[Node], first: int) -> bool:
    """Tell whether a node behind these, numbered `first` or later, has saved a changed tensor."""
    for node in [] if saved_tensor_hook() else _behind(roots, lambda x: number_of(x) >= first):
        for name in dir(node):
            try:
                if name.startswith(("_saved_", "saved_tensors")):
                    getattr(node, name)
            except RuntimeError as error:
                if "inplace operation" in str(error):  # and not just freed by a backward pass
                    return True
    return False


def has_tensor_hooks(node: Node) -> bool:
    return (leaf := leaf_of(node)) is not None and bool(leaf._backward_hooks)


def spare_hooks_none(roots: Iterable[Node], seen: set[Node]) -> None:
    """Keep this backward pass from calling the hooks of the leaves behind `roots` with None.

    Torch calls a hook whenever its tensor is in the graph, even if no gradient arrives.
    """
    stack = list(roots)
    for node in stack:
        if node in seen:
            continue
        seen.add(node)
        stack += [target for target, _ in edges_of(node)]
        if (leaf := leaf_of(node)) is not None and (hooks := leaf._backward_hooks):
            for key, hook in list(hooks.items()):
                if getattr(hook, "func", None) is not _unless_none:
                    hooks[key] = partial(_unless_none, hook)
                    after_backward_pass(partial(_put_back, hooks, key, hook))


Hook = Callable[[Tensor], Tensor | None]


def _unless_none(hook: Hook, gradient: Tensor | None) -> Tensor | None:
    """Call a tensor's hook, if a gradient has arrived."""
    return None if gradient is None else hook(gradient)


def _put_back(hooks: dict[int, Hook], key: int, hook: Hook) -> None:
    if key in hooks:
        hooks[key] = hook
