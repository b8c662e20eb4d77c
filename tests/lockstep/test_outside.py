"""NumPy and environments run for real in lockstep, and are undone if the batch is given up."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import treefold as td
from treefold._tuning import thresholds

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("always_batched")]
torch.manual_seed(0)
POLICY = nn.Linear(4, 4)


class Corridor:
    def __init__(self, length):
        self.length, self.actions = length, []

    def step(self, action):
        self.actions.append(action)
        return np.full(4, action / 4, np.float32), len(self.actions) >= self.length


def episode(corridor):
    h, is_over = torch.ones(4), False
    while not is_over:
        seen, is_over = corridor.step(POLICY(h).argmax().item())
        h = POLICY(h + torch.from_numpy(seen)).tanh()
    return h


@pytest.fixture(autouse=True)
def in_lockstep(monkeypatch):
    monkeypatch.setattr(thresholds, "is_lockstep_first", True)
    monkeypatch.setattr(thresholds, "lockstep_dearness", math.inf)


def assert_plays_like_loop(example):
    found = []
    for run in (lambda xs: torch.stack([*map(example, xs)]), td.autobatch(example)):
        corridors = list(map(Corridor, [3, 1, 5, 2]))
        result = run(corridors)
        slope = torch.autograd.grad(result.sum(), POLICY.weight)
        found.append((result, slope, [x.actions for x in corridors]))
    assert_close(*found)


def test_each_example_steps_its_own_environment(counts):
    assert_plays_like_loop(episode)
    assert counts.lockstep_batches == 1


def test_no_step_is_taken_twice_when_lockstep_is_given_up(counts):
    def example(corridor):
        h = episode(corridor)
        corridor.length = 0  # to assign to its own object's attribute is an obstacle
        return h

    assert_plays_like_loop(example)
    assert counts.lockstep_batches == 0


def test_a_weight_that_only_an_ignored_example_uses_gets_no_gradient(counts):
    def example(corridor):
        h = episode(corridor)
        return rare(h) if corridor.length > 4 else h

    rare = nn.Linear(4, 4)
    results = td.autobatch(example, stack=False)(list(map(Corridor, [3, 1, 5])))
    assert torch.autograd.grad(sum(results[:2]).sum(), rare.weight, allow_unused=True) == (None,)
    assert (counts.lockstep_batches, counts.replays) == (1, 1)


def test_a_cell_that_is_written_in_line_is_one_call_for_each_node():
    def encode(tree):
        if isinstance(tree, torch.Tensor):
            return tree
        left, right = encode(tree[0]), encode(tree[1])
        gate = POLICY(left + right).sigmoid()
        mixed = gate * left + (1 - gate) * right
        return POLICY(mixed).tanh()

    def grow(leaves):
        cut = int(torch.randint(1, max(leaves, 2), ()))
        return torch.randn(4) if leaves == 1 else (grow(cut), grow(leaves - cut))

    model, trees = td.autobatch(encode), [grow(n) for n in range(8, 24)]
    for _ in range(3):
        assert_close(model(trees), torch.stack([*map(encode, trees)]))
    assert sum(x.rows for x in td.explain(model, trees).steps) == sum(range(7, 23))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.float64])
def test_a_leaf_may_name_its_tensors_dtype_and_device(dtype):
    def encode(tree, device="cpu"):
        if isinstance(tree, int):
            word = torch.tensor([tree], dtype=dtype, device=device)
            return POLICY.weight[0] * (word * word) + word.itemsize
        return encode(tree[0]) * encode(tree[1])

    model, trees = td.autobatch(encode), [(n, (2**16, 1)) for n in range(200)]
    for _ in range(2):
        assert_close(model(trees), torch.stack([*map(encode, trees)]))


def test_a_solver_without_weights_runs_in_lockstep(counts, monkeypatch):
    monkeypatch.setattr("treefold._tuning.thresholds.is_lockstep_first", False)

    def relax(x):
        while True:
            force = x + (x[:, None] - x).tanh().mean(1)
            if force.abs().max() < 0.01:
                return x.sum()
            x = x - 0.2 * force

    model, batch = td.autobatch(relax), [torch.randn(4 + n % 8, 3).double() for n in range(64)]
    for _ in range(3):
        assert_close(model(batch), torch.stack([*map(relax, batch)]))
    assert counts.lockstep_batches == 2


def reads(ids):
    return POLICY(POLICY.weight[ids]).sum(0) * len(ids)


def joins_the_lists(ids):
    return POLICY(POLICY.weight[ids + ids[:1]]).sum(0) + POLICY.weight[ids].sum(0)


def asks_for_its_type(ids):
    return POLICY(POLICY.weight[ids]).sum(0) * (type(ids) is list)


@pytest.mark.parametrize("example", [reads, joins_the_lists, asks_for_its_type])
def test_lists_of_many_lengths_as_indices(example, counts, always_batched):
    model, batch = td.autobatch(example), [[i % 7 - 3 for i in range(n)] for n in range(32)]
    for _ in range(3):
        assert_close(model(batch), torch.stack([*map(example, batch)]))
    assert counts.lockstep_batches or example is not reads
