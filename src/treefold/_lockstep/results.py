"""Turn what examples have returned in lockstep into real objects."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from treefold._ir.containers import leaves, map_leaves
from treefold._ir.reason import Cause, Reason
from treefold._lockstep.columns import HandleColumn
from treefold._lockstep.handles import Handle, Tensors
from treefold._lockstep.objects import PLAIN, SCALARS, HeldObject, holding
from treefold._lockstep.variables import Vector, each_of, vector_of
from treefold._ragged.arrays import Ints, bounds
from treefold._ragged.ragged import Ragged, as_group
from treefold._ragged.sizes import on_device
from treefold._state.effects import Refused

HandOut = Callable[[Sequence[HandleColumn], bool], list[Tensor]]
"""Gives the tensors that leave a batch: one for each row of some columns, or for each column."""
_REAL = PLAIN | SCALARS | {np.ndarray}


def stacked_result(returned: Vector, hand_out: HandOut) -> object:
    """Return the batch's result, or None unless the examples have returned like tensors.

    Those may be in lists, and in a tuple.
    """
    is_tuple = type(returned) is list and set(map(type, returned)) == {tuple}
    if is_tuple and len(set(map(len, returned))) == 1:  # type: ignore[arg-type]
        vectors = [vector_of(list(x)) for x in zip(*returned, strict=True)]  # type: ignore[misc]
    else:
        vectors = [returned]
    parts = list(map(_members, vectors))
    tensors = [x for x, _ in parts if type(x) is Tensors and not x.columns[0].is_group]
    if len(tensors) < max(len(parts), 1):
        return None
    columns = [x.gathered() for x in tensors]
    if any(x.jagged.shapes.varying for x in columns):
        return None
    found = [
        x if edges is None else Ragged(x, on_device(edges, x.device))
        for x, (_, edges) in zip(hand_out(columns, False), parts, strict=True)
    ]
    return tuple(found) if is_tuple else found[0]


def _members(vector: Vector) -> tuple[Vector, Ints | None]:
    """Return the members of a vector of lists, with the bounds of each list. Others stay whole."""
    if type(vector) is not list or set(map(type, vector)) != {list} or not any(vector):
        return vector, None
    return vector_of(list(chain.from_iterable(vector))), bounds(list(map(len, vector)))


def real_results(returned: Vector, count: int, hand_out: HandOut) -> list[object]:
    """Return each example's result, with real objects in place of the stand-ins."""
    results, by_pattern = each_of(returned, count), defaultdict[object, dict[Any, Handle]](dict)
    for x in results if type(returned) is Tensors else leaves(results):
        if type(x) is Handle and not (column := x._follow()).sources:
            by_pattern[column.pattern, column.is_group][column, x._row] = x
    if any(column.is_leaf for own in by_pattern.values() for column, _ in own):
        raise Refused(Reason(Cause.OTHER, "returns a tensor that it has made require a gradient"))
    parts = [Tensors.of([*own.values()]) for own in by_pattern.values()]
    tensors = hand_out([x.gathered() for x in parts if x is not None], True)
    by_place = dict(zip([x for own in by_pattern.values() for x in own], tensors, strict=True))

    def real(views: dict[int, Tensor], x: Any) -> object:
        if type(x) is Handle and x._column.sources:
            return x._column.sources[x._row]
        if type(x) is Handle:
            tensor = by_place[x._column, x._row]
            return as_group(tensor) if x._column.is_group else tensor
        if type(x) is not HeldObject and type(x) not in _REAL:
            raise Refused(Reason(Cause.OTHER, f"returns a {type(x).__name__}"))
        if type(x) is not HeldObject:
            return x
        value, lifter, _ = holding(x)
        return views.setdefault(id(value), value[...]) if id(value) in lifter.views else value

    if type(returned) is Tensors:
        return [real({}, x) for x in results]
    return [map_leaves(partial(real, {}), x) for x in results]
