"""Lend a module another function in the place of a built-in one, as a global of that name."""

import dis
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import Self

Loan = tuple[dict[str, object], str, Callable[..., object]]
"""A module's globals, a key for them, and the function that it is to find there."""

_holders, _lock = Counter[tuple[int, int]](), threading.RLock()  # by the ids of globals and key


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


@contextmanager
def lending(loans: Iterable[Loan]) -> Iterator[None]:
    """Open a block with these loans, except in modules that have such a global of their own."""
    with _lock:
        made = [
            (x, key, f) for x, key, f in loans if (id(x), id(key)) in _holders or str(key) not in x
        ]
        for names, key, function in made:
            names[key] = function
            _holders[id(names), id(key)] += 1
    try:
        yield
    finally:
        with _lock:
            for names, key, _ in made:
                _holders[loan := (id(names), id(key))] -= 1
                if not _holders[loan]:
                    del names[key], _holders[loan]


@lru_cache(maxsize=1024)
def _loads_of_callees(code: CodeType) -> frozenset[int]:
    """Return the offsets at which code loads a global to call it, itself or through `map`."""
    steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    called = [x for x in steps if x.opname == "LOAD_GLOBAL" and x.arg and x.arg & 1]
    mapped = [y for x, y in pairwise(steps) if x.argval == "map" and x in called]
    return frozenset(x.offset for x in called + mapped)
