"""Add the two marked numbers in a long sequence, with feed-forward attention and no recurrence.

The model and the task are after Raffel and Ellis (2015). Each element gets a score, and the scores'
softmax weights an average. Several steps read the same values, so a pipe will not do and the block
is wired as a Composition. The baseline is the same network with a plain average.
"""

import random
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from common import fit, start
from torch import Tensor, nn

import treefold as td

BATCH_SIZE = 32
HELD_OUT = 1000
WIDTH = 32

Marked = list[tuple[float, bool]]


def generate(rng: random.Random) -> Marked:
    length = rng.randint(5, 50)
    marked = rng.sample(range(length), 2)
    return [(rng.uniform(-1, 1), i in marked) for i in range(length)]


def totals(batch: Sequence[Marked]) -> Tensor:
    return torch.tensor([[sum(x for x, marked in sequence if marked)] for sequence in batch])


def attention(score: nn.Module) -> td.Block:
    """From a sequence of vectors to their weighted average. `score` gives a vector of one."""
    block = td.Composition()
    with block.scope():
        scores = td.Map(score).reads(block.input)
        # Taking the highest score off them all leaves the softmax as it is, and avoids overflow.
        highest = (td.Max() >> td.Broadcast()).reads(scores)
        weights = td.ZipWith(td.Function(lambda x, top: (x - top).exp())).reads(scores, highest)
        weighted = td.ZipWith(td.Function(torch.mul)).reads(weights, block.input)
        average = td.Function(torch.div).reads(td.Sum().reads(weighted), td.Sum().reads(weights))
        block.output.reads(average)
    return block


def adder(pool: td.Block) -> nn.Module:
    element = td.Vector(2) >> nn.Sequential(nn.Linear(2, WIDTH), nn.LeakyReLU())
    head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LeakyReLU(), nn.Linear(WIDTH, 1))
    return td.Compiler.create(td.Map(element) >> pool >> head)


def train(model: nn.Module, steps: int, rng: random.Random) -> None:
    def loss(batch: list[Marked]) -> Tensor:
        return F.mse_loss(model(batch), totals(batch))

    batches = ([generate(rng) for _ in range(BATCH_SIZE)] for _ in range(steps))
    list(fit(model, loss, batches, steps, rate=0.02, report_every=steps))


def main(argv: Sequence[str] | None = None) -> None:
    args = start(__doc__, argv, steps=(500, "batches to train each model on"))
    rng = random.Random(args.seed)
    held_out = [generate(rng) for _ in range(HELD_OUT)]
    truth = totals(held_out)
    print(f"{HELD_OUT:,} sequences held out\nalways 0: mean error {truth.abs().mean():.4f}")
    for name, pool in [("plain average", td.Mean()), ("attention", attention(nn.Linear(WIDTH, 1)))]:
        model = adder(pool)
        train(model, args.steps, rng)
        with torch.no_grad():
            error = F.l1_loss(model(held_out), truth)
        print(f"{name}: held-out mean error {error:.4f}", flush=True)


if __name__ == "__main__":
    main()
