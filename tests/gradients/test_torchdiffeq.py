"""The solvers of torchdiffeq work unedited inside an example."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import treefold as td

torchdiffeq = pytest.importorskip("torchdiffeq")
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("always_batched")]
torch.manual_seed(0)
NET = nn.Sequential(nn.Linear(4, 8), nn.SiLU(), nn.Linear(8, 4))
ENCODE, HEAD = nn.Linear(4, 4), nn.Linear(4, 1)
TOLERANCES = {"rtol": 1e-6, "atol": 1e-7}


def field(t, y):
    return NET(y).tanh()


def adaptive(start, times):
    return [torchdiffeq.odeint(field, start, times, **TOLERANCES)]


def adjoint(start, times, method=None):
    options = {"adjoint_params": tuple(NET.parameters()), "method": method}
    return [torchdiffeq.odeint_adjoint(field, start, times, **options, **TOLERANCES)]


def adjoint_in_fixed_steps(start, times):
    return [HEAD(adjoint(start, times, "rk4")[0][-1])]


def event(start, times):
    def rising(t, y):
        return field(t, y) + 2

    def has_risen(t, y):
        return y[0] - start[0].detach() - 0.3

    return torchdiffeq.odeint_event(rising, start, times[0], event_fn=has_risen, **TOLERANCES)


@pytest.mark.parametrize("encode", [lambda x: x, ENCODE], ids=["data", "encoded"])
@pytest.mark.parametrize("solve", [adaptive, adjoint, adjoint_in_fixed_steps, event])
def test_values_and_gradients_are_the_loops(solve, encode):
    def example(start, times):
        return solve(encode(start), times)

    batch = list(torch.randn(3, 4)), [torch.rand(n).cumsum(0) / 4 for n in (2, 4, 3)]
    model = td.autobatch(example, stack=False)
    weights = [*NET.parameters(), ENCODE.weight, HEAD.weight]
    for _ in range(2):
        found = []
        for results in (list(map(example, *batch)), model(*batch)):
            total = sum(y.sin().sum() for x in results for y in x)
            found.append((results, torch.autograd.grad(total, weights, allow_unused=True)))
        assert_close(*found, rtol=1e-3, atol=1e-3)
