"""Run a model that is one traced call, and whose trace is known, without a tape.

Nothing then needs recording or planning: the examples' tensors are packed, and the trace runs on
them. Any batch that is not as simple as that is left to the recorder, which also learns the traces.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from treefold._ir.containers import split_any
from treefold._ir.pattern import Erased, is_erasable
from treefold._ir.rows import VARIES, RowType, Slot
from treefold._ir.signature import Batch
from treefold._ir.structure import Container, Static, Structure, build, is_plain, slots, statics
from treefold._ir.values import Setting
from treefold._journal import STEPS, current, note, phase
from treefold._model.examples import Each, Examples
from treefold._ops.splitter import Splitter
from treefold._ops.target import Target
from treefold._ops.traced import Kinds, TracedKind
from treefold._plan.sizes import by_length
from treefold._ragged.arrays import Ints, bounds, slices
from treefold._ragged.forecast import sent_ahead
from treefold._ragged.jagged import Jagged
from treefold._ragged.ragged import Ragged, is_group
from treefold._ragged.sizes import Shapes, on_device
from treefold._record.recorder import Job
from treefold._run.blame import StepRun
from treefold._torch.calls import Kwargs
from treefold._torch.internals import function_modes
from treefold._torch.mode import current_mode
from treefold._tuning import counts

_TRAITS = attrgetter("dtype", "ndim", "device", "layout")


class _Unusual(Exception):
    """The batch's arguments are not simple enough to run without a tape."""


class _Columns:
    """What the examples have at each place of their arguments. It is also a splitter's sink."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.tensors: list[Sequence[Tensor]] = []
        self.shapes: list[list[torch.Size]] = []
        self.numbers: list[Sequence[float]] = []

    def add(self, constant: Tensor) -> tuple[RowType, None]:
        if type(constant) is not Tensor or constant.layout != torch.strided:
            raise _Unusual
        return RowType.of(constant), None

    def add_rows(self, tensor: Tensor) -> NoReturn:
        raise _Unusual

    def collect(self, part: Structure, items: Sequence[Any]) -> None:
        """Take the examples' values for one part of the first example's pattern."""
        if len(set(map(type, items))) > 1:
            raise _Unusual
        if isinstance(part, Slot):
            if len(set(map(_TRAITS, items))) > 1 or any(map(is_group, items)):
                raise _Unusual
            if items[0].device != self.setting.device:
                raise _Unusual
            self.tensors.append(items)
            self.shapes.append([x.shape for x in items])
        elif isinstance(part, Container):
            is_tuple = type(items[0]) is tuple
            parts: list[Any] = [(tuple, x) for x in items] if is_tuple else [*map(split_any, items)]
            if len({(shell, len(members)) for shell, members in parts}) > 1:
                raise _Unusual
            columns = zip(*[members for _, members in parts], strict=True)
            for own, column in zip(part.items, columns, strict=True):
                self.collect(own, column)
        elif type(part.value) is Erased and all(is_erasable(x, floats=True) for x in items):
            self.numbers.append(items)
        elif not (is_plain(items[0]) and set(map(Static, items)) == {part}):
            raise _Unusual


def run_whole(target: Target, job: Job, examples: Examples, kwargs: Kwargs) -> object:
    """Run a batch as one traced call. Return the stacked results, or else `NotImplemented`."""
    namespace, setting, backend = job.namespace, job.setting, job.executor.backend
    count, columns = len(examples), _Columns(setting)
    own = [x.items if type(x) is Each else [x] * count for x in kwargs.values()]
    keywords = [dict(zip(kwargs, row, strict=True)) for row in zip(*own, strict=True)]
    try:
        splitter = Splitter(columns)
        pattern = splitter.for_one(target.function, examples[0], keywords[0] if own else {}, True)
        if kwargs:
            columns.collect(pattern.items[0], keywords)
        columns.collect(Container(tuple, pattern.items[1:]), examples)
    except _Unusual:
        return NotImplemented
    if any(len(set(map(id, row))) < len(row) for row in zip(*columns.tensors, strict=True)):
        return NotImplemented
    kind = TracedKind(Kinds(namespace, setting, function_modes()), target, pattern, current_mode())
    parts = zip(*columns.shapes, *[zip(x) for x in columns.numbers], strict=True)
    sizes = [sum(map(tuple, row), ()) for row in parts] or [()] * count
    for trace in kind.traces.all:
        if None not in (found := list(map(trace.check, sizes))):
            break
    else:
        return NotImplemented
    if trace.overwrites or trace.singly or any(x is not None for x in statics(trace.results)):
        return NotImplemented

    matrix = np.array(sizes).reshape(count, -1)
    shapes = np.array(found, np.int64).reshape(count, -1)
    made = slices(bounds([len(slot.type.shape) for slot in slots(trace.results)]))
    same = (shapes == shapes[0]).all(0).tolist()
    # Results must stack, but for the length of a group.
    if not all(all(same[part][i in trace.groups :]) for i, part in enumerate(made)):
        return NotImplemented
    edges = bounds([len(x[0]) for x in columns.shapes])
    axes = np.concatenate([matrix[:, : edges[-1]].astype(np.int64), shapes], 1)
    if len(by_length(np.arange(count), axes)) > 1:
        return NotImplemented
    arguments = [
        Jagged.of(tensors, Shapes.of(axes[:, part], setting.device))
        for tensors, part in zip(columns.tensors, slices(edges), strict=True)
    ]
    if current.journal and (first := kind.traces.recall(kind, splitter.details)):
        first = kind.own(first)
        signature = first.across(_varying(first.arguments, axes), _varying(first.results, shapes))
        note(StepRun(signature, Batch(count, ()), np.arange(count)))
    try:
        with phase(STEPS), sent_ahead(trace.requests(matrix), setting.device):
            kernels = backend.kernel_for if backend else None
            outputs = trace.run(count, setting.device, arguments, (), matrix, kernels)
    except (RuntimeError, IndexError):  # the recorder finds the example to blame
        return NotImplemented
    counts.untaped_batches += 1
    results = [
        _as_ragged(x, shapes[:, part.start])
        if place in trace.groups
        else x.rows.clone(memory_format=torch.contiguous_format)
        for place, (x, part) in enumerate(zip(outputs, made, strict=True))
    ]
    return build(trace.results, iter(results))


def _varying(own: Sequence[Slot], sizes: Ints) -> tuple[Slot, ...]:
    """Return one call's slots with `VARIES` for each size in which the rows of a matrix differ."""
    common = iter(np.where((sizes == sizes[0]).all(0), sizes[0], VARIES).tolist())
    return tuple([Slot(x.type.sized([next(common) for _ in x.type.shape])) for x in own])


def _as_ragged(x: Jagged, lengths: Ints) -> Ragged:
    offsets = bounds(lengths)
    values = x.flat().view(offsets.item(-1), *x.shapes.row[1:]).clone()
    return Ragged(values, on_device(offsets, x.device))
