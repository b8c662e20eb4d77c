"""Turn a call's arguments into values on a tape.

A real tensor is either stacked or passed whole. A group has two forms, its members for operations
and one tensor for torch calls, and built-in operations go from one to the other.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import cast

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from treefold._device.staged import Staged, unstage
from treefold._ir.rows import RowType, Slot
from treefold._ir.structure import NO_KEYWORDS, Container, Static, Structure
from treefold._ir.tape import Lengths, Operands
from treefold._ir.values import Placeholder
from treefold._ops.builtin import MOVE, RAGGED, RAGGED_ROWS, Builtin, Regroup
from treefold._ops.splitter import Splitter
from treefold._record.builder import TapeBuilder
from treefold._record.pending import Pending, PendingGroup, drop_anchor
from treefold._record.signatures import SignatureCache
from treefold._record.weights import Weights

# Stacking copies a tensor for each call. Past this size, one that many calls use is passed whole.
MAX_STACKED_REUSED, _MAX_USES = 2**12, 16


class Regrouper:
    """Records the calls that stack values, unbind them, or move them between devices."""

    def __init__(self, builder: TapeBuilder, signatures: SignatureCache) -> None:
        self._builder, self._signatures = builder, signatures

    def stacked(self, how: Regroup, type: RowType, members: Sequence[int]) -> Pending:
        """Return one tensor whose rows are these values."""
        return self._record(how, [Slot(type, 0), Static(len(members))], members, [len(members)])

    def rows_of(self, how: Regroup, x: Pending) -> Pending:
        """Return the group whose members are a tensor's rows."""
        return self._record(how, [Slot(x.row_type)], [x._value], [len(x)])

    def copied_to(self, x: Pending, device: torch.device) -> Pending:
        """Return a value's copy on another device."""
        is_home = device == self._builder.constants.setting.device
        arguments: list[Structure] = [Slot(x.row_type), Static(device), Static(is_home)]
        return self._record(MOVE, arguments, [self.in_one_piece(x)], ())

    def as_ragged(self, x: Pending) -> Pending:
        """Return the group that `td.ragged` makes of a pending value."""
        if type(x) is PendingGroup:
            return x
        if (group := self.rows_of(RAGGED_ROWS, x)).members:
            group._member = self._builder.pending(group.member_type, group.members[0])
        return group

    def in_one_piece(self, x: Pending) -> int:
        """Return the number of a value, or of the one that holds all of a group's members."""
        if type(x) is PendingGroup and (x._value < 0 or (x.is_cut_off and torch.is_grad_enabled())):
            x._value = self.stacked(RAGGED, x.member_type, x.members)._value
            x.is_cut_off = not torch.is_grad_enabled()
        return x._value

    def point_at(self, x: Pending, new: Pending) -> None:
        """Make a pending value or group stand for the result of a change in place."""
        x._value = new._value
        drop_anchor(x)
        if isinstance(x, PendingGroup):
            with torch.set_grad_enabled(not torch.is_inference_mode_enabled()):  # as the write was
                x.members = self.rows_of(RAGGED_ROWS, new).members

    def _record(
        self, how: Builtin, arguments: Sequence[Structure], operands: Operands, lengths: Lengths
    ) -> Pending:
        pattern = Container(tuple, (NO_KEYWORDS, *arguments))
        signature = self._signatures.batched(how, pattern, operands, lengths)
        return self._builder.record_slots(signature, operands, lengths)[0]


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
        """Maps each large tensor to the example that first used it, its uses since, and a copy."""
        return WeakTensorKeyDictionary()

    def note_shared(self, given: Iterable[object]) -> None:
        """Note what all examples are given, so that no large tensor among that is stacked."""
        for x in given:
            if type(x) is Tensor:
                self._large[x] = -1, 0, None  # as if some other example had used it first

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
