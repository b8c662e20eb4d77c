"""Find the members' type of an empty list, when the operation has never had a full one there.

Every bottom-up recursion starts at a leaf. Likely types are tried on filler, and one that the
operation itself returns is preferred, since a node's children are results of the same operation.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Any

import torch
from torch import Tensor

from treefold._ir.containers import leaves, map_leaves
from treefold._ir.rows import RowType, Slot
from treefold._ir.structure import Container
from treefold._ir.values import NUMERIC, Setting
from treefold._ops.namespace import Namespace
from treefold._ops.splitter import UnknownMembers
from treefold._ops.target import Args, Kwargs, Marked
from treefold._ragged.ragged import as_group, is_group
from treefold._state.dry_run import dry_run

_MAX_WIDTHS = 12
Members = RowType | tuple[RowType, ...]


def guess_members(
    error: UnknownMembers, operation: Marked, given: tuple[Args, Kwargs], setting: Setting
) -> None:
    """Give the operation a type for that list, or raise the error.

    No recorder may be active, since it calls the operation on filler like the `given` arguments.
    """

    def filled(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        zeros = torch.zeros(x.shape, dtype=x.dtype, device=setting.device)
        return as_group(zeros) if is_group(x) else zeros

    args, kwargs = map_leaves(filled, given)
    known, place = operation._last_lists, error.place
    assert place is not None

    def result_with(members: Members) -> Members | None:
        if isinstance(members, tuple):
            known[place] = (
                Container(tuple, tuple(map(Slot, members, count(place.first)))),
                len(members),
            )
        else:
            known[place] = Slot(members, place.first), 1
        with suppress(Exception), dry_run(setting.device), torch.no_grad():
            result = operation(*args, **kwargs)  # type: ignore[operator]
            return tuple(map(RowType.of, result)) if type(result) is tuple else RowType.of(result)
        del known[place]
        return None

    others = [x for x in leaves((args, kwargs)) if isinstance(x, NUMERIC)]
    for members in _candidates(operation, others, setting) if others else ():
        if (result := result_with(members)) is not None:
            if result_with(result) != result:
                result_with(members)
            return
    raise error


def _candidates(operation: Marked, others: list[Any], setting: Setting) -> Iterator[Members]:
    tensors = [x for x in others if isinstance(x, Tensor) and x.is_floating_point() and x.dim()]
    weights = [x for module in Namespace(operation).modules() for x in module.parameters()]
    widths = list(dict.fromkeys(size for x in weights for size in x.shape[::-1]))[:_MAX_WIDTHS]
    for type in dict.fromkeys(
        [*map(RowType.of, tensors), *(RowType((n,), setting.dtype) for n in widths)]
    ):
        yield from (type, (type, type))
