"""Run all of a segment's steps through compiled kernels, as one node of autograd's graph."""

import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treefold._fuse.terms import Totals, by_weight
from treefold._ir.signature import Slot
from treefold._plan.plan import Step
from treefold._run.buffers import Buffers, Gradients
from treefold._run.executor import Segment
from treefold._run.passes import PerPass
from treefold._run.weights import FULL_PRODUCT
from treefold._torch.internals import Function

if TYPE_CHECKING:
    from treefold._fuse.kernels import Backward, Kernels

_MIN_REPEATS = 32  # fewer do not repay finding them
_MAX_COPIED = 2**14


class KernelFailed(Exception):
    """A forward kernel raised."""

    done = 0
    """How many of the segment's steps need not run again."""


class _Launch(NamedTuple):
    """One step, as the kernels take it."""

    step: Step
    sizes: list[int]
    """The members of each list, then the rows."""
    indices: Sequence[Tensor]
    offsets: list[Tensor]
    places: list[Any]
    repeats: Tensor | None = None
    """If only distinct calls are computed, which of those each call is."""


class _Record(NamedTuple):
    """What backward must know of a segment. It keeps no buffer alive."""

    kernels: "Kernels"
    arguments: tuple[Slot, ...]
    results: tuple[Slot, ...]
    groups: list[list[_Launch]]
    gradients: PerPass[Gradients]
    tracked: tuple[bool, ...]
    """Which arguments need a gradient."""
    learning: int
    """A bit for each result that does."""
    fed_by: list[int]


class Feeding(NamedTuple):
    """Where each of a segment's arguments comes from."""

    sources: list[set[int]]
    """The columns that it reads."""
    fed_by: list[int]
    """A bit for each result that it reads from an earlier of these steps."""


def feeding_of(segment: Segment) -> Feeding:
    results = len(segment.signature.results)
    first = segment.steps[0].results[0].number if results else sys.maxsize
    columns = zip(*[step.reads for step in segment.steps], strict=True)
    sources = [{column for read in column for column in read.sources} for column in columns]
    fed_by = [
        sum({1 << (x - first) % results for x in columns if x >= first}) for columns in sources
    ]
    return Feeding(sources, fed_by)


def run_segment(
    kernels: "Kernels", segment: Segment, weights: Sequence[Tensor], feeding: Feeding
) -> None:
    signature, buffers = segment.signature, segment.buffers
    sources, fed_by = feeding
    tracked = tuple(
        slot.type.dtype.is_floating_point and (bool(own) or buffers.tracks(columns))
        for slot, columns, own in zip(signature.arguments, sources, fed_by, strict=True)
    )
    learning = kernels.analysis.differentiable(tracked) if signature.mode.grad else 0
    launches = [_launch(segment, step) for step in segment.steps]
    if kernels.analysis.is_pure and not any(fed_by) and _takes_only_ids(signature.arguments):
        launches = [_without_repeats(launch, buffers) for launch in launches]
    groups = list(_grouped(launches)) if kernels.head.nodes else [launches]
    if not learning:
        with torch.no_grad():
            done = 0
            try:
                for _ in _forward(kernels, segment, groups, weights):
                    done += 1
            except KernelFailed as error:
                error.done = done
                raise
        return
    slots = signature.arguments, signature.results
    record = _Record(kernels, *slots, groups, buffers.gradients, tracked, learning, fed_by)
    tokens = buffers.tokens(set().union(*sources))
    token = _Fused.apply(record, segment, len(weights), *weights, *tokens)
    learners = [slot for slot in range(len(signature.results)) if learning >> slot & 1]
    buffers.track([step.results[slot].number for step in segment.steps for slot in learners], token)


