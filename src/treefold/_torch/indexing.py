"""Where an index's integers apply, and indexing by 0-d tensors under `vmap`.

Some releases of torch read such a tensor as a number. There, the basic part of the index is applied
first, and the tensors go straight to `aten.index`.
"""

from functools import cache, partial
from types import EllipsisType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treefold._torch.calls import Func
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


def index_by_tensors(function: Func, x: Tensor, index: object, *value: Any) -> object:
    """Run `__getitem__` or `__setitem__` without reading the number of a 0-d index."""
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


def _is_int(i: object) -> bool:
    return type(i) is int or isinstance(i, torch.SymInt)


def _is_scalar_index(i: object) -> bool:
    return isinstance(i, Tensor) and not i.dim() and i.dtype in (torch.int32, torch.int64)
