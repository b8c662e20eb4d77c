"""A real tensor changes in place while calls that read it are waiting."""

import pytest
import torch
from like_a_loop import Programs, assert_like_a_loop
from torch import nn
from torch.testing import assert_close

import treefold as td

recorded, looped = Programs(), Programs()


@looped
def buffer(m, x):
    before = m.a(x) + m.scale
    m.scale.fill_(len(x))
    return before + m.b(x + m.scale)


@looped
def weight_through_data(m, x):
    m.b.weight.data.mul_(0.9)
    return m.b(m.a(x))


@looped
def weight_gets_other_memory(m, x):
    before = m.b(m.a(x))
    m.b.weight.data = m.b.weight.data * 0.9
    return before + m.b(x)


@looped
def weight_of_an_operation(m, x):
    before = m.marked(x).detach()
    with torch.no_grad():
        m.marked.weight.mul_(0.5)
    return before + m.marked(x).detach()


@looped
def initialised_again(m, x):
    before = m.a(x)
    nn.init.constant_(m.a.bias, len(x))
    return before + m.a(x)


@looped
def pending_numbers_into_a_buffer(m, x):
    h = m.a(x) + m.scale
    m.scale.lerp_(h.detach().mean(0), 0.1)
    return h + m.scale


@looped
def computed_from_data_before_and_after(m, x):
    before = m.a(x) + m.b.bias.data * 2
    with torch.no_grad():
        m.b.bias.add_(1)
    return before * (m.b.bias.data * 2)


@recorded
def real_tensor_with_a_gradient(m, x):
    with torch.enable_grad():
        y = x.clone().requires_grad_() * 2
    before = m.a(x) + y
    y += 1
    return before + m.b(y)


@looped
def call_that_was_put_off(m, x):
    h = m.a(x)
    chosen = h[h[:, 0] > -0.5] + m.scale
    m.scale.add_(1)
    return chosen


@looped
def row_of_a_weight_sees_the_change(m, x):
    row = m.b.weight[len(x) % 4]
    m.b.weight.data.add_(1)
    return m.a(x) + row


@looped
def row_of_real_memory_sees_the_change(m, x):
    row = x[m.a(x)[:, 0].argmax()]
    x.add_(1)
    return row * 2


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_an_optimiser_step_in_each_example(options):
    def body(m, x):
        optimiser = torch.optim.Adam(m.b.parameters(), 0.1, **options)
        before = m.b(x).detach()
        optimiser.zero_grad()
        m.b(x).square().sum().backward()
        optimiser.step()
        return before + m.b(x).detach()

    assert_like_a_loop(body, is_recorded=False)


@pytest.mark.parametrize("pending", [False, True])
@pytest.mark.parametrize("mark", [td.batched, td.traced])
def test_a_tensor_that_an_operation_reads_through_a_closure(mark, pending):
    layer, scale, xs = nn.Linear(2, 2).requires_grad_(False), torch.ones(2), torch.randn(3, 2)
    scaled = mark(lambda x: x * scale)

    def example(x):
        scale.fill_(1)
        before = scaled(x)
        scale.copy_(layer(x) if pending else x)
        return before + scaled(x)

    assert_close(td.autobatch(example)(xs), torch.stack(list(map(example, xs))))


def test_a_buffer_that_no_call_reads_leaves_the_steps_whole():
    layer = nn.Linear(2, 2)
    layer.register_buffer("count", torch.zeros(()))
    model = td.autobatch(lambda x: (layer.count.add_(1), layer(x))[1])
    assert [step.rows for step in td.explain(model, torch.ones(5, 2)).steps] == [5]


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("name", recorded)
def test_it_is_recorded_and_gives_the_loops_result(name, grad):
    assert_like_a_loop(recorded[name], grad=grad)


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("name", looped)
def test_a_change_that_examples_share_gives_the_loops_result(name, grad):
    assert_like_a_loop(looped[name], grad=grad, is_recorded=False)
