"""oneDNN's products equal torch's own, on whichever processor the tests run."""

import pytest
import torch
import torch.nn.functional as F
from models import TREES, Encoder, assert_like_loop, gradients, loop
from torch import nn
from torch.testing import assert_close

import treefold as td
from treefold._run import products
from treefold._tuning import thresholds

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")


@pytest.fixture(autouse=True)
def _always_onednn(monkeypatch):
    monkeypatch.setattr(thresholds, "prefers_onednn", True)
    monkeypatch.setattr(thresholds, "onednn_side", 1)
    monkeypatch.setattr(thresholds, "onednn_multiplications", 1)
    monkeypatch.setattr(thresholds, "onednn_rows", 1)


LAYOUTS = {
    "plain": lambda *shape: torch.randn(shape),
    "transposed": lambda *shape: torch.randn(shape[::-1]).t(),
    "offset": lambda *shape: torch.randn(2, *shape)[1],
    "strided": lambda *shape: torch.randn(*shape, 2)[..., 0],
    "expanded": lambda *shape: torch.randn(()).expand(shape),
}


@torch.no_grad()
@pytest.mark.parametrize("first", LAYOUTS)
@pytest.mark.parametrize("second", LAYOUTS)
@pytest.mark.parametrize(
    ("rows", "width", "out"), [(7, 5, 9), (37, 9, 5), (67, 2, 3), (1, 3, 1), (4, 1, 2)]
)
def test_any_layout_gives_the_same_products(first, second, rows, width, out):
    x, other = LAYOUTS[first](rows, width), LAYOUTS[second]
    weight, bias, gradient = other(out, width), other(out), other(rows, out)
    assert_close(products.linear(x, weight, bias), F.linear(x, weight, bias))
    assert_close(products.weight_gradient(x, gradient), gradient.T @ x)


def test_a_model_gets_the_gradients_of_the_loop(counts, small_weights_deferred):
    assert_like_loop(Encoder(nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 4))))
    assert counts.onednn_products


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.on_default_path
def test_so_does_one_without_gradients(counts, mode):
    encoder = Encoder(nn.Sequential(nn.Linear(8, 12), nn.ReLU(inplace=True), nn.Linear(12, 4)))
    with mode():
        assert_close(td.autobatch(encoder)(TREES), loop(encoder))
    assert counts.onednn_products


def test_second_derivatives_are_right():
    encoder = Encoder()
    weights = list(encoder.parameters())

    def second(result):
        first = gradients(result, weights, create_graph=True)
        return gradients(torch.cat([x.square().flatten() for x in first]), weights)

    assert_close(second(td.autobatch(encoder)(TREES)), second(loop(encoder)))


@pytest.mark.parametrize("frozen", ["", "weight", "bias"])
def test_a_trace_trains_with_it_to_the_second_derivative(counts, frozen):
    layer, batch = nn.Linear(5, 5), [torch.randn(n, 5) for n in (20, 3, 14)]
    getattr(layer, frozen, torch.ones(1)).requires_grad_(False)
    weights = list(layer.parameters())

    def example(x):
        return (layer(layer(x).relu_()) @ layer.weight).tanh().sum(0)

    def derivatives(result):
        plain = gradients(result, weights, retain_graph=True)
        learning, basis = [x for x in weights if x.requires_grad], torch.eye(15).view(15, 3, 5)
        rows = torch.autograd.grad(result, learning, basis, True, is_grads_batched=True)
        first = gradients(result, weights, create_graph=True)
        return plain, rows, gradients(torch.cat([x.sin().flatten() for x in first]), weights)

    found = derivatives(td.autobatch(example)(batch))
    assert_close(found, derivatives(loop(example, batch)), rtol=1e-3, atol=1e-3)
    assert counts.onednn_products


@pytest.mark.filterwarnings("ignore:.*TF32")
def test_torchs_switch_turns_it_off(counts):
    with torch.backends.mkldnn.flags(enabled=False):
        assert_like_loop(Encoder())
    assert not counts.onednn_products
