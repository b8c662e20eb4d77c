"""Run examples, put the calls that they make on a tape, and give them values when they ask."""

import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor

from treefold._autobatch.aliases import Aliases
from treefold._autobatch.arguments import Arguments
from treefold._autobatch.callee import Callee, OperationSignature, Outcome
from treefold._autobatch.constants import Constants, Setting
from treefold._autobatch.context import INSIDE_OPERATION, switched
from treefold._autobatch.directory import Directory, Marked
from treefold._autobatch.evaluation import Evaluation, all_values_of, values_of
from treefold._autobatch.lifting import signature_for
from treefold._autobatch.pausing import Runner, TorchState
from treefold._autobatch.pending import Example, Pending, PendingGroup
from treefold._autobatch.pool import Pool
from treefold._autobatch.probe import Memory, Prober
from treefold._autobatch.shortcuts import install_shortcuts
from treefold._autobatch.spec import Spec, slots
from treefold._autobatch.tracer import Tracer
from treefold._autobatch.unusual import call_on_graph, record_unusual
from treefold._autobatch.weights import Weights
from treefold._engine.arrays import ints
from treefold._engine.blame import name_example, name_operation
from treefold._engine.executor import Executor
from treefold._engine.internals import (
    dispatch_state,
    inside_autograd_function,
    inside_tensor_constructor,
    saved_tensor_hook,
    tensor_without_storage,
    without_function_modes,
    works_on_graph,
)
from treefold._engine.layout import Values
from treefold._engine.mode import TRAINING, Mode, current_mode
from treefold._engine.rehearsal import plain_saving
from treefold._engine.signature import RowType
from treefold._engine.tape import Tape

install_shortcuts()
# What these count as towards `max_calls`, for their memory and their time.
_CALLS_PER_LEVEL, _CALLS_PER_READ = 10, 20


