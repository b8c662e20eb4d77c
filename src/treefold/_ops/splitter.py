"""Split one call's arguments into the operands to stack, a pattern, and details.

Calls with equal patterns are of one kind. For code that is written for one example, the pattern
has no sizes or numbers, and the details hold those. For code that is written for a batch, numbers
and lists are stacked too, the pattern keeps its sizes, and there are no details.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, count
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from treefold._ir.containers import Keyed, columns, leaves, map_leaves, split, split_any
from treefold._ir.pattern import ANY_FLOAT, ANY_INT, Details, is_erasable
from treefold._ir.rows import RowType, Slot
from treefold._ir.structure import NO_KEYWORDS, Container, Static, Structure
from treefold._ir.values import (
    NUMERIC,
    Placeholder,
    Setting,
    Value,
    is_list,
    materialise,
    members_of,
    number_of,
)
from treefold._ops.namespace import Namespace
from treefold._ops.target import ListPlace, Marked
from treefold._ragged.ragged import Ragged, as_group, is_group
from treefold._state.dry_run import dry_run
from treefold._torch.calls import Args, Kwargs
from treefold._torch.mode import current_mode

Operand = TypeVar("Operand", covariant=True)
Members = RowType | tuple[RowType, ...]

_MAX_WIDTHS = 12  # that are tried for the members of an empty list
_CONSTANTS = frozenset([str, bool, type(None), type(...), torch.dtype])
OPTIONS = _CONSTANTS | {int, float}
"""The classes of arguments that hold no tensor and never change."""
_constant = functools.lru_cache(maxsize=1024, typed=True)(Static)


class Datum(NamedTuple):
    """Marks a number that is to be stacked like a tensor, so that calls may differ in it."""

    number: float | Tensor


class UnknownMembers(TypeError):
    """An operation was given an empty list before it has had a full one in that place."""

    def __init__(self, place: ListPlace | None = None) -> None:
        super().__init__(
            "an operation was given an empty list, and nothing tells the type of its members. "
            "Pass td.ragged(items, like=sample_member) instead."
        )
        self.place = place


class OperandSink(Protocol[Operand]):
    """Turns numbers, arrays and tensors into operands: numbers on a tape, or real tensors."""

    @property
    def setting(self) -> Setting: ...

    def add(self, constant: Any) -> tuple[RowType, Operand]:
        """Return the type and the operand of a number, an array or a real tensor."""

    def add_rows(self, tensor: Tensor) -> tuple[RowType, Iterable[Operand]]:
        """Return the type of a tensor's rows, and an operand for each."""


