"""What people use without treefold, each as a contender made from the same cells.

The PyTorch ones gather every node's state and run the classifier and the loss once.
"""

import itertools
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from harness import Batch, Contender, require, torch_contender
from sst_data import Tree, count_leaves
from sst_model import Cells, State
from torch import Tensor

from treefold._run.products import linear, weight_gradient


def loop(cells: Cells) -> Contender:
    """Plain recursion, one node at a time."""
    device = cells.device

    def encode(tree: Tree, states: list[Tensor], labels: list[int]) -> State:
        if len(tree) == 2:
            h, c = cells.leaf(torch.tensor([tree[1]], device=device))
        else:
            h, c = cells.join(*encode(tree[1], states, labels), *encode(tree[2], states, labels))
        states.append(h)
        labels.append(tree[0])
        return h, c

    def loss(trees: Batch) -> Tensor:
        states: list[Tensor] = []
        labels: list[int] = []
        for tree in trees:
            encode(tree, states, labels)
        return cells.loss(torch.cat(states), torch.tensor(labels, device=device))

    return torch_contender(cells, loss, slow=True)


def hand(cells: Cells) -> Contender:
    """Level by level into preallocated tensors, from index arrays cached for each tree."""
    device = cells.device

    def loss(tables: Batch) -> Tensor:
        *indices, ends = _merge(tables)
        words, lefts, rights, labels = (x.to(device, non_blocking=True) for x in indices)
        h, c = (torch.zeros(ends[-1], cells.hidden, device=device) for _ in "hc")
        h[: ends[0]], c[: ends[0]] = cells.leaf(words)
        for start, end in itertools.pairwise(ends):
            left, right = lefts[start:end], rights[start:end]
            # index_select has a much faster backward than h[left].
            h[start:end], c[start:end] = cells.join(
                h.index_select(0, left),
                c.index_select(0, left),
                h.index_select(0, right),
                c.index_select(0, right),
            )
        return cells.loss(h, labels)

    return torch_contender(cells, loss, prepare=_tabulate)


def _tabulate(tree: Tree) -> np.ndarray:
    """A column for each node: height, label, word, and how far back its two children are."""
    nodes: list[tuple[int, int, int, int, int]] = []

    def visit(node: Tree) -> int:
        if len(node) == 2:
            nodes.append((0, node[0], node[1], 0, 0))
        else:
            left, right = visit(node[1]), visit(node[2])
            height = 1 + max(nodes[left][0], nodes[right][0])
            nodes.append((height, node[0], 0, len(nodes) - left, len(nodes) - right))
        return len(nodes) - 1

    visit(tree)
    return np.array(nodes, np.int64).T.copy()


def _merge(tables: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor, list[int]]:
    """Sort all nodes by height: words, left and right children, labels, and each level's end."""
    height, label, word, left, right = np.concatenate(tables, axis=1)
    order = np.argsort(height.astype(np.int16), kind="stable")  # 16 bits get a radix sort
    row = np.empty_like(order)
    row[order] = np.arange(len(order))
    ends = np.bincount(height).cumsum().tolist()
    return (
        torch.from_numpy(word[order[: ends[0]]]),
        torch.from_numpy(row[order - left[order]]),
        torch.from_numpy(row[order - right[order]]),
        torch.from_numpy(label[order]),
        ends,
    )


def torchfold(cells: Cells) -> Contender:
    """torchfold from raw trees. It computes a word that recurs in a batch only once."""
    require("torchfold")
    import torchfold.torchfold as library

    device = cells.device
    # Version 0.1.0 names torch.tensor._TensorBase, which is gone. Lend it a torch that has one.
    library.torch = SimpleNamespace(
        tensor=SimpleNamespace(_TensorBase=Tensor),
        cat=torch.cat,
        chunk=torch.chunk,
        LongTensor=torch.LongTensor,
        cuda=torch.cuda,
    )

    def encode(tree: Tree, fold: Any, states: list[Any], labels: list[int]) -> tuple[Any, Any]:
        if len(tree) == 2:
            h, c = fold.add("leaf", tree[1]).split(2)
        else:
            left = encode(tree[1], fold, states, labels)
            right = encode(tree[2], fold, states, labels)
            h, c = fold.add("join", *left, *right).split(2)
        states.append(h)
        labels.append(tree[0])
        return h, c

    def loss(trees: Batch) -> Tensor:
        fold = library.Fold(cuda=device.type == "cuda")
        states: list[Any] = []
        labels: list[int] = []
        for tree in trees:
            encode(tree, fold, states, labels)
        (h,) = fold.apply(cells, [states])
        return cells.loss(h, torch.tensor(labels, device=device))

    return torch_contender(cells, loss)


