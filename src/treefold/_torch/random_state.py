"""Snapshots of the global random generators, to see whether code drew from them or to undo that."""

import ctypes
import multiprocessing
import random
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

_NOISE = 4e-5  # seconds between two readings of the clocks
_TWISTER_BYTES = 625 * 4  # NumPy's MT19937 keeps 624 words and a position


class RandomState(NamedTuple):
    """The generators of Python, NumPy and torch. Two snapshots compare with `==`."""

    python: Any
    numpy: Any
    devices: dict[torch.device, bytes]

    @classmethod
    def capture(cls, device: torch.device) -> "RandomState":
        states = {torch.device("cpu"): torch.get_rng_state()}
        if device.type not in ("cpu", "meta"):
            states[device] = torch.get_device_module(device).get_rng_state(device)
        devices = {place: state.numpy().tobytes() for place, state in states.items()}
        return cls(random.getstate(), _numpy_state(), devices)

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        for device, saved in self.devices.items():
            state = torch.frombuffer(bytearray(saved), dtype=torch.uint8)
            if device.type == "cpu":
                torch.set_rng_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)


_last_numpy: tuple[bytes, Any] = b"", None


def _numpy_state() -> Any:
    """`get_state` takes as long as recording twenty calls, so ask only if the words changed."""
    global _last_numpy
    generator: Any = np.random.get_bit_generator()  # type: ignore[attr-defined,unused-ignore]
    before, state = _last_numpy
    is_twister = type(generator) is np.random.MT19937
    words = ctypes.string_at(generator.ctypes.state_address, _TWISTER_BYTES) if is_twister else b""
    # A normal deviate that was left over from the last draw is used up without changing them.
    if not words or words != before or state[3]:
        name, key, *rest = np.random.get_state()
        state = name, np.asarray(key).tolist(), *rest
        _last_numpy = words, state
    return state


def watch_other_threads() -> Callable[[], bool]:
    """A way to ask whether another thread has run since, and so may have drawn numbers too."""
    if _has_helper_threads():  # whose time would make a seeded run depend on chance
        own = threading.current_thread()
        return lambda: any(x is not own and not x.daemon for x in threading.enumerate())
    start = time.process_time() - time.thread_time()
    return lambda: time.process_time() - time.thread_time() - start > _NOISE


def _has_helper_threads() -> bool:
    """Those of torch's kernels, ranks and loaders, which draw nothing."""
    return (
        torch.get_num_threads() > 1
        or torch.cuda.is_initialized()
        or (torch.distributed.is_available() and torch.distributed.is_initialized())
        or bool(multiprocessing.active_children())
    )
