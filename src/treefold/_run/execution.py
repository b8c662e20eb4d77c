"""Run the steps of one plan: gather each step's arguments, call it, and store its results."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from treefold._device.asserts import CheckedLookups
from treefold._ir.signature import Batch, Signature
from treefold._journal import current, note
from treefold._plan.flow import is_differentiable
from treefold._plan.layout import Layout
from treefold._plan.plan import Plan, Step, Table
from treefold._plan.step_values import StepValues
from treefold._ragged.arrays import Ints
from treefold._ragged.jagged import Jagged
from treefold._run.blame import StepRun, blame_step
from treefold._run.buffers import Buffers
from treefold._run.known import KnownColumns
from treefold._run.liveness import Liveness
from treefold._run.tally import Tally
from treefold._run.traffic import run_counted
from treefold._run.weights import DeferredWeights
from treefold._torch.internals import is_profiling, versions
from treefold._torch.mode import TRAINING
from treefold._tuning import counts

_REQUIRES_GRAD = attrgetter("requires_grad")


class Backend(Protocol):
    """A compiler, which is a layer above. It runs a plan's steps in place of the executor."""

    @property
    def walks(self) -> bool:
        """Whether plans are to have a table, by which it can run many steps in one call."""

    def __call__(self, execution: "Execution") -> None:
        """Run all the steps of a plan. Those that it has no code for go to `execution.run`."""

    def kernels(self, kept: dict[object, Any]) -> Callable[..., bool | None]:
        """Return what runs traces by compiled code. It keeps a batch's packed weights in `kept`."""

    @property
    def may_scan(self) -> bool:
        """Whether it is time to compile loops."""

    def scan(
        self,
        trace: Any,
        values: list[Any],
        sizes: tuple[float, ...],
        states: Sequence[int | None],
        lengths: Ints,
    ) -> list[tuple[Tensor, Ints]] | None:
        """Run a trace as the body of loops of these lengths, or return None if it cannot yet.

        The `values` are for all the turns. `states` has, for each result, the argument that it
        replaces in the next turn, if any. A result comes with the row of each turn. This raises if
        the loop cannot be compiled.
        """


class Compiled(Protocol):
    """Some steps that compiled code has run."""

    def follow(self, liveness: Liveness, plan: Plan) -> None:
        """Make their backward go by which calls are live."""


class Workspace:
    """What the plans of one batch share. `examples` is how many it has, for error messages."""

    def __init__(
        self, examples: int | None, device: torch.device, backend: Backend | None, tally: Tally
    ) -> None:
        self.examples, self.device, self.backend, self.tally = examples, device, backend, tally
        self.clear()

    def clear(self) -> None:
        """Forget all values."""
        backend = self.backend
        self.layout = Layout(stores_all=bool(backend and backend.walks))
        self._buffers, self._weights = Buffers(self.device), DeferredWeights()
        self._known, self._liveness = KnownColumns(), Liveness()
        self._kept: dict[object, Any] = {}
        self._kernels = backend.kernels(self._kept) if backend else None

    @property
    def kernels(self) -> Callable[..., bool | None]:
        """What runs a trace's nodes on the host, by compiled code where there is some."""
        return partial(run_counted, self.tally, self._kernels)


