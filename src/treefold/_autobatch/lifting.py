"""Batch a torch call that was written for one example, with no rule for any one function.

Each way is tried against the real call, in values and gradients, and again with ties: `vmap`, then
`vmap` over the parts of the ATen operator. If neither agrees, the calls of a step run one at a
time. A call whose result types depend on its numbers cannot be recorded at all, and runs at once.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treefold._autobatch.callee import (
    AT_ONCE,
    SINGLY,
    VMAP,
    WHOLE,
    Callee,
    ChangedOutcome,
    OperationSignature,
    Outcome,
    viewed,
)
from treefold._autobatch.constants import type_of
from treefold._autobatch.spec import Spec, Whole, build, map_spec, wholes
from treefold._autobatch.structure import leaves, split_any
from treefold._engine.compare import close, gradients_of, uneven
from treefold._engine.internals import strict_vmap, version, vmap, without_function_modes
from treefold._engine.mode import Mode, current_mode
from treefold._engine.rehearsal import RandomState
from treefold._engine.signature import Batch


class TorchSignature(OperationSignature):
    def _compute(self, batch: Batch) -> Sequence[Tensor]:
        results = _batched(self.callee.function, self.spec, self.outcome, self.call_mode, batch)
        for x, type in zip(results, self.types, strict=True):
            if x.shape[1:] != type.shape or x.dtype != type.dtype:
                raise ChangedOutcome(f"a call gave {type_of(x[0])} where it had given {type}")
        return results


def signature_for(callee: Callee, *details: Any) -> OperationSignature:
    return (TorchSignature if callee.lifted else OperationSignature)(callee, *details)


def _batched(
    function: Callable[..., Any], spec: Spec, outcome: Outcome, mode: Mode, batch: Batch
) -> list[Tensor]:
    if outcome.method not in (VMAP, SINGLY):
        function = partial(_in_parts, getattr(_operator(function), outcome.method))
    one = partial(_one, function, spec, outcome, mode)
    tensors = [x.contiguous() for x in batch.tensors]  # as in the trial, so that `view` works
    if outcome.method != SINGLY:
        return vmap(one, tensors)
    results = [one(list(row)) for row in zip(*tensors, strict=True)]
    return [torch.stack(column) for column in zip(*results, strict=True)]


def _in_parts(operator: Any, *args: Any, **kwargs: Any) -> Any:
    with without_function_modes():  # one would call the whole operator again
        return operator.decompose(*args, **kwargs)


def _one(
    function: Callable[..., Any], spec: Spec, outcome: Outcome, mode: Mode, tensors: list[Tensor]
) -> list[Tensor]:
    """One call's results, then the new values of the arguments that it writes to."""
    if not outcome.overwrites:
        return _tensors(_call(function, spec, tensors))
    for slot in outcome.overwrites:
        tensors[slot] = tensors[slot].clone()
    with mode.entered():
        result = _call(function, spec, tensors)
    return _tensors(None if outcome.same else result) + [tensors[i] for i in outcome.overwrites]


def _call(function: Callable[..., Any], spec: Spec, tensors: Sequence[Tensor]) -> Any:
    kwargs, *args = build(spec, iter(tensors))
    return function(*args, **kwargs)


