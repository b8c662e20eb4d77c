"""Layers on a recurrence's inputs run once for many steps, and change no value or gradient."""

import pytest
import torch
from models import assert_same
from torch import nn
from torch.testing import assert_close

import treefold as td
from treefold._fuse import analysis, segment
from treefold._ops.context import context
from treefold._plan import recycling

pytestmark = [pytest.mark.fuses, pytest.mark.filterwarnings("error:.*not fused")]
WORD, STATE = 7, 3
SENTENCES = [[(3 * i + n) % 5 for i in range(n)] for n in (9, 1, 4, 6, 9, 2)]


class Reader(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.table, self.deep = nn.Embedding(5, WORD), nn.Linear(WORD, WORD)
        self.gru, self.scale = nn.GRUCell(WORD, STATE), nn.Parameter(torch.randn(WORD))
        self.embed, self.cell = td.batched(self.table), td.batched(lambda *x: cell(self, *x))

    def forward(self, words):
        h = torch.zeros(STATE)
        for word in words:
            h = self.cell(word, self.embed(word), h)
        return h


CELLS = {
    "stock": lambda m, word, x, h: m.gru(x, h) + x[:, :STATE],
    "lookup and two layers": lambda m, word, x, h: m.gru(m.deep(m.table(word) * m.scale).tanh(), h),
}


@pytest.fixture
def products(monkeypatch):
    """The rows of each product with a word's vector, or its gradient. A sample has two."""
    rows, linear = [], analysis.linear

    def noting(x, weight, bias):
        rows.extend([len(x)] * (WORD in weight.shape and len(x) != 2))
        return linear(x, weight, bias)

    monkeypatch.setattr(analysis, "linear", noting)
    return rows


@pytest.mark.parametrize("name", CELLS)
def test_input_layers_run_once_each_way(name, products, monkeypatch):
    module = Reader(CELLS[name])
    fused, default = td.autobatch(module, fuse=True), td.autobatch(module)
    fused(SENTENCES).sum().backward()
    assert products == [sum(map(len, SENTENCES))] * (2 if name == "stock" else 4)

    monkeypatch.setattr(segment, "FULL_PRODUCT", 8)  # several groups of steps
    assert_same(fused(SENTENCES), default(SENTENCES), module.parameters())
    with pytest.raises(IndexError) as caught:
        fused([*SENTENCES, [1, 1, 1, 5]])
    assert caught.value.example_index == len(SENTENCES)


def test_rows_are_recycled_around_hoisted_layers(products, monkeypatch):
    monkeypatch.setattr(recycling, "_MIN_RECYCLED", 0)
    monkeypatch.setattr(segment, "FULL_PRODUCT", 12)
    module = Reader(CELLS["stock"])
    with torch.no_grad():
        assert_close(td.autobatch(module, fuse=True)(SENTENCES), td.autobatch(module)(SENTENCES))
    assert products == [15, 12, 4]


def test_what_mixes_rows_stays_in_its_step(monkeypatch):
    monkeypatch.setattr(context, "checks_rows", False)  # as when its probe does not notice
    module = Reader(lambda m, word, x, h: m.gru(x + x.mean(0) * m.scale, h + m.deep(x)[:, :STATE]))
    fused, default = td.autobatch(module, fuse=True), td.autobatch(module)
    assert_same(fused(SENTENCES), default(SENTENCES), module.parameters())
