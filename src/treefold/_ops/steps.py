"""Share out many calls of one traced function among its traces, where there is no tape to do it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from treefold._device.transfers import HOST
from treefold._ir.rows import VARIES, RowType, Slot
from treefold._ir.signature import Batch, Signature
from treefold._journal import current, note
from treefold._ops.traced import TracedKind
from treefold._plan.sizes import by_length
from treefold._ragged.arrays import Ints
from treefold._ragged.forecast import sent_ahead
from treefold._ragged.jagged import Jagged
from treefold._run.blame import StepRun
from treefold._run.executor import Executor
from treefold._trace.prelude import Admitted
from treefold._trace.trace import Sizes, Trace
from treefold._tuning import thresholds

_WIDE = 2**16  # numbers in a weight, below which a step is too quick to be worth measuring


class AlikeCalls:
    """Calls that have one pattern. A subclass finds their sizes, and packs their tensors."""

    count: int
    sizes: list[tuple[float, ...]]
    """For each call, the sizes of its tensors and then its numbers."""
    rank: int
    """How many of those are sizes."""
    is_even = False
    """Whether all the calls are known to have the same sizes and numbers."""

    @cached_property
    def matrix(self) -> Ints:
        return np.array(self.sizes).reshape(self.count, -1)

    @cached_property
    def axes(self) -> Ints:
        """For each call, the sizes of its tensors."""
        return self.matrix[:, : self.rank].astype(np.int64)

    def packed(self, chosen: Ints) -> list[Jagged]:
        """Return the tensors of some calls, slot by slot."""
        raise NotImplementedError


class TraceStep(NamedTuple):
    """Some calls that one trace holds for."""

    trace: Trace
    calls: Ints
    sizes: Sequence[Sizes]
    results: Sequence[Sizes]
    """For each call, the sizes and the numbers of its results."""
    prelude: Admitted | None = None

    @property
    def is_even(self) -> bool:
        """Whether all its calls have the same sizes and numbers."""
        return self.sizes.count(self.sizes[0]) == len(self.sizes)


class StepMaker:
    """Makes and runs the steps for some calls of one kind."""

    def __init__(self, kind: TracedKind, calls: AlikeCalls, executor: Executor) -> None:
        self.kind, self._calls, self._executor = kind, calls, executor

    def share_out(
        self, left: Ints, is_usable: Callable[[Trace], bool]
    ) -> tuple[list[TraceStep], Ints]:
        """Return the steps for these calls, and the calls that no known trace holds for."""
        traces, steps = self.kind.traces, list[TraceStep]()
        for trace in (*traces.all, *traces.reading):
            if len(left) and is_usable(trace):
                steps += (new := self._admitted(trace, left))
                if sum([len(x.calls) for x in new]) == len(left):
                    return steps, left[:0]
                is_left = np.ones(self._calls.count, np.bool_)
                for step in new:
                    is_left[step.calls] = False
                left = left[is_left[left]]
        return steps, left

    def _admitted(self, trace: Trace, chosen: Ints) -> list[TraceStep]:
        first, sizes = trace.prelude.reads[0] if trace.prelude else trace, self._calls.sizes
        own = sizes if len(chosen) == len(sizes) else _at(sizes, chosen)
        checked = [first.check(own[0])] * len(own) if self._calls.is_even else first.check_all(own)
        found: list[Any] = checked
        if None in checked:
            found = [x for x in checked if x is not None]
            chosen = chosen[[x is not None for x in checked]]
            own = _at(sizes, chosen)
        if not found:
            return []
        step = TraceStep(trace, chosen, own, found)
        if step.is_even or not (self._calls.rank or first.size_places):
            return self._fitted(step)
        axes = self._calls.axes[chosen]
        if not (first.has_numbers or found.count(found[0]) == len(found)):
            axes = np.concatenate([axes, np.array(found)], 1)
        if len(parts := by_length(np.arange(len(chosen)), axes)) == 1:
            return self._fitted(step)
        return [x for part in parts for x in self._fitted(_part(step, part))]

    def _fitted(self, whole: TraceStep) -> list[TraceStep]:
        """Return the steps for those of these calls that pass the guards on their values.

        Huge tensors come fresh from the system each time, which is slow. So a step that makes them
        is halved, unless going through its weights twice would cost more.
        """
        step, trace = whole, whole.trace
        if trace.prelude:
            if not (
                own := self.kind.admit(
                    trace, self._calls.packed(step.calls), step.sizes, self._executor.kernels
                )
            ):
                return []
            whole, results = _part(whole, own.calls), [trace.check(x) or () for x in own.sizes]
            step = TraceStep(trace, whole.calls, own.sizes, results, own)
        count, weight = len(step.calls), max(trace.weight_sizes, default=0)
        may_halve = self._executor.device == HOST and not self.kind.traces.is_random
        if not may_halve or torch.is_grad_enabled() or count < 2 or weight < _WIDE:
            return [step]
        numbers = trace.largest_product(np.array(step.sizes).reshape(count, -1))
        if numbers.sum() <= max(thresholds.step_numbers, 2 * weight):
            return [step]
        order = numbers.argsort(kind="stable")  # which also spares padding
        middle = np.searchsorted(numbers[order].cumsum(), numbers.sum() / 2).clip(1, count - 1)
        return [x for half in np.split(order, [middle]) for x in self._fitted(_part(whole, half))]

    def run(self, step: TraceStep) -> list[Jagged]:
        """Run a step, going on from what its prelude has computed."""
        trace, device, kind = step.trace, self._executor.device, self.kind
        count, tensors, _, sizes, kernels = self.batch(step, packs=step.prelude is None)
        assert sizes is not None
        if trace.prelude and step.prelude:
            return trace.prelude.rest.resume(step.prelude.values, count, device, sizes, kernels)
        with nullcontext() if device == HOST else sent_ahead(trace.requests(sizes), device):
            return trace.run(count, device, tensors, kind.shared, sizes, kernels, kind.alias)

    def sizes(self, step: TraceStep) -> Ints:
        """Return a matrix with the sizes and numbers of each of a step's calls."""
        is_all = step.prelude is None and len(step.calls) == self._calls.count
        return self._calls.matrix if is_all else np.array(step.sizes).reshape(len(step.calls), -1)

    def batch(self, step: TraceStep, packs: bool = True) -> Batch:
        tensors = self._calls.packed(step.calls) if packs else []
        tensors += step.prelude.decisions if step.prelude else ()
        return Batch(len(step.calls), tensors, (), self.sizes(step), self._executor.kernels)

    def signature(self, step: TraceStep) -> Signature:
        """Return the signature that a plan would have for a step."""
        decisions = step.prelude.decisions if step.prelude else ()
        first = self.kind.own(self.kind.traces.first(step.trace))
        return signature_of(first, step, self._calls.axes[step.calls], decisions)

    def note(self, step: TraceStep, examples: Ints) -> None:
        """Count a step that is to run. `examples` says whose each call is."""
        count, tally = len(step.calls), self._executor.tally
        tally.add_trace(self.kind, step.trace, count, not step.is_even)
        reads = len(step.trace.prelude.reads) if step.trace.prelude else 0
        tally.plans += reads  # each of which costs about as much
        tally.packed += count * reads
        if current.journal:
            note(StepRun(self.signature(step), Batch(count, ()), examples))