class Splitter(Generic[Operand]):
    """Splits calls. After each, it holds the rest of what it found until the next.

    Placeholders of the class `pending` that belong to `example` are operands as they are.
    """

    operands: list[Any]
    lengths: list[int]
    """The length of each list, for code that is written for a batch."""
    details: Details
    groups: tuple[int, ...]
    """Which operands came from `td.ragged`, for code that is written for one example."""

    def __init__(
        self, sink: OperandSink[Operand], pending: type[Placeholder] = Placeholder
    ) -> None:
        self._sink, self._pending = sink, pending
        self.example: object = None

    def for_batch(
        self, operation: Marked, args: Iterable[object], kwargs: Mapping[str, object]
    ) -> Container:
        """Split a call of a `td.batched` operation, and return the pattern of `(kwargs, *args)`."""
        self.operands, self.lengths, self._operation, self._erases = [], [], operation, False
        keywords = self._batch_item(dict(sorted(kwargs.items()))) if kwargs else NO_KEYWORDS
        return Container(tuple, (keywords, *self._items(args)))

    def for_one(
        self, function: object, args: Iterable[object], kwargs: dict[str, object], is_traced: bool
    ) -> Container:
        """Split a call of a torch function or a traced one, and return its pattern."""
        self.operands, self.groups, self._erases = [], (), True
        self._function, self._is_traced = function, is_traced
        self._types: list[RowType] = []
        self._numbers: list[float] = []
        keywords: Structure = NO_KEYWORDS
        if kwargs and (is_traced or not OPTIONS.issuperset(map(type, kwargs.values()))):
            keywords = self._one_item(kwargs)
        elif kwargs:
            keywords, numbers = _options(**kwargs)
            self._numbers += numbers
        pattern = Container(tuple, (keywords, *self._items(args)))
        self.details = (*self._types, *self._numbers)
        return pattern

    def for_list(self, items: Sequence[object]) -> Slot:
        """Split a list of tensors or numbers by itself, and return its slot."""
        self.operands, self.lengths, self._erases = [], [], False
        return self._members(items)

    def whole(self, group: Placeholder) -> int:
        """Return the one operand that holds all the members of a `td.ragged` list."""
        return group._value

    def shared_or_data(self, x: Tensor, function: object) -> Static[Tensor] | Tensor:
        """Decide whether a real tensor is passed whole, or is stacked as one example's data."""
        return x

    def _items(self, items: Iterable[Any]) -> tuple[Structure, ...]:
        found: list[Structure] = []
        pending, example, erases = self._pending, self.example, self._erases
        for x in items:
            if type(x) is not pending or x.example is not example:
                found.append(self._one_item(x) if erases else self._batch_item(x))
                continue
            self.operands.append(x._value)
            if erases:
                self._types.append(x.row_type)
            found.append(x.row_type.erased if erases else Slot(x.row_type))
        return tuple(found)

    def _slot(self, type: RowType, operand: object) -> Slot:
        self.operands.append(operand)
        if not self._erases:
            return Slot(type)
        self._types.append(type)
        return type.erased

    def _one_item(self, x: Any) -> Structure:
        cls = type(x)
        if cls in _CONSTANTS:
            return _constant(x)
        if is_erasable(x, self._is_traced):
            self._numbers.append(x)
            return ANY_INT if cls is int else ANY_FLOAT
        if cls is list or cls is tuple:
            return Container(cls, self._items(x))
        if cls is Datum:
            return self._slot(*self._sink.add(x.number))
        if cls is Tensor or isinstance(x, Tensor):
            return self._tensor(x)
        if isinstance(x, np.ndarray) and not self._is_traced:
            return self._slot(*self._sink.add(torch.from_numpy(x.copy())))
        if isinstance(x, np.generic) and not isinstance(plain := x.item(), np.generic):
            return self._one_item(plain)
        if cls is torch.Size and not self._is_traced:
            return Container(tuple, self._items(x))
        if parts := split_any(x):
            return Container(parts[0], self._items(parts[1]))
        return x if cls is Static else Static(x)

    def _tensor(self, x: Tensor) -> Structure:
        if isinstance(x, Placeholder) and x.example is self.example and is_group(x):
            self.groups += (len(self.operands),)
            return self._slot(x.row_type, self.whole(x))
        found = self.shared_or_data(x if type(x) is Tensor else materialise(x), self._function)
        if isinstance(found, Static):
            return found
        if self._is_traced and is_group(found):
            self.groups += (len(self.operands),)
        return self._slot(*self._sink.add(found))

    def _batch_item(self, x: Any) -> Structure:
        if type(x) is int or type(x) is float:
            return self._slot(*self._sink.add(x))
        if type(x) is tuple:
            return Container(tuple, self._items(x))
        if isinstance(x, list):
            return self._list(x)
        if type(x) is Static:
            return x
        if type(x) is Value or self._is_own(x):
            if is_list(x):
                return self._group(x.member_type, x.members)
            return self._slot(x.row_type, number_of(x))
        if isinstance(x, NUMERIC):
            if is_list(x := materialise(x)):
                return self._group(*self._sink.add_rows(x))
            return self._slot(*self._sink.add(x))
        if parts := split(x):
            return Container(parts[0], self._items(parts[1]))
        return Static(x)

    def _group(self, type: RowType, members: Iterable[object]) -> Slot:
        before = len(self.operands)
        self.operands += members
        self.lengths.append(len(self.operands) - before)
        return Slot(type, len(self.lengths) - 1)

    def _list(self, items: Sequence[object]) -> Structure:
        """Split a list. An empty one takes the type that the operation last had in its place."""
        operation, first = self._operation, len(self.lengths)
        if not items and takes_empty_as_none(operation):
            return _constant(None)
        place = list_place(operation, first, self._sink.setting.dtype)
        if items:
            found = self._column(items)
            operation._last_lists[place] = found, len(self.lengths) - first
            return found
        if place not in operation._last_lists:
            raise UnknownMembers(place)
        found, lists = operation._last_lists[place]
        self.lengths += [0] * lists
        return found

    def _column(self, items: Sequence[Any]) -> Structure:
        if type(items[0]) is self._pending:
            return self._members(items)
        if parts := columns(items):
            return Container(parts[0], tuple(map(self._column, parts[1])))
        if all(map(is_list, items)):
            lists = [members_of(x if self._is_own(x) else materialise(x)) for x in items]
            lengths = self._members(list(map(len, lists)))
            return Container(Ragged, (lengths, self._list(list(chain.from_iterable(lists)))))
        return self._members(items)

    def _members(self, items: Sequence[Any]) -> Slot:
        classes = set(map(type, items))
        if classes != {self._pending} and (odd := [x for x in items if not _is_single(x)]):
            raise TypeError(
                f"a list for an operation must hold tensors or numbers, alone or in like "
                f"containers, not {odd[0]!r:.60}. td.shared passes a list as it is."
            )
        found = self._items(map(float, items) if classes == {int, float} else items)
        if found.count(first := found[0]) < len(found) or not isinstance(first, Slot):
            types = " and ".join(map(str, dict.fromkeys(found)))
            raise TypeError(f"the members of a list must have one type, not {types}")
        self.lengths.append(len(items))
        return Slot(first.type, len(self.lengths) - 1)

    def _is_own(self, x: object) -> bool:
        return isinstance(x, Placeholder) and x.example is self.example


