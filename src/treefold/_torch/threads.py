"""Tell which other Python threads have run since some moment.

Treefold asks before it blames or undoes a change to something that all threads share, such as
Python's global random generator. A thread that has only waited cannot have made the change.
"""

import ctypes
import sys
import threading
import time
from collections.abc import Callable
from ctypes import PYFUNCTYPE, c_uint64, c_void_p
from itertools import count

_interpreter = PYFUNCTYPE(c_void_p)(("PyInterpreterState_Get", ctypes.pythonapi))
_new_state = PYFUNCTYPE(c_void_p, c_void_p)(("PyThreadState_New", ctypes.pythonapi))
_id_of_state = PYFUNCTYPE(c_uint64, c_void_p)(("PyThreadState_GetID", ctypes.pythonapi))
_clear_state = PYFUNCTYPE(None, c_void_p)(("PyThreadState_Clear", ctypes.pythonapi))
_delete_state = PYFUNCTYPE(None, c_void_p)(("PyThreadState_Delete", ctypes.pythonapi))
_own_states = count()

# Some sandboxes advance a thread's clock only every few milliseconds, which would miss a short run.
_HAS_CLOCKS = sys.platform == "linux" and len({time.thread_time_ns() for _ in range(4)}) == 4


def watch_other_threads() -> Callable[[], set[threading.Thread | None]]:
    """Return a function that gives the other threads which have run since this call.

    `None` stands for the threads that were started meanwhile, which may have ended already. Where
    the platform has no processor clock for each thread, every other thread counts as having run.
    """
    started, own = _threads_started(), threading.current_thread()
    clocks = {x: _processor_time(x) for x in threading.enumerate() if x is not own}

    def have_run() -> set[threading.Thread | None]:
        ran: set[threading.Thread | None] = {
            x for x, before in clocks.items() if before is None or _processor_time(x) != before
        }
        return ran if _threads_started() == started else ran | {None}

    return have_run


def _processor_time(thread: threading.Thread) -> int | None:
    """Return the nanoseconds that a thread has run, -1 if it has ended, or None if unknown."""
    if not _HAS_CLOCKS or thread.native_id is None:
        return None
    try:
        # `pthread_getcpuclockid` gives this id too, but may crash if the thread has ended.
        return time.clock_gettime_ns(~thread.native_id << 3 | 6)
    except OSError:
        return -1


def _threads_started() -> int:
    """Count the threads that have ever run Python.

    Python keeps no list of the threads that have ended, but it numbers thread states in order. So
    the number of a spare one is the count, less the spare ones that were made before.
    """
    state = _new_state(_interpreter())
    number: int = _id_of_state(state) - next(_own_states)
    _clear_state(state)
    _delete_state(state)
    return number
