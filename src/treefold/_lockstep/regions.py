"""Run a region for a group of examples: one step for each trace that their calls need."""

import copy
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from operator import is_, or_
from typing import Any, NamedTuple

import numpy as np
import torch

from treefold._device.generators import set_global_state
from treefold._device.transfers import HOST
from treefold._ir.containers import Keyed, join
from treefold._ir.outcome import STATIC
from treefold._ir.pattern import Details
from treefold._ir.reason import Cause, Reason
from treefold._ir.rows import RowType, Slot
from treefold._ir.signature import Batch
from treefold._ir.structure import Static, Structure, items_of
from treefold._journal import PROBING, STEPS, current, phase
from treefold._lockstep.arguments import Arguments, Untraced, by_pattern
from treefold._lockstep.columns import HandleColumn, Store, taken
from treefold._lockstep.handles import Tensors
from treefold._lockstep.objects import Lifter
from treefold._lockstep.program import RegionCode
from treefold._lockstep.variables import Same, Vector, each_of, merged, vector_of
from treefold._ops.kind import Recorded
from treefold._ops.steps import StepMaker, TraceStep, signature_of
from treefold._ops.traced import MAX_BRANCHES, Kinds, TracedKind
from treefold._ragged.arrays import Bools, Ints, ints
from treefold._ragged.jagged import Jagged, as_jagged
from treefold._record.recorder import Job
from treefold._run.rerun import Draws, draws_of
from treefold._run.screening import StepGraph
from treefold._state.effects import Refused
from treefold._torch.graph import edge_of, next_node_number
from treefold._torch.internals import function_modes
from treefold._torch.mode import current_mode
from treefold._trace.trace import Alias, Trace


class _RegionKind(TracedKind):
    is_region = True

    def with_alias(self, alias: Alias) -> "_RegionKind":
        """Return a copy whose steps use these aliases in place of the weights."""
        new = copy.copy(self)
        new.alias = alias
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
        sizes, numbers = (
            np.array(step.sizes).reshape(count, -1),
            [store.new_numbers(count) for _ in step.trace.outputs],
        )
        given += self.decisions
        if liveness and kind.mode.grad:
            axes = np.concatenate([ints([[]] * count), *[x.jagged.shapes.matrix() for x in own]], 1)
            signature = signature_of(
                kind.with_alias(store.alias).own(self.first), step, axes, self.decisions
            )
            operands, batch = [x.numbers for x in own], Batch(count, given, (), sizes)
            found = liveness.run_unplanned(signature.run, signature, HOST, batch, operands, numbers)  # type: ignore[arg-type]
        else:
            found = step.trace.run(count, HOST, given, kind.shared, sizes, None, store.alias)
        return [HandleColumn(store, as_jagged(x), y) for x, y in zip(found, numbers, strict=True)]


@contextmanager
def _drawing_from(draws: Draws | None) -> Iterator[None]:
    before = draws_of(HOST) if draws else {}
    try:
        for device, state in (draws or {}).items():
            set_global_state(state, device)
        yield
    finally:
        for device, state in before.items():
            set_global_state(state, device)


class Regions:
    """Traces and runs the regions of one batch, or of one round of a stream."""

    def __init__(self, job: Job, lifter: Lifter) -> None:
        self._executor = job.executor
        self._maker = Kinds(job.namespace, job.setting, function_modes(), job.executor.tally)
        self._kinds: dict[Hashable, tuple[_RegionKind, _RegionKind]] = {}
        self._lifter, self._store = lifter, lifter.store
        self.has_drawn = False

    def run(
        self, region: RegionCode, vectors: Sequence[Vector], examples: list[int]
    ) -> list[Vector]:
        """Return each output's vector. If it raises `Untraced`, nothing has changed."""
        planned, mode = [], current_mode()
        for calls in by_pattern(vectors, np.arange(len(examples))):
            if (kinds := self._kinds.get(key := (region, calls.pattern, mode))) is None:
                kind = _RegionKind(self._maker, region.target, calls.pattern, mode, (), True)
                kinds = self._kinds[key] = kind, kind.with_alias(self._store.alias)
            sources = _Learning(calls.columns)
            maker = StepMaker(kinds[1], calls, self._executor)
            planned += [
                (kinds[0], calls, maker, x, sources) for x in self._shared_out(maker, calls)
            ]
        found = []
        for kind, calls, maker, step, sources in planned:
            maker.note(
                step, ints(examples)[calls.places[step.calls]] if current.journal else step.calls
            )
            self._executor.tally.add_region(step.trace.weight_sizes, mode.grad)
            with phase(STEPS):
                found.append(self._run(kind, calls, maker, step, sources))
        if len(found) == 1:
            return found[0]
        places = [calls.places[step.calls] for _, calls, _, step, _ in planned]
        parts = (list(zip(places, x, strict=True)) for x in zip(*found, strict=True))
        return [merged(x, len(examples)) for x in parts]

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
                    traces.probe(kind, details, rows, HOST, True)
        except Refused as refusal:
            raise Untraced(refusal.reason) from None
        for new in {*traces.all, *traces.reading} - before:
            return new
        other = Reason(Cause.EFFECT, kind.effect or "keeps an object that it makes")
        raise Untraced(kind.why_not_traced(details) or other)

    def _run(
        self,
        kind: _RegionKind,
        calls: Arguments,
        maker: StepMaker,
        step: TraceStep,
        sources: "_Learning",
    ) -> list[Vector]:
        trace, count, views = (
            step.trace,
            len(step.calls),
            kind.traces.first(step.trace).outcome.views,
        )
        given: Sequence[Tensors] = ()
        if views or trace.overwrites or trace.is_particular:
            given = [x.taken(step.calls) for x in calls.tensors]
            _require_apart(kind, trace, given)
        columns = self._columns(kind, calls, maker, step, sources) if trace.outputs else []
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
        tensors = iter(columns)
        return [self._built(x, count, tensors, numbers) for x in items_of(trace.results)]

    def _built(
        self,
        part: Structure,
        count: int,
        columns: Iterator[HandleColumn],
        numbers: Iterator[Any] | None,
    ) -> Vector:
        """Make the vector for a part of the results. `numbers` has their sizes too."""
        if isinstance(part, Slot):
            for _ in part.type.shape if numbers else ():
                next(numbers)  # type: ignore[arg-type]
            return Tensors((next(columns),))
        if isinstance(part, Static):
            if numbers and type(part.value) in (int, float, bool):
                return vector_of(list(next(numbers)))
            return Same(self._lifter.shared(part.value))
        cls = part.shell.container if isinstance(part.shell, Keyed) else part.shell
        if cls.__module__ not in ("builtins", "torch.return_types"):  # its methods would run
            raise Refused(Reason(Cause.OTHER, f"keeps a {cls.__name__}"))
        inner = [each_of(self._built(x, count, columns, numbers), count) for x in part.items]
        return [join(part.shell, x) for x in (zip(*inner, strict=True) if inner else [()] * count)]

    def _columns(
        self,
        kind: _RegionKind,
        calls: Arguments,
        maker: StepMaker,
        step: TraceStep,
        sources: "_Learning",
    ) -> list[HandleColumn]:
        store, count, decisions = (
            self._store,
            len(step.calls),
            step.prelude.decisions if step.prelude else (),
        )
        draws = draws_of(HOST) if kind.traces.is_random else None
        bare = step._replace(prelude=None) if step.prelude else step
        recipe = _Step(kind, kind.traces.first(step.trace), bare, decisions, draws)
        if store.liveness or draws:
            found = recipe.run(store, calls.columns)
        elif calls.is_even and not step.prelude and count == calls.count:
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
