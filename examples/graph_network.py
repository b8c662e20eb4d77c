"""Find how far each node of a random graph is from a marked one, with a model for one graph.

The edges index that graph's own nodes. There is no batch vector, and no index is ever shifted.
"""

import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from common import fit, in_batches, start
from torch import Tensor, nn

import treefold as td

BATCH_SIZE = 32
FAR = 4  # this distance also stands for all longer ones, and for none


class Graph(NamedTuple):
    marked: Tensor  # [nodes], 1 at one node
    edges: Tensor  # [2, edges], each in both directions


def generate(rng: random.Random) -> Graph:
    nodes = rng.randint(5, 30)
    pairs = torch.tensor([rng.sample(range(nodes), 2) for _ in range(nodes + nodes // 4)]).T
    marked = F.one_hot(torch.tensor(rng.randrange(nodes)), nodes)
    return Graph(marked, torch.cat([pairs, pairs.flip(0)], 1))


def distances(graph: Graph) -> Tensor:
    found, (source, target) = FAR * (1 - graph.marked), graph.edges
    for _ in range(FAR):
        found = found.scatter_reduce(0, target, found[source] + 1, "amin")
    return found


class Network(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(2, width), nn.Linear(width, FAR + 1)
        self.message, self.update = nn.Linear(width, width), nn.GRUCell(width, width)

    def forward(self, graph: Graph) -> Tensor:
        """A score for each node and distance."""
        h, (source, target) = self.embed(graph.marked), graph.edges
        for _ in range(FAR):
            received = torch.zeros_like(h).index_add(0, target, self.message(h)[source].relu())
            h = self.update(received, h)
        scores: Tensor = td.ragged(self.head(h))
        return scores


def main(argv: Sequence[str] | None = None) -> None:
    args = start(
        __doc__, argv, train=(6400, "graphs to train on"), held_out=(300, "graphs to test on")
    )
    rng = random.Random(args.seed)
    train, held_out = ([generate(rng) for _ in range(n)] for n in (args.train, args.held_out))
    model, solve = td.autobatch(Network()), td.autobatch(lambda x: td.ragged(distances(x)))
    truth = solve(held_out).values
    print(f"the most common distance: accuracy {truth.bincount().max() / len(truth):.1%}")

    def loss(batch: list[Graph]) -> Tensor:
        return F.cross_entropy(model(batch).values, solve(batch).values)

    batches = in_batches(train, BATCH_SIZE)
    for step in fit(model, loss, batches, len(batches), 0.01, report_every=50):
        with torch.no_grad():
            right = model(held_out).values.argmax(1) == truth
        print(f"step {step}: accuracy {right.float().mean():.1%}")


if __name__ == "__main__":
    main()
