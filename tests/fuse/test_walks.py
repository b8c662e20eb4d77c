"""Many steps run in one call of compiled code, and change no value or gradient."""

from functools import reduce

import pytest
import torch
from models import assert_same
from torch import nn
from torch.testing import assert_close

import treefold as td
from treefold._ops.context import context
from treefold._trace.trace import Trace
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


def test_rows_are_recycled_without_gradients(counts, monkeypatch):
    monkeypatch.setattr(thresholds, "recycled_numbers", 0)
    module = Reader(CELLS["stock"])
    with torch.no_grad():
        assert_close(td.autobatch(module, fuse=True)(SENTENCES), td.autobatch(module)(SENTENCES))
    assert counts.compiled_steps


class Alternating(nn.Module):
    def __init__(self):
        super().__init__()
        self.odd, self.even = td.batched(nn.Linear(2, 2)), td.batched(nn.Bilinear(2, 2, 2))

    def forward(self, words):
        x = torch.ones(2)
        for word in words:
            x = self.odd(x) if word % 2 else self.even(x, x)
        return x


@pytest.mark.on_default_path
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


def test_a_traced_cell_is_fused(counts):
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
    assert counts.compiled_steps == 9


def test_a_traced_cell_is_not_run_again_and_follows_its_weights(counts, monkeypatch):
    table, layer = nn.Embedding(5, 3, sparse=True), nn.Linear(3, 3)
    cell = td.traced(lambda word, h: layer(table(word) + h).tanh())

    def read(words):
        return reduce(lambda h, word: cell(torch.tensor(word), h), words, torch.ones(3))

    model, weights = td.autobatch(read, fuse=True), [table.weight, *layer.parameters()]
    for change in (
        lambda: layer.weight.requires_grad_(False),
        lambda: layer.weight.requires_grad_(True),
        lambda: setattr(layer.weight, "data", torch.randn(3, 3).t()),
    ):
        change()
        learning = [x for x in weights if x.requires_grad]
        assert_same(model(SENTENCES), torch.stack([*map(read, SENTENCES)]), learning)
    monkeypatch.setattr(Trace, "run", None)
    model(SENTENCES)
    assert counts.compiled_steps == 4 * 9


def test_a_traced_cell_may_get_one_weight_twice(counts):
    a, b, c = weights = [nn.Parameter(torch.randn(3)) for _ in range(3)]
    cell, given = td.traced(lambda x, u, v: (x * u + v).sin() * a), []
    model = td.autobatch(lambda x: cell(x.cos(), *map(td.shared, given)), fuse=True)
    x = torch.randn(4, 3)
    for u, v in [(b, b), (b, c), (a, c), (c, a), (a, a), (c, b)]:
        given[:] = u, v
        assert_same(model(x), (x.cos() * u + v).sin() * a, weights)
    assert counts.compiled_steps == 6


def test_a_traced_cell_sends_no_gradient_to_what_it_reads_without_one(counts):
    a, b, c = weights = [nn.Parameter(torch.randn(3)) for _ in range(3)]
    (spent := c.exp()).sum().backward()  # so that entering its graph would raise

    def cell(x):
        with torch.no_grad():
            y = x * b + spent
        return (x * a + a.detach() * y).tanh() + b.detach()

    x, traced = torch.randn(4, 3, requires_grad=True), td.traced(cell)
    model = td.autobatch(lambda x: traced(traced(x)), fuse=True)
    assert_same(model(x), cell(cell(x)), [x, *weights])
    model(x).sum().backward()
    assert b.grad is None and counts.compiled_steps and counts.kernel_calls


def test_a_traced_cell_outlasts_a_bad_first_batch(counts):
    table = nn.Embedding(5, 3)
    cell = td.traced(lambda word: table(word).tanh())
    model = td.autobatch(lambda word: cell(word + 1), fuse=True)
    with torch.no_grad():
        with pytest.raises(IndexError):
            model(torch.tensor([7, 2]))
        assert_close(model(torch.tensor([1, 2])), table.weight[2:4].tanh())
    assert counts.compiled_steps == 1


def test_what_mixes_rows_is_left_to_torch(monkeypatch):
    monkeypatch.setattr(context, "checks_rows", False)  # as when its probe does not notice
    module = Reader(lambda m, word, x, h: m.gru(x + x.mean(0) * m.scale, h))
    with pytest.warns(UserWarning, match="cell is not fused"):
        assert_like_default(module, SENTENCES)
