"""Share out the host's time among the phases of a batch, while `explain` asks for that."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

RECORDING, PLANNING, STEPS, PROBING, WATCHING = "recording", "planning", "steps", "probing", ""
_IDLE = nullcontext()


class _Clock(threading.local):
    seconds: dict[str, float] | None = None
    phase, since = RECORDING, 0.0

    def switch(self, phase: str) -> None:
        assert self.seconds is not None
        self.seconds[self.phase] += (now := time.perf_counter()) - self.since
        self.phase, self.since = phase, now


_clock = _Clock()


@contextmanager
def timed() -> Iterator[dict[str, float]]:
    """Gives the seconds of each phase. What is in no other one is recording."""
    before, seconds = dict(vars(_clock)), defaultdict[str, float](float)
    vars(_clock).update(seconds=seconds, phase=RECORDING, since=time.perf_counter())
    try:
        yield seconds
    finally:
        _clock.switch(RECORDING)
        vars(_clock).clear()
        vars(_clock).update(before)


def phase(name: str) -> AbstractContextManager[None]:
    return _IDLE if _clock.seconds is None or _clock.phase == PROBING else _entered(name)


@contextmanager
def _entered(name: str) -> Iterator[None]:
    before = _clock.phase
    _clock.switch(name)
    try:
        yield
    finally:
        _clock.switch(before)
