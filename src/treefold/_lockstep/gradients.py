"""Take gradients in lockstep, by leaves that were made in an earlier region.

Examples are independent, so one backward pass of all their outputs gives each its own gradient.
"""

from collections.abc import Sequence
from functools import partial
from types import MethodType
from typing import cast

import torch
from torch import Tensor

from treefold._ir.reason import Cause, Reason
from treefold._lockstep.columns import HandleColumn, Store
from treefold._lockstep.handles import Handle, Opaque, Tensors
from treefold._lockstep.history import hand_out
from treefold._lockstep.objects import HeldObject, holding
from treefold._lockstep.outside import Call
from treefold._lockstep.variables import Failed, Vector
from treefold._ragged.jagged import Jagged
from treefold._run.screening import is_finite
from treefold._state.effects import Refused

_Arguments = tuple[list[Handle], list[Handle], list[Handle]]
"""The outputs, the inputs and the outputs' weights of one call of `autograd.grad`."""


def works_on_graph(calls: Sequence[Call]) -> bool:
    """Tell whether these are all calls of `requires_grad_`, or all of `autograd.grad`."""
    functions = (
        holding(x).value if type(x) is HeldObject else x.__func__ if type(x) is MethodType else None
        for x, _, _ in calls
    )
    return set(map(id, functions)) in ({id(Handle.requires_grad_)}, {id(torch.autograd.grad)})


def on_graph(store: Store, calls: Sequence[Call]) -> Vector:
    """Make calls for which `works_on_graph` holds, and return their results."""
    if type(calls[0][0]) is HeldObject:
        return _gradients(store, [_arguments(*args, **kwargs) for _, args, kwargs in calls])
    if any([*args, *kwargs.values()] not in ([], [True]) for _, args, kwargs in calls):
        raise Opaque
    return _make_leaves(store, _together([x.__self__ for x, _, _ in calls]))  # type: ignore[attr-defined]


def _together(handles: Sequence[Handle]) -> Tensors:
    if set(map(type, handles)) != {Handle} or not (found := Tensors.of(handles)):
        raise Opaque
    found.follow()
    return found


def _make_leaves(store: Store, tensors: Tensors) -> Tensors:
    if all(x.is_leaf for x in tensors.columns):
        return tensors
    column = tensors.gathered()
    # One that needs a gradient already may have uses that no anchor would see.
    if any(x.sources or x.is_group for x in tensors.columns) or column.jagged.requires_grad:
        raise Opaque
    (leaves,) = store.apply(_leaves, column)
    leaves.is_leaf = leaves.is_aliased = True  # since a write would have to leave it a leaf
    tensors.write(leaves)
    return tensors


def _leaves(store: Store, column: HandleColumn) -> list[HandleColumn]:
    x, numbers = column.jagged, store.new_numbers(column.count)
    if store.liveness and numbers is not None:
        store.liveness.note_learning(numbers)
    return [HandleColumn(store, Jagged(x.shapes, x.rows.detach().requires_grad_()), numbers)]


def _arguments(
    outputs: object,
    inputs: object,
    grad_outputs: object = None,
    retain_graph: object = None,
    create_graph: object = False,
    **others: object,
) -> _Arguments:
    """Bring the arguments of `autograd.grad` into one form."""
    if any(x is not None and x is not False for name, x in others.items() if name != "only_inputs"):
        raise Opaque
    if create_graph:  # a second derivative would enter the dead calls
        raise Refused(Reason(Cause.OTHER, "takes a gradient with create_graph across a branch"))
    given = outputs, inputs, () if grad_outputs is None else grad_outputs
    listed = [list(x) if isinstance(x, tuple | list) else [x] for x in given]
    first, second, third = cast(list[list[Handle]], listed)
    if not third and any(x.shape.numel() != 1 for x in first):
        raise Failed
    return first, second, third


def _gradients(store: Store, calls: Sequence[_Arguments]) -> Vector:
    if len({tuple(map(len, x)) for x in calls}) > 1:
        raise Opaque
    outputs, inputs, weights = (
        list(map(_together, zip(*[x[part] for x in calls], strict=True))) for part in range(3)
    )
    leaves = list(dict.fromkeys(x for own in inputs for x in own.columns))
    if not all(x.is_leaf for x in leaves) or len(weights) not in (0, len(outputs)):
        raise Opaque
    recipe = partial(_differentiated, len(outputs), len(weights))
    columns = store.apply(recipe, *[x.gathered() for x in (*outputs, *weights)], *leaves)
    # A dead call adds zero or NaN, and only a loop can tell whether a NaN is the example's own.
    if not (store.liveness or all(is_finite(x.jagged.tensor) for x in columns)):
        raise Failed
    found = dict(zip(leaves, columns, strict=True))
    vectors = [Tensors([found[y] for y in x.columns], x.rows, x.which) for x in inputs]
    return list(zip(*[x.handles() for x in vectors], strict=True))


def _differentiated(
    outputs: int, weights: int, store: Store, *columns: HandleColumn
) -> list[HandleColumn]:
    """The recipe that takes so many outputs, their weights and some leaves, and gives gradients."""
    ends, leaves = columns[:outputs], columns[outputs + weights :]
    seeds: list[Tensor] = [x.jagged.rows for x in columns[outputs : outputs + weights]]
    with torch.enable_grad():
        tensors = hand_out(ends, False) if store.liveness else [x.jagged.rows for x in ends]
    seeds = seeds or list(map(torch.ones_like, tensors))
    # Examples that are elsewhere may yet go through the same graph.
    found = torch.autograd.grad(tensors, [x.jagged.rows for x in leaves], seeds, True)
    gradients = [Jagged(x.jagged.shapes, y) for x, y in zip(leaves, found, strict=True)]
    return [HandleColumn(store, x, store.new_numbers(x.shapes.count)) for x in gradients]
