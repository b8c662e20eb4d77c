"""Decide where an example's tensors go, for a model that is not all on the host.

A call runs where its weights and pending arguments are, and its constants go there. What the
example makes for the model's device is staged.
"""

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from treefold._device.staged import Staged, device_of, stage
from treefold._device.transfers import HOST, exact, moved
from treefold._ir.containers import leaves
from treefold._ops.context import context
from treefold._ops.namespace import Namespace
from treefold._ops.target import Target, identity
from treefold._record.constants import Constants
from treefold._record.pending import Pending
from treefold._record.weights import Weights
from treefold._torch.calls import Args, Func, Kwargs, tensors_among
from treefold._torch.facts import facts
from treefold._torch.internals import inside_autograd_function, parse_to, without_function_modes

_MAX_STAGED = 2**14  # numbers; a larger tensor is worth a kernel or a copy of its own
_FROM_DATA = {torch.tensor, torch.as_tensor, Tensor.new_tensor}
_FROM_SIZES = {torch.zeros, torch.ones, torch.full, torch.arange, torch.eye, torch.scalar_tensor}
_NEW = {Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_tensor}
_LIKE = {torch.zeros_like, torch.ones_like, torch.full_like}
MOVES = {Tensor.to, Tensor.type_as, Tensor.cuda, Tensor.cpu}
MAY_BE_STAGED = frozenset(_FROM_DATA | _FROM_SIZES | _NEW | _LIKE | MOVES)


def destination(
    func: Func, x: Tensor, *args: Any, **kwargs: Any
) -> tuple[torch.device, torch.dtype]:
    """Return the device and dtype that a call of one of the `MOVES` gives."""
    if func is Tensor.cpu:
        return HOST, x.dtype
    if func is Tensor.cuda:
        index = args[0] if args else kwargs.get("device")
        return exact("cuda" if index is None else index), x.dtype
    if isinstance(other := next(iter([*args, *kwargs.values()]), None), Tensor):
        return device_of(other), other.dtype
    kwargs.pop("copy", None)
    device, dtype = parse_to(*[y for y in args if type(y) is not bool], **kwargs)[:2]
    return device_of(x) if device is None else exact(device), dtype or x.dtype


class Placement:
    """Chooses the device for each call's constants, and stages what examples make."""

    def __init__(self, constants: Constants, weights: Weights, weaving: bool) -> None:
        self._constants, self._weights = constants, weights
        self._home = home = constants.setting.device
        self.stages = context.is_host_copy or (home.type not in ("cpu", "meta") and not weaving)
        self.is_spread = constants.setting.is_spread
        """Whether any weight or value is away from the model's device."""
        self.is_needed = self.is_spread or home != HOST
        self._default = torch.get_default_device() if self.stages else HOST
        self._devices: dict[Hashable, list[torch.device]] = {}

    def spread(self) -> None:
        self.is_spread = self.is_needed = True

    def for_operation(self, target: Target, arguments: Args) -> AbstractContextManager[None]:
        """Open a block in which to split a call. If its weights are spread, tensors stay put."""
        if not self.is_spread:
            return nullcontext()
        with without_function_modes():
            if (key := identity(target.function)) not in self._devices:
                self._devices[key] = Namespace(target.function).devices()
            devices = self._devices[key]
            device = devices[0] if devices else self._device_for(arguments)
        return self._constants.placed(device, (lambda _: True) if devices[1:] else None)

    def for_torch_call(self, func: Func, arguments: object) -> AbstractContextManager[None]:
        """Open a block in which to split a torch call. Any lengths stay on the host."""
        device = self._device_for(arguments) if self.is_spread else self._home
        stays = (lambda x: x.dtype is torch.int64) if facts(func).takes_host_lengths else None
        return self._constants.placed(device, stays)

    def _device_for(self, arguments: object) -> torch.device:
        devices = [
            device_of(x)
            for x in leaves(arguments)
            if isinstance(x, Tensor)
            if isinstance(x, Pending | Staged) or not x.is_cpu or self._weights.static(x)
        ]
        return devices[0] if devices and self._home not in devices else self._home

    def staged(self, func: Func, args: Args, kwargs: Kwargs) -> Tensor | None:
        """Make a call that `MAY_BE_STAGED` on the host, if it makes data for the model's device."""
        tensors = tensors_among((args, kwargs))
        if any(kwargs.get(x) for x in ("requires_grad", "pin_memory")) or "out" in kwargs:
            return None
        if inside_autograd_function():  # whose results must be what they seem
            return None
        if any(type(x) not in (Tensor, Staged, torch.nn.Parameter) for x in tensors):
            return None
        with without_function_modes():
            if context.is_host_copy:
                return self._as_if_sent(*args, **kwargs) if func is Tensor.to else None
            if func in MOVES:
                return self._sent(func, *args, **kwargs)
            like = args[0] if args and (func in _NEW or func in _LIKE) else None
            device = kwargs.get("device") or (self._default if like is None else device_of(like))
            if len(tensors) > (like is not None) or exact(device) != self._home:
                return None
            if like is not None:
                shape = like.shape if func in _LIKE else 0
                args = torch.empty(shape, dtype=like.dtype, device=HOST), *args[1:]
            x: Tensor = func(*args, **kwargs | {"device": HOST})
            if func in _FROM_DATA:  # its memory may be that of an array
                return self._copied(x, x.dtype)
            is_small = x.numel() <= _MAX_STAGED and x.layout == torch.strided
            return stage(x, self._home) if is_small else None

    def _sent(self, func: Func, x: Tensor, *args: object, **kwargs: object) -> Tensor | None:
        if not x.is_cpu or x.requires_grad or x.layout != torch.strided or self._weights.static(x):
            return None
        device, dtype = destination(func, x, *args, **kwargs)
        if device != self._home or "memory_format" in kwargs:
            return None
        copies = kwargs.get("copy") or sum(type(y) is bool for y in args) > 1
        is_there = type(x) is Staged and dtype == x.dtype and not copies
        return x if is_there else self._copied(x, dtype)

    def _as_if_sent(self, x: Tensor, *args: object, **kwargs: object) -> Tensor | None:
        """Copy a tensor in place of a move to the device, so that writes do not reach the data."""
        names_a_device = torch.device in map(type, [*args, *kwargs.values()])
        if not names_a_device or self._weights.static(x):
            return None
        return x.to(destination(Tensor.to, x, *args, **kwargs)[1], copy=True)

    def _copied(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if x.numel() > _MAX_STAGED:
            return moved(x.to(dtype), self._home)
        return stage(x.to(dtype, copy=True), self._home)
