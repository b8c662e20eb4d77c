"""Give pending values methods that go straight to the recorder.

Torch's own way there, through its argument parser and the stack of modes, would double their cost.
"""

from collections.abc import Callable
from types import MethodDescriptorType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treefold._ops.context import context
from treefold._record.pending import Pending
from treefold._torch.internals import function_mode_count

_SIMPLE = frozenset([Pending, int, float, bool])
# What torch reports each operator as, so that both ways lead to one signature.
_OPERATORS = {f"__{x}__": x for x in ["add", "sub", "mul", "neg", "matmul", "lt", "le", "gt", "ge"]}
_OPERATORS |= {"__truediv__": "div", "__iadd__": "add_"}


def install_methods() -> None:
    methods = {
        name: name
        for name in dir(Tensor)
        if not name.startswith("_") and isinstance(getattr(Tensor, name), MethodDescriptorType)
    }
    for name, reported in (methods | _OPERATORS).items():
        if name not in vars(Pending):
            setattr(Pending, name, _shortcut(getattr(Tensor, name), getattr(Tensor, reported)))


def _shortcut(original: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        recorder: Any = context.recorder
        if not recorder or function_mode_count() != recorder.torch_calls.depth:
            return original(*args, **kwargs)
        if kwargs:
            simple = _SIMPLE.issuperset(map(type, items := (*kwargs.values(), *args)))
            shortcut = recorder.shortcuts.get((function, *kwargs)) if simple else None
            results = shortcut and shortcut(items)
            return original(*args, **kwargs) if results is None else results
        for x in args:
            if type(x) not in _SIMPLE:
                break
        else:
            shortcut = recorder.shortcuts.get(function)
            results = shortcut and shortcut(args)
            return recorder.torch_calls.record(function, args, None) if results is None else results
        if type(args[-1]) is np.ndarray and original.__name__.startswith("__"):
            # NumPy would read the value, and lose its gradient.
            return method(args[0], torch.tensor(args[-1]))
        return original(*args)

    return method
