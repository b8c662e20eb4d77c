"""Find the line of the user's code that is running, for reports."""

import sys
from pathlib import Path
from types import FrameType

_LIBRARIES = frozenset(["torch", "treefold", "contextlib", "functools"])


def users_line() -> str:
    """As `model.py:41`. It is the innermost line that is neither torch's nor treefold's."""
    frame: FrameType | None = sys._getframe()
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else "an unknown line"
