"""Go between a list of like tensors and one tensor that has them as its rows, at any length.

These serve `td.ragged`, and `stack`, `cat` and `unbind` of more than a few tensors.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from treefold._ir.outcome import Outcome
from treefold._ir.rows import Slot
from treefold._ir.signature import Batch
from treefold._ir.structure import Structure, slots, statics
from treefold._ops.builtin import Builtin
from treefold._ops.kind import Recorded
from treefold._ragged.jagged import Jagged, as_jagged
from treefold._ragged.sizes import Shapes


class Regroup(Builtin):
    def __init__(self, name: str, stacks: bool, is_torch_call: bool = False) -> None:
        super().__init__(name, is_torch_call)
        self.stacks = stacks

    def outcome(self, arguments: Structure) -> Outcome:
        """Stacking takes a list and its length. The other way takes the tensor last."""
        given = slots(arguments)
        type = given[-1].type
        if self.stacks:
            return Outcome(Slot(type.sized((*statics(arguments), *type.shape))))
        return Outcome(Slot(type.sized(type.shape[1:]), 0), views=((len(given) - 1, (0,)),))

    def run(self, signature: Recorded, batch: Batch) -> Sequence[Tensor | Jagged]:
        x, (type, list_index) = as_jagged(batch.tensors[-1]), slots(signature.outcome.results)[0]
        lengths = x.shapes.matrix()[:, 0] if list_index >= 0 else np.ones(batch.rows, np.int64)
        if batch.sizes is None or not lengths.any():
            return [x.flat().view(lengths.sum(), *type.shape)]
        shapes = batch.sizes[:, batch.sizes.shape[1] - len(type.shape) :].repeat(lengths, axis=0)
        return [Jagged.from_flat(Shapes.of(shapes, x.device), x.flat())]


RAGGED, RAGGED_ROWS = Regroup("td.ragged", True), Regroup("td.ragged rows", False)
STACK, UNBIND = Regroup("torch.stack", True, True), Regroup("torch.unbind", False, True)
