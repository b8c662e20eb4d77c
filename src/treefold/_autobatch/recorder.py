"""Record the calls that examples make, and hand them to the executor."""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from treefold._autobatch.arguments import Arguments
from treefold._autobatch.callee import Callee, OperationSignature
from treefold._autobatch.constants import Constants, Setting, changed_after_recording
from treefold._autobatch.context import INSIDE_OPERATION, switched
from treefold._autobatch.directory import Directory, Marked
from treefold._autobatch.pending import Example, Pending
from treefold._autobatch.pool import Pool
from treefold._autobatch.probe import Memory, Prober
from treefold._autobatch.spec import Spec, slots
from treefold._autobatch.structure import leaves
from treefold._engine.arrays import ints
from treefold._engine.blame import name_example, name_operation
from treefold._engine.executor import Executor
from treefold._engine.layout import Values
from treefold._engine.mode import TRAINING, Mode, current_mode
from treefold._engine.tape import Tape


class Recorder:
    """One batch, or one weave, from its first call until its values are no longer referred to."""

    def __init__(
        self, directory: Directory, setting: Setting, executor: Executor, max_calls: int | None
    ) -> None:
        self.directory, self.setting, self.executor = directory, setting, executor
        self.max_calls = max_calls or sys.maxsize
        self.tape = Tape()
        self.constants = Constants(self.tape, setting)
        self.prober = Prober(self.tape, setting.device, self.constants.find)
        self.example: Example | None = None
        """The example whose code is running; None once the batch is over."""
        self.finished = False
        self._arguments, self._pool = Arguments(self.constants.add), Pool()
        self._numbers: dict[Hashable, int] = {}
        self._training = next((module.training for module in directory.modules()), None)

    def record(self, index: int, function: Callable[[], Any]) -> Any:
        """Run one example's code, and return its result with pending values in it."""
        self.example = self._arguments.example = Example(self, index)
        self.constants.example = index
        try:
            with switched(self):
                return function()
        except Exception as error:
            name_example(error, index, self.executor.examples)
            raise

    def call(self, operation: Marked, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        example = self.example
        assert example is not None
        arguments = self._arguments
        try:
            spec = arguments.of_call(args, kwargs)
        except Exception as error:
            name_operation(error, self.directory.title(operation.callee))
            raise
        signature, first = self.add(
            operation.key,
            operation.callee,
            spec,
            current_mode(),
            arguments.operands,
            arguments.lengths,
        )
        results = self._pool.take(example, signature.types, first)
        if signature.outcome.overwrites:
            self._overwrite(signature, (args, kwargs), arguments.operands, results)
        return signature.package(results)

    def add(
        self,
        key: Hashable,
        callee: Callee,
        spec: Spec,
        mode: Mode,
        operands: list[int],
        lengths: list[int],
    ) -> tuple[OperationSignature, int]:
        """Put a call on the tape. Return its signature and the number of its first result."""
        example, tape = self.example, self.tape
        assert example is not None
        example.calls += 1
        if example.calls > self.max_calls:
            raise RuntimeError(
                f"an example made more than {self.max_calls:,} calls. If it is meant to, "
                "give autobatch a higher max_calls, or None."
            )
        number = self._numbers.get((key, spec, mode))
        if number is None:
            # What this looks at, such as a training flag, is not the example's doing.
            with switched(INSIDE_OPERATION):
                tape.signatures.append(self._signature(callee, spec, mode, operands, lengths))
            number = self._numbers[key, spec, mode] = len(tape.signatures) - 1
        signature: Any = tape.signatures[number]
        return signature, tape.add_call(
            number, example.index, operands, lengths, len(signature.results)
        )

    def _signature(
        self, callee: Callee, spec: Spec, mode: Mode, operands: list[int], lengths: list[int]
    ) -> OperationSignature:
        memory = Memory(callee, spec, mode, self.setting, self._training)
        outcome = memory.recall()
        if outcome is None:
            self.prober.compute(operands)
            try:
                outcome, modules = self.prober.probe(callee, spec, mode, operands, lengths)
            except Exception as error:
                name_operation(error, self.directory.title(callee), slots(spec))
                if any(slot.type.shape == () for slot in slots(spec)):
                    error.add_note(
                        "Numbers and flags are stacked too; td.shared keeps one as it is."
                    )
                raise
            memory.remember(outcome, modules)
        return OperationSignature(callee, spec, outcome, mode, self.directory.title)

    def _overwrite(
        self, signature: OperationSignature, given: Any, operands: list[int], results: list[Pending]
    ) -> None:
        """Point the arguments that an operation writes to at their new values."""
        overwrites = signature.outcome.overwrites
        changed = {
            operands[i]: x.value
            for i, x in zip(overwrites, results[-len(overwrites) :], strict=True)
        }
        for x in leaves(given):
            if type(x) is Pending and x.example is self.example:
                x.value = changed.get(x.value, x.value)
            elif (known := self.constants.tensors.get(id(x))) and known[2] in changed:
                error = RuntimeError(
                    "an operation writes to an argument that is a real tensor, which would not "
                    "see the change. Let the operation work on a clone."
                )
                name_operation(error, signature.name)
                raise error

    def check_constants(self) -> None:
        if changed := self.constants.changed():
            error = changed_after_recording(changed[0])
            name_example(error, changed[1], self.executor.examples)
            raise error

    def finish(self, outputs: Sequence[Values]) -> list[Tensor]:
        """Run all calls, and return a tensor for each of `outputs`."""
        self.check_constants()
        with TRAINING.entered():
            for values, rows in self.constants.drain():
                self.executor.load(values, self.setting.tensor(rows))
        tensors = self.executor.run(self.tape.signatures, self.tape.calls(), outputs)
        self.finished = True
        return tensors

    def close(self) -> None:
        """Let go of all that values kept past the batch do not need."""
        self.example = None
        self._pool.sweep()
        del self.tape, self.constants, self.prober, self.directory
        del self._arguments, self._pool, self._numbers

    def tensor(self, x: Pending) -> Tensor:
        """A computed value as a tensor of its own."""
        with TRAINING.entered():
            return self.executor.read(Values(x.row_type, ints([x.value])))[0]
