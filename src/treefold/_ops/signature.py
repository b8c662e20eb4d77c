"""Run an operation on a batch, and hold its results to the types that its probe found."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treefold._device.transfers import numbers_of
from treefold._ir.containers import leaves, split
from treefold._ir.outcome import ChangedOutcome, NeedsLoop, Outcome
from treefold._ir.rows import RowType, Slot
from treefold._ir.signature import Batch, Signature, Traceable
from treefold._ir.structure import (
    Container,
    Static,
    Structure,
    call_with,
    is_flat,
    is_positional,
    is_single,
    on_devices,
    parts_of,
    show,
    slots,
)
from treefold._ir.values import changed_after_recording, materialise
from treefold._ops.context import INSIDE_OPERATION, context
from treefold._ops.surroundings import NONE, Surroundings
from treefold._ops.target import OwnFunction, Target, identity
from treefold._ragged.ragged import Ragged
from treefold._state.places import Place
from treefold._torch.internals import version, without_function_modes
from treefold._torch.mode import Mode

_TRAITS = attrgetter("__class__", "dtype", "shape")


class Recorded(Signature):
    """That of calls which an example makes. They run under `mode`, and were made in `call_mode`."""

    target: Target
    structure: Structure
    outcome: Outcome
    call_mode: Mode
    surroundings: Surroundings = NONE

    def undone(self) -> AbstractContextManager[None]:
        """A block in which steps leave no change in Python's state."""
        return nullcontext()


class Unchanged:
    """Notes the tensors that a call shares with others, which must be the same when it runs."""

    def __init__(self, statics: Sequence[Any]) -> None:
        self._versions = [(x, version(x)) for x in statics if isinstance(x, Tensor)]

    def require(self) -> None:
        for tensor, before in self._versions:
            if version(tensor) != before:
                raise changed_after_recording(tensor)


class OperationSignature(Recorded):
    """That of calls to a `batched` function. `title` gives a target's name, when one is needed."""

    written: Sequence[Place[Any]] = ()
    """If it mixes rows on purpose, what its steps change. They may then change more."""
    mixes_rows = False
    vet: Callable[[Batch], str] | None = None
    """For calls that were not probed in this batch: from a sample, why they must run singly."""

    def __init__(
        self,
        target: Target,
        structure: Structure,
        outcome: Outcome,
        mode: Mode,
        title: Callable[[Target], str],
    ) -> None:
        parts = parts_of(structure)
        arguments = tuple([x for x in parts if isinstance(x, Slot)])
        written = tuple([arguments[i] for i in outcome.overwrites])
        results = slots(outcome.results) + written
        lists = len([slot for slot in arguments if slot.list_index >= 0])
        # A tensor that is written to under no_grad keeps its gradient, so its copy must.
        outer = mode._replace(grad=not mode.inference) if written else mode
        super().__init__(arguments, results, lists, outer)
        self.target, self.structure, self.outcome = target, structure, outcome
        self.call_mode, self._title = mode, title
        self._unchanged = Unchanged([x.value for x in parts if isinstance(x, Static)])
        self._is_flat = is_positional(structure) and not outcome.overwrites
        self._rows, self._promised = -1, list[Any]()  # the results' traits in the last step
        self._is_tuple = is_flat(outcome.results)
        self._is_plain = not written and (self._is_tuple or is_single(outcome.results))

    @property
    def name(self) -> str:
        return self._title(self.target)

    def run(self, batch: Batch) -> Sequence[Tensor]:
        self._unchanged.require()
        if self.vet:
            self.obstacle, self.vet = self.vet(batch), None
            self.singly = bool(self.obstacle)
        if self.singly:
            rows = [self._compute(batch.take(self.arguments, [i])) for i in range(batch.rows)]
            return list(map(torch.cat, zip(*rows, strict=True)))
        if self.surroundings.hold():
            return self._run_here(batch)
        with self.surroundings.entered():
            return self._run_here(batch)

    def _run_here(self, batch: Batch) -> Sequence[Tensor]:
        if self._is_flat:  # the usual step, with as little Python as will do
            before, context.recorder = context.recorder, INSIDE_OPERATION
            try:
                result = self.target.function(*batch.tensors)
            finally:
                context.recorder = before
            results = self._checked(result, batch)
        else:
            results = self._compute(batch)
        if not (self.surroundings.surely_hold() or self.mixes_rows):
            self._require_no_effect()
        return results

    def _require_no_effect(self) -> None:
        """The probe saw none, but one may come of other numbers."""
        snapshot = self.surroundings.snapshot
        if changes := snapshot.changes(bulk=False):
            raise NeedsLoop(
                f"the operation {self.name} changes {snapshot.name(changes[0])!r} for some values, "
                "once for all the calls in its step. Return the value instead."
            )

    @contextmanager
    def undone(self) -> Iterator[None]:
        saved = [(place, place.save()) for place in self.written]
        try:
            yield
        finally:
            for place, old in saved:
                if place.can_put(old):
                    place.put(old)

    def traceable(self) -> Traceable | None:
        function = self.target.function
        own = function if isinstance(function, OwnFunction) else OwnFunction()
        has_effects = self.outcome.overwrites or self.written
        if has_effects or own.only_moves or self.singly or not self.surroundings.hold():
            return None
        self._unchanged.require()
        own.before_steps()
        return Traceable(identity(function), self._trace)

    def _trace(self, batch: Batch) -> list[Tensor]:
        found = leaves(_call(self.target, self.structure, batch))
        tensors = [x.values if isinstance(x, Ragged) else x for x in found if x is not None]
        with without_function_modes():
            if list(map(RowType.of_rows, tensors)) != [slot.type for slot in self.results]:
                raise ChangedOutcome("its results' types have changed")
        return tensors

    def _compute(self, batch: Batch) -> Sequence[Tensor]:
        overwrites = self.outcome.overwrites
        if not overwrites:
            return self._checked(_call(self.target, self.structure, batch), batch)
        copies = [x.clone() if i in overwrites else x for i, x in enumerate(batch.tensors)]
        with self.call_mode.entered():
            result = _call(self.target, self.structure, batch._replace(tensors=copies))
        return [*self._checked(result, batch), *(copies[i] for i in overwrites)]

    def _checked(self, result: Any, batch: Batch) -> Sequence[Tensor]:
        tensors: list[Tensor] = []
        with without_function_modes():
            if self._is_tuple == (type(result) is tuple) and self._is_plain:
                found: Sequence[Tensor] = result if self._is_tuple else [result]
                if batch.rows != self._rows:
                    self._rows = batch.rows
                    self._promised = [
                        (Tensor, x.dtype, (batch.rows, *x.shape)) for x, _ in self.results
                    ]
                try:
                    if list(map(_TRAITS, found)) == self._promised:
                        return found
                except AttributeError:  # one is no tensor
                    pass
            structure = _describe(result, batch, self.results, tensors)
        if structure not in (self.outcome.results, on_devices(self.outcome.results, repeat(None))):
            raise ChangedOutcome(
                f"an operation returned {show(structure)} for each call, where it had returned "
                f"{show(self.outcome.results)}. These types must not depend on the values or the "
                "number of rows. If the model has changed, make its weaves again."
            )
        return tensors


