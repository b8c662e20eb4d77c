"""Split the arguments of code for one example into operands, a form, and the call's details.

Such code is a torch function or a traced one. `forms` says what a form and its details are.
"""

import functools
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from treefold._device.staged import Staged, device_of, unstage
from treefold._eager.groups import in_one_piece
from treefold._eager.writes import Writes
from treefold._ir.containers import Keyed, split_any
from treefold._ir.rows import RowType
from treefold._ir.structure import Static
from treefold._ir.values import materialise
from treefold._ops.arguments import NO_KEYWORDS, Key
from treefold._ops.forms import Details, is_number
from treefold._ragged.ragged import is_group
from treefold._record.builder import TapeBuilder
from treefold._record.pending import Pending, PendingGroup
from treefold._record.weights import Weights
from treefold._torch.internals import without_function_modes

# Stacking copies a tensor for each call. Past this size, one that many calls use is passed whole.
MAX_STACKED_REUSED, _MAX_USES = 2**12, 16
_CONSTANTS = frozenset([str, bool, type(None), type(...), torch.dtype])
OPTIONS = _CONSTANTS | {int, float}


class Datum:
    """A number that is stacked like a tensor, so that calls with different ones share a step."""

    __slots__ = ("number",)

    def __init__(self, number: float | Tensor) -> None:
        self.number = number


class LiftedArguments:
    """After each call of `split`, it holds that call's operands."""

    def __init__(self, builder: TapeBuilder, weights: Weights, writes: Writes) -> None:
        self._builder, self._weights, self._writes = builder, weights, writes

    def split(
        self,
        function: Any,
        args: Iterable[Any],
        kwargs: dict[str, Any] | None,
        traced: bool = False,
    ) -> tuple[Key, Details]:
        """The form of `(kwargs, *args)`, and the details."""
        self.operands: list[int] = []
        self.groups: tuple[int, ...] = ()
        """Which operands came from `td.ragged`."""
        self._types: list[Any] = []
        self._numbers: list[float] = []
        self._function, self._traced = function, traced
        key = self._keys([tuple, self._keywords(kwargs) if kwargs else NO_KEYWORDS], args)
        return key, (*self._types, *self._numbers)

    def _keys(self, key: list[Any], items: Iterable[Any]) -> Key:
        example = self._builder.example
        for x in items:
            kind = type(x)
            if kind is Pending and x.example is example:
                self.operands.append(x.value)
                self._types.append(x.row_type)
                key.append(x.row_type.pattern)
            elif kind is int and -(2**52) < x < 2**52:
                self._numbers.append(x)
                key.append(int)
            else:
                key.append(_constant(x) if kind in _CONSTANTS else self._key(x))
        return tuple(key)

    def _keywords(self, kwargs: dict[str, Any]) -> Key:
        if self._traced or not OPTIONS.issuperset(map(type, kwargs.values())):
            return self._key(kwargs)
        key, numbers = _options(**kwargs)
        self._numbers += numbers
        return key

    def _key(self, x: Any) -> Key:
        kind = type(x)
        if kind is list or kind is tuple:
            return self._keys([kind], x)
        if kind is Datum:
            return self._stacked(x.number)
        if kind is PendingGroup and x.example is self._builder.example:
            self.groups += (len(self.operands),)
            self.operands.append(in_one_piece(x))
            self._types.append(x.row_type)
            return x.row_type.pattern
        if kind is Tensor or isinstance(x, Tensor):
            return self._tensor(x if kind is Tensor else materialise(x))
        if isinstance(x, np.ndarray) and not self._traced:
            return self._stacked(torch.from_numpy(x.copy()))
        x = x.item() if isinstance(x, np.generic) else x
        if is_number(x, self._traced):
            self._numbers.append(x)
            return type(x)
        if kind is torch.Size and not self._traced:
            return self._keys([tuple], x)
        if parts := split_any(x):
            return self._keys([parts[0]], parts[1])
        return x if kind is Static else Static(x)

    def _tensor(self, x: Tensor) -> Key:
        if static := self._weights.static(x):
            return (
                self._stacked(static.value) if self._weights.is_data(x, self._function) else static
            )
        if x.layout != torch.strided:
            return Static(x)
        if self._traced and is_group(x):
            self.groups += (len(self.operands),)
        if x.numel() > MAX_STACKED_REUSED and (whole := self._if_reused(x)) is not None:
            return Static(whole)
        return self._stacked(x)

    def add_staged(self, x: Tensor) -> tuple[RowType, int] | None:
        with without_function_modes():
            return self.add_data(x)

    def add_data(self, x: Tensor) -> tuple[RowType, int] | None:
        """The type and value of a real tensor that is surely one example's own."""
        builder, weights = self._builder, self._weights
        if (id(x) in weights.suspects or vars(x)) and weights.static(x):
            return None
        if x.layout is not torch.strided or x.numel() > MAX_STACKED_REUSED:
            return None
        if builder.has_stand_ins and self._writes.has_adopted(x):
            return None
        is_home = device_of(x) == builder.constants.setting.device
        return builder.constants.add_tensor(x) if is_home else None

    @cached_property
    def _large(self) -> WeakTensorKeyDictionary:
        """For each large tensor, the example that first used it, its uses since, and a copy."""
        return WeakTensorKeyDictionary()

    def _if_reused(self, x: Tensor) -> Tensor | None:
        """What to pass whole, if this is no single example's data."""
        example = self._builder.example.index
        first, uses, copy = self._large.get(x, (example, 0, None))
        if first == example and uses < _MAX_USES:
            self._large[x] = first, uses + 1, None
            return None
        if x.requires_grad or not x.is_cpu or type(x) is Staged:
            return unstage(x)
        # The version misses writes through NumPy, so only a copy shows that it is the same.
        if copy is None or not torch.equal(copy, x):
            self._large[x] = first, uses, (copy := x.clone())
        whole: Tensor = copy
        return whole

    def _stacked(self, constant: Any) -> Key:
        row_type, operand = self._builder.constants.add(constant)
        self.operands.append(operand)
        self._types.append(row_type)
        return row_type.pattern


_constant = functools.lru_cache(maxsize=1024, typed=True)(Static)


@functools.lru_cache(maxsize=1024, typed=True)
def _options(**kwargs: Any) -> tuple[Key, list[int]]:
    items = [int if is_number(x, False) else Static(x) for x in kwargs.values()]
    numbers = [x for x in kwargs.values() if is_number(x, False)]
    return (Keyed(dict, tuple(kwargs)), *items), numbers
