"""Random programs whose examples share state, seed generators and change their arguments.

An example is a list of steps, each of which takes the running value and gives the next. A `World`
interprets it, through treefold or through `Plain`. Each program draws only a few kinds of step, so
that some leave the shared state alone, and must stay batched beside those that do not.
"""

import random
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 3


class Plain:
    """The oracle: the markers, one call at a time."""

    traced = staticmethod(lambda function: function)
    batched = staticmethod(lambda function: lambda x: function(x[None])[0])


class Environment:
    __slots__ = ("position", "visits")

    def __init__(self):
        self.position, self.visits = 0, np.zeros(4)

    def step(self, action):
        self.position = (self.position + action + 1) % 4
        self.visits[self.position] += 1
        return float(self.visits[self.position])


@dataclass
class Example:
    start: torch.Tensor
    steps: list
    environment: Environment
    """Several examples may have the same one."""
    cache: list = field(default_factory=list)
    notes: dict = field(default_factory=dict)
    total: torch.Tensor = field(default_factory=lambda: torch.zeros(WIDTH).double())


class World(nn.Module):
    """Worlds with one seed have the same weights, whichever library runs them."""

    def __init__(self, library, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.layer, self.other = nn.Linear(WIDTH, WIDTH).double(), nn.Linear(WIDTH, WIDTH).double()
        self.table, self.norm = nn.Embedding(4, WIDTH).double(), nn.BatchNorm1d(1).double()
        self.register_buffer("gain", torch.ones(WIDTH).double())
        self.temperature, self.enabled, self.calls, self.last = 1.0, True, 0, None
        self.log, self.counts, self.memo = [], np.ones(WIDTH), {}
        self.scores = dict.fromkeys(range(500), 0.5)
        self.environment, self.generator = Environment(), random.Random(seed)
        self.marked = {
            (marker, name): getattr(library, marker)(getattr(self, name))
            for marker in ("batched", "traced")
            for name in ("cell", "counting", "leaving", "pooling")
        }
        self.attend = library.traced(self.attending)

    def cell(self, x):
        h = self.layer(x) * self.gain * torch.tensor(self.counts / self.counts.sum())
        h = h + self.other(x) * self.scores[7] if self.enabled else h
        return (h / self.temperature * (2 if self.layer.training else 1)).tanh()

    def counting(self, x):
        self.calls += 1
        return x * (1 + self.calls % 3 / 4)

    def leaving(self, x):
        self.last = self.other(x).square().mean()
        return x.sin()

    def pooling(self, x):
        return x / len(x) ** 0.5

    def attending(self, x, cache):
        cache.append(self.layer(x))
        return torch.stack(cache).mean(0)

    def state(self):
        last = None if self.last is None else self.last.detach()
        numbers = self.temperature, self.calls, self.scores, self.memo, self.counts
        flags = self.enabled, self.layer.training, len(self.layer._forward_hooks)
        return *numbers, *flags, last, self.log, self.environment.visits, self.state_dict()


def read(h):
    return int(h.argmax())


def call(world, name, marker, h):
    return world.marked[marker, name](h) if marker else getattr(world, name)(h)


HARMLESS, SHARING = [], []


def step(kind):
    return lambda function: kind.append(function) or function


@step(HARMLESS)
def cell(world, example, h, number, marker):
    return call(world, "cell", marker, h)


@step(HARMLESS)
def branch(world, example, h, number, marker):
    return world.other(h).tanh() if read(h) == number % WIDTH else h


@step(HARMLESS)
def look(world, example, h, number, marker):
    return h + (len(world.log) + world.calls + world.environment.position + world.scores[7]) / 10


@step(HARMLESS)
def own_notes(world, example, h, number, marker):
    example.notes[number] = example.notes.get(number, 0) + 1 + read(h)
    return h * (1 + example.notes[number] / 10)


@step(HARMLESS)
def own_cache(world, example, h, number, marker):
    return world.attend(h, example.cache)


@step(HARMLESS)
def own_tensor(world, example, h, number, marker):
    example.total.add_(number)
    return h + example.total / 10


@step(SHARING)
def given_environment(world, example, h, number, marker):
    return h + example.environment.step(read(h)) / 10


@step(SHARING)
def one_environment(world, example, h, number, marker):
    return h + world.environment.step(read(h)) / 10


@step(SHARING)
def log(world, example, h, number, marker):
    world.log.append(read(h) if number % 2 else number)
    return h


@step(SHARING)
def anneal(world, example, h, number, marker):
    world.temperature = 1 + number / 4
    return h


@step(SHARING)
def count_class(world, example, h, number, marker):
    world.counts[number % WIDTH] += 1
    return h


@step(SHARING)
def score(world, example, h, number, marker):
    world.scores[7] = number / 4
    return h


@step(SHARING)
def memoise(world, example, h, number, marker):
    if number not in world.memo:
        world.memo[number] = len(world.memo)
    return h + world.memo[number] / 10


@step(SHARING)
def rescale(world, example, h, number, marker):
    world.gain = torch.full((WIDTH,), 1 + number / 8).double()
    return h


@step(SHARING)
def switch_off(world, example, h, number, marker):
    world.enabled = False
    h = branch(world, example, h, number, marker) if number % 2 else h
    h = call(world, "cell", marker, h)
    world.enabled = True
    return h


@step(SHARING)
def evaluate(world, example, h, number, marker):
    world.layer.eval()
    h = call(world, "cell", marker, branch(world, example, h, number, marker))
    world.layer.train()
    return h


@step(SHARING)
def hook(world, example, h, number, marker):
    seen = []
    with world.layer.register_forward_hook(lambda _, args, y: seen.append(y) or y * 2):
        h = branch(world, example, call(world, "cell", marker, h), number, marker)
    return h + sum(seen).flatten()


@step(SHARING)
def count_calls(world, example, h, number, marker):
    return call(world, "counting", marker, h)


@step(SHARING)
def leave_behind(world, example, h, number, marker):
    h = branch(world, example, call(world, "leaving", marker, h), number, marker)
    return h + world.last


@step(SHARING)
def pool(world, example, h, number, marker):
    return call(world, "pooling", marker, h)


@step(SHARING)
def normalise(world, example, h, number, marker):
    return world.norm(h[None, None]).flatten() + branch(world, example, h, number, marker)


@step(SHARING)
def seed_torch(world, example, h, number, marker):
    with torch.random.fork_rng() if number % 2 else nullcontext():
        torch.manual_seed(number)
        return F.dropout(branch(world, example, h, number, marker), 0.3) + h


@step(SHARING)
def seed_others(world, example, h, number, marker):
    np.random.seed(number), random.seed(number), world.generator.seed(number)
    h = branch(world, example, h, number, marker)
    return h + np.random.rand() + random.random() + world.generator.random()


@step(SHARING)
def catch(world, example, h, number, marker):
    try:
        return h + world.table(h.argmax() + number % 3)
    except IndexError:
        return -h


def interpreter(steps):
    """A world whose code leads to just these steps, as a program that was written out would."""

    class Program(World):
        def forward(self, example):
            h = self.layer(example.start)
            for place, number, marker in example.steps:
                h = steps[place](self, example, h, number, marker)
            return h

    return Program


def draw(seed):
    """A class of world, and a function that makes a batch of examples anew by its number."""
    rng = random.Random(seed)
    steps = rng.sample(HARMLESS, rng.randint(2, 4)) + rng.sample(
        SHARING, rng.choice([0, 1, 1, 2, 3])
    )
    weights = [1 if x in HARMLESS else rng.choice([0.1, 0.5, 2]) for x in steps]

    def batch(number):
        own, pair = random.Random(f"{seed} {number}"), [Environment(), Environment()]
        return [
            Example(
                torch.tensor([own.gauss(0, 1) for _ in range(WIDTH)], dtype=torch.float64),
                [
                    (place, own.randrange(5), own.choice([None, "batched", "traced"]))
                    for place in own.choices(range(len(steps)), weights, k=own.randint(0, 6))
                ],
                own.choice([*pair, Environment(), Environment()]),
            )
            for _ in range(own.randint(1, 7))
        ]

    return interpreter(steps), batch
