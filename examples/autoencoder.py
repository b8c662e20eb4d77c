"""Squeeze a tree, such as ((a c) (b (d a))), into one vector, and grow it back from the top.

The model is a recursive autoencoder, after GRASS (Li et al., 2017). At each node the decoder reads
a score to decide whether to split, so the shape of its work is unknown until it runs. Reading the
score pauses that branch, and treefold computes a level of all the trees at once.
"""

import random
import statistics
import time
from collections import Counter
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from common import fit, in_batches, start
from torch import Tensor, nn

import treefold as td

BATCH_SIZE = 64
LETTERS = "abcd"
MIN_LEAVES, MAX_LEAVES = 4, 8

Tree = str | tuple["Tree", "Tree"]


def generate(rng: random.Random, leaves: int) -> Tree:
    if leaves == 1:
        return rng.choice(LETTERS)
    left = rng.randrange(1, leaves)
    return generate(rng, left), generate(rng, leaves - left)


def dataset(rng: random.Random, train: int, held_out: int) -> tuple[list[Tree], list[Tree]]:
    """Trees to train on, and others that are not among them."""
    trees: dict[Tree, None] = {}  # a set would be in another order on every run
    while len(trees) < train + held_out:
        trees[generate(rng, rng.randint(MIN_LEAVES, MAX_LEAVES))] = None
    # Small trees run out, so without a shuffle the last ones would be larger than the first.
    shuffled = rng.sample(list(trees), len(trees))
    return shuffled[:train], shuffled[train:]


def show(tree: Tree) -> str:
    return tree if isinstance(tree, str) else f"({show(tree[0])} {show(tree[1])})"


def shape(tree: Tree) -> Tree:
    return "." if isinstance(tree, str) else (shape(tree[0]), shape(tree[1]))


class Autoencoder(nn.Module):
    def __init__(self, width: int = 96) -> None:
        super().__init__()
        self.embed = td.batched(nn.Embedding(len(LETTERS), width))
        self.up = nn.Sequential(nn.Linear(2 * width, width), nn.LayerNorm(width))
        self.down = nn.Linear(width, 2 * width)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU())
        self.split_score, self.letter_scores = nn.Linear(width, 1), nn.Linear(width, len(LETTERS))

    @td.batched
    def merge(self, left: Tensor, right: Tensor) -> Tensor:
        return self.up(torch.cat([left, right], dim=1))

    @td.batched
    def split(self, code: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(self.norm, self.down(code).chunk(2, dim=1)))

    @td.batched
    def judge(self, code: Tensor) -> tuple[Tensor, Tensor]:
        """A score that is positive if the node should split, and one for each letter if not."""
        hidden = self.head(code)
        return self.split_score(hidden).squeeze(1), self.letter_scores(hidden)

    @td.batched
    def loss(self, code: Tensor, letter: Tensor) -> Tensor:
        """`letter` is -1 at a node that splits."""
        score, letters = self.judge(code)
        splits = F.binary_cross_entropy_with_logits(score, (letter < 0).to(score), reduction="none")
        return splits + F.cross_entropy(letters, letter, ignore_index=-1, reduction="none")

    def encode(self, tree: Tree) -> Tensor:
        if isinstance(tree, str):
            return self.embed(LETTERS.index(tree))
        return self.merge(*map(self.encode, tree))

    def decode(self, code: Tensor, depth: int = 1) -> Tree:
        score, letters = self.judge(code)
        # An untrained decoder might split for ever.
        if depth < MAX_LEAVES and score.item() > 0:
            # In a plain loop, the right child would wait until the whole left subtree was done.
            left, right = td.fork(lambda child: self.decode(child, depth + 1), self.split(code))
            return left, right
        return LETTERS[letters.argmax()]

    def reconstruct(self, tree: Tree) -> Tree:
        return self.decode(self.encode(tree))

    def forward(self, tree: Tree) -> list[Tensor]:
        """The loss at every node. In training the decoder follows the true shape."""

        def losses(code: Tensor, node: Tree) -> list[Tensor]:
            if isinstance(node, str):
                return [self.loss(code, LETTERS.index(node))]
            left, right = map(losses, self.split(code), node)
            return [self.loss(code, -1), *left, *right]

        return losses(self.encode(tree), tree)


def compare(trees: Sequence[Tree], copies: Sequence[Tree]) -> str:
    pairs = list(zip(trees, copies, strict=True))
    shapes = statistics.mean(shape(tree) == shape(copy) for tree, copy in pairs)
    exact = statistics.mean(tree == copy for tree, copy in pairs)
    return f"{shapes:.1%} of the right shape, {exact:.1%} exact"


def main(argv: Sequence[str] | None = None) -> None:
    args = start(
        __doc__, argv, train=(64_000, "trees to train on"), held_out=(500, "trees to test on")
    )
    began = time.perf_counter()
    training, held_out = dataset(random.Random(args.seed), args.train, args.held_out)
    shapes = Counter(map(shape, held_out))
    guess = max(held_out, key=lambda tree: shapes[shape(tree)])
    print(f"{len(training):,} trees to train on, {len(held_out):,} others held out")
    print(f"best constant guess: {compare(held_out, [guess] * len(held_out))}", flush=True)

    model = td.autobatch(Autoencoder())
    reconstruct = td.autobatch(model.module.reconstruct, stack=False)  # trees do not stack

    def loss(batch: list[Tree]) -> Tensor:
        return model(batch).values.mean()

    batches = in_batches(training, BATCH_SIZE)
    for step in fit(model, loss, batches, len(batches), rate=0.005, report_every=200):
        with torch.no_grad():
            copies = reconstruct(held_out)
        seconds = time.perf_counter() - began
        print(f"step {step}: {compare(held_out, copies)} at {seconds:.0f} s", flush=True)

    for tree, copy in zip(held_out[:3], copies, strict=False):
        print(f"{show(tree)} comes back as {show(copy)}")


if __name__ == "__main__":
    main()
