"""Learn an operation's `Outcome` by a dry run on one call.

A probe uses the call's real arguments, since filler values break real cells. Those are computed on
the side and thrown away, so the first batch has the same steps and random draws as any later one.
Only code for one example, whose trace does not depend on numbers, tries filler first.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treefold._ir.arrays import bounds
from treefold._ir.outcome import Outcome, find_views
from treefold._ir.signature import Batch, RowType, Slot, first_positions
from treefold._ir.sizes import on_device
from treefold._ir.structure import Structure, on_devices, slots
from treefold._ir.tape import Tape
from treefold._ops.context import context
from treefold._ops.families import filler
from treefold._ops.namespace import Namespace
from treefold._ops.signature import call
from treefold._ops.surroundings import Surroundings
from treefold._ops.target import Target
from treefold._run.blame import name_operation
from treefold._torch.compare import close
from treefold._torch.dry_run import dry_run
from treefold._torch.internals import version
from treefold._torch.mode import TRAINING, Mode
from treefold._torch.settings import is_affected

_BY_BATCH = {F.batch_norm, torch.batch_norm}  # which are known to mix rows, and allowed to


class Probed(NamedTuple):
    outcome: Outcome
    weights: list[tuple[weakref.ref[nn.Module], str]]
    """The parameters that the operation used."""
    has_settings: bool
    """Whether torch's settings choose any of its kernels."""

    def surroundings(self) -> Surroundings:
        weights = [(module, name) for ref, name in self.weights if (module := ref()) is not None]
        return Surroundings(weights, self.has_settings)


