"""A bad index raises on the host, and names its example. The `sim` fixture sees any assert."""

import pytest
import torch
import torch.nn.functional as F
from models import TREES, Encoder
from torch import nn

import treefold as td

BAD = [*TREES[:2], (1, (10, 2)), TREES[3]]


def assert_blames(example, function, *args):
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)") as caught:
        function(*args)
    assert caught.value.example_index == example


@pytest.mark.parametrize("source", ["raw", "weaves", "schedule"])
@pytest.mark.parametrize("grad", [False, True])
def test_a_word_beyond_the_table(device, sim, source, grad):
    model = td.autobatch(Encoder().to(device))
    model(TREES)
    prepare = {"raw": list, "weaves": lambda x: [*map(model.weave, x)], "schedule": model.collate}
    with torch.set_grad_enabled(grad):
        assert_blames(2, model, prepare[source](BAD))


def test_the_same_in_the_first_call_of_all(device, sim):
    assert_blames(0, td.autobatch(Encoder().to(device)), [-1, 2])


@pytest.mark.parametrize("mark", [td.traced, lambda x: x])
@pytest.mark.parametrize("batch", [[[1, 2], [3, 4], [5, 10]], [[1], [2, 3], [4, 10, 5], [1] * 4]])
def test_the_same_among_sentences(device, sim, mark, batch):
    embed = mark(nn.Embedding(10, 4).to(device))
    assert_blames(2, td.autobatch(lambda x: embed(torch.tensor(x, device=device)).sum(0)), batch)


def test_a_label_beyond_the_classes(device, sim, count):
    encoder = Encoder().to(device)
    loss = td.batched(lambda h, label: F.cross_entropy(h, label, reduction="none"))
    model = td.autobatch(lambda tree, label: loss(encoder(tree), label))
    assert not count(model, TREES, [0, -100, 3, 1]).total_of("sync")
    assert_blames(3, model, TREES, [0, -100, 3, 4])


@pytest.mark.parametrize("mark", [td.traced, lambda x: x])
@pytest.mark.parametrize("loss", [F.cross_entropy, lambda x, y: x[torch.arange(len(y)), y].sum()])
def test_the_same_among_a_taggers_labels(device, sim, mark, loss):
    layer = nn.Linear(2, 3).to(device)
    model = td.autobatch(mark(lambda x, labels: loss(layer(x), labels)))
    labels = list(map(torch.tensor, [[0], [1, 2], [0, 3, 1], [1] * 4]))
    assert_blames(2, model, [torch.ones(len(x), 2) for x in labels], labels)


def test_made_up_arguments_cannot_make_it_assert(device, sim):
    embed, layer = nn.Embedding(3, 2).to(device), nn.Linear(2, 2).to(device)
    shifted = td.traced(lambda ids: embed(ids - 1))
    rounded = td.batched(lambda x: embed((x * 5).long().sum(1)))

    def example(x):
        return shifted(layer(x).argmax() + 1) + rounded(layer(x) * 0)

    rows = torch.randn(3, 2, device=device)
    found = td.autobatch(example)(rows)
    assert not sim.take_assert()
    torch.testing.assert_close(found.cpu(), torch.stack([example(x) for x in rows]).cpu())


def test_an_index_that_only_the_device_knows_blames_nobody_but_is_found_by_check(device, sim):
    embed = td.batched(nn.Embedding(3, 2).to(device))
    model = td.autobatch(lambda word: embed(embed(word).sum().long() * 0 + word + 1).sum().item())
    with pytest.raises(RuntimeError, match="device-side assert") as caught:
        model([0, 1, 2, 0])
    assert sim.take_assert() and not hasattr(caught.value, "example_index")
    assert_blames(2, td.check, model, [0, 1, 2, 0])


def test_an_index_never_reaches_another_examples_rows(device, sim):
    model = td.autobatch(td.traced(lambda x, i: x[i].sum()))
    rows = [torch.ones(n, device=device) for n in (2, 3)]
    model(rows, torch.tensor([[0], [1]]).to(device))
    model(rows, torch.tensor([[2], [1]]).to(device))
    assert sim.take_assert()
