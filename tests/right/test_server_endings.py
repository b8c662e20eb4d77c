"""Every request to a server ends, whatever is raised on its thread."""

import asyncio
import threading

import pytest
import torch

import treefold as td
from treefold._model.scheduler import Scheduler


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt, asyncio.CancelledError])
def test_a_callback_stops_neither_the_server_nor_later_callbacks(error, caplog):
    gate, called = threading.Event(), []

    def fail(_):
        raise error

    with td.autobatch(lambda x: gate.wait() * x).serve() as server:
        futures = [server.submit(torch.tensor(n)) for n in range(3)]
        futures[0].add_done_callback(fail)
        futures[0].add_done_callback(called.append)
        gate.set()
        assert [x.result(30) for x in futures] == [0, 1, 2]
        assert server.submit(torch.tensor(3)).result(30) == 3
    assert called == futures[:1] and "callback" in caplog.text


def test_requests_end_if_the_server_cannot_go_on(monkeypatch):
    gate = threading.Event()

    def exit_at_gate(*_):
        gate.wait()
        raise SystemExit

    monkeypatch.setattr(Scheduler, "advance", exit_at_gate)
    monkeypatch.setattr(Scheduler, "close", exit_at_gate)
    with td.autobatch(abs).serve(max_examples=1) as server:
        futures = [server.submit(n) for n in range(3)]
        gate.set()
        assert [type(x.exception(30)) for x in futures] == [SystemExit] * 3
        with pytest.raises(RuntimeError, match="shut down"):
            server.submit(3)
