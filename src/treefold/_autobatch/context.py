"""What this thread is doing, which decides what calling an operation means."""

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treefold._autobatch.recorder import Recorder


class _Context(threading.local):
    recorder: "Recorder | None" = None
    """Set while an example's own code runs: operations are then recorded."""
    inside_operation = False
    """Set while an operation's code runs: other operations are then plain calls."""


context = _Context()


class switched:
    """Sets the context for a `with` block. A class, because every step pays for one."""

    def __init__(self, recorder: "Recorder | None", inside_operation: bool = False) -> None:
        self._state = {"recorder": recorder, "inside_operation": inside_operation}

    def __enter__(self) -> None:
        state = vars(context)
        self._before = state.copy()
        state.update(self._state)

    def __exit__(self, *_: object) -> None:
        state = vars(context)
        state.clear()
        state.update(self._before)
