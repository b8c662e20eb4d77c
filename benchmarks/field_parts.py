"""What the programs of several fields share: a way to draw sizes, and a small network."""

import random
from itertools import pairwise

from torch import nn


def draw_sizes(low: int, high: int, count: int) -> list[int]:
    return [random.randint(low, high) for _ in range(count)]


def mlp(*widths: int, activation: type[nn.Module] = nn.Tanh) -> nn.Sequential:
    """Build linear layers of these widths, with an activation between each and the next."""
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])
