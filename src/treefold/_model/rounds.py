"""A recorder that examples join and leave while others are in progress, and where each fails alone.

In a round, all examples run until they wait or end, and then all their calls run. So between rounds
nothing is left undone, and the model may change. When all have ended the recorder may rest, so that
the next ones find its signatures and shortcuts ready.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from treefold._auto.choices import Way
from treefold._auto.recorder import AutoRecorder
from treefold._device.random_state import RandomState
from treefold._ir.containers import leaves
from treefold._ir.outcome import NeedsLoop
from treefold._ir.rows import RowType
from treefold._model.results import Collect, Results
from treefold._pause.isolation import Isolation
from treefold._pause.reading import Ended
from treefold._pause.sharing import Sharing
from treefold._plan.plan import Output
from treefold._ragged.arrays import packed
from treefold._record.evaluator import all_values_of
from treefold._record.pending import Anchor, Example, Pending
from treefold._record.recorder import Job
from treefold._run.blame import may_be_spurious, name_example
from treefold._torch.internals import versions, without_function_modes
from treefold._torch.mode import TRAINING
from treefold._torch.modules import is_training

_COST_PER_ROUND = 10_000  # of looking at large data, which is then a part of a round's own time
_SMALL_ROW = 256  # numbers, which take about as much memory as a pending value itself


class _Leftovers(Ended):
    """The `ValueSource` of ended examples' small values. Each gets a tensor only if it is used.

    Most never are, since only a cycle holds them, such as that of a recursive closure.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.finished = True
        self.rows: dict[RowType, Tensor] = {}
        """By type, the values. Each one's number is that of its row."""

    def materialise(self, x: Pending) -> Tensor:
        if x._anchor is None:
            with without_function_modes(), TRAINING.entered():
                x._anchor = Anchor(self.rows[x.row_type][x._value].clone())
        return x._anchor.tensor

    read = materialise


