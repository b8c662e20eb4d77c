"""Tell whether a change may be another thread's, and so must never be undone."""

import threading
from collections.abc import Sequence

from treefold._state.code import is_standard
from treefold._state.reach import Reach
from treefold._state.snapshot import Change
from treefold._state.usage import Purpose
from treefold._torch.internals import without_function_modes
from treefold._torch.threads import watch_other_threads


class OtherThreads:
    """Watches which other threads run, from the moment when it is made."""

    def __init__(self) -> None:
        self._have_run = watch_other_threads()

    def may_have_made(self, changes: Sequence[Change]) -> bool:
        """Tell whether a thread has run meanwhile that can reach any of the changed places."""
        threads = [x for x in self._have_run() if x is not None] if changes else []
        if any(map(_may_run_anything, threads)):
            return True
        reach = Reach(Purpose.EXAMPLES)
        with without_function_modes():
            reach.add([x for thread in threads for x in (type(thread).run, *vars(thread).values())])
        places = {(id(x.holder), x.key) for x in reach.places}
        return any((id(x.place.holder), x.place.key) in places for x in changes)


def _may_run_anything(thread: threading.Thread) -> bool:
    """Tell whether a thread's work is unknown, as for the main thread or one of a pool."""
    target = vars(thread).get("_target")
    return thread is threading.main_thread() or is_standard(getattr(target, "__module__", ""))
