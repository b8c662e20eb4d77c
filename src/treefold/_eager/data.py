"""Mark the numbers among a torch call's arguments as data, so that calls may differ in them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from treefold._device.transfers import HOST
from treefold._ops.splitter import Datum
from treefold._record.pending import Pending
from treefold._record.shortcuts import INDEXING
from treefold._torch.calls import Args, Func
from treefold._torch.indexing import integer_axes

_ARITHMETIC = "add sub mul div truediv floordiv floor_divide mod remainder pow eq ne lt le gt ge"
WITH_NUMBERS = INDEXING | {
    function
    for name in _ARITHMETIC.split()
    for form in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
    for owner in (Tensor, torch)
    if (function := getattr(owner, form.format(name), None))
}


def with_data(func: Func, args: Args, floats: torch.dtype) -> Args:
    """Return the arguments, with integer indices and arithmetic operands marked as data.

    `floats` is the dtype that the tape gives to Python's floats.
    """
    if func in INDEXING:
        x, index, *value = args
        return x, _index_as_data(x, index), *[_operand(x, number, floats) for number in value]
    if len(args) != 2 or type(args[1]) is Pending:
        return args
    return args[0], _operand(args[0], args[1], floats)


def _operand(x: object, number: Any, floats: torch.dtype) -> object:
    """Mark a number as data if its tensor would give the same dtype and precision with `x`."""
    cls, dtype = type(number), getattr(x, "dtype", None)
    if cls not in (int, float) and isinstance(number, np.number):
        return _operand(x, number.item(), floats)
    if cls is int and dtype is torch.int64 and abs(number) < 2**63:
        return Datum(number)
    if cls in (int, float) and dtype in (torch.float32, torch.float64):
        is_usual = dtype is floats
        return Datum(float(number) if is_usual else torch.tensor(number, dtype=dtype, device=HOST))
    return number


def _index_as_data(x: Tensor, index: Any) -> object:
    if type(index) is int or isinstance(index, np.integer):
        return _position(x, 0, int(index))
    if type(index) is list and index and all(type(i) is int for i in index):
        return Datum(torch.tensor(index, device=HOST))
    if axes := dict(integer_axes(index)):
        return tuple(_position(x, axes[n], int(i)) if n in axes else i for n, i in enumerate(index))
    return index


def _position(x: Tensor, axis: int, index: int) -> Datum:
    """Mark an index as data. If it is out of bounds, raise now, where the example can catch it."""
    if -x.dim() <= axis < x.dim() and not -(size := x.shape[axis]) <= index < size:
        raise IndexError(
            f"index {index} is out of bounds for dimension {axis % x.dim()} with size {size}"
        )
    return Datum(index)
