"""Learn an operation's `Outcome` by a dry run on one call.

A probe uses the call's real arguments, since filler values break real cells. Those are computed on
the side and thrown away, so the first batch has the same steps and random draws as any later one.
Only code for one example, whose trace does not depend on numbers, tries filler first.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from treefold._ir.arrays import bounds
from treefold._ir.outcome import Outcome, find_views
from treefold._ir.signature import Batch, RowType, Slot, first_positions
from treefold._ir.structure import Structure, slots
from treefold._ir.tape import Tape
from treefold._ops.families import filler
from treefold._ops.signature import call
from treefold._ops.target import Target
from treefold._run.blame import name_operation
from treefold._torch.dry_run import dry_run
from treefold._torch.internals import version
from treefold._torch.mode import TRAINING, Mode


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
    ) -> tuple[Outcome, Iterable[nn.Module]]:
        """The outcome, and the modules that had a part in it. `compute` the operands first."""
        with dry_run(self._device, _owner(target)) as seen, _counting(mode).entered():
            batch = self._twice(slots(structure), operands, lengths)
            versions = list(map(version, batch.tensors))
            results, tensors = call(target, structure, batch)
        self.initialised_weights |= bool(seen.lazy)
        overwrites = tuple(i for i, x in enumerate(batch.tensors) if version(x) != versions[i])
        views = find_views(tensors, batch.tensors, [])
        return Outcome(results, overwrites, views), seen.modules.values()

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
        with dry_run(self._device) as seen:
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
    offsets = [torch.from_numpy(bounds([length] * times)).to(device) for length in lengths]
    return Batch(times, tensors, offsets)


def _cut_off(x: Tensor) -> Tensor:
    """Out of the real graph, but still differentiable: an operation may take its own gradients."""
    return x.detach().requires_grad_(x.requires_grad)


def _counting(mode: Mode) -> Mode:
    """Inference mode keeps no versions, and lazy weights made in it could never be trained."""
    return mode._replace(inference=False)


def _owner(target: Target) -> list[nn.Module]:
    owner = getattr(target.function, "__self__", target.function)
    return [owner] if isinstance(owner, nn.Module) else []
