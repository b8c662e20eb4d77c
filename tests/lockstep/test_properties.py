"""Random programs with loops and branches agree with a loop, in values, gradients and effects."""

import random

import pytest
import torch
from source_programs import examples, program
from torch.testing import assert_close
from with_loop import tensors_in

import treefold as td
from treefold._tuning import thresholds

pytestmark = pytest.mark.filterwarnings("ignore")


def outcome(run, batch, weights, log, grad):
    """The loss ignores the first example, and the second one's data needs a gradient."""
    matrices = [x.clone().requires_grad_(grad and i == 1) for i, x in enumerate(batch[0])]
    log.clear()
    with torch.set_grad_enabled(grad):
        results = run(matrices, *batch[1:])
    losses = [(x * i).sin().sum() for i, x in enumerate(tensors_in(results[1:]), 1)]
    inputs, has_loss = [*weights, matrices[1]], grad and any(x.requires_grad for x in losses)
    gradients = has_loss and torch.autograd.grad(sum(losses), inputs, allow_unused=True)
    return results, gradients, matrices, log[:]


def check(seed, folder):
    rng, (example, weights, log) = random.Random(seed), program(seed, folder)
    model = td.autobatch(example, stack=False)
    for grad in (True, True, seed % 2 == 0):  # the first batch is recorded
        batch = examples(rng)
        try:
            expected = outcome(lambda *x: list(map(example, *x)), batch, weights, log, grad)
        except RuntimeError:  # a write in place has spoiled what backward needs
            continue
        found = outcome(model, batch, weights, log, grad)
        assert_close(found, expected, rtol=1e-6, atol=1e-7, equal_nan=True)


@pytest.mark.parametrize("first", range(0, 24, 8))
def test_it_changes_neither_values_nor_gradients_nor_effects(first, tmp_path, counts, monkeypatch):
    monkeypatch.setattr(thresholds, "is_strict", True)
    for seed in range(first, first + 8):
        check(seed, tmp_path)
    assert counts.lockstep_batches >= 4
