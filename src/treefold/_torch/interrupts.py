"""Keep Ctrl-C from getting lost while torch's C++ calls back into Python.

Torch's argument parser clears any exception that such a call raises, and other places turn it into
a `RuntimeError`. So what a signal's handler raises there is held, and raised again at a safe point.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType

from treefold._torch.frames import is_library

_SIGNALS = [x for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGALRM", "SIGBREAK")]


class _Held(threading.local):
    error: BaseException | None = None


_held = _Held()


def raise_held_interrupt() -> None:
    """Mark a safe point. The exception stays held, in case it is swallowed here too."""
    if _held.error is not None:
        raise _held.error


@contextmanager
def holding_interrupts() -> Iterator[None]:
    """Run a block that ends with the exception of any signal handler that raises inside it."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {x: own for x in _SIGNALS if is_main and callable(own := signal.getsignal(x))}
    try:
        for number, handler in handlers.items():
            signal.signal(number, partial(_handle, handler))
        yield
    finally:
        try:
            for number, handler in handlers.items():
                if getattr(signal.getsignal(number), "func", None) is _handle:
                    signal.signal(number, handler)
        finally:
            error, _held.error = _held.error, None
            if error is not None:
                raise error from None


def _handle(
    handler: Callable[[int, FrameType | None], object], number: int, frame: FrameType | None
) -> None:
    try:
        handler(number, frame)
    except BaseException as error:
        is_first, _held.error = _held.error is None, error
        if not (is_first and frame and is_library(frame)):
            raise
