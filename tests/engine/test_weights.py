"""Deferred weight gradients: less work, and the same result."""

import pytest
import torch
import torch.nn.functional as F
from models import TREES, Encoder, assert_like_loop, assert_same, loop, loss
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import treefold as td

pytestmark = pytest.mark.usefixtures("small_weights_deferred")


class Cell(nn.Module):
    def __init__(self, function, shape=(4, 8)):
        super().__init__()
        self.function = function
        self.weight, self.bias = nn.Parameter(torch.randn(shape) / 3), nn.Parameter(torch.randn(4))

    def forward(self, x):
        return self.function(x, self.weight, self.bias).tanh()


def operators_making(shape, result):
    """The operators in backward that make a new tensor of this shape, or of its transpose."""
    found = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            made = func(*args, **(kwargs or {}))
            if not func.is_view and sorted(getattr(made, "shape", ())) == sorted(shape):
                found.append(func.overloadpacket.__name__)
            return made

    total = loss(result)
    with Watch():
        total.backward()
    return found


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: F.linear(x, w[0]),
        lambda x, w: F.linear(input=x, weight=w[0]),
        lambda x, w: x @ w[1],
        lambda x, w: torch.matmul(x, w[1]),
        lambda x, w: F.linear(x[:, None], w[0])[:, 0],
    ],
)
def test_a_weight_gradient_is_one_product(product):
    weights = [torch.randn(shape, requires_grad=True) for shape in [(11, 8), (8, 11)]]
    model = td.autobatch(Encoder(lambda x: product(x, weights)[:, :4].tanh()))
    assert operators_making((11, 8), model(TREES)).count("mm") == 1


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.on_default_path
def test_an_embedding_gradient_is_one_scatter(sparse):
    embed = td.batched(nn.Embedding(13, 5, sparse=sparse))
    best = td.batched(lambda x: x.argmax(-1))

    def walk(word):
        return [x := embed(word), x := embed(best(x)), embed(best(x))]

    operators = operators_making((13, 5), td.autobatch(walk)([7, 8]).values)
    copies = int(sparse and torch.__version__ < "2.8")  # torch's own, which it did not call a clone
    assert len([name for name in operators if name != "clone"]) <= 1 + copies and operators
    assert embed.weight.grad.is_sparse == sparse


def force(x, weight, bias):
    energy = F.linear(x, weight, bias).sin().sum()
    return torch.autograd.grad(energy, x, create_graph=True)[0][:, :4]


CELLS = {
    "no bias": lambda: nn.Linear(8, 4, bias=False),
    "matmul": lambda: Cell(lambda x, w, b: x @ w + b, (8, 4)),
    "transposed": lambda: Cell(lambda x, w, b: x @ w.T),
    "3-D": lambda: Cell(lambda x, w, b: F.linear(x.view(-1, 2, 4), w, b).sum(1), (4, 4)),
    "3-D in place": lambda: Cell(lambda x, w, b: F.linear(x[:, None], w, b).relu_()[:, 0]),
    "1-D": lambda: Cell(lambda x, w, b: x[:, :4] + F.linear(b, w, b), (4, 4)),
    "weight on the left": lambda: Cell(lambda x, w, b: (w @ x.T).T),
    "in-place ReLU": lambda: nn.Sequential(nn.Linear(8, 4), nn.ReLU(inplace=True)),
    "computed bias": lambda: Cell(lambda x, w, b: F.linear(x, w, b * 2)),
    "used three ways": lambda: Cell(lambda x, w, b: F.linear(F.linear(x, w) @ w, w, b) * w.sum()),
    "result unused": lambda: Cell(lambda x, w, b: (F.linear(x, w, b), x[:, :4])[1]),
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 4)),
    "inner gradient": lambda: Cell(force),
}


@pytest.mark.parametrize("name", CELLS)
def test_linear_layers_get_the_gradients_of_the_loop(name):
    assert_like_loop(Encoder(CELLS[name]()))


@pytest.mark.parametrize("frozen", ["leaf.weight", "join.cell.0.weight", "join.cell.0.bias"])
def test_a_frozen_weight_gets_no_gradient(frozen):
    encoder = Encoder()
    weight = encoder.get_parameter(frozen).requires_grad_(False)
    assert_like_loop(encoder)
    td.autobatch(encoder)(TREES).sum().backward()
    assert weight.grad is None


@pytest.mark.parametrize(
    "options", [{"sparse": True}, {"padding_idx": 2}, {"padding_idx": -9, "sparse": True}]
)
def test_embedding_options_are_kept(options):
    assert_like_loop(Encoder(**options))


def test_max_norm_still_renormalises():
    assert td.autobatch(Encoder(max_norm=0.1))([1, 2]).norm(dim=1).max() <= 0.1001


def test_tied_weights_add_up():
    encoder, head = Encoder(), td.batched(nn.Linear(4, 10))
    head.weight = encoder.leaf.weight

    def logits(tree):
        return head(encoder(tree))

    assert_same(td.autobatch(logits)(TREES), loop(logits), [*encoder.parameters(), head.bias])


@pytest.mark.parametrize("max_rows", [None, 200])
def test_large_steps_are_added_as_they_come(max_rows):
    encoder = Encoder().double()
    actual = td.autobatch(encoder, max_rows=max_rows)(TREES * 300)
    assert_same(actual, loop(encoder).repeat(300, 1), encoder.parameters())