@functools.lru_cache(maxsize=1024, typed=True)
def _options(**kwargs: object) -> tuple[Container, list[float]]:
    """Split the keywords of a torch call that are all `OPTIONS`, which most calls repeat."""
    items = [ANY_INT if is_erasable(x, False) else Static(x) for x in kwargs.values()]
    numbers = [x for x in kwargs.values() if is_erasable(x, False)]
    return Container(Keyed(dict, tuple(kwargs)), tuple(items)), numbers


def takes_empty_as_none(operation: Marked) -> bool:
    """Tell whether an operation is given None for an empty list, and so needs no type for it."""
    return getattr(operation._target.function, "_empty_list_is_none", False)


def list_place(operation: Marked, first: int, floats: torch.dtype) -> ListPlace:
    """Name the argument of an operation whose first list has this index."""
    return ListPlace(operation._key, first, floats, current_mode().autocast)


def _is_single(x: object) -> bool:
    return isinstance(x, (Value, *NUMERIC)) and not is_list(x)


def guess_members(
    error: UnknownMembers, operation: Marked, given: tuple[Args, Kwargs], setting: Setting
) -> None:
    """Give the operation a member type for the empty list that `error` names, or raise `error`.

    Every bottom-up recursion starts at a leaf. Likely types are tried on filler like the `given`
    arguments, so no recorder may be active. A type that the operation itself returns is preferred,
    since a node's children are results of the same operation.
    """

    def filled(x: object) -> object:
        if not isinstance(x, Tensor):
            return x
        zeros = torch.zeros(x.shape, dtype=x.dtype, device=setting.device)
        return as_group(zeros) if is_group(x) else zeros

    args, kwargs = map_leaves(filled, given)
    known, place = operation._last_lists, error.place
    assert place is not None

    def result_with(members: Members) -> Members | None:
        if isinstance(members, tuple):
            slots = tuple(map(Slot, members, count(place.first)))
            known[place] = Container(tuple, slots), len(members)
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


def _candidates(operation: Marked, others: Sequence[object], setting: Setting) -> Iterator[Members]:
    tensors = [x for x in others if isinstance(x, Tensor) and x.is_floating_point() and x.dim()]
    weights = [x for module in Namespace(operation).modules() for x in module.parameters()]
    widths = list(dict.fromkeys(size for x in weights for size in x.shape[::-1]))[:_MAX_WIDTHS]
    types = [*map(RowType.of, tensors), *(RowType((n,), setting.dtype) for n in widths)]
    for type in dict.fromkeys(types):
        yield from (type, (type, type))
