"""Tell which code is running, at which of the user's lines, and what it may do next."""

import dis
import gc
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise, takewhile
from pathlib import Path
from traceback import walk_stack, walk_tb
from types import CodeType, FrameType

_LIBRARIES = frozenset(["torch", "treefold", "contextlib", "functools"])
_STANDARD = str(Path(dis.__file__).parent)


_TAKES_TRUTH = re.compile("POP_JUMP.*_IF_(TRUE|FALSE)|UNARY_NOT|TO_BOOL")


def calling_frame() -> FrameType:
    """Return the innermost frame outside the package of the function that asks."""
    frame = sys._getframe(1)
    package = frame.f_globals["__package__"]
    while frame.f_back and frame.f_globals.get("__package__") == package:
        frame = frame.f_back
    return frame


def only_branches(frame: FrameType) -> bool:
    """Tell whether the result of a frame's call goes only to `if`, `while`, `assert` or `not`."""
    return _only_branches(frame.f_code, frame.f_lasti)


def only_tests(frame: FrameType) -> bool:
    """Tell whether the attribute that a frame is getting goes only to `if`, `not` or `is None`."""
    return _only_tests(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=256)
def _only_tests(code: CodeType, offset: int) -> bool:
    steps = [x for x in dis.get_instructions(code) if x.offset > offset]
    first, *rest = [x.opname for x in steps if x.opname != "EXTENDED_ARG"][:2]
    return bool(re.match("POP_JUMP|UNARY_NOT|TO_BOOL", first)) or rest == ["IS_OP"]


def frame_outside() -> FrameType:
    """Return the innermost frame that is not treefold's."""
    frame = sys._getframe(1)
    while frame.f_back and package_in(frame) == "treefold":
        frame = frame.f_back
    return frame


def is_users_own(frame: FrameType) -> bool:
    """Tell whether a frame runs code that is neither Python's nor an installed package's."""
    return not _is_installed(frame.f_code.co_filename)


def may_catch(frame: FrameType) -> bool:
    """Tell whether a frame's call may be in a `try` with an `except`, or under `suppress`."""
    return bool(frame.f_code.co_exceptiontable) and _may_catch(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=256)
def _may_catch(code: CodeType, offset: int) -> bool:
    blocks = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    if not any(x.start <= offset < x.end for x in blocks):
        return False
    names = [x.opname for x in dis.get_instructions(code)]
    is_bare = ("PUSH_EXC_INFO", "POP_TOP") in pairwise(names)
    return is_bare or "CHECK_EXC_MATCH" in names or "suppress" in code.co_names


@lru_cache(maxsize=256)
def _only_branches(code: CodeType, offset: int) -> bool:
    steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    current = max(i for i, x in enumerate(steps) if x.offset <= offset)
    current += steps[current].opname == "PRECALL"  # where Python 3.11 calls some builtins
    is_call = steps[current].opname.startswith("CALL")
    return is_call and bool(_TAKES_TRUTH.fullmatch(steps[current + 1].opname))


def last_argument(frame: FrameType) -> object:
    """Return the last argument of a frame's call if it is just a local variable, or else None."""
    name = _last_argument(frame.f_code, frame.f_lasti)
    return frame.f_locals.get(name) if name else None


@lru_cache(maxsize=256)
def _last_argument(code: CodeType, offset: int) -> str:
    steps = [x for x in dis.get_instructions(code) if x.offset <= offset]
    call = list(takewhile(lambda x: x.opname in ("CALL", "PRECALL"), reversed(steps)))
    load = steps[-len(call) - 1]
    is_local = load.opname in ("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_DEREF")
    is_direct = sum(x.opname == "CALL" for x in call) == 1 and not call[-1].is_jump_target
    return load.argval if is_local and is_direct else ""


def package_in(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_library(frame: FrameType) -> bool:
    """Tell whether a frame runs torch, treefold or a wrapper from Python's library."""
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES


def knows_symbols(frame: FrameType) -> bool:
    """Tell whether a frame runs torch or treefold, which tell symbols from plain numbers."""
    return package_in(frame) in ("torch", "treefold")


def line_in(code: CodeType, number: int) -> str:
    return f"{os.path.basename(code.co_filename)}:{number}"


def users_line() -> str:
    """Return the innermost line that is neither torch's nor treefold's, as `model.py:41`.

    If that is an installed package's, the user's own line that led to it comes first.
    """
    frame: FrameType | None = sys._getframe()
    while frame and is_library(frame):
        frame = frame.f_back
    if (own := frame) is None:
        return "an unknown line"
    while own and (is_library(own) or _is_installed(own.f_code.co_filename)):
        own = own.f_back
    lines = [line_in(x.f_code, x.f_lineno) for x in (own, frame) if x]
    return lines[-1] if own in (frame, None) else "{} (in {})".format(*lines)


def warn(message: str) -> None:
    """Give a warning at the innermost line that is neither torch's nor treefold's."""
    inner = takewhile(is_library, (frame for frame, _ in walk_stack(sys._getframe())))
    warnings.warn(message, stacklevel=1 + len(list(inner)))


@lru_cache(maxsize=1024)
def _is_installed(file: str) -> bool:
    return "-packages" in file or file.startswith((_STANDARD, "<frozen"))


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


def is_refusal(error: BaseException) -> bool:
    """Tell whether treefold has raised an error on purpose, by a `raise` of its own."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or package_in(last.tb_frame) != "treefold":
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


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

    was_collecting = gc.isenabled()
    try:
        gc.disable()  # or its callbacks and finalizers would seem to be calls by the block
        sys.setprofile(both if callable(before) else hook)
        yield
    finally:
        sys.setprofile(before if callable(before) else None)
        if hasattr(before, "enable"):  # cProfile's hook is in C, and only it can set that
            before.enable()
        if was_collecting:
            gc.enable()
