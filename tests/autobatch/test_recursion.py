"""A function that calls itself has each run of its tensor statements recorded as one call."""

import random
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from with_loop import assert_like_loop

import treefold as td

pytestmark = pytest.mark.usefixtures("always_batched")
EMBED, JOIN = nn.Embedding(9, 4).double(), nn.Linear(4, 4).double()
WEIGHTS = [*EMBED.parameters(), *JOIN.parameters()]


def tree(rng, depth=4):
    children = [tree(rng, depth - 1) for _ in range(rng.randint(1, 3) if depth else 0)]
    return rng.randrange(9), children


TREES = [tree(random.Random(seed)) for seed in range(8)]


def size(node):
    return 1 + sum(map(size, node[1]))


def by_map(node):
    x = JOIN(EMBED(torch.tensor(node[0]))).tanh()
    return sum(map(by_map, node[1]), x)


def by_lambda(node):
    x = JOIN(EMBED(torch.tensor(node[0]))).tanh()
    return sum(map(lambda child: by_lambda(child), node[1]), x)  # noqa: C417


def by_fork(node):
    x = JOIN(EMBED(torch.tensor([node[0]]))).tanh()
    return sum(td.fork(by_fork, node[1]), x)


@pytest.mark.parametrize("function", [by_map, by_lambda, by_fork])
def test_at_every_depth_however_it_is_passed_on(function):
    report = assert_like_loop(function, TREES, weights=WEIGHTS)
    nodes = sum(map(size, TREES))
    edges = nodes - len(TREES)  # each of which is an addition
    assert sum(x.rows for x in report.steps) == nodes + edges, report


def test_a_map_that_outlives_its_batch_still_works():
    def lazy(node):
        lazy(node[1][0]) if node[1] else None
        return SimpleNamespace(rest=map(by_map, node[1]))

    model = td.autobatch(lazy, stack=False)
    for _ in range(3):
        found = [list(x.rest) for x in model(TREES)]
    torch.testing.assert_close(found, [list(map(by_map, x[1])) for x in TREES])


def kept(node):
    word = torch.tensor(node[0])
    x = JOIN(EMBED(word)).tanh()
    return sum(map(kept, node[1]), x) * (word + 1) / 9


def written(node):
    word = torch.tensor(node[0])
    x = JOIN(EMBED(word.div_(2, rounding_mode="floor"))).tanh()
    return sum(map(written, node[1]), x)


OTHER_DATA = [1.5, True, [2], [0.5], [1, 2, 3, 4], 2**40, [[3]], 0, -1]


def of_other_data(node):
    x = torch.tensor(OTHER_DATA[node[0]]).div(3).mul(JOIN.bias).tanh()
    return sum(map(of_other_data, node[1]), x)


@pytest.mark.parametrize("function", [kept, written, of_other_data])
def test_the_tensor_that_a_run_makes_acts_as_a_real_one(function):
    assert_like_loop(function, TREES, weights=WEIGHTS)


def test_its_data_is_looked_up_once_and_in_its_turn():
    class Reader:
        def __init__(self):
            self.looks = defaultdict(int)

        def __getitem__(self, word):
            self.looks[word] += 1
            return (word + self.looks[word]) % 9

    def encode(node, reader):
        x = EMBED(torch.tensor(reader[node[0]])).tanh()
        x = JOIN(EMBED(torch.tensor(reader[node[0]]))).mul(x)
        return sum([encode(child, reader) for child in node[1]], x)

    assert_like_loop(lambda x: encode(x, Reader()), TREES, weights=WEIGHTS)
