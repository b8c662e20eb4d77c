"""Decide when a model's code is compiled, and when that is first used.

By default the compiler starts in the background once the model has run for a while, and its library
is taken up when it should have finished. Both moments follow from counts and never from a clock or
the cache, so a seeded run goes over at the same step each time, and rounds alike.
"""

import ctypes
from typing import NamedTuple

from treefold._compile import build
from treefold._tuning import thresholds

_STEPS = 4  # of one function, before it counts as running often
_MAX_PENDING = 4
_STARTING, _PER_FUNCTION = 0.25, 0.006  # the compiler's seconds


class Pending(NamedTuple):
    """A library that is being compiled, and the model's seconds at which it is to be used."""

    library: build.Library
    due: float


class Timetable:
    """One model's running time, as counts estimate it. If `is_eager`, nothing is put off."""

    def __init__(self, is_eager: bool) -> None:
        self._is_eager, self._dues = is_eager, list[float]()
        self.seconds = 0.0

    @property
    def is_eager(self) -> bool:
        return self._is_eager or not thresholds.seconds_before_compiling

    def has_run_long(self, steps: int = _STEPS, share: float = 1) -> bool:
        """Tell whether this share of the time has passed, and a function has run enough steps."""
        is_late = self.seconds >= share * thresholds.seconds_before_compiling
        return self.is_eager or (is_late and steps >= _STEPS)

    def is_due(self, steps: int) -> bool:
        """Tell whether to start on a function that has run so many steps."""
        if self.is_eager or not self.has_run_long(steps):
            return self.is_eager
        self._dues = [x for x in self._dues if x > self.seconds]
        return len(self._dues) < _MAX_PENDING

    def start(self, source: str, name: str, functions: int) -> Pending:
        """Start to compile so many functions. It raises `Unfusable` if there is no compiler."""
        library = build.Library(source, name if self._is_eager else None)
        build.start_runtime(self._is_eager)
        if not self.is_eager:
            self._dues.append(self.seconds + _STARTING + _PER_FUNCTION * functions)
        return Pending(library, 0 if self.is_eager else self._dues[-1])

    def library(self, pending: Pending) -> ctypes.CDLL | None:
        """Return a library once its time has come, and wait for it then if need be."""
        if self.seconds < pending.due:
            return None
        build.runtime()
        return pending.library.load()
