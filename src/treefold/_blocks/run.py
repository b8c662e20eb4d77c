"""Record one example's calls. Blocks know their types, so values are bare numbers on the tape."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from treefold._blocks.functions import BatchFunction
from treefold._blocks.types import ResultType, TensorType
from treefold._device.transfers import HOST, moved
from treefold._eager.recorder import EagerRecorder
from treefold._ir.outcome import Outcome
from treefold._ir.rows import RowType, Slot
from treefold._ir.structure import NO_KEYWORDS, Container
from treefold._ir.values import Value, materialise
from treefold._ops.kind import Recorded
from treefold._ops.target import OwnFunction, Target
from treefold._record.pending import Pending
from treefold._torch.mode import current_mode
from treefold.graph._state.foreign import Traced


def row_type(found: Any, floats: torch.dtype = torch.float32) -> RowType:
    """The engine's name for a tensor type. `floats` is what float32 has been converted to."""
    return RowType(found.shape, floats if found.dtype == "float32" else getattr(torch, found.dtype))


class Outer(Protocol):
    def outside(self) -> tuple[Any, Any]:
        """A run of the graph, and the values in it of the tensors that the model uses."""


class BlockOperation(OwnFunction):
    """A batch function as an operation of one model."""

    def __init__(
        self, program: Outer, batch_function: BatchFunction, input_type: ResultType
    ) -> None:
        self._program, self.batch_function, self.only_moves = (
            program,
            batch_function,
            batch_function.is_source,
        )
        self.arguments, self.results = (
            tuple(map(row_type, x.terminal_types()))
            for x in (input_type, batch_function.output_type)
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "kernel" in state:  # as of b897a72
            self.batch_function = vars(self).pop("kernel")

    def before_steps(self) -> None:
        if isinstance(self.batch_function.compute, Traced):
            self._program.outside()

    def __call__(self, *tensors: Any) -> tuple[Tensor, ...]:
        """Blocks know no devices, so a call goes to its weights, and its results come back."""
        if not isinstance(tensors[0], Tensor):  # a list, which is only reduced
            return tuple(self.batch_function.compute(*tensors))
        home = tensors[0].device
        if isinstance(compute := self.batch_function.compute, Traced):
            results: Sequence[Tensor] = compute(*self._program.outside(), *tensors)
        else:
            device = home if home == HOST else self.batch_function.device or home
            results = compute(*[moved(x, device) for x in tensors])
        return tuple([moved(x, home) for x in results])


class Run:
    """One example on its way through a program."""

    def __init__(self, recorder: EagerRecorder) -> None:
        self.recorder, self._builder, self._mode = recorder, recorder.builder, current_mode()
        self._signatures, self._floats = recorder.signatures.by_caller, recorder.setting.dtype
        self._add_constant = recorder.builder.constants.add_exact
        self.nesting = 0
        self.metrics: dict[str, list[Value]] = defaultdict(list)
        self.labels: dict[str, list[Any]] = defaultdict(list)
        self._made: dict[Any, Any] = {}

    def constant(self, type: RowType, row: Any) -> Value:
        if type.dtype is torch.float32 and self._floats is not torch.float32:
            type = RowType(type.shape, self._floats)
        return Value(type, self._add_constant(type, row))

    def once(self, make: Callable[["Run"], Any]) -> Any:
        """A value that is the same throughout the example."""
        if make not in self._made:
            self._made[make] = make(self)
        return self._made[make]

    def call(self, operation: BlockOperation, operands: Sequence[Value]) -> list[Value]:
        key = operation, self._mode, *[x.row_type for x in operands]
        values = [x.value for x in operands]
        return self._record(self._signatures.get(key) or self._signature(key, values), values, ())

    def reduce(self, operation: BlockOperation, members: Sequence[Value]) -> Value:
        """Call an operation that takes a `Ragged`, and gives a value of its members' type."""
        type, values, lengths = members[0].row_type, [x.value for x in members], [len(members)]
        if len({x.row_type for x in members}) > 1:
            raise TypeError(f"under autocast, only some of these have become {type.dtype}")
        key = operation, self._mode, type
        if (signature := self._signatures.get(key)) is None:
            signature = self._add(key, [Slot(type, 0)], values, lengths, _giving([type]))
        return self._record(signature, values, lengths)[0]

    def take(self, wanted: TensorType, x: Any, cast: bool = False) -> Value:
        """A tensor from outside the program, with its gradient."""
        type = row_type(wanted, self._floats)
        if not isinstance(x, Tensor) or x.shape != type.shape:
            found = f"shape {list(x.shape)}" if isinstance(x, Tensor) else f"{x!r:.60}"
            raise TypeError(f"expected a tensor of {wanted}, not {found}")
        if x.dtype is not type.dtype and cast:
            x = x.to(type.dtype)
        elif x.dtype is not type.dtype and not (self._mode.autocast and x.is_floating_point()):
            raise TypeError(f"expected a tensor of {wanted}, not one of {x.dtype}")
        if x.__class__ is Pending and x.example.source is self.recorder.reader:
            return Value(x.row_type, self.recorder.reader.own(x)._value)
        return Value(*self._builder.constants.add(materialise(x)))

    def give(self, x: Value) -> Pending:
        return self._builder.pending(x.row_type, x.value)

    def _signature(self, key: tuple[Any, ...], values: list[int]) -> Recorded:
        operation, mode, *types = key
        as_declared = tuple(types) == operation.arguments and self._floats is torch.float32
        known = _giving(operation.results) if as_declared and not mode.autocast else None
        return self._add(key, map(Slot, types), values, (), known)

    def _add(
        self,
        key: tuple[Any, ...],
        arguments: Iterable[Slot],
        values: list[int],
        lengths: Sequence[int],
        outcome: Outcome | None,
    ) -> Recorded:
        call = Target(key[0]), Container(tuple, (NO_KEYWORDS, *arguments)), self._mode
        signature = self._signatures[key] = self.recorder.signatures.add_batched(
            key, *call, values, lengths, outcome
        )
        return signature

    def _record(
        self, signature: Recorded, values: list[int], lengths: Sequence[int]
    ) -> list[Value]:
        first, types = self._builder.bind(signature, values, lengths), signature.types
        if len(types) == 1:
            return [Value(types[0], first)]
        return [Value(type, value) for value, type in enumerate(types, first)]


def _giving(types: Iterable[RowType]) -> Outcome:
    return Outcome(Container(tuple, tuple(map(Slot, types))))


class MeasuredRun(Run):
    """Also finds the longest chain of calls."""

    def __init__(self, recorder: EagerRecorder) -> None:
        super().__init__(recorder)
        self.depth = 0
        self._depths: dict[int, int] = {}

    def _record(
        self, signature: Recorded, values: list[int], lengths: Sequence[int]
    ) -> list[Value]:
        results = super()._record(signature, values, lengths)
        operation: Any = signature.kind.target.function
        depth = max(self._depths.get(x, 0) for x in values) + (
            not operation.batch_function.is_source
        )
        self._depths.update((x.value, depth) for x in results)
        self.depth = max(self.depth, depth)
        return results
