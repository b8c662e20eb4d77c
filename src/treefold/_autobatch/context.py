"""What this thread is doing, which decides what calling an operation means."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treefold._autobatch.recorder import Recorder


class _Context(threading.local):
    recorder: "Recorder | None" = None
    """Set while an example's own code runs: operations are then recorded."""
    inside_operation = False
    """Set while an operation's code runs: other operations are then plain calls."""


context = _Context()


@contextmanager
def switched(recorder: "Recorder | None", inside_operation: bool = False) -> Iterator[None]:
    before = context.recorder, context.inside_operation
    context.recorder, context.inside_operation = recorder, inside_operation
    try:
        yield
    finally:
        context.recorder, context.inside_operation = before
