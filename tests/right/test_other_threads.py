"""A dry run leaves nothing behind, and takes nothing from the other threads."""

import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import treefold as td
from treefold._device.random_state import RandomState
from treefold._device.transfers import HOST
from treefold._state.dry_run import dry_run
from treefold._torch.threads import watch_other_threads

DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "native_dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "rand_like": lambda x: x + torch.rand_like(x),
    "randn": lambda x: x + torch.randn(x.shape),
    "randint": lambda x: x + torch.randint(9, x.shape),
    "randperm": lambda x: x[..., torch.randperm(x.shape[-1])].cumsum(-1),
    "multinomial": lambda x: torch.multinomial(x.exp(), 4),
    "poisson": lambda x: torch.poisson(x.exp()),
    "rrelu": lambda x: F.rrelu(-x, training=True),
}


@contextmanager
def neighbour():
    """Give a function that runs another one on a thread which lives through the block."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda function: pool.submit(function).result()


class Meanwhile(TorchDispatchMode):
    """Lets another thread run before each kernel, unknown to the code that calls those."""

    def __init__(self, run, function):
        super().__init__()
        self.run_other = lambda: run(function)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.run_other()
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_seeded_first_batch_is_the_same_beside_a_busy_thread(draw):
    x = torch.rand(5, 4)
    with neighbour() as run, Meanwhile(run, lambda: sum(range(1000))):
        torch.manual_seed(1)
        found = td.autobatch(td.batched(draw, mixes_rows=True))(x)
    torch.manual_seed(1)
    assert_close(found, draw(x))


@pytest.mark.parametrize("mark", [lambda f: f, td.traced, td.batched])
@pytest.mark.parametrize("fuse", [False, pytest.param(True, marks=pytest.mark.fuses)])
def test_the_first_batch_draws_what_a_later_one_does(mark, fuse):
    with neighbour() as run:
        noisy = mark(lambda x: F.dropout(x.sin(), 0.5) + torch.rand_like(x))
        model = td.autobatch(lambda x: (run(int), noisy(noisy(x)))[1], fuse=fuse)
        results = []
        for _ in range(2):
            torch.manual_seed(1)
            results.append((model(torch.ones(5, 4)), torch.rand(1)))
    assert_close(*results)


@pytest.mark.parametrize(
    "draw", [random.random, np.random.rand, lambda: torch.rand((), dtype=torch.float64).item()]
)
def test_a_thread_that_draws_beside_a_drawing_probe_never_repeats(draw):
    drawn = []
    with neighbour() as run:
        with Meanwhile(run, lambda: drawn.append(draw())):
            td.autobatch(td.batched(F.dropout))(torch.ones(3, 2))
        drawn += [run(draw) for _ in range(20)]
    assert len(set(drawn)) == len(drawn)


def test_rows_that_mix_are_noticed_beside_a_thread_that_draws():
    with neighbour() as run, Meanwhile(run, lambda: torch.rand(1)):
        mixing = td.batched(lambda x: x.cumsum(0))
        with pytest.raises(RuntimeError, match="mixes rows"):
            td.autobatch(mixing)(torch.randn(3, 2))


def test_a_dry_run_can_repeat_its_draws_without_moving_a_global_generator():
    before = torch.get_rng_state()
    with dry_run(HOST) as seen:
        start = RandomState.capture(HOST)
        first = torch.rand(3)
        assert RandomState.capture(HOST) != start and torch.equal(torch.get_rng_state(), before)
        start.restore()
        assert torch.equal(torch.rand(3), first)
    assert seen.random and torch.equal(torch.get_rng_state(), before)


def test_a_seed_that_is_set_in_a_dry_run_is_undone():
    before = RandomState.capture(HOST)
    with dry_run(HOST):
        torch.manual_seed(5), random.seed(5), np.random.seed(5)
    assert RandomState.capture(HOST) == before


def test_a_dry_run_counts_the_writes_that_a_kernel_leaves_to_its_parts():
    x = torch.zeros(2)
    with dry_run(HOST):
        torch._foreach_add_([x], 1)
    assert x._version > 0


class BuiltLate(nn.Module):
    def forward(self, x):
        if not hasattr(self, "layer"):
            self.layer = nn.Linear(x.shape[-1], 3)
        return self.layer(x)


@pytest.mark.parametrize("make", [lambda: nn.LazyLinear(3), BuiltLate])
def test_layers_made_in_a_probe_get_the_weights_of_the_loop(make):
    def build():
        torch.manual_seed(1)
        return make(), nn.Sequential(make(), nn.Dropout())

    x, (first, second) = torch.ones(4, 3), build()
    expected = second(first(x))
    first, second = (td.batched(layer, mixes_rows=True) for layer in build())
    assert_close(td.autobatch(lambda x: second(first(x)))(x), expected)


@pytest.mark.filterwarnings("ignore:.*is not fused")
@pytest.mark.parametrize("fuse", [False, pytest.param(True, marks=pytest.mark.fuses)])
@pytest.mark.parametrize("in_place", [False, True])
def test_another_threads_writes_to_a_buffer_are_kept(fuse, in_place):
    layer, writes = nn.Linear(2, 2), []
    layer.register_buffer("count", torch.zeros(()))

    def write():
        layer.count = layer.count.add_(1) if in_place else layer.count + 1

    with neighbour() as run:
        cell = td.batched(lambda x: (layer(x), writes.append(run(write)))[0])
        td.autobatch(lambda x: cell(x), fuse=fuse)(torch.ones(3, 2))
    assert layer.count == len(writes)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_dry_runs_own_writes_to_a_buffer_are_undone_beside_a_busy_thread(in_place):
    layer = nn.Identity()
    layer.register_buffer("count", count := torch.zeros(()))
    with neighbour() as run, dry_run(HOST, [layer], swaps=False):
        layer.count = layer.count.add_(1) if in_place else layer.count + 1
        run(int)
    assert layer.count is count and count == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_dry_run_leaves_the_buffers_of_torchscript_alone():
    norm = torch.jit.script(nn.BatchNorm1d(2))
    with dry_run(HOST, swaps=False):
        norm(torch.rand(3, 2))
    assert_close(dict(norm.state_dict()), dict(nn.BatchNorm1d(2).state_dict()))


def test_threads_that_have_run_are_named():
    with neighbour() as run:
        have_run = watch_other_threads()
        assert run(threading.current_thread) in have_run() and None not in have_run()
    with neighbour():
        pass
    assert None in have_run()


@pytest.mark.skipif(sys.platform != "linux", reason="it takes a clock for each thread")
def test_a_thread_that_waits_has_not_run():
    with neighbour() as run:
        thread = run(threading.current_thread)
        # It takes a moment to get from its last job to its wait.
        assert any(thread not in watch_other_threads()() for _ in range(10**5))