def _launch(segment: Segment, step: Step) -> _Launch:
    signature, reads = segment.signature, step.reads
    counts = [read.indices.stop - read.indices.start for read in reads]
    sizes = [step.calls.stop - step.calls.start] * (signature.lists + 1)
    for slot, count in zip(signature.arguments, counts, strict=True):
        sizes[slot.list_index] = count
    indices = segment.buffers.indices[reads[0].indices.start : reads[-1].indices.stop]
    offsets = [segment.buffers.indices[part] for part in step.offsets]
    places = list(map(segment.buffers.rows_of, step.results))
    return _Launch(step, sizes, indices.unsafe_split_with_sizes(counts), offsets, places)


def _takes_only_ids(arguments: Sequence[Slot]) -> bool:
    return all(
        type.dtype in (torch.int32, torch.int64) and not type.shape and list_index < 0
        for type, list_index in arguments
    )


def _without_repeats(launch: _Launch, buffers: Buffers) -> _Launch:
    if launch.sizes[0] <= _MIN_REPEATS:
        return launch
    pairs = zip(launch.step.reads, launch.indices, strict=True)
    columns = [buffers.of(read.type)[index].numpy() for read, index in pairs]
    keys, axis = (columns[0], None) if len(columns) == 1 else (np.stack(columns, 1), 0)
    _, firsts, which = np.unique(keys, True, True, axis=axis)
    if launch.sizes[0] - len(firsts) < _MIN_REPEATS:
        return launch
    indices = [index[torch.from_numpy(firsts)] for index in launch.indices]
    repeats = torch.from_numpy(which.ravel())
    return launch._replace(sizes=[len(firsts)], indices=indices, repeats=repeats)


def _grouped(launches: list[_Launch]) -> Iterator[list[_Launch]]:
    """Runs of steps that share a head and a tail."""
    start = rows = 0
    for stop, launch in enumerate(launches, 1):
        rows += launch.sizes[-1]
        if rows >= FULL_PRODUCT or stop == len(launches):
            yield launches[start:stop]
            start, rows = stop, 0


def _rows_of(argument: int, group: Sequence[_Launch]) -> Tensor:
    return torch.cat([launch.indices[argument] for launch in group])


def _forward(
    kernels: "Kernels", segment: Segment, groups: list[list[_Launch]], weights: Sequence[Tensor]
) -> Iterator[Sequence[Tensor]]:
    """Run the steps, and yield what backward needs of each."""
    signature, of = segment.signature, segment.buffers.of
    read = list(map(of, kernels.types))
    common = [*weights, *read, *map(len, read)]
    try:
        for group in groups:
            hoisted: list[Any] = []
            if kernels.head.nodes:
                arguments = [
                    of(signature.arguments[i].type).index_select(0, _rows_of(i, group))
                    for i in kernels.head.arguments
                ]
                rows = [launch.sizes[-1] for launch in group]
                hoisted = [x.split(rows) for x in kernels.run_head(weights, arguments)]
            for launch, *own in zip(group, *hoisted, strict=True):
                yield _forward_step(kernels, segment, launch, common, own)
    except Exception as error:
        raise KernelFailed from error


def _forward_step(
    kernels: "Kernels", segment: Segment, launch: _Launch, common: list[Any], hoisted: list[Tensor]
) -> Sequence[Tensor]:
    _, sizes, indices, offsets, places, repeats = launch
    of, slots = segment.buffers.of, segment.signature.results
    direct = repeats is None and not segment.buffers.recycled
    results = [
        of(type)[rows] if direct else type.empty(sizes[list_index], torch.device("cpu"))
        for (type, list_index), rows in zip(slots, places, strict=True)
    ]
    saved = kernels.forward([*sizes, *common, *indices, *offsets, *results, *hoisted])
    for (type, _), rows, x in zip(slots, places, () if direct else results, strict=False):
        if repeats is not None and isinstance(rows, slice):
            torch.index_select(x, 0, repeats, out=of(type)[rows])
        else:
            of(type).index_copy_(0, rows, x if repeats is None else x.index_select(0, repeats))
    return saved


