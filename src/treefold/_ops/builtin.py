"""Operations that treefold records by itself. They need no probe, and take any sizes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

import numpy as np
from torch import Tensor

from treefold._device.transfers import moved
from treefold._ir.outcome import Outcome
from treefold._ir.rows import Slot
from treefold._ir.signature import Batch, Signature
from treefold._ir.structure import Structure, slots, statics
from treefold._ops.kind import CallKind, Recorded
from treefold._ops.target import Marked, Target
from treefold._ragged.jagged import Jagged, as_jagged
from treefold._ragged.sizes import Shapes
from treefold._torch.mode import Mode


class Builtin(Marked, ABC):
    """One such operation. It is marked, so that a weave finds it by its name."""

    def __init__(self, name: str, is_torch_call: bool = False) -> None:
        self.is_torch_call = is_torch_call
        self._mark(Target(self, name))  # type: ignore[arg-type]

    @abstractmethod
    def outcome(self, arguments: Structure) -> Outcome:
        """Work out the types of a call's results from those of its arguments."""

    @abstractmethod
    def run(self, signature: Recorded, batch: Batch) -> Sequence[Tensor | Jagged]:
        """Run a step, whose calls may differ in size."""


class BuiltinKind(CallKind):
    """Calls of a `Builtin`. All with the same ranks and dtypes are one family."""

    def __init__(self, builtin: Builtin, arguments: Structure, mode: Mode) -> None:
        super().__init__(builtin._target, arguments, mode, lambda target: str(target.label))
        self._builtin, self.is_torch_call = builtin, builtin.is_torch_call

    def signature(self) -> Signature[Self]:
        """Make its one signature."""
        signature = Signature(self, slots(self.pattern), self._builtin.outcome(self.pattern))
        types = [slot.type for slot in signature.arguments + signature.results]
        signature.family = self.target, self.mode, *[type.pattern for type in types]
        signature.sizes = tuple([size for type in types for size in type.shape])
        return signature

    def run(self, signature: Recorded, batch: Batch) -> Sequence[Tensor | Jagged]:
        return self._builtin.run(signature, batch)


class _Move(Builtin):
    """Does `x.to(device)`. It takes a value, a device, and whether that is the model's own."""

    def outcome(self, arguments: Structure) -> Outcome:
        device, is_home = statics(arguments)
        return Outcome(Slot(slots(arguments)[0].type.on(None if is_home else device)))

    def run(self, signature: Recorded, batch: Batch) -> Sequence[Tensor | Jagged]:
        (x,), device = batch.tensors, statics(signature.structure)[0]
        if type(x) is not Jagged:
            return [moved(x, device)]
        return [Jagged(Shapes(batch.rows, x.shapes.sizes, device), moved(x.rows, device))]


class Regroup(Builtin):
    """Goes between a list of like tensors and one tensor that has them as its rows, at any length.

    It serves `td.ragged`, and `stack`, `cat` and `unbind` of more than a few tensors.
    """

    def __init__(self, name: str, stacks: bool, is_torch_call: bool = False) -> None:
        super().__init__(name, is_torch_call)
        self.stacks = stacks

    def outcome(self, arguments: Structure) -> Outcome:
        # Stacking takes a list and its length. Unbinding takes the tensor last.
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


MOVE = _Move("Tensor.to", is_torch_call=True)
RAGGED, RAGGED_ROWS = Regroup("td.ragged", True), Regroup("td.ragged rows", False)
STACK, UNBIND = Regroup("torch.stack", True, True), Regroup("torch.unbind", False, True)
