"""Run a region for a group of examples: one step for each trace that their calls need."""

import copy
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from operator import is_, or_
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from treefold._device.generators import global_state
from treefold._device.transfers import HOST
from treefold._ir.containers import Keyed, join
from treefold._ir.outcome import STATIC
from treefold._ir.pattern import Details
from treefold._ir.reason import Cause, Reason
from treefold._ir.rows import RowType, Slot
from treefold._ir.signature import Batch
from treefold._ir.structure import Static, Structure, items_of
from treefold._journal import PROBING, STEPS, current, note, phase
from treefold._lockstep.abreast import InOrder
from treefold._lockstep.arguments import Arguments, Untraced, as_indices, by_pattern
from treefold._lockstep.columns import HandleColumn, Store, joined, taken
from treefold._lockstep.handles import Tensors
from treefold._lockstep.objects import Lifter
from treefold._lockstep.program import RegionCode
from treefold._lockstep.variables import Same, Vector, each_of, merged, vector_of
from treefold._ops.kind import Recorded
from treefold._ops.steps import StepMaker, TraceStep, signature_of
from treefold._ops.traced import MAX_BRANCHES, Kinds, TracedKind
from treefold._ragged.arrays import Bools, Ints, bounds, ints
from treefold._ragged.jagged import Jagged, as_jagged
from treefold._record.arguments import MAX_STACKED_REUSED
from treefold._record.recorder import Job
from treefold._run.rerun import Draws, draws_of, set_draws
from treefold._run.screening import StepGraph
from treefold._state.effects import Refused
from treefold._torch.graph import edge_of, next_node_number
from treefold._torch.internals import function_modes
from treefold._torch.mode import current_mode
from treefold._trace.trace import Alias, RanCompiled, Trace
from treefold._tuning import counts


class _RegionKind(TracedKind):
    is_region = True

    def with_alias(self, alias: Alias) -> "_RegionKind":
        """Return a copy whose steps use these aliases in place of the weights."""
        new = copy.copy(self)
        new.alias, new._without_code, new._for_backward = alias, None, None
        return new


class _Step(NamedTuple):
    """The recipe for a step, which takes the columns of all the calls that have its pattern."""

    kind: _RegionKind
    first: Recorded
    """The signature that the trace was made for, which the kind may forget before a replay."""
    step: TraceStep
    """It has no prelude, whose values are in autograd's graph."""
    decisions: Sequence[Jagged]
    draws: Draws | None
    """The state of the generators before it, if it draws."""

    @staticmethod
    def of(kind: _RegionKind, step: TraceStep, draws: Draws | None) -> "_Step":
        """Make a recipe. Autograd's graph will hold it, so it must not lead to the model."""
        first, prelude = kind.traces.first(step.trace), step.prelude
        if step.trace.returns_objects:
            first = kind.for_backward(first)
        if prelude or step.trace.returns_objects:
            step = step._replace(trace=first.trace, prelude=None)
        return _Step(kind.without_code(), first, step, prelude.decisions if prelude else (), draws)

    def again(self, store: Store, *columns: HandleColumn) -> list[HandleColumn]:
        """Run the step again, with the same draws."""
        with self.kind.mode.entered(), _drawing_from(self.draws):
            return self.run(store, columns)

    def run(self, store: Store, columns: Sequence[HandleColumn]) -> list[HandleColumn]:
        kind, step, liveness, count = self.kind, self.step, store.liveness, len(self.step.calls)
        with torch.enable_grad():
            own = [x if count == x.count else taken(step.calls, store, x)[0] for x in columns]
        # The same draws need the same form, packed or padded.
        given = [Jagged(x.jagged.shapes, x.jagged.rows) if self.draws else x.jagged for x in own]
        sizes = np.array(step.sizes).reshape(count, -1)
        numbers = [store.new_numbers(count) for _ in step.trace.outputs]
        given += self.decisions
        if liveness and kind.mode.grad:
            axes = np.concatenate([ints([[]] * count), *[x.jagged.shapes.matrix() for x in own]], 1)
            signature = signature_of(
                kind.with_alias(store.alias).own(self.first), step, axes, self.decisions
            )
            reads, makes = cast(list[Ints], [x.numbers for x in own]), cast(list[Ints], numbers)
            batch = Batch(count, given, (), sizes)
            found = liveness.run_unplanned(
                signature.run, signature, kind.device, batch, reads, makes
            )
        else:
            found = step.trace.run(count, kind.device, given, kind.shared, sizes, None, store.alias)
        return [HandleColumn(store, as_jagged(x), y) for x, y in zip(found, numbers, strict=True)]


