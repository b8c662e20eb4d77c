"""What tracing has found out about each kind of call, kept from batch to batch.

Traces give the signature for any sizes that their guards admit, without running the function again.
They hold only while every flag, number, array and weight that its Python looked at is as it was.
Each such state is a version of the function, with traces of its own.
"""

from collections import deque
from collections.abc import Hashable, Sequence
from itertools import repeat
from operator import attrgetter

import torch
from torch import Tensor, nn

from treefold._ir.outcome import AT_ONCE, SINGLY, STATIC, TRACE, VMAP, Outcome
from treefold._ir.outline import Outline
from treefold._ir.pattern import Details, erase, sizes_in, with_details
from treefold._ir.reason import Cause, Reason
from treefold._ir.rows import RowType, Slot
from treefold._ir.signature import Signature
from treefold._ir.structure import is_plain, on_devices, statics
from treefold._ops.kind import CallKind, Recorded
from treefold._ops.memory import Store
from treefold._ops.objects import Flattener
from treefold._ops.probe import reads_of
from treefold._ops.target import Target, identity
from treefold._state.snapshot import Snapshot
from treefold._torch.interrupts import holding_interrupts
from treefold._trace.graph import Untraceable
from treefold._trace.trace import Trace
from treefold._trace.tracing import Number, ReturnsObjects, trace
from treefold._trace.trial import examine, with_copies

_MAX_SIGNATURES, _MAX_TRACES = 2048, 64
_MAX_PINNED = 6  # traces of a torch function that differ only in a size that they need fixed
_MAX_VERSIONS, _MAX_RESIZED = 4, 4
_MAX_FUNCTIONS, _RECENT = 256, 8  # beyond so many, those unused for so many batches are dropped
_TRACING_COST, _MAX_DEBT = 4, 24  # in the batches that repay it