class _Fused(Function):
    """Its result is the token that readers of the segment's columns take."""

    @staticmethod
    def forward(
        ctx: Any, record: _Record, segment: Segment, count: int, *weights_and_tokens: Tensor
    ) -> Tensor:
        kernels, weights = record.kernels, weights_and_tokens[:count]
        steps = _forward(kernels, segment, record.groups, weights)
        saved = [x.contiguous() for step in steps for x in step]
        # Later steps write other rows of the buffers, which `.data` hides from autograd.
        read = [segment.buffers.of(type).data for type in kernels.types]
        kept = map(_kept, weights, kernels.analysis.weights_in_backward)
        ctx.save_for_backward(*kept, *read, *saved)
        ctx.set_materialize_grads(False)
        ctx.record, ctx.count = record, count
        return torch.empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("create_graph=True does not work with fuse=True")
        record: _Record = ctx.record
        gradients, answer = record.gradients.get(), [None] * len(ctx.needs_input_grad)
        found = {
            slot
            for group in record.groups
            for launch in group
            for slot, column in enumerate(launch.step.results)
            if column.number in gradients.reached
        }
        if not found:
            return tuple(answer)
        live = record.kernels.analysis.spread(sum(1 << slot for slot in found), record.fed_by)
        backward = record.kernels.backward(live & record.learning, record.tracked)
        sums = _unwind(record, backward, gradients, ctx.count, list(ctx.saved_tensors))
        return None, None, None, *sums, *answer[3 + ctx.count :]


def _kept(weight: Tensor, is_read: bool) -> Tensor:
    """Backward reads some that a loop's would not, such as a running mean, which may change."""
    if not is_read:
        return weight.data
    return weight.clone() if weight.numel() <= _MAX_COPIED and weight.is_contiguous() else weight


def _unwind(
    record: _Record, backward: "Backward", gradients: Gradients, count: int, saved: list[Tensor]
) -> list[Tensor | None]:
    """Run the steps backwards. Return the gradients of the `count` weights that begin `saved`."""
    weights, read = saved[:count], saved[count : count + len(record.kernels.types)]
    gradient_buffers = list(map(gradients.__getitem__, backward.types))
    before, after = (
        [*weights, *read, *map(len, read)],
        [*gradient_buffers, *map(len, gradient_buffers)],
    )
    tail, each, stop = backward.tail, len(record.kernels.analysis.saved), len(saved)
    totals, late_totals = Totals(backward.terms), Totals(tail.terms if tail else [])
    for group in reversed(record.groups):
        unwound, for_tail = [], []
        for launch in reversed(group):
            step, sizes, indices, offsets, *_ = launch
            own, stop = saved[stop - each : stop], stop - each
            if gradients.reached.isdisjoint([column.number for column in step.results]):
                continue
            tangents = _tangents(record.results, launch, gradients)
            found = backward.kernel([*sizes, *before, *indices, *offsets, *tangents, *own, *after])
            totals.add(found)
            for argument in backward.reaches:
                gradients.reached.update(step.reads[argument].sources)
            if tail:
                unwound.append(launch)
                for_tail.append(found[-tail.needs :])
        if tail and unwound:
            found = tail.run(weights, list(map(torch.cat, zip(*for_tail, strict=True))))
            for argument, gradient in zip(tail.arguments, found, strict=False):
                gradient_buffer = gradients[record.arguments[argument].type]
                gradient_buffer.index_add_(0, _rows_of(argument, unwound), gradient)
            late_totals.add(found[len(tail.arguments) :])
    return by_weight([totals, late_totals], count)


def _tangents(results: Sequence[Slot], launch: _Launch, gradients: Gradients) -> list[Tensor]:
    pairs = zip(results, launch.places, strict=True)
    tangents = [gradients[slot.type][rows] for slot, rows in pairs]
    if launch.repeats is None:
        return tangents
    rows = launch.sizes[0]
    return [x.new_zeros(rows, *x.shape[1:]).index_add_(0, launch.repeats, x) for x in tangents]
