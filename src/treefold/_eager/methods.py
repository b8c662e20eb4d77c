"""Give pending values methods that go straight to the recorder.

Torch's own way there, through its argument parser and the stack of modes, would double their cost,
and would leave the example unable to pause.
"""

import sys
import weakref
from types import EllipsisType, MethodDescriptorType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treefold._device.staged import Staged
from treefold._eager.deferred import Deferred, deferred
from treefold._eager.functions import unseen_function
from treefold._eager.recorder import running
from treefold._eager.rows import ROW_CALLS
from treefold._record.builder import TapeBuilder
from treefold._record.pending import Pending, PendingGroup
from treefold._torch.calls import Args, Func
from treefold._torch.frames import may_catch
from treefold._torch.internals import (
    function_mode_count,
    inside_autograd_function,
    without_function_modes,
)

_SIMPLE = frozenset([Pending, int, float, bool, slice, NoneType, EllipsisType])
# Any other class may have its own idea of what an operator does.
_KNOWN = _SIMPLE | {Deferred, PendingGroup, Tensor, Staged, nn.Parameter}
_KNOWN |= {tuple, list, str, torch.Size, torch.dtype, torch.device}
# What torch reports each operator as, so that both ways lead to one signature.
_OPERATORS = {f"__{x}__": x for x in ["add", "sub", "mul", "neg", "matmul", "lt", "le", "gt", "ge"]}
_OPERATORS |= {"__truediv__": "div", "__iadd__": "add_", "__isub__": "sub_", "__imul__": "mul_"}
# With a `__getitem__` of its own, `torch.LongTensor([x])` would take it for a sequence.
_OPERATORS |= {"__setitem__": "__setitem__"}


def _below_autograd(
    _: type, func: object, types: object, args: Args = (), kwargs: object = None
) -> Pending:
    """Handle an operator that torch's C++ calls on a pending value, unseen by the function mode."""
    recorder = running.recorder
    if recorder and func is torch.ops.aten.view.default and inside_autograd_function():
        raise unseen_function()  # which has returned its input as it is
    if recorder and func is torch.ops.aten.detach.default and type(args[0]) is Pending:
        return _variable(recorder.builder, args[0])
    cause = (
        f"a computed value goes to code that treefold cannot follow, which calls {func}. "
        "Mark such a C++ extension with td.batched"
    )
    if recorder:
        recorder.unfollowed = cause
    raise RuntimeError(cause)


def _variable(builder: TapeBuilder, x: Pending) -> Pending:
    """Return a pending value of the same type as `x`, whose `detach` is put off.

    `Variable(x)` sets `requires_grad` after its `detach`, so the flag must be read later.
    """

    def make() -> Tensor:
        with without_function_modes():
            is_leaf = Tensor.requires_grad.__get__(ref())  # type: ignore[attr-defined]
        return own.detach().requires_grad_() if is_leaf else own.detach()

    own = builder.pending(x.row_type, x._value)
    ref = weakref.ref(result := deferred(builder, x.row_type, make))
    return result


def install_methods() -> None:
    """Give the class of pending values its methods, which need the recorder."""
    Pending.__torch_dispatch__ = classmethod(_below_autograd)  # type: ignore[assignment]
    methods = {
        name: name
        for name in dir(Tensor)
        if not name.startswith("_") and isinstance(getattr(Tensor, name), MethodDescriptorType)
    }
    for name, reported in (methods | _OPERATORS).items():
        if name not in vars(Pending):
            setattr(Pending, name, _direct(getattr(Tensor, name), getattr(Tensor, reported)))


def _direct(original: Func, function: Func) -> Func:
    """Return a method that records a call of `function`, or else falls back on `original`."""
    is_operator = original.__name__.startswith("__") and "item" not in original.__name__
    picks_rows, is_view = function in ROW_CALLS, function is Tensor.view

    def method(*args: Any, **kwargs: object) -> object:
        recorder = running.recorder
        if not recorder or function_mode_count() != (calls := recorder.torch_calls).depth:
            return original(*args, **kwargs)
        if picks_rows and not kwargs:
            result = calls.from_python(calls.rows.index, function, args)
            if result is not NotImplemented:
                return result
        # A step's values are contiguous, so `view` would work where a loop handles its error.
        if is_view and may_catch(sys._getframe(1)) and type(x := args[0]) is Pending:
            recorder.aliases.strides.require_viewable(
                recorder.reader.own(x)._value, x.row_type, lambda y: y.view(*args[1:], **kwargs)
            )
        items = (*kwargs.values(), *args) if kwargs else args
        for x in items:
            if type(x) not in _SIMPLE:
                break
        else:
            if is_operator and args[-1] is None:
                return original(*args)
            shortcut = recorder.shortcuts.get((function, *kwargs) if kwargs else function)
            results = shortcut and shortcut(items)
            if results is None:
                return calls.from_python(calls.record, function, args, kwargs)
            return results
        if is_operator and type(args[-1]) is np.ndarray:
            # NumPy would read the value, and lose its gradient.
            return method(args[0], torch.tensor(args[-1]))
        is_known = _KNOWN.issuperset(map(type, items))
        if is_known and (isinstance(args[-1], Tensor) or not is_operator):
            return calls.from_python(calls.call, function, args, kwargs)
        return original(*args, **kwargs)

    return method