@dataclass(frozen=True)
class _Loop:
    """The recipe for a scan, which takes the columns of all its turns and runs them in torch."""

    step: _Step
    states: Sequence[int | None]
    lengths: Ints
    rows: Ints
    """The row that each turn has in the results."""

    def __call__(self, store: Store, *columns: HandleColumn) -> list[HandleColumn]:
        starts, whole, found = bounds(self.lengths)[:-1], self.step.step, list[list[HandleColumn]]()
        which, places = np.empty((2, len(self.rows)), np.int64)
        running = np.arange(len(starts))
        for time in range(self.lengths.max()):
            left = np.flatnonzero(self.lengths[running] > time)
            running, count = running[left], len(left)
            turns = starts[running] + time
            given = [taken(turns, store, x)[0] for x in columns]
            for slot, x in zip(self.states, found[-1] if found else (), strict=False):
                if slot is not None:
                    (given[slot],) = taken(left, store, x)
            own = TraceStep(
                whole.trace, np.arange(count), whole.sizes[:count], whole.results[:count]
            )
            found.append(self.step._replace(step=own).again(store, *given))
            which[self.rows[turns]], places[self.rows[turns]] = time, own.calls
        return [joined(which, places, store, *x)[0] for x in zip(*found, strict=True)]


@contextmanager
def _drawing_from(draws: Draws | None) -> Iterator[None]:
    before = {device: global_state(device) for device in draws or ()}
    try:
        set_draws(draws or {})
        yield
    finally:
        set_draws(before)