class Recorder:
    """One batch, or one weave, from its first call until its values are no longer referred to."""

    def __init__(
        self,
        directory: Directory,
        setting: Setting,
        executor: Executor,
        max_calls: int | None,
        weaving: bool = False,
    ) -> None:
        self.directory, self.setting, self.executor = directory, setting, executor
        self.max_calls, self.weaving = max_calls or sys.maxsize, weaving
        self.max_depth = self.max_calls // _CALLS_PER_LEVEL
        self.example: Example | None = None
        """The example whose code is running."""
        self.finished = self.closed = False
        self.pins = 0
        """How many holders of bare value numbers there are, which forbid renumbering."""
        self.tape, self.pool = Tape(), Pool()
        self.constants = Constants(self.tape, setting)
        self.arguments, self.tracer = Arguments(self.constants), Tracer(self)
        self.aliases = Aliases(self.tape, self.constants, self.pool)
        self.weights = Weights(directory, setting.device)
        self.prober = Prober(self.tape, setting.device, self._known)
        self.evaluation = Evaluation(self.tape, self.constants, executor)
        self.signatures: dict[Hashable, OperationSignature] = {}
        self._groups: weakref.WeakValueDictionary[int, Pending] = weakref.WeakValueDictionary()
        self._wanted: list[Pending] = []
        self._fetched: dict[int, Tensor] = {}
        self._training = next((module.training for module in directory.modules()), None)
        self._outer, self._dispatch_state = TorchState.capture(), dispatch_state()
        self._hook = saved_tensor_hook()
        self._runner = Runner(self._catch_up, self._enter, self.max_depth)

    def run(
        self, function: Callable[[int], Any], indices: Sequence[int], limit: int | None = None
    ) -> tuple[list[Example], list[Any]]:
        """Run each example's code. Return the examples, and results with pending values in them."""

        def run_one(example: Example) -> Any:
            try:
                return function(example.index)
            except Exception as error:
                if error is not self.evaluation.failure:  # which has its own example
                    name_example(error, example.index, self.executor.examples)
                raise

        examples = [Example(self, index) for index in indices]
        with switched(self), self.tracer:
            results = self._runner.run(run_one, examples, limit)
        self.example = None
        return examples, results

    def call(self, operation: Marked, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = self.arguments
        try:
            spec = arguments.of_call(operation, args, kwargs)
        except Exception as error:
            name_operation(error, self.directory.title(operation.callee))
            raise
        operands, lengths, mode = arguments.operands, arguments.lengths, current_mode()
        key = operation.key, spec, mode
        signature = self.signatures.get(key)
        if signature is None:
            signature = self.signature(key, operation.callee, spec, mode, operands, lengths)
        return self._record(signature, operands, lengths, args, kwargs)

    def torch_call(
        self, function: Any, spec: Spec, operands: list[int], args: Any, kwargs: Any
    ) -> Any:
        mode = current_mode()
        key = function, spec, mode
        signature = self.signatures.get(key)
        if signature is None:
            if works_on_graph(function):
                return call_on_graph(function, args, kwargs or {})
            callee = Callee(function, lifted=True)
            signature = self.signature(key, callee, spec, mode, operands, [])
        return self._record(signature, operands, [], args, kwargs)

    def _record(
        self,
        signature: OperationSignature,
        operands: list[int],
        lengths: list[int],
        args: Any,
        kwargs: Any,
    ) -> Any:
        example: Any = self.example
        example.calls += 1
        if example.calls > self.max_calls:
            raise self.runaway()
        if not signature.call_mode.grad and self._outer.mode.grad and inside_autograd_function():
            raise RuntimeError(
                "an autograd.Function cannot be applied to pending values, or its backward would "
                "never run. Apply it inside a td.batched operation."
            )
        if not signature.usual:
            return record_unusual(self, signature, operands, lengths, args, kwargs or {})
        types = signature.types
        first = self.tape.add_call(signature.number, example.index, operands, lengths, len(types))
        if signature.only_result:
            return self.pool.take(example, signature.only_result, first)
        return signature.package(self.pool.take_all(example, types, first))

    def runaway(self) -> RuntimeError:
        return RuntimeError(
            f"an example made more than {self.max_calls:,} calls, with {_CALLS_PER_READ} for each "
            "read. If it is meant to, give the model a higher max_calls, or None."
        )

    def signature(
        self,
        key: Hashable,
        callee: Callee,
        spec: Spec,
        mode: Mode,
        operands: list[int],
        lengths: list[int],
        known: Outcome | None = None,
    ) -> OperationSignature:
        """The signature of a call. `key` is the same for calls with the same one."""
        if key in self.signatures:
            return self.signatures[key]
        # What this looks at, such as a training flag, is not the example's doing.
        with nullcontext() if known else self.aside(INSIDE_OPERATION):
            outcome = known or self._outcome(callee, spec, mode, operands, lengths)
            signature = signature_for(callee, spec, outcome, mode, self.directory.title)
        signature.number = len(self.tape.signatures)
        self.tape.signatures.append(signature)
        return self.signatures.setdefault(key, signature)

    def _outcome(
        self, callee: Callee, spec: Spec, mode: Mode, operands: list[int], lengths: list[int]
    ) -> Outcome:
        modes = tuple(map(type, self._outer.function_modes))
        memory = Memory(callee, spec, mode, self.setting, self._training, modes)
        if outcome := memory.recall():
            return outcome
        modules: Iterable[Any] = ()
        if not (outcome := self.prober.guess(callee, spec, mode, operands)):
            self.prober.compute(operands)
            try:
                outcome, modules = self.prober.probe(callee, spec, mode, operands, lengths)
            except Exception as error:
                name_operation(error, self.directory.title(callee), slots(spec))
                if not callee.lifted and any(slot.type.shape == () for slot in slots(spec)):
                    error.add_note("Numbers and flags are stacked; td.shared keeps one whole.")
                raise
        memory.remember(outcome, modules)
        return outcome

    def group(self, type: RowType, members: Sequence[int]) -> PendingGroup:
        shape = (len(members), *type.shape)
        x: PendingGroup = tensor_without_storage(
            PendingGroup, shape, dtype=type.dtype, device="cpu"
        )
        assert self.example is not None
        x.example, x.row_type, x.value = self.example, RowType(shape, type.dtype), -1
        x.member_type, x.members = type, members
        self._groups[id(x)] = x
        return x

    def read(self, x: Pending) -> Tensor:
        """A value's numbers on the host, only to be looked at."""
        self.wait_for([x])
        if type(x) is PendingGroup:
            with without_function_modes():
                return self.tensor(x).detach().cpu()
        if x.value not in self._fetched:
            with without_function_modes():
                return self.executor.fetch([x.value])[0]
        return self._fetched[x.value]

    def tensor(self, x: Pending) -> Tensor:
        """A value as a tensor of its own, with its gradient."""
        if not self.finished:
            self.wait_for([x])
            self.evaluation.escaped += values_of(x)
        type = x.member_type if isinstance(x, PendingGroup) else x.row_type
        with nullcontext() if self.finished else self.aside(None), TRAINING.entered():
            rows = self.executor.read(Values(type, ints(values_of(x))))
            return rows if isinstance(x, PendingGroup) else rows[0]

    def wait_for(self, pending: Sequence[Pending]) -> None:
        """Return once these values are computed: in one round with others' if possible."""
        if self.weaving:
            raise RuntimeError(
                "the example reads a computed value, or makes a torch call whose result's shape "
                "depends on one, and a weave would freeze the outcome. Do without weaves."
            )
        values = values_of(*pending) if len(pending) == 1 else all_values_of(pending)
        if all(map(self.executor.layout.has, values)) and not self.evaluation.failure:
            return
        self._runner.require_running()
        if self.example:
            self.example.calls += _CALLS_PER_READ
        if self._runner.can_pause():
            self._wanted += pending
            self._runner.pause()
        else:
            with self.aside(None):
                self.evaluation.compute(values)

    def finish(self, outputs: Sequence[Values]) -> list[Tensor]:
        """Run all calls, and return a tensor for each of `outputs`."""
        frugal = not self._outer.mode.grad
        kept = self._kept() if frugal or self.executor.early_steps else ()
        tensors = self.evaluation.finish(outputs, kept, last=frugal and not kept)
        self.finished = True
        return tensors

    def close(self) -> None:
        """Let go of all that values kept past the batch do not need."""
        self.pool.sweep()
        lasting = {name: vars(self)[name] for name in ("setting", "executor", "finished")}
        vars(self).clear()
        vars(self).update(lasting, example=None, closed=True)

    @contextmanager
    def aside(self, doing: Any) -> Iterator[None]:
        """Leave the example's own code for a while: torch calls are then not recorded."""
        keys = self._dispatch_state() if inside_tensor_constructor() else nullcontext()
        state = TorchState(current_mode(), self._outer.function_modes)
        with switched(doing), state.entered(), keys, plain_saving(unless=self._hook):
            yield

    def _enter(self, example: Example) -> None:
        self.example = self.arguments.example = example
        self.constants.example = example.index

    def _catch_up(self) -> None:
        """Compute what the paused examples wait for."""
        wanted, self._wanted, self._fetched = self._wanted, [], {}
        with self.aside(None):
            self.evaluation.compute(all_values_of(wanted))
            if not self.pins and self.evaluation.worth_compacting():
                self._compact()
            values = [x.value for x in wanted if type(x) is Pending]
            self._fetched = dict(zip(values, self.executor.fetch(values), strict=True))

    def _compact(self) -> None:
        self.aliases.catch_up()
        self.aliases.renumber(self.evaluation.compact(self._kept()))
        self.signatures.clear()
        for part in (self.constants, self.prober, self.weights):
            part.forget()

    def _kept(self) -> list[Pending]:
        """The pending values that something still refers to."""
        return [*self.pool.sweep(), *self._groups.values()]

    def _known(self, value: int) -> Tensor | None:
        layout = self.executor.layout
        if not layout.has(value):
            return self.constants.find(value)
        with TRAINING.entered():
            type = layout.slab_types[layout.slab_of[value]]
            return self.executor.read(Values(type, ints([value])))[0]
