"""Hashable descriptions of a call's arguments and results.

A spec is one of:
- a `RowType`, for a value that is stacked with those of the other calls;
- a `Slot`, for a list of such values;
- a `Whole`, for one that is passed as it is;
- a plain tuple `(kind, *specs)`, for a container. Plain, because one is made for every call.
  A list of lists is `(Ragged, lengths, members)`: the inner lengths are data.
"""

from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any, Generic, TypeVar, cast

from torch import Tensor

from treefold._autobatch.context import context
from treefold._autobatch.pending import Pending
from treefold._autobatch.structure import join, map_leaves, split_any
from treefold._engine.internals import version, without_function_modes
from treefold._engine.ragged import Ragged, offsets_of
from treefold._engine.signature import RowType, Slot

Spec = Any
T = TypeVar("T")
NO_KEYWORDS = (dict,)


class Whole(Generic[T]):
    """An argument that is not stacked. Calls share a step only if theirs are equal."""

    __slots__ = ("_hash", "key", "value")

    def __init__(self, value: T) -> None:
        self.value, self.key = value, _key(value)
        self._hash = hash(self.key)

    def __eq__(self, other: object) -> bool:
        return type(other) is Whole and self.key == other.key

    def __hash__(self) -> int:
        return self._hash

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
    if (
        isinstance(value, Tensor)
        and not isinstance(value, Pending)
        and (recorder := context.recorder)
    ):
        with without_function_modes():  # each example has its own `weights[k]`, and all are equal
            return cast(Whole[T], recorder.weights.whole(value) or Whole(value))
    return value if isinstance(value, Whole) else Whole(value)


def _key(value: Any) -> object:
    kind = type(value)
    if isinstance(value, float):
        return kind, repr(value)  # 0.0 equals -0.0, and NaN does not equal itself
    if isinstance(value, tuple):
        return kind, *map(_key, value)
    if isinstance(value, Tensor):
        with without_function_modes():
            return id(value), None if isinstance(value, Pending) else version(value)
    try:
        hash(value)
    except TypeError:
        return id(value)
    return kind, value


def call_spec(describe: Callable[[Any], Spec], args: Any, kwargs: dict[str, Any]) -> Spec:
    """The spec of `(kwargs, *args)` for a torch call, in which a list is a container like any."""

    def walk(x: Any) -> Spec:
        return container_spec(walk, x) or describe(x)

    return tuple, walk(kwargs), *map(walk, args)


def container_spec(describe: Callable[[Any], Spec], x: Any) -> Spec | None:
    parts = split_any(x)
    return parts and (parts[0], *map(describe, parts[1]))


def build(spec: Spec, tensors: Iterator[Any], offsets: Sequence[Tensor] = ()) -> Any:
    """The value that a spec describes, with the next of `tensors` for each stacked part.

    Lists become `Ragged`s if their `offsets` are given.
    """
    kind = type(spec)
    if kind is RowType:
        return next(tensors)
    if kind is Whole:
        return spec.value
    if kind is Slot:
        return Ragged(next(tensors), offsets[spec.list_index]) if offsets else next(tensors)
    items = [next(tensors) if type(x) is RowType else build(x, tensors, offsets) for x in spec[1:]]
    if spec[0] is Ragged:
        lengths, members = items
        edges = offsets_of(lengths.values)
        return map_leaves(lambda x: Ragged(Ragged(x.values, edges), lengths.offsets), members)
    return tuple(items) if spec[0] is tuple else join(spec[0], items)


def packager(spec: Spec) -> Callable[[list[Any]], Any]:
    """`build` for one spec, which is quick for the usual ones. It may be given spare tensors."""
    if type(spec) is RowType:
        return itemgetter(0)
    if type(spec) is tuple and spec[0] is tuple and all(type(x) is RowType for x in spec[1:]):
        return lambda tensors: tuple(tensors[: len(spec) - 1])
    return lambda tensors: build(spec, iter(tensors))


def map_spec(function: Callable[[Any], Any], spec: Spec) -> Spec:
    """Replace each `RowType`, `Slot` and `Whole`."""
    if type(spec) is tuple:
        return spec[0], *[map_spec(function, item) for item in spec[1:]]
    return function(spec)


def with_types(spec: Spec, types: Iterator[RowType]) -> Spec:
    """The spec with the next of these types in each slot."""

    def replace(x: Spec) -> Spec:
        if type(x) is Slot:
            return Slot(next(types), x.list_index)
        return next(types) if type(x) is RowType else x

    return map_spec(replace, spec)


def slots(spec: Spec) -> tuple[Slot, ...]:
    if type(spec) is tuple:
        return tuple(slot for item in spec[1:] for slot in slots(item))
    return () if type(spec) is Whole else (spec if type(spec) is Slot else Slot(spec),)


def wholes(spec: Spec) -> list[Any]:
    found: list[Any] = []
    map_spec(found.append, spec)
    return [part.value for part in found if type(part) is Whole]


def show(spec: Spec) -> str:
    if type(spec) is tuple:
        return f"({', '.join(map(show, spec[1:]))})"
    return repr(spec.value) if type(spec) is Whole else str(spec)
