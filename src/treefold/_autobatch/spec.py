"""Hashable descriptions of a call's arguments and results.

A spec is one of:
- a `RowType`, for a value that is stacked with those of the other calls;
- a `Whole`, for one that is passed as it is;
- a plain tuple `(kind, *specs)`, for a container. Plain, because one is made for every call.
"""

from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any, Generic, TypeVar

from torch import Tensor

from treefold._autobatch.pending import Pending
from treefold._autobatch.structure import join
from treefold._engine.internals import version
from treefold._engine.signature import RowType, Slot

Spec = Any
T = TypeVar("T")


class Whole(Generic[T]):
    """An argument that is not stacked. Calls share a step only if theirs are equal."""

    __slots__ = ("key", "value")

    def __init__(self, value: T) -> None:
        self.value, self.key = value, _key(value)

    def __eq__(self, other: object) -> bool:
        return type(other) is Whole and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        return Whole, (self.value,)

    def __repr__(self) -> str:
        return f"shared({self.value!r})"


def shared(value: T) -> Whole[T]:
    """Pass a value to an operation as it is, not stacked with those of other calls.

    Calls share a step only if their shared values are the same: tensors and unhashable objects by
    identity, others by type and equality.

    >>> import torch, treefold as td
    >>> project = td.batched(lambda x, matrix: x @ matrix)
    >>> project(torch.ones(2), td.shared(torch.eye(2)))
    tensor([1., 1.])
    """
    return value if isinstance(value, Whole) else Whole(value)


def _key(value: Any) -> object:
    kind = type(value)
    if isinstance(value, float):
        return kind, repr(value)  # 0.0 equals -0.0, and NaN does not equal itself
    if isinstance(value, tuple):
        return kind, *map(_key, value)
    if isinstance(value, Tensor):
        return id(value), None if type(value) is Pending else version(value)
    try:
        hash(value)
    except TypeError:
        return id(value)
    return kind, value


def build(spec: Spec, tensors: Iterator[Any]) -> Any:
    """The value that a spec describes, with the next of `tensors` for each stacked part."""
    kind = type(spec)
    if kind is RowType:
        return next(tensors)
    if kind is Whole:
        return spec.value
    items = [next(tensors) if type(x) is RowType else build(x, tensors) for x in spec[1:]]
    return tuple(items) if spec[0] is tuple else join(spec[0], items)


def packager(spec: Spec) -> Callable[[list[Any]], Any]:
    """`build` for one spec, which is quick for the usual ones. It may be given spare tensors."""
    if type(spec) is RowType:
        return itemgetter(0)
    if type(spec) is tuple and spec[0] is tuple and all(type(x) is RowType for x in spec[1:]):
        return lambda tensors: tuple(tensors[: len(spec) - 1])
    return lambda tensors: build(spec, iter(tensors))


def map_spec(function: Callable[[Any], Any], spec: Spec) -> Spec:
    """Replace each `RowType` and `Whole`."""
    if type(spec) is tuple:
        return spec[0], *[map_spec(function, item) for item in spec[1:]]
    return function(spec)


def slots(spec: Spec) -> tuple[Slot, ...]:
    if type(spec) is tuple:
        return tuple(slot for item in spec[1:] for slot in slots(item))
    return (Slot(spec),) if type(spec) is RowType else ()


def wholes(spec: Spec) -> list[Any]:
    found: list[Any] = []
    map_spec(found.append, spec)
    return [part.value for part in found if type(part) is Whole]


def show(spec: Spec) -> str:
    if type(spec) is tuple:
        return f"({', '.join(map(show, spec[1:]))})"
    return repr(spec.value) if type(spec) is Whole else str(spec)
