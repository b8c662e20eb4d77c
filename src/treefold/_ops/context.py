"""Per-thread state that decides what a call of an operation does.

In an example's own code it is recorded. Inside another operation it is a plain call. Anywhere else
it runs at once, on a batch of one.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any, Final

from treefold._ir.reason import Cause, Reason
from treefold._ir.values import Setting
from treefold._state.effects import Refused

INSIDE_OPERATION: Final = False


class _Context(threading.local):
    recorder: object = None
    """The recorder whose example is running, or `INSIDE_OPERATION`. Only `_eager` calls it."""
    setting: Setting | None = None
    """The model's device and dtype, for operations that run at once outside a recorder."""
    scratch: dict[object, Any] | None = None
    """Where operations keep what they compute once per batch."""
    max_depth = sys.maxsize
    """How deeply forks may nest outside a recorded batch."""
    on_module_call: Callable[[], None] = type(None)
    """Counts a module's call in a plain loop."""
    is_trying = False
    """Whether code that nobody has marked is being tried, to see if it can be traced."""
    is_in_region = False
    """Whether that code is a region, whose trace takes in any marked callee."""
    is_host_copy = False
    """Whether the model is a copy on the host, which a worker has for one on a device."""
    checks_rows = True
    """Whether a probe refuses an operation that mixes rows. `check` says more about one."""


context = _Context()


def refuse_if_trying(what: str) -> None:
    """Keep unmarked code from being traced, since it does something that the user has arranged."""
    if context.is_trying:
        raise Refused(Reason(Cause.MARKED, what))


class switched:
    """A block in which some fields of `context` have other values."""

    def __init__(self, **fields: object) -> None:
        self._fields = fields

    def __enter__(self) -> None:
        self._before = {name: getattr(context, name) for name in self._fields}
        vars(context).update(self._fields)

    def __exit__(self, *_: object) -> None:
        vars(context).update(self._before)