def dynet(cells: Cells) -> Contender:
    """DyNet's autobatching from raw trees, on a copy of the weights. It uses one thread."""
    require("dynet")
    import dynet_config

    dynet_config.set(mem=2048, autobatch=1, random_seed=1)  # read by the import below
    import dynet as dy

    collection = dy.ParameterCollection()
    parameters = {}
    for name, weight in cells.state_dict().items():
        if name == "leaf.embed.weight":
            parameters[name] = embed = collection.add_lookup_parameters(tuple(weight.shape))
            embed.init_from_array(weight.numpy())
        else:
            parameters[name] = collection.add_parameters(tuple(weight.shape))
            parameters[name].set_value(weight.numpy())
    leaf, join, classify = (
        (parameters[f"{layer}.bias"], parameters[f"{layer}.weight"])
        for layer in ("leaf.gates", "join.gates", "classify")
    )
    n = cells.hidden

    def encode(tree: Tree, losses: list[Any]) -> tuple[Any, Any]:
        # One logistic over all the gates makes fewer nodes for DyNet to batch.
        if len(tree) == 2:
            x = dy.affine_transform([*leaf, embed[tree[1]]])
            gates = dy.logistic(x[: 2 * n])
            c = dy.cmult(gates[:n], dy.tanh(x[2 * n :]))
            h = dy.cmult(gates[n:], dy.tanh(c))
        else:
            (left_h, left_c), (right_h, right_c) = encode(tree[1], losses), encode(tree[2], losses)
            x = dy.affine_transform([*join, dy.concatenate([left_h, right_h])])
            gates = dy.logistic(x[: 4 * n])
            c = (
                dy.cmult(gates[:n], dy.tanh(x[4 * n :]))
                + dy.cmult(gates[n : 2 * n], left_c)
                + dy.cmult(gates[2 * n : 3 * n], right_c)
            )
            h = dy.cmult(gates[3 * n :], dy.tanh(c))
        losses.append(dy.pickneglogsoftmax(dy.affine_transform([*classify, h]), tree[0]))
        return h, c

    def step(trees: Batch) -> float:
        dy.renew_cg()
        losses: list[Any] = []
        for tree in trees:
            encode(tree, losses)
        total = dy.esum(losses)
        value = total.value()
        total.backward()
        return value

    def gradients() -> dict[str, Tensor]:
        return {name: torch.tensor(p.grad_as_array()) for name, p in parameters.items()}

    def reset() -> None:
        # An update clears the gradients, and at rate zero does nothing else. The trainer is
        # made here because it does not keep its collection alive, and this closure does.
        dy.SimpleSGDTrainer(collection, learning_rate=0.0).update()

    return Contender(step, gradients, reset)


def floor(cells: Cells) -> Contender:
    """Only the matrix products, each as one call: a layer's output and its two gradients.

    They are made as treefold makes them, which on some processors is faster than `torch.mm`.
    """
    layers = cells.leaf.gates, cells.join.gates, cells.classify
    weights = [layer.weight.detach() for layer in layers]
    noise = torch.empty(0)

    @torch.no_grad()
    def step(leaf_counts: Batch, backward: bool = True) -> float:
        nonlocal noise
        leaves = sum(leaf_counts)
        joins = leaves - len(leaf_counts)
        for rows, weight in zip((leaves, joins, leaves + joins), weights, strict=True):
            width = weight.shape[1]
            if len(noise) < rows * width:  # only while warming up
                noise = torch.randn(rows * width, device=weight.device)
            x = noise[: rows * width].view(rows, width)
            y = linear(x, weight)
            if backward:
                linear(y, weight.T)
                weight_gradient(x, y)
        return 0.0

    return Contender(step, prepare=count_leaves, forward=lambda batch: step(batch, backward=False))
