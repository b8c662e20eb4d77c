"""Count the nitrogen-oxygen pairs that are two bonds apart, in random molecule-like graphs.

The model is made of weave modules, loosely after Kearnes et al. (2016) and unrelated to td.Weave.
It keeps a vector for every atom and for every pair of atoms, and a module updates each kind from
both. It is only told which atoms are bonded, so it has to find longer paths for itself.
"""

import itertools
import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from common import fit, start
from torch import Tensor, nn

import treefold as td

BATCH_SIZE = 16
HELD_OUT = 500
VALENCE = {"C": 4, "N": 3, "O": 2}


class Molecule(NamedTuple):
    atoms: list[str]
    bonded: list[list[bool]]


def generate(rng: random.Random) -> Molecule:
    """A tree and one more bond, which closes a ring unless it is there already."""
    atoms = rng.choices([*VALENCE], k=rng.randint(4, 9))
    bonded = [[False] * len(atoms) for _ in atoms]

    def with_room(count: int) -> list[int]:
        return [i for i in range(count) if sum(bonded[i]) < VALENCE[atoms[i]]]

    for i in range(1, len(atoms)):
        j = rng.choice(with_room(i))
        bonded[i][j] = bonded[j][i] = True
    i, j = rng.sample(with_room(len(atoms)), 2)
    bonded[i][j] = bonded[j][i] = True
    return Molecule(atoms, bonded)


def count_pairs(molecule: Molecule) -> float:
    """How many pairs of an N and an O share a neighbour."""
    found = sum(
        (a, b) == ("N", "O") and any(x and y for x, y in zip(near_a, near_b, strict=True))
        for (a, near_a), (b, near_b) in itertools.permutations(zip(*molecule, strict=True), 2)
    )
    return float(found)


class PairUpdate(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.ends, self.gate = nn.Linear(2 * width, width), nn.Linear(width, width, bias=False)

    def forward(self, a: Tensor, b: Tensor, pair: Tensor) -> Tensor:
        # Both orders, so that (a, b) and (b, a) stay one pair.
        ends = self.ends(torch.cat([a, b], 1)).relu() + self.ends(torch.cat([b, a], 1)).relu()
        # A product keeps pairs without a bond at zero, or they would drown the few with one.
        return ends * self.gate(pair)


def weave(width: int) -> td.Block:
    """From (atoms, pairs) to new ones. The pairs are a sequence of rows, with one for each atom."""
    row = td.Composition()  # from (an atom, every atom, its pairs) to its new pairs
    with row.scope():
        atom = td.Broadcast().reads(row.input[0])
        row.output.reads(td.ZipWith(PairUpdate(width)).reads(atom, row.input[1], row.input[2]))

    module = td.Composition()
    with module.scope():
        atoms, pairs = module.input[0], module.input[1]
        new_pairs = td.ZipWith(row).reads(atoms, td.Broadcast().reads(atoms), pairs)
        # With the new pairs, not the old, an atom hears of its neighbours a module sooner.
        messages = td.Map(td.Sum()).reads(new_pairs)
        update = td.Concat() >> nn.Linear(2 * width, width) >> nn.ReLU()
        module.output.reads(td.ZipWith(update).reads(atoms, messages), new_pairs)
    return module


def counter(width: int = 32) -> nn.Module:
    element = td.InputTransform([*VALENCE].index) >> td.Scalar("int64")
    atoms = td.Map(element >> nn.Embedding(len(VALENCE), width))
    pairs = td.Map(td.Map(td.Scalar("int64") >> nn.Embedding(2, width, padding_idx=0)))
    head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))
    woven = td.Record((atoms, pairs)) >> weave(width) >> weave(width)
    return td.Compiler.create(woven >> td.GetItem(0) >> td.Map(head) >> td.Sum())


def main(argv: Sequence[str] | None = None) -> None:
    args = start(__doc__, argv, steps=(800, "batches to train on"))
    rng = random.Random(args.seed)
    held_out = [generate(rng) for _ in range(HELD_OUT)]
    truth = torch.tensor([[count_pairs(x)] for x in held_out])
    # Small molecules recur, so keep those that are held out from being trained on.
    unseen = {repr(x) for x in held_out}
    training = (x for x in map(generate, itertools.repeat(rng)) if repr(x) not in unseen)
    possible = torch.tensor([[x.atoms.count("N") * x.atoms.count("O"), 1.0] for x in held_out])
    line = possible @ torch.linalg.lstsq(possible, truth).solution
    print(f"{HELD_OUT} molecules held out, with {truth.mean():.2f} such pairs on average")
    print(f"a line through N times O, blind to bonds: mean error {F.l1_loss(line, truth):.3f}")

    model = counter()

    def loss(batch: list[Molecule]) -> torch.Tensor:
        return F.mse_loss(model(batch), torch.tensor([[count_pairs(x)] for x in batch]))

    batches = (list(itertools.islice(training, BATCH_SIZE)) for _ in range(args.steps))
    for step in fit(model, loss, batches, args.steps, rate=0.005, report_every=250):
        with torch.no_grad():
            error = F.l1_loss(model(held_out), truth)
        print(f"step {step}: held-out mean error {error:.3f}", flush=True)


if __name__ == "__main__":
    main()
