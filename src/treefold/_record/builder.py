"""Put calls on the tape, and make the pending values that stand for their results."""

import sys
import weakref
from bisect import bisect_right
from collections.abc import Collection, Sequence
from typing import Any, cast

from torch import Tensor

from treefold._device.staged import unstage
from treefold._ir.rows import RowType, Slot, first_positions
from treefold._ir.structure import build, is_flat, is_single
from treefold._ir.tape import FIRST_RESULT, Call, Tape
from treefold._ir.values import Setting
from treefold._ops.signature import Recorded
from treefold._ragged.ragged import as_group
from treefold._record.constants import Constants
from treefold._record.pending import Example, Pending, PendingGroup
from treefold._record.pool import Pool, placeholder
from treefold._torch.internals import version, without_function_modes
from treefold._torch.mode import TRAINING

# What these count as towards `max_calls`, for their memory and their time.
CALLS_PER_LEVEL, CALLS_PER_READ = 10, 20


class Entry:
    """A signature on one tape, with what each of its calls needs worked out ahead."""

    __slots__ = (
        "at_once",
        "calls",
        "is_plain",
        "is_tuple",
        "like",
        "number",
        "signature",
        "size",
        "types",
        "usual",
    )

    def __init__(self, signature: Recorded, number: int, grad: bool) -> None:
        """`grad` is whether the batch as a whole has gradients."""
        outcome = signature.outcome
        self.signature, self.number = signature, number
        self.types: Sequence[RowType] = [slot.type for slot in signature.results]
        self.like = object()
        """The same for entries of a family whose results differ only in sizes."""
        self.calls = 0
        """How many have taken the general path."""
        self.at_once = 0
        """How many could not wait, and so are not on the tape."""
        self.size = (
            0 if signature.lists and not all(map(is_single, signature.results)) else len(self.types)
        )
        """How many values a call makes, or 0 if that depends on its lists."""
        self.is_tuple = type(outcome.results) is not Slot and is_flat(outcome.results)
        special = outcome.overwrites or outcome.same
        self.is_plain = bool(self.size) and not special
        """Whether a call only makes new values."""
        self.usual = self.is_plain and signature.call_mode.grad >= grad
        """And is surely in no `autograd.Function`, so that `TapeBuilder.record` is all it needs."""

    def resized(self, signature: Recorded, number: int, types: Sequence[RowType]) -> "Entry":
        """The entry of a signature that differs only in sizes, at a third of the cost."""
        new = Entry.__new__(Entry)
        new.signature, new.number, new.types = signature, number, types
        new.calls = new.at_once = 0
        new.size, new.is_tuple, new.usual = self.size, self.is_tuple, self.usual
        new.like, new.is_plain = self.like, self.is_plain
        return new