class Traces:
    """The traces of one kind of call. It holds no kind itself, so other models can share it."""

    def __init__(self) -> None:
        self.all: list[Trace] = []
        self.obstacle: Reason | None = None
        """Why calls of this kind are not traced, if it is of a traced function."""
        self.is_random = False
        """Whether a call was seen to draw random numbers."""
        self.needs_outline = False
        """Whether the results of such a call are objects, which only an outline describes."""
        self.reading: list[Trace] = []
        """The traces that read values. Which one holds for a call shows only when they run."""
        self.branches = 0
        """How many of those were made since a call's values failed the guards of the others."""
        self._signatures: dict[Details, Recorded] = {}  # copies, which have no kind
        self._firsts: dict[Trace, Recorded] = {}  # the one that each trace was made for
        self._forms: dict[Hashable, object] = {}
        # These two are by a call's numbers.
        self._untraceable: dict[Details, Reason] = {}
        self._at_once: dict[Details, Outcome] = {}

    def first(self, trace: Trace) -> Recorded:
        """Return the signature of the call that a trace was made for."""
        return self._firsts[trace]

    def recall(self, kind: CallKind, details: Details) -> Recorded | None:
        """Return the signature of a call, or None if finding it takes a probe."""
        if (known := self._signatures.get(details)) is not None:
            return known
        for candidate in self.all:
            if signature := self.signature_for(kind, details, candidate):
                return self._keep(signature, signature.form)
        if self._at_once and (at_once := self._at_once.get(numbers := _numbers(details))):
            return new_signature(kind, details, at_once, None, self._untraceable.get(numbers))
        return None

    def covering(self, details: Details) -> Trace | None:
        """Return a trace whose guards admit a call, if there is one."""
        sizes = sizes_in(details)
        return next((x for x in self.all if x.results_for(sizes) is not None), None)

    def why_not(self, kind: CallKind, details: Details) -> Reason | None:
        """Return a reason not to try tracing a call, if there is one.

        If the call differs in a size that the trace of traced code needs fixed, this also drops all
        the kind's traces, and no more are made.
        """
        broken = self._broken_pins(details)
        if kind.target.is_traced and broken:
            self.give_up(broken[0])
        known = self.obstacle or self._untraceable.get(_numbers(details))
        return known or (broken[0] if len(broken) >= _MAX_PINNED else None)

    def give_up(self, reason: Reason) -> None:
        """Drop all traces, and trace no more."""
        self.obstacle, self._firsts, self._signatures = reason, {}, {}
        self.all, self.reading = [], []

    def signature_for(self, kind: CallKind, details: Details, trace: Trace) -> Recorded | None:
        """Return a call's signature by one trace, or None if it fails that one's guards."""
        first = self._firsts.get(trace)
        if first is None or (results := trace.results_for(sizes_in(details))) is None:
            return None
        _, overwrites, views, same, method = first.outcome
        # The trial of `vmap` says nothing of empty tensors.
        empty = any(type(x) is RowType and not x.numel for x in details)
        outcome = Outcome(results, overwrites, views, same, TRACE if empty else method)
        signature = new_signature(kind, details, outcome, trace)
        signature.form = first.form
        return signature

    def add(
        self,
        kind: CallKind,
        details: Details,
        rows: Sequence[Tensor],
        device: torch.device,
        is_real: bool = False,
    ) -> tuple[Trace, Outcome] | None:
        """Trace a call with these stacked arguments. It raises whatever the call itself does."""
        if self.why_not(kind, details):
            return None
        function, (_, _, is_torch_call, is_traced) = kind.function, kind.target
        symbolic = [x if isinstance(x, RowType) else Number(x, kind.is_automatic) for x in details]
        structure = with_details(kind.pattern, symbolic)
        if is_torch_call:  # which may write to a buffer, as BatchNorm does
            structure = with_copies(structure, function=function)
        try:
            for x in () if kind.outline else statics(structure):
                is_part = is_traced and (callable(x) and not isinstance(x, type))
                if not (is_plain(x) or isinstance(x, Tensor | Number) or is_part):
                    raise Untraceable(f"is given a {type(x).__name__}", Cause.ARGUMENT)
            if len(devices := {x.device for x in rows} or {device}) > 1:
                raise Untraceable("is given tensors on several devices")
            found, outcome = trace(function, structure, rows, devices.pop(), is_torch_call, is_real)
            # A result may be an argument itself, and the caller must then get that very tensor.
            has_views = any(base is not None for base, _ in outcome.views) and not outcome.same
            views_argument = any(base not in (None, STATIC) for base, _ in outcome.views)
            if kind.is_automatic and has_views and not (kind.outline or kind.is_region):
                raise ReturnsObjects
            if views_argument and _changes_objects(kind, outcome):
                raise Untraceable("changes an object, and keeps a view of an argument")
            reason = found.singly[0] if is_torch_call and found.singly else None
        except ReturnsObjects:
            self.needs_outline = True
            return None
        except Untraceable as error:
            reason = error.reason
        if reason:
            if is_traced:
                self.give_up(reason)
            self._untraceable[_numbers(details)] = reason
            return None
        (self.reading if found.prelude else self.all).append(found)
        self.reading.sort(key=attrgetter("has_empty"))
        if len(self.all) > _MAX_TRACES:
            self._firsts.pop(self.all.pop(0), None)
        return found, outcome

    @holding_interrupts()
    def probe(
        self,
        kind: CallKind,
        details: Details,
        rows: Sequence[Tensor],
        device: torch.device,
        is_real: bool,
    ) -> Recorded | None:
        """Learn a call's signature from sample arguments, by a trace or else a trial of `vmap`.

        It gives None if the call cannot be traced, if it needs real numbers and these are not, or
        if its trace reads values.
        """
        target, pinned = kind.target, next(iter(self._broken_pins(details)), None)
        traced = (
            self.add(kind, details, rows, device, is_real) if rows or target.is_traced else None
        )
        found, outcome = traced or (None, None)
        if found and found.prelude and outcome:
            self._firsts[found] = first = new_signature(kind, details, outcome, found)
            del first.kind
            return None
        if target.is_torch_call:
            structure = with_details(kind.pattern, details)
            tried = examine(target.function, structure, rows, device, only_vmap=bool(found))
            if tried.method == VMAP or not outcome:
                outcome = tried
            if not (found or is_real or outcome.method == VMAP):
                return None
        if outcome is None:
            return None
        if not found and outcome.method == AT_ONCE:
            self._at_once[_numbers(details)] = outcome
        reason = pinned if found else self.why_not(kind, details)
        form = erase(outcome.results, False)[0], outcome.overwrites, outcome.same
        token = self._forms.setdefault((form, outcome.method == AT_ONCE), object())
        signature = self._keep(new_signature(kind, details, outcome, found, reason), token)
        if found:
            self._firsts[found] = signature
        return signature

    def _broken_pins(self, details: Details) -> list[Reason]:
        sizes = sizes_in(details)
        return [why for x in (*self.all, *self.reading) if (why := x.broken_pin(sizes))]

    def _keep(self, signature: Recorded, form: object) -> Recorded:
        for known in (self._signatures, self._untraceable, self._at_once):
            if len(known) >= _MAX_SIGNATURES:
                known.clear()
        del signature.kind
        signature.form, self._signatures[signature.details] = form, signature
        return signature


