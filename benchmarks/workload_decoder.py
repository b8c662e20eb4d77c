"""A top-down decoder that grows a binary tree from a code, splitting where a score is positive."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from harness import Batch, Contender, torch_contender
from torch import Tensor, nn

import treefold as td

State = tuple[Tensor, Tensor]

CODES = 10_000


class Split(nn.Module):
    """An LSTM step without input, from a parent's state to those of its two children."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.gates = nn.Linear(hidden, 8 * hidden)
        # The default weights forget the code in a few levels, so all trees would have one shape.
        nn.init.normal_(self.gates.weight, std=4 / hidden**0.5)

    def forward(self, h: Tensor, c: Tensor) -> tuple[State, State]:
        gates = self.gates(h).chunk(8, 1)
        return self.child(c, *gates[:4]), self.child(c, *gates[4:])

    @staticmethod
    def child(c: Tensor, i: Tensor, f: Tensor, o: Tensor, u: Tensor) -> State:
        c = f.sigmoid() * c + i.sigmoid() * u.tanh()
        return o.sigmoid() * c.tanh(), c


class Score(nn.Module):
    """Falls with depth, so that untrained weights give finite trees, of about 30 nodes."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.linear = nn.Linear(hidden, 1, bias=False)

    def forward(self, h: Tensor, depth: Tensor | int) -> Tensor:
        return self.linear(h).squeeze(1) + 0.08 * (3.25 - depth)


class Cells(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(CODES, 2 * hidden, sparse=True)
        self.split, self.score = Split(hidden), Score(hidden)

    def start(self, code: Tensor) -> State:
        h, c = self.embed(code).chunk(2, 1)
        return h.tanh() / 2, c


class Decoder(nn.Module):
    """One code to the score of each node. By default this is plain recursion in plain PyTorch."""

    def __init__(
        self, cells: Cells, mark: Callable[..., Any] = lambda f: f, each: Callable[..., Any] = map
    ) -> None:
        super().__init__()
        self.cells, self.each = cells, each
        self.start, self.split, self.score = map(mark, (cells.start, cells.split, cells.score))

    def forward(self, code: Tensor | int) -> list[Tensor]:
        return self.grow(*self.start(code), depth=0)

    def grow(self, h: Tensor, c: Tensor, depth: int) -> list[Tensor]:
        score = self.score(h, depth)
        if score > 0:
            left, right = self.each(lambda state: self.grow(*state, depth + 1), self.split(h, c))
            return [score, *left, *right]
        return [score]


def loop(cells: Cells) -> Contender:
    decoder = Decoder(cells)

    def loss(codes: Batch) -> Tensor:
        return F.softplus(torch.cat([score for code in codes for score in decoder(code)])).sum()

    return torch_contender(cells, loss, prepare=lambda code: torch.tensor([code]))


def treefold(cells: Cells, each: Callable[..., Any]) -> Contender:
    model = td.autobatch(Decoder(cells, td.batched, each))
    return torch_contender(cells, lambda codes: F.softplus(model(codes).values).sum())


def contenders(cells: Cells) -> dict[str, Contender]:
    return {
        "loop": loop(cells),
        "marked": treefold(cells, map),
        "marked, with td.fork": treefold(cells, td.fork),
    }


@torch.no_grad()
def count_nodes(cells: Cells, code: int) -> int:
    return len(Decoder(cells)(torch.tensor([code])))
