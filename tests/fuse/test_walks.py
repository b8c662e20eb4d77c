"""Many steps run in one call of compiled code, and change no value or gradient."""

import pytest
import torch
from models import assert_same
from torch import nn
from torch.testing import assert_close

import treefold as td
from treefold._ops.context import context
from treefold._tuning import thresholds

pytestmark = [pytest.mark.fuses, pytest.mark.filterwarnings("error:.*not fused")]
WORD, STATE = 7, 3
SENTENCES = [[(3 * i + n) % 5 for i in range(n)] for n in (9, 1, 4, 6, 9, 2)]


class Reader(nn.Module):
    def __init__(self, cell, state=STATE):
        super().__init__()
        self.table, self.deep = nn.Embedding(5, WORD), nn.Linear(WORD, WORD)
        self.gru, self.scale = nn.GRUCell(WORD, state), nn.Parameter(torch.randn(WORD))
        self.embed, self.cell = td.batched(self.table), td.batched(lambda *x: cell(self, *x))

    def forward(self, words):
        h = torch.zeros(self.gru.hidden_size)
        for word in words:
            h = self.cell(word, self.embed(word), h)
        return h


CELLS = {
    "stock": lambda m, word, x, h: m.gru(x, h),
    "lookup and two layers": lambda m, word, x, h: m.gru(m.deep(m.table(word) * m.scale).tanh(), h),
}


def assert_like_default(module, batch, function=None):
    fused, default = (td.autobatch(function or module, fuse=x) for x in (True, False))
    assert_same(fused(batch), default(batch), module.parameters())


@pytest.mark.parametrize("name", CELLS)
def test_a_recurrence_is_one_call(name, walks):
    module = Reader(CELLS[name])
    assert_like_default(module, SENTENCES)
    assert walks[-1] == ({"cell"}, 9)
    with pytest.raises(IndexError) as caught:
        td.autobatch(module, fuse=True)([*SENTENCES, [1, 1, 1, 5]])
    assert caught.value.example_index == len(SENTENCES)


@pytest.mark.parametrize("threads", [1, 3])
def test_large_steps_are_shared_out_and_their_gradients_taken_in_parts(threads, monkeypatch):
    monkeypatch.setattr(thresholds, "emitted_bytes", 0)
    module = Reader(CELLS["stock"], state=53).double()
    torch.set_num_threads(threads)
    try:
        with torch.device("cpu"):
            torch.set_default_dtype(torch.float64)
            assert_like_default(module, SENTENCES * 70)
    finally:
        torch.set_num_threads(1)
        torch.set_default_dtype(torch.float32)


def test_rows_are_recycled_without_gradients(walks, monkeypatch):
    monkeypatch.setattr(thresholds, "recycled_numbers", 0)
    module = Reader(CELLS["stock"])
    with torch.no_grad():
        assert_close(td.autobatch(module, fuse=True)(SENTENCES), td.autobatch(module)(SENTENCES))
    assert walks


class Alternating(nn.Module):
    def __init__(self):
        super().__init__()
        self.odd, self.even = td.batched(nn.Linear(2, 2)), td.batched(nn.Bilinear(2, 2, 2))

    def forward(self, words):
        x = torch.ones(2)
        for word in words:
            x = self.odd(x) if word % 2 else self.even(x, x)
        return x


def test_a_cycle_of_several_operations_is_one_call(walks):
    model = td.autobatch(module := Alternating(), fuse=True)
    model(SENTENCES)
    walks.clear()
    assert_same(model(SENTENCES), td.autobatch(module)(SENTENCES), module.parameters())
    assert [names for names, _ in walks] == [{"odd", "even"}]


def test_steps_between_pauses_are_fused_and_discarded_calls_spoil_nothing(walks):
    layer = nn.Linear(2, 2)
    step, root = td.batched(lambda x: layer(x).tanh()), td.batched(lambda x: x.abs().sqrt())

    def search(start):
        x = step(torch.tensor([start, 1.0]))
        for _ in range(3):
            y = root(x * (start > 0))  # whose derivative at zero is infinite
            x = step(y if y.sum().item() > 0 else x)
        return x

    assert_like_default(layer, [0.0, 1.0, -1.0, 2.0], search)
    assert len(walks) >= 4


def test_a_traced_cell_is_fused(walks):
    class Chain(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.layer = nn.Embedding(5, 3), nn.Linear(6, 3)

        @td.traced
        def step(self, word, h):
            return self.layer(torch.cat([self.table(word), h])).softmax(0) / h.norm()

        def forward(self, words):
            h = torch.ones(3)
            for word in words:
                h = self.step(torch.tensor(word), h)
            return h

    assert_like_default(Chain(), SENTENCES)
    assert walks == [({"step"}, 9)]


def test_what_mixes_rows_is_left_to_torch(monkeypatch):
    monkeypatch.setattr(context, "checks_rows", False)  # as when its probe does not notice
    module = Reader(lambda m, word, x, h: m.gru(x + x.mean(0) * m.scale, h))
    with pytest.warns(UserWarning, match="cell is not fused"):
        assert_like_default(module, SENTENCES)
