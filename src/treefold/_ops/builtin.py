"""Operations that treefold records by itself. They need no probe, and take any sizes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

from torch import Tensor

from treefold._ir.outcome import Outcome
from treefold._ir.signature import Batch, Signature
from treefold._ir.structure import Structure, slots
from treefold._ops.kind import CallKind, Recorded
from treefold._ops.target import Marked, Target
from treefold._ragged.jagged import Jagged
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
