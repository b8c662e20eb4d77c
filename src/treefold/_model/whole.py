"""Run a model that is one traced call, and whose traces are known, without a tape.

Nothing then needs recording or planning: the examples' tensors are packed, and the trace runs on
them. Any batch that is not as simple as that is left to the recorder, which also learns the traces.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treefold._ir.outcome import NeedsLoop
from treefold._ir.outline import LEAF, Outline
from treefold._ir.rows import Slot
from treefold._ir.structure import Container, Structure, build, items_of, statics
from treefold._journal import STEPS, phase
from treefold._model.base import ModelBase
from treefold._model.columns import Columns, Unusual, keywords_of
from treefold._model.examples import Examples
from treefold._model.results import without_steps
from treefold._ops.objects import are_flat, identities
from treefold._ops.steps import StepMaker, TraceStep
from treefold._ops.target import Target
from treefold._ops.traced import Kinds, TracedKind
from treefold._ragged.arrays import bounds
from treefold._ragged.jagged import Jagged
from treefold._ragged.ragged import Ragged, as_group
from treefold._ragged.sizes import on_device
from treefold._record.recorder import Job
from treefold._run.liveness import run_apart
from treefold._state.effects import Refused
from treefold._torch.calls import Kwargs
from treefold._torch.internals import function_modes
from treefold._torch.mode import current_mode
from treefold._trace.trace import Trace
from treefold._tuning import counts


class WholeBatch:
    """A batch as calls of one function. `columns` is None if they are not all of one kind."""

    def __init__(
        self, target: Target, job: Job, examples: Examples, kwargs: Kwargs, is_automatic: bool
    ) -> None:
        self._job, tally = job, job.executor.tally
        self._kinds = Kinds(job.namespace, job.setting, function_modes(), tally)
        keywords, setting = keywords_of(examples, kwargs), job.setting
        self.columns: Columns | None = None

        def kind_for(columns: Columns) -> TracedKind:
            self.columns, mode = columns, current_mode()
            return TracedKind(self._kinds, target, columns.pattern, mode, (), is_automatic)

        try:
            if is_flat := are_flat(examples[0]) and are_flat(keywords[0].values()):
                self._kind = kind_for(Columns(setting, examples, keywords))
            if not is_flat or self._kind.traces.needs_outline:
                flatten = self._kinds.version_of(target).flatten
                self._kind = kind_for(
                    columns := Columns.of_objects(setting, examples, keywords, flatten)
                )
                first = columns.flattened[0]
                tally.flattened += len(examples) * (len(first.objects) + len(first.leaves))
        except (Unusual, Refused):
            self.columns = None

    def run(self, model: ModelBase) -> object:
        """Return the batch's result, or else `NotImplemented`."""
        if (columns := self.columns) is None or self._kind.refusal:
            return NotImplemented
        if model._stack and not model._forms:  # which an empty batch needs, and the tape notes
            return NotImplemented
        may_be_ignored = torch.is_grad_enabled() and (not model._stack or columns.flattened)
        if may_be_ignored and any(x.requires_grad for own in columns.tensors for x in own):
            return NotImplemented  # only a tape gives such an argument None for a gradient
        maker, device = StepMaker(self._kind, columns, self._job.executor), self._job.setting.device

        def run(step: TraceStep, is_apart: bool) -> Sequence[Any]:
            maker.note(step, step.calls)
            self._job.executor.tally.steps += 1
            if is_apart:  # the loss may ignore some of its results
                return run_apart(maker.signature(step), device, maker.batch(step))
            return maker.run(step)

        try:
            with phase(STEPS):
                if not (steps := self._shared_out(maker, columns)):
                    return NotImplemented
                stacks = model._stack and all(_stacks(x.trace, columns) for x in steps)
                if torch.is_grad_enabled() and not stacks:
                    found = [run(step, is_apart=True) for step in steps]
                else:
                    outputs = [run(step, is_apart=False) for step in steps]
                    is_one = stacks and len(steps) == 1
                    result = _stacked(steps[0].trace, outputs[0]) if is_one else NotImplemented
                    if result is not NotImplemented:
                        counts.untaped_batches += 1
                        return result
                    found = [[x.unbind() for x in own] for own in outputs]
        except (RuntimeError, IndexError, NeedsLoop):  # the recorder finds the example to blame
            return NotImplemented
        counts.untaped_batches += 1
        returned: list[object] = [None] * columns.count
        for step, rows in zip(steps, found, strict=True):
            self._job.executor.tally.packed += len(rows) * len(step.calls)
            for index, result in zip(step.calls.tolist(), _results(step, rows), strict=True):
                flat = columns.flattened[index] if columns.flattened else None
                returned[index] = flat.apply(result[0], result[1:]) if flat else result
        return without_steps(model._collect, self._job.setting, model._forms, returned)

    def _shared_out(self, maker: StepMaker, columns: Columns) -> list[TraceStep]:
        """Share out all the examples among the traces, or else return no steps."""
        held = self._kind.version.snapshot.reach.found

        def is_usable(trace: Trace) -> bool:
            # Only a tape can tell that tensors which stay in objects would share memory in a loop.
            has_views = any(x is None for x, _ in self._kind.traces.first(trace).outcome.views)
            is_plain = not (has_views and _changed(trace, columns))
            return is_plain and _can_run_alone(trace, columns, held)

        steps, left = maker.share_out(np.arange(columns.count), is_usable)
        # The draws must come in the order that they have on a tape.
        if len(left) or (self._kind.traces.is_random and len(steps) > 1):
            return []
        packed = len(columns.tensors) + bool(columns.flattened)
        self._job.executor.tally.packed += columns.count * packed
        return steps


