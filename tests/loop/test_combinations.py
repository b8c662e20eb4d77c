"""Masks, writes, hooks and `Function`s, two at a time."""

import gc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

import treefold as td

PROGRAMS = {}


def program(function):
    return PROGRAMS.setdefault(function.__name__, function)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale=2):
        return x * scale

    @staticmethod
    def backward(ctx, gradient):
        return (-gradient, None)[: len(ctx.needs_input_grad)]


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        spikes = torch.zeros(x.shape, dtype=x.dtype)
        spikes[x > 0] = 1
        return spikes

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Branching(nn.Linear):
    def forward(self, x):
        h = super().forward(x)
        return super().forward(h if h.sum() > 0 else -h)


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.start = body, nn.Parameter(torch.randn(4))
        self.a, self.b, self.branching = nn.Linear(4, 4), nn.Linear(4, 4), Branching(4, 4)
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x):
        return self.body(self, x)


@program
def lent_weights_across_a_read(m, x):
    return functional_call(m.branching, {"bias": x[0]}, (x,))


@program
def function_then_write(m, x):
    voltage, spikes = x.new_zeros(4), []
    for row in x:
        voltage += m.a(row)
        spikes.append(Spike.apply(voltage))
    return torch.stack(spikes)


@program
def function_of_a_real_tensor_that_changes(m, x):
    scale, rows = x.new_ones(4), []
    for row in m.a(x):
        rows.append(Reversal.apply(row, scale))
        scale *= 0.5
    return torch.stack(rows)


@program
def function_without_gradients(m, x):
    h = m.a(x)
    with torch.no_grad():
        y = Reversal.apply(h)
    return y + m.b(x)


@program
def optimised_leaf(m, x):
    z = m.a(x).detach().requires_grad_()
    optimiser = torch.optim.Adam([z], 0.1)
    for _ in range(2):
        optimiser.zero_grad()
        m.b(z).square().sum().backward(inputs=[z])
        optimiser.step()
        z.data -= 0.1 * z.grad
    return z.detach()


@program
def hook_then_write(m, x):
    h = m.a(x)
    h.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    h += 1
    return m.b(h.relu_())


@program
def mask_then_write(m, x):
    h = m.a(x)
    chosen = h[h[:, 0] > -0.5]
    before = torch.add(chosen, 1)
    chosen *= 2
    return before + chosen


@program
def indices_then_write(m, x):
    indices = torch.nonzero(m.a(x)[:, 0] > -0.5)
    rows = x[indices]
    indices.zero_()
    return rows


@program
def write_through_a_computed_slice(m, x):
    out, count = x.new_zeros(6, 4), (m.a(x)[:, 0] > 0).sum()
    out[:count][:, 0] = 1
    return out


@program
def count_by_a_computed_index(m, x):
    counts = x.new_zeros(6, 4)
    counts[m.a(x)[:, 0].argmax()] += m.b(x[0])
    return counts


@program
def new_data_leaves_the_old(m, x):
    h = m.a(x)
    old = h.data
    h.data = old.sign()
    return h + old


@program
def write_through_detached_memory(m, x):
    total = x.new_zeros(4)
    for row in x:
        total.data += m.a(row)
    return m.b(total.unsqueeze_(0))


@program
def new_memory_after_a_write(m, x):
    total = x.new_zeros(4)
    total[0] = m.a(x[0])[0].detach()
    total.data = m.b(x[1]).detach()
    return total + 1


@program
def write_that_numpy_sees(m, x):
    array = np.zeros(4)
    torch.from_numpy(array)[:] = m.a(x[0]).detach()
    return torch.tensor(array.sum())


@program
def gradient_for_each_example(m, x):
    m.zero_grad()
    m.a(x).square().sum().backward()
    return m.a.weight.grad.clone()


@program
def gradients_by_a_later_and_an_earlier_value(m, x):
    g = m.b(h := m.a(x))
    return sum(torch.autograd.grad(g.tanh().sum(), [g, h]))


@program
def inner_step_on_copies_of_weights(m, x):
    weight = m.a.weight.clone()
    (gradient,) = torch.autograd.grad(F.linear(x, weight).square().mean(), weight)
    return F.linear(x, weight - 0.1 * gradient)


@program
def write_to_a_copy_of_a_weight(m, x):
    h = m.start.clone()
    h += m.a(x[0])
    return h


@program
def write_through_a_row_of_a_copied_weight(m, x):
    board = m.a.weight.detach().clone()
    board[1][2] = len(x)
    board[0].copy_(m.a(x[0]))
    return board * 2


@program
def rows_of_a_copied_weight_see_a_write(m, x):
    memory = m.b.weight * 1
    rows = memory[1], memory[m.a(x[0]).argmax()]
    memory += m.a(x[1])
    return torch.stack(rows)