class Regions:
    """Traces and runs the regions of one batch, or of one round of a stream."""

    def __init__(self, job: Job, lifter: Lifter, attributes: frozenset[str]) -> None:
        """No trace is made of code that may read these attributes, whose real values are stale."""
        self._executor, self._attributes = job.executor, attributes
        self._maker = Kinds(job.namespace, job.setting, function_modes(), job.executor.tally)
        self._kinds: dict[Hashable, tuple[_RegionKind, _RegionKind]] = {}
        self._lifter, self._store = lifter, lifter.store
        self.has_drawn = False

    def run(
        self, region: RegionCode, vectors: Sequence[Vector], examples: list[int]
    ) -> list[Vector]:
        """Return each output's vector. If it raises `Untraced`, nothing has changed."""
        planned, found = list[tuple[_Calls, TraceStep]](), []
        vectors = [
            as_indices(x, self._store, self._executor.device) if place in region.indices else x
            for place, x in enumerate(vectors)
        ]
        for arguments in by_pattern(vectors, np.arange(len(examples))):
            calls = self._calls(region, arguments)
            planned += [(calls, x) for x in self._shared_out(calls.maker, arguments)]
        for calls, step in planned:
            self._note(calls, step, examples)
            with phase(STEPS):
                found.append(self._run(calls, step))
        if len(found) == 1:
            return found[0]
        places = [calls.arguments.places[step.calls] for calls, step in planned]
        parts = (list(zip(places, x, strict=True)) for x in zip(*found, strict=True))
        return [merged(x, len(examples)) for x in parts]

    @property
    def may_scan(self) -> bool:
        backend = self._executor.backend
        return backend is not None and not self._store.liveness and backend.may_scan

    def scan(
        self,
        region: RegionCode,
        vectors: Sequence[Vector],
        states: Sequence[int | None],
        lengths: Ints,
        examples: Ints,
    ) -> list[Tensors] | None:
        """Run a region as the body of loops, or return None if that is not compiled yet.

        The vectors are for all the turns. For each output, `states` has the one that it replaces
        in the next turn, if any. It raises if the region does more than compute new tensors.
        """
        (arguments,) = by_pattern(vectors, np.arange(len(examples)))
        calls, store, backend = self._calls(region, arguments), self._store, self._executor.backend
        (step,), kind = self._shared_out(calls.maker, arguments), calls.kind
        trace, first = step.trace, kind.traces.first(step.trace)
        does_more = trace.prelude or trace.overwrites or trace.groups or trace.differentiates
        is_special = trace.is_particular or kind.traces.is_random or first.outcome.views
        are_tensors = all(type(x) is Slot for x in items_of(trace.results))
        is_plain = arguments.is_even and are_tensors and not calls.sources.mixed
        if does_more or is_special or not (backend and is_plain):
            raise InOrder
        slots = [x if x is None else arguments.tensors.index(vectors[x]) for x in states]  # type: ignore[arg-type]
        given = [x.jagged for x in arguments.columns]
        values = trace.start(arguments.count, given, kind.shared, store.alias)
        with phase(STEPS):
            if (found := backend.scan(trace, values, arguments.sizes[0], slots, lengths)) is None:
                return None
        self._note(calls, step, examples)
        note(RanCompiled())
        counts.scans += 1
        turn, rows = _Step.of(kind, step, None), found[0][1]
        recipe = _Loop(turn, slots, lengths, rows)
        columns = [HandleColumn(store, Jagged.stacked(x)) for x, _ in found]
        return [Tensors((x,), rows) for x in store.note(recipe, arguments.columns, columns)]

    def _calls(self, region: RegionCode, arguments: Arguments) -> "_Calls":
        mode = current_mode()
        if (kinds := self._kinds.get(key := (region, arguments.pattern, mode))) is None:
            kind = _RegionKind(self._maker, region.target, arguments.pattern, mode, (), True)
            kind.limits = kind.limits._replace(attributes=self._attributes)
            kinds = self._kinds[key] = kind, kind.with_alias(self._store.alias)
        sources = _Learning(arguments.columns)
        return _Calls(kinds[0], arguments, StepMaker(kinds[1], arguments, self._executor), sources)

    def _note(self, calls: "_Calls", step: TraceStep, examples: Sequence[int] | Ints) -> None:
        own = ints(examples)[calls.arguments.places[step.calls]] if current.journal else step.calls
        calls.maker.note(step, own)
        self._executor.tally.add_region(step.trace.weight_sizes, calls.kind.mode.grad)

    def _shared_out(self, maker: StepMaker, calls: Arguments) -> list[TraceStep]:
        """Find a step for each call, and trace the region for those that have none."""
        kind = maker.kind
        found, left = maker.share_out(np.arange(calls.count), lambda _: not kind.refusal)
        while len(left):
            # Sizes of 0 and 1 would give a trace that suits few others.
            sample = int(left[calls.axes[left].clip(max=2).sum(1).argmax()])
            with phase(PROBING):
                new = self._trace(kind, calls, sample)
            more, left = maker.share_out(left, partial(is_, new))
            if sample in left:
                raise Untraced(Reason(Cause.OTHER, "goes another way each time"))
            found += more
        self.has_drawn |= kind.traces.is_random
        return found

    def _trace(self, kind: TracedKind, calls: Arguments, sample: int) -> Trace:
        rows = [
            x.jagged.detach().take(ints([sample])).unbind()[0].contiguous() for x in calls.columns
        ]
        details: Details = (*map(RowType.of, rows), *calls.sizes[sample][calls.rank :])
        traces, before = kind.traces, {*kind.traces.all, *kind.traces.reading}
        if len(traces.reading) > MAX_BRANCHES:
            raise Untraced(Reason(Cause.READ, "branches on values in many ways"))
        self._executor.tally.probes += 1
        try:
            if not (kind.why_not_traced(details) or kind.has_effects(details, rows)):
                with kind.probing():
                    traces.probe(kind, details, rows, kind.device, True)
        except Refused as refusal:
            raise Untraced(refusal.reason) from None
        for new in {*traces.all, *traces.reading} - before:
            return new
        other = Reason(Cause.EFFECT, kind.effect or "keeps an object that it makes")
        raise Untraced(kind.why_not_traced(details) or other)

    def _run(self, calls: "_Calls", step: TraceStep) -> list[Vector]:
        kind, trace, count = calls.kind, step.trace, len(step.calls)
        views = kind.traces.first(trace).outcome.views
        given: Sequence[Tensors] = ()
        if views or trace.overwrites or trace.is_particular:
            given = [x.taken(step.calls) for x in calls.arguments.tensors]
            _require_apart(kind, trace, given)
        columns = self._columns(calls, step) if trace.outputs else []
        for place in trace.groups:
            columns[place].is_group = True
        for slot, new in zip(trace.overwrites[::-1], columns[::-1], strict=False):
            given[slot].write(new)
        for viewed, places in views:
            bases = () if viewed is None or viewed == STATIC else given[viewed].columns
            for x in (*bases, *(columns[place] for place in places)):
                x.is_aliased = True
        if viewed_and_written := [x for x, _ in views if x in trace.overwrites]:
            for slot in viewed_and_written:
                columns[trace.overwrites.index(slot) - len(trace.overwrites)].is_aliased = True
        numbers = zip(*step.results, strict=True) if trace.has_numbers else None
        of_shared = {place for viewed, places in views if viewed == STATIC for place in places}
        tensors = (self._vector(x, place in of_shared) for place, x in enumerate(columns))
        return [self._built(x, count, tensors, numbers) for x in items_of(trace.results)]

    def _vector(self, column: HandleColumn, views_shared: bool) -> Vector:
        """Return a result's vector. One large view of shared data for all calls stays shared."""
        x = column.jagged
        is_data = views_shared and not (x.shapes.varying or x.requires_grad or column.is_group)
        if is_data and x.rows.stride(0) == 0 and x.shapes.numel > len(column) * MAX_STACKED_REUSED:
            return Same(self._lifter.common_view(x.rows[0]))
        return Tensors((column,))

    def _built(
        self,
        part: Structure,
        count: int,
        tensors: Iterator[Vector],
        numbers: Iterator[Any] | None,
    ) -> Vector:
        """Make the vector for a part of the results. `numbers` has their sizes too."""
        if isinstance(part, Slot):
            for _ in part.type.shape if numbers else ():
                next(numbers)  # type: ignore[arg-type]
            return next(tensors)
        if isinstance(part, Static):
            if numbers and type(part.value) in (int, float, bool):
                return vector_of(list(next(numbers)))
            return Same(self._lifter.shared(part.value))
        cls = part.shell.container if isinstance(part.shell, Keyed) else part.shell
        if cls.__module__ not in ("builtins", "torch.return_types"):  # its methods would run
            raise Refused(Reason(Cause.OTHER, f"keeps a {cls.__name__}"))
        inner = [each_of(self._built(x, count, tensors, numbers), count) for x in part.items]
        return [join(part.shell, x) for x in (zip(*inner, strict=True) if inner else [()] * count)]

    def _columns(self, own: "_Calls", step: TraceStep) -> list[HandleColumn]:
        (kind, calls, maker, sources), device = own, self._executor.device
        store, count = self._store, len(step.calls)
        recipe = _Step.of(kind, step, draws := draws_of(device) if kind.traces.is_random else None)
        if store.liveness or draws:
            found = recipe.run(store, calls.columns)
        elif calls.is_even and not step.prelude and count == calls.count and device == HOST:
            given = [x.jagged for x in calls.columns]
            results = step.trace.run(
                count, HOST, given, kind.shared, calls.sizes[0], self._executor.kernels, store.alias
            )
            found = [HandleColumn(store, x) for x in results]
        else:
            found = [HandleColumn(store, x) for x in maker.run(step)]
        for x in found if sources.mixed and not store.liveness else ():
            x.learns = sources.of(x.jagged, step.calls)
        return store.note(recipe.again, calls.columns, found)