class Execution:
    """One plan while it runs. It is `early` if more will follow."""

    def __init__(
        self, workspace: Workspace, plan: Plan, signatures: Sequence[Signature], early: bool
    ) -> None:
        self._workspace, self.plan, self._early = workspace, plan, early
        self.signatures = signatures
        """The signature of each step type."""
        self.buffers, self.kept, self.memo = workspace._buffers, workspace._kept, dict[int, Any]()
        """A backend keeps what it likes in `kept` for the batch, and in `memo` for the plan."""
        self.liveness = workspace._liveness if workspace._liveness.is_on else None
        self.in_kernels: set[int] = set()
        """The step types of fixed sizes whose traces may run as kernels, as all others may."""
        self._counted = partial(run_counted, workspace.tally, None)
        self.done = 0
        """How many steps have run."""

    @property
    def table(self) -> Table:
        assert self.plan.table is not None
        return self.plan.table

    def run(self, steps: range) -> None:
        """Run a range of the plan's steps in torch."""
        self.done = steps.start
        chosen = self.plan.steps[steps.start : steps.stop]
        for step_type, own in groupby(chosen, attrgetter("step_type")):
            with self.signatures[step_type].mode.entered():
                self._run_segment(self.signatures[step_type], own)

    def ran(self, steps: range, columns: range, walk: Compiled) -> None:
        """Note steps that compiled code has run."""
        self.done = steps.stop
        counts.compiled_steps += len(steps)
        step_types, edges = self.table.step_types[steps.start : steps.stop], self.table.calls
        calls = np.bincount(step_types, np.diff(edges[steps.start : steps.stop + 1])).tolist()
        self._workspace.tally.add_walk(
            len(steps), zip(self.signatures, map(int, calls), strict=False)
        )
        for step in self.plan.steps[steps.start : steps.stop] if current.journal else ():
            examples = self.plan.examples[step.calls]
            note(StepRun(self.signatures[step.step_type], Batch(len(examples), ()), examples, True))
        if self.liveness:
            walk.follow(self.liveness, self.plan)
        if self._early:
            is_data = [not self.buffers.tracks([column]) for column in columns]
            self._workspace.layout.is_data[columns.start : columns.stop] = is_data

    def sample(self, place: int) -> Batch:
        """Return a batch with two copies of a step's first call, outside autograd."""
        step = self.plan.steps[place]
        signature = self.signatures[step.step_type]
        with TRAINING.entered(), torch.no_grad():
            return self._arguments(signature, step).take(signature.arguments, [0, 0])

    def _arguments(self, signature: Signature, step: Step) -> Batch:
        buffers, calls = self.buffers, step.calls
        offsets: Sequence[Tensor] = ()
        if step.offsets:
            devices = {index: type.device for type, index in signature.arguments}
            offsets = [buffers.offsets(x, devices.get(i)) for i, x in enumerate(step.offsets)]
        tensors = buffers.gather(step.reads)
        kernels: Callable[..., bool | None] | None = None
        if signature.kind.is_torch_call:  # which has no kernel, but its traffic counts
            kernels = self._counted
        elif signature.is_across or step.step_type in self.in_kernels:
            kernels = self._workspace.kernels
        return Batch(calls.stop - calls.start, tensors, offsets, step.sizes, kernels)

    def _run_segment(self, signature: Signature, steps: Iterable[Step]) -> None:
        workspace, plan, early, buffers = self._workspace, self.plan, self._early, self.buffers
        # Steps on varying sizes have many rows, and no user's code that could write to them.
        varies, journal = any(slot.type.varies for slot in signature.arguments), current.journal
        run = signature.run if varies else workspace._weights.runner(signature)
        if is_profiling():
            run = torch.profiler.record_function(signature.name)(run)
        has_gradients = signature.mode.grad
        liveness = self.liveness if has_gradients else None
        if liveness and not any(is_differentiable(x.type) for x in signature.results):
            liveness = None
        run_step: Callable[[Batch], Sequence[Tensor | Jagged]] = run
        for step in steps:
            if liveness:
                workspace.tally.followed += 1
                values = StepValues(plan, self.done, step)
                run_step = partial(liveness.run, run, values, signature, workspace.device)
            batch = self._arguments(signature, step)
            workspace.tally.add_step(signature, batch.rows)
            if journal:
                shown = batch if journal.is_for_check else Batch(batch.rows, ())
                note(StepRun(signature, shown, plan.examples[step.calls]))
            try:
                before = varies or versions(batch.tensors)
                known = workspace._known and workspace._known.integers(step.reads, batch.tensors)
                if known:
                    with CheckedLookups(known):
                        results = run_step(batch)
                else:
                    results = run_step(batch)
                if not varies and versions(batch.tensors) != before:
                    raise RuntimeError("an operation writes to its arguments for some values only")
            except Exception as error:
                failed = StepRun(signature, batch, plan.examples[step.calls])
                blame_step(error, failed, workspace.examples, workspace.device)
                raise
            buffers.add(step.results, results)
            if early:  # for the plans to come
                for column, x in zip(step.results, results, strict=True):
                    workspace.layout.is_data[column.number] = not x.requires_grad
            if not has_gradients and any(map(_REQUIRES_GRAD, results)):
                # The operation has turned gradients on again.
                workspace._liveness.note_learning(plan.results.of_steps(self.done, self.done + 1))
            del results, batch  # before the next step makes its own
            self.done += 1
            if step.frees:
                buffers.free(step.frees)
        buffers.end_segment()