@program
def a_row_of_real_memory_sees_a_later_write(m, x):
    memory, slot = torch.ones(4, 4, dtype=x.dtype), m.a(x[0]).argmax()
    row = memory[slot]
    memory[slot] = m.b(x[1])
    return row * 2


@program
def add_to_a_chosen_row_of_a_copied_weight(m, x):
    memory = m.b.weight * 1
    memory[m.a(x[0]).argmax()] += m.a(x[1])
    return memory.tanh()


@program
def writes_without_views_and_then_with(m, x):
    h, total = m.a(x), m.b(x)
    seen = total[0] if len(x) == 5 else h[0]
    total += h
    total[h > 0] = 1.0
    return total * seen


@program
def pending_values_in_a_named_tuple(m, x):
    pair = torch.aminmax(m.a(x).detach(), dim=0)
    torch._foreach_add_(pair, 1.0)
    return torch.cat(pair)


@program
def write_through_a_wide_stack(m, x):
    h = torch.stack([m.a(x) for _ in range(6)], 1)
    h.reshape(-1).add_(1)
    return h


@program
def out_of_changing_size(m, x):
    h, out = m.a(x).detach(), x.new()
    for count in (3, 2):
        torch.index_select(h, 0, torch.arange(count), out=out)
    return out


@program
def frozen_for_a_while(m, x):
    h = m.b(m.a(x))
    m.b.requires_grad_(False)
    h = m.b(h) @ m.b.weight.t()
    m.b.requires_grad_(True)
    return h @ m.b.weight.t()


@program
def frozen_whenever_it_is_used(m, x):
    m.start.requires_grad = False
    h = m.a(x) * m.start
    m.start.requires_grad = True
    return h


@program
def data_that_comes_to_need_a_gradient(m, x):
    before = m.a(x)
    x.requires_grad_()
    return before + torch.autograd.grad((m.a(x).tanh() + x * x).sum(), x)[0]


@program
def jacobian_to_train_on(m, x):
    return torch.autograd.functional.jacobian(lambda h: m.b(h).tanh(), m.a(x[0]), create_graph=True)


@program
def stripe_of_a_chart(m, x):
    scores, n = m.a(x) @ x.T, len(x)
    chart = torch.zeros_like(scores)
    chart.diagonal(1).copy_(scores.diagonal(1))
    return chart.as_strided((n - 1, 2), (n + 1, 1))


@program
def many_indices(m, x):
    h = m.a(x).clone()
    for i in range(-1, 6):
        try:
            h[i] = h[i - 1] / 2 - h[0, i % 4] + m.b.weight[i % 4]
        except IndexError:
            h = h + 1
    with torch.no_grad():
        scale = sum(m.b(h[i]).view(h[0].shape).abs() for i in range(3))
    return Reversal.apply(h.abs()) * scale


@program
def running_statistics(m, x):
    return m.norm(m.a(x))


def outcome(body, run):
    torch.manual_seed(0)
    net = Net(body).double()
    results = run(net, [torch.randn(3 + i % 3, 4).double() for i in range(7)])
    if losses := [(x * i).sin().sum() for i, x in enumerate(results, 1) if x.requires_grad]:
        sum(losses).backward()
    return results, net.state_dict(), {name: x.grad for name, x in net.named_parameters()}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_gives_the_loops_values_gradients_and_state(name):
    expected = outcome(PROGRAMS[name], lambda net, xs: list(map(net, xs)))
    for _ in range(2):  # the second batch knows more kinds of call
        found = outcome(PROGRAMS[name], lambda net, xs: td.autobatch(net, stack=False)(xs))
        assert_close(found, expected)


def test_their_batches_are_freed_without_the_cycle_collector():
    def engines():
        return sum(type(x).__name__ in ("Buffers", "Tape") for x in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = engines()
        for body in PROGRAMS.values():
            outcome(body, lambda net, xs: td.autobatch(net, stack=False)(xs))
        assert engines() == before
    finally:
        gc.enable()


def test_a_hooked_view_sees_a_write():
    def body(m, x):
        h = m.a(x)
        row = h[0]
        row.retain_grad()
        h += 1
        return row

    net, xs = Net(body), torch.randn(3, 2, 4)
    assert_close(td.autobatch(net)(xs), torch.stack(list(map(net, xs))))


def test_a_block_follows_its_model_to_float64():
    block = td.Map(td.Vector(2) >> td.FC(3)) >> td.Sum()
    model = td.Compiler.create(block).double()
    assert_close(torch.from_numpy(block.eval([[0.1, 2]])), model([[[0.1, 2]]])[0])
    assert block.eval([]).dtype == np.float64
