"""Run examples side by side, so that one can wait for a value while the others catch up.

Each example that waits holds a greenlet; if none waits, one greenlet runs them all. Every switch
happens with torch's per-thread state as the batch found it, so no example sees another's.
"""

import contextvars
import sys
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, nullcontext, suppress
from functools import reduce
from threading import current_thread, local, main_thread
from types import MethodType
from typing import Any, TypeVar

from greenlet import GreenletExit, getcurrent, greenlet

from treefold._ops.context import context
from treefold._record.thread_state import TorchState
from treefold._torch.calls import Func
from treefold._torch.internals import (
    function_modes,
    hooks_and_dispatch_modes,
    inside_autograd_function,
    inside_func_transform,
    inside_tensor_constructor,
)
from treefold._torch.modules import inside_functional_call

Item = TypeVar("Item")
Result = TypeVar("Result")
_AS_IT_IS = nullcontext()
_MAX_FRAMES = 200  # a fork from deeper than this goes on in a fresh greenlet
_MAX_SPARE = 1024  # about 20 MB


class Stop(BaseException):
    """Unwinds one example. No `except Exception` of its own sees it."""


class _Worker(greenlet):
    runner: "Runner | None"
    parent: greenlet
    depth = 0
    """How many forks deep the item that it runs is."""
    is_reusable = False
    """Whether it may be kept. It has its maker's depth of recursion, and outlives its thread."""


def _serve(*_: object) -> None:
    worker: _Worker = getcurrent()  # type: ignore[assignment]
    while worker.runner:
        worker.runner._work(worker)
        worker.runner = None
        if worker.is_reusable and len(_spare.workers) < _MAX_SPARE:
            _spare.workers.append(worker)
            worker.parent.switch()


# Each of torch's C++ errors walks up 64 frames of the C stack. Above a greenlet's own lies whatever
# the thread has put there since, and walking into that crashes. A bound method adds one frame.
_PADDED_SERVE = reduce(MethodType, range(64), _serve)


class _Spare(local):
    """Idle workers. Making a greenlet maps memory, which costs more than the rest of a pause."""

    def __init__(self) -> None:
        self.workers: list[_Worker] = []


_spare = _Spare()


class _Job:
    """Items to run side by side: a batch's examples, or those of one `fork`."""

    def __init__(
        self, function: Func, items: Sequence[object], owner: object, state: TorchState
    ) -> None:
        self.function, self.items, self.owner = function, items, owner
        self.state, self.variables = state, contextvars.copy_context()
        self.open = bool(items)
        """Whether an item is still to be started."""
        self.results: list[Any] = [None] * len(items)
        self.errors: dict[int, BaseException] = {}
        self.started = self.running = self.depth = 0
        self.waiter: greenlet | None = None


