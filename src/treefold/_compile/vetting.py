"""Compile an operation, unless it does something that a trace would miss."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treefold._compile.program import Program
from treefold._compile.walk import Walk, bind
from treefold._compile.watch import BY_COUNT, Unfusable, Watch
from treefold._ir.signature import Batch, Signature
from treefold._ir.tape import Tape
from treefold._plan.layout import Layout
from treefold._plan.plan import Column
from treefold._plan.planner import make_plan
from treefold._run.buffers import Buffers
from treefold._state.dry_run import dry_run, plain_saving
from treefold._torch.compare import close
from treefold._torch.host import HOST
from treefold._torch.random_state import RandomState

Operation = Callable[[Batch], Any]
_MANY = 1009  # rows


class BadSample(Exception):
    """The operation itself raises for these arguments."""


def vet(function: Operation, sample: Batch, signature: Signature, is_for_one: bool) -> Watch:
    """Watch an operation in several ways. Code that `is_for_one` example cannot count rows."""
    try:
        with dry_run(HOST):
            before = RandomState.capture(HOST)
            function(sample)  # which fills any cache that it has
            after = RandomState.capture(HOST)
    except Exception as error:
        raise BadSample from error
    if (before.python, before.numpy) != (after.python, after.numpy):
        raise Unfusable("it draws random numbers from Python or NumPy")
    watch = _watch(function, sample)
    if not all(torch.equal(x.nan_to_num(), old.nan_to_num()) for x, old in watch.before):
        raise Unfusable("it changes a buffer")
    again = _watch(function, sample).weights
    if not is_for_one and [*map(id, watch.weights)] != [*map(id, again)]:
        raise Unfusable("it makes a tensor by torch.from_numpy, torch.Tensor or TorchScript")
    with torch.no_grad():
        made = _watch(function, sample).made()
    if any(x() is not None for x in made):
        raise Unfusable("it keeps a tensor for later")
    slots = zip(signature.arguments, sample.tensors, strict=True)
    empty = Batch(
        2, [x if n < 0 else x[:0] for (_, n), x in slots], [0 * x for x in sample.offsets]
    )
    others = [sample.take(signature.arguments, [0] * n) for n in (1, 3, 4)]
    if sum(x.numel() for x in sample.tensors) < _MANY:
        others.append(sample.take(signature.arguments, [0] * _MANY))
    if not is_for_one:
        runs = [watch.calls, *[_watch(function, other).calls for other in (*others, empty)]]
        if len({tuple(call[0] for call in calls) for calls in runs}) > 1:
            raise Unfusable(BY_COUNT)
        # A number may grow with the rows, as a shape does, which the traces then look into.
        if any(1 < len(set(same)) < len(same) for same in zip(*runs[:-1], strict=True)):
            raise Unfusable(BY_COUNT)
    return watch


def _watch(function: Operation, sample: Batch) -> Watch:
    learns = torch.is_grad_enabled()  # as in the trace
    tensors = [x.detach().requires_grad_(learns and x.is_floating_point()) for x in sample.tensors]
    sample = sample._replace(tensors=tensors)
    watch = Watch([*sample.tensors, *sample.offsets])
    with plain_saving(), watch:
        results = function(sample)
    watch.finish(results)
    return watch


def require_agreement(program: Program, signature: Signature, weights: Sequence[Tensor]) -> None:
    """The compiled code must give what the operation gave while it was traced."""
    (batch, expected), tape, layout, buffers = program.sample, Tape(), Layout(True), Buffers(HOST)
    firsts = [tape.add_constant(len(x)) for x in batch.tensors]
    edges = [*[x.tolist() for x in batch.offsets], list(range(batch.rows + 1))]
    for row in range(batch.rows):
        spans = [range(*own[row : row + 2]) for own in edges]
        slots = zip(firsts, signature.arguments, strict=True)
        operands = [first + member for first, slot in slots for member in spans[slot.list_index]]
        made = sum(len(spans[slot.list_index]) for slot in signature.results)
        tape.add_call(0, row, operands, [*map(len, spans[:-1])], made)
    for first, (type, _), x in zip(firsts, signature.arguments, batch.tensors, strict=True):
        buffers.add(
            [Column(layout.add_constants(type, first + np.arange(len(x))), type, None)], [x]
        )
    layout.is_data[:] = 1  # or a call with only empty lists would get a step of its own
    plan = make_plan(layout, [signature], tape.calls(), (), all_needed=True)
    buffers.begin(plan, torch.from_numpy(plan.indices))
    bound, drawn = (
        {plan.steps[0].kind: bind(program, weights, False)},
        [x[3] for x in program.stages.drawn],
    )
    ran = Walk(plan, range(1), bound).forward(bound, buffers, drawn)
    found = map(buffers.look_at, plan.steps[0].results)
    if not (ran and all(map(partial(close, through=weights), found, expected))):
        raise Unfusable("its compiled code gives other values than it does")
