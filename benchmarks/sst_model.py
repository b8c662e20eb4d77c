"""The cells of a binary TreeLSTM, as ordinary modules. Every PyTorch contender calls these."""

import torch
import torch.nn.functional as F
from sst_data import CLASSES
from torch import Tensor, nn

State = tuple[Tensor, Tensor]


class Leaf(nn.Module):
    def __init__(self, words: int, embedding: int, hidden: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(words, embedding, sparse=True)
        self.gates = nn.Linear(embedding, 3 * hidden)

    def forward(self, word: Tensor) -> State:
        i, o, u = self.gates(self.embed(word)).chunk(3, -1)
        c = i.sigmoid() * u.tanh()
        return o.sigmoid() * c.tanh(), c


class Join(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.gates = nn.Linear(2 * hidden, 5 * hidden)

    def forward(self, left_h: Tensor, left_c: Tensor, right_h: Tensor, right_c: Tensor) -> State:
        i, left_f, right_f, o, u = self.gates(torch.cat([left_h, right_h], -1)).chunk(5, -1)
        c = i.sigmoid() * u.tanh() + left_f.sigmoid() * left_c + right_f.sigmoid() * right_c
        return o.sigmoid() * c.tanh(), c


class Cells(nn.Module):
    """The whole model but for the walk over a tree, which is what the contenders differ in."""

    def __init__(self, words: int, embedding: int, hidden: int) -> None:
        super().__init__()
        self.hidden = hidden
        self.leaf = Leaf(words, embedding, hidden)
        self.join = Join(hidden)
        self.classify = nn.Linear(hidden, CLASSES)

    @property
    def device(self) -> torch.device:
        return self.classify.weight.device

    def loss(self, h: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.classify(h), labels, reduction="sum")
