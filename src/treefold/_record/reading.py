"""Give an example the numbers or the tensor of a pending value, during its batch or after it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from treefold._ir.arrays import ints
from treefold._ir.ragged import as_group
from treefold._ops.context import INSIDE_OPERATION, context
from treefold._plan.plan import Output
from treefold._record.builder import CALLS_PER_READ, TapeBuilder
from treefold._record.evaluator import Evaluator, all_values_of
from treefold._record.pausing import Runner
from treefold._record.pending import Pending, PendingGroup, member_type_of, values_of
from treefold._record.state import Outside
from treefold._run.executor import Executor
from treefold._torch.internals import without_function_modes
from treefold._torch.mode import TRAINING


class Reader:
    """The `Source` of a running batch. An example that reads waits until all the others do."""

    finished = False

    def __init__(
        self,
        builder: TapeBuilder,
        evaluator: Evaluator,
        runner: Runner,
        outside: Outside,
        weaving: bool,
    ) -> None:
        self._builder, self._evaluator, self._executor = builder, evaluator, evaluator.executor
        self._runner, self._outside, self._weaving = runner, outside, weaving
        self.device = evaluator.executor.device
        self._wanted: list[Pending] = []
        self._fetched: dict[int, Tensor] = {}

    def read(self, x: Pending) -> Tensor:
        if type(x) is PendingGroup:
            with without_function_modes():
                return self.materialise(x).detach().cpu()
        self.wait_for([self.own(x)])
        if x.value in self._fetched:
            return self._fetched[x.value]
        with without_function_modes():
            return self._executor.fetch([x.value])[0]

    def materialise(self, x: Pending) -> Tensor:
        self.wait_for([self.own(x)])
        self._evaluator.escaped += values_of(x)
        with self._outside.entered():
            return _tensor(self._executor, x)

    def own(self, x: Pending) -> Pending:
        """The value, if the running example may use it."""
        if context.recorder is INSIDE_OPERATION:
            raise RuntimeError(
                f"a pending {x.row_type} reached an operation through a closure, an attribute or a "
                "shared object. Pass it as an argument, alone or in a tuple, list, dataclass or "
                "dict."
            )
        if x.example is not self._builder.example:
            raise RuntimeError(
                f"a pending {x.row_type} belongs to example {x.example.index} and was used outside "
                "it. Examples share the model object, so keep their state in local variables."
            )
        return x

    def wait_for(self, pending: Sequence[Pending]) -> None:
        """Return once these values are computed: in one round with others' if possible."""
        if self._weaving:
            raise RuntimeError(
                "the example reads a computed value, or makes a torch call whose result's shape "
                "depends on one, and a weave would freeze the outcome. Do without weaves."
            )
        values = values_of(*pending) if len(pending) == 1 else all_values_of(pending)
        if all(map(self._executor.layout.has, values)) and not self._evaluator.failure:
            return
        self._runner.require_running()
        self._builder.example.calls += CALLS_PER_READ
        if self._runner.can_pause():
            self._wanted += pending
            self._runner.pause()
        else:
            with self._outside.entered():
                self._evaluator.compute(values)

    def catch_up(self, tidy: Callable[[], None]) -> None:
        """Compute and fetch what the paused examples wait for. `tidy` may renumber the values."""
        wanted, self._wanted, self._fetched = self._wanted, [], {}
        with self._outside.entered():
            self._evaluator.compute(all_values_of(wanted))
            tidy()
            values = [x.value for x in wanted if type(x) is Pending]
            self._fetched = dict(zip(values, self._executor.fetch(values), strict=True))


class Ended:
    """The `Source` of values that are kept past their batch. Without an executor, it failed."""

    def __init__(self, device: torch.device, executor: Executor | None = None) -> None:
        self.device, self._executor, self.finished = device, executor, executor is not None

    def materialise(self, x: Pending) -> Tensor:
        if self._executor is None:
            raise RuntimeError(
                f"a pending {x.row_type} comes from a batch that failed, or from a weave, so it "
                "was never computed."
            )
        if "_tensor" not in vars(x):
            vars(x)["_tensor"] = _tensor(self._executor, x)
        tensor: Tensor = vars(x)["_tensor"]
        return tensor

    read = materialise


def _tensor(executor: Executor, x: Pending) -> Tensor:
    with TRAINING.entered():
        rows = executor.read(Output(member_type_of(x), ints(values_of(x))))
        return as_group(rows) if type(x) is PendingGroup else rows[0]
