"""Run all of a stretch's steps through compiled kernels, as one node of autograd's graph."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treefold._engine.buffers import Gradients
from treefold._engine.executor import Stretch
from treefold._engine.internals import Function
from treefold._engine.schedule import Step
from treefold._engine.signature import RowType
from treefold._engine.weights import Lookups, Products

if TYPE_CHECKING:
    from treefold._fuse.kernels import Kernels

_MIN_REPEATS = 32  # fewer do not repay finding them


class _KernelFailed(Exception):
    pass


class Term(NamedTuple):
    """Part of a weight's gradient, which the backward kernel returns the makings of."""

    weight: int
    kind: str
    transposed: bool = False
    options: Any = None


class Backward(NamedTuple):
    kernel: Callable[[list[Any]], Sequence[Tensor]]
    scattered: list[int]
    """The arguments whose gradients it adds to the twins."""
    types: list[RowType]
    terms: list[Term]


class _Call(NamedTuple):
    """One step, as the kernels take it."""

    step: Step
    sizes: list[int]
    indices: list[Tensor]
    offsets: list[Tensor]
    places: list[Any]
    repeats: Tensor | None
    """If only distinct calls are computed, which of those each call is."""


def run_stretch(kernels: "Kernels", stretch: Stretch, weights: Sequence[Tensor]) -> bool:
    """False if a kernel failed, which leaves the remaining steps to the default path."""
    buffers, steps, grad = stretch.buffers, stretch.steps, stretch.signature.mode.grad
    results, first = stretch.signature.results, steps[0].first_block
    columns = zip(*[step.reads for step in steps], strict=True)
    sources = [{block for read in column for block in read.sources} for column in columns]
    inner = [{(block - first) % len(results) for block in x if block >= first} for x in sources]
    tracked = tuple(
        grad and slot.type.dtype.is_floating_point and (bool(own) or buffers.tracks(blocks))
        for slot, blocks, own in zip(stretch.signature.arguments, sources, inner, strict=True)
    )
    learning = kernels.differentiable(tracked) if grad else 0
    fed_by = [sum(1 << slot for slot in slots) for slots in inner]
    calls = [_call(kernels, stretch, step, repeats=not any(inner)) for step in steps]
    done = 0
    try:
        if not learning:
            with torch.no_grad():
                for done, call in enumerate(calls):  # noqa: B007
                    _forward(kernels, stretch, call, weights)
            return True
        plan = kernels, stretch, calls, tracked, learning, fed_by
        token = _Fused.apply(plan, len(weights), *weights, *buffers.tokens(set().union(*sources)))
    except _KernelFailed:
        del steps[:done]  # whose arguments' rows may have been used again
        return False  # the default path names the example
    slots = [slot for slot in range(len(results)) if learning >> slot & 1]
    buffers.track([step.first_block + slot for step in steps for slot in slots], token)
    return True


def _call(kernels: "Kernels", stretch: Stretch, step: Step, repeats: bool) -> _Call:
    signature, all_indices = stretch.signature, stretch.indices
    indices = [all_indices[read.indices] for read in step.reads]
    sizes = [step.calls.stop - step.calls.start] * (signature.lists + 1)
    for slot, read in zip(signature.arguments, step.reads, strict=True):
        sizes[slot.list_index] = read.indices.stop - read.indices.start
    places = [stretch.buffers.place(step.first_block + i) for i in range(len(signature.results))]
    call = _Call(step, sizes, indices, [all_indices[x] for x in step.offsets], places, None)
    ids = all(
        x.type.dtype in (torch.int32, torch.int64) and not x.type.shape for x in signature.arguments
    )
    if not (
        repeats and ids and kernels.is_pure and not signature.lists and sizes[0] > _MIN_REPEATS
    ):
        return call
    pairs = zip(signature.arguments, indices, strict=True)
    columns = [stretch.buffers.of(slot.type)[index].numpy() for slot, index in pairs]
    keys, axis = (columns[0], None) if len(columns) == 1 else (np.stack(columns, 1), 0)
    _, firsts, which = np.unique(keys, True, True, axis=axis)
    if sizes[0] - len(firsts) < _MIN_REPEATS:
        return call
    indices = [index[torch.from_numpy(firsts)] for index in indices]
    return call._replace(
        sizes=[len(firsts)], indices=indices, repeats=torch.from_numpy(which.ravel())
    )


