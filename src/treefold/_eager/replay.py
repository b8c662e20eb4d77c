"""Make a recorded torch call on made-up tensors, to learn what it would do in a loop."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from treefold._ir.structure import call_with
from treefold._ops.context import INSIDE_OPERATION
from treefold._ops.kind import Recorded
from treefold._record.thread_state import Outside
from treefold._state.dry_run import dry_run
from treefold._torch.mode import TRAINING
from treefold._trace.vectorise import tensors_in


class Rehearsal:
    def __init__(self, outside: Outside, device: torch.device) -> None:
        self._outside, self._device = outside, device

    @contextmanager
    def aside(self) -> Iterator[torch.device]:
        """A block in which nothing is recorded and draws are undone. It gives the home device."""
        outside = self._outside.entered(INSIDE_OPERATION)
        with outside, TRAINING.entered(), dry_run(self._device, swaps=False):
            yield self._device

    def call(self, signature: Recorded, rows: list[Tensor]) -> list[Tensor] | None:
        """Returns a tensor for each result slot, or None if the call refuses such numbers."""
        outcome = signature.outcome
        try:
            with signature.kind.mode._replace(inference=False).entered():
                result = call_with(signature.kind.target.function, signature.structure, rows)
        except (RuntimeError, ValueError, IndexError):
            return None
        made = [] if outcome.same and outcome.overwrites else tensors_in(result)
        return made + [rows[slot] for slot in outcome.overwrites]
