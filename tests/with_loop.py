"""Compare a wrapped function with a loop over it, on each path that its batches take."""

import copy

import torch
from models import skip_on_older_torch
from torch.testing import assert_close

import treefold as td

TURNS = 3  # the first batch traces, and later ones may skip the tape or use generated code


def tensors_in(x):
    if isinstance(x, torch.Tensor):
        return [x]
    items = x.values() if isinstance(x, dict) else x if isinstance(x, list | tuple) else ()
    return [y for item in items for y in tensors_in(item)]


def assert_like_loop(function, *columns, weights=(), view=lambda x: x, **options):
    """Compare results, gradients and what becomes of the arguments. Return the model's report.

    `view` turns results and arguments into what `assert_close` can compare.
    """
    model, weights = td.autobatch(function, stack=False, **options), list(weights)

    def outcome(run, grad):
        given = copy.deepcopy(columns)
        with torch.set_grad_enabled(grad):
            results = [view(x) for x in run(*given)]
        losses = [(x * i).sin().sum() for i, x in enumerate(tensors_in(results), 1)]
        has_loss = weights and any(x.requires_grad for x in losses)
        gradients = has_loss and torch.autograd.grad(sum(losses), weights, allow_unused=True)
        return results, [[view(x) for x in column] for column in given], gradients

    for grad in [True] * TURNS + [False] * TURNS:
        expected = outcome(lambda *given: list(map(function, *given)), grad)
        assert_close(outcome(model, grad), expected, rtol=1e-4, atol=1e-4)
    return td.explain(model, *copy.deepcopy(columns))


def assert_one_step(function, *columns, **options):
    """The function gives the loop's results, and all its calls share one step."""
    report = assert_like_loop(function, *columns, **options)
    skip_on_older_torch(report.not_traced)
    assert [(x.rows, x.batched) for x in report.steps] == [(len(columns[0]), True)], report


def rows(*lengths):
    return [torch.randn(n, 4) for n in lengths or (3, 7, 5, 2, 6, 4)]