def _tensors(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    return [x for x in leaves(result) if isinstance(x, Tensor)]


def _operator(function: Callable[..., Any]) -> Any:
    return getattr(torch.ops.aten, getattr(function, "__name__", ""), None)


def _describe(result: Any) -> Spec:
    if isinstance(result, Tensor):
        return type_of(result)
    if parts := split_any(result):
        return parts[0], *map(_describe, parts[1])
    return Whole(result)


class _Trial:
    """Copies of one call's tensors, so that trying it changes nothing and fires no hook."""

    def __init__(self, spec: Spec, rows: Sequence[Tensor], device: str | None = None) -> None:
        def copy(x: Tensor) -> Tensor:
            return x.detach().to(device, copy=True).requires_grad_(x.requires_grad)

        def copy_whole(part: Spec) -> Spec:
            is_tensor = type(part) is Whole and isinstance(part.value, Tensor)
            return Whole(copy(part.value)) if is_tensor else part

        self.spec, self.leaves = map_spec(copy_whole, spec), list(map(copy, rows))
        self.rows = [x.clone() for x in self.leaves]  # which may be written to
        self.wholes = _tensors(wholes(self.spec))


def examine(
    function: Callable[..., Any], spec: Spec, rows: Sequence[Tensor], device: torch.device
) -> Outcome:
    """Find what a call does and how to batch it. `rows` are its stacked arguments."""
    if not rows or any(isinstance(x, torch.Generator) for x in wholes(spec)):
        return Outcome(None, method=AT_ONCE)
    trial, random_state = _Trial(spec, rows), RandomState.capture(device)
    kwargs, *args = build(trial.spec, iter(trial.rows))
    before = list(map(version, trial.rows + trial.wholes))
    result = function(*args, **kwargs)
    random = RandomState.capture(device) != random_state

    if list(map(type_of, trial.rows)) != list(map(type_of, rows)):
        raise RuntimeError(
            "the shape of a pending value cannot change in place. Assign the result of the same "
            "call without its underscore, as in x = x.unsqueeze(0)."
        )
    written = [version(x) != n for x, n in zip(trial.rows + trial.wholes, before, strict=True)]
    overwrites = tuple(i for i in range(len(rows)) if written[i])
    originals = _tensors(wholes(spec))
    for x, original, counted in zip(trial.wholes, originals, written[len(rows) :], strict=True):
        if counted or _differs(x, original):  # BatchNorm's statistics keep no count
            is_target = any(x is y for y in _tensors([args[:1], kwargs.get("out")]))
            return Outcome(None, (WHOLE,) * is_target, method=AT_ONCE)

    same = bool(args) and isinstance(result, Tensor) and result is args[0]
    results = None if same and overwrites else result
    tensors = _tensors(results)
    views = viewed(tensors, trial.rows, trial.wholes)
    outcome = Outcome(_describe(results), overwrites, views, same, AT_ONCE)
    if not all(x.layout == torch.strided and x.device == rows[0].device for x in tensors):
        return outcome
    if expected := tensors + [trial.rows[slot] for slot in overwrites]:
        trials = [(trial, expected)]
        if torch.is_grad_enabled() and not random:
            with suppress(Exception):  # equal numbers may be no valid input
                trials.append(_with_ties(function, spec, rows, outcome))
        for method in (
            [] if _couples_rows(function, args, kwargs, trial) else _methods(function, random)
        ):
            batched = outcome._replace(method=method)
            with suppress(Exception), strict_vmap():
                if all(_agrees(function, batched, *case, random) for case in trials):
                    return batched
    with suppress(Exception):  # without numbers, only a call whose types are fixed can run
        blank = _Trial(spec, rows, "meta")
        if _describe(_call(function, blank.spec, blank.rows)) == _describe(result):
            return outcome._replace(method=SINGLY)
    return outcome


def _differs(x: Tensor, original: Tensor) -> bool:
    comparable = x.layout == torch.strided and not x.is_meta
    return comparable and not torch.allclose(x, original, rtol=0, atol=0, equal_nan=True)


def _with_ties(
    function: Callable[..., Any], spec: Spec, rows: Sequence[Tensor], outcome: Outcome
) -> tuple[_Trial, list[Tensor]]:
    """A trial on equal numbers, and its results: `vmap` shares the gradient of `max` otherwise."""
    trial = _Trial(spec, [x * 0 + 0.5 if x.is_floating_point() else x for x in rows])
    return trial, _one(function, trial.spec, outcome, current_mode(), trial.rows)


def _couples_rows(function: Any, args: list[Any], kwargs: dict[str, Any], trial: _Trial) -> bool:
    """`vmap` makes one lookup of many, which a trial notices only for some indices."""
    if function not in (F.embedding, torch.embedding):
        return False
    table = args[function is F.embedding]
    by_frequency = kwargs.get("scale_grad_by_freq") or args[3:4] == [True]
    return bool(by_frequency) or any(table is x for x in trial.rows)


def _methods(function: Callable[..., Any], random: bool) -> Iterator[str]:
    yield VMAP
    if not random:  # draws cannot be compared, and the parts of `nn.GRU` leave out its dropout
        yield from getattr(_operator(function), "overloads", list)()


def _agrees(
    function: Callable[..., Any],
    outcome: Outcome,
    trial: _Trial,
    expected: list[Tensor],
    random: bool,
) -> bool:
    """Whether a batch of two copies of the call gives two copies of its results and gradients."""
    mode = current_mode()
    with mode._replace(grad=True).entered():
        expected = [torch.stack([x, x]) for x in expected]
        batch = Batch(2, [torch.stack([x, x]) for x in trial.leaves])
    actual = _batched(function, trial.spec, outcome, mode, batch)
    if list(map(type_of, actual)) != list(map(type_of, expected)):
        return False
    if random:
        return True
    inputs = trial.leaves + trial.wholes if mode.grad else []
    gradients = [gradients_of(results, inputs, uneven) for results in (actual, expected)]
    near = partial(close, through=[*expected, *inputs])
    return all(map(near, actual, expected)) and all(map(near, *gradients))
