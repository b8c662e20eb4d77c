"""Run recorded calls as batched steps: gather each step's arguments, call it, store its results.

One executor serves one batch. It may be given more calls later, which read what earlier ones made.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import Node

from treefold._device.asserts import CheckedLookups
from treefold._device.transfers import HOST, Parcel, moved, to_host
from treefold._ir.rows import RowType
from treefold._ir.signature import Batch, Signature
from treefold._ir.tape import Calls
from treefold._journal import PLANNING, STEPS, current, note, phase
from treefold._plan.flow import is_differentiable
from treefold._plan.layout import Layout
from treefold._plan.plan import Column, Output, Plan, Step, StepType, Table
from treefold._plan.planner import make_plan, plan_reading
from treefold._plan.recycling import economise, economise_around, with_frees
from treefold._plan.step_values import StepValues
from treefold._ragged.arrays import Ints, ints
from treefold._ragged.forecast import Request, sent_ahead
from treefold._ragged.jagged import Jagged
from treefold._run.blame import StepRun, blame_step
from treefold._run.buffers import Buffers
from treefold._run.known import KnownColumns
from treefold._run.liveness import Liveness
from treefold._run.rerun import like, tensor_of
from treefold._run.tally import Tally
from treefold._run.traffic import run_counted
from treefold._run.weights import DeferredWeights
from treefold._torch.graph import edge_of
from treefold._torch.internals import in_forward_ad, inside_func_transform, is_profiling, versions
from treefold._torch.mode import TRAINING
from treefold._tuning import counts

Rows = Tensor | list[Tensor]
_CONTIGUOUS = torch.contiguous_format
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


class PlanMade(NamedTuple):
    """A journal entry: these calls are about to run."""

    calls: Calls
    plan: Plan


class Needs(NamedTuple):
    """What must outlast a plan."""

    values: Ints
    """The values that may be read later."""
    has_gradients: bool
    """Whether backward may follow, which needs every row of the buffers to keep its place."""


class Whole(NamedTuple):
    """A column that is not stored, with the value of each row."""

    values: Ints
    type: RowType
    rows: Tensor | Jagged | list[Tensor]


class Execution:
    """One plan while it runs. It is `early` if more will follow."""

    def __init__(
        self, executor: "Executor", plan: Plan, signatures: Sequence[Signature], early: bool
    ) -> None:
        self._executor, self.plan, self._early = executor, plan, early
        self.signatures = signatures
        """The signature of each step type."""
        self.buffers, self.kept, self.memo = executor._buffers, executor._kept, dict[int, Any]()
        """A backend keeps what it likes in `kept` for the batch, and in `memo` for the plan."""
        self.liveness = executor._liveness if executor._liveness.is_on else None
        self.in_kernels: set[int] = set()
        """The step types of fixed sizes whose traces may run as kernels, as all others may."""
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
        self._executor.tally.add_walk(
            len(steps), zip(self.signatures, map(int, calls), strict=False)
        )
        for step in self.plan.steps[steps.start : steps.stop] if current.journal else ():
            examples = self.plan.examples[step.calls]
            note(StepRun(self.signatures[step.step_type], Batch(len(examples), ()), examples, True))
        if self.liveness:
            walk.follow(self.liveness, self.plan)
        if self._early:
            is_data = [not self.buffers.tracks([column]) for column in columns]
            self._executor.layout.is_data[columns.start : columns.stop] = is_data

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
            kernels = partial(run_counted, self._executor.tally, None)
        elif signature.is_across or step.step_type in self.in_kernels:
            kernels = self._executor.kernels
        return Batch(calls.stop - calls.start, tensors, offsets, step.sizes, kernels)

    def _run_segment(self, signature: Signature, steps: Iterable[Step]) -> None:
        executor, plan, early, buffers = self._executor, self.plan, self._early, self.buffers
        # Steps on varying sizes have many rows, and no user's code that could write to them.
        varies, journal = any(slot.type.varies for slot in signature.arguments), current.journal
        run = signature.run if varies else executor._weights.runner(signature)
        if is_profiling():
            run = torch.profiler.record_function(signature.name)(run)
        has_gradients = signature.mode.grad
        liveness = self.liveness if has_gradients else None
        if liveness and not any(is_differentiable(x.type) for x in signature.results):
            liveness = None
        run_step: Callable[[Batch], Sequence[Tensor | Jagged]] = run
        for step in steps:
            if liveness:
                values = StepValues(plan, self.done, step)
                run_step = partial(liveness.run, run, values, signature, executor.device)
            batch = self._arguments(signature, step)
            executor.tally.add_step(signature, batch.rows)
            if journal:
                shown = batch if journal.is_for_check else Batch(batch.rows, ())
                note(StepRun(signature, shown, plan.examples[step.calls]))
            try:
                before = varies or versions(batch.tensors)
                known = executor._known and executor._known.integers(step.reads, batch.tensors)
                if known:
                    with CheckedLookups(known):
                        results = run_step(batch)
                else:
                    results = run_step(batch)
                if not varies and versions(batch.tensors) != before:
                    raise RuntimeError("an operation writes to its arguments for some values only")
            except Exception as error:
                failed = StepRun(signature, batch, plan.examples[step.calls])
                blame_step(error, failed, executor.examples, executor.device)
                raise
            buffers.add(step.results, results)
            if early:  # for the plans to come
                for column, x in zip(step.results, results, strict=True):
                    executor.layout.is_data[column.number] = not x.requires_grad
            if not has_gradients and any(map(_REQUIRES_GRAD, results)):
                # The operation has turned gradients on again.
                executor._liveness.note_learning(plan.results.of_steps(self.done, self.done + 1))
            del results, batch  # before the next step makes its own
            self.done += 1
            if step.frees:
                buffers.free(step.frees)
        buffers.end_segment()


class Executor:
    """The computed values of one batch. `examples` is how many it has, for error messages."""

    def __init__(
        self,
        examples: int | None,
        device: torch.device,
        max_rows: int | None = None,
        backend: Backend | None = None,
    ) -> None:
        if inside_func_transform() or in_forward_ad():
            raise RuntimeError(
                "a batch cannot run inside a torch.func transform or under forward-mode AD; "
                "use backward or torch.autograd.grad"
            )
        self.examples, self.device = examples, device
        self.max_rows, self.backend = max_rows, backend
        self.tally = Tally()
        self.extras: Sequence[Tensor] = ()
        """Host tensors to go along with the next plan. Their copies follow its outputs."""
        self.learning_constants: list[Node] = []
        """The node in autograd's graph of each loaded tensor that needs a gradient."""
        self.clear()

    def afresh(self) -> "Executor":
        """Return an empty executor with the same options, which adds to the same tally."""
        new = Executor(self.examples, self.device, self.max_rows, self.backend)
        new.tally = self.tally
        return new

    def clear(self) -> None:
        """Forget all values."""
        self.layout = Layout(stores_all=bool(self.backend and self.backend.walks))
        self._buffers, self._weights = Buffers(self.device), DeferredWeights()
        self._known, self._unsent = KnownColumns(), list[Column]()
        self._kept: dict[object, Any] = {}
        self._kernels = self.backend.kernels(self._kept) if self.backend else None
        self._liveness = Liveness()
        self._constants: set[int] = set()  # columns, which are never dropped
        self._stopped: tuple[Plan, int] | None = None  # one that failed, after so many steps

    @property
    def kernels(self) -> Callable[..., bool | None]:
        """What runs a trace's nodes on the host, by compiled code where there is some."""
        return partial(run_counted, self.tally, self._kernels)

    def load(
        self, values: Ints, rows: Rows, device: torch.device | None = None, constant: bool = True
    ) -> None:
        """Load values that no call makes: a row of the tensor, or an item of the list, for each.

        `device` is as in their type. Data on the host goes home along with the next plan. Later
        calls may use a `constant` though no pending value refers to it.
        """
        type, tensors = type_of_column(rows, device), as_list(rows)
        column = Column(self.layout.add_constants(type, values), type, None)
        if constant:
            self._constants.add(column.number)
        if any(x.requires_grad for x in tensors):
            self.learning_constants += [edge_of(x)[0] for x in tensors if x.requires_grad]
            parts = values[:, None] if isinstance(rows, list) else [values]
            pairs = zip(parts, tensors, strict=True)
            tensors = [self._liveness.given(y, x) if x.requires_grad else x for y, x in pairs]
        else:
            self.layout.is_data[column.number] = 1
        if self.device != HOST and goes_by_parcel(rows, device):
            self._known[column.number] = rows
            return self._unsent.append(column)
        tensors = [moved(x, device or self.device) for x in tensors]
        self._buffers.add([column], [tensors if isinstance(rows, list) else tensors[0]])

    def whole_columns(self, values: Ints) -> list[Whole]:
        """Find the columns of data that can be cut down to these distinct values without a copy."""
        layout, found = self.layout, []
        values = values[np.lexsort((layout.row_of[values], layout.column_of[values]))]
        numbers, starts, counts = np.unique(
            layout.column_of[values], return_index=True, return_counts=True
        )
        is_unstored = (layout.starts[numbers] < 0) & (layout.is_data[numbers] > 0)
        for number, start, count in np.stack([numbers, starts, counts], 1)[is_unstored].tolist():
            if number not in self._constants:
                rows, own = self._buffers.column(number), values[start : start + count]
                if count == layout.sizes[number]:
                    found.append(Whole(own, layout.types[number], rows))
                elif type(rows) is Jagged and rows.may_be_apart:
                    found.append(Whole(own, layout.types[number], rows.take(layout.row_of[own])))
        return found

    def load_whole(self, values: Ints, column: Whole) -> None:
        """Take a column from before `clear`, without a copy. Its rows are now these values."""
        number = self.layout.add_constants(column.type, values)
        self.layout.is_data[number] = 1
        self._buffers.add([Column(number, column.type, None)], [column.rows])

    def run(
        self,
        signatures: Sequence[Signature],
        calls: Calls,
        outputs: Sequence[Output] = (),
        early: bool = False,
        last: bool = False,
        needs: Needs | None = None,
    ) -> list[Any]:
        """Plan and run all the calls, and return a tensor for each of `outputs`.

        They run `early` if the batch's outputs are not known yet.
        With `last`, nothing ran before or will be read after, so values may be dropped on the way.
        With `needs`, all values that they do not name are dropped.
        """
        layout, buffers = self.layout, self._buffers
        before = dict(layout.buffer_sizes) if needs else {}
        with phase(PLANNING):
            plan = make_plan(
                layout, signatures, calls, outputs, self.max_rows, early, carries=early
            )
        note(PlanMade(calls, plan))
        if needs:
            layout.reserve(int(needs.values.max(initial=0)) + 1)
            kept = self._constants.union(layout.column_of[needs.values].tolist())
            if needs.has_gradients:
                plan = with_frees(plan, kept)
            else:
                plan = economise_around(plan, layout, before, kept)
        with phase(STEPS):
            tensors = self.execute(plan, signatures, early, last)
        if needs:
            buffers.free(set(buffers.unstored()) - kept)
        return tensors

    def execute(
        self,
        plan: Plan,
        signatures: Sequence[Signature],
        early: bool = False,
        last: bool = False,
        parcel: Parcel | None = None,
    ) -> list[Any]:
        """Run a plan that was made for the values that are loaded, in the same order.

        `parcel` is what `parcel_for` gives, if that was made ahead.
        """
        signatures = [_signature(step_type, signatures) for step_type in plan.step_types]
        has_gradients = any(x.mode.grad for x in signatures)
        is_across = any(x.across_sizes for x in plan.step_types)
        if last and not (torch.is_grad_enabled() or has_gradients):
            plan = economise(plan)
        elif last and is_across:  # whose columns are large
            plan = with_frees(plan)
        buffers, liveness, tally = self._buffers, self._liveness, self.tally
        if not plan.is_uniform and (self.learning_constants or has_gradients):
            liveness.is_on = True
        if liveness.is_on:
            liveness.begin(plan)
        tally.calls += len(plan.order)
        tally.steps += len(plan.steps)
        tally.plans += bool(plan.steps)
        counts.steps += len(plan.steps)
        tally.beats_any_loop |= any(x.kind.is_for_batch for x in signatures)
        extras = self._begin(plan, None if plan.recycled else parcel)
        execution = Execution(self, plan, signatures, early)
        try:
            if self.backend and plan.steps:
                self.backend(execution)
            elif self.device != HOST and is_across:
                with sent_ahead(_requests(plan, signatures), self.device):
                    execution.run(range(len(plan.steps)))
            else:
                execution.run(range(len(plan.steps)))
        except Exception:
            self._stopped = plan, execution.done
            raise
        # One gather each, so that backward from one output never enters the graph of another.
        found = [(read.whole or read.pieces, buffers.gather([read])[0]) for read in plan.outputs]
        tensors = [x.clone() if direct and type(x) is not Jagged else x for direct, x in found]
        return [*map(self._handed_out, plan.wanted, tensors), *[x.clone() for x in extras]]

    def _handed_out(self, output: Output, x: Tensor | Jagged) -> Rows | Jagged:
        liveness = self._liveness if self._liveness.is_on and x.requires_grad else None
        if not output.is_apart:
            return like(x, *liveness.returned([output.values], [tensor_of(x)])) if liveness else x
        # Each must be writable, which the rows of `unbind` are not. A device would launch a kernel
        # for each copy.
        is_split = isinstance(x, Tensor) and not x.is_cpu and len(x) > 0
        rows = x.unsafe_split(1) if isinstance(x, Tensor) and is_split else x.unbind()
        rows = liveness.returned(output.values.tolist(), rows) if liveness else rows
        return [
            row.squeeze(0) if is_split else row.clone(memory_format=_CONTIGUOUS) for row in rows
        ]

    def expect_reads(self) -> None:
        """Note that values may be read after the last plan, so backward may start anywhere."""
        self._liveness.is_on |= torch.is_grad_enabled()

    def _begin(self, plan: Plan, parcel: Parcel | None) -> Sequence[Tensor]:
        """Send all that the steps need from the host in one copy, and return the extras."""
        columns, extras, self._unsent, self.extras = self._unsent, self.extras, [], ()
        with TRAINING.entered():
            if self.device == HOST:
                self._buffers.begin(plan, torch.from_numpy(plan.indices))
                return extras
            constants = [self._known[column.number] for column in columns]
            sent = iter((parcel or parcel_for(plan, constants, extras)).on(self.device))
            indices = next(sent)
            for column, rows in zip(columns, constants, strict=True):
                own = [next(sent) for _ in rows] if isinstance(rows, list) else next(sent)
                self._buffers.add([column], [own])
            self._buffers.begin(plan, indices)
        self._known.begin(plan)
        return list(sent)

    def read(self, output: Output) -> Tensor:
        """Return values of one type, which are computed already, as a new tensor."""
        found = self.read_column(output)
        return found.rows.clone() if isinstance(found, Jagged) else found

    def read_column(self, output: Output) -> Tensor | Jagged:
        """Return computed values, whose sizes may differ. The caller must not change them."""
        self.tally.reads += 1
        found: Tensor | Jagged = self.execute(plan_reading(self.layout, output), ())[0]
        return found

    def take_back(self, first: int) -> None:
        """Undo what is left of a plan that has failed, whose first column was this one.

        The steps that ran stand, since their operands may have been freed.
        """
        layout, buffers = self.layout, self._buffers
        if self._stopped:
            (plan, done), self._stopped = self._stopped, None
            made = [x for step in plan.steps[:done] for x in step.results]
            first += len(made)
            reads = [x for step in plan.steps[done:] for x in step.reads] + plan.outputs
            wanted = {source for read in reads for source in read.sources}
            with TRAINING.entered():
                buffers.end_segment()
                for column in made:
                    if column.rows and column.number in wanted and layout.starts[column.number] < 0:
                        buffers.unstore(column)  # its rows were only lent for this plan
        layout.take_back(first)
        layout.starts[buffers.unstored()] = -1

    def forget_weights(self) -> None:
        """Drop what was derived from weights, which may have changed or been frozen since."""
        self._kept.clear()
        self._weights = DeferredWeights()

    def bytes_from(self, first: int) -> int:
        """Return the bytes in the columns from this one on, if none of them has been freed."""
        layout, total = self.layout, 0
        for column, type in enumerate(layout.types[first:], first):
            if type.varies:
                total += self._buffers.bytes_in(column)
            else:
                total += layout.sizes.item(column) * type.numel * type.dtype.itemsize
        return total

    def bytes_held(self) -> int:
        """Return the bytes in all the columns that have not been freed."""
        sizes, buffers = self.layout.buffer_sizes, self._buffers
        stored = sum(rows * x.numel * x.dtype.itemsize for x, rows in sizes.items())
        return stored + sum(map(buffers.bytes_in, buffers.unstored()))

    def fetch(self, values: Sequence[int]) -> list[Tensor]:
        """Return computed values on the host, not to be written to. It waits for a device once."""
        layout, chosen = self.layout, ints(values)
        numbers = layout.column_of[chosen].tolist()
        columns: dict[int, Any] = {}
        for number, size in Counter(numbers).items():
            known = self._known.get(number)
            x = self._buffers.look_at(layout.column(number)) if known is None else known
            x = x.contiguous() if isinstance(x, Tensor) and not x.is_cpu else x
            # Splitting a column whole is several times cheaper per row than indexing it.
            columns[number] = x.unbind() if isinstance(x, Tensor) and 4 * size >= len(x) else x
        rows = [columns[x][row] for x, row in zip(numbers, layout.row_of[chosen].tolist())]  # noqa: B905
        return rows if all(x.is_cpu for x in rows) else to_host(rows)


