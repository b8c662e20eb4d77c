"""Batches for a device that come from workers, and through DDP and Lightning."""

import pickle
import queue
from typing import NamedTuple

import pytest
import torch
from models import TREES, Encoder, assert_same, loop
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import treefold as td

CALLERS = queue.Queue()  # which does not count as state of the model's


class Unmarked(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.cell = nn.Embedding(10, 4), nn.GRUCell(4, 4)

    def forward(self, tree):
        CALLERS.put(self)
        if isinstance(tree, tuple):
            return self.cell(self(tree[0]), self(tree[1]))
        h = self.embed(torch.tensor(tree, device=self.embed.weight.device))
        return h + torch.ones(4).to(h.device)


def from_worker(model, batch=TREES):
    return next(iter(DataLoader(batch, len(batch), num_workers=1, collate_fn=model.collate)))


def by_pickle(model, batch=TREES):
    """As a worker that is spawned gets its `collate_fn`."""
    return pickle.loads(pickle.dumps(model.collate))(batch)


@pytest.mark.parametrize("prepare", [from_worker, by_pickle])
def test_a_worker_records_and_plans_on_the_host(device, sim, count, prepare):
    model = td.autobatch(module := Unmarked().to(device))
    schedule = prepare(model).pin_memory()
    found = count(lambda: model(schedule).sum().backward())
    assert [found.total_of(x) for x in ("sync", "h2d", "pinned")] == [0, 1, 1]
    assert module not in CALLERS.queue
    assert_same(model(schedule), loop(module), module.parameters())


def test_the_model_may_move_after_the_loader_is_made(device):
    model = td.autobatch(module := Unmarked())
    loader = DataLoader(TREES, 2, num_workers=2, collate_fn=model.collate)
    model.to(device)
    results = torch.cat(list(map(model, loader)))
    assert module not in CALLERS.queue
    assert_same(results, loop(module), module.parameters())


def test_what_a_copy_on_the_host_cannot_tell_is_left_to_the_main_process(device):
    encoder = Encoder().to(device)
    model = td.autobatch(lambda tree: encoder(tree).cpu())
    assert_same(model(from_worker(model)), loop(encoder).cpu(), encoder.parameters())


def test_a_worker_copies_what_is_moved(device):
    layer = nn.Linear(2, 2).to(device)

    def example(x):
        return layer(x.to(device).mul_(2)) - x.to(device)

    model, batch = td.autobatch(example), list(torch.randn(3, 2))
    assert_same(model(by_pickle(model, batch)), loop(example, batch), layer.parameters())


class Node(NamedTuple):
    left: object
    right: object


@pytest.fixture
def ddp(device, tmp_path):
    """Wraps a model on the host, and then takes the path of `device_ids`."""
    store = distributed.FileStore(str(tmp_path / "store"), 1)
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1)

    def wrap(model):
        wrapper = DistributedDataParallel(model)
        wrapper.device_ids = [0]
        return wrapper

    yield wrap
    distributed.destroy_process_group()


@pytest.mark.parametrize("feed", [lambda _, trees: td.each(trees), lambda m, x: m.collate(x)])
def test_ddp_leaves_these_forms_of_a_batch_alone(ddp, feed):
    shared = Node(1, 2)
    for _ in range(2000):  # too deep to copy by recursion, and far too large as a tree
        shared = Node(shared, shared)
    embed = td.batched(nn.Embedding(3, 2))
    model = td.autobatch(nn.Sequential(embed))
    vars(model)["_function"] = lambda tree: embed(int(tree.left is tree.right))
    assert torch.equal(ddp(model)(feed(model, [shared]))[0], embed.weight[1])


def test_ddp_that_copies_trees_is_warned_of(ddp):
    with pytest.warns(UserWarning, match="device_ids"):
        ddp(td.autobatch(Encoder()))(TREES)


def test_lightning_leaves_batches_alone(device):
    utilities = pytest.importorskip("lightning.fabric.utilities")
    model = td.autobatch(Encoder().to(device))
    batch = [td.each(TREES), model.collate(TREES), model.weave(TREES[0])]
    assert list(map(id, utilities.move_data_to_device(batch, device))) == list(map(id, batch))