class _Calls(NamedTuple):
    """The calls of a region that have one pattern, with what makes their steps."""

    kind: _RegionKind
    arguments: Arguments
    maker: StepMaker
    sources: "_Learning"


class _Learning:
    """Tells which of a step's results would need a gradient in a loop, if its operands differ so.

    It must be made before the step's first operator runs.
    """

    def __init__(self, operands: Sequence[HandleColumn]) -> None:
        self.mixed = {
            edge_of(tensor): x.learns
            for x in operands
            if x.learns is not None
            for tensor in x.jagged.forms
            if tensor.grad_fn
        }
        self._first = next_node_number() if self.mixed else 0

    def of(self, result: Jagged, calls: Ints) -> Bools | None:
        if not result.tensor.grad_fn:
            return None
        graph = StepGraph({0: edge_of(result.tensor)}, range(self._first, next_node_number()))
        if not self.mixed.keys() >= set(targets := graph.targets(0)):
            return None
        learns: Bools = reduce(or_, map(self.mixed.__getitem__, targets))[calls]
        return None if learns.all() else learns


def _require_apart(kind: TracedKind, trace: Trace, given: Sequence[Tensors]) -> None:
    """Raise if the code writes to memory that is shared, or could tell its tensors from others."""
    if not (trace.overwrites or trace.is_particular):
        return
    handles = [x.handles() for x in given]
    calls = [[(x._column, x._row) for x in own] for own in zip(*handles, strict=True)]
    is_given_twice = any(x.count(x[slot]) > 1 for slot in trace.overwrites for x in calls)
    written = [x for slot in trace.overwrites for x in given[slot].columns]
    is_hidden = not torch.is_grad_enabled() and any(x.jagged.requires_grad for x in written)
    if is_given_twice or is_hidden or any(x.is_aliased for x in written):
        raise Refused(Reason(Cause.OTHER, "writes to a tensor whose memory another may share"))
    sources = [column.sources[row] for x in calls for column, row in x if column.sources]
    is_alike = trace.tests_identity and (
        any(len(set(x)) < len(x) for x in calls)
        or any(x.is_aliased and not x.sources for own in given for x in own.columns)
    )
    if is_alike or trace.tells_from_sample(sources, kind.version.snapshot.reach.found):
        raise Refused(Reason(Cause.ARGUMENT, "may test which tensor it is given"))
