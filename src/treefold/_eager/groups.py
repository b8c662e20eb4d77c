"""Record the calls that go between a list of values and one tensor of them.

A group has both forms: its members for operations, and one tensor for torch calls.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch

from treefold._ir.rows import RowType, Slot
from treefold._ir.structure import Static
from treefold._ops.arguments import NO_KEYWORDS
from treefold._ops.context import context
from treefold._ops.moves import MOVE
from treefold._ops.regrouping import RAGGED, RAGGED_ROWS, Regroup
from treefold._record.pending import Pending, PendingGroup


def record(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Record a torch call, also from where the recorder's function mode is off."""
    return cast(Any, context.recorder).torch_calls.record(function, args, kwargs)


def stacked(how: Regroup, type: RowType, members: Sequence[int]) -> Pending:
    arguments = tuple, NO_KEYWORDS, Slot(type, 0), Static(len(members))
    return _record(how, arguments, list(members), len(members))


def rows_of(how: Regroup, x: Pending) -> Pending:
    """A group."""
    return _record(how, (tuple, NO_KEYWORDS, x.row_type), [x.value], len(x))


def copied_to(x: Pending, device: torch.device) -> Pending:
    recorder: Any = context.recorder
    arguments = (
        tuple,
        NO_KEYWORDS,
        x.row_type,
        Static(device),
        Static(device == recorder.setting.device),
    )
    value = in_one_piece(x) if type(x) is PendingGroup else x.value
    result: Pending = recorder.record(MOVE, arguments, [value], (), (), {})
    return result


def as_ragged(x: Pending) -> Pending:
    """What `td.ragged` makes of a pending value."""
    if type(x) is PendingGroup:
        return x
    group, recorder = rows_of(RAGGED_ROWS, x), cast(Any, context.recorder)
    if group.members:  # one is kept alive, so that changing the tensor in place is refused
        vars(group)["view"] = recorder.builder.pending(group.member_type, group.members[0])
    return group


def _record(how: Regroup, arguments: Any, operands: list[int], length: int) -> Pending:
    recorder: Any = context.recorder
    result: Pending = recorder.record(how, arguments, operands, [length], (), {})
    return result


def in_one_piece(group: PendingGroup) -> int:
    """The value that holds all of a group's members."""
    if group.value < 0 or (group.is_cut_off and torch.is_grad_enabled()):
        group.value = stacked(RAGGED, group.member_type, group.members).value
        group.is_cut_off = not torch.is_grad_enabled()
    return group.value


def point_at(x: Pending, new: Pending) -> None:
    """Make a pending value or group stand for the result of a change in place."""
    x.value = new.value
    vars(x).pop("anchor", None)
    if isinstance(x, PendingGroup):
        with torch.set_grad_enabled(not torch.is_inference_mode_enabled()):  # as the write was
            x.members = rows_of(RAGGED_ROWS, new).members
