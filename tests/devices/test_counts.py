"""Kernels, copies and waits, which are what a step costs on a GPU."""

import random
from contextlib import nullcontext

import pytest
import sst
import torch
import torch.nn.functional as F
import zoo
from models import TREES, Encoder, assert_same, loop
from programs import mapped
from sst_data import random_trees
from sst_model import Cells
from torch import nn
from zoo_models import ZOO

import treefold as td

pytestmark = pytest.mark.usefixtures("always_batched")


def train(model, batch):
    result = model(batch)
    (result.values if isinstance(result, td.Ragged) else result).sum().backward()


def assert_flat(count, run, batch, waits=0, copies=2):
    """Four times the examples cost no more. A real device only shows that the batch runs."""
    if count is None:
        run(batch)
        return
    few, many = count(run, batch * 2), count(run, [mapped(own, x) for x in batch * 8])
    assert many.total_of("sync") == waits, many.where("sync")
    assert many.total_of("h2d") <= copies, many.where("h2d")
    assert many.total_of("kernel") <= few.total_of("kernel"), (many - few).where("kernel")


def own(x):
    return x.clone() if isinstance(x, torch.Tensor) else x


@pytest.mark.parametrize("source", ["raw", "weaves", "schedule"])
@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
def test_a_step_has_one_copy_and_no_wait(device, sim, count, source, mode):
    encoder = Encoder().to(device)
    model = td.autobatch(lambda tree: (encoder(tree), [1, 2], 0.5))
    prepare = {"raw": list, "weaves": lambda x: [*map(model.weave, x)], "schedule": model.collate}

    def step(batch):
        with mode():
            states = model(batch)[0]
        return states.requires_grad and states.sum().backward()

    few, many = (count(step, prepare[source](TREES * n)) for n in (2, 20))
    assert (many.total_of("sync"), many.total_of("h2d")) == (0, 1)
    assert many.total_of("kernel") == few.total_of("kernel")


LEAVES = {
    "tensor": lambda m, i, d: m.embed(torch.tensor(i, device=d)),
    "moved": lambda m, i, d: m.embed(torch.LongTensor([i]).to(d))[0],
    "reshaped": lambda m, i, d: m.embed(torch.tensor([i, 0], device=d)[:1].view(1, 1) * 1)[0, 0],
    "zeros": lambda m, i, d: m.embed(torch.tensor(i).to(d)) + torch.zeros(4, device=d),
    "new": lambda m, i, d: m.embed.weight[i] + m.embed.weight.new_ones(4),
    "written": lambda m, i, d: torch.zeros(4, device=d).add_(m.embed.weight[i]),
}


class Tree(nn.Module):
    def __init__(self, leaf, cell):
        super().__init__()
        self.embed, self.cell, self.leaf = nn.Embedding(10, 4), cell, leaf

    def forward(self, tree):
        if not isinstance(tree, tuple):
            return self.leaf(self, tree, self.embed.weight.device)
        left, right = map(self, tree)
        if isinstance(self.cell, nn.LSTMCell):
            return self.cell(left, (right, right))[0]
        if isinstance(self.cell, nn.RNNBase):
            return self.cell(torch.stack([left, right]))[0][-1]
        return self.cell(left, right)


@pytest.mark.parametrize("leaf", LEAVES)
def test_what_a_leaf_makes_for_the_device_goes_in_that_copy(device, count, leaf):
    tree = Tree(LEAVES[leaf], nn.RNNCell(4, 4)).to(device)
    model = td.autobatch(tree)
    assert_same(model(TREES), loop(tree), tree.parameters())
    assert_flat(count, lambda batch: train(model, batch), TREES)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.LSTM, nn.GRU])
