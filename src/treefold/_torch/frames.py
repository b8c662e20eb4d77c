"""Find the line of the user's code that is running, for reports."""

import sys
from pathlib import Path
from traceback import walk_tb
from types import FrameType

_LIBRARIES = frozenset(["torch", "treefold", "contextlib", "functools"])


def is_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES


def users_line() -> str:
    """As `model.py:41`. It is the innermost line that is neither torch's nor treefold's."""
    frame: FrameType | None = sys._getframe()
    while frame and is_library(frame):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else "an unknown line"


def line_of(error: BaseException) -> str:
    """The same for where an exception was raised."""
    lines = [(x, n) for x, n in walk_tb(error.__traceback__) if not is_library(x)]
    return f"{Path(lines[-1][0].f_code.co_filename).name}:{lines[-1][1]}" if lines else users_line()
