"""Run a region for a group of examples: one step for each trace that their calls need."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, compress, repeat
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treefold._ir.containers import Keyed, join, split_any
from treefold._ir.outcome import STATIC
from treefold._ir.pattern import ANY_FLOAT, ANY_INT, Details, is_erasable
from treefold._ir.reason import Cause, Reason
from treefold._ir.rows import RowType, Slot
from treefold._ir.signature import Batch, Signature
from treefold._ir.structure import NO_KEYWORDS, Container, Static, Structure, is_plain, items_of
from treefold._journal import PROBING, STEPS, phase
from treefold._lockstep.columns import Handle, HandleColumn, columns_of, gather
from treefold._lockstep.objects import HeldObject, Lifter, holding, is_named_tuple, is_pure
from treefold._lockstep.program import RegionCode
from treefold._ops.steps import AlikeCalls, StepMaker, TraceStep
from treefold._ops.traced import MAX_BRANCHES, Kinds, TracedKind
from treefold._ragged.arrays import Ints, ints
from treefold._ragged.jagged import Jagged, as_jagged
from treefold._ragged.sizes import Axis
from treefold._record.recorder import Job
from treefold._state.effects import Refused
from treefold._torch.internals import function_modes
from treefold._torch.mode import current_mode
from treefold._trace.trace import Trace

Items = Sequence[Any]
"""One object for each example of a group."""
_MAX_ITEMS = 64  # of a container that a region is given


class Untraced(Exception):
    """A region cannot be traced. Nothing has run, and its statements may yet be, one by one."""

    def __init__(self, reason: Reason) -> None:
        self.reason = reason


class _Mixed(Exception):
    """The calls of a group have different patterns. Those with equal `keys` may have one."""

    def __init__(self, keys: Iterable[Hashable]) -> None:
        self.keys = list(keys)


class _RegionKind(TracedKind):
    is_region = True


class _Arguments(AlikeCalls):
    """The calls of a region that have one pattern, given a column of items for each parameter."""

    def __init__(self, columns: Sequence[Items], places: Sequence[int]) -> None:
        self.count, self.places = len(places), places
        self.values: list[Sequence[Handle]] = []
        self.numbers: list[Sequence[float]] = []
        self.pattern = Container(tuple, (NO_KEYWORDS, *map(self._part, columns)))
        gathered = list(map(gather, self.values))
        self.tensors, self.operands = [x for x, _ in gathered], [x for _, x in gathered]
        sizes = [x for tensor in self.tensors for x in tensor.shapes.sizes]
        axes = [x.values.tolist() if type(x) is Axis else [x] * self.count for x in sizes]
        self.rank = len(axes)
        self.sizes = list(zip(*axes, *self.numbers, strict=True)) or [()] * self.count

    def packed(self, chosen: Ints) -> list[Jagged]:
        return [x if len(chosen) == self.count else x.take(chosen) for x in self.tensors]

    def _part(self, items: Items) -> Structure:
        if len(classes := set(map(type, items))) > 1:
            raise _Mixed(map(type, items))
        if (cls := classes.pop()) is Handle:
            return self._slot(items)
        if cls is int or cls is float:
            if not all(erasable := list(map(is_erasable, items, repeat(True)))):
                if any(erasable):
                    raise _Mixed(erasable)
                return _same(items)
            self.numbers.append(items)
            return ANY_INT if cls is int else ANY_FLOAT
        if cls is HeldObject:
            return self._held(items)
        if not issubclass(cls, tuple | list | dict | slice) or cls is torch.Size:
            if not (is_plain(items[0]) or all(map(is_pure, items))):
                raise Untraced(Reason(Cause.ARGUMENT, f"uses a {cls.__name__}"))
            return _same(items)
        return self._container([split_any(x) for x in items])

    def _slot(self, items: Sequence[Handle]) -> Slot:
        columns = columns_of(items)
        if any(x.is_group for x in columns):
            raise Untraced(Reason(Cause.ARGUMENT, "uses what td.ragged gives"))
        if len({x.pattern for x in columns}) > 1:
            raise _Mixed(x._column.pattern for x in items)
        self.values.append(items)
        return columns.pop().pattern.erased

    def _held(self, items: Sequence[HeldObject]) -> Structure:
        held = list(map(holding, items if len(set(map(id, items))) > 1 else items[:1]))
        if len({type(x.value) for x in held}) > 1:
            raise _Mixed(id(type(x.value)) for x in held)
        if isinstance(x := held[0].value, Tensor) or callable(x) or is_plain(x):
            if len(held) > 1:
                raise _Mixed(map(id, items))
            return Static(x)
        parts = [split_any(x.value) if _is_only_items(x.value) else None for x in held]
        lifted = [x and (x[0], [*map(y.part, x[1])]) for x, y in zip(parts, held, strict=True)]
        return self._container(lifted * (len(items) // len(held)))

    def _container(self, parts: Sequence[Any]) -> Container:
        if None in parts or max(len(x[1]) for x in parts) > _MAX_ITEMS:
            raise Untraced(Reason(Cause.ARGUMENT, "uses an object or a long list"))
        if len(set(forms := [(shell, len(own)) for shell, own in parts])) > 1:
            raise _Mixed(forms)
        columns = zip(*(own for _, own in parts), strict=True)
        return Container(parts[0][0], tuple(map(self._part, columns)))


def _is_only_items(x: object) -> bool:
    return type(x) in (tuple, list, dict) or is_named_tuple(type(x))


def _same(items: Items) -> Static[object]:
    first = items[0]
    if len(set(map(id, items))) > 1 and len(set(keys := list(map(Static, items)))) > 1:
        raise _Mixed(keys)
    return Static(first)


def _by_pattern(columns: Sequence[Items], places: Sequence[int]) -> list[_Arguments]:
    try:
        return [_Arguments(columns, places)]
    except _Mixed as mixed:
        parts = defaultdict[Hashable, list[int]](list)
        for place, key in enumerate(mixed.keys):
            parts[key].append(place)
    return [
        x
        for own in parts.values()
        for x in _by_pattern([[y[i] for i in own] for y in columns], [places[i] for i in own])
    ]


class Regions:
    """Traces and runs the regions of one batch."""

    def __init__(self, job: Job, lifter: Lifter) -> None:
        self._executor, self._device = job.executor, job.setting.device
        self._maker = Kinds(job.namespace, job.setting, function_modes(), job.executor.tally)
        self._kinds: dict[Hashable, TracedKind] = {}
        self._even: dict[Hashable, Signature] = {}
        self._lifter, self._store = lifter, lifter.store

    def run(
        self, region: RegionCode, columns: Sequence[Items], group: Sequence[int]
    ) -> list[Items]:
        """Return each output's items. If it raises `Untraced`, nothing has changed."""
        planned = []
        for calls in _by_pattern(columns, range(len(group))):
            kind = self._kind(region, calls.pattern)
            planned.append(
                (
                    kind,
                    calls,
                    steps := StepMaker(kind, calls, self._executor),
                    self._shared_out(kind, calls, steps),
                )
            )
        outputs: list[list[object]] = [[None] * len(group) for _ in region.outputs]
        for kind, calls, steps, own in planned:
            for step in own:
                places = [calls.places[i] for i in step.calls.tolist()]
                steps.note(step, ints(group)[places])
                self._executor.tally.add_region(step.trace.weight_sizes, kind.mode.grad)
                with phase(STEPS):
                    found = self._run(kind, calls, steps, step)
                if len(places) == len(group):
                    return found
                for output, items in zip(outputs, found, strict=True):
                    for place, x in zip(places, items, strict=True):
                        output[place] = x
        return list(outputs)

    def _kind(self, region: RegionCode, pattern: Structure) -> TracedKind:
        if (kind := self._kinds.get(key := (region, pattern, mode := current_mode()))) is None:
            kind = self._kinds[key] = _RegionKind(
                self._maker, region.target, pattern, mode, (), True
            )
        return kind

    def _shared_out(self, kind: TracedKind, calls: _Arguments, steps: StepMaker) -> list[TraceStep]:
        """Find a step for each call, and trace the region for those that have none."""
        found, left = steps.share_out(np.arange(calls.count), lambda _: not kind.refusal)
        while len(left):
            # Sizes of 0 and 1 would give a trace that suits few others.
            sample = int(left[calls.axes[left].clip(max=2).sum(1).argmax()])
            with phase(PROBING):
                new = self._trace(kind, calls, sample)
            more, left = steps.share_out(left, partial(is_, new))
            if sample in left:
                raise Untraced(Reason(Cause.OTHER, "goes another way each time"))
            found += more
        if kind.traces.is_random:
            raise Refused(Reason(Cause.OTHER, "draws random numbers"))
        return found

    def _trace(self, kind: TracedKind, calls: _Arguments, sample: int) -> Trace:
        rows = [x.detach().take(ints([sample])).unbind()[0].contiguous() for x in calls.tensors]
        details: Details = (*map(RowType.of, rows), *[x[sample] for x in calls.numbers])
        traces, before = kind.traces, {*kind.traces.all, *kind.traces.reading}
        if len(traces.reading) > MAX_BRANCHES:
            raise Untraced(Reason(Cause.READ, "branches on values in many ways"))
        self._executor.tally.probes += 1
        try:
            if not (kind.why_not_traced(details) or kind.has_effects(details, rows)):
                with kind.probing():
                    traces.probe(kind, details, rows, self._device, True)
        except Refused as refusal:
            raise Untraced(refusal.reason) from None
        for new in {*traces.all, *traces.reading} - before:
            return new
        other = Reason(Cause.EFFECT, kind.effect or "keeps an object that it makes")
        raise Untraced(kind.why_not_traced(details) or other)

    def _run(
        self, kind: TracedKind, calls: _Arguments, steps: StepMaker, step: TraceStep
    ) -> list[Items]:
        trace, chosen = step.trace, step.calls.tolist()
        is_all, outcome = len(chosen) == calls.count, kind.traces.first(trace).outcome
        given = calls.values if is_all else [[x[i] for i in chosen] for x in calls.values]
        if trace.overwrites or trace.is_particular:
            _require_apart(kind, trace, given)
        columns = self._columns(calls, steps, step) if trace.outputs else []
        values, written = [x.values() for x in columns], len(columns) - len(trace.overwrites)
        for slot, new in zip(trace.overwrites, columns[written:], strict=True):
            for row, x in enumerate(given[slot]):
                x._column, x._row = new, row
        for viewed, places in outcome.views:
            base = [] if viewed is None or viewed == STATIC else given[viewed]
            for x in chain(base, *(values[place] for place in places)):
                x._is_aliased = True
        tensors, numbers = iter(values), iter(zip(*step.results, strict=True))
        return [self._built(x, len(chosen), tensors, numbers) for x in items_of(trace.results)]

    def _built(
        self, part: Structure, count: int, tensors: Iterator[Items], numbers: Iterator[Items]
    ) -> Items:
        """Make each call's value for a part of the results. `numbers` has their sizes too."""
        if isinstance(part, Slot):
            for _ in part.type.shape:
                next(numbers)
            return next(tensors)
        if isinstance(part, Static):
            is_number = type(part.value) in (int, float, bool)
            return next(numbers) if is_number else [self._lifter.shared(part.value)] * count
        cls = part.shell.container if isinstance(part.shell, Keyed) else part.shell
        if cls.__module__ not in ("builtins", "torch.return_types"):  # its methods would run
            raise Refused(Reason(Cause.OTHER, f"keeps a {cls.__name__}"))
        inner = [self._built(x, count, tensors, numbers) for x in part.items]
        return [join(part.shell, x) for x in (zip(*inner, strict=True) if inner else [()] * count)]

    def _signature(self, steps: StepMaker, step: TraceStep) -> Signature:
        """Return a step's signature. A loop often makes many steps whose calls are all alike."""
        if step.prelude or not step.is_even:
            return steps.signature(step)
        if (found := self._even.get(key := (steps.kind, step.trace, step.sizes[0]))) is None:
            found = self._even[key] = steps.signature(step)
        return found

    def _columns(self, calls: _Arguments, steps: StepMaker, step: TraceStep) -> list[HandleColumn]:
        """Run a step. With gradients, those of calls that lead to no result must stay out."""
        store, count = self._store, len(step.calls)
        numbers = [store.liveness.new_values(count) for _ in step.trace.outputs]
        if torch.is_grad_enabled():
            signature, batch, padded = self._signature(steps, step), steps.batch(step), list[bool]()

            def run(batch: Batch) -> Sequence[Tensor | Jagged]:
                found = signature.run(batch)
                padded[:] = [x.is_padded and bool(x.shapes.varying) for x in batch.tensors]
                return found

            operands = [x[step.calls] for x in calls.operands]
            results = store.liveness.run_unplanned(
                run, signature, self._device, batch, operands, numbers
            )
            for values in compress(calls.values, padded):  # as the step had copies, which are gone
                values[0]._column.note_padding()
        else:
            results = steps.run(step)
        groups = [place in step.trace.groups for place in range(len(numbers))]
        return list(map(HandleColumn, repeat(store), map(as_jagged, results), numbers, groups))


def _require_apart(kind: TracedKind, trace: Trace, given: Sequence[Sequence[Handle]]) -> None:
    """Raise if the code writes to memory that is shared, or could tell its tensors from others."""
    calls = [list(map(id, x)) for x in zip(*given, strict=True)]
    repeats = any(len(set(x)) < len(x) for x in calls)
    is_given_twice = any(x.count(x[slot]) > 1 for slot in trace.overwrites for x in calls)
    written = [x for slot in trace.overwrites for x in given[slot]]
    is_hidden = not torch.is_grad_enabled() and any(
        x.jagged.requires_grad for x in columns_of(written)
    )
    if is_given_twice or is_hidden or any(x._is_aliased for x in written):
        raise Refused(Reason(Cause.OTHER, "writes to a tensor whose memory another may share"))
    sources = [x._source for own in given for x in own if x._source is not None]
    is_alike = trace.tests_identity and (
        repeats or any(x._is_aliased and x._source is None for own in given for x in own)
    )
    if is_alike or trace.tells_from_sample(sources, kind.version.snapshot.reach.found):
        raise Refused(Reason(Cause.ARGUMENT, "may test which tensor it is given"))
