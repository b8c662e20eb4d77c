"""Compiled code acts as a loop in inference mode, in sums, and when tensors change."""

import pytest
import torch
from torch import nn

import treefold as td
from treefold._tuning import thresholds

pytestmark = pytest.mark.fuses


@pytest.fixture(autouse=True)
def compile_at_once(monkeypatch):
    monkeypatch.setattr(thresholds, "seconds_before_compiling", 0)


def batch():
    return [torch.randn(n, 4) for n in (4, 7, 5, 8, 6, 5)]


def loop(model):
    return lambda xs: torch.stack([model(x) for x in xs])


def compare_gradients(model, between, create_graph=False):
    """Run forward, `between`, then backward, as a loop and batched."""
    wrapped = td.autobatch(model)
    for _ in range(4):
        xs, found = batch(), []
        state = {k: v.clone() for k, v in model.state_dict().items()}
        for run in loop(model), wrapped:
            y = run(xs)
            between()
            found.append(
                torch.autograd.grad(y.sum(), list(model.parameters()), create_graph=create_graph)
            )
            with torch.inference_mode():
                model.load_state_dict(state)
        torch.testing.assert_close(found[1], found[0], rtol=1e-3, atol=1e-4)


class Stock(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.rnn = layer(4, 4)

    def forward(self, x):
        return self.rnn(x)[0][-1]


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(4, 4)
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        h = x.new_zeros(4)
        for row in x:
            h = torch.tanh(self.a(h) + row - self.mean)
        return h


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(4, 4)
        self.register_buffer("table", torch.randn(5000, 4))  # over 2**14 numbers

    def forward(self, x):
        return (self.a(x) + self.table[: len(x)]).tanh().sum(0)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layer_in_inference_mode(layer):
    model = Stock(layer).eval()
    wrapped = td.autobatch(model)
    with torch.inference_mode():
        for _ in range(4):
            xs = batch()
            torch.testing.assert_close(wrapped(xs), loop(model)(xs))


def test_equal_products_cancel():
    def leg(x):
        a, b = x[:, 0], x[:, 1]
        return (a * a - b * b).sqrt().sum()

    wrapped = td.autobatch(leg)
    for step in range(4):
        xs = [x.abs().sort(1, descending=True)[0] for x in batch()]
        if step >= 2:
            xs = [x[:, :1].repeat(1, 4) for x in xs]
        torch.testing.assert_close(wrapped(xs), loop(leg)(xs))


def test_scan_bias_changed_through_data():
    model = Cell()
    compare_gradients(model, lambda: model.a.bias.data.add_(1))


def test_stock_gru_bias_changed_through_data():
    model = Stock(nn.GRU)
    compare_gradients(model, lambda: model.rnn.bias_ih_l0.data.add_(1))


def test_scan_running_mean_updated_before_backward():
    model = Cell()
    compare_gradients(model, lambda: model.mean.add_(1))


def test_large_buffer_changed_through_data():
    model = Positions()
    compare_gradients(model, lambda: model.table.data.add_(1))


def test_large_buffer_updated_before_backward():
    model = Positions()
    compare_gradients(model, lambda: model.table.add_(1))


def test_large_buffer_cached_in_inference_mode():
    model = Positions()
    with torch.inference_mode():
        model.table = model.table.clone()
    compare_gradients(model, lambda: None)


def test_looping_model_built_in_inference_mode():
    with torch.inference_mode():
        model = Cell()
        wrapped = td.autobatch(model)
        for _ in range(4):
            xs = batch()
            torch.testing.assert_close(wrapped(xs), loop(model)(xs))


def test_long_float32_cumsum():
    def total(x):
        return (x * 2).cumsum(0)[-1] + 1

    wrapped = td.autobatch(total)
    for sizes in (3, 4), (5, 6), (300_000, 400_000):
        xs = [torch.full((n,), 0.1) for n in sizes]
        torch.testing.assert_close(wrapped(xs), loop(total)(xs), rtol=1e-4, atol=0)


def test_long_float32_sum():
    def total(x):
        return (x * 2).sum(0) + 1

    wrapped = td.autobatch(total, fuse=False)
    for sizes in (3, 4), (5, 6), (300_000, 400_000):
        xs = [torch.full((n, 4), 0.1) for n in sizes]
        torch.testing.assert_close(wrapped(xs), loop(total)(xs), rtol=1e-4, atol=0)


@pytest.mark.parametrize("make", [Cell, Positions])
def test_changes_before_a_backward_that_creates_a_graph(make):
    model = make()

    def change():
        for x in model.a.bias.data, *model.buffers():
            x.add_(1)

    compare_gradients(model, change, create_graph=True)
