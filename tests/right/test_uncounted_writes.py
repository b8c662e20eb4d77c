"""Writes that autograd does not count, and tensors that share memory but not history."""

import numpy as np
import pytest
import torch
from like_a_loop import Programs, assert_like_a_loop
from torch import nn

import treefold as td

recorded, rare = Programs(), Programs()


@recorded
def scores_masked_before_softmax(m, x):
    scores = m.a(x) @ m.b(x).T
    scores.data.masked_fill_(torch.eye(len(x), dtype=torch.bool), -torch.inf)
    return scores.softmax(1) @ x


@recorded
def data_is_only_read(m, x):
    h = m.a(x).softmax(1)
    return h * h.data.max()


@recorded
def descent_on_an_input(m, x):
    z = m.a(x).detach().requires_grad_()
    for _ in range(3):
        with torch.enable_grad():
            z.data -= 0.1 * torch.autograd.grad(m.b(z).tanh().sum(), z)[0]
    return m.b(z.detach())


@recorded
def own_real_tensor_that_nothing_saved(m, x):
    offset = torch.ones_like(x)
    h = m.a(x) + offset
    offset.data.zero_()
    return h + offset


@recorded
def own_copy_of_a_weight(m, x):
    bias = m.b.bias * 2
    bias.data.mul_(len(x))
    return m.a(x) + bias


@recorded
def detached_in_place_beside_a_detached_view(m, x):
    h = m.a(x)
    old = h.detach()
    return m.b(h.detach_() + old)


@rare
def saved_result(m, x):
    weights = m.a(x).softmax(1)
    weights.data.masked_fill_(x < 0, 0)
    return weights * x


@rare
def saved_operand(m, x):
    y = m.b(h := m.a(x))
    h.data[0].zero_()
    return y


@rare
def saved_view(m, x):
    data = (h := m.a(x)).data
    y = h[1:].sin()
    del h
    data.mul_(2)
    return y


@rare
def saved_between_two_writes(m, x):
    data = (h := m.a(x)).data
    data.add_(1)
    y = h.sin()
    data.add_(1)
    return y


@rare
def saved_by_an_operation(m, x):
    y = m.marked(h := m.a(x))
    h.data.zero_()
    return y


@rare
def saved_and_hooked(m, x):
    h = m.a(x).tanh()
    h.retain_grad()
    h.data.mul_(2)
    return h * 1


@rare
def saved_and_given_other_memory(m, x):
    y = (h := m.a(x)).sin()
    h.data = h.data.sign()
    return y + h


@rare
def saved_and_written_in_numpy(m, x):
    y = (h := m.a(x)).sin()
    h.detach().numpy()[0] = 0
    return y


@rare
def saved_real_tensor(m, x):
    y = m.a(x)
    x.data.mul_(2)
    return y


@rare
def saved_view_of_a_weight(m, x):
    y = m.a(x) @ m.b.weight.t()
    m.b.weight.data.mul_(0.5)
    return y


@rare
def detached_in_place_beside_a_view(m, x):
    row = (h := m.a(x))[0]
    h.detach_()
    h += m.b(x)
    return row * 2


@rare
def new_leaf_is_written_to(m, x):
    z = (h := m.a(x)).detach().requires_grad_()
    with torch.no_grad():
        z += 1
    return h * z


@rare
def new_leaf_is_written_to_through_data(m, x):
    z = (h := m.a(x)).detach().requires_grad_()
    z.data.zero_()
    return h + z


@rare
def memory_of_a_new_leaf_is_written_to(m, x):
    z = (h := m.a(x)).detach().requires_grad_()
    h += 1
    return h * z


@rare
def hook_after_a_use_has_run(m, x):
    y = (h := m.a(x)).sin()
    y.sum().item()
    h.register_hook(lambda gradient: 2 * gradient)
    return y + h


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("name", recorded)
def test_it_is_recorded_and_gives_the_loops_result(name, grad):
    assert_like_a_loop(recorded[name], grad=grad)


@pytest.mark.parametrize("name", rare)
def test_a_rare_case_gives_the_loops_result(name):
    assert_like_a_loop(rare[name], is_recorded=False)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exposed", [lambda x: x.data, lambda x: x.numpy(), np.asarray])
@pytest.mark.parametrize("is_in_list", [False, True])
def test_an_argument_that_is_too_large_to_copy_is_written_to_once(exposed, is_in_list, monkeypatch):
    monkeypatch.setattr("treefold._state.places._MAX_COPIED", 8)
    layer, log = nn.Linear(4, 4), []

    def example(given, index):
        x = given[0] if is_in_list else given
        first = layer(x[:4]).sum().item()
        if index > 2:
            exposed(x)[:] *= 2
            layer(x[:4]).sum().item()
            log.append(index)
        return first

    model = td.autobatch(example)
    for _ in range(3):
        xs = [torch.ones(16) for _ in range(6)]
        model([[x] if is_in_list else x for x in xs], range(6))
        assert [x[0] for x in xs] == [1, 1, 1, 2, 2, 2]
