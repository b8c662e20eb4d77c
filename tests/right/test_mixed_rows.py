"""No call of a `batched` operation depends on the others in its step.

An operation whose rows provably mix is refused. One whose rows only may mix runs call by call.
"""

import random

import numpy as np
import pytest
import torch
from loops import same_as_loop
from torch import nn

import treefold as td

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def run(autobatch, function, examples):
    operation = td.batched(function)
    return autobatch(lambda x: operation(x))(examples)


@same_as_loop
def test_batch_norm_in_training(autobatch):
    cell = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2))
    return run(autobatch, cell, torch.randn(8, 1, 5, 5))


@same_as_loop
def test_a_norm_over_all_rows_with_only_integer_arguments(autobatch):
    table = nn.Embedding(20, 4)
    return run(autobatch, lambda word: table(word) / table(word).norm(), [1, 2, 3, 4])


@same_as_loop
def test_a_running_sum_of_integers_whose_first_is_zero(autobatch):
    return run(autobatch, lambda x: x.cumsum(0), [0, 1, 2])


@same_as_loop
def test_scaling_by_the_number_of_rows(autobatch):
    return run(autobatch, lambda q: q / len(q) ** 0.5, torch.randn(4, 4))


@same_as_loop
def test_scaling_by_the_number_of_rows_when_the_first_is_zero(autobatch):
    return run(autobatch, lambda x: x / len(x), torch.tensor([[0.0, 0], [1, 2], [3, 4]]))


@same_as_loop
def test_a_branch_on_the_number_of_rows(autobatch):
    return run(autobatch, lambda x: x * 2 if len(x) > 16 else x, torch.randn(40, 2))


@pytest.mark.parametrize(
    "shrink",
    [
        lambda x: x / 10 if x.abs().max() > 50 else x,
        lambda x: x / 10 if x.numpy().max() > 50 else x,
    ],
    ids=["torch", "numpy"],
)
@same_as_loop
def test_a_branch_on_the_largest_entry(autobatch, shrink):
    return run(autobatch, shrink, torch.tensor([[1.0, 2], [100, 2], [1, 1]]))


@same_as_loop
def test_a_branch_on_the_largest_item_of_a_list(autobatch):
    return run(autobatch, lambda x: x * 0 if max(x.tolist()) > 50 else x, [1, 100, 2])


@same_as_loop
def test_a_branch_on_any_nan(autobatch):
    xs = torch.tensor([[1.0, 2], [torch.nan, 2], [1, 1]])
    return run(autobatch, lambda x: x.nan_to_num() + 1 if x.isnan().any() else x, xs)


@pytest.mark.parametrize(
    ("function", "numbers"),
    [
        (lambda x: (x - 100).relu().softmax(0) * 0 + (x - 100).relu().cumsum(0), [0.0, 200, 300]),
        (lambda x: (x @ x.T > 100).float().sum(1), [0.1, 200, 300]),
        (lambda x: (x.roll(1, 0) > 100).float(), [0.1, 200, 3]),
    ],
    ids=["running sum", "gram matrix", "roll"],
)
@same_as_loop
def test_mixing_that_a_threshold_hides_in_the_first_call(autobatch, function, numbers):
    return run(autobatch, function, torch.tensor(numbers)[:, None])


@same_as_loop
def test_mixing_that_shows_only_in_gradients(autobatch):
    layer, xs = nn.Linear(2, 2), torch.randn(4, 2)
    mixing = td.batched(lambda x: x + (x.cumsum(0) - x.cumsum(0).detach()))
    autobatch(lambda x: mixing(layer(x)))(xs).square().sum().backward()
    return layer.weight.grad


@same_as_loop
def test_an_effect_on_a_branch_that_only_large_numbers_take(autobatch):
    log = []
    run(autobatch, lambda x: log.append(1) or x if x.max() > 2 else x, torch.tensor([1.0, 2, 3, 3]))
    return log


@pytest.mark.parametrize(
    ("drop", "count"),
    [(lambda x: x * (random.random() > 0.5), 200), (lambda x: x * (torch.rand(()) > 0.5), 100)],
    ids=["python", "torch"],
)
def test_one_draw_does_not_drop_a_layer_for_all_examples(drop, count):
    random.seed(0)
    assert run(td.autobatch, drop, torch.ones(count, 1)).std() > 0.1


@same_as_loop
def test_each_call_draws_from_numpy(autobatch):
    return run(autobatch, lambda x: x * np.random.rand(), torch.ones(5, 1))


@same_as_loop
def test_each_call_draws_from_the_operations_own_numpy_generator(autobatch):
    generator = np.random.default_rng(0)
    return run(autobatch, lambda x: x * generator.random(), torch.ones(5, 1))
