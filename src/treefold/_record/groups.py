"""Record the calls that go between a list of values and one tensor of them, or between devices.

A group has both forms: its members for operations, and one tensor for torch calls.
"""

from collections.abc import Sequence

import torch

from treefold._ir.rows import RowType, Slot
from treefold._ir.structure import NO_KEYWORDS, Container, Static, Structure
from treefold._ops.builtin import MOVE, RAGGED, RAGGED_ROWS, Builtin, Regroup
from treefold._record.builder import TapeBuilder
from treefold._record.pending import Pending, PendingGroup, drop_anchor
from treefold._record.signatures import SignatureCache


class Regrouper:
    """Records calls of the built-in operations."""

    def __init__(self, builder: TapeBuilder, signatures: SignatureCache) -> None:
        self._builder, self._signatures = builder, signatures

    def stacked(self, how: Regroup, type: RowType, members: Sequence[int]) -> Pending:
        """Return one tensor whose rows are these values."""
        return self._record(how, [Slot(type, 0), Static(len(members))], members, [len(members)])

    def rows_of(self, how: Regroup, x: Pending) -> Pending:
        """Return the group whose members are a tensor's rows."""
        return self._record(how, [Slot(x.row_type)], [x.value], [len(x)])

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
        if type(x) is PendingGroup and (x.value < 0 or (x.is_cut_off and torch.is_grad_enabled())):
            x.value = self.stacked(RAGGED, x.member_type, x.members).value
            x.is_cut_off = not torch.is_grad_enabled()
        return x.value

    def point_at(self, x: Pending, new: Pending) -> None:
        """Make a pending value or group stand for the result of a change in place."""
        x.value = new.value
        drop_anchor(x)
        if isinstance(x, PendingGroup):
            with torch.set_grad_enabled(not torch.is_inference_mode_enabled()):  # as the write was
                x.members = self.rows_of(RAGGED_ROWS, new).members

    def _record(
        self,
        how: Builtin,
        arguments: Sequence[Structure],
        operands: Sequence[int],
        lengths: Sequence[int],
    ) -> Pending:
        pattern = Container(tuple, (NO_KEYWORDS, *arguments))
        signature = self._signatures.batched(how, pattern, operands, lengths)
        return self._builder.record_slots(signature, operands, lengths)[0]
