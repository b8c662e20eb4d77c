"""Keys by which a module is lent another function in the place of a built-in class."""

import dis
import sys
from collections.abc import Callable
from functools import lru_cache
from types import CodeType
from typing import Self


class Callee(str):
    """A key of a module's globals that code finds only to call that name, and only if `is_wanted`.

    So `isinstance(x, int)` and `dtype=int` still get the class.
    """

    __hash__ = str.__hash__
    _is_wanted: Callable[[], bool]

    def __new__(cls, name: str, is_wanted: Callable[[], bool]) -> Self:
        key = super().__new__(cls, name)
        key._is_wanted = is_wanted
        return key

    def __eq__(self, other: object) -> bool:
        frame = sys._getframe(1)
        is_called = self._is_wanted() and frame.f_lasti in _loads_of_callees(frame.f_code)
        return is_called and str.__eq__(self, other)


@lru_cache(maxsize=1024)
def _loads_of_callees(code: CodeType) -> frozenset[int]:
    steps = [x for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL"]
    return frozenset(x.offset for x in steps if x.arg and x.arg & 1)
