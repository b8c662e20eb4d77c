"""An `autograd.Function` runs once and gets the loop's gradients, whatever its forward does."""

import numpy as np
import pytest
import torch
from like_a_loop import Programs, assert_like_a_loop
from models import Outside
from torch import nn
from torch.autograd import Function
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import treefold as td

recorded, rare = Programs(), Programs()


def function(forward, backward=lambda ctx, g: 3 * g):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Made", (Function,), methods)


BOUND_EARLY = function(lambda ctx, x: x.sign()).apply


def test_one_that_was_bound_before_the_batch():
    """Where `apply` is not written in Python, treefold cannot see this call."""
    is_seen = hasattr(Function.apply, "__code__")
    assert_like_a_loop(lambda m, x: m.b(BOUND_EARLY(m.a(x))), is_recorded=is_seen)


@recorded
def fills_a_buffer_from_a_weight(m, x):
    def forward(ctx, x, weight):
        ctx.x, out = x, torch.empty_like(x)
        for i, row in enumerate(x):
            out[i] = weight @ row
        return out

    return m.b(function(forward, lambda ctx, g: (None, g.T @ ctx.x)).apply(x, m.a.weight))


@recorded
def works_in_numpy(m, x):
    return function(lambda ctx, h: torch.from_numpy(np.sin(h.detach().numpy()))).apply(m.a(x))


@recorded
def never_looks_at_its_input(m, x):
    return function(lambda ctx, h: torch.ones(h.shape, dtype=h.dtype)).apply(m.a(x))


@recorded
def gives_equal_results(m, x):
    twice = function(lambda ctx, h: (h * 1, h * 1, len(h)), lambda ctx, g, k, _: g - 2 * k)
    first, second, count = twice.apply(m.a(x))
    return first * count + m.b(second)


@recorded
def asks_what_needs_a_gradient(m, x):
    def forward(ctx, h, data):
        return h * (1 + ctx.needs_input_grad[0]) + data * ctx.needs_input_grad[1]

    return function(forward, lambda ctx, g: (g, None)).apply(m.a(x), m.b(x).detach())


@recorded
def calls_an_operation_and_branches(m, x):
    return function(lambda ctx, h: m.marked(h) if h.sum() > 0 else -h).apply(m.a(x))


@recorded
def writes_to_its_argument(m, x):
    def forward(ctx, h):
        ctx.mark_dirty(h)
        return h.mul_(2)

    h = m.a(x)
    row, same = h[0], function(forward).apply(h)
    same += 1
    return h + row


@recorded
def writes_to_an_argument_through_data(m, x):
    h = m.a(x)
    return function(lambda ctx, h: h.data.clamp_(-0.2, 0.2) * 2).apply(h) + h


@recorded
def reaches_values_through_a_closure(m, x):
    gate, total = m.b(x).detach(), x.new_zeros(4)
    total += gate[0]

    def forward(ctx, h):
        total.add_(h[0])
        return h * gate + total

    return function(forward).apply(m.a(x)) + total


@rare
def updates_a_buffer(m, x):
    def forward(ctx, h):
        m.scale.mul_(0.5)
        return h * m.scale

    return function(forward).apply(m.a(x) + m.scale)


@recorded
def has_a_setup_context(m, x):
    class Square(Function):
        forward = staticmethod(lambda h, k=2: k * h * h)
        setup_context = staticmethod(lambda ctx, inputs, _: ctx.save_for_backward(inputs[0]))
        backward = staticmethod(lambda ctx, g: (g * ctx.saved_tensors[0], None))

    return Square.apply(m.a(x))


@recorded
def applies_another(m, x):
    return function(lambda ctx, h: BOUND_EARLY(h) * h).apply(m.a(x))


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_reentrant_checkpoint():
    assert_like_a_loop(lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=True))


@rare
def keeps_an_argument_that_changes_later(m, x):
    def forward(ctx, h):
        ctx.h = h
        return h * 2

    y = function(forward, lambda ctx, g: g * ctx.h).apply(h := m.a(x))
    h += 1
    return y + h


@rare
def returns_a_value_from_a_closure(m, x):
    other = m.b(x).detach()
    return function(lambda ctx, h: other).apply(m.a(x)) * 2


@pytest.mark.parametrize("grad", [True, False])
def test_forward_runs_once_and_the_layers_around_it_stay_batched(grad):
    first, last, calls = nn.Linear(2, 2), nn.Linear(2, 2), Outside()
    counted = function(lambda ctx, h: calls.append(len(h)) or h * 2)
    model = td.autobatch(lambda x: last(counted.apply(first(x))))
    with torch.set_grad_enabled(grad):
        model(xs := torch.randn(6, 2))
        assert calls == [2] * 6
        assert [x.rows for x in td.explain(model, xs).steps if x.op == "linear"] == [6, 6]


def test_a_backward_and_a_hook_that_get_no_gradient_do_not_run():
    weight, calls = nn.Parameter(torch.ones(2)), []
    logged = function(lambda ctx, w: w * 2, lambda ctx, g: calls.append("backward") or g + 1)

    def example(x):
        h = logged.apply(weight)
        h.register_hook(lambda gradient: calls.append("hook"))
        return h

    (h,) = td.autobatch(example, stack=False)([0])
    function(lambda ctx, h: h * 1, lambda ctx, g: None).apply(h).sum().backward(retain_graph=True)
    assert not calls and weight.grad is None
    h.sum().backward()
    assert calls == ["hook", "backward"] and weight.grad.tolist() == [2, 2]


def test_torch_is_as_it_was_after_a_batch():
    before = [dict(vars(x)) for x in Function.__mro__]
    with pytest.raises(ZeroDivisionError):
        td.autobatch(lambda x: 1 / x)([1, 0])
    assert [dict(vars(x)) for x in Function.__mro__] == before


def test_the_adjoint_method_gives_its_weights_their_gradients():
    torchdiffeq = pytest.importorskip("torchdiffeq")

    class Field(nn.Linear):
        def forward(self, t, y):
            return super().forward(y).tanh()

    field, start, xs = Field(3, 3), nn.Linear(3, 3), torch.randn(3, 3)
    weights = [*field.parameters(), *start.parameters()]

    def solve(x):
        return torchdiffeq.odeint_adjoint(field, start(x), torch.linspace(0, 1, 3), method="rk4")

    results = td.autobatch(solve)(xs), torch.stack(list(map(solve, xs)))
    assert_close(*[torch.autograd.grad(y.square().sum(), weights) for y in results])


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("name", recorded)
def test_it_is_recorded_and_gives_the_loops_result(name, grad):
    assert_like_a_loop(recorded[name], grad=grad)


@pytest.mark.parametrize("name", rare)
def test_a_rare_case_gives_the_loops_result(name):
    assert_like_a_loop(rare[name], is_recorded=False)