@pytest.mark.parametrize("woven_on_host", [False, True])
def test_cells_with_fused_kernels_are_batched(device, count, kind, woven_on_host):
    tree = Tree(LEAVES["tensor"], kind(4, 4))
    model = td.autobatch(tree)
    batch = list(map(model.weave, TREES)) if woven_on_host else TREES
    tree.to(device)
    assert_same(model(batch), loop(tree), tree.parameters())
    if count:
        few, many = (count(train, model, batch * n) for n in (2, 8))
        assert (many.total_of("kernel"), many.total_of("sync")) == (few.total_of("kernel"), 0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("sizes", [[3, 3, 3, 3], [2, 3, 5, 4]])
def test_features_on_the_device_are_not_copied_one_by_one(device, sim, count, mode, sizes):
    layer = nn.Linear(4, 4).to(device)
    with mode():
        shared = torch.randn(4, device=device)
        model = td.autobatch(lambda x: (layer(x) + shared + x).sum(0))
        batch = [torch.randn(n, 4, device=device) for n in sizes]
        assert_flat(count, model, batch)


READS = {
    "item": lambda x: x[0].item(),
    "tolist": lambda x: x.tolist()[0],
    "numpy": lambda x: x.detach().cpu().numpy()[0].item(),
    "cpu first": lambda x: x.cpu().detach().numpy()[0].item(),
    "to": lambda x: x.to("cpu", torch.float64).tolist()[0],
    "strided": lambda x: x.view(2, 2).T[0, :1].item(),
    "bool": lambda x: 1 if x[0] > 0 else -1,
    "group": lambda x: td.ragged([x, x]).tolist()[0][0],
}


@pytest.mark.parametrize("read", READS)
def test_a_round_of_pauses_is_one_wait(device, count, read):
    encoder = Encoder().to(device)

    def example(tree):
        x = encoder(tree)
        for _ in range(3):
            x = encoder.join(x, x) * READS[read](x)
        return x

    model = td.autobatch(example)
    assert_same(model(TREES), loop(example), encoder.parameters())
    assert_flat(count, lambda batch: train(model, batch), TREES, waits=3, copies=4)


def test_values_that_an_earlier_round_computed_are_fetched_together(device, count):
    encoder = Encoder().to(device)

    def example(tree):
        x = encoder(tree)
        y = encoder.join(x, x)
        return y * y.tolist()[0] * x.tolist()[0]

    model = td.autobatch(example)
    assert_same(model(TREES), loop(example), encoder.parameters())
    assert_flat(count, lambda batch: train(model, batch), TREES, waits=2, copies=3)


def test_results_on_the_host_come_in_one_copy(device, count):
    layer = nn.Linear(4, 4).to(device)
    model = td.autobatch(lambda x: td.ragged(layer(x).to("cpu") * 2))
    batch = [torch.randn(n, 4, device=device) for n in (2, 3, 5, 4)]
    assert model(batch).values.is_cpu and model(batch).offsets.is_cpu
    with torch.no_grad():
        assert_flat(count, model, batch, waits=1)


def through_padding(rows):
    return td.Ragged.from_padded(rows.to_padded()[0] * 2, rows.lengths)


@pytest.mark.parametrize(
    "function",
    [td.Ragged.softmax, through_padding, lambda x: td.Ragged.from_packed(x.to_packed())],
)
def test_operations_on_lists_do_not_wait(device, count, function):
    embed, operation = td.batched(nn.Embedding(10, 4).to(device)), td.batched(function)
    model = td.autobatch(lambda words: operation([embed(x) for x in words]))
    batch = [[1, 2], [3], [4, 5, 6]]
    assert_same(model(batch).values, torch.cat(list(map(model.module, batch))), embed.parameters())
    assert_flat(count, lambda batch: train(model, batch), batch, copies=9)
    assert not count or not count(lambda: list(model(batch))).total_of("sync")


def test_a_copy_from_the_users_pinned_memory_waits_as_in_a_loop(device, sim, count):
    buffer, layer = torch.zeros(2**15).pin_memory(), nn.Linear(2**15, 1).to(device)
    model = td.autobatch(lambda number: layer(buffer.fill_(number).to(device)))
    assert count(model, [1, 2, 3]).total_of("sync") == 3


def test_separate_results_are_not_copied_one_by_one(device, count):
    model = td.autobatch(Encoder().to(device), stack=False)
    assert_flat(count, model, TREES)
    results = model(TREES)
    results[0].mul_(2)
    assert_same(torch.stack(results[1:]), loop(model.module, TREES[1:]), model.parameters())


@pytest.mark.parametrize("way", ["marked", "weaves", "blocks"])
def test_the_treebank_step_launches_no_more_kernels_than_hand_batching(device, sim, count, way):
    cells, trees = Cells(30_000, 4, 2).to(device), random.Random(0).sample(random_trees(100), 25)

    def cost(name):
        contender = sst.CONTENDERS[name](cells)
        return count(contender.step, list(map(contender.prepare, trees)))

    ours = cost(way)
    assert ours.total_of("kernel") <= cost("hand").total_of("kernel")
    assert ours.total_of("h2d") == 1
    assert [place for (_, place), _ in ours.where("sync") if "harness" not in place] == []


@pytest.mark.parametrize("name", [name for name in ZOO if name not in zoo.BRANCHING])
def test_a_traced_model_launches_about_as_many_as_hand_batching(device, sim, count, name):
    module, batch = ZOO[name](16, 0)
    batch, model = mapped(lambda x: x.to(device), batch), td.autobatch(td.traced(module.to(device)))
    with torch.device(device):
        torch.testing.assert_close(model(batch), module.by_hand(batch), atol=1e-4, rtol=1e-4)
        ours, by_hand = count(train, model, batch), count(train, module.by_hand, batch)
        assert ours.total_of("kernel") <= 1.5 * by_hand.total_of("kernel"), ours.where("kernel")
        assert_flat(count, lambda batch: train(model, batch), batch, copies=1)


# dense_gcn adds a matrix that it makes to its own data, which no step sees.
@pytest.mark.parametrize("name", sorted({*ZOO} - {*zoo.BRANCHING, "dense_gcn"}))
@pytest.mark.parametrize("mark", [td.traced, lambda f: f], ids=["traced", "unmarked"])
def test_the_indices_for_new_sizes_go_in_one_copy(device, sim, name, mark):
    module, examples = ZOO[name](24, 0)
    examples, model = (
        mapped(lambda x: x.to(device), examples),
        td.autobatch(mark(module.to(device))),
    )
    with torch.device(device):
        train(model, examples[:14])
        with sim.counting() as counts:
            result = model(examples[14:])
            torch.autograd.grad(result.sum(), [*module.parameters()], retain_graph=True)
        assert counts.total_of("h2d") <= 2, counts.where("h2d")
        expected = module.by_hand(examples[14:])
        assert_same(result, expected, module.parameters(), atol=1e-3, rtol=1e-3)


def test_a_number_that_once_equalled_a_size_is_not_taken_for_it(device):
    model = td.autobatch(td.traced(lambda x, k: x[1:].softmax(0)[0] * k))
    batch = [torch.zeros(n, device=device) for n in (3, 5)]
    model(batch, [2, 4])
    assert model(batch, [2**40, 2**42]).tolist() == [2**39, 2**40]


def test_tf32_neither_stops_batching_nor_fails_the_check(device, count, sim):
    weight, matrix = (nn.Parameter(torch.randn(64, 64, device=device)) for _ in range(2))
    model = td.autobatch(lambda x: F.linear(torch.mv(weight, x), matrix).sum(0, keepdim=True))
    batch = list(torch.randn(3, 64, device=device))
    with sim.tf32():
        assert_flat(count, lambda batch: train(model, batch), batch)
        td.check(model, batch)
