"""Run a torch call that was written for one example on a batch of them, in a way that is given.

The ways are `vmap`, `vmap` over the parts of the ATen operator, and one row at a time.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from treefold._ir.containers import leaves
from treefold._ir.outcome import SINGLY, VMAP, Outcome
from treefold._ir.signature import Batch
from treefold._ir.structure import Structure, call_with
from treefold._torch.calls import Func, Operator
from treefold._torch.facts import facts
from treefold._torch.indexing import indexing_under_vmap
from treefold._torch.internals import vmap, without_function_modes
from treefold._torch.mode import Mode


def run_batched(
    function: Func, arguments: Structure, outcome: Outcome, mode: Mode, batch: Batch
) -> list[Tensor]:
    """Run a batch of calls. Return their results, then the arguments that they have written to."""
    if batch.rows == 1 and batch.tensors and outcome.method != SINGLY:
        rows = [x.squeeze(0).contiguous() for x in batch.tensors]
        return [x.unsqueeze(0) for x in run_one(function, arguments, outcome, mode, rows)]
    if outcome.method not in (VMAP, SINGLY):
        function = partial(_in_parts, getattr(aten_operator(function), outcome.method))
    elif outcome.method == VMAP:
        function = indexing_under_vmap(function)
    one = partial(run_one, function, arguments, outcome, mode)
    tensors = [x.contiguous() for x in batch.tensors]  # as in the trial, so that `view` works
    if outcome.method != SINGLY:
        return vmap(one, tensors)
    rows = [[row.clone() for row in x.unbind()] for x in tensors]  # each with memory of its own
    results = [one([x[row] for x in rows]) for row in range(batch.rows)]
    if facts(function).takes_strides:  # and so must its gradient have
        results = [[x * 1 if x.is_floating_point() else x for x in own] for own in results]
    return [torch.stack(column) for column in zip(*results, strict=True)]


def run_one(
    function: Func, arguments: Structure, outcome: Outcome, mode: Mode, tensors: list[Tensor]
) -> list[Tensor]:
    """Run one call, and return what `run_batched` does. If the call writes, it runs in `mode`."""
    if not outcome.overwrites:
        return tensors_in(call_with(function, arguments, tensors))
    for slot in outcome.overwrites:
        tensors[slot] = tensors[slot].clone()
    with mode.entered():
        result = call_with(function, arguments, tensors)
    return tensors_in(None if outcome.same else result) + [tensors[i] for i in outcome.overwrites]


def tensors_in(result: object) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    return [x for x in leaves(result) if isinstance(x, Tensor)]


def aten_operator(function: Func) -> Any:
    return getattr(torch.ops.aten, getattr(function, "__name__", ""), None)


def _in_parts(operator: Operator, *args: object, **kwargs: object) -> object:
    with without_function_modes():  # one would call the whole operator again
        return operator.decompose(*args, **kwargs)
