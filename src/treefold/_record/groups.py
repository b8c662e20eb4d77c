"""Go between a group's two forms: its members for operations, and one tensor for torch calls."""

import torch
from torch import Tensor

from treefold._ir.ragged import Ragged
from treefold._ir.structure import Static
from treefold._ops.operation import batched
from treefold._ops.target import OwnFunction
from treefold._record.pending import Pending, PendingGroup


class _Stack(OwnFunction):
    only_moves = True

    def __call__(self, members: Ragged, size: int) -> Tensor:
        stacked: Tensor = members.values.view(len(members), size, *members.values.shape[1:])
        return stacked


class _Unstack(OwnFunction):
    only_moves = True

    def __call__(self, members: Ragged, stacked: Tensor) -> Ragged:
        return members.with_values(stacked.flatten(0, 1).clone())


_stack, _unstack = batched(_Stack(), name="td.ragged"), batched(_Unstack(), name="td.ragged rows")


def in_one_piece(group: PendingGroup) -> int:
    """The value that holds all of a group's members."""
    if group.value < 0 or (group.is_cut_off and torch.is_grad_enabled()):
        group.value = _stack(group, Static(len(group))).value
        group.is_cut_off = not torch.is_grad_enabled()
    return group.value


def point_at(x: Pending, new: Pending) -> None:
    """Make a pending value or group stand for the result of a change in place."""
    x.value = new.value
    if isinstance(x, PendingGroup):
        with torch.set_grad_enabled(not torch.is_inference_mode_enabled()):  # as the write was
            x.members = _unstack(x, new).members
