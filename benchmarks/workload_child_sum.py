"""A child-sum TreeLSTM with a loss at the root. Every contender uses the same weights."""

from collections.abc import Iterator

import torch
from harness import Batch, Contender, MissingPeer, require, torch_contender
from syntax_data import Node, preorder
from torch import Tensor, nn

import treefold as td

State = tuple[Tensor, Tensor]


class Weights(nn.Module):
    def __init__(self, words: int, hidden: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(words, hidden, sparse=True)
        self.cell = td.nn.ChildSumTreeLSTM(hidden, hidden)
        self.predict = nn.Linear(hidden, 1)

    def loss(self, roots: Tensor) -> Tensor:
        return self.predict(roots).square().sum()


def loop(weights: Weights) -> Contender:
    """Plain recursion, one node at a time, with a node's children in one product."""
    cell = weights.cell

    def encode(node: Node, inputs: Iterator[Tensor]) -> State:
        x = next(inputs)
        if node.children:
            states = [encode(child, inputs) for child in node.children]
            hs, cs = map(torch.cat, zip(*states, strict=True))
            i, o, u = (cell.input_gates(x) + cell.sum_gates(hs.sum(0, keepdim=True))).chunk(3, 1)
            forget = (cell.input_forget(x) + cell.child_forget(hs)).sigmoid()
            c = i.sigmoid() * u.tanh() + (forget * cs).sum(0, keepdim=True)
        else:
            i, o, u = cell.input_gates(x).chunk(3, 1)
            c = i.sigmoid() * u.tanh()
        return o.sigmoid() * c.tanh(), c

    def loss(batch: Batch) -> Tensor:
        # One lookup for each tree, as adding up a sparse gradient for each node would be slow.
        roots = [encode(tree, iter(weights.embed(words).split(1)))[0] for tree, words in batch]
        return weights.loss(torch.cat(roots))

    return torch_contender(weights, loss, prepare=lambda tree: (tree, _words(tree)))


def tree_lstm(weights: Weights) -> Contender:
    """The package pytorch-tree-lstm, with each tree's tensors and orders cached."""
    require("treelstm")
    import treelstm

    cell = weights.cell
    peer = treelstm.TreeLSTM(cell.input_size, cell.hidden_size)
    peer.W_iou, peer.U_iou = cell.input_gates, cell.sum_gates
    peer.W_f, peer.U_f = cell.input_forget, cell.child_forget

    def prepare(tree: Node) -> dict[str, Tensor]:
        nodes = list(preorder(tree))
        places = {id(node): place for place, node in enumerate(nodes)}
        edges = [(places[id(node)], places[id(child)]) for node in nodes for child in node.children]
        node_order, edge_order = treelstm.calculate_evaluation_orders(edges, len(nodes))
        return {
            "features": _words(tree),
            "node_order": torch.from_numpy(node_order),
            "adjacency_list": torch.tensor(edges),
            "edge_order": torch.from_numpy(edge_order),
        }

    def loss(batch: Batch) -> Tensor:
        merged = treelstm.batch_tree_input(batch)
        sizes = torch.tensor(merged.pop("tree_sizes"))
        h, _ = peer(weights.embed(merged.pop("features")), **merged)
        return weights.loss(h[sizes.cumsum(0) - sizes])

    return torch_contender(weights, loss, prepare=prepare)


def _words(tree: Node) -> Tensor:
    return torch.tensor([node.word for node in preorder(tree)])


class Encoder(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.embed = td.batched(weights.embed)
        self.cell = td.batched(weights.cell)

    def forward(self, tree: Node) -> State:
        return self.encode(tree)

    def encode(self, node: Node) -> State:
        return self.cell(self.embed(node.word), [self.encode(child) for child in node.children])


def treefold(weights: Weights, *, woven: bool) -> Contender:
    model = td.autobatch(Encoder(weights))
    prepare = model.weave if woven else lambda tree: tree
    return torch_contender(weights, lambda batch: weights.loss(model(batch)[0]), prepare=prepare)


def contenders(words: int, hidden: int) -> dict[str, Contender]:
    weights = Weights(words, hidden)
    found = {"loop": loop(weights)}
    try:
        found["pytorch-tree-lstm"] = tree_lstm(weights)
    except MissingPeer as error:
        print(f"Skipped pytorch-tree-lstm: {error}")
    return found | {
        "marked": treefold(weights, woven=False),
        "weaves": treefold(weights, woven=True),
    }