def new_signature(
    kind: CallKind,
    details: Details,
    outcome: Outcome,
    trace: Trace | None,
    obstacle: Reason | None = None,
) -> Recorded:
    """Make the signature of a call to code that is written for one example."""
    arguments = tuple([Slot(x) for x in details if isinstance(x, RowType)])
    if arguments and (device := arguments[0].type.device):  # where it runs
        outcome = outcome._replace(results=on_devices(outcome.results, repeat(device)))
    signature, sizes = Signature(kind, arguments, outcome, details), sizes_in(details)
    for type in signature.types:
        sizes += type.shape
    signature.sizes, signature.trace = tuple(sizes), trace
    if outcome.method in (SINGLY, AT_ONCE) or (outcome.method == TRACE and not trace):
        what = "has no batched form" if outcome.method == SINGLY else "must run at once"
        signature.singly, obstacle = True, obstacle or Reason(Cause.NO_RULE, what)
    signature.obstacle = obstacle
    return signature


def _changes_objects(kind: CallKind, outcome: Outcome) -> bool:
    match (*kind.statics[:1], *statics(outcome.results)[:1]):
        case Outline() as before, Outline() as after:
            return any(after.parts[: len(before.parts)])
    return False


def _numbers(details: Details) -> Details:
    return tuple([x for x in details if type(x) is not RowType])


class Version:
    """What is known of a traced function for one state of what it reads."""

    def __init__(self, snapshot: Snapshot, obstacle: Reason | None = None) -> None:
        self.snapshot = snapshot
        self.obstacle = obstacle
        """Why it is not traced at all for now, if so."""
        self.effect = ""
        """What it was last seen to do besides returning a value, if anything."""
        self.traces: Store = {}
        """The `Traces` of each kind of call to it."""
        self.flatten = Flattener(snapshot.reach.found)
        self.tries: list[tuple[str, ...]] = []
        """For each try at tracing it, the strings among its arguments."""


class Versions:
    """The latest versions of one traced function."""

    def __init__(self, target: Target) -> None:
        self._target, self._versions = target, list[Version]()
        self.last_used = 0
        """The `TracedFunctions.clock` of the last batch that called it."""
        self._debt = 0
        """How often it has had to be traced again lately. Past a limit, it is not traced."""

    def current(self, is_new_batch: bool) -> Version:
        """Return the version for the present state, and make a new one if none matches."""
        for version in self._versions:
            if not version.snapshot.changes():
                self._debt = max(self._debt - is_new_batch, 0)
                if self._debt or not version.obstacle:
                    return version
                self._versions.clear()
                break
        else:
            self._debt = min(self._debt + _TRACING_COST * bool(self._versions), _MAX_DEBT)
        if self._debt < _MAX_DEBT and not any(x.obstacle for x in self._versions):
            self._versions = [Version(reads_of(self._target)), *self._versions][:_MAX_VERSIONS]
        else:
            self._versions = [self._suspended(self._versions[0])]
        return self._versions[0]

    @staticmethod
    def _suspended(last: Version) -> Version:
        """Make a version that is not traced, and only waits for its state to stop changing."""
        snapshot = last.snapshot if last.obstacle else last.snapshot.copy()
        changes = snapshot.changes()
        snapshot.accept(changes)
        cause = f"uses {snapshot.name(changes[0])!r}, which keeps changing"
        reason = Reason(Cause.EFFECT, last.effect) if last.effect else None
        return Version(snapshot, last.obstacle or reason or Reason(Cause.CHANGING_STATE, cause))


class TracedFunctions:
    """The versions of each of a model's traced functions. Examples may make ever new functions."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Versions] = {}  # in the order of their last use
        self.clock = 0
        """Counts the batches."""
        self._resized = deque[tuple[object, set[torch.Size]]](maxlen=_MAX_RESIZED)
        """The last batches that brought shared data of new sizes, each with those sizes."""

    def note_sizes(self, shared: Sequence[Tensor], batch: object) -> bool:
        """Note a new kind of call. Tell whether its shared data has new sizes, as in every batch.

        A trace holds for one size of each shared tensor, so it would serve only this batch.
        """
        earlier = [shapes for other, shapes in self._resized if other is not batch]
        new = {x.shape for x in shared if not isinstance(x, nn.Parameter)}.difference(*earlier)
        if new and len(earlier) == len(self._resized):
            self._resized.append((batch, new))
        elif new:
            self._resized[-1][1].update(new)
        return bool(new) and len(self._resized) == _MAX_RESIZED

    def versions_of(self, target: Target) -> Versions:
        """Return a function's versions, and count it as used in this batch."""
        known, key = self._known, identity(target.function)
        versions = known[key] = known.pop(key) if key in known else Versions(target)
        versions.last_used = self.clock
        while len(known) > _MAX_FUNCTIONS:
            if known[oldest := next(iter(known))].last_used > self.clock - _RECENT:
                break
            del known[oldest]
        return versions
