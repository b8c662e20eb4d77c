"""Find the frame that made a torch call, and tell from its bytecode what it may do next."""

import dis
import re
import sys
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType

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
