"""Sort a group's calls of a region by their pattern, and find their tensors and sizes."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property, partial
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treefold._ir.containers import split_any
from treefold._ir.pattern import ANY_FLOAT, ANY_INT, is_erasable
from treefold._ir.reason import Cause, Reason
from treefold._ir.structure import NO_KEYWORDS, Container, Static, Structure, is_plain
from treefold._lockstep.columns import Store, constant
from treefold._lockstep.handles import Handle, Tensors
from treefold._lockstep.objects import PLAIN, HeldObject, holding, is_named_tuple, is_pure
from treefold._lockstep.variables import Same, Vector, part_of, vector_of
from treefold._ops.steps import AlikeCalls
from treefold._ragged.arrays import Ints, ints
from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Axis, Shapes, on_device, values_of

_MAX_ITEMS, _MAX_FORMS = 64, 3  # of a container that a region is given, and of those in a group
_CONTAINERS = tuple, list, dict, slice


class Untraced(Exception):
    """A region cannot be traced. Nothing has run, and its statements may yet be, one by one."""

    def __init__(self, reason: Reason) -> None:
        self.reason = reason


class _Mixed(Exception):
    """The calls of a group have different patterns. Those with equal `keys` may have one."""

    def __init__(self, keys: Iterable[Hashable]) -> None:
        self.keys = list(keys)


def may_be_argument(x: Any) -> bool:
    """Tell whether a trace could take a value like this one, or the parts of such a container."""
    if type(x) is not HeldObject:
        return type(x) is Handle or type(x) in PLAIN or isinstance(x, _CONTAINERS) or is_pure(x)
    value, _, is_own = holding(x)
    return _is_only_items(value) or is_plain(value) or (not is_own and _is_static(value))


def _is_static(x: object) -> bool:
    return isinstance(x, Tensor) or callable(x) or is_plain(x)


def _is_only_items(x: object) -> bool:
    return type(x) in (tuple, list, dict) or is_named_tuple(type(x))


class Arguments(AlikeCalls):
    """The calls of a region that have one pattern. `places` are theirs in the group."""

    def __init__(self, vectors: Sequence[Vector], places: Ints) -> None:
        self.count, self.places = len(places), places
        self.tensors: list[Tensors] = []
        self._numbers: list[Any] = []  # a list for one that differs between calls
        self.pattern = Container(tuple, (NO_KEYWORDS, *map(self._part, vectors)))
        self.columns = [x.gathered() for x in self.tensors]
        self._given: list[Any] = [size for x in self.columns for size in x.jagged.shapes.sizes]
        self.rank = len(self._given)
        self._given += self._numbers
        self.is_even = {Axis, list}.isdisjoint(map(type, self._given))
        if self.is_even:
            self.sizes = [tuple(self._given)] * self.count
        else:
            each = [x.values.tolist() if type(x) is Axis else x for x in self._given]
            self.sizes = list(
                zip(*[x if type(x) is list else repeat(x) for x in each], strict=False)
            )

    @cached_property
    def matrix(self) -> Ints:
        has_floats = any(type(x[0] if type(x) is list else x) is float for x in self._numbers)
        found = np.empty((len(self._given), self.count), np.float64 if has_floats else np.int64)
        for place, x in enumerate(self._given):
            found[place] = values_of(x)
        return found.T  # type: ignore[return-value]

    def packed(self, chosen: Ints) -> list[Jagged]:
        is_all = len(chosen) == self.count
        return [x.jagged if is_all else x.jagged.take(chosen) for x in self.columns]

    def _part(self, vector: Vector) -> Structure:
        if type(vector) is Tensors:
            if vector.columns[0].is_group:
                raise Untraced(Reason(Cause.ARGUMENT, "uses what td.ragged gives"))
            self.tensors.append(vector)
            return vector.columns[0].pattern.erased
        items: list[Any] = [vector.value] if type(vector) is Same else vector  # type: ignore[assignment]
        if len(classes := set(map(type, items))) > 1:
            raise _Mixed(map(type, items))
        if (cls := classes.pop()) is int or cls is float:
            return self._number(items)
        if cls is Handle:
            if (tensors := Tensors.of(items)) is None:
                raise _Mixed((x._column.pattern, x._column.is_group) for x in items)
            return self._part(tensors)
        if cls is HeldObject:
            return self._held(items)
        if not issubclass(cls, _CONTAINERS) or cls is torch.Size:
            if not (cls in PLAIN or all(map(is_pure, items))):
                raise Untraced(Reason(Cause.ARGUMENT, f"uses a {cls.__name__}"))
            return _same(items)
        return self._container([split_any(x) for x in items])

    def _number(self, items: list[float]) -> Structure:
        is_int, low, high = type(items[0]) is int, min(items), max(items)
        is_usual = is_int or (not low <= 0 <= high and (total := sum(items)) == total)
        are_all_erasable = is_usual and is_erasable(low, True) and is_erasable(high, True)
        if not (are_all_erasable or all(erasable := list(map(is_erasable, items, repeat(True))))):
            if any(erasable):
                raise _Mixed(erasable)
            return _same(items)
        self._numbers.append(low if low == high else items)
        return ANY_INT if is_int else ANY_FLOAT

    def _held(self, items: Sequence[HeldObject]) -> Structure:
        held = list(map(holding, items))
        if len({type(x.value) for x in held}) > 1:
            raise _Mixed(id(type(x.value)) for x in held)
        if not all(map(may_be_argument, items)):
            raise Untraced(Reason(Cause.ARGUMENT, f"uses a {type(held[0].value).__name__}"))
        if not _is_only_items(held[0].value):
            return _same([x.value for x in held])
        parts: list[Any] = [split_any(x.value) for x in held]
        _require_few(parts)
        return self._container(
            [(x, [*map(y.part, own)]) for (x, own), y in zip(parts, held, strict=True)]
        )

    def _container(self, parts: Sequence[Any]) -> Container:
        if len(set(forms := _require_few(parts))) > 1:
            raise _Mixed(forms)
        columns = (
            list(x) * (self.count // len(parts)) for x in zip(*(x for _, x in parts), strict=True)
        )
        return Container(parts[0][0], tuple([self._part(vector_of(x)) for x in columns]))


def _require_few(parts: Sequence[Any]) -> list[Hashable]:
    """Return the form of each container. Each would need a trace, so there must be few."""
    forms: list[Any] = [(shell, len(own)) for shell, own in parts]
    if max(size for _, size in forms) > _MAX_ITEMS or len(set(forms)) > _MAX_FORMS:
        raise Untraced(Reason(Cause.ARGUMENT, "uses a long list, or lists of many lengths"))
    return forms


def _same(items: Sequence[object]) -> Static[object]:
    if len(set(map(id, items))) > 1 and len(set(keys := list(map(Static, items)))) > 1:
        raise _Mixed(keys)
    return Static(items[0])


def as_indices(vector: Vector, store: Store, device: torch.device) -> Vector:
    """Turn lists of integers with many lengths into tensors, which index as those do."""
    if type(vector) is not list:
        return vector
    lists: list[Any] = [holding(x).value if type(x) is HeldObject else x for x in vector]
    if set(map(type, lists)) != {list} or len(set(map(len, lists))) <= _MAX_FORMS:
        return vector
    if set(map(type, numbers := [*chain.from_iterable(lists)])) != {int}:
        return vector
    shapes = Shapes.of(ints([*map(len, lists)])[:, None], device)
    packed = Jagged.from_flat(shapes, on_device(ints(numbers), device))
    return Tensors(store.apply(partial(constant, packed)))


def by_pattern(vectors: Sequence[Vector], places: Ints) -> list[Arguments]:
    """Part some calls, which have these places in their group, by their patterns."""
    try:
        return [Arguments(vectors, places)]
    except _Mixed as mixed:
        parts = defaultdict[Hashable, list[int]](list)
        for place, key in enumerate(mixed.keys):
            parts[key].append(place)
    owns = list(map(ints, parts.values()))
    return [x for own in owns for x in by_pattern([part_of(y, own) for y in vectors], places[own])]
