"""Run recorded calls as batched steps. More calls may follow, and read what earlier ones made."""

from collections.abc import Callable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from treefold._engine.arrays import Ints, ints
from treefold._engine.blame import failing_row, name_example, name_operation, profiled
from treefold._engine.buffers import Buffers
from treefold._engine.discarded import EarlySteps
from treefold._engine.interception import Interceptor
from treefold._engine.internals import in_forward_ad, inside_func_transform, versions
from treefold._engine.layout import Layout, Read, Values
from treefold._engine.mode import TRAINING
from treefold._engine.recycling import last_uses, recycle
from treefold._engine.schedule import Plan, Step, schedule
from treefold._engine.signature import Batch, RowType, Signature
from treefold._engine.tape import EXAMPLE, Calls

_MIN_RECYCLED = 2**20  # numbers in the buffers; fewer do not repay the planning

Observer = Callable[[Signature, Batch, Ints], None]
"""Is shown each step before it runs: its signature, its arguments, and each row's example.
If it has a method `planned`, that is first shown the calls and their schedule."""


class Stretch(NamedTuple):
    """Like steps in a row."""

    signature: Signature
    steps: list[Step]
    indices: Tensor
    buffers: Buffers

    def sample(self) -> Batch:
        """Two copies of the first call, outside autograd."""
        step = self.steps[0]
        with TRAINING.entered(), torch.no_grad():
            tensors = self.buffers.gather(step.reads, self.indices)
            batch = Batch(0, tensors, [self.indices[x] for x in step.offsets])
            return batch.take(self.signature.arguments, [0, 0])


Fuser = Callable[[Stretch, Callable[[Stretch], None]], None]
"""Runs a stretch in its own way and stores the results, or hands it to the function given."""


