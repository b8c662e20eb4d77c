"""Tensors that all examples are given, and loops that write numbers into tensors."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import treefold as td
from treefold._tuning import thresholds

pytestmark = pytest.mark.filterwarnings("ignore")


def pooled(layer):
    def pool(bounds, table):
        start, end = bounds.tolist()
        rows = table.view(-1, 4)[start:end]
        return layer(rows.tanh()).sin().sum(0)

    return pool


@pytest.mark.parametrize("learns", [False, True])
def test_shared_data_of_new_sizes_is_not_traced_in_every_batch(learns, counts):
    layer, traces = nn.Linear(4, 3), []
    model = td.autobatch(pool := pooled(layer))
    for batch in range(12):
        edges = torch.tensor([0, 2, 5, 6, 1100 + batch])
        bounds = torch.stack([edges[:-1], edges[1:]], 1)
        table = torch.randn(1, 1100 + batch, 4, requires_grad=learns)
        results = model(bounds, table=table), torch.stack([pool(x, table) for x in bounds])
        leaves = [layer.weight, table][: 1 + learns]
        found, expected = ((x, torch.autograd.grad(x.square().sum(), leaves)) for x in results)
        assert_close(found, expected, rtol=1e-3, atol=1e-3)
        traces.append(counts.traces)
    assert traces[-1] == traces[-4]


def match(boxes, anchors):
    gaps = (boxes[:, None] - anchors.data[None]).abs().sum(-1)
    best, owners = gaps.argmin(1, keepdim=True), gaps.argmin(0, keepdim=True)
    best.squeeze_(1)
    owners.squeeze_(0)
    for j in range(best.size(0)):
        owners[best[j]] = j
    return (boxes[owners] - anchors.view(-1, 2)).sum(-1)


def test_a_loop_that_writes_its_index_runs_in_lockstep(counts):
    model, traces = td.autobatch(match), []
    for _ in range(6):
        batch, anchors = [torch.randn(n, 2) for n in (3, 5, 2, 7, 4)], torch.randn(2100, 2)
        assert_close(model(batch, anchors=anchors), torch.stack([match(x, anchors) for x in batch]))
        traces.append(counts.traces)
    assert counts.lockstep_batches >= 4
    assert traces[-1] == traces[-3]


def test_a_view_of_shared_data_follows_it_and_passes_on_writes():
    def example(x, table):
        part = table[:5000]
        while x.sum() < 3:
            x = x + part[: len(x)].abs().sum() + 1
        if len(x) == table[-1]:
            part.mul_(2)
        return x.sum()

    model, batch = td.autobatch(example), [torch.zeros(n) - n for n in (1, 2, 3, 4)]
    for last in (0, 0, 0, 2):
        table = torch.cat([torch.rand(6000), torch.tensor([last])])
        expected = torch.stack([example(x, copy) for copy in [table.clone()] for x in batch])
        assert_close(model(batch, table=table), expected)


@pytest.mark.parametrize("take", [lambda x: x[1:], lambda x: x.view(3, -1, 3)])
def test_each_example_reshapes_its_own_view_of_shared_data(take):
    def example(x, table):
        h, view = x[0], take(table)
        for _ in range(len(x)):
            h = -h if h[0] > 0 else h
        view.transpose_(0, 1)
        return view[0].sum() + h, table[2:]

    model, table = td.autobatch(example, stack=False), torch.randn(9000, 3)
    for _ in range(3):
        batch = [torch.randn(n, 3) for n in (2, 3, 4)]
        found = model(batch, table=table)
        assert_close(found, [example(x, table) for x in batch], atol=1e-3, rtol=1e-3)
        assert found[0][1] is not found[1][1]


@pytest.mark.parametrize("stack", [True, False])
def test_a_huge_example_walks_by_itself(stack, counts):
    layer = nn.Linear(4, 4).double()

    def settle(x):
        h = x.mean(0)
        for _ in range(len(x) % 5):
            h = layer((x @ h).softmax(0) @ x)
            if h.sum() > 1:
                break
        return h

    model = td.autobatch(settle, stack=stack)
    for _ in range(3):
        batch = [torch.randn(n, 4).double() for n in (3, 4, 902, 7, 9, 604, 8)]
        results = torch.stack(list(model(batch))), torch.stack(list(map(settle, batch)))
        assert_close(*[(x, torch.autograd.grad(x.sin().sum(), layer.weight)) for x in results])
    assert counts.lockstep_batches == 2


class Box:
    def keep(self, x):
        self.x = x


def walk(x):
    h = x[0]
    for _ in range(len(x)):
        h = -h if h[0] > 0 else h * 0.5
    return h


def sets_an_attribute(x, own, box, array, table):
    box.keep(len(x))
    return walk(x) * box.x


def writes_to_an_array(x, own, box, array, table):
    array[0] = len(x)
    return walk(x) * float(array[0])


ARRAY = np.array([5])


def writes_to_a_global_array(x, own, box, array, table):
    ARRAY[0] = len(x)
    return walk(x) * float(ARRAY[0])


def negates_a_tensor(x, own, box, array, table):
    h = walk(x) * table[0]
    table[1:].neg_()
    return h * table[1]


def keeps_a_view(x, own, box, array, table):
    view, h = table[1:], walk(x)
    own.keep(view)
    return h


def marks_a_view(x, own, box, array, table):
    view, h = table[1:], walk(x)
    setattr(view, "n", getattr(view, "n", 0) + 1)  # noqa: B010
    return h * view.n


@pytest.mark.parametrize(
    "example",
    [
        sets_an_attribute,
        writes_to_an_array,
        writes_to_a_global_array,
        negates_a_tensor,
        keeps_a_view,
        marks_a_view,
    ],
)
def test_what_examples_do_to_shared_objects_shows_even_if_the_last_undoes_it(example, monkeypatch):
    monkeypatch.setattr(thresholds, "is_lockstep_first", True)
    batch, found = [torch.randn(n, 3) for n in (2, 3, 4, 5)], []
    for run in (
        td.autobatch(example),
        lambda *x, **y: torch.stack([*map(partial(example, **y), *x)]),
    ):
        owns, box = [Box() for _ in batch], Box()
        box.keep(5)
        results = run(batch, owns, box=box, array=np.array([5]), table=torch.ones(9000, 3))
        found.append((results, len({id(getattr(x, "x", x)) for x in owns})))
    assert_close(*found)