def _after(trace: Trace) -> Outline | None:
    """Return the outline of what a trace's code leaves behind, if it takes or gives objects."""
    return next((x for x in statics(trace.results)[:1] if type(x) is Outline), None)


def _changed(trace: Trace, columns: Columns) -> list[int]:
    """Return the ids of the examples' objects that a trace changes."""
    parts = after.parts[: len(columns.flattened[0].objects)] if (after := _after(trace)) else ()
    return identities(x.objects[i] for i, y in enumerate(parts) if y for x in columns.flattened)


def _can_run_alone(trace: Trace, columns: Columns, held: Collection[int]) -> bool:
    """Tell whether a trace needs none of the care that a tape would take."""
    if trace.overwrites or trace.singly or not trace.outputs:
        return False
    if trace.is_particular and any(trace.tells_from_sample(x, held) for x in columns.tensors):
        return False
    if not (changed := _changed(trace, columns)):
        return True
    holders = Counter(identities(y for x in columns.flattened for y in x.objects))
    return all(holders[x] == 1 for x in changed)  # or one would see what another has changed


def _stacks(trace: Trace, columns: Columns) -> bool:
    """Tell whether all of a trace's tensors can be stacked, or some stay in objects."""
    parts = after.parts if (after := _after(trace)) else ()
    are_containers = all(x is None or issubclass(x.cls, tuple | list | dict) for x in parts)
    return are_containers and not _changed(trace, columns)


def _stacked(trace: Trace, outputs: Sequence[Jagged]) -> object:
    """Return the stacked results of one step, or `NotImplemented` if a copy will not do."""
    structure = trace.results
    if (after := _after(trace)) and not any(after.parts) and after.root == (LEAF, 0):
        structure = items_of(structure)[1]
    varying = [x.shapes.varying for x in outputs]
    allowed = [(-x.shapes.rank,) * (place in trace.groups) for place, x in enumerate(outputs)]
    if not _is_simple(structure) or any(
        x not in ((), y) for x, y in zip(varying, allowed, strict=True)
    ):
        return NotImplemented
    results = [
        _as_ragged(x)
        if place in trace.groups
        else x.rows.clone(memory_format=torch.contiguous_format)
        for place, x in enumerate(outputs)
    ]
    return build(structure, iter(results))


def _is_simple(structure: Structure) -> bool:
    if isinstance(structure, Container):
        return structure.shell is not list and all(map(_is_simple, items_of(structure)))
    return isinstance(structure, Slot)


def _results(step: TraceStep, rows: Sequence[Sequence[Tensor]]) -> list[Any]:
    """Return each example's result, with tensors of its own."""
    trace, found, has_numbers = step.trace, [], step.trace.has_numbers
    copies = [[x.clone(memory_format=torch.contiguous_format) for x in own] for own in rows]
    for place in trace.groups:
        copies[place] = list(map(as_group, copies[place]))
    for sizes, own in zip(step.sizes, zip(*copies, strict=True), strict=True):
        found.append(build((has_numbers and trace.results_for(sizes)) or trace.results, iter(own)))
    return found


def _as_ragged(x: Jagged) -> Ragged:
    offsets = bounds(x.shapes.matrix()[:, 0])
    values = x.flat().view(offsets.item(-1), *x.shapes.row[1:]).clone()
    return Ragged(values, on_device(offsets, x.device))