class Prober:
    """Probes the calls of one tape."""

    def __init__(
        self, tape: Tape, device: torch.device, known: Callable[[int], Tensor | None]
    ) -> None:
        """`known` gives the tensor of a value that needs no computing."""
        self._tape, self._device, self._known = tape, device, known
        self._samples: dict[int, Tensor] = {}
        self.initialised_weights = False

    def probe(
        self,
        target: Target,
        structure: Structure,
        mode: Mode,
        operands: Sequence[int],
        lengths: Sequence[int],
    ) -> tuple[Probed, Iterable[nn.Module]]:
        """What was found, and the modules that had a part in it. `compute` the operands first."""
        with dry_run(self._device, _owner(target), swaps=False) as seen, _counting(mode).entered():
            batch = self._twice(slots(structure), operands, lengths)
            versions = list(map(version, batch.tensors))
            results, tensors = call(target, structure, batch)
        self.initialised_weights |= bool(seen.lazy)
        overwrites = tuple(i for i, x in enumerate(batch.tensors) if version(x) != versions[i])
        devices = [None if x.device == self._device else x.device for x in tensors]
        results = on_devices(results, devices)
        outcome = Outcome(results, overwrites, find_views(tensors, batch.tensors, []))
        if context.checks_rows and not (seen.random or seen.lazy or seen.functions & _BY_BATCH):
            self._require_rows_apart(target, structure, mode, operands, lengths, tensors)
        modules = [*seen.modules.values()]
        modules += [x for top in Namespace(target.function).modules() for x in top.modules()]
        weights = [
            (weakref.ref(module), name)
            for module in dict.fromkeys(modules)
            for name, x in module._parameters.items()
            if x is not None and id(x) in seen.tensors
        ]
        return Probed(
            outcome, weights, any(map(is_affected, seen.functions))
        ), seen.modules.values()

    def _require_rows_apart(
        self,
        target: Target,
        structure: Structure,
        mode: Mode,
        operands: Sequence[int],
        lengths: Sequence[int],
        before: Sequence[Tensor],
    ) -> None:
        """Either call's results must stay as they were when the other's floats change."""

        def is_as_before(changed: int, scale: float) -> bool:
            batch = self._twice(slots(structure), operands, lengths)
            tensors = [
                _with_half_moved(x, changed, scale) if x.is_floating_point() else x
                for x in batch.tensors
            ]
            with dry_run(self._device, _owner(target), swaps=False), _counting(mode).entered():
                found = call(target, structure, batch._replace(tensors=tensors))[1]
            kept = [[x.detach().tensor_split(2)[1 - changed] for x in xs] for xs in (found, before)]
            return all(map(close, *kept))

        if not any(slot.type.dtype.is_floating_point for slot in slots(structure)):
            return
        try:
            differs = not (is_as_before(0, 0.5) and is_as_before(1, 0.5))
            mixes = differs and is_as_before(0, 0)  # or else it keeps state
        except Exception:  # it does not take those numbers
            return
        if mixes:
            raise RuntimeError(
                "an operation mixes rows: one call's result depends on the others in its step, "
                "which belong to other examples. Its arguments have the calls along their first "
                "axis, so reduce over other axes. Data of shape [1, width] arrives as "
                "[rows, 1, width], and would broadcast against [rows, width]."
            )

    def rows(self, types: Sequence[RowType], operands: Sequence[int], real: bool) -> list[Tensor]:
        """A call's operands. Unless `real`, those that need computing get filler instead."""
        if real:
            self.compute(operands)
            return [self._samples[value] for value in operands]
        found = map(self._known, operands)
        pairs = zip(types, found, strict=True)
        return [filler(type, self._device) if x is None else _cut_off(x) for type, x in pairs]

    def forget(self) -> None:
        """Values have been renumbered."""
        self._samples.clear()

    def compute(self, values: Sequence[int]) -> None:
        """Work out these values on the side, one call at a time."""
        tape, samples = self._tape, self._samples

        def is_known(value: int) -> bool:
            if value not in samples and (tensor := self._known(value)) is not None:
                samples[value] = _cut_off(tensor)
            return value in samples

        needed = tape.ancestors(values, is_known)
        if not needed:
            return
        with dry_run(self._device, swaps=False) as seen:
            for index in needed:
                number, _, first, operands, lengths = tape[index]
                signature: Any = tape.signatures[number]
                for module in _owner(signature.target):
                    seen.protect(module)
                try:
                    with _counting(signature.mode).entered():
                        results = signature.run(self._twice(signature.arguments, operands, lengths))
                except Exception as error:
                    name_operation(error, signature.name, signature.arguments)
                    raise
                with TRAINING.entered():
                    rows = [row for x in results for row in _cut_off(x)[: len(x) // 2]]
                samples.update(enumerate(rows, first))

    def _twice(
        self, slots: Sequence[Slot], operands: Sequence[int], lengths: Sequence[int]
    ) -> Batch:
        """A batch of one call, repeated: one row would hide a lost axis and upset BatchNorm."""
        rows = [self._samples[value] for value in operands]
        return repeated(2, slots, rows, lengths, self._device)


def repeated(
    times: int,
    slots: Sequence[Slot],
    rows: Sequence[Tensor],
    lengths: Sequence[int],
    device: torch.device,
) -> Batch:
    """A batch that holds copies of one call."""
    tensors = []
    edges = pairwise(first_positions(slots, lengths))
    for (type, list_index), (start, stop) in zip(slots, edges, strict=True):
        part = list(rows[start:stop]) * times
        if times == 1 and list_index < 0:
            tensors.append(part[0][None])  # a view, so that a write to it reaches the caller
        else:
            tensors.append(torch.stack(part) if part else type.empty(0, device))
    devices = {n: x.device for (_, n), x in zip(slots, tensors, strict=True)}
    offsets = [
        on_device(bounds([x] * times), devices.get(n, device)) for n, x in enumerate(lengths)
    ]
    return Batch(times, tensors, offsets)


def _with_half_moved(x: Tensor, half: int, scale: float) -> Tensor:
    halves = list(x.detach().tensor_split(2))
    halves[half] = halves[half] + scale * (0.5 - halves[half])
    return torch.cat(halves).requires_grad_(x.requires_grad).clone()


def _cut_off(x: Tensor) -> Tensor:
    """Out of the real graph, but still differentiable: an operation may take its own gradients."""
    return x.detach().requires_grad_(x.requires_grad)


def _counting(mode: Mode) -> Mode:
    """Inference mode keeps no versions, and lazy weights made in it could never be trained."""
    return mode._replace(inference=False)


def _owner(target: Target) -> list[nn.Module]:
    owner = getattr(target.function, "__self__", target.function)
    return [owner] if isinstance(owner, nn.Module) else []
