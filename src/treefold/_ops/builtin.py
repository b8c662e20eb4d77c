"""Operations that treefold records by itself. They need no probe, and take any sizes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, cast

from treefold._ir.outcome import Outcome
from treefold._ir.signature import Batch
from treefold._ir.structure import Structure, slots
from treefold._ops.signature import Recorded
from treefold._ops.target import Marked, Target
from treefold._torch.mode import Mode


class Builtin(Marked, ABC):
    """It is marked, so that a weave finds it by its name."""

    def __init__(self, name: str, is_torch_call: bool = False) -> None:
        self.is_torch_call = is_torch_call
        self._mark(Target(self, name))  # type: ignore[arg-type]

    @abstractmethod
    def outcome(self, arguments: Structure) -> Outcome: ...

    @abstractmethod
    def run(self, signature: "BuiltinSignature", batch: Batch) -> Sequence[Any]: ...


class BuiltinSignature(Recorded):
    def __init__(self, target: Target, structure: Structure, outcome: Outcome, mode: Mode) -> None:
        arguments, results = slots(structure), slots(outcome.results)
        has_list = any(slot.list_index >= 0 for slot in arguments + results)
        super().__init__(arguments, results, int(has_list), mode)
        self.target, self.structure, self.outcome, self.call_mode = target, structure, outcome, mode
        self._builtin = cast(Builtin, target.function)
        self.is_torch_call = self._builtin.is_torch_call
        types = [slot.type for slot in arguments + results]
        self.family = target, mode, *[type.pattern for type in types]
        self.sizes = tuple([size for type in types for size in type.shape])

    @property
    def name(self) -> str:
        return str(self.target.label)

    def run(self, batch: Batch) -> Sequence[Any]:
        return self._builtin.run(self, batch)
