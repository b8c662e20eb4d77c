"""Run operations on the devices that `tf.device` names, with copies wherever two meet.

An operation without a device runs where its inputs are. A GPU that the machine lacks is ignored,
and a call that the device has no kernel for runs on the host.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def torch_device(name: str) -> torch.device | None:
    """That of an operation's `device`, if it names one that there is."""
    if not (found := re.search(r"/device:(CPU|GPU)(?::(\d+))?", name)):
        return None
    if found[1] == "CPU":
        return torch.device("cpu")
    if (index := int(found[2] or 0)) >= torch.accelerator.device_count():
        return None
    accelerator: Any = torch.accelerator.current_accelerator()
    return torch.device(accelerator.type, index)


def is_away(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and not x.is_cpu


def placed(function: Callable[..., Any], device: torch.device | None) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        with _Following():
            return function(*(_moved(arguments, device) if device else arguments))

    return call


class _Following(TorchFunctionMode):
    """Brings a call's tensors to the first device among them, or to the one that it writes to."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.numpy:
            return args[0].numpy(force=True)
        tensors = _tensors([*args, *kwargs.values()])
        if (
            func is not torch.Tensor.to
            and (away := next(filter(is_away, tensors), None)) is not None
        ):
            writes = re.fullmatch(".*[^_]_|__setitem__", getattr(func, "__name__", ""))
            device = (tensors[0] if writes else away).device
            if kwargs.get("generator") is not None:
                device = kwargs["generator"].device
            args, kwargs = _moved(args, device), {k: _moved(x, device) for k, x in kwargs.items()}
            try:
                return func(*args, **kwargs)
            except RuntimeError as error:  # CUDA has no integer products, for one
                if writes or "not implemented for" not in str(error):
                    raise
            host = torch.device("cpu")
            args, kwargs = _moved(args, host), {k: _moved(x, host) for k, x in kwargs.items()}
            return _moved(func(*args, **kwargs), device)
        return func(*args, **kwargs)


def _tensors(x: Any) -> list[torch.Tensor]:
    if type(x) in (list, tuple):
        return [y for item in x for y in _tensors(item)]
    return [x] if isinstance(x, torch.Tensor) else []


def _moved(x: Any, device: torch.device) -> Any:
    if type(x) in (list, tuple):
        return type(x)([_moved(item, device) for item in x])
    return x.to(device) if isinstance(x, torch.Tensor) and x.device != device else x
