"""Split one call's arguments into the operands to stack, and a key for all the rest.

Calls with equal keys have the same `Structure`. A key is that structure in a form that is quick to
make and to hash, as each call needs one: a single value is just its `RowType`, and a container the
plain tuple `(kind, *items)`. Only `structure_for` reads one.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, Protocol

from torch import Tensor

from treefold._ir.containers import columns, split
from treefold._ir.rows import RowType, Slot
from treefold._ir.structure import Container, Static, Structure
from treefold._ir.values import (
    NUMERIC,
    Placeholder,
    Setting,
    Value,
    is_list,
    materialise,
    members_of,
)
from treefold._ops.target import Marked
from treefold._ragged.ragged import Ragged
from treefold._torch.mode import current_mode

Key = Any
NO_KEYWORDS: Key = (dict,)


def structure_for(key: Key) -> Structure:
    if type(key) is tuple:
        return Container(key[0], tuple([structure_for(item) for item in key[1:]]))
    structure: Structure = Slot(key) if type(key) is RowType else key
    return structure


def key_for(structure: Structure) -> Key:
    if isinstance(structure, Container):
        return structure.kind, *map(key_for, structure.items)
    return structure.type if type(structure) is Slot and structure.list_index < 0 else structure


class UnknownMembers(TypeError):
    """`place` is the list's key in the operation's `_last_lists`."""

    def __init__(self, place: Any = None) -> None:
        super().__init__(
            "an operation was given an empty list, and nothing tells the type of its members. "
            "Pass td.ragged(items, like=sample_member) instead."
        )
        self.place = place


class Sink(Protocol):
    """Makes operands of numbers, arrays and real tensors, and gives their types."""

    @property
    def setting(self) -> Setting: ...
    def add(self, constant: Any) -> tuple[RowType, Any]: ...
    def add_rows(self, tensor: Tensor) -> tuple[RowType, Iterable[Any]]: ...


class Arguments:
    """Splits calls of marked operations. After each, it holds the call's operands and lengths.

    Placeholders of the class `pending` that belong to `example` are operands as they are.
    """

    __slots__ = ("_constants", "_operation", "_pending", "example", "lengths", "operands")
    operands: list[Any]
    lengths: list[int]

    def __init__(self, constants: Sink, pending: type[Placeholder] = Placeholder) -> None:
        self._constants, self._pending = constants, pending
        self.example: object = None

    def of_call(self, operation: Marked, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Key:
        """The key of `(kwargs, *args)`."""
        self.operands, self.lengths, self._operation = [], [], operation
        keywords = self._key(dict(sorted(kwargs.items()))) if kwargs else NO_KEYWORDS
        return self._keys([tuple, keywords], args)

    def of_column(self, items: Sequence[Any]) -> Slot:
        """The slot of a list of tensors or numbers."""
        self.operands, self.lengths = [], []
        return self._members(items)

    def _keys(self, key: list[Any], items: Iterable[Any]) -> Key:
        operands, pending, example = self.operands, self._pending, self.example
        for x in items:
            kind = type(x)
            if kind is pending and x.example is example:
                operands.append(x.value)
                key.append(x.row_type)
            elif kind is int or kind is float:
                row_type, operand = self._constants.add(x)
                operands.append(operand)
                key.append(row_type)
            else:
                key.append(self._keys([tuple], x) if kind is tuple else self._key(x))
        return tuple(key)

    def _key(self, x: Any) -> Key:
        if isinstance(x, list):
            return self._list(x)
        if type(x) is Static:
            return x
        if type(x) is Value or self._is_own(x):
            if is_list(x):
                return self._group(x.member_type, x.members)
            self.operands.append(x.value)
            return x.row_type
        if isinstance(x, NUMERIC):
            if is_list(x := materialise(x)):
                return self._group(*self._constants.add_rows(x))
            row_type, operand = self._constants.add(x)
            self.operands.append(operand)
            return row_type
        if parts := split(x):
            return self._keys([parts[0]], parts[1])
        return Static(x)

    def _group(self, type: RowType, members: Iterable[Any]) -> Slot:
        before = len(self.operands)
        self.operands += members
        self.lengths.append(len(self.operands) - before)
        return Slot(type, len(self.lengths) - 1)

    def _list(self, items: Sequence[Any]) -> Key:
        """An empty list takes the type that the operation last had in its place."""
        operation, first = self._operation, len(self.lengths)
        if not items and takes_empty_as_none(operation):
            return _NONE
        place = list_place(operation, first, self._constants.setting.dtype)
        if items:
            key = self._column(items)
            operation._last_lists[place] = key, len(self.lengths) - first
            return key
        if place not in operation._last_lists:
            raise UnknownMembers(place)
        key, lists = operation._last_lists[place]
        self.lengths += [0] * lists
        return key

    def _column(self, items: Sequence[Any]) -> Key:
        if type(items[0]) is self._pending:
            return self._members(items)
        if parts := columns(items):
            return parts[0], *map(self._column, parts[1])
        if all(map(is_list, items)):
            lists = [members_of(x if self._is_own(x) else materialise(x)) for x in items]
            lengths = self._members(list(map(len, lists)))
            return Ragged, lengths, self._list(list(chain.from_iterable(lists)))
        return self._members(items)

    def _members(self, items: Sequence[Any]) -> Slot:
        kinds = set(map(type, items))
        if kinds != {self._pending} and (odd := [x for x in items if not _is_single(x)]):
            raise TypeError(
                f"a list for an operation must hold tensors or numbers, alone or in like "
                f"containers, not {odd[0]!r:.60}. td.shared passes a list as it is."
            )
        types = self._keys([], map(float, items) if kinds == {int, float} else items)
        if types.count(types[0]) < len(types):
            found = " and ".join(map(str, dict.fromkeys(types)))
            raise TypeError(f"the members of a list must have one type, not {found}")
        self.lengths.append(len(items))
        return Slot(types[0], len(self.lengths) - 1)

    def _is_own(self, x: Any) -> bool:
        return isinstance(x, Placeholder) and x.example is self.example


_NONE = Static(None)


def takes_empty_as_none(operation: Marked) -> bool:
    return getattr(operation._target.function, "_empty_list_is_none", False)


def list_place(operation: Marked, first: int, floats: Any) -> Key:
    """The key in its `_last_lists` of an argument whose first list has this index."""
    return operation._key, first, floats, current_mode().autocast


def _is_single(x: Any) -> bool:
    return isinstance(x, (Value, *NUMERIC)) and not is_list(x)
