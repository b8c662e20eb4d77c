"""What this thread is doing, which decides what calling an operation means."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Final, Literal

if TYPE_CHECKING:
    from treefold._autobatch.constants import Setting
    from treefold._autobatch.recorder import Recorder


class _Context(threading.local):
    recorder: "Recorder | Literal[False] | None" = None
    """Set while an example's own code runs: operations are then recorded. `INSIDE_OPERATION`
    while an operation's code runs: others are then plain calls."""
    setting: "Setting | None" = None
    """The model's, while `check` runs it outside `autobatch`."""
    scratch: dict[Any, Any] | None = None
    """Where operations keep what they compute once per batch."""


INSIDE_OPERATION: Final = False
context = _Context()


@contextmanager
def switched(recorder: "Recorder | Literal[False] | None") -> Iterator[None]:
    before, context.recorder = context.recorder, recorder
    try:
        yield
    finally:
        context.recorder = before


@contextmanager
def with_scratch(scratch: dict[Any, Any]) -> Iterator[None]:
    before, context.scratch = context.scratch, scratch
    try:
        yield
    finally:
        context.scratch = before
