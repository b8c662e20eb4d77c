"""Know which pending values would share memory in a loop, and where in it each one lies.

Values that may share memory have one *owner*: the number of one of them.
Most models never ask, so this is found late, from the tape. A view's place is found by taking the
same view of a tensor that numbers its root's elements.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import torch
from torch import Tensor, UntypedStorage

from treefold._eager.strides import Strides
from treefold._ir.outcome import STATIC, NeedsLoop
from treefold._ir.rows import RowType, first_positions
from treefold._ir.structure import call_with
from treefold._ops.builtin import UNBIND
from treefold._ops.kind import Recorded
from treefold._ragged.arrays import ints
from treefold._record.builder import TapeBuilder
from treefold._record.evaluator import Reachable
from treefold._record.pending import values_of
from treefold._torch.facts import facts
from treefold._torch.internals import shares_memory, without_function_modes
from treefold._trace.vectorise import tensors_in

REAL = -1
"""The owner of the memory of weights' views."""


class Region(NamedTuple):
    """Where a value lies in the memory of another, its root."""

    root: int
    root_type: RowType
    elements: Tensor
    """In the value's shape, the number of each element in the root."""
    detached: bool = False

    @staticmethod
    def whole(value: int, type: RowType) -> "Region":
        with without_function_modes():
            return Region(value, type, torch.arange(type.numel, device="cpu").view(type.shape))


class _View(NamedTuple):
    """How a value was made from the operand in a slot."""

    signature: Recorded
    operands: Sequence[int]
    slot: int
    result: int


class Part(NamedTuple):
    """A value that stands for `base[index]`, though no call on the tape took that view."""

    base: int
    base_type: RowType
    where: tuple[int | slice, ...]
    grad: bool = True


@dataclass
class Notes:
    """What a write to some memory must take into account."""

    has_data: bool = False
    """Whether `.data` was taken, so that autograd may not count the write."""
    lent: list[weakref.ref[UntypedStorage]] = field(default_factory=list)
    """The memory of real tensors that in a loop would be this memory."""
    uncopied: list[tuple[int, RowType]] = field(default_factory=list)
    """Values that `contiguous` returned as they were, without a look at their strides."""


