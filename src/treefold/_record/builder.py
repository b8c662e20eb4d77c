"""Put calls on the tape, and make the pending values that stand for their results."""

import sys
import weakref
from bisect import bisect_right
from collections.abc import Collection, Iterable, Sequence
from typing import cast

import torch
from torch import Tensor

from treefold._device.staged import unstage
from treefold._ir.outcome import NeedsLoop
from treefold._ir.rows import RowType, Slot, first_positions
from treefold._ir.structure import build
from treefold._ir.tape import FIRST_RESULT, Call, Lengths, Operands, Tape
from treefold._ir.values import Setting
from treefold._ops.kind import Recorded
from treefold._ragged.ragged import as_group
from treefold._record.constants import Constants
from treefold._record.pending import Anchor, Example, Pending, PendingGroup, drop_anchor
from treefold._record.pool import Pool, placeholder
from treefold._torch.internals import dispatch_mode_count, version, without_function_modes
from treefold._torch.mode import TRAINING

# How many calls a level of recursion and a read count as, for their memory and their time.
CALLS_PER_LEVEL, CALLS_PER_READ = 10, 20


class TapeBuilder:
    """Holds a tape with its constants, and the pending values that refer to it."""

    example: Example
    """The example whose code is running."""

    def __init__(self, setting: Setting, max_calls: int | None) -> None:
        self.tape, self.pool = Tape(), Pool()
        self.constants = Constants(self.tape, setting)
        self.max_calls = max_calls or sys.maxsize
        self.dispatch_modes = dispatch_mode_count()
        """How many of torch's dispatch modes are on outside the examples, and so for the steps."""
        self.default_dtype = torch.get_default_dtype()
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
        """By id, each example's values that stand for a real tensor which needs a gradient."""
        self._groups: list[weakref.ref[Pending]] = []

    def bind(self, signature: Recorded, operands: Operands, lengths: Lengths) -> int:
        """Put a call on the tape and return its first result. Shortcuts have a copy of this."""
        if dispatch_mode_count() != self.dispatch_modes:
            raise NeedsLoop("they turn on a dispatch mode, which must see each call as it is made")
        if torch.get_default_dtype() is not self.default_dtype:
            raise NeedsLoop("they change torch's default dtype, which a call reads when it runs")
        example = self.example
        example.calls += 1
        if example.calls > self.max_calls:
            raise runaway(self.max_calls)
        size = signature.size or first_positions(signature.results, lengths)[-1]
        return self.tape.add_call(signature.number, example.index, operands, lengths, size)

    def record(self, signature: Recorded, operands: Operands, lengths: Lengths) -> object:
        """Bind a call that only makes new values, and return its results as the function would."""
        first, example, take = self.bind(signature, operands, lengths), self.example, self.pool.take
        structure = signature.outcome.results
        if type(structure) is Slot:
            return take(example, structure.type, first)
        results = [take(example, type, value) for value, type in enumerate(signature.types, first)]
        return build(structure, iter(results))

    def record_slots(
        self, signature: Recorded, operands: Operands, lengths: Lengths
    ) -> list[Pending]:
        """Bind any call, and return a pending value or group for each of its result slots."""
        value, results = self.bind(signature, operands, lengths), []
        for type, index in signature.results:
            size = 1 if index < 0 else lengths[index]
            members = range(value, value + size)
            results.append(self.pending(type, value) if index < 0 else self.group(type, members))
            value += size
        return results

    def pending(self, type: RowType, value: int) -> Pending:
        return self.pool.take(self.example, type, value)

    def group(self, type: RowType, members: Sequence[int]) -> Pending:
        x = placeholder(PendingGroup, type.sized((len(members), *type.shape)))
        x.example, x._value, x.member_type, x.members = self.example, -1, type, members
        as_group(x)
        self._groups.append(weakref.ref(x))
        return x

    def note_successor(self, new: int, old: int) -> None:
        """Note that a tensor which had the old value has the new one now."""
        if new != old:
            self.origins[new] = self.origins.get(old, old)

    def signature_of(self, call: Call) -> Recorded:
        return cast(Recorded, self.tape.signatures[call.signature])

    def maker(self, value: int) -> Call | None:
        """Return the call that made a value, or None for a constant."""
        if (index := self._last_call_by(value)) < 0:
            return None
        call = self.tape[index]
        count = first_positions(self.signature_of(call).results, call.lengths)[-1]
        return call if value < call.first_result + count else None

    def calls_since(self, value: int) -> list[Call]:
        """Return all the calls that can have made or used a value."""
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
        """Tell whether the example has put off a call that is still to be made."""
        refs = self._deferred.get(self.example, [])
        while refs and not ((x := refs[-1]()) is not None and x._deferral):
            refs.pop()
        return bool(refs)

    def take_deferred(self) -> list[Pending]:
        return _alive(self._deferred.pop(self.example, ()))

    def become(self, x: Pending, other: Tensor) -> None:
        """Make a pending value stand for another, or for a real tensor that it then holds."""
        drop_anchor(x)
        if isinstance(other, Pending):
            x.row_type, x._value = other.row_type, other._value
        else:
            with without_function_modes(), TRAINING.entered():  # it is free to change afterwards
                x.row_type, x._value = self.constants.add_owned(unstage(other).clone())
                x._anchor = Anchor(other, version(other))
                if other.requires_grad:
                    self.anchored.setdefault(self.example, {})[id(x)] = weakref.ref(x)
        self.pool.add(x)

    def follow_anchors(self) -> None:
        """Update each pending value whose real tensor has been written to since it was copied."""
        for x in _alive(self.anchored.get(self.example, {}).values()) if self.anchored else ():
            if (anchor := x._anchor) and version(anchor.tensor) != anchor.version:
                self.become(x, anchor.tensor)

    def in_use(self) -> list[Pending]:
        """Return the pending values and groups that something still refers to."""
        found = [x for x in self.pool.sweep() if type(x) is Pending]  # a split one holds its rows
        groups = _alive(self._groups)
        self._groups = list(map(weakref.ref, groups))
        return found + groups

    def live(self) -> list[Pending]:
        """Return the running example's pending values that are in use, without its groups."""
        return [x for x in self.pool.in_use_by(self.example) if type(x) is Pending]

    def let_go(self, examples: Collection[Example]) -> list[Pending]:
        """Forget examples that have ended, and return their values that are still in use."""
        for example in examples:
            self._deferred.pop(example, None)
            self.anchored.pop(example, None)
            self.splitters.discard(example)
        if found := [x for x in self.in_use() if x.example in examples]:
            self.pool.let_go(examples)
            self._groups = [
                ref for ref in self._groups if (x := ref()) is None or x.example not in examples
            ]
        return found


def _alive(refs: Iterable[weakref.ref[Pending]]) -> list[Pending]:
    return [x for ref in refs if (x := ref()) is not None]


def runaway(max_calls: int) -> RuntimeError:
    """Return the error for an example that has made too many calls."""
    return RuntimeError(
        f"an example made more than {max_calls:,} calls, with {CALLS_PER_READ} for each "
        "read. If it is meant to, give the model a higher max_calls, or None."
    )
