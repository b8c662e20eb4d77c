"""Go between a list of like tensors and one tensor that has them as its rows, at any length.

These serve `td.ragged`, and `stack`, `cat` and `unbind` of more than a few tensors.
"""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from treefold._ir.jagged import Jagged, as_jagged
from treefold._ir.outcome import Outcome
from treefold._ir.signature import Batch, RowType, Slot
from treefold._ir.sizes import Shapes
from treefold._ir.structure import Structure, slots, statics
from treefold._ops.signature import Recorded
from treefold._ops.target import Marked, Target
from treefold._torch.mode import Mode


class Regroup(Marked):
    """It is marked, so that a weave finds it by its name."""

    def __init__(self, name: str, stacks: bool) -> None:
        self.stacks = stacks
        self._mark(Target(self, name))  # type: ignore[arg-type]

    def outcome(self, arguments: Structure) -> Outcome:
        """Stacking takes a list and its length. The other way takes the tensor last."""
        given = slots(arguments)
        shape, dtype = given[-1].type.shape, given[-1].type.dtype
        if self.stacks:
            return Outcome(Slot(RowType((*statics(arguments), *shape), dtype)))
        return Outcome(Slot(RowType(shape[1:], dtype), 0), views=((len(given) - 1, (0,)),))


RAGGED, RAGGED_ROWS = Regroup("td.ragged", True), Regroup("td.ragged rows", False)
STACK, UNBIND = Regroup("torch.stack", True), Regroup("torch.unbind", False)


class RegroupSignature(Recorded):
    def __init__(self, target: Target, structure: Structure, outcome: Outcome, mode: Mode) -> None:
        super().__init__(slots(structure), slots(outcome.results), 1, mode)
        self.target, self.structure, self.outcome, self.call_mode = target, structure, outcome, mode
        self.is_torch_call = cast(object, target.function) in (STACK, UNBIND)
        types = [slot.type for slot in self.arguments + self.results]
        self.family = target, mode, *[type.pattern for type in types]
        self.sizes = tuple([size for type in types for size in type.shape])

    @property
    def name(self) -> str:
        return str(self.target.label)

    def run(self, batch: Batch) -> Sequence[Any]:
        x, (type, list_index) = as_jagged(batch.tensors[-1]), self.results[0]
        lengths = x.shapes.matrix()[:, 0] if list_index >= 0 else np.ones(batch.rows, np.int64)
        if batch.sizes is None or not lengths.any():
            return [x.flat().view(lengths.sum(), *type.shape)]
        shapes = batch.sizes[:, batch.sizes.shape[1] - len(type.shape) :].repeat(lengths, axis=0)
        return [Jagged.from_flat(Shapes.of(shapes, x.device), x.flat())]