class Aliases:
    def __init__(
        self, builder: TapeBuilder, strides: Strides, number: Callable[[int], Tensor]
    ) -> None:
        """`number` gives the tensor of a value that is used as an index."""
        self._builder, self._tape, self._calls_seen = builder, builder.tape, 0
        self.strides, self._number = strides, number
        self._owners: dict[int, int] = {}
        self._places: dict[int, Region | _View | None] = {}  # None if it cannot be followed
        self._parts: dict[int, Part] = {}
        self._roots: set[int] = set()
        self._marks: list[tuple[int, Notes]] = []  # until `catch_up` has found their owners
        self.notes: dict[int, Notes] = {}
        """By the owner of the memory."""
        self.lenders = weakref.WeakKeyDictionary[UntypedStorage, int]()
        """For each real tensor's memory that is in a `lent`, its value."""

    def owner(self, value: int) -> int | None:
        """Return the owner of a value's memory, or None if no other value may share that."""
        self.catch_up()
        return self._owners.get(value)

    def memory(self, value: int) -> int:
        """Return the owner of a value's memory, or else the value itself."""
        return value if (owner := self.owner(value)) is None else owner

    def may_be_view(self, value: int) -> bool:
        if value in self._places or value in self._parts:
            return True
        return bool(len(self._tape) and cast(Recorded, self._tape.maker(value)).outcome.views)

    def place(self, value: int, type: RowType) -> Region | None:
        """Return a value's region, or None if that is unknown, as for an operation's view."""
        known = self._places[value] if value in self._places else Region.whole(value, type)
        if isinstance(known, _View):
            known = self._places[value] = self._followed(value, type, known)
        if known is None or (part := self._parts.get(known.root)) is None:
            return known
        if (outer := self.place(part.base, part.base_type)) is None:
            return None
        with without_function_modes():
            elements = outer.elements[part.where].take(known.elements)
        detached = outer.detached or known.detached or not part.grad
        return outer._replace(elements=elements, detached=detached)

    def behind(self, value: int) -> list[int]:
        """Return the values that `place` needs for this one: what it is a view of, and indices."""
        known, part = self._places.get(value), self._parts.get(value)
        found = [part.base] if part else []
        if known is not None:
            found += [known.root] if isinstance(known, Region) else known.operands
        return found

    def make_roots(self, values: Iterable[int]) -> None:
        """Give values memory of their own, since what they are views of is not used again."""
        for value in values:
            self._roots.add(value)
            self._owners.pop(value, None)
            self._places.pop(value, None)

    def make_part(self, value: int, part: Part) -> None:
        """Note that a root lies in another value. The caller must `move` its views there too."""
        self._parts[value], owner = part, self.memory(part.base)
        self._owners[part.base] = self._owners[value] = owner
        if notes := self.notes.pop(value, None):
            self._marks.append((value, notes))

    def move(self, value: int, owner: int) -> None:
        self._owners[value] = owner

    def note_data(self, value: int) -> None:
        self._marks.append((value, Notes(has_data=True)))

    def note_uncopied(self, value: int, type: RowType) -> None:
        self._marks.append((value, Notes(uncopied=[(value, type)])))

    def lend(self, value: int, x: Tensor) -> None:
        """Note that a real tensor is a copy of a value, whose memory it would share in a loop."""
        with without_function_modes():
            self.lenders[storage := x.untyped_storage()] = value
        self._marks.append((value, Notes(lent=[weakref.ref(storage)])))

    def require_uncopied(self, value: int) -> None:
        """Refuse a change to a value that `contiguous` left as it was, but would have copied."""
        notes = self.notes.get(self.memory(value))
        while notes and notes.uncopied:
            if not self.strides.ask(*notes.uncopied[-1], Tensor.is_contiguous):
                raise NeedsLoop(
                    "a tensor is changed in place after contiguous(), which in a loop has made a "
                    "copy of it. Use clone(memory_format=torch.contiguous_format) for the copy."
                )
            notes.uncopied.pop()

    def put(self, value: int, place: Region) -> None:
        """Note that a value lies in a region, whatever the call that made it says."""
        self.catch_up()
        self._owners[value] = self._owners[place.root] = place.root
        self._places[value] = place

    def join(self, value: int, other: int) -> None:
        """Note a value that takes another's place in memory, which cannot be followed there."""
        owner = self._owners.setdefault(other, self.memory(other))
        self._owners[value], self._places[value] = owner, None

    def catch_up(self) -> None:
        """Find the views among new calls, and give waiting `Notes` to their memory's owners."""
        tape = self._tape
        for index, signature in enumerate(tape.signatures_from(self._calls_seen), self._calls_seen):
            if signature.outcome.views:
                self._add(cast(Recorded, signature), *tape[index][2:])
        self._calls_seen = len(tape)
        while self._marks:
            value, new = self._marks.pop()
            notes = self.notes.setdefault(self._owners.setdefault(value, value), Notes())
            notes.has_data |= new.has_data
            notes.lent += new.lent
            notes.uncopied += new.uncopied

    def renumber(self, numbers: Mapping[int, int]) -> None:
        """Take the numbers of a fresh tape, after a `catch_up`. Views are followed no further."""
        kept = {old: owner for old, owner in self._owners.items() if old in numbers}
        sizes = Counter(kept.values())  # a value that shares memory with no other needs no owner
        kept = {old: x for old, x in kept.items() if sizes[x] > 1 or x == REAL or x in self.notes}
        firsts = {owner: numbers[old] for old, owner in kept.items()} | {REAL: REAL}
        self._owners = {numbers[old]: firsts[owner] for old, owner in kept.items()}
        self._places, self._calls_seen = dict.fromkeys(self._owners), 0
        self._parts, self._roots = {}, set()
        self.notes = {firsts[old]: notes for old, notes in self.notes.items() if old in firsts}
        for owner, notes in self.notes.items():
            notes.uncopied = [(owner, type) for _, type in notes.uncopied[:1]]
        lenders = [(x, numbers[old]) for x, old in self.lenders.items() if old in numbers]
        self.lenders = weakref.WeakKeyDictionary(lenders)
        self.strides.renumber(numbers.values())
        self._builder.origins = {}
        self._builder.conflated = {numbers[x] for x in self._builder.conflated if x in numbers}

    def _add(
        self, signature: Recorded, first: int, operands: Sequence[int], lengths: Sequence[int]
    ) -> None:
        starts = [first + x for x in first_positions(signature.results, lengths)]
        outcome, target = signature.outcome, signature.kind.target
        for slot, places in outcome.views:
            owner, follows = REAL if slot == STATIC else starts[places[0]], False
            if slot is not None and slot in outcome.overwrites:
                written = len(signature.results) - len(outcome.overwrites)
                owner = starts[written + outcome.overwrites.index(slot)]
                self._owners[owner] = owner
            elif slot is not None and slot != STATIC and signature.arguments[slot].list_index < 0:
                base = operands[first_positions(signature.arguments, lengths)[slot]]
                owner = self._owners.setdefault(base, base)
                follows = target.is_torch_call or cast(object, target.function) is UNBIND
            for place in places:
                for result, value in enumerate(range(starts[place], starts[place + 1]), place):
                    if value not in self._roots:
                        view = (
                            _View(signature, operands, cast(int, slot), result) if follows else None
                        )
                        self._owners[value], self._places[value] = owner, view

    def _followed(self, value: int, type: RowType, view: _View) -> Region | None:
        signature, operands, slot, result = view
        types, function = [x.type for x in signature.arguments], signature.kind.target.function
        base = self.place(operands[slot], types[slot])
        if base is None or type.dtype != types[slot].dtype or facts(function).resolves_sign:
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

        def taken(x: Tensor) -> Tensor:
            if cast(object, function) is UNBIND:
                return x[result]
            rows[slot] = x
            return tensors_in(call_with(function, signature.structure, rows))[result]

        def is_view(x: Tensor) -> bool:
            return shares_memory(taken(x), x)

        if facts(function).may_copy and not self.strides.ask(operands[slot], types[slot], is_view):
            return Region.whole(value, type)
        with without_function_modes():
            elements = taken(base.elements.contiguous())  # so that any `view` works
            # A region tells where numbers lie, but not that a view conjugates or negates them.
            if elements.is_neg() or (
                type.dtype.is_complex and taken(base.elements.contiguous() * 1j).is_conj()
            ):
                return None
        detaches = function in (Tensor.detach, torch.detach) or not signature.kind.mode.grad
        return base._replace(elements=elements, detached=base.detached or detaches)


def held_values(builder: TapeBuilder, aliases: Aliases) -> Reachable | None:
    """Return the values that examples can still reach, or None while bare numbers are held."""
    if builder.pins:
        return None
    in_use = builder.in_use()
    found = {
        *(y for x in in_use for y in values_of(x)),
        *(x._value for x in in_use if x._value >= 0),
    }
    values = list(found)
    owners = [x for value in values if (x := aliases.owner(value)) is not None]
    is_real = [x == REAL or builder.constants.is_tensor(x) for x in owners]
    share_memory = any(is_real) or len(set(owners)) < len(owners)
    for value in values:
        if new := set(aliases.behind(value)) - found:
            found |= new
            values += new
    return Reachable(ints(values), share_memory)