class Executor:
    """The computed values of one batch of examples."""

    def __init__(
        self,
        examples: int | None,
        device: torch.device,
        max_rows: int | None = None,
        observer: Observer | None = None,
        fuser: Fuser | None = None,
    ) -> None:
        if inside_func_transform() or in_forward_ad():
            raise RuntimeError(
                "a batch cannot run inside a torch.func transform or under forward-mode AD; "
                "use backward or torch.autograd.grad"
            )
        self.examples, self.device = examples, device
        self.max_rows, self.observer, self._fuser = max_rows, observer, fuser
        self.early_steps = EarlySteps()
        self.clear()

    def clear(self) -> None:
        """Forget all values."""
        self.layout = Layout(stores_all=self._fuser is not None)
        self._buffers = Buffers(self.layout, self.device)
        self._interceptor = Interceptor()

    def suspend(self) -> tuple[Layout, dict[int, Tensor]]:
        """What `resume` needs to execute a plan elsewhere, when only constants are loaded."""
        self.layout.slab_of = self.layout.row_of = ints([])
        return self.layout, self._buffers.unstored

    def resume(self, layout: Layout, constants: dict[int, Tensor]) -> None:
        self.layout, self._buffers = layout, Buffers(layout, self.device)
        self._buffers.unstored.update(constants)

    def load(self, values: Ints, tensor: Tensor) -> None:
        """Give values that no call makes: a row of the tensor for each."""
        type = RowType(tensor.shape[1:], tensor.dtype)
        slab = self.layout.add_slabs([type], values, ints([len(values)]))
        self._buffers.add(slab, [tensor])

    def run(
        self,
        signatures: Sequence[Signature],
        calls: Calls,
        outputs: Sequence[Values] = (),
        early: Ints | None = None,
        last: bool = False,
    ) -> list[Tensor]:
        """Run all the calls, and return a tensor for each of `outputs`.

        If the batch's outputs are not known yet, `early` gives the calls' numbers on their tape.
        With `last`, nothing else will be read, so values may be dropped on the way.
        """
        plan = schedule(self.layout, signatures, calls, outputs, self.max_rows, early is not None)
        getattr(self.observer, "planned", lambda *_: None)(calls, plan)
        return self.execute(plan, calls.table[plan.order, EXAMPLE], early, last)

    def execute(
        self, plan: Plan, examples: Ints, early: Ints | None = None, last: bool = False
    ) -> list[Tensor]:
        """Run a plan that was made with this layout. `examples` says whose each call is."""
        buffers = self._buffers
        plan, unneeded = self._economise(plan) if last else (plan, {})
        indices = self._to_device(plan.indices)
        buffers.prepare()

        def run(stretch: Stretch) -> None:
            for _, signature, rows, reads, offsets, first_slab in stretch.steps:
                tensors = buffers.gather(reads, indices)
                batch = Batch(rows.stop - rows.start, tensors, [indices[x] for x in offsets])
                if early is not None and signature.mode.grad:
                    tensors[:] = [
                        x[:] if read.whole else x for read, x in zip(reads, tensors, strict=True)
                    ]
                    self.early_steps.add(early[plan.order[rows]], signature.arguments, batch)
                buffers.add(first_slab, self._step(signature, batch, examples, rows))
                if unneeded:
                    buffers.drop(unneeded.get(rows.start, ()))
            buffers.end_stretch()

        for (_, signature), like in groupby(plan.steps, attrgetter("kind", "signature")):
            stretch = Stretch(signature, list(like), indices, buffers)
            with signature.mode.entered():
                # A kernel's gradients could not be masked, as those of early steps are.
                if self._fuser and (early is None or not signature.mode.grad):
                    self._fuser(stretch, run)
                else:
                    run(stretch)
        return self._copies(plan.outputs, indices)

    def _economise(self, plan: Plan) -> tuple[Plan, dict[int, list[int]]]:
        """Without gradients, recycle rows. Also list the whole slabs to drop after each step."""
        layout = self.layout
        if torch.is_grad_enabled() or any(x.signature.mode.grad for x in plan.steps):
            return plan, {}
        size = sum(n * x.shape.numel() for x, n in layout.buffer_sizes.items())
        if size > _MIN_RECYCLED and plan.steps:
            plan = plan._replace(indices=plan.indices.copy())
            self._buffers.recycled = {
                b: self._to_device(x) for b, x in recycle(layout, plan).items()
            }
        return plan, last_uses(layout, plan)

    def fetch(self, values: Sequence[int]) -> list[Tensor]:
        """Computed values on the host, only to be looked at. The device is waited for once."""
        rows = self._buffers.rows(values)
        return rows if self.device.type == "cpu" else to_host(rows)

    def read(self, values: Values) -> Tensor:
        """Values that are computed already, as a new tensor."""
        reads, indices = self.layout.reads(
            [values.type], values.numbers, ints([len(values.numbers)])
        )
        self._buffers.prepare()
        return self._copies(reads, self._to_device(indices))[0]

    def _step(
        self, signature: Signature, batch: Batch, examples: Ints, rows: slice
    ) -> Sequence[Tensor]:
        if self.observer:
            self.observer(signature, batch, examples[rows])
        try:
            before = versions(batch.tensors)
            with profiled(signature):
                results = self._interceptor.run(signature, batch)
            if versions(batch.tensors) != before:
                raise RuntimeError("an operation writes to its arguments for some values only")
            return results
        except Exception as error:
            row = failing_row(signature, batch, error, self.device)
            if row is None:
                error.add_note(
                    f"  example:   none fails alone, only these {batch.rows} calls together"
                )
            else:
                name_example(error, int(examples[rows][row]), self.examples)
            name_operation(error, signature.name, signature.arguments)
            raise

    def _copies(self, reads: Sequence[Read], indices: Tensor) -> list[Tensor]:
        # One gather each, so that backward from one output never enters the graph of another.
        tensors = [self._buffers.gather([read], indices)[0] for read in reads]
        return [x.clone() if read.whole else x for read, x in zip(reads, tensors, strict=True)]

    def _to_device(self, indices: Ints) -> Tensor:
        with TRAINING.entered():
            return torch.from_numpy(indices).to(self.device, non_blocking=True)


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copy tensors of any types in one transfer."""
    if not tensors:
        return []
    parts = [x.flatten().contiguous().view(torch.uint8) for x in tensors]
    copies = torch.cat(parts).cpu().split([len(part) for part in parts])
    return [
        copy.clone().view(x.dtype).view(x.shape) for copy, x in zip(copies, tensors, strict=True)
    ]
