"""Compare programs of the form `body(net, x)` with a plain loop: in values, gradients and state."""

from functools import partial

import torch
from models import Outside
from torch import nn
from torch.testing import assert_close

import treefold as td


class Programs(dict):
    """A decorator that collects functions by name."""

    def __call__(self, function):
        return self.setdefault(function.__name__, function)


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.a, self.b = body, nn.Linear(4, 4), nn.Linear(4, 4)
        self.marked = td.batched(nn.Linear(4, 4))
        self.register_buffer("scale", torch.ones(4))

    def forward(self, x):
        return self.body(self, x)


def _outcome(body, run, lengths, grad):
    torch.manual_seed(0)
    net = Net(body).double()
    with torch.set_grad_enabled(grad):
        results = run(net, xs := [torch.randn(n, 4).double() for n in lengths])
    if losses := [(x * i).sin().sum() for i, x in enumerate(results, 1) if x.requires_grad]:
        sum(losses).backward()
    return results, xs, net.state_dict(), {name: x.grad for name, x in net.named_parameters()}


def assert_like_a_loop(body, lengths=(3, 5, 4, 3), grad=True, is_recorded=True):
    """If `is_recorded`, the batch must get there without falling back on a loop."""
    plain = Outside()

    def watched(net, x):
        plain.append(nn.functional.linear(x, net.a.weight).__class__ is torch.Tensor)
        return body(net, x)

    def batch(trace, net, xs):
        return td.autobatch(net, stack=False, trace=trace)(xs)

    expected = _outcome(body, lambda net, xs: list(map(net, xs)), lengths, grad)
    for trace in (False, False, True):  # the second batch knows more kinds of call
        assert_close(_outcome(watched, partial(batch, trace), lengths, grad), expected)
    assert not (is_recorded and any(plain))
