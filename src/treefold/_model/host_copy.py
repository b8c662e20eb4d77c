"""A copy on the host of a model that is on a device, with which a worker records and plans.

Weaves and plans know the model's device only as its home, so they run on the original.
"""

import io
import pickle
from contextlib import suppress
from functools import cached_property
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from treefold._device.transfers import exact
from treefold._ir.values import Setting
from treefold._torch.host import HOST
from treefold._torch.internals import version


class HostCopies:
    """Lets all the workers that start together share one copy of each weight."""

    def __init__(self) -> None:
        self._known = WeakIdKeyDictionary()

    def of(self, x: Tensor) -> Tensor:
        before, copy = self._known.get(x, (None, None))
        if before != version(x):
            copy = x.detach().to(HOST, copy=True).requires_grad_(x.requires_grad)
            copy = nn.Parameter(copy, x.requires_grad) if isinstance(x, nn.Parameter) else copy
            self._known[x] = version(x), copy
        found: Tensor = copy
        return found


class HostModel:
    def __init__(self, model: Any, setting: Setting, copies: HostCopies) -> None:
        self._parts: list[Any] = []
        self._pickled = b""
        parts, file = self._parts, io.BytesIO()

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, x: Any) -> int | None:
                if isinstance(x, Tensor) and not x.is_cpu:
                    parts.append(copies.of(x))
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
        """Only for the worker: beside the original, its operations' names would be ambiguous."""
        parts = self._parts

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: int) -> Any:
                return parts[place]

        return Unpickler(io.BytesIO(self._pickled)).load()