def _forward(kernels: "Kernels", stretch: Stretch, call: _Call, weights: Sequence[Tensor]) -> Any:
    of, slots = stretch.buffers.of, stretch.signature.results
    direct = call.repeats is None and not stretch.buffers.recycles
    results = [
        of(type)[rows] if direct else type.empty(call.sizes[list_index], torch.device("cpu"))
        for (type, list_index), rows in zip(slots, call.places, strict=True)
    ]
    read = map(of, kernels.types)
    inputs = [*call.sizes, *weights, *read, *call.indices, *call.offsets, *results]
    try:
        saved = kernels.forward(inputs)
    except Exception as error:
        raise _KernelFailed from error
    for (type, _), rows, x in zip(slots, call.places, () if direct else results, strict=False):
        if call.repeats is None or not isinstance(rows, slice):
            of(type)[rows] = x if call.repeats is None else x[call.repeats]
        else:
            torch.index_select(x, 0, call.repeats, out=of(type)[rows])
    return saved


class _Fused(Function):
    """Its result is the token that readers of the stretch's blocks take."""

    @staticmethod
    def forward(ctx: Any, plan: Any, count: int, *weights_and_tokens: Tensor) -> Tensor:
        kernels, stretch, calls, *rest = plan
        weights = weights_and_tokens[:count]
        saved = [
            x.contiguous() for call in calls for x in _forward(kernels, stretch, call, weights)
        ]
        # Later steps write other rows of the buffers, which `.data` hides from autograd.
        ctx.save_for_backward(
            *weights, *[stretch.buffers.of(x).data for x in kernels.types], *saved
        )
        ctx.set_materialize_grads(False)
        ctx.plan = (
            kernels,
            stretch.signature.results,
            stretch.buffers.gradients,
            calls,
            count,
            *rest,
        )
        return torch.empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("create_graph=True does not work with fuse=True")
        kernels, results, per_pass, calls, count, tracked, learning, fed_by = ctx.plan
        gradients: Gradients = per_pass.get()
        reached, answer = gradients.reached, [None] * len(ctx.needs_input_grad)
        slots = range(len(results))
        found = {
            slot for call in calls for slot in slots if call.step.first_block + slot in reached
        }
        if not found:
            return tuple(answer)
        live = kernels.spread(sum(1 << slot for slot in found), fed_by)
        backward = kernels.backward(live & learning, tracked)
        tensors, start = ctx.saved_tensors, count + len(kernels.types)
        common, each = tensors[:start], (len(tensors) - start) // len(calls)
        twins, totals = (
            list(map(gradients.buffer, backward.types)),
            list(map(_Total, backward.terms)),
        )
        for number, call in reversed(list(enumerate(calls))):
            if reached.isdisjoint(
                range(call.step.first_block, call.step.first_block + len(results))
            ):
                continue
            tangents = [
                gradients.buffer(x.type)[rows] for x, rows in zip(results, call.places, strict=True)
            ]
            if call.repeats is not None:
                tangents = [
                    x.new_zeros(call.sizes[0], *x.shape[1:]).index_add_(0, call.repeats, x)
                    for x in tangents
                ]
            saved = tensors[start + number * each : start + (number + 1) * each]
            inputs = [*call.sizes, *common, *call.indices, *call.offsets, *tangents, *saved, *twins]
            parts = iter(backward.kernel(inputs))
            for total in totals:
                total.add(parts)
            for argument in backward.scattered:
                reached.update(call.step.reads[argument].sources)
        return None, None, *_by_weight(totals, count), *answer[2 + count :]


class _Total:
    def __init__(self, term: Term) -> None:
        self.term = term
        self._notes: Any = None
        if term.kind != "sum":
            self._notes = Products(bias=False) if term.kind == "product" else Lookups(*term.options)

    def add(self, parts: Any) -> None:
        first = next(parts)
        if self.term.kind != "sum":
            self._notes.note(next(parts), first)
        else:
            self._notes = first.clone() if self._notes is None else self._notes.add_(first)

    def result(self) -> Tensor:
        total: Tensor = self._notes if self.term.kind == "sum" else self._notes.gradients()[0]
        return total.t() if self.term.transposed else total


def _by_weight(totals: list[_Total], count: int) -> list[Tensor | None]:
    sums: list[Tensor | None] = [None] * count
    for total in sorted(totals, key=lambda x: x.term.kind == "lookup"):  # dense + sparse works
        before, part = sums[total.term.weight], total.result()
        sums[total.term.weight] = part if before is None else before + part
    return sums
