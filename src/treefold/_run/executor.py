"""Plan and run a batch's recorded calls, and keep the values that they make.

One executor serves one batch. It may be given more calls later, which read what earlier ones made.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import Node

from treefold._device.transfers import HOST, Parcel, moved, to_host
from treefold._ir.rows import RowType
from treefold._ir.signature import Signature
from treefold._ir.tape import Calls
from treefold._journal import PLANNING, STEPS, note, phase
from treefold._plan.plan import Column, Output, Plan, StepType
from treefold._plan.planner import make_plan, plan_reading
from treefold._plan.recycling import economise, economise_around, with_frees
from treefold._ragged.arrays import Ints, ints
from treefold._ragged.forecast import Request, sent_ahead
from treefold._ragged.jagged import Jagged
from treefold._run.execution import Backend, Execution, Workspace
from treefold._run.rerun import like, tensor_of
from treefold._run.tally import Tally
from treefold._run.weights import DeferredWeights
from treefold._torch.graph import edge_of
from treefold._torch.internals import in_forward_ad, inside_func_transform
from treefold._torch.mode import TRAINING
from treefold._tuning import counts

Rows = Tensor | list[Tensor]
_CONTIGUOUS = torch.contiguous_format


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


class Executor(Workspace):
    """The computed values of one batch."""

    def __init__(
        self,
        examples: int | None,
        device: torch.device,
        max_rows: int | None = None,
        backend: Backend | None = None,
        tally: Tally | None = None,
    ) -> None:
        if inside_func_transform() or in_forward_ad():
            raise RuntimeError(
                "a batch cannot run inside a torch.func transform or under forward-mode AD; "
                "use backward or torch.autograd.grad"
            )
        super().__init__(examples, device, backend, tally or Tally())
        self.max_rows = max_rows
        self.extras: Sequence[Tensor] = ()
        """Host tensors to go along with the next plan. Their copies follow its outputs."""
        self.learning_constants: list[Node] = []
        """The node in autograd's graph of each loaded tensor that needs a gradient."""

    def afresh(self) -> "Executor":
        """Return an empty executor with the same options, which adds to the same tally."""
        return Executor(self.examples, self.device, self.max_rows, self.backend, self.tally)

    def clear(self) -> None:
        super().clear()
        self._unsent = list[Column]()
        self._constants: set[int] = set()  # columns, which are never dropped
        self._stopped: tuple[Plan, int] | None = None  # one that failed, after so many steps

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
        tally.is_for_batch |= any(x.kind.is_for_batch for x in signatures)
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