class TapeBuilder:
    example: Example
    """The one whose code is running."""

    def __init__(self, setting: Setting, max_calls: int | None) -> None:
        self.tape, self.pool = Tape(), Pool()
        self.constants = Constants(self.tape, setting)
        self.max_calls = max_calls or sys.maxsize
        self.pins = 0
        """How many holders of bare value numbers there are, which forbid renumbering."""
        self.has_stand_ins = False
        """Whether a `Deferred` or an adopted tensor may be among a call's arguments."""
        self.origins: dict[int, int] = {}
        """For the value that a tensor has after a write or a hook, the first one that it had."""
        self.conflated: set[int] = set()
        """Values whose uses, in a loop, would not be those of one tensor."""
        self.splitters: set[Example] = set()
        """The examples that may hold a tensor which is split into rows."""
        self._deferred: dict[Example, list[weakref.ref[Pending]]] = {}
        self.anchored: dict[Example, dict[int, weakref.ref[Pending]]] = {}
        self._groups: list[weakref.ref[Pending]] = []

    def bind(self, entry: Entry, operands: Sequence[int], lengths: Sequence[int]) -> int:
        """Every call goes through here, or through a shortcut's copy. Gives its first result."""
        example = self.example
        example.calls += 1
        if example.calls > self.max_calls:
            raise runaway(self.max_calls)
        size = entry.size or first_positions(entry.signature.results, lengths)[-1]
        return self.tape.add_call(entry.number, example.index, operands, lengths, size)

    def record(self, entry: Entry, operands: Sequence[int], lengths: Sequence[int]) -> Any:
        """Bind a usual call, and return its results as the function would."""
        first, example, take = self.bind(entry, operands, lengths), self.example, self.pool.take
        structure = entry.signature.outcome.results
        if type(structure) is Slot:
            return take(example, structure.type, first)
        results = [take(example, type, value) for value, type in enumerate(entry.types, first)]
        return tuple(results) if entry.is_tuple else build(structure, iter(results))

    def record_slots(
        self, entry: Entry, operands: Sequence[int], lengths: Sequence[int]
    ) -> list[Pending]:
        """Bind any call, and return a pending value or group for each of its result slots."""
        value, results = self.bind(entry, operands, lengths), []
        for type, index in entry.signature.results:
            size = 1 if index < 0 else lengths[index]
            members = range(value, value + size)
            results.append(self.pending(type, value) if index < 0 else self.group(type, members))
            value += size
        return results

    def pending(self, type: RowType, value: int) -> Pending:
        return self.pool.take(self.example, type, value)

    def group(self, type: RowType, members: Sequence[int]) -> Pending:
        x: Pending = placeholder(PendingGroup, type.sized((len(members), *type.shape)))
        x.example, x.value, x.member_type, x.members = self.example, -1, type, members
        as_group(x)
        self._groups.append(weakref.ref(x))
        return x

    def note_successor(self, new: int, old: int) -> None:
        """A tensor that had the old value has the new one now."""
        if new != old:
            self.origins[new] = self.origins.get(old, old)

    def signature_of(self, call: Call) -> Recorded:
        return cast(Recorded, self.tape.signatures[call.signature])

    def maker(self, value: int) -> Call | None:
        """The call that made a value. None for a constant."""
        if (index := self._last_call_by(value)) < 0:
            return None
        call = self.tape[index]
        count = first_positions(self.signature_of(call).results, call.lengths)[-1]
        return call if value < call.first_result + count else None

    def calls_since(self, value: int) -> list[Call]:
        """All the calls that can have made or used a value."""
        return [self.tape[i] for i in range(max(self._last_call_by(value), 0), len(self.tape))]

    def _last_call_by(self, value: int) -> int:
        table, calls = self.tape.table, len(self.tape)
        places = range(FIRST_RESULT, len(table), len(table) // calls) if calls else ()
        return bisect_right(places, value, key=table.__getitem__) - 1

    def defer(self, x: Pending) -> None:
        """Note a value outside the pool, which is to be made by the end of its example."""
        self.has_stand_ins = True
        self._deferred.setdefault(self.example, []).append(weakref.ref(x))

    def is_waiting(self) -> bool:
        """Whether the example has put off a call that is still to be made."""
        refs = self._deferred.get(self.example, [])
        while refs and not ((x := refs[-1]()) is not None and "make" in vars(x)):
            refs.pop()
        return bool(refs)

    def take_deferred(self) -> list[Pending]:
        return [x for ref in self._deferred.pop(self.example, ()) if (x := ref()) is not None]

    def become(self, x: Pending, other: Tensor) -> None:
        """Make a pending value stand for another, or for a real tensor that it then holds."""
        vars(x).pop("anchor", None)
        if isinstance(other, Pending):
            x.row_type, x.value = other.row_type, other.value
        else:
            with without_function_modes(), TRAINING.entered():  # it is free to change afterwards
                x.row_type, x.value = self.constants.add_owned(unstage(other).clone())
                vars(x).update(anchor=other, version=version(other))
                if other.requires_grad:
                    self.anchored.setdefault(self.example, {})[id(x)] = weakref.ref(x)
        self.pool.add(x)

    def follow_anchors(self) -> None:
        """A call on real tensors may have changed one that a pending value stands for."""
        for ref in list(self.anchored.get(self.example, {}).values()) if self.anchored else ():
            state = {} if (x := ref()) is None else vars(x)
            if x is not None and "anchor" in state and version(state["anchor"]) != state["version"]:
                self.become(x, state["anchor"])

    def in_use(self) -> list[Pending]:
        """The pending values that something still refers to."""
        found = [x for x in self.pool.sweep() if type(x) is Pending]  # a split one holds its rows
        groups = [x for ref in self._groups if (x := ref()) is not None]
        self._groups = list(map(weakref.ref, groups))
        return found + groups

    def live(self) -> list[Pending]:
        """Those of the running example, without its groups."""
        return [x for x in self.pool.in_use_by(self.example) if type(x) is Pending]

    def let_go(self, examples: Collection[Example]) -> list[Pending]:
        """Forget examples that have ended. Returns those of their values that are still in use."""
        for example in examples:
            self._deferred.pop(example, None)
            self.anchored.pop(example, None)
            self.splitters.discard(example)
        if found := [x for x in self.in_use() if x.example in examples]:
            self.pool.let_go(examples)
            self._groups = [
                y for y in self._groups if (x := y()) is None or x.example not in examples
            ]
        return found


def runaway(max_calls: int) -> RuntimeError:
    return RuntimeError(
        f"an example made more than {max_calls:,} calls, with {CALLS_PER_READ} for each "
        "read. If it is meant to, give the model a higher max_calls, or None."
    )
