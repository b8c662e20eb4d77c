"""Calls and tensors that look interchangeable between examples, and are not."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import assert_same, loop
from torch import nn

import treefold as td


class Sign(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.sign())
    backward = staticmethod(lambda ctx, gradient: gradient)


def written_through_data(w, i):
    z = w * 0
    z.data[i] = 1
    return (w * torch.tensor(1.0)) * z


def own_function(w, i):
    with torch.no_grad():
        w.sign()
    return torch.tensor(i + 1.0) * Sign.apply(w)


def own_hook(w, i):
    u = w * 1
    u.register_hook(lambda gradient: gradient * (i + 2))
    return u * torch.tensor(1.0)


SMALL, FRAME = np.zeros(3, "f"), np.zeros(5000, "f")
OBSERVATION = torch.from_numpy(FRAME)


def reused_small_buffer(w, i):
    SMALL[:] = i
    return (w * torch.tensor(1.0)) * w.new_tensor(SMALL)


def reused_large_buffer(w, i):
    FRAME[:] = i // 2
    return ((w * torch.tensor(1.0)).sum() + OBSERVATION).mean()


def ties(w, i):
    return (w / w.detach() * torch.tensor([1.0, i, 2.0])).max()


def scaled_by_frequency(w, i):
    return F.embedding(torch.tensor([min(i, 1)]), w[:, None], 0, scale_grad_by_freq=True)


def padding_in_a_pending_table(w, i):
    return F.embedding(torch.tensor([int(i == 0)]), (w * torch.tensor(1.0))[:, None], 0)


@pytest.mark.parametrize(
    "program",
    [
        written_through_data,
        own_function,
        own_hook,
        reused_small_buffer,
        reused_large_buffer,
        ties,
        scaled_by_frequency,
        padding_in_a_pending_table,
    ],
)
def test_each_example_gets_its_own_answer(program):
    w, examples = nn.Parameter(torch.randn(3)), [0, 1, 2, 2, 1]
    actual = td.autobatch(lambda i: program(w, i))(examples)
    assert_same(actual, loop(lambda i: program(w, i), examples), [w])


@pytest.mark.parametrize("kind", [nn.GRU, nn.RNN, nn.LSTM])
def test_a_stock_recurrent_layer_keeps_its_dropout(kind):
    rnn, x = kind(4, 4, num_layers=2, dropout=0.5), torch.randn(3, 4)
    rows = td.autobatch(lambda _: rnn(x)[0][-1])(range(8))
    assert len(rows.unique(dim=0)) > 4


def test_a_numpy_operand_keeps_the_gradient():
    w = nn.Parameter(torch.ones(2))
    td.autobatch(lambda x: w * torch.tensor(x) + np.ones(2, "f"))([1.0, 2.0]).sum().backward()
    assert w.grad.tolist() == [3, 3]


def test_a_buffer_that_each_example_rewrites_through_data_gives_each_its_own():
    class Noisy(nn.Linear):
        def forward(self, i):
            self.noise.data.fill_(i)
            return super().forward(torch.ones(2)) * self.noise

    module = Noisy(2, 2)
    module.register_buffer("noise", torch.zeros(2))
    torch.testing.assert_close(td.autobatch(module)([1, 2]), torch.stack([module(1), module(2)]))


def test_changes_that_cannot_be_followed_take_a_loop_or_are_refused():
    layer = td.batched(nn.Linear(2, 2))

    def change_after_ragged(x):
        rows = td.ragged(h := layer(x))
        h *= 2
        return rows

    found = td.autobatch(change_after_ragged)(torch.ones(2, 2))
    torch.testing.assert_close(found[1], change_after_ragged(torch.ones(2)))
    with pytest.raises(RuntimeError, match="without its underscore"):
        td.autobatch(lambda x: layer(x).detach().resize_as_(torch.ones(1)))(torch.ones(2, 2))


def test_a_list_that_was_first_used_under_no_grad_keeps_its_gradient():
    w = nn.Parameter(torch.randn(3))

    def program(i):
        rows = td.ragged([w * torch.tensor(i + 1.0), w * torch.tensor(2.0)])
        with torch.no_grad():
            scale = rows.sum()
        return rows.sin().sum(0) * scale

    assert_same(td.autobatch(program)([0, 1]), loop(program, [0, 1]), [w])