class Runner:
    """Decides whose code runs. `max_depth` limits the nesting of forks."""

    def __init__(self, max_depth: int) -> None:
        self.max_depth = max_depth
        self._owner: object = None  # the example whose code is running
        self._forks: list[_Job] = []
        self._ready: deque[greenlet] = deque()
        self._paused: list[greenlet] = []
        self._workers: dict[_Worker, None] = {}  # those that are busy
        self._main, self._closing = getcurrent(), False

    def start(
        self,
        function: Callable[[Item], Result],
        examples: Sequence[Item],
        limit: int | None,
        enter: Callable[[Item | None], None],
    ) -> list[Result]:
        """Add examples once all others have started, and return the list that `advance` fills.

        At most `limit` are in progress. `enter` is told whose code is about to run, or None.
        """
        self._enter: Func = enter
        self._owner = None
        self._batch = _Job(function, examples, None, TorchState.capture())
        self._limit, self._hooks = limit or sys.maxsize, hooks_and_dispatch_modes()
        if self._workers and self._main is not getcurrent():
            try:
                for worker in self._workers:
                    worker.parent = getcurrent()
            except ValueError:
                raise RuntimeError(
                    "a stream whose examples read values must be read by one thread. "
                    "For several, use model.serve."
                ) from None
        self._main = getcurrent()
        return self._batch.results

    def advance(self) -> bool:
        """Run until every example waits or has ended. Tell whether any waits."""
        self._ready += self._paused
        self._paused.clear()
        while self._ready or self._open_job():
            if self._is_resume_next():
                self._ready.popleft().switch()
            else:
                if _spare.workers:
                    worker = _spare.workers.pop()
                else:
                    worker = _Worker(_PADDED_SERVE)
                    is_outermost = self._main.parent is None and not is_deep()
                    worker.is_reusable = is_outermost and current_thread() is main_thread()
                worker.runner, worker.parent, self._workers[worker] = self, self._main, None
                worker.switch()
        self._become(None)
        return bool(self._paused)

    def close(self) -> None:
        """Unwind the examples that wait."""
        self._closing = True
        for worker in reversed(list(self._workers)):
            with suppress(Exception):  # the error that ended the batch is the one to see
                worker.parent = getcurrent()
                worker.throw()
        for held in (self._forks, self._ready, self._paused, self._workers):
            held.clear()
        for name in ("_batch", "_owner", "_enter"):
            vars(self).pop(name, None)

    def can_pause(self) -> bool:
        """Tell whether the running example may switch away.

        It may not within a torch function or handler, since C++ keeps pointers into such a stack,
        nor where the other examples would see what this one has changed for a while.
        """
        if getattr(getcurrent(), "runner", None) is not self or self._closing:
            return False
        state = self._batch.state
        return (
            (state.has_its_modes() or all(map(function_modes().__contains__, state.function_modes)))
            and hooks_and_dispatch_modes() == self._hooks
            and not (inside_tensor_constructor() or inside_autograd_function())
            and not (inside_func_transform() or inside_functional_call())
        )

    def pause(self) -> None:
        """Let the other examples run, and return in the next round."""
        self._paused.append(getcurrent())
        self._suspend()

    def require_running(self) -> None:
        """Stop an example that goes on while the batch is being unwound."""
        if self._closing:
            raise GreenletExit

    def fork(self, function: Callable[[Item], Result], items: list[Item]) -> list[Result]:
        """Run the items here, in order. Whenever one waits, other workers take the rest."""
        state = self._batch.state
        job = _Job(function, items, self._owner, state if state.is_current() else state.capture())
        worker: _Worker = getcurrent()  # type: ignore[assignment]
        job.depth = worker.depth + 1
        if job.depth > self.max_depth:
            raise too_deep(self.max_depth)
        self._forks.append(job)
        if not is_deep():
            while job.open:
                self._run_next(job)
        if job.open or job.running:
            job.waiter = getcurrent()
            self._suspend()
        self._open_job()  # which drops this one
        if job.errors:
            raise job.errors.pop(min(job.errors))
        return job.results

    def _suspend(self) -> None:
        self.require_running()
        owner = self._owner
        try:
            if self._batch.state.is_current():
                self._main.switch()
            else:
                with self._batch.state.entered():
                    self._main.switch()
        finally:
            self._become(owner)

    def _become(self, owner: object) -> None:
        if owner is not self._owner:
            self._owner = owner
            self._enter(owner)

    def _open_job(self) -> _Job | None:
        """Return the job whose next item should start: the innermost fork's, else the batch's."""
        forks, batch = self._forks, self._batch
        while forks and not forks[-1].open:
            forks.pop()
        if forks:
            return forks[-1]
        return batch if batch.open and batch.running < self._limit else None

    def _is_resume_next(self) -> bool:
        """Tell whether a waiting worker is to go on before any item starts.

        A fork's items come first, so that an example does all its work of a round at a stretch.
        Each change of example costs a look at the state that they share.
        """
        return bool(self._ready) and not (self._open_job() and self._forks)

    def _work(self, worker: _Worker) -> None:
        state = self._batch.state
        while not (self._closing or self._is_resume_next()) and (job := self._open_job()):
            self._become(job.owner if job.depth else job.items[job.started])
            with _AS_IT_IS if job.state is state else job.state.entered():
                job.variables.copy().run(self._run_next, job)
            if not state.is_current():  # the item has changed it for good
                state.restore()
        del self._workers[worker]

    def _run_next(self, job: _Job) -> None:
        index = job.started
        job.started += 1
        job.open = job.started < len(job.items)
        job.running += 1
        worker: _Worker = getcurrent()  # type: ignore[assignment]
        outer, worker.depth = worker.depth, job.depth
        try:
            job.results[index] = job.function(job.items[index])
        except (Exception, Stop) as error:
            if not job.depth:
                raise
            job.errors[index], job.open = error, False
        finally:
            job.running -= 1
            worker.depth = outer
        if job.waiter is not None and not (job.open or job.running):
            self._ready.appendleft(job.waiter)


def too_deep(limit: int) -> RecursionError:
    return RecursionError(
        f"an example is nested more than {limit:,} deep. Does it contain itself? "
        "If not, give the model a higher max_calls, or None."
    )


def is_deep(frames: int = _MAX_FRAMES) -> bool:
    """Tell whether the stack has so many frames. By default, a fork then needs a fresh greenlet."""
    try:
        sys._getframe(frames)
    except ValueError:
        return False
    return True


def fork(f: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`[f(x) for x in items]`, with the items side by side, so that siblings pause together.

    Their side effects may then interleave. Python's recursion limit does not apply.

    Args:
        f: A function of one item.
        items: Any iterable, such as a node's children.

    Returns:
        The list of results, in order.

    Raises:
        RecursionError: If forks are nested deeper than a tenth of the model's `max_calls`.

    Examples:
        >>> def depth(tree):
        ...     return 1 + max(td.fork(depth, tree), default=0)
        >>> depth([[], [[]]])
        3
    """
    items = list(items)
    runner: Runner | None = getattr(getcurrent(), "runner", None)
    if runner is None:
        with closing(Runner(context.max_depth)) as runner:
            results = runner.start(lambda _: fork(f, items), [None], None, lambda _: None)
            runner.advance()  # outside a batch, nothing pauses
        return results[0]
    return runner.fork(f, items) if items and runner.can_pause() else [f(x) for x in items]
