"""Check that an opaque operation may be compiled, and that a compiled program is right.

The probe makes no check here needless: a weave skips it, and `mixes_rows` allows effects.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from treefold._compile.call_log import CallLog
from treefold._compile.errors import BY_COUNT, BadSample, Unfusable
from treefold._compile.operator_log import BatchFunction
from treefold._compile.program import Program
from treefold._compile.walk import Walk, bind
from treefold._device.random_state import RandomState
from treefold._device.transfers import HOST
from treefold._ir.signature import Batch, Signature
from treefold._ir.tape import Tape
from treefold._plan.layout import Layout
from treefold._plan.plan import Column
from treefold._plan.planner import make_plan
from treefold._run.buffers import Buffers, read_again
from treefold._state.dry_run import dry_run, plain_saving
from treefold._torch.compare import close, gradients_of, uneven

_MANY = 1009  # rows


def run_sample(function: BatchFunction, sample: Batch) -> bool:
    """Run the sample, or raise `BadSample`. Tell whether Python or NumPy drew random numbers."""
    try:
        with dry_run(HOST):
            before = RandomState.capture(HOST)
            function(sample)
            after = RandomState.capture(HOST)
    except Exception as error:
        raise BadSample from error
    return (before.python, before.numpy) != (after.python, after.numpy)


def vet(function: BatchFunction, sample: Batch, signature: Signature) -> CallLog:
    """Return a log of an operation's torch calls, unless it does something that the log misses."""
    if run_sample(function, sample):  # which also fills any cache that it has
        raise Unfusable("it draws random numbers from Python or NumPy")
    log = _logged(function, sample)
    if not all(torch.equal(x.nan_to_num(), old.nan_to_num()) for x, old in log.before):
        raise Unfusable("it changes a buffer")
    if [*map(id, log.weights)] != [*map(id, _logged(function, sample).weights)]:
        raise Unfusable("it makes a tensor by torch.from_numpy, torch.Tensor or TorchScript")
    with torch.no_grad():
        made = _logged(function, sample).made()
    if any(x() is not None for x in made):
        raise Unfusable("it keeps a tensor for later")
    slots = zip(signature.arguments, sample.tensors, strict=True)
    tensors = [x if n < 0 else x[:0] for (_, n), x in slots]
    empty = Batch(2, tensors, [0 * x for x in sample.offsets])
    others = [sample.take(signature.arguments, [0] * n) for n in (1, 3, 4)]
    if sum(x.numel() for x in sample.tensors) < _MANY:
        others.append(sample.take(signature.arguments, [0] * _MANY))
    runs = [log.calls, *[_logged(function, other).calls for other in (*others, empty)]]
    if len({tuple(call[0] for call in calls) for calls in runs}) > 1:
        raise Unfusable(BY_COUNT)
    # A number may grow with the rows, as a shape does, which the lowering then looks into.
    if any(1 < len(set(same)) < len(same) for same in zip(*runs[:-1], strict=True)):
        raise Unfusable(BY_COUNT)
    return log


def _logged(function: BatchFunction, sample: Batch) -> CallLog:
    learns = torch.is_grad_enabled()  # as in the operator log
    tensors = [x.detach().requires_grad_(learns and x.is_floating_point()) for x in sample.tensors]
    log = CallLog([*tensors, *sample.offsets])
    with plain_saving(), log:
        results = function(sample._replace(tensors=tensors))
    log.finish(results)
    return log


def require_agreement(program: Program, signature: Signature, weights: Sequence[Tensor]) -> None:
    """Refuse compiled code that does not give the values and the gradients of its sample."""
    learns = bool(program.gradients)
    own = [x.detach().requires_grad_(x.requires_grad) for x in weights]
    (batch, expected), tape, layout, buffers = program.sample, Tape(), Layout(True), Buffers(HOST)
    firsts = [tape.add_constant(len(x)) for x in batch.tensors]
    edges = [*[x.tolist() for x in batch.offsets], list(range(batch.rows + 1))]
    for row in range(batch.rows):
        spans = [range(*own[row : row + 2]) for own in edges]
        slots = zip(firsts, signature.arguments, strict=True)
        operands = [first + member for first, slot in slots for member in spans[slot.list_index]]
        made = sum(len(spans[slot.list_index]) for slot in signature.results)
        tape.add_call(0, row, operands, [*map(len, spans[:-1])], made)
    given = [x.detach().requires_grad_(learns and x.is_floating_point()) for x in batch.tensors]
    for first, (type, _), x in zip(firsts, signature.arguments, given, strict=True):
        number = layout.add_constants(type, first + np.arange(len(x)))
        buffers.add([Column(number, type, None)], [x])
    layout.is_data[:] = 1  # or a call with only empty lists would get a step of its own
    plan = make_plan(layout, [signature], tape.calls(), (), all_needed=True)
    buffers.begin(plan, torch.from_numpy(plan.indices))
    bound, columns = {plan.steps[0].step_type: bind(program, own, learns)}, plan.steps[0].results
    drawn = [x.sample for x in program.stages.drawn]
    if Walk(plan, range(1), bound, dict.fromkeys(bound, signature)).forward(bound, buffers, drawn):
        stored = {x.type: buffers.of(x.type) for x in columns}
        found = read_again(
            stored, buffers.gradients, columns, buffers.tokens(x.number for x in columns)
        )
        found = [
            x if buffers.tracks([y.number]) else x.detach()
            for x, y in zip(found, columns, strict=True)
        ]
        found += gradients_of(found, [*own, *given], uneven) if learns else ()
        if all(map(partial(close, through=weights), found, [*expected, *program.gradients])):
            return
    raise Unfusable("its compiled code gives other values or gradients than it does")
