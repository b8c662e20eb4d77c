"""How a server accepts, refuses, cancels and ends."""

import asyncio
import queue
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import treefold as td
from treefold._tuning import counts

less = td.batched(lambda x: x - 1)


def count_down(x, started=None, ended=None):
    try:
        while (x := less(x)) != 0:
            if started:
                started.set()
        return x
    finally:
        if ended:
            ended.set()


@pytest.fixture
def model():
    return td.autobatch(count_down, max_calls=None)


def test_a_request_joins_one_in_progress_which_stops_when_cancelled(model):
    started, ended = threading.Event(), threading.Event()
    with model.serve() as server:
        endless = server.submit(-1, started=started, ended=ended)
        assert started.wait(60) and server.submit(3).result(60) == 0
        assert endless.cancel() and ended.wait(60)


def test_a_full_queue_refuses_until_there_is_room(model):
    with model.serve(max_examples=1, max_queue=1) as server:
        first, second = server.submit(-1), server.submit(-1)
        with pytest.raises(queue.Full, match="max_queue"):
            server.submit(1)
        second.cancel()
        third = server.submit(2)
        first.cancel()
    assert third.result(0) == 0 and len(wait([first, second], 0).done) == 2
    with pytest.raises(RuntimeError, match="shut down"):
        server.submit(1)


def test_threads_never_find_it_full_if_each_waits_for_its_answer(model):
    with model.serve(max_examples=4, max_queue=0) as server, ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(lambda i: server.submit(1 + i % 5).result(), range(100)))


def test_asyncio_and_its_timeouts(model):
    async def main():
        async with model.serve() as server:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(server(-1), 0.05)
            return await asyncio.gather(server(3), server("x"), return_exceptions=True)

    result, error = asyncio.run(main())
    assert result == 0 and isinstance(error, TypeError)


def test_shutting_down_can_cancel_everything(model):
    server = model.serve(max_examples=2)
    futures = [server.submit(-1) for _ in range(5)]
    server.shutdown(cancel_futures=True)
    assert all(x.cancelled() for x in futures)


def test_it_outlives_an_example_that_exits():
    with td.autobatch(lambda x: count_down(x) if x else sys.exit()).serve() as server:
        assert isinstance(server.submit(0).exception(60), SystemExit)
        assert server.submit(2).result(60) == 0


def test_neither_retrying_nor_stop_iteration_keeps_a_request_from_ending():
    def example(x):
        while x:
            with suppress(Exception):
                count_down(x)
        next(iter([]))

    async def main():
        async with td.autobatch(example, max_calls=None).serve() as server:
            for x, error in [(-1, TimeoutError), (0, RuntimeError)]:
                with pytest.raises(error):
                    await asyncio.wait_for(server(x), 0.05 if x else 60)

    asyncio.run(main())


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(3, 3), nn.Dropout(1.0)).eval()
        self.layer, self.scale, self.shift = td.batched(nn.Linear(3, 3)), 1.0, torch.zeros(3)

    @td.batched
    def weigh(self, x, weights):
        return x * sum(weights) * self.scale + self.shift

    def forward(self, number, weights):
        x = self.inner(self.layer(torch.full([3], number, dtype=self.layer.weight.dtype)))
        return self.weigh(x * self.inner[0].bias.exp(), td.shared(weights))


def test_requests_that_come_one_at_a_time_find_their_shortcuts_ready():
    with td.autobatch(lambda x: less(x)).serve() as server:
        for _ in range(2):
            before = counts.general_calls
            assert [server.submit(x).result(60) for x in range(20)] == list(range(-1, 19))
    assert counts.general_calls == before


CHANGES = {
    "data": lambda m, _: m.inner[0].bias.data.add_(1),
    "weight": lambda m, _: setattr(m.inner[0], "bias", nn.Parameter(torch.ones(3))),
    "layer": lambda m, _: m.inner.__setitem__(0, nn.Linear(3, 3)),
    "number": lambda m, _: setattr(m, "scale", 3.0),
    "tensor": lambda m, _: setattr(m, "shift", torch.ones(3)),
    "flag": lambda m, _: m.inner[1].train(),
    "dtype": lambda m, _: m.double(),
    "hook": lambda m, _: m.inner[0].register_forward_hook(lambda _, __, y: -y),
    "argument": lambda _, weights: weights.append(4),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_while_it_is_idle_is_seen(change):
    module, weights = Scaled(), [1, 2]
    with td.autobatch(module).serve() as server:
        for number in range(40):
            if number == 30:
                change(module, weights)
            assert_close(server.submit(number, weights).result(60), module(number, weights))


def test_values_that_outlive_their_request_stay_right_and_apart():
    def example(job):
        job.kept = [less(job.number), less(2 * job.number)]

    jobs = [SimpleNamespace(number=i) for i in range(9)]
    with td.autobatch(example).serve() as server:
        for job in jobs:
            server.submit(job).result(60)
    for job in jobs:
        job.kept[0].add_(1)
    assert [[x.item() for x in job.kept] for job in jobs] == [[i, 2 * i - 1] for i in range(9)]


def test_tasks_on_several_loops_are_woken_by_results_errors_and_cancelling(model):
    async def main():
        tasks = [asyncio.create_task(server(x)) for x in [1, 2, "x", -1]]
        assert await server(9) == 0
        ready.wait(60)
        return await asyncio.gather(*tasks, return_exceptions=True)

    server, ready = model.serve(), threading.Barrier(3)
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(asyncio.run, main()) for _ in range(2)]
        ready.wait(60)
        server.submit(30).result(60)
        server.shutdown(cancel_futures=True)
    for one, two, error, endless in map(Future.result, runs):
        assert one == two == 0 and type(error) is TypeError
        assert type(endless) is asyncio.CancelledError
