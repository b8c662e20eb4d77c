"""Train a force field on forces, and then relax molecules with it.

The molecules are random clusters of 3 to 8 atoms, and their true forces come from a Morse
potential. All the code is written for one molecule.
"""

import argparse
import random
from collections.abc import Callable

import torch
from torch import Tensor, nn

import treefold as td

Energy = Callable[[Tensor], Tensor]


def distances(positions: Tensor) -> Tensor:
    first, second = torch.triu_indices(len(positions), len(positions), 1)
    return (positions[first] - positions[second]).norm(dim=1)


def morse(positions: Tensor) -> Tensor:
    return (1 - torch.exp(1 - distances(positions))).square().sum()


class PairEnergy(nn.Module):
    """Gives a molecule's energy as the sum of a learned function of each distance in it."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.centres = nn.Parameter(torch.linspace(0, 4, width))
        self.net = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1))

    def forward(self, positions: Tensor) -> Tensor:
        features = torch.exp(-4 * (distances(positions)[:, None] - self.centres).square())
        return self.net(features).sum()


def forces(energy: Energy, positions: Tensor, create_graph: bool = False) -> Tensor:
    positions = positions.clone().requires_grad_()
    return -torch.autograd.grad(energy(positions), positions, create_graph=create_graph)[0]


def relax(energy: Energy, positions: Tensor) -> Tensor:
    """Move the atoms along their forces until those are small."""
    for _ in range(100):
        push = forces(energy, positions)
        if push.abs().max() < 0.02:
            break
        positions = positions + 0.1 * push
    return positions


def molecules(count: int) -> list[Tensor]:
    return [0.7 * torch.randn(random.randint(3, 8), 3) for _ in range(count)]


def main(steps: int) -> tuple[float, float]:
    """Return the mean true force on an atom of new molecules, before and after they relax."""
    random.seed(0)
    torch.manual_seed(0)
    field = PairEnergy()
    optimiser = torch.optim.Adam(field.parameters(), 0.01)

    def error(positions: Tensor) -> Tensor:
        return (forces(field, positions, True) - forces(morse, positions)).square().mean()

    errors = td.autobatch(error)
    for step in range(steps):
        optimiser.zero_grad()
        (loss := errors(molecules(64)).mean()).backward()
        optimiser.step()
        if step % 50 == 0:
            print(f"step {step}: squared error of the forces {loss.item():.4f}")

    strain = td.autobatch(lambda positions: forces(morse, positions).norm(dim=1).mean())
    start = molecules(64)
    relaxed = td.autobatch(lambda positions: relax(field, positions), stack=False)(start)
    return strain(start).mean().item(), strain(relaxed).mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    before, after = main(parser.parse_args().steps)
    print(f"true force on an atom: {before:.3f} before relaxing, {after:.3f} after")
