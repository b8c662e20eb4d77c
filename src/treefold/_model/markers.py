"""`shared` and `ragged`, with which an example says how an argument is to reach an operation."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from treefold._eager.recorder import running
from treefold._ir.containers import columns, join, split
from treefold._ir.structure import Static, T
from treefold._ir.values import NUMERIC, materialise
from treefold._ops.context import context
from treefold._ops.namespace import Namespace
from treefold._ragged.ragged import as_group
from treefold._record.pending import Pending, PendingGroup
from treefold._torch.internals import without_function_modes


def shared(value: T) -> Static[T]:
    """Pass a value to an operation as it is, not stacked with those of other calls.

    Calls share a step only if their shared values are the same: tensors and unhashable objects by
    identity, others by type and equality.

    Args:
        value: A tensor, number or container that would otherwise be stacked.

    Returns:
        A marker, to pass in its place.

    Examples:
        >>> project = td.batched(lambda x, matrix: x @ matrix)
        >>> project(torch.ones(2), td.shared(torch.eye(2)))
        tensor([1., 1.])
    """
    recorder = running.recorder
    if recorder and isinstance(value, Tensor) and not isinstance(value, Pending):
        with without_function_modes():  # each example has its own `weights[k]`, and all are equal
            return cast(Static[T], recorder.weights.static(value) or Static(value))
    return value if isinstance(value, Static) else Static(value)


def ragged(items: Iterable[object] | Tensor, like: object = None) -> Any:
    """Make a list, or a tensor's rows, into one value of varying length that many calls can use.

    Passed unchanged to an operation, or returned from a model, it arrives as a `Ragged`.

    Args:
        items: Tensors or numbers of one shape, tuples of them, or a tensor with rows.
        like: A sample member, which gives an empty list its type.

    Returns:
        A tensor `[n, ...]`, or for a list of tuples a tuple of them.

    Raises:
        TypeError: If a member is no tensor or number, or an empty list has no `like`.

    Examples:
        >>> total = td.batched(lambda numbers: numbers.sum())
        >>> td.autobatch(lambda xs: total(td.ragged(xs, like=0)))([[], [1, 2], [3, 4, 5]])
        tensor([ 0,  3, 12])
    """
    members: Any = items if isinstance(items, Tensor) else list(items)
    if recorder := running.recorder:
        members = recorder.settled(members)
    if isinstance(members, Tensor):
        return _of_rows(members)
    if parts := columns(members):
        return join(parts[0], map(ragged, parts[1]))
    if members:
        return _of_members(members, len(members))
    if sample := split(like):
        return join(sample[0], [ragged([], item) for item in sample[1]])
    if like is None:
        raise TypeError("td.ragged needs like=, a sample member, to give an empty list its type")
    return _of_members([like], 0)


def _of_members(members: Sequence[object], size: int) -> Tensor:
    """Group the first `size` members. For an empty group, the one member only gives the type."""
    if odd := [x for x in members if not isinstance(x, NUMERIC)]:
        raise TypeError(
            f"td.ragged takes tensors or numbers, alone or in like containers, not {odd[0]!r:.60}"
        )
    if recorder := running.recorder:
        slot = recorder.splitter.for_list(members)
        return recorder.builder.group(slot.type, recorder.splitter.operands[:size])
    setting = context.setting or Namespace(None).setting(hints=members)
    return as_group(torch.stack([setting.tensor(x) for x in members])[:size])


def _of_rows(tensor: Tensor) -> Tensor:
    if tensor.dim() == 0:
        raise TypeError("td.ragged needs a list or a tensor with rows, not a 0-d tensor")
    recorder = running.recorder
    if not recorder:
        return as_group(tensor[:])
    if type(tensor) is PendingGroup:
        return tensor
    if isinstance(tensor, Pending) and tensor.example is recorder.builder.example:
        return recorder.groups.as_ragged(tensor)
    if not (recorder.weaving and recorder.weights.static(tensor)):
        return recorder.builder.group(*recorder.builder.constants.add_rows(materialise(tensor)))
    if rows := [tensor[row] for row in range(len(tensor))]:  # by name, so they do not freeze
        return _of_members(rows, len(rows))
    with without_function_modes():
        return _of_members([torch.empty(tensor.shape[1:], dtype=tensor.dtype)], 0)
