"""Know which pending values would share memory in a loop, and where in it each one lies.

Most models never ask, so this is found late, from the tape. A view's place is found by taking the
same view of a tensor that numbers its root's elements.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from treefold._ir.outcome import STATIC
from treefold._ir.signature import RowType, first_positions
from treefold._ir.structure import call_with
from treefold._ir.tape import Tape
from treefold._lift.vectorise import tensors_in
from treefold._ops.regrouping import UNBIND
from treefold._ops.signature import Recorded
from treefold._torch.internals import shares_memory, without_function_modes

REAL = -1
"""The family of the views of weights."""


class Place(NamedTuple):
    """Where a value lies in the memory of another, its root."""

    root: int
    root_type: RowType
    elements: Tensor
    """In the value's shape and strides, the number of each element in the root."""
    detached: bool = False

    @staticmethod
    def whole(value: int, type: RowType) -> "Place":
        with without_function_modes():
            return Place(value, type, torch.arange(type.numel, device="cpu").view(type.shape))


class _View(NamedTuple):
    """How a value was made from the operand in a slot."""

    signature: Recorded
    operands: Sequence[int]
    slot: int
    result: int


class Aliases:
    def __init__(self, tape: Tape, number: Callable[[int], Tensor]) -> None:
        """`number` gives the tensor of a value that is used as an index."""
        self._tape, self._number, self._calls_seen = tape, number, 0
        self._families: dict[int, int] = {}
        self._places: dict[int, Place | _View | None] = {}  # None if it cannot be followed

    def family(self, value: int) -> int | None:
        """The same for values that may share memory. None for one that shares it with no other."""
        self.catch_up()
        return self._families.get(value)

    def may_be_view(self, value: int) -> bool:
        if value in self._places or not len(self._tape):
            return value in self._places
        return bool(cast(Recorded, self._tape.maker(value)).outcome.views)

    def place(self, value: int, type: RowType) -> Place | None:
        """None if the view cannot be followed, as when an operation returns it."""
        known = self._places.get(value, Place)
        if known is Place:
            return Place.whole(value, type)
        if isinstance(known, _View):
            known = self._places[value] = self._followed(value, type, known)
        return cast(Place | None, known)

    def put(self, value: int, place: Place) -> None:
        self._families[value] = self._families[place.root] = place.root
        self._places[value] = place

    def join(self, value: int, other: int) -> None:
        """Note a value that takes another's place in memory, which cannot be followed there."""
        if (family := self.family(other)) is not None:
            self._families[value], self._places[value] = family, None

    def catch_up(self) -> None:
        tape = self._tape
        for index, signature in enumerate(tape.signatures_from(self._calls_seen), self._calls_seen):
            if isinstance(signature, Recorded) and signature.outcome.views:
                self._add(signature, *tape[index][2:])
        self._calls_seen = len(tape)

    def renumber(self, numbers: Mapping[int, int]) -> None:
        """The tape has started afresh, after a `catch_up`. Views are followed no further."""
        kept = {old: family for old, family in self._families.items() if old in numbers}
        firsts = {family: numbers[old] for old, family in kept.items()} | {REAL: REAL}
        self._families = {numbers[old]: firsts[family] for old, family in kept.items()}
        self._places, self._calls_seen = dict.fromkeys(self._families), 0

    def _add(
        self, signature: Recorded, first: int, operands: Sequence[int], lengths: Sequence[int]
    ) -> None:
        starts, outcome = first_positions(signature.results, lengths), signature.outcome
        for slot, places in outcome.views:
            family, follows = REAL if slot == STATIC else first + starts[places[0]], False
            if slot is not None and slot in outcome.overwrites:
                written = len(signature.results) - len(outcome.overwrites)
                family = first + starts[written + outcome.overwrites.index(slot)]
                self._families[family] = family
            elif slot is not None and slot != STATIC and signature.arguments[slot].list_index < 0:
                base = operands[first_positions(signature.arguments, lengths)[slot]]
                family = self._families.setdefault(base, base)
                follows = (
                    signature.target.lifted or cast(object, signature.target.function) is UNBIND
                )
            for place in places:
                for row, value in enumerate(
                    range(first + starts[place], first + starts[place + 1])
                ):
                    view = _View(signature, operands, cast(int, slot), place + row)
                    self._families[value], self._places[value] = family, view if follows else None

    def _followed(self, value: int, type: RowType, view: _View) -> Place | None:
        signature, operands, slot, result = view
        types, function = [x.type for x in signature.arguments], signature.target.function
        base = self.place(operands[slot], types[slot])
        if base is None or type.dtype != types[slot].dtype:
            return None
        if signature.outcome.same and function is not Tensor.contiguous:
            return base
        others = [
            self._number(x) if i != slot and own.on(None) is RowType((), torch.int64) else None
            for i, (x, own) in enumerate(zip(operands, types, strict=True))
        ]
        with without_function_modes():
            rows = [
                t.on(None).empty(1, base.elements.device)[0] if x is None else x.cpu()
                for x, t in zip(others, types, strict=True)
            ]
            rows[slot] = base.elements
            made = (
                rows[slot].unbind()
                if cast(object, function) is UNBIND
                else call_with(function, signature.structure, rows)
            )
            elements = tensors_in(made)[result]
            if not shares_memory(elements, base.elements):  # its strides made it a copy after all
                return Place.whole(value, type)
        detaches = function in (Tensor.detach, torch.detach) or not signature.call_mode.grad
        return base._replace(elements=elements, detached=base.detached or detaches)
