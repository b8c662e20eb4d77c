"""A small tree model, and comparisons with running it one example at a time."""

import queue

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import treefold as td

TREES = [((1, 2), (3, (4, 1))), 5, (0, (6, 7)), (2, 2)]


def skip_on_older_torch(is_needed=True):
    """Skip what is left of a test. Before the pinned torch, fewer operators take symbolic sizes."""
    if is_needed and torch.__version__ < "2.13":
        pytest.skip("an older torch cannot trace this")


class Join(nn.Module):
    def __init__(self, cell=None):
        super().__init__()
        self.cell = cell or nn.Sequential(nn.Linear(8, 4), nn.Tanh())

    def forward(self, left, right):
        return self.cell(torch.cat([left, right], -1))


class Encoder(nn.Module):
    def __init__(self, cell=None, mark=td.batched, **embedding):
        super().__init__()
        self.leaf = mark(nn.Embedding(10, 4, **embedding))
        self.join = mark(Join(cell))

    def forward(self, tree):
        if isinstance(tree, tuple):
            return self.join(self(tree[0]), self(tree[1]))
        return self.leaf(tree)


class Outside(list, queue.Queue):
    """A list for a test's own notes. As a queue, it does not count as state of the model's."""


def loop(function, examples=TREES):
    return torch.stack([function(example) for example in examples])


def loss(result):
    """Unequal weights expose a gradient sent to the wrong row; a plain sum can hide it."""
    return (result * torch.arange(result.numel()).cos().view_as(result).to(result)).sum()


def gradients(result, weights, **options):
    weights = [x for x in weights if x.requires_grad]
    found = torch.autograd.grad(loss(result), weights, allow_unused=True, **options)
    return [x if x is None else x.to_dense() for x in found]


def assert_same(actual, expected, weights, **tolerance):
    weights = list(weights)
    assert_close(actual, expected, **tolerance)
    assert_close(gradients(actual, weights), gradients(expected, weights), **tolerance)


def assert_like_loop(module, examples=TREES, **tolerance):
    actual = td.autobatch(module)(examples)
    assert_same(actual, loop(module, examples), module.parameters(), **tolerance)


def steps(model, *args, **kwargs):
    return [(step.op, step.rows) for step in td.explain(model, *args, **kwargs).steps]