def _requests(plan: Plan, signatures: Sequence[Signature]) -> Iterable[Request]:
    for step in plan.steps:
        if step.sizes is not None:
            signature = signatures[step.step_type]
            yield from signature.kind.requests(signature, step.sizes)


def _signature(step_type: StepType, signatures: Sequence[Signature]) -> Signature:
    own = signatures[step_type.signature]
    return own.across(step_type.arguments, step_type.results) if step_type.across_sizes else own


def type_of_column(rows: Rows, device: torch.device | None) -> RowType:
    type = RowType.of(rows[0]).pattern if isinstance(rows, list) else RowType.of_rows(rows)
    return type.on(device)


def as_list(rows: Rows) -> list[Tensor]:
    return rows if isinstance(rows, list) else [rows]


def goes_by_parcel(rows: Rows, device: torch.device | None) -> bool:
    """Tell whether constants can travel to the model's device in the plan's one copy."""
    return device is None and all(x.is_cpu and not x.requires_grad for x in as_list(rows))


def parcel_for(plan: Plan, constants: Sequence[Rows], extras: Sequence[Tensor]) -> Parcel:
    """Pack a plan's indices, constants and extras for one copy to a device."""
    tensors = [x for rows in constants for x in as_list(rows)]
    return Parcel([torch.from_numpy(plan.indices), *tensors, *extras])
