"""The one channel through which `explain` and `check` learn what a batch really did.

While a journal is open on a thread, each layer appends entries to it, of classes that the layer
defines, and says which phase the time goes to. Nothing calls back into the reader.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

RECORDING, PLANNING, STEPS, PROBING = "recording", "planning", "steps", "probing"
_IDLE = nullcontext()


class Journal:
    """What has happened on one thread while it was `journaling`."""

    def __init__(self, is_for_check: bool = False) -> None:
        self.is_for_check = is_for_check
        """Whether steps keep their arguments, and so must all be recorded and run in torch."""
        self.entries: list[object] = []
        self.seconds = defaultdict[str, float](float)
        """The host's time in each phase. Time that is in no other phase counts as recording."""
        self.phase, self._since = RECORDING, time.perf_counter()

    def switch(self, phase: str) -> None:
        """Charge the time so far to the present phase, and start another."""
        self.seconds[self.phase] += (now := time.perf_counter()) - self._since
        self.phase, self._since = phase, now


class _Current(threading.local):
    journal: Journal | None = None


current = _Current()


@contextmanager
def journaling(journal: Journal | None) -> Iterator[None]:
    """Write all that this thread runs within the block into a journal, or with None into none."""
    before, current.journal = current.journal, journal
    try:
        yield
    finally:
        current.journal = before
        if journal:
            journal.switch(RECORDING)


def note(entry: object) -> None:
    """Add an entry to the journal, if one is open. What a probe does on the side is left out."""
    if (journal := current.journal) and journal.phase != PROBING:
        journal.entries.append(entry)


def phase(name: str) -> AbstractContextManager[None]:
    """Count the time of a block towards a phase. All that a probe does counts as probing."""
    journal = current.journal
    return _IDLE if journal is None or journal.phase == PROBING else _entered(journal, name)


@contextmanager
def _entered(journal: Journal, name: str) -> Iterator[None]:
    before = journal.phase
    journal.switch(name)
    try:
        yield
    finally:
        journal.switch(before)
