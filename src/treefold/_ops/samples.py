"""The arguments on which a call is probed: its real ones, or filler of their types.

Real ones are computed on the side and thrown away, so the first batch has the same steps and random
draws as any later one.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn

from treefold._ir.rows import RowType, Slot, first_positions
from treefold._ir.signature import Batch
from treefold._ir.tape import Lengths, Tape
from treefold._ops.kind import Recorded
from treefold._ops.target import Target
from treefold._ragged.arrays import bounds
from treefold._ragged.sizes import on_device
from treefold._run.blame import name_operation
from treefold._state.dry_run import dry_run
from treefold._torch.mode import TRAINING, Mode


class Samples:
    """Supplies sample arguments for the calls of one tape."""

    def __init__(
        self, tape: Tape, device: torch.device, known: Callable[[int], Tensor | None]
    ) -> None:
        """`known` gives the tensor of a value that needs no computing."""
        self._tape, self._device, self._known = tape, device, known
        self._samples: dict[int, Tensor] = {}

    def rows(self, types: Sequence[RowType], operands: Sequence[int], real: bool) -> list[Tensor]:
        """Return a call's operands. Unless `real`, those that need computing get filler."""
        if real:
            self.compute(operands)
            return [self._samples[value] for value in operands]
        found = map(self._known, operands)
        pairs = zip(types, found, strict=True)
        return [filler(type, self._device) if x is None else _cut_off(x) for type, x in pairs]

    def are_known(self, operands: Sequence[int]) -> bool:
        """Tell whether none of these values needs computing."""
        return all(self._known(value) is not None for value in operands)

    def forget(self) -> None:
        """Drop all samples, since the tape's values have been renumbered."""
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
                signature = cast(Recorded, tape.signatures[number])
                for module in owner_of(signature.kind.target):
                    seen.protect(module)
                try:
                    with counting(signature.mode).entered(), signature.kind.undone():
                        results = signature.run(self.twice(signature.arguments, operands, lengths))
                except Exception as error:
                    name_operation(error, signature.name, signature.arguments)
                    raise
                with TRAINING.entered():
                    rows = [row for x in results for row in _cut_off(x)[: len(x) // 2]]
                samples.update(enumerate(rows, first))

    def twice(
        self, slots: Sequence[Slot], operands: Sequence[int], lengths: Sequence[int]
    ) -> Batch:
        """Make a batch of one call twice: one row would hide a lost axis and upset BatchNorm."""
        rows = [self._samples[value] for value in operands]
        return repeated(2, slots, rows, lengths, self._device)


def repeated(
    times: int,
    slots: Sequence[Slot],
    rows: Sequence[Tensor],
    lengths: Lengths,
    device: torch.device,
) -> Batch:
    """Make a batch that holds copies of one call."""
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


def filler(type: RowType, device: torch.device) -> Tensor:
    """Make a tensor that most operators accept: floats between 0 and 1, or indices that are 0."""
    device = type.device or device
    if not (type.dtype.is_floating_point or type.dtype.is_complex):
        return torch.zeros(type.shape, dtype=type.dtype, device=device)
    generator = torch.Generator().manual_seed(0)
    numbers = torch.rand(type.shape, dtype=type.dtype, generator=generator, device="cpu")
    return numbers.to(device).requires_grad_()


def _cut_off(x: Tensor) -> Tensor:
    """Detach a tensor but keep it differentiable, since an operation may take its own gradients."""
    return x.detach().requires_grad_(x.requires_grad)


def counting(mode: Mode) -> Mode:
    """Turn inference mode off, since it counts no writes and makes lazy weights untrainable."""
    return mode._replace(inference=False)


def owner_of(target: Target) -> list[nn.Module]:
    """Return a list of the module that a function is, or is a method of, if there is one."""
    owner = getattr(target.function, "__self__", target.function)
    return [owner] if isinstance(owner, nn.Module) else []
