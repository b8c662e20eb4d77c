"""Look at the stack: for the user's line, which reports name, and for a caller in torch."""

import sys
from pathlib import Path
from traceback import walk_tb
from types import FrameType
from typing import Any

_LIBRARIES = frozenset(["torch", "treefold", "contextlib", "functools"])


def is_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES


def knows_symbols(frame: FrameType) -> bool:
    """Whether it is torch's or treefold's own code, which tells symbols from plain numbers."""
    return str(frame.f_globals.get("__name__")).partition(".")[0] in ("torch", "treefold")


def users_line() -> str:
    """As `model.py:41`. It is the innermost line that is neither torch's nor treefold's."""
    frame: FrameType | None = sys._getframe()
    while frame and is_library(frame):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else "an unknown line"


class CallerTest:
    """Calling it tells whether a function is among the callers.

    A walk up the stack is slow. Each frame refers to its code, so the walk is left out while the
    code has only the two holders that it always has. A trial shows whether counts tell that much.
    """

    def __init__(self, function: Any) -> None:
        self._function, self._code = function, [function.__code__]

        def trial() -> int:
            return sys.getrefcount(code[0])

        code: list[Any] = [trial.__code__.replace()]
        trial.__code__ = code[0]
        idle = sys.getrefcount(code[0])
        self._idle = idle if trial() > idle else 0

    def __call__(self) -> bool:
        if sys.getrefcount(self._code[0]) == self._idle:
            return False
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code is not self._code[0]:
            frame = frame.f_back
        return frame is not None


def line_of(error: BaseException) -> str:
    """The same for where an exception was raised."""
    lines = [(x, n) for x, n in walk_tb(error.__traceback__) if not is_library(x)]
    return f"{Path(lines[-1][0].f_code.co_filename).name}:{lines[-1][1]}" if lines else users_line()
