"""`model.serve`: feed a scheduler from a queue, on a thread of its own, and fill futures."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import count, islice
from typing import Any, Self

from treefold._model.scheduler import Failure, Scheduler
from treefold._torch.settings import Stream, current_stream, set_stream
from treefold._weave.weave import Invocation

_QUIET = 0.002  # seconds without a request, after which no more are waited for


class _Request(Future[object]):
    """A future whose callbacks cannot end the server's thread, or keep later ones from running."""

    def __init__(self, server_thread: threading.Thread) -> None:
        super().__init__()
        self._server_thread = server_thread

    def add_done_callback(self, fn: Callable[[Future[object]], object]) -> None:
        def guarded(future: Future[object]) -> None:
            try:
                fn(future)
            except BaseException:  # `Future` itself lets `SystemExit` and the like through
                if threading.current_thread() is not self._server_thread:
                    raise
                logging.getLogger("concurrent.futures").exception("a callback of %r raised", future)

        super().add_done_callback(guarded)


class Server:
    """What `model.serve` returns. Use it in a `with` or `async with` block.

    In asyncio, `await server(*args, **kwargs)` gives one example's result.

    Examples:
        >>> with td.autobatch(td.batched(lambda x: 2 * x)).serve() as server:
        ...     server.submit(3).result()
        tensor(6)
    """

    def __init__(self, scheduler: Scheduler, max_queue: int) -> None:
        if not (isinstance(max_queue, int) and max_queue >= 0):
            raise ValueError(f"max_queue must be an integer that is 0 or more, not {max_queue!r}")
        self._scheduler, self._max_queue, self._numbers = scheduler, max_queue, count()
        self._changed, self._is_closed = threading.Condition(), False
        self._open: dict[int, Future[object]] = {}  # all that are accepted, until they are done
        self._waiting: dict[int, Invocation] = {}
        self._clients = 0  # how many requests were open when the last round ended
        self._last_seconds = 0.0  # how long that took
        self._awaited = 1  # how many must be waiting for the thread to be woken
        self._answered: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] | None = None
        """While a round's answers are given, what is to wake the tasks that await them."""
        self._thread = threading.Thread(
            target=self._work, args=[current_stream()], name="treefold server", daemon=True
        )
        self._thread.start()

    def submit(self, /, *args: object, **kwargs: object) -> Future[Any]:
        """Ask for the result of one example, from any thread.

        Args:
            *args: The example's arguments, or its weave.
            **kwargs: Its keyword arguments.

        Returns:
            A future, which can be cancelled until it is done.

        Raises:
            queue.Full: If `max_queue` requests are waiting already.
            RuntimeError: If the server is shut down.
        """
        with self._changed:
            if self._is_closed:
                raise RuntimeError("the server is shut down")
            if len(self._open) >= self._scheduler.max_examples + self._max_queue:
                raise queue.Full(
                    f"the server is full, with {self._scheduler.max_examples} requests in progress "
                    f"and {self._max_queue} waiting. Try again later, or raise max_queue."
                )
            index, future = next(self._numbers), _Request(self._thread)
            self._open[index], self._waiting[index] = future, Invocation(args, kwargs)
            future.add_done_callback(partial(self._drop, index))
            if len(self._waiting) >= self._awaited:
                self._changed.notify()
        return future

    async def __call__(self, /, *args: object, **kwargs: object) -> Any:
        """Submit an example and await its result. Cancelling the task cancels the request."""
        future, done = self.submit(*args, **kwargs), asyncio.get_running_loop().create_future()
        future.add_done_callback(partial(self._wake, done))
        try:
            await done
        finally:
            is_cancelled = future.cancel()
        if is_cancelled:
            raise asyncio.CancelledError
        if (error := future.exception()) is not None:  # `result` would miss one that is falsy
            raise error
        return future.result()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Accept no more requests.

        Args:
            wait: Return only when those that were accepted are done.
            cancel_futures: Cancel them, whether they wait or are in progress.
        """
        with self._changed:
            self._is_closed, futures = True, list(self._open.values())
            self._changed.notify()
        for future in futures if cancel_futures else ():
            future.cancel()
        if wait and threading.current_thread() is not self._thread:
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.shutdown)

    def _drop(self, index: int, future: Future[object]) -> None:
        with self._changed:
            self._open.pop(index, None)
            if self._waiting.pop(index, None) is not None:
                future.set_running_or_notify_cancel()

    def _wake(self, done: asyncio.Future[None], _: Future[object]) -> None:
        """Wake a task whose request is done, along with the others of its round if it has any."""
        if threading.current_thread() is self._thread and self._answered is not None:
            self._answered.setdefault(done.get_loop(), []).append(done)
        else:
            _wake_all(done.get_loop(), [done])

    def _work(self, stream: Stream | None) -> None:
        set_stream(stream)  # its creator's, on which the requests' tensors are being made
        # These futures are not marked as running, since they could then not be cancelled.
        started: dict[int, Future[object]] = {}
        try:
            while self._take_turn(started):
                pass
            self._scheduler.close()
        except BaseException as error:  # No request may wait for a thread that has ended.
            with self._changed:
                self._is_closed, futures = True, self._open | started
                self._waiting.clear()
            for future in futures.values():
                with suppress(RuntimeError):  # It has ended already.
                    _answer(future, Failure(error))

    def _take_turn(self, started: dict[int, Future[object]]) -> bool:
        """Admit waiting requests and advance them all once. Return false when none will come."""
        scheduler = self._scheduler
        with self._changed:
            self._changed.wait_for(lambda: started or self._waiting or self._is_closed)
            if not started:
                self._wait_for_others()
            chosen = list(islice(self._waiting, scheduler.room))
            new = {index: self._waiting.pop(index) for index in chosen}
            cancelled = started.keys() - self._open.keys()
            started |= {index: self._open[index] for index in chosen}
            if not started:  # Those that had come may have been cancelled since.
                return not self._is_closed
        for index in cancelled:
            scheduler.cancel(index)
        start = time.monotonic()
        try:
            outcomes = scheduler.advance(new)
        except BaseException as error:  # such as SystemExit, which no example can catch for itself
            outcomes = dict.fromkeys(started, Failure(error))
            scheduler.close()
        with self._changed:  # first, so that whoever is answered finds room to ask again
            self._clients, self._last_seconds = len(self._open), time.monotonic() - start
            for index in outcomes:
                self._open.pop(index, None)
        # Each message to an event loop hands it the GIL, so a loop gets one for the whole round.
        self._answered = answered = dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]]()
        try:
            for index, outcome in outcomes.items():
                _answer(started.pop(index), outcome)
        finally:
            self._answered = None
            for loop, futures in answered.items():
                _wake_all(loop, futures)
        return True

    def _wait_for_others(self) -> None:
        """Wait for as many requests as were open lately, while they keep coming.

        Clients that were answered together ask again together. If the first of them got a round of
        its own, the others would wait for that, and would never share one with it again. The wait
        is limited to half a round, or a steady flow would make the rounds ever larger.
        """
        self._awaited, seen = min(self._clients, self._scheduler.room), 0
        deadline = time.monotonic() + self._last_seconds / 2
        while seen < len(self._waiting) < self._awaited and not self._is_closed:
            if (left := deadline - time.monotonic()) <= 0:
                break
            seen = len(self._waiting)
            self._changed.wait(min(left, _QUIET))
        self._awaited = 1


def _wake_all(loop: asyncio.AbstractEventLoop, futures: list[asyncio.Future[None]]) -> None:
    def wake() -> None:
        for future in futures:
            if not future.cancelled():
                future.set_result(None)

    with suppress(RuntimeError):  # The loop has been closed, so nobody waits.
        loop.call_soon_threadsafe(wake)


def _answer(future: Future[object], outcome: object) -> None:
    if future.set_running_or_notify_cancel():
        if type(outcome) is Failure:
            future.set_exception(_for_asyncio(outcome.error))
        else:
            future.set_result(outcome)


def _for_asyncio(error: BaseException) -> BaseException:
    """Wrap a `StopIteration`, which an asyncio future would refuse and so never end."""
    if not isinstance(error, StopIteration):
        return error
    wrapped = RuntimeError("the model raised StopIteration")
    wrapped.__cause__ = error
    vars(wrapped).update(vars(error))
    return wrapped
