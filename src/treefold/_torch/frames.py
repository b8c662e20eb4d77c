"""Tell which code is running: the user's line, which reports name, or a caller in torch."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from traceback import walk_tb
from types import CodeType, FrameType

_LIBRARIES = frozenset(["torch", "treefold", "contextlib", "functools"])


def package_in(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_library(frame: FrameType) -> bool:
    """Tell whether a frame runs torch, treefold or a wrapper from Python's library."""
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES


def knows_symbols(frame: FrameType) -> bool:
    """Tell whether a frame runs torch or treefold, which tell symbols from plain numbers."""
    return package_in(frame) in ("torch", "treefold")


def line_in(code: CodeType, number: int) -> str:
    return f"{Path(code.co_filename).name}:{number}"


def users_line() -> str:
    """Return the innermost line that is neither torch's nor treefold's, as `model.py:41`."""
    frame: FrameType | None = sys._getframe()
    while frame and is_library(frame):
        frame = frame.f_back
    return line_in(frame.f_code, frame.f_lineno) if frame else "an unknown line"


class CallerTest:
    """A callable that tells whether a given function is among its callers.

    A walk up the stack is slow. Each frame refers to its code, so the walk is left out while the
    code has only the two holders that it always has. A trial shows whether counts tell that much.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        self._function, self._code = function, [function.__code__]

        def trial() -> int:
            return sys.getrefcount(code[0])

        code: list[CodeType] = [trial.__code__.replace()]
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
    """Return the user's innermost line in an exception's traceback."""
    lines = [(x.f_code, n) for x, n in walk_tb(error.__traceback__) if not is_library(x)]
    return line_in(*lines[-1]) if lines else users_line()


@contextmanager
def profiled(hook: Callable[[FrameType, str, object], None]) -> Iterator[None]:
    """Show a hook each call and return within the block, and then put any profiler back."""
    before: object = sys.getprofile()

    def both(frame: FrameType, event: str, argument: object) -> None:
        before(frame, event, argument)  # type: ignore[operator]
        hook(frame, event, argument)

    try:
        sys.setprofile(both if callable(before) else hook)
        yield
    finally:
        sys.setprofile(before if callable(before) else None)
        if hasattr(before, "enable"):  # cProfile's hook is in C, and only it can set that
            before.enable()
