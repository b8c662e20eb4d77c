"""Where an index's integers apply, and indexing by symbols and 0-d tensors without reading them.

Torch pins a symbol in an index, so it goes to `select` first. Some releases read a 0-d tensor as a
number. There, the basic part of the index is applied first, and the tensors go to `aten.index`.
"""

from collections.abc import Callable
from functools import cache, partial
from types import EllipsisType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treefold._torch.calls import Func, tensors_among
from treefold._torch.internals import without_function_modes

_PLAIN = (int, np.integer, slice, EllipsisType, NoneType)


def integer_axes(index: object) -> list[tuple[int, int]]:
    """Return the place and axis of each integer in a tuple of basic indices. Others give none.

    >>> integer_axes((5, None, slice(2), 5, ..., 5))
    [(0, 0), (3, 2), (5, -1)]
    """
    if type(index) is not tuple or not all(isinstance(x, _PLAIN) for x in index):
        return []
    places = [i for i, x in enumerate(index) if x is not None and type(x) is not bool]
    leading = next((axis for axis, i in enumerate(places) if index[i] is ...), len(places))
    return [
        (i, axis if axis < leading else axis - len(places))
        for axis, i in enumerate(places)
        if isinstance(index[i], int | np.integer)
    ]


def indexing_under_vmap(function: Func) -> Func:
    """Return the function, or an equivalent if it indexes in a way that `vmap` cannot run."""
    if function in (Tensor.__getitem__, Tensor.__setitem__) and not _vmap_can_index():
        return partial(index_by_tensors, function)
    return function


@cache
def _vmap_can_index() -> bool:
    try:
        with without_function_modes():
            torch.vmap(Tensor.__getitem__)(torch.ones(1, 1), torch.zeros(1, dtype=torch.int64))
    except RuntimeError:
        return False
    return True


def index_in_trace(function: Func, x: Tensor, index: object, *value: object) -> object:
    """Run `__getitem__` or `__setitem__` without pinning a symbol or reading a 0-d index."""
    symbols, index = _take_out(_is_symbol, index, x.dim())
    for axis, symbol in reversed(symbols.items()):
        x = x.select(axis, symbol)
    scalars, rest = _take_out(_is_scalar_index, index, x.dim())
    if not (value and scalars and tensors_among(rest)):
        return index_by_tensors(function, x, index, *value)
    where = tuple([scalars.get(axis, slice(None)) for axis in range(x.dim())])
    part = index_by_tensors(Tensor.__getitem__, x, where)  # a copy, which must be written back
    function(part, rest, *value)
    return index_by_tensors(function, x, where, part)


def _take_out(
    is_wanted: Callable[[object], bool], index: object, rank: int
) -> tuple[dict[int, Any], object]:
    """Return some integers of an index by their axes, and the rest of the index.

    Torch also applies integers before all else, so the result's axes stay in the same order.
    """
    items = index if type(index) is tuple else (index,)
    spans = [span for span in map(_span, items) if span is not None]
    if len(spans) < len(items) or not any(map(is_wanted, items)):
        return {}, index
    found, axis = {}, 0
    for item, span in zip(items, spans, strict=True):
        if is_wanted(item):
            found[axis] = item
        axis += rank - sum(spans) if item is ... else span
    return found, tuple([item for item in items if not is_wanted(item)])


def _span(item: object) -> int | None:
    """Count the axes that an item of an index names, or return None if it is of an unusual kind."""
    if item is None or item is ...:
        return 0
    if isinstance(item, Tensor):
        return item.dim() if item.dtype in (torch.bool, torch.uint8) else 1
    is_list = type(item) is list and all(type(i) is int for i in item)
    return 1 if is_list or type(item) is slice or _is_int(item) else None


def index_by_tensors(function: Func, x: Tensor, index: object, *value: Any) -> object:
    """Run `__getitem__` or `__setitem__` without reading the number of a 0-d index."""
    if value and _fits_mask(x, index, *value):  # torch would first test if its length is 1
        torch.ops.aten.index_put_(x, [index], *value)
        return None
    items = index if type(index) is tuple else (index,)
    tensors = [i for i in items if not (i is None or i is ... or type(i) is slice or _is_int(i))]
    if not tensors or not all(map(_is_scalar_index, tensors)):
        return function(x, index, *value)
    view = x[tuple(slice(None) if isinstance(i, Tensor) else i for i in items)]
    axes = [i for i in items if not _is_int(i)]
    skipped = view.dim() - len(axes) + 1
    indices = [
        i if isinstance(i, Tensor) else None
        for i in axes
        for _ in range(skipped if i is ... else 1)
    ]
    if not value:
        return torch.ops.aten.index(view, indices)
    torch.ops.aten.index_put_(view, indices, torch.as_tensor(*value).to(x.device, x.dtype))
    return None


def _fits_mask(x: Tensor, index: object, value: object) -> bool:
    """Tell whether `x[index] = value` has a mask, and a value with a row for each place in that."""
    if not (isinstance(index, Tensor) and isinstance(value, Tensor) and index.dtype is torch.bool):
        return False
    is_alike = value.dtype is x.dtype and value.device == x.device
    return is_alike and 0 < index.dim() <= x.dim() and value.dim() == x.dim() - index.dim() + 1


def _is_int(i: object) -> bool:
    return type(i) is int or _is_symbol(i)


def _is_symbol(i: object) -> bool:
    return issubclass(type(i), torch.SymInt)


def _is_scalar_index(i: object) -> bool:
    return isinstance(i, Tensor) and not i.dim() and i.dtype in (torch.int32, torch.int64)
