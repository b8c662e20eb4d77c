"""Grad mode, inference mode and autocast as one value.

A call runs later than it is recorded, so it carries the `Mode` that it was made under.

>>> with torch.no_grad():
...     mode = current_mode()
>>> with mode.entered():
...     torch.is_grad_enabled()
False
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import is_grad_enabled, is_inference_mode_enabled

from treefold._torch.internals import any_autocast_enabled, other_device_type

_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")
Autocast = tuple[tuple[str, torch.dtype], ...]
"""Each device type that has autocast on, with its dtype."""


class Mode(NamedTuple):
    grad: bool
    inference: bool = False
    autocast: Autocast = ()

    def entered(self) -> AbstractContextManager[None]:
        """Return a block that runs in this mode."""
        if self == (now := current_mode()):
            return _UNCHANGED
        return _OtherGradMode() if self[1:] == now[1:] else self._switched()

    def restore(self) -> None:
        """Set grad mode and autocast to this mode's. Only a block can switch inference mode."""
        torch.set_grad_enabled(self.grad)
        for device, _ in current_mode().autocast:
            torch.set_autocast_enabled(device, False)
        for device, dtype in self.autocast:
            torch.set_autocast_enabled(device, True)
            torch.set_autocast_dtype(device, dtype)

    @contextmanager
    def _switched(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            stack.enter_context(autocasting(self.autocast))
            # A weight that autocast cached under no_grad would get no gradient afterwards.
            torch.clear_autocast_cache()
            stack.callback(torch.clear_autocast_cache)
            yield


@contextmanager
def autocasting(wanted: Autocast, cache: bool | None = None) -> Iterator[None]:
    """Run a block with autocast on for just these devices."""
    with ExitStack() as stack:
        for device, dtype in (dict.fromkeys(dict(current_mode().autocast)) | dict(wanted)).items():
            stack.enter_context(torch.autocast(device, dtype, dtype is not None, cache))
        yield


class _OtherGradMode:
    """A block in which only grad mode differs, which is by far the most common switch."""

    def __enter__(self) -> None:
        self._before = is_grad_enabled()
        self._switch(not self._before)

    def __exit__(self, *_: object) -> None:
        self._switch(self._before)

    @staticmethod
    def _switch(grad: bool) -> None:
        torch.set_grad_enabled(grad)
        torch.clear_autocast_cache()  # or a weight cached under no_grad would get no gradient


_UNCHANGED = nullcontext()
TRAINING = Mode(grad=True)
_WITHOUT_AUTOCAST = [
    [Mode(grad, inference) for inference in (False, True)] for grad in (False, True)
]


def current_mode() -> Mode:
    mode = _WITHOUT_AUTOCAST[is_grad_enabled()][is_inference_mode_enabled()]
    if not any_autocast_enabled():
        return mode
    devices = filter(torch.is_autocast_enabled, (*_AUTOCAST_DEVICES, other_device_type()))
    return mode._replace(autocast=tuple((d, torch.get_autocast_dtype(d)) for d in devices))
