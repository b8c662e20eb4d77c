"""Take the methods of pending values straight to the tracer.

Torch's own way there, through its argument parser and the stack of modes, would double their cost.
"""

from collections.abc import Callable
from types import MethodDescriptorType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treefold._autobatch.context import context
from treefold._autobatch.pending import Pending
from treefold._autobatch.spec import NO_KEYWORDS
from treefold._engine.internals import function_mode_count

_SIMPLE = frozenset([Pending, int, float])
# What torch reports each operator as, so that both ways lead to one signature.
_OPERATORS = {f"__{x}__": x for x in ["add", "sub", "mul", "neg", "matmul", "lt", "le", "gt", "ge"]}
_OPERATORS |= {"__truediv__": "div", "__iadd__": "add_"}


def install_shortcuts() -> None:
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
        recorder, x, y = context.recorder, args[0], args[-1]
        if not recorder or kwargs or function_mode_count() != recorder.tracer.depth:
            return original(*args, **kwargs)
        if type(x) is type(y) is Pending and x.example is y.example is recorder.example:
            if len(args) == 1:
                spec: Any = tuple, NO_KEYWORDS, x.row_type
                return recorder.torch_call(function, spec, [x.value], args, None)
            if len(args) == 2:
                spec = tuple, NO_KEYWORDS, x.row_type, y.row_type
                return recorder.torch_call(function, spec, [x.value, y.value], args, None)
        if _SIMPLE.issuperset(map(type, args)):
            return recorder.tracer.record(function, args, None)
        if type(y) is np.ndarray and original.__name__.startswith("__"):
            return method(x, torch.tensor(y))  # NumPy would read the value, and lose its gradient
        return original(*args)

    return method
