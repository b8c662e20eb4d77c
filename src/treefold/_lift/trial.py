"""Find out by trial what a torch call does and how to batch it, with no rule for any one function.

Each way in `vectorise` is tried against the real call, in values and gradients, and again with
ties. If none agrees, the calls of a step run one at a time. A call whose result types depend on
its numbers cannot be recorded at all, and runs at once.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treefold._ir.outcome import AT_ONCE, SINGLY, STATIC, VMAP, Outcome, find_views
from treefold._ir.signature import Batch, RowType, Slot
from treefold._ir.structure import (
    Static,
    Structure,
    build,
    call_with,
    map_statics,
    statics,
    structure_of,
)
from treefold._lift.vectorise import aten_operator, run_batched, run_one, tensors_in
from treefold._torch.compare import close, gradients_of, uneven
from treefold._torch.internals import strict_vmap, version
from treefold._torch.mode import current_mode
from treefold._torch.random_state import RandomState


def _describe(result: Any, dtype: torch.dtype | None = None) -> Structure:
    def leaf(x: Any) -> Structure:
        return Slot(RowType(x.shape, dtype or x.dtype)) if isinstance(x, Tensor) else Static(x)

    return structure_of(result, leaf)


def _copy(x: Tensor, device: str | None) -> Tensor:
    return x.detach().to(device, copy=True).requires_grad_(x.requires_grad)


def with_copies(structure: Structure, device: str | None = None) -> Structure:
    """A call's structure with copies of the tensors that calls share."""
    return map_statics(lambda x: _copy(x, device) if isinstance(x, Tensor) else x, structure)


class _Trial:
    """Copies of one call's tensors, so that trying it changes nothing and fires no hook."""

    def __init__(
        self, structure: Structure, rows: Sequence[Tensor], device: str | None = None
    ) -> None:
        self.structure = with_copies(structure, device)
        self.leaves = [_copy(x, device) for x in rows]
        self.rows = [x.clone() for x in self.leaves]  # which may be written to
        self.statics = tensors_in(statics(self.structure))


def examine(
    function: Callable[..., Any],
    structure: Structure,
    rows: Sequence[Tensor],
    device: torch.device,
    only_vmap: bool = False,
) -> Outcome:
    """Find what a call does and how to batch it. `rows` are its stacked arguments.

    With `only_vmap`, the method is `VMAP` or else `AT_ONCE`.
    """
    if not rows or any(isinstance(x, torch.Generator) for x in statics(structure)):
        return Outcome(Static(None), method=AT_ONCE)
    trial, random_state = _Trial(structure, rows), RandomState.capture(device)
    kwargs, *args = build(trial.structure, iter(trial.rows))
    before = list(map(version, trial.rows + trial.statics))
    result = function(*args, **kwargs)
    random = RandomState.capture(device) != random_state

    if list(map(RowType.of, trial.rows)) != list(map(RowType.of, rows)):
        raise RuntimeError(
            "the shape of a pending value cannot change in place. Assign the result of the same "
            "call without its underscore, as in x = x.unsqueeze(0)."
        )
    written = [version(x) != n for x, n in zip(trial.rows + trial.statics, before, strict=True)]
    overwrites = tuple(i for i in range(len(rows)) if written[i])
    originals = tensors_in(statics(structure))
    for x, original, counted in zip(trial.statics, originals, written[len(rows) :], strict=True):
        if counted or _differs(x, original):  # BatchNorm's statistics keep no count
            is_target = any(x is y for y in tensors_in([args[:1], kwargs.get("out")]))
            return Outcome(Static(None), (STATIC,) * is_target, method=AT_ONCE)

    same = bool(args) and isinstance(result, Tensor) and result is args[0]
    results = None if same and overwrites else result
    tensors = tensors_in(results)
    views = find_views(tensors, trial.rows, trial.statics)
    outcome = Outcome(_describe(results), overwrites, views, same, AT_ONCE)
    if not all(x.layout == torch.strided and x.device == rows[0].device for x in tensors):
        return outcome
    if expected := tensors + [trial.rows[slot] for slot in overwrites]:
        trials = [(trial, expected)]
        if torch.is_grad_enabled() and not random:
            with suppress(Exception):  # equal numbers may be no valid input
                trials.append(_with_ties(function, structure, rows, outcome))
        for method in (
            []
            if _couples_rows(function, args, kwargs, trial)
            else _methods(function, random or only_vmap)
        ):
            batched = outcome._replace(method=method)
            with suppress(Exception), strict_vmap():
                if all(_agrees(function, batched, *case, random) for case in trials):
                    return batched
    if only_vmap:
        return outcome
    with suppress(Exception):  # without numbers, only a call whose types are fixed can run
        blank = _Trial(structure, rows, "meta")
        found = call_with(function, blank.structure, blank.rows)
        # Autocast passes over the meta device, so only the shapes can be compared.
        if _describe(found, torch.bool) == _describe(result, torch.bool):
            return outcome._replace(method=SINGLY)
    return outcome


def _differs(x: Tensor, original: Tensor) -> bool:
    comparable = x.layout == torch.strided and not x.is_meta
    return comparable and not torch.allclose(x, original, rtol=0, atol=0, equal_nan=True)


def _with_ties(
    function: Callable[..., Any], structure: Structure, rows: Sequence[Tensor], outcome: Outcome
) -> tuple[_Trial, list[Tensor]]:
    """A trial on equal numbers, and its results: `vmap` shares the gradient of `max` otherwise."""
    trial = _Trial(structure, [x * 0 + 0.5 if x.is_floating_point() else x for x in rows])
    return trial, run_one(function, trial.structure, outcome, current_mode(), trial.rows)


def _couples_rows(function: Any, args: list[Any], kwargs: dict[str, Any], trial: _Trial) -> bool:
    """`vmap` makes one lookup of many, which a trial notices only for some indices."""
    if "as_strided" in getattr(function, "__name__", ""):  # it would count from the batch's start
        return True
    if function not in (F.embedding, torch.embedding):
        return False
    table = args[function is F.embedding]
    by_frequency = kwargs.get("scale_grad_by_freq") or args[3:4] == [True]
    return bool(by_frequency) or any(table is x for x in trial.rows)


def _methods(function: Callable[..., Any], whole: bool) -> Iterator[str]:
    """A random call stays `whole`: draws cannot be compared, and a GRU's parts lack its dropout."""
    yield VMAP
    if not whole:
        yield from getattr(aten_operator(function), "overloads", list)()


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
    actual = run_batched(function, trial.structure, outcome, mode, batch)
    if list(map(RowType.of, actual)) != list(map(RowType.of, expected)):
        return False
    if random:
        return True
    inputs = trial.leaves + trial.statics if mode.grad else []
    gradients = [gradients_of(results, inputs, uneven) for results in (actual, expected)]
    near = partial(close, through=list({x.dtype: x for x in (*expected, *inputs)}.values()))
    return all(map(near, actual, expected)) and all(map(near, *gradients))
