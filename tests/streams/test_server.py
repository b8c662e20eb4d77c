"""How a server accepts, refuses, cancels and ends."""

import asyncio
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import pytest

import treefold as td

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
