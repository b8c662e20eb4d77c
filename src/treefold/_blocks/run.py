"""Record one example's calls. Blocks know their types, so values are bare numbers on the tape."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from treefold._autobatch.callee import Callee, OperationSignature, Outcome, OwnFunction
from treefold._autobatch.pending import Pending, Stored, own, settle
from treefold._autobatch.recorder import Recorder
from treefold._autobatch.spec import NO_KEYWORDS
from treefold._blocks.kernels import Kernel
from treefold._blocks.types import ResultType, TensorType
from treefold._engine.mode import current_mode
from treefold._engine.signature import RowType, Slot
from treefold.graph._foreign import Traced

if TYPE_CHECKING:
    from treefold._blocks.program import Program

_NO_LISTS: list[int] = []


def row_type(found: Any, floats: torch.dtype = torch.float32) -> RowType:
    """The engine's name for a tensor type. `floats` is what float32 has been converted to."""
    return RowType(found.shape, floats if found.dtype == "float32" else getattr(torch, found.dtype))


class BlockOperation(OwnFunction):
    """A kernel as an operation of one program."""

    def __init__(self, program: "Program", kernel: Kernel, input_type: ResultType) -> None:
        self._program, self.kernel, self.only_moves = program, kernel, kernel.is_source
        self.arguments, self.results = (
            tuple(map(row_type, x.terminal_types())) for x in (input_type, kernel.output_type)
        )

    def before_steps(self) -> None:
        if isinstance(self.kernel.compute, Traced):
            self._program.outside()

    def __call__(self, *tensors: Any) -> tuple[Tensor, ...]:
        if isinstance(compute := self.kernel.compute, Traced):
            return tuple(compute(*self._program.outside(), *tensors))
        return tuple(compute(*tensors))


class Run:
    """One example on its way through a program."""

    def __init__(self, recorder: Recorder) -> None:
        assert recorder.example is not None
        self.recorder, self._example, self._mode = recorder, recorder.example, current_mode()
        self._tape, self._signatures = recorder.tape, recorder.signatures
        self._add_constant, self._floats = recorder.constants.add_exact, recorder.setting.dtype
        self.nesting = 0
        self.metrics: dict[str, list[Stored]] = defaultdict(list)
        self.labels: dict[str, list[Any]] = defaultdict(list)
        self._made: dict[Any, Any] = {}

    def constant(self, type: RowType, row: Any) -> Stored:
        if type.dtype is torch.float32 and self._floats is not torch.float32:
            type = RowType(type.shape, self._floats)
        return Stored(type, self._add_constant(type, row))

    def once(self, make: Callable[["Run"], Any]) -> Any:
        """A value that is the same throughout the example."""
        if make not in self._made:
            self._made[make] = make(self)
        return self._made[make]

    def call(self, operation: BlockOperation, operands: Sequence[Stored]) -> list[Stored]:
        key = operation, self._mode, *[x.row_type for x in operands]
        values = [x.value for x in operands]
        signature = self._signatures.get(key) or self._signature(key, values)
        return self._record(signature, values, _NO_LISTS)

    def reduce(self, operation: BlockOperation, members: Sequence[Stored]) -> Stored:
        """Call an operation that takes a `Ragged`, and gives a value of its members' type."""
        type, values, lengths = members[0].row_type, [x.value for x in members], [len(members)]
        if len({x.row_type for x in members}) > 1:
            raise TypeError(f"under autocast, only some of these have become {type.dtype}")
        key = operation, self._mode, type
        signature = self._signatures.get(key) or self.recorder.signature(
            key,
            Callee(operation),
            (tuple, NO_KEYWORDS, Slot(type, 0)),
            self._mode,
            values,
            lengths,
            Outcome((tuple, type)),
        )
        return self._record(signature, values, lengths)[0]

    def take(self, wanted: TensorType, x: Any, cast: bool = False) -> Stored:
        """A tensor from outside the program, with its gradient."""
        type = row_type(wanted, self._floats)
        if not isinstance(x, Tensor) or x.shape != type.shape:
            found = f"shape {list(x.shape)}" if isinstance(x, Tensor) else f"{x!r:.60}"
            raise TypeError(f"expected a tensor of {wanted}, not {found}")
        if x.dtype is not type.dtype and cast:
            x = x.to(type.dtype)
        elif x.dtype is not type.dtype and not (self._mode.autocast and x.is_floating_point()):
            raise TypeError(f"expected a tensor of {wanted}, not one of {x.dtype}")
        if x.__class__ is Pending and not x.example.recorder.finished:
            return Stored(x.row_type, own(x).value)
        return Stored(*self.recorder.constants.add(settle(x)))

    def give(self, x: Stored) -> Pending:
        return self.recorder.pool.take(self._example, x.row_type, x.value)

    def _signature(self, key: tuple[Any, ...], values: list[int]) -> OperationSignature:
        operation, mode, *types = key
        as_declared = tuple(types) == operation.arguments and self._floats is torch.float32
        known = Outcome((tuple, *operation.results)) if as_declared and not mode.autocast else None
        spec = tuple, NO_KEYWORDS, *types
        return self.recorder.signature(key, Callee(operation), spec, mode, values, [], known)

    def _record(
        self, signature: OperationSignature, values: list[int], lengths: list[int]
    ) -> list[Stored]:
        example, types = self._example, signature.types
        example.calls += 1
        if example.calls > self.recorder.max_calls:
            raise self.recorder.runaway()
        first = self._tape.add_call(signature.number, example.index, values, lengths, len(types))
        if len(types) == 1:
            return [Stored(types[0], first)]
        return [Stored(type, value) for value, type in enumerate(types, first)]


class MeasuredRun(Run):
    """Also finds the longest chain of calls."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.depth = 0
        self._depths: dict[int, int] = {}

    def _record(
        self, signature: OperationSignature, values: list[int], lengths: list[int]
    ) -> list[Stored]:
        results = super()._record(signature, values, lengths)
        operation: Any = signature.callee.function
        depth = max(self._depths.get(x, 0) for x in values) + (not operation.kernel.is_source)
        self._depths.update((x.value, depth) for x in results)
        self.depth = max(self.depth, depth)
        return results
