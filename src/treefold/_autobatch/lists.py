"""`ragged`: a list of values as one value, which operations take as a `Ragged`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from treefold._autobatch.callee import OwnFunction
from treefold._autobatch.constants import NUMERIC
from treefold._autobatch.context import context
from treefold._autobatch.directory import Directory
from treefold._autobatch.operation import batched
from treefold._autobatch.pending import Pending, PendingGroup, settle
from treefold._autobatch.spec import shared
from treefold._autobatch.structure import columns, join, split
from treefold._engine.internals import without_function_modes
from treefold._engine.ragged import Ragged, as_group


def ragged(items: Iterable[Any] | Tensor, like: Any = None) -> Any:
    """A list, or a tensor's rows, as one value of varying length that many calls can use.

    The example sees a tensor `[n, ...]`. Passed unchanged to an operation, it arrives as a
    `Ragged`. A list of tuples gives a tuple of such values. `like` is a sample member, which gives
    an empty list its type.

    >>> import treefold as td
    >>> total = td.batched(lambda numbers: numbers.sum())
    >>> td.autobatch(lambda xs: total(td.ragged(xs, like=0)))([[], [1, 2], [3, 4, 5]])
    tensor([ 0,  3, 12])
    """
    if isinstance(items, Tensor):
        return _of_rows(items)
    members = list(items)
    if parts := columns(members):
        return join(parts[0], map(ragged, parts[1]))
    if members:
        return _of_members(members, len(members))
    if sample := split(like):
        return join(sample[0], [ragged([], item) for item in sample[1]])
    if like is None:
        raise TypeError("td.ragged needs like=, a sample member, to give an empty list its type")
    return _of_members([like], 0)


def _of_members(members: list[Any], size: int) -> Tensor:
    if odd := [x for x in members if not isinstance(x, NUMERIC)]:
        raise TypeError(
            f"td.ragged takes tensors or numbers, alone or in like containers, not {odd[0]!r:.60}"
        )
    if recorder := context.recorder:
        slot = recorder.arguments.of_column(members)
        return recorder.group(slot.type, recorder.arguments.operands[:size])
    setting = context.setting or Directory(None).setting(hints=members)
    return as_group(torch.stack([setting.tensor(x) for x in members])[:size])


def _of_rows(tensor: Tensor) -> Tensor:
    if tensor.dim() == 0:
        raise TypeError("td.ragged needs a list or a tensor with rows, not a 0-d tensor")
    recorder = context.recorder
    if not recorder:
        return as_group(tensor[:])
    if type(tensor) is PendingGroup:
        return tensor
    size = len(tensor)
    if isinstance(tensor, Pending) and tensor.example is recorder.example:
        rows = list(tensor.unbind()) if size else []
    elif recorder.weaving and recorder.weights.whole(tensor):  # by name, so they do not freeze
        rows = [tensor[row] for row in range(size)]
    else:
        return recorder.group(*recorder.constants.add_rows(settle(tensor)))
    if rows:
        group = _of_members(rows, size)
        vars(group)["views"] = rows  # kept alive, so that changing the tensor in place is refused
        return group
    with without_function_modes():
        return _of_members([torch.empty(tensor.shape[1:], dtype=tensor.dtype)], 0)


class _Stack(OwnFunction):
    only_moves = True

    def __call__(self, members: Ragged, size: int) -> Tensor:
        stacked: Tensor = members.values.view(len(members), size, *members.values.shape[1:])
        return stacked


_stack = batched(_Stack(), name="td.ragged")


def in_one_piece(group: PendingGroup) -> int:
    """The value that holds all of a group's members."""
    if group.value < 0 or (group.is_cut_off and torch.is_grad_enabled()):
        group.value = _stack(group, shared(len(group))).value
        group.is_cut_off = not torch.is_grad_enabled()
    return group.value
