"""Copy values of any sizes to another device, as `x.to(device)` and `x.cpu()` do."""

from collections.abc import Sequence

from torch import Tensor

from treefold._device.transfers import moved
from treefold._ir.outcome import Outcome
from treefold._ir.rows import Slot
from treefold._ir.signature import Batch
from treefold._ir.structure import Structure, slots, statics
from treefold._ops.builtin import Builtin
from treefold._ops.kind import Recorded
from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Shapes


class _Move(Builtin):
    """It takes a value, a device, and whether that is the model's own."""

    def outcome(self, arguments: Structure) -> Outcome:
        device, is_home = statics(arguments)
        return Outcome(Slot(slots(arguments)[0].type.on(None if is_home else device)))

    def run(self, signature: Recorded, batch: Batch) -> Sequence[Tensor | Jagged]:
        (x,), device = batch.tensors, statics(signature.structure)[0]
        if type(x) is not Jagged:
            return [moved(x, device)]
        return [Jagged(Shapes(batch.rows, x.shapes.sizes, device), moved(x.rows, device))]


MOVE = _Move("Tensor.to", is_torch_call=True)
