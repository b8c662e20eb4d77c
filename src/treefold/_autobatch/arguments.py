"""Split one call's arguments into a spec, which groups calls, and the operands to stack."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import chain
from typing import Any, Protocol

from torch import Tensor

from treefold._autobatch.constants import NUMERIC, Setting
from treefold._autobatch.directory import Marked
from treefold._autobatch.pending import (
    Example,
    Pending,
    PendingGroup,
    Stored,
    is_list,
    members_of,
    settle,
)
from treefold._autobatch.spec import NO_KEYWORDS, Spec, Whole, show, slots
from treefold._autobatch.structure import columns, split
from treefold._engine.mode import current_mode
from treefold._engine.ragged import Ragged, is_group
from treefold._engine.signature import RowType, Slot


class Sink(Protocol):
    """Gives the type and operand of a number, array or real tensor."""

    @property
    def setting(self) -> Setting: ...
    def add(self, constant: Any) -> tuple[RowType, Any]: ...
    def add_rows(self, tensor: Tensor) -> tuple[RowType, Iterable[Any]]: ...


class Arguments:
    __slots__ = ("_constants", "_operation", "example", "lengths", "operands")
    operands: list[Any]
    lengths: list[int]

    def __init__(self, constants: Sink) -> None:
        self._constants = constants
        self.example: Example | None = None

    def of_call(self, operation: Marked, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Spec:
        """The spec of `(kwargs, *args)`. It starts `operands` and `lengths` anew."""
        operands = self.operands = []
        self.lengths, self._operation = [], operation
        spec = [tuple, self._describe(dict(sorted(kwargs.items()))) if kwargs else NO_KEYWORDS]
        for x in args:
            # The usual cases of `_describe`, without the call.
            if type(x) is Pending and x.example is self.example:
                operands.append(x.value)
                spec.append(x.row_type)
            elif type(x) is int:
                row_type, operand = self._constants.add(x)
                operands.append(operand)
                spec.append(row_type)
            else:
                spec.append(self._describe(x))
        return tuple(spec)

    def of_column(self, items: Sequence[Any]) -> Slot:
        """The slot of a list of tensors or numbers, which starts `operands` anew."""
        self.operands, self.lengths = [], []
        return self._members(items)

    def _describe(self, x: Any) -> Spec:
        kind = type(x)
        if kind is Stored or (kind is Pending and x.example is self.example):
            self.operands.append(x.value)
            return x.row_type
        if kind is tuple:
            return tuple, *map(self._describe, x)
        if isinstance(x, list):
            return self._list(x)
        if kind is PendingGroup and x.example is self.example:
            return self._group(x.member_type, x.members)
        if isinstance(x, NUMERIC):
            if isinstance(x := settle(x), Tensor) and is_group(x):
                return self._group(*self._constants.add_rows(x))
            row_type, operand = self._constants.add(x)
            self.operands.append(operand)
            return row_type
        if kind is Whole:
            return x
        if parts := split(x):
            return parts[0], *map(self._describe, parts[1])
        return Whole(x)

    def _group(self, type: RowType, members: Iterable[Any]) -> Slot:
        before = len(self.operands)
        self.operands += members
        self.lengths.append(len(self.operands) - before)
        return Slot(type, len(self.lengths) - 1)

    def _list(self, items: Sequence[Any]) -> Spec:
        """An empty list takes the type that the operation last had in its place."""
        operation, dtype = self._operation, self._constants.setting.dtype
        place: Hashable = operation.key, len(self.lengths), dtype, current_mode().autocast
        if items:
            spec = operation.list_specs[place] = self._column(items)
            return spec
        if getattr(operation.callee.function, "_empty_list_is_none", False):
            return Whole(None)
        if place not in operation.list_specs:
            raise TypeError(
                "an operation was given an empty list, and nothing tells the type of its members. "
                "Pass td.ragged(items, like=sample_member) instead."
            )
        self.lengths += [0] * len(slots(operation.list_specs[place]))
        return operation.list_specs[place]

    def _column(self, items: Sequence[Any]) -> Spec:
        if type(items[0]) is Pending:
            return self._members(items)
        if all(map(is_list, items)):
            lists = [members_of(x if self._is_own(x) else settle(x)) for x in items]
            lengths = self._members(list(map(len, lists)))
            return Ragged, lengths, self._list(list(chain.from_iterable(lists)))
        if parts := columns(items):
            return parts[0], *map(self._column, parts[1])
        return self._members(items)

    def _members(self, items: Sequence[Any]) -> Slot:
        kinds = set(map(type, items))
        if kinds == {Pending} and all(x.example is self.example for x in items):
            self.operands += [x.value for x in items]
            types = {x.row_type: None for x in items}
        else:
            if odd := [x for x in items if is_list(x) or not isinstance(x, (Stored, *NUMERIC))]:
                raise TypeError(
                    f"a list for an operation must hold tensors or numbers, alone or in like "
                    f"containers, not {odd[0]!r:.60}. td.shared passes a list as it is."
                )
            numbers = map(float, items) if kinds == {int, float} else items
            types = dict.fromkeys(map(self._describe, numbers))
        if len(types) > 1:
            raise TypeError(
                f"the members of a list must have one type, not {' and '.join(map(show, types))}"
            )
        self.lengths.append(len(items))
        return Slot(next(iter(types)), len(self.lengths) - 1)

    def _is_own(self, x: Any) -> bool:
        return getattr(x, "example", None) is self.example
