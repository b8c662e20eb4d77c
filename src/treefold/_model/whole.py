"""Run a model that is one traced call, and whose traces are known, without a tape.

Nothing then needs recording or planning: the examples' tensors are packed, and the trace runs on
them. Any batch that is not as simple as that is left to the recorder, which also learns the traces.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treefold._device.transfers import HOST
from treefold._ir.outline import LEAF, Outline
from treefold._ir.rows import VARIES, RowType, Slot
from treefold._ir.signature import Batch, Signature
from treefold._ir.structure import Container, Structure, build, items_of, slots, statics
from treefold._journal import STEPS, current, note, phase
from treefold._model.base import ModelBase
from treefold._model.columns import Columns, Unusual, keywords_of
from treefold._model.examples import Examples
from treefold._model.results import without_steps
from treefold._ops.objects import are_flat, identities
from treefold._ops.target import Target
from treefold._ops.traced import Kinds, TracedKind
from treefold._plan.sizes import by_length
from treefold._ragged.arrays import Ints, bounds
from treefold._ragged.forecast import sent_ahead
from treefold._ragged.jagged import Jagged
from treefold._ragged.ragged import Ragged, as_group
from treefold._ragged.sizes import on_device
from treefold._record.recorder import Job
from treefold._run.blame import StepRun
from treefold._run.liveness import run_apart
from treefold._state.effects import Refused
from treefold._torch.calls import Kwargs
from treefold._torch.internals import function_modes
from treefold._torch.mode import current_mode
from treefold._trace.prelude import Admitted
from treefold._trace.trace import Sizes, Trace
from treefold._tuning import counts, thresholds

_WIDE = 2**16  # numbers in a weight, below which a step is too quick to be worth measuring


class _Step(NamedTuple):
    """Some examples that one trace holds for."""

    trace: Trace
    examples: Ints
    sizes: Sequence[Sizes]
    prelude: Admitted | None = None


class Whole:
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
        try:
            with phase(STEPS):
                if not (steps := self._steps(columns)):
                    return NotImplemented
                stacks = model._stack and all(_stacks(x.trace, columns) for x in steps)
                if torch.is_grad_enabled() and not stacks:
                    found = [self._run_apart(columns, step) for step in steps]
                else:
                    outputs = [self._run(columns, step) for step in steps]
                    is_one = stacks and len(steps) == 1
                    result = _stacked(steps[0].trace, outputs[0]) if is_one else NotImplemented
                    if result is not NotImplemented:
                        counts.untaped_batches += 1
                        return result
                    found = [[x.unbind() for x in own] for own in outputs]
        except (RuntimeError, IndexError):  # the recorder finds the example to blame
            return NotImplemented
        counts.untaped_batches += 1
        returned: list[object] = [None] * columns.count
        for step, rows in zip(steps, found, strict=True):
            self._job.executor.tally.packed += len(rows) * len(step.examples)
            for index, result in zip(step.examples.tolist(), _results(step, rows), strict=True):
                flat = columns.flattened[index] if columns.flattened else None
                returned[index] = flat.apply(result[0], result[1:]) if flat else result
        return without_steps(model._collect, self._job.setting, model._forms, returned)

    def _steps(self, columns: Columns) -> list[_Step]:
        """Share out all the examples among the traces, or else return no steps."""
        traces, steps, left = self._kind.traces, list[_Step](), np.arange(columns.count)
        held = self._kind.version.snapshot.reach.found
        for trace in (*traces.all, *traces.reading):
            if len(left) and _can_run_alone(trace, columns, held):
                steps += (new := self._admitted(trace, columns, left))
                is_left = np.ones(columns.count, np.bool_)
                for step in new:
                    is_left[step.examples] = False
                left = left[is_left[left]]
        # The draws must come in the order that they have on a tape.
        return [] if len(left) or (traces.is_random and len(steps) > 1) else steps

    def _admitted(self, trace: Trace, columns: Columns, examples: Ints) -> list[_Step]:
        first, sizes = trace.prelude.reads[0] if trace.prelude else trace, columns.sizes
        own = sizes if len(examples) == columns.count else [sizes[i] for i in examples.tolist()]
        if None in (found := list(map(first.check, own))):
            examples = examples[[x is not None for x in found]]
            found = [x for x in found if x is not None]
        if not found:
            return []
        steps, axes = [], columns.axes[examples]
        if not (_has_numbers(first) or found.count(found[0]) == len(found)):
            axes = np.concatenate([axes, np.array(found)], 1)
        for part in by_length(np.arange(len(examples)), axes):
            steps += self._fitted(trace, columns, examples[part])
        return steps

    def _fitted(self, trace: Trace, columns: Columns, examples: Ints) -> list[_Step]:
        """Return the steps for those of these examples that pass the guards on their values.

        Huge tensors come fresh from the system each time, which is slow. So a step that makes them
        is halved, unless going through its weights twice would cost more.
        """
        step = _Step(trace, examples, [columns.sizes[i] for i in examples.tolist()])
        if trace.prelude:
            if not (own := self._kind.admit(trace, columns.packed(examples), step.sizes)):
                return []
            step = _Step(trace, examples[own.calls], own.sizes, own)
        count, weight = len(step.examples), max(trace.weight_sizes, default=0)
        may_halve = self._job.setting.device == HOST and not self._kind.traces.is_random
        if not may_halve or torch.is_grad_enabled() or count < 2 or weight < _WIDE:
            return [step]
        numbers = trace.largest_product(np.array(step.sizes).reshape(count, -1))
        if numbers.sum() <= max(thresholds.step_numbers, 2 * weight):
            return [step]
        order = numbers.argsort(kind="stable")  # which also spares padding
        middle = np.searchsorted(numbers[order].cumsum(), numbers.sum() / 2).clip(1, count - 1)
        halves = np.split(step.examples[order], [middle])
        return [x for half in halves for x in self._fitted(trace, columns, half)]

    def _run(self, columns: Columns, step: _Step) -> list[Jagged]:
        trace, device = step.trace, self._job.setting.device
        count, _, _, matrix, kernels = batch = self._batch(columns, step, step.prelude is None)
        assert matrix is not None
        self._note(step, columns, self._signature(step, columns) if current.journal else None)
        if trace.prelude and step.prelude:
            return trace.prelude.rest.resume(step.prelude.values, count, device, matrix, kernels)
        with nullcontext() if device == HOST else sent_ahead(trace.requests(matrix), device):
            return trace.run(count, device, batch.tensors, (), matrix, kernels)

    def _run_apart(self, columns: Columns, step: _Step) -> list[Sequence[Tensor]]:
        """Run a step whose results the loss may ignore one by one."""
        self._note(step, columns, signature := self._signature(step, columns))
        return run_apart(signature, self._job.setting.device, self._batch(columns, step, True))

    def _batch(self, columns: Columns, step: _Step, packs: bool) -> Batch:
        count, backend = len(step.examples), self._job.executor.backend
        is_all = step.prelude is None and count == columns.count
        matrix = columns.matrix if is_all else np.array(step.sizes).reshape(count, -1)
        tensors = columns.packed(step.examples) if packs else []
        tensors += step.prelude.decisions if step.prelude else ()
        return Batch(count, tensors, (), matrix, backend.kernel_for if backend else None)

    def _signature(self, step: _Step, columns: Columns) -> Signature:
        """Return the signature that a plan would have for a step."""
        trace, first = step.trace, self._kind.own(self._kind.traces.first(step.trace))
        arguments = _varying(first.arguments, columns.axes[step.examples])
        for x in step.prelude.decisions if step.prelude else ():
            arguments += (Slot(RowType((VARIES,) * x.shapes.rank, x.dtype)),)
        if _has_numbers(trace):
            types = [slots(trace.results_for(x) or trace.results) for x in step.sizes]
            shapes = [[n for y in x for n in y.type.shape] for x in types]
        else:
            shapes = list(map(trace.check, step.sizes))  # type: ignore[arg-type]
        return first.across(arguments, _varying(first.results, np.array(shapes)))

    def _note(self, step: _Step, columns: Columns, signature: Signature | None) -> None:
        count, tally = len(step.examples), self._job.executor.tally
        first = self._kind.own(self._kind.traces.first(step.trace))
        first.is_across = step.sizes.count(step.sizes[0]) < count
        tally.add_step(first, count)
        tally.steps += 1
        reads = len(step.trace.prelude.reads) if step.trace.prelude else 0
        tally.plans += reads  # each of which costs about as much
        tally.packed += count * (len(columns.tensors) + bool(columns.flattened) + reads)
        if signature:
            note(StepRun(signature, Batch(count, ()), step.examples))


def _has_numbers(trace: Trace) -> bool:
    """Tell whether there are Python numbers among a trace's results."""
    return any(type(x) in (int, float, bool) for x in statics(trace.results))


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


def _results(step: _Step, rows: Sequence[Sequence[Tensor]]) -> list[Any]:
    """Return each example's result, with tensors of its own."""
    trace, found, has_numbers = step.trace, [], _has_numbers(step.trace)
    copies = [[x.clone() for x in own] for own in rows]
    for place in trace.groups:
        copies[place] = list(map(as_group, copies[place]))
    for sizes, own in zip(step.sizes, zip(*copies, strict=True), strict=True):
        found.append(build((has_numbers and trace.results_for(sizes)) or trace.results, iter(own)))
    return found


def _varying(own: Sequence[Slot], sizes: Ints) -> tuple[Slot, ...]:
    """Return one call's slots with `VARIES` for each size in which the rows of a matrix differ."""
    common = iter(np.where((sizes == sizes[0]).all(0), sizes[0], VARIES).tolist())
    return tuple([Slot(x.type.sized([next(common) for _ in x.type.shape])) for x in own])


def _as_ragged(x: Jagged) -> Ragged:
    offsets = bounds(x.shapes.matrix()[:, 0])
    values = x.flat().view(offsets.item(-1), *x.shapes.row[1:]).clone()
    return Ragged(values, on_device(offsets, x.device))
