"""A real tensor with pending numbers written into it, used in every way that could miss them."""

import copy
from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import treefold as td


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return x * y

    @staticmethod
    def backward(ctx, gradient):
        x, y = ctx.saved_tensors
        return gradient * y, 2 * gradient * x


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        return x + y

    @staticmethod
    def backward(ctx, gradient):
        return gradient, -gradient


def accumulated(y, h):
    for column in range(2):
        rows = torch.where(h[:, column] > 0)[0]
        y[rows] += h[rows]
    return y


def written_afterwards(y, h):
    joined = torch.cat([y, h[h[:, 0] > 0]])
    y[0] = h[1]
    return joined


def nearest(y, h):
    for scale in (1, 0.5):
        closer = h * scale - y < 0
        y[closer] = (h * scale)[closer]
    return y


def function_then_write(y, h):
    first, total = h[0], Sum.apply(h, y)
    h += 1
    y[0] = first
    return total + y


add = td.batched(torch.add)
USES = {
    "accumulated": accumulated,
    "written_afterwards": written_afterwards,
    "nearest": nearest,
    "cat": lambda y, h: torch.cat([y, h[h[:, 0] > 0]]),
    "keyword": lambda y, h: torch.add(h[h[:, 0] > 0].sum(0), other=y),
    "masked": lambda y, h: y[h > 0],
    "as_mask": lambda y, h: h[y > 0],
    "places": lambda y, h: y[(h[:, 0] > 0).nonzero(as_tuple=True)],
    "repeated": lambda y, h: torch.repeat_interleave(y, (h[:, 0] > 0) + 1, 0),
    "cut": lambda y, h: y[: (h[:, 0] > 0).sum()] * 2,
    "linear": lambda y, h: F.linear(h[h[:, 0] > 0], y),
    "function": lambda y, h: Product.apply(h, y),
    "function_alone": lambda y, h: Product.apply(y, y),
    "checkpoint": lambda y, h: checkpoint(torch.mul, y, h, use_reentrant=False),
    "operation": lambda y, h: add(y[0], h[0]),
    "traced": lambda y, h: td.traced(torch.mul)(y, h),
    "ragged": lambda y, h: td.ragged(y) * 2,
    "list": lambda y, h: h.new_tensor(y.tolist()),
    "numbers": lambda y, h: torch.tensor([y[0, 0].detach(), y[1, 1].detach()]),
    "array": lambda y, h: torch.tensor(y.detach().numpy()),
    "copy": lambda y, h: copy.deepcopy(y.detach()),
    "function_then_write": function_then_write,
}
VIEWS = {
    "whole": lambda n: torch.zeros(n, 4, dtype=torch.float64),
    "view": lambda n: torch.zeros(n + 1, 4, dtype=torch.float64)[1:],
}


@pytest.mark.parametrize("make", VIEWS)
@pytest.mark.parametrize("use", USES)
def test_it_gives_the_loops_values_and_gradients(use, make):
    torch.manual_seed(0)
    a, b = nn.Linear(4, 4).double(), nn.Linear(4, 4).double()

    def f(x):
        y = VIEWS[make](len(x))
        y[:] = a(x)
        return USES[use](y, b(x))

    def outcome(results):
        loss = sum(y.sin().sum() for y in results) + 0 * a.bias.sum() + 0 * b.bias.sum()
        weights = [*a.parameters(), *b.parameters()]
        return results, torch.autograd.grad(loss, weights, materialize_grads=True)

    model = td.autobatch(f, stack=False)
    for _ in range(2):
        xs = [torch.randn(2 + i % 3, 4, dtype=torch.float64) for i in range(6)]
        assert_close(outcome(model(xs)), outcome(list(map(f, xs))))


def test_a_written_tensor_or_view_can_be_differentiated_by():
    layer = nn.Linear(4, 4).double()

    def f(x, make):
        y = VIEWS[make](len(x))
        y[:] = layer(x)
        return torch.autograd.grad((y * y).sum(), y, allow_unused=True)[0]

    xs = torch.randn(3, 2, 4, dtype=torch.float64)
    assert_close(td.autobatch(f)(list(xs), make="whole"), 2 * layer(xs))
    assert_close(td.autobatch(f)(list(xs), make="view"), 2 * layer(xs))


def by_grad(x, loss):
    return torch.autograd.grad(loss(), x)[0]


def by_hook(x, loss):
    x.register_hook(lambda gradient: 3 * gradient)
    return loss()


def by_retaining(x, loss):
    x.retain_grad()
    loss().backward(retain_graph=True)
    return x.grad


def by_inputs(x, loss):
    loss().backward(inputs=[x], retain_graph=True)
    return x.grad


def by_flag(x, loss):
    return by_grad(x.requires_grad_(), loss)


BASES = {
    "real": lambda h: torch.zeros(2, 3),
    "pending": lambda h: 2 * h,
    "pending_view": lambda h: (2 * h).flatten().view(2, 3),
}


@pytest.mark.parametrize("ask", [by_grad, by_hook, by_retaining, by_inputs, by_flag])
@pytest.mark.parametrize("view", [lambda y: y[:], lambda y: y[0]], ids=["whole", "row"])
@pytest.mark.parametrize("base", BASES)
def test_after_a_write_a_tensor_and_its_view_have_gradients_of_their_own(base, view, ask):
    layer, xs = nn.Linear(3, 3), list(torch.randn(3, 2, 3))

    def f(x, written, asked):
        pair = y, v = (y := BASES[base](h := layer(x))), view(y)
        pair[written].add_(h.sum())
        if h.__class__ is torch.Tensor:  # or torch may crash on hooking the view
            assert y.grad_fn and v.grad_fn
        return ask(pair[asked], lambda: (v * v).sum() + y.sin().sum())

    def outcome(run):
        layer.zero_grad()
        results = torch.stack(run())
        (results.sum() + 0 * layer.bias.sum()).backward()
        return results, layer.bias.grad

    model = td.autobatch(f, stack=False)
    for written, asked in product([0, 1], repeat=2):
        batched = partial(model, xs, written=written, asked=asked)
        expected = outcome(lambda: [f(x, written, asked) for x in xs])  # noqa: B023
        assert_close(outcome(batched), expected, atol=1e-4, rtol=1e-4)


def test_a_flag_that_is_set_already_keeps_earlier_uses():
    layer, xs = nn.Linear(3, 3), torch.randn(3, 3)

    def f(x, reads):
        total = (h := layer(x)).sin().sum()
        if reads:
            total.item()
        total = total + h.requires_grad_().sum()
        return total if reads else torch.autograd.grad(total, h)[0]

    for reads in (False, True):
        assert_close(td.autobatch(f)(xs, reads=reads), torch.stack([f(x, reads) for x in xs]))
