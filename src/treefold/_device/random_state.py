"""Snapshots of the random generators, to see whether code drew from them or to undo that."""

import ctypes
import random
from typing import Any, NamedTuple

import numpy as np
import torch

from treefold._device.generators import global_state, private_generators, set_global_state
from treefold._device.transfers import HOST
from treefold._torch.threads import watch_other_threads

__all__ = ["RandomState", "watch_other_threads"]

_TWISTER_BYTES = 625 * 4  # NumPy's MT19937 keeps 624 words and a position


class RandomState(NamedTuple):
    """The state of the generators that this thread draws from: Python's, NumPy's and torch's.

    Two snapshots compare with `==`. Inside a dry run, torch's generators are the private ones.
    """

    python: tuple[object, ...]
    numpy: tuple[object, ...]
    devices: dict[torch.device, bytes]

    @classmethod
    def capture(cls, device: torch.device) -> "RandomState":
        private = private_generators()
        state_of = private.state if private else global_state
        places = [HOST] if device.type in ("cpu", "meta") else [HOST, device]
        devices = {place: state_of(place).numpy().tobytes() for place in places}
        return cls(random.getstate(), _numpy_state(), devices)

    def restore(self) -> None:
        """Set the generators back.

        A dry run shares Python's and NumPy's with the other threads. So it leaves those two alone
        once another thread has run, which would otherwise get the same numbers twice.
        """
        private = private_generators()
        has_moved = (random.getstate(), _numpy_state()) != (self.python, self.numpy)
        if has_moved and not (private and private.others_ran()):
            random.setstate(self.python)
            np.random.set_state(self.numpy)  # type: ignore[arg-type]
        set_state = private.set_state if private else set_global_state
        for device, saved in self.devices.items():
            set_state(torch.frombuffer(bytearray(saved), dtype=torch.uint8), device)


_last_numpy: tuple[bytes, tuple[object, ...]] = b"", ()


def _numpy_state() -> tuple[object, ...]:
    """Return NumPy's state. It is cached, as `get_state` costs as much as recording 20 calls."""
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