def signature_of(
    first: Signature, step: TraceStep, axes: Ints, decisions: Sequence[Jagged]
) -> Signature:
    """Return the signature of a step with these sizes, given that of its trace's first call."""
    trace, arguments = step.trace, _varying(first.arguments, axes)
    arguments += tuple([Slot(RowType((VARIES,) * x.shapes.rank, x.dtype)) for x in decisions])
    shapes = np.array(step.results).reshape(len(step.calls), -1)[:, trace.size_places]
    returned = first.results[: len(trace.outputs) - len(trace.overwrites)]
    results = _varying(returned, shapes.astype(np.int64))
    return first.across(arguments, (*results, *(arguments[slot] for slot in trace.overwrites)))


def _at(items: Sequence[Sizes], places: Ints) -> list[Sizes]:
    return [items[i] for i in places.tolist()]


def _part(step: TraceStep, places: Ints) -> TraceStep:
    return TraceStep(
        step.trace, step.calls[places], _at(step.sizes, places), _at(step.results, places)
    )


def _varying(own: Sequence[Slot], sizes: Ints) -> tuple[Slot, ...]:
    """Return one call's slots with `VARIES` for each size in which the rows of a matrix differ."""
    common = iter(np.where((sizes == sizes[0]).all(0), sizes[0], VARIES).tolist())
    return tuple([Slot(x.type.sized([next(common) for _ in x.type.shape])) for x in own])