class Rounds(AutoRecorder):
    def __init__(self, job: Job, isolation: Isolation) -> None:
        super().__init__(job, isolation)
        self.job = job
        self.running: dict[int, Example] = {}
        self.evaluator.fail, self._ended = self.fail, Ended(job.setting.device)
        self._ended.finished, self._random = True, RandomState.capture(job.setting.device)
        self._parts = _parts_of(job)
        self._is_resting = False
        self._model: list[int] | None = None  # as it was when results last went to the caller

    def fail(self, index: int, error: Exception) -> None:
        """Give an example an error. Its calls run no more, and it ends at its next read."""
        if example := self.running.get(index):
            example.errors += (error,)

    def has_drawn(self) -> bool:
        """Tell whether any random numbers have been drawn since the first round."""
        return RandomState.capture(self.setting.device) != self._random

    def traced_whole(self) -> int:
        """Count the examples, among those in the tally, that may have been one traced call."""
        tally, entry = self.job.executor.tally, self._entry
        if entry is None:  # the model is marked
            return tally.examples - tally.inlined
        return tally.examples * (entry.way is Way.TRACED and entry.served > entry.declined)

    def is_full(self) -> bool:
        """Tell whether so much memory is held that those in progress must end before more start."""
        return self.evaluator.is_overgrown() or self.isolation.is_overgrown()

    def retry_failed(self, cancelled: Collection[int]) -> None:
        """Withdraw examples that might catch their errors in a loop, or not meet them there."""
        isolation, device = self.isolation, self.setting.device
        failed = {i: x.errors[0] for i, x in self.running.items() if x.errors}
        for index, error in failed.items():
            is_unsure = isolation.catches or may_be_spurious(error, device)
            if is_unsure and index not in isolation.withdrawn and index not in cancelled:
                isolation.withdraw_failed(index)

    def between_looks(self) -> int:
        """Return how many rounds must run between `resume` and `verify` for those to be cheap."""
        return 1 + (self.isolation.cost + self.signatures.bulk_cost) // _COST_PER_ROUND

    def verify(self) -> None:
        """Raise if examples have changed shared data. Call it before results go to the caller."""
        self.signatures.require_unchanged_bulk()
        self.isolation.verify()

    def resume(self) -> None:
        """Take in what the caller may have changed in the model since the last round."""
        if self._model is not None:
            self.signatures.look_again(self._model != self._look_at_model())
            self.weights.doubt()
            self.evaluator.executor.forget_weights()
            self._model = None
        self.isolation.prepare()

    def record_round(self, new: Mapping[int, Callable[[], object]]) -> dict[int, object]:
        """Start some examples and resume the others. Returns the results of those that end."""
        self._new, self._returned = new, dict[int, object]()
        examples = [Example(self.reader, index) for index in new]
        self.running.update(zip(new, examples, strict=True))
        with self.recording():
            self.runner.start(self._run_one, examples, None, self._enter)
            self.runner.advance()
        self.evaluator.load_constants()
        return self._returned

    def _run_one(self, example: Example) -> None:
        def run() -> object:
            result = self.settled(self._new[index]())
            if self.reader.loans:
                pending = [x for x in leaves(result) if isinstance(x, Pending)]
                self.effects.require_unwritten_arrays(all_values_of(pending), index)
            return result

        index = example.index
        self._returned[index], error = self._attempt(example, run)
        if error is not None:
            if getattr(error, "example_index", None) != index:
                name_example(error, index, None)
            self.fail(index, error)

    def gather(
        self, collect: Collect, values: Sequence[object], owners: list[Example], indices: list[int]
    ) -> list[Any]:
        """Run the calls of the examples at `indices`, and return the owners' values as tensors."""
        results = Results(self.setting, {}, owners)
        assemble = collect(results, values)
        self.evaluator.executor.extras = results.extras
        return list(assemble(self.evaluator.compute_examples(indices, results.outputs)))

    def end(self, indices: Collection[int]) -> None:
        """Let examples go, and give tensors to those of their values that are still in use."""
        ended = {self.running.pop(index) for index in indices}
        if kept := [x for x in self.builder.let_go(ended) if not x.example.errors]:
            self._keep(kept)
        for example in ended:
            example.source = self._ended
        self.effects.writes.finish()
        for example in ended:  # which spare values refer to
            example.errors = ()
        self._model = self._look_at_model()

    def _keep(self, values: Sequence[Pending]) -> None:
        """Copy values out of the executor, since their examples have ended."""
        small, others = dict[RowType, list[Pending]](), list[Pending]()
        is_data = not self.evaluator.has_gradients()
        for x in values:
            if is_data and type(x) is Pending and x.row_type.numel <= _SMALL_ROW and not x._anchor:
                small.setdefault(x.row_type, []).append(x)
            else:
                others.append(x)
        if others:
            tensors = self.gather(Results.separate, others, [x.example for x in others], [])
            for x, tensor in zip(others, tensors, strict=True):
                x._anchor = x._anchor or Anchor(tensor)
        nobody = Example(source := _Leftovers(self.setting.device), -1)
        for own, members in small.items():
            output = Output(own, packed([x._value for x in members]))
            source.rows[own] = self.evaluator.executor.read(output)
            for row, x in enumerate(members):
                x.example, x._value = nobody, row

    def rest(self) -> bool:
        """Get ready to wait for examples, as all have ended. Tell whether that is worth it."""
        if self.isolation.is_closed or not self.evaluator.is_light():
            return False
        self.evaluator.abandon_rest()
        self.isolation.finish()
        self._last_opened.clear()  # whose closures may hold an example's data
        self._new, self._is_resting = {}, True
        return True

    def wake(self, job: Job, sharing: Sharing) -> bool:
        """Get ready for examples after a rest, if a recorder for this job would be no different."""
        if _parts_of(job) != self._parts or job.setting != self.setting:
            return False
        self.isolation.begin(sharing)
        self.declined.clear()
        self.job.executor.tally.recorders += 1  # as the looks at the model cost about as much
        self._random, self._is_resting = RandomState.capture(self.setting.device), False
        return True

    def finish_round(self) -> None:
        """Fetch what the examples wait for. All their calls have run."""
        self.evaluator.abandon_rest()
        self.reader.catch_up(self._compact)

    def _compact(self) -> None:
        if any(x.errors for x in self.running.values()) or not self.evaluator.worth_compacting():
            return  # one that failed holds values that were never computed
        for index in {loan.example for loan in self.reader.loans}:
            try:
                self.effects.require_unwritten_arrays(all_values_of(self.builder.in_use()), index)
            except RuntimeError as error:
                self.fail(index, error)
        super()._compact()

    def _look_at_model(self) -> list[int]:
        modules = list(self.namespace.modules())
        found = [y for x in modules for y in (*x._parameters.values(), *x._buffers.values())]
        weights = [x for x in found if x is not None]
        return [*map(is_training, modules), *map(id, weights), *versions(weights)]

    def __exit__(self, *_: object) -> None:
        with suppress(NeedsLoop), self.recording():  # which a round has raised already
            self.runner.close()
        self.examples, self.evaluator.fail = list(self.running.values()), None
        super().__exit__()
        if not self._is_resting:
            self.isolation.finish()


def _parts_of(job: Job) -> list[object]:
    """List what a recorder takes for granted of its model, in a form to compare with `==`."""
    modules = job.namespace.all_modules
    weights = [y for x in modules for y in (*x._parameters.values(), *x._buffers.values())]
    options = job.namespace.learned, job.executor.backend, job.traces
    return [*options, *modules, *map(is_training, modules), *map(id, weights)]
