"""A copy on the host of a model that is on a device, with which a worker records and plans.

Weaves and plans know the model's device only as its home, so they run on the original.
"""

import io
import pickle
from collections.abc import MutableMapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from treefold._device.transfers import HOST, exact
from treefold._ir.values import Setting
from treefold._torch.internals import version

HostCopies = MutableMapping[Tensor, tuple[int, Tensor]]
"""Each weight's version and copy, which all the workers that start together share."""


def _copy_of(x: Tensor, copies: HostCopies) -> Tensor:
    """Return a tensor's copy on the host, which is made again if the tensor has changed."""
    if x not in copies or copies[x][0] != version(x):
        copy = x.detach().to(HOST, copy=True).requires_grad_(x.requires_grad)
        copy = nn.Parameter(copy, x.requires_grad) if isinstance(x, nn.Parameter) else copy
        copies[x] = version(x), copy
    return copies[x][1]


class HostModel:
    """A pickled model whose tensors and home device are replaced by the host's."""

    def __init__(self, model: object, setting: Setting, copies: HostCopies) -> None:
        self._parts: list[Tensor | torch.device] = []
        self._pickled = b""
        parts, file = self._parts, io.BytesIO()

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, x: object) -> int | None:
                if isinstance(x, Tensor) and not x.is_cpu:
                    parts.append(_copy_of(x, copies))
                elif type(x) is torch.device and exact(x) == setting.device:
                    parts.append(HOST)
                else:
                    return None
                return len(parts) - 1

        # Without a copy, the main process records. One on the host could not tell devices apart.
        with suppress(Exception):
            if not setting.is_spread:
                Pickler(file).dump(model)
                self._pickled = file.getvalue()

    @cached_property
    def model(self) -> Any:
        """The copy. Only a worker may open it: beside the original, names would be ambiguous."""
        parts = self._parts

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: int) -> object:
                return parts[place]

        return Unpickler(io.BytesIO(self._pickled)).load()