def call(target: Target, arguments: Structure, batch: Batch) -> tuple[Structure, list[Tensor]]:
    """Call a marked function, and return the structure and the tensors of its results."""
    if not batch.tensors:
        raise TypeError(
            "an operation needs at least one tensor or number among its arguments, "
            "or it cannot tell how many rows to return"
        )
    result, tensors = _call(target, arguments, batch), list[Tensor]()
    with without_function_modes():
        return _describe(result, batch, (), tensors), tensors


def _call(target: Target, arguments: Structure, batch: Batch) -> Any:
    before, context.recorder = context.recorder, INSIDE_OPERATION
    try:
        return call_with(target.function, arguments, batch.tensors, batch.offsets)
    finally:
        context.recorder = before


def _describe(
    result: Any, batch: Batch, promised: Sequence[Slot], tensors: list[Tensor]
) -> Structure:
    """The structure of a result, whose tensors are added to the list."""
    if isinstance(result, Tensor):
        if type(result) is not Tensor:
            result = materialise(result)
        shape = tuple(result.shape)
        if shape[:1] != (batch.rows,):
            raise ValueError(
                f"an operation must return one row per call, but for {batch.rows} it returned "
                f"shape {list(shape)}. Keep the first axis: a loss needs reduction='none'."
            )
        tensors.append(result)
        return Slot(RowType(shape[1:], result.dtype))
    if type(result) is Ragged and isinstance(values := result.values, Tensor):
        index = _list_index(result, batch, promised[len(tensors) : len(tensors) + 1])
        tensors.append(values)
        return Slot(RowType.of_rows(values), index)
    if result is None:
        return Static(None)
    if parts := split(result):
        items = [_describe(item, batch, promised, tensors) for item in parts[1]]
        return Container(parts[0], tuple(items))
    raise TypeError(
        "an operation must return tensors, Raggeds of tensors or None, alone or in tuples, "
        f"dataclasses and dicts, not {type(result).__name__}"
    )


def _list_index(result: Ragged, batch: Batch, promised: Sequence[Slot]) -> int:
    """Which of the call's lists a result follows."""
    candidates = [slot.list_index for slot in promised if slot.list_index >= 0]
    candidates += range(len(batch.offsets))
    for index in sorted(candidates, key=lambda i: batch.offsets[i] is not result.offsets):
        if (offsets := batch.offsets[index]).is_meta:
            return index
        edges = numbers_of(offsets)
        same = offsets is result.offsets or np.array_equal(numbers_of(result.offsets), edges)
        if same and len(result.values) == edges[-1]:
            return index
    raise ValueError(
        "an operation can only return a Ragged with the groups of one that it was given. "
        "Make it with that one's with_values."
    )
