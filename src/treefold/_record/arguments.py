"""Decide, for calls that go onto a tape, which real tensors are stacked and which passed whole."""

from functools import cached_property
from typing import cast

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from treefold._device.staged import Staged, unstage
from treefold._ir.structure import Static
from treefold._ir.values import Placeholder
from treefold._ops.splitter import Splitter
from treefold._record.builder import TapeBuilder
from treefold._record.groups import Regrouper
from treefold._record.pending import Pending
from treefold._record.weights import Weights

# Stacking copies a tensor for each call. Past this size, one that many calls use is passed whole.
MAX_STACKED_REUSED, _MAX_USES = 2**12, 16


class TapeSplitter(Splitter[int]):
    """The splitter whose operands are the numbers of values on a tape."""

    def __init__(self, builder: TapeBuilder, weights: Weights, groups: Regrouper) -> None:
        super().__init__(builder.constants, Pending)
        self._builder, self._weights, self._regrouper = builder, weights, groups

    def whole(self, group: Placeholder) -> int:
        return self._regrouper.in_one_piece(cast(Pending, group))

    def shared_or_data(self, x: Tensor, function: object) -> Static[Tensor] | Tensor:
        if static := self._weights.static(x):
            return static.value if self._weights.is_data(x, function) else static
        if x.layout != torch.strided:
            return Static(x)
        if x.numel() > MAX_STACKED_REUSED and (whole := self._if_reused(x)) is not None:
            return Static(whole)
        return x

    @cached_property
    def _large(self) -> WeakTensorKeyDictionary:
        """For each large tensor, the example that first used it, its uses since, and a copy."""
        return WeakTensorKeyDictionary()

    def _if_reused(self, x: Tensor) -> Tensor | None:
        """Return the tensor to pass whole, unless this may be one example's own data."""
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
