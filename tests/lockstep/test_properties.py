"""Random programs with loops and branches agree with a loop, in values, gradients and effects."""

import random
import warnings
from functools import partial

import pytest
import torch
from source_programs import World, examples, program
from torch.testing import assert_close
from with_loop import tensors_in

import treefold as td
from treefold._tuning import thresholds

pytestmark = pytest.mark.filterwarnings("ignore")


class ChaosWarning(Warning):
    """A program could not be judged."""


def outcome(run, batch, weights, shared, grad):
    """The loss ignores the first example, and the second one's data needs a gradient."""
    matrices = [x.clone().requires_grad_(grad and i == 1) for i, x in enumerate(batch[0])]
    worlds = list(map(World, batch[3]))
    shared.clear()
    with torch.set_grad_enabled(grad):
        results = run(matrices, *batch[1:3], worlds)
    losses = [(x * i).sin().sum() for i, x in enumerate(tensors_in(results[1:]), 1)]
    inputs, has_loss = [*weights, matrices[1]], grad and any(x.requires_grad for x in losses)
    gradients = has_loss and torch.autograd.grad(sum(losses), inputs, allow_unused=True)
    return results, gradients, matrices, shared.contents(), [(x.state, x.steps) for x in worlds]


def assert_agree(found, expected, loop, batch):
    """Compare with the loop, unless it magnifies rounding so much that it disagrees with itself."""
    agree = partial(assert_close, rtol=1e-6, atol=1e-7, equal_nan=True)
    try:
        agree(found, expected)
    except AssertionError:
        nudged = [
            loop([[x * (1 + i * 4e-16) for x in batch[0]], *batch[1:]]) for i in (-2, -1, 1, 2)
        ]
        pairs = [x for y in nudged for x in zip(tensors_in(y), tensors_in(expected), strict=False)]
        if all(x.shape == y.shape and x.allclose(y, 1e-7, 1e-8, True) for x, y in pairs):
            raise
        warnings.warn("the program is chaotic", ChaosWarning, stacklevel=1)


def check(seed, folder):
    rng, (example, weights, shared) = random.Random(seed), program(seed, folder)
    model = td.autobatch(example, stack=False)
    modes = [seed % 5 > 0] if thresholds.is_lockstep_first else [True, True, seed % 32 == 0]
    for grad in modes:
        batch, given = examples(rng), {"weights": weights, "shared": shared, "grad": grad}
        loop = partial(outcome, lambda *x: list(map(example, *x)), **given)
        try:
            expected = loop(batch)
        except RuntimeError:  # a write in place has spoiled what backward needs
            continue
        assert_agree(outcome(model, batch, **given), expected, loop, batch)


@torch.no_grad()
def check_stream(seed, folder):
    (example, _, shared), batch = program(seed, folder), examples(random.Random(seed), 9)

    def streamed(run, batch):
        items = [(x.clone(), k, t, World(place)) for x, k, t, place in zip(*batch, strict=True)]
        shared.clear()
        results = list(run(lambda item: example(*item), items))
        return results, shared.contents(), [(x[0], x[3].state) for x in items]

    loop = partial(streamed, map)
    found = streamed(lambda f, items: td.autobatch(f).stream(items, max_examples=4), batch)
    assert_agree(found, loop(batch), loop, batch)


@pytest.mark.parametrize("first", range(100, 124, 8))
def test_nor_in_a_stream(first, tmp_path, counts, monkeypatch):
    monkeypatch.setattr(thresholds, "is_lockstep_first", True)
    for seed in range(first, first + 8):
        check_stream(seed, tmp_path)
    assert counts.lockstep_rounds >= 4


def test_a_model_that_chooses_its_own_way_agrees_with_the_loop(tmp_path, counts, monkeypatch):
    monkeypatch.setattr(thresholds, "is_strict", True)
    for seed in range(8, 16):
        check(seed, tmp_path)
    assert counts.lockstep_batches >= 4


@pytest.mark.parametrize("first", range(16, 40, 8))
def test_it_changes_neither_values_nor_gradients_nor_effects(first, tmp_path, counts, monkeypatch):
    monkeypatch.setattr(thresholds, "is_strict", True)
    monkeypatch.setattr(thresholds, "is_lockstep_first", True)  # many are cheaper in a loop
    for seed in range(first, first + 8):
        check(seed, tmp_path)
    assert counts.lockstep_batches >= 4
