"""A binary TreeLSTM that was written for one example and knows nothing of treefold."""

import torch
from harness import Contender, torch_contender
from sst_data import Tree
from sst_model import Cells, State
from torch import Tensor

import treefold as td


class TreeLSTM(Cells):
    """One tree to the loss over all its nodes. Values are `[1, width]`, as is usual."""

    def forward(self, tree: Tree) -> Tensor:
        states: list[Tensor] = []
        labels: list[int] = []

        def encode(node: Tree) -> State:
            if len(node) == 2:
                h, c = self.leaf(torch.tensor([node[1]]))
            else:
                h, c = self.join(*encode(node[1]), *encode(node[2]))
            states.append(h)
            labels.append(node[0])
            return h, c

        encode(tree)
        return self.loss(torch.cat(states), torch.tensor(labels))


def contenders(words: int, hidden: int) -> dict[str, Contender]:
    module = TreeLSTM(words, hidden, hidden)
    model = td.autobatch(module)
    return {
        "loop": torch_contender(module, lambda trees: torch.stack([*map(module, trees)]).sum()),
        "treefold": torch_contender(module, lambda trees: model(trees).sum()),
    }
