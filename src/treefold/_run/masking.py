"""Keep calls that turn out to reach no output from spoiling gradients.

A step that runs for the sake of a read value cannot know which of its calls the results will need.
Backward gives the others a zero gradient, and zero times an infinite derivative is NaN. So once the
outputs are known, what those calls send to their arguments is masked.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from treefold._ir.arrays import Bools, Ints
from treefold._ir.jagged import Jagged
from treefold._ir.signature import Batch, Signature, Slot
from treefold._ir.sizes import on_device
from treefold._plan.plan import Step
from treefold._torch.devices import numbers_of


class _EarlyStep(NamedTuple):
    calls: Ints
    slots: tuple[Slot, ...]
    batch: Batch


class EarlySteps:
    """The differentiable steps that ran before the outputs were known."""

    def __init__(self) -> None:
        self._steps: list[_EarlyStep] = []
        self._walks: list[tuple[Ints, Any]] = []

    def __bool__(self) -> bool:
        return bool(self._steps or self._walks)

    def add(self, calls: Ints, signature: Signature, step: Step, batch: Batch) -> Batch:
        """Note a step, and return its arguments as tensors that have no other reader."""
        pairs = zip([read for read in step.reads for _ in read.sizes], batch.tensors, strict=True)
        batch = batch._replace(
            tensors=[_alias(x) if read.whole or read.pieces else x for read, x in pairs]
        )
        if any(x.requires_grad for x in batch.tensors):
            self._steps.append(_EarlyStep(calls, signature.arguments, batch))
        return batch

    def add_walk(self, calls: Ints, walk: Any) -> None:
        """Note fused steps, which mask by themselves once they are told what is `discarded`."""
        self._walks.append((calls, walk))

    def mask(self, discarded: Bools) -> None:
        while self._walks:
            calls, walk = self._walks.pop()
            walk.discarded = discarded[calls]
        steps, self._steps = self._steps, []
        for calls, slots, batch in steps:
            if not (chosen := discarded[calls]).any():
                continue
            for (_, list_index), x in zip(slots, batch.tensors, strict=True):
                if x.requires_grad:
                    offsets = batch.offsets[list_index] if list_index >= 0 else None
                    x, owners = (
                        (x.rows, x.shapes.packing.owners) if type(x) is Jagged else (x, None)
                    )
                    x.register_hook(partial(_masked, chosen, offsets, owners))


def _alias(x: Tensor | Jagged) -> Tensor | Jagged:
    if isinstance(x, Tensor):
        return x[:]
    return Jagged(x.shapes, x.rows[:])  # so that its other form is made from this


def _masked(
    chosen: Bools, offsets: Tensor | None, owners: Tensor | None, gradient: Tensor | None
) -> Tensor | None:
    if gradient is None:
        return None
    if offsets is not None:
        chosen = chosen.repeat(np.diff(numbers_of(offsets)))
    rows = on_device(chosen, gradient.device)
    rows = rows if owners is None else rows[owners]
    return gradient.masked_fill(rows.view(len(rows), *[1] * (gradient.dim() - 1)), 0)
