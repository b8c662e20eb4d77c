"""A recorder that examples join and leave while others are in progress, and where each fails alone.

In a round, all examples run until they wait or end, and then all their calls run. So between rounds
nothing is left undone, and the model may change.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from treefold._eager.recorder import EagerRecorder
from treefold._ir.containers import leaves
from treefold._ir.values import Setting
from treefold._ops.namespace import Namespace
from treefold._pause.isolation import Isolation
from treefold._pause.reading import Ended
from treefold._record.evaluator import all_values_of
from treefold._record.pending import Anchor, Example, Pending
from treefold._run.blame import name_example
from treefold._run.executor import Executor
from treefold._torch.internals import versions

_COST_PER_ROUND = 10_000  # of looking at large data, which is then a part of a round's own time


class Rounds(EagerRecorder):
    def __init__(
        self,
        namespace: Namespace,
        setting: Setting,
        executor: Executor,
        max_calls: int | None,
        isolation: Isolation,
    ) -> None:
        super().__init__(namespace, setting, executor, max_calls, isolation)
        self.running: dict[int, Example] = {}
        self.evaluator.fail, self._ended = self.fail, Ended(setting.device)
        self._ended.finished = True
        self._model: list[Any] | None = None  # when results go out, and the caller may change it

    def fail(self, index: int, error: Exception) -> None:
        """The example's calls run no more, and it ends at its next read."""
        if example := self.running.get(index):
            example.errors += (error,)

    def is_full(self) -> bool:
        """Whether memory must wait for the examples in progress to end, before more may start."""
        return self.evaluator.is_overgrown() or self.isolation.is_overgrown()

    def retry_failed(self, cancelled: Collection[int]) -> None:
        """Withdraw examples that may catch their errors, which they can only in a loop."""
        isolation, failed = self.isolation, [i for i, x in self.running.items() if x.errors]
        for index in failed if isolation.catches else ():
            if index not in isolation.withdrawn and index not in cancelled:
                isolation.withdraw_failed(index)

    def between_looks(self) -> int:
        """How many rounds should run between `resume` and `verify`, for those to cost little."""
        return 1 + (self.isolation.cost + self.signatures.bulk_cost) // _COST_PER_ROUND

    def verify(self) -> None:
        """Call it before results become final, or the caller gets to change the model."""
        self.signatures.require_unchanged_bulk()
        self.isolation.verify()

    def resume(self) -> None:
        """Call it before a round, if the caller may have changed the model since the last."""
        if self._model is not None:
            self.signatures.look_again(self._model != self._look_at_model())
            self.weights.doubt()
            self.evaluator.executor.forget_weights()
            self._model = None
        self.isolation.prepare()

    def record_round(self, new: Mapping[int, Callable[[], Any]]) -> dict[int, Any]:
        """Start some examples and resume the others. Returns the results of those that end."""
        self._new, self._returned = new, dict[int, Any]()
        examples = [Example(self.reader, index) for index in new]
        self.running.update(zip(new, examples, strict=True))
        with self.recording():
            self.runner.start(self._run_one, examples, None, self._enter)
            self.runner.advance()
        self.evaluator.load_constants()
        return self._returned

    def _run_one(self, example: Example) -> None:
        def run() -> Any:
            result = self.settled(self._new[index]())
            if self.reader.loans:
                pending = [x for x in leaves(result) if isinstance(x, Pending)]
                self._effects.require_unwritten_arrays(all_values_of(pending), index)
            return result

        index = example.index
        self._returned[index], error = self._attempt(example, run)
        if error is not None:
            if getattr(error, "example_index", None) != index:
                name_example(error, index, None)
            self.fail(index, error)

    def end(
        self, indices: Collection[int], gather: Callable[[Sequence[Pending]], Sequence[Tensor]]
    ) -> None:
        """Let examples go. Their values that are still in use get tensors from `gather`."""
        ended = {self.running.pop(index) for index in indices}
        kept = [x for x in self.builder.let_go(ended) if not x.example.errors]
        for x, tensor in zip(kept, gather(kept) if kept else (), strict=True):
            x._anchor = x._anchor or Anchor(tensor)
        for example in ended:
            example.source = self._ended
        self._effects.writes.finish()
        for example in ended:  # which spare values refer to
            example.errors = ()
        self._model = self._look_at_model() if self.running else None

    def finish_round(self) -> None:
        """Fetch what the examples wait for. All their calls have run."""
        self.evaluator.abandon_rest()
        self.reader.catch_up(self._compact)

    def _compact(self) -> None:
        if any(x.errors for x in self.running.values()) or not self.evaluator.worth_compacting():
            return  # one that failed holds values that were never computed
        for index in {loan.example for loan in self.reader.loans}:
            try:
                self._effects.require_unwritten_arrays(all_values_of(self.builder.in_use()), index)
            except RuntimeError as error:
                self.fail(index, error)
        super()._compact()

    def _look_at_model(self) -> list[Any]:
        modules = list(self.namespace.modules())
        found = [y for x in modules for y in (*x._parameters.values(), *x._buffers.values())]
        weights = [x for x in found if x is not None]
        return [*(x.training for x in modules), *map(id, weights), *versions(weights)]

    def __exit__(self, *_: object) -> None:
        with self.recording():
            self.runner.close()
        self.examples, self.evaluator.fail = list(self.running.values()), None
        super().__exit__()
        self.isolation.finish()
