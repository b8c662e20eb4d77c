"""Run an operation on a batch, and hold its results to the types that its probe found."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from operator import attrgetter
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from treefold._device.transfers import numbers_of
from treefold._ir.containers import leaves, split
from treefold._ir.outcome import ChangedOutcome, NeedsLoop, Outcome
from treefold._ir.reason import Reason
from treefold._ir.rows import RowType, Slot
from treefold._ir.signature import Batch, Signature, Traceable
from treefold._ir.structure import (
    Container,
    Static,
    Structure,
    call_with,
    is_single,
    items_of,
    on_devices,
    show,
    slots,
)
from treefold._ir.values import materialise
from treefold._ops.context import INSIDE_OPERATION, context
from treefold._ops.kind import NO_GUARD, CallKind, Recorded
from treefold._ops.target import OwnFunction, Target, identity
from treefold._ragged.ragged import Ragged
from treefold._state.places import Place
from treefold._torch.internals import without_function_modes

_TRAITS = attrgetter("__class__", "dtype", "shape")


class BatchedKind(CallKind):
    """Calls of a `td.batched` function. Only a probe shows its types, so it has one signature."""

    is_for_batch = True
    written: Sequence[Place[Any]] = ()
    """If it mixes rows on purpose, the state that its steps change. They may then change more."""
    mixes_rows = False
    vet: Callable[[CallKind, Batch], Reason | None] | None = None
    """Probes a weave's calls at their first step, and returns a reason if they must run singly."""

    def signature(self, outcome: Outcome, states: list[bool] | None = None) -> Signature[Self]:
        """Make its signature, for the outcome that a probe or a weave gives."""
        (keywords, *args), results = items_of(self.pattern), outcome.results
        self._is_flat = all(map(is_single, args)) and not (items_of(keywords) or outcome.overwrites)
        self._rows, self._promised = -1, list[object]()  # the results' traits in the last step
        self._is_tuple = isinstance(results, Container) and results.shell is tuple
        returned = items_of(results) if self._is_tuple else [results]
        self._is_plain = all(map(is_single, returned)) and not outcome.overwrites
        signature = Signature(self, slots(self.pattern), outcome)
        signature.states = [] if states is None else states
        return signature

    def run(self, signature: Recorded, batch: Batch) -> Sequence[Tensor]:
        if self.shared:
            self.require_unchanged()
        if self.vet:
            signature.obstacle, self.vet = self.vet(self, batch), None
            signature.singly = bool(signature.obstacle)
        if signature.singly:
            calls = [batch.take(signature.arguments, [row]) for row in range(batch.rows)]
            rows = [self._compute(signature, one) for one in calls]
            return list(map(torch.cat, zip(*rows, strict=True)))
        if self.guard.holds():
            return self._run_here(signature, batch)
        with self.guard.entered():
            return self._run_here(signature, batch)

    def _run_here(self, signature: Recorded, batch: Batch) -> Sequence[Tensor]:
        """Run a step with the guarded state in place, and ask for a loop if it changes that."""
        if self._is_flat:  # the usual step, with as little Python as will do
            before, context.recorder = context.recorder, INSIDE_OPERATION
            try:
                result = self.target.function(*batch.tensors)
            finally:
                context.recorder = before
            results = self._checked(signature, result, batch)
        else:
            results = self._compute(signature, batch)
        if not (self.guard.surely_holds() or self.mixes_rows):
            self._require_no_effect()
        return results

    def _require_no_effect(self) -> None:
        """Ask for a loop if a step changed state, as it may for numbers that no probe had."""
        snapshot = self.guard.snapshot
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

    def traceable(self, signature: Recorded) -> Traceable | None:
        function = self.target.function
        own = function if isinstance(function, OwnFunction) else OwnFunction()
        has_effects = signature.outcome.overwrites or self.written
        if has_effects or own.only_moves or signature.singly or not self.guard.holds():
            return None
        self.require_unchanged()
        own.before_steps()
        is_watched = self.guard is not NO_GUARD and not (self.shared or self.mixes_rows)
        reads = self.guard.snapshot if is_watched else None
        return Traceable(identity(function), partial(self._trace, signature), None, reads)

    def _trace(self, signature: Recorded, batch: Batch) -> list[Tensor]:
        found = leaves(_call(self.target, self.pattern, batch))
        tensors = [x.values if isinstance(x, Ragged) else x for x in found if x is not None]
        with without_function_modes():
            if list(map(RowType.of_rows, tensors)) != [slot.type for slot in signature.results]:
                raise ChangedOutcome("its results' types have changed")
        return tensors

    def _compute(self, signature: Recorded, batch: Batch) -> Sequence[Tensor]:
        """Call the function on a batch, and return its results once their types are checked.

        It gets copies of the operands that it overwrites, and these are returned after its results.
        """
        overwrites = signature.outcome.overwrites
        if not overwrites:
            return self._checked(signature, _call(self.target, self.pattern, batch), batch)
        copies = [x.clone() if i in overwrites else x for i, x in enumerate(batch.tensors)]
        with self.mode.entered():
            result = _call(self.target, self.pattern, batch._replace(tensors=copies))
        return [*self._checked(signature, result, batch), *(copies[i] for i in overwrites)]

    def _checked(self, signature: Recorded, result: Any, batch: Batch) -> Sequence[Tensor]:
        """Return a result's tensors, or raise if their types are not the signature's."""
        tensors: list[Tensor] = []
        with without_function_modes():
            if self._is_tuple == (type(result) is tuple) and self._is_plain:
                found: Sequence[Tensor] = result if self._is_tuple else [result]
                if batch.rows != self._rows:
                    self._rows = batch.rows
                    self._promised = [
                        (Tensor, x.dtype, (batch.rows, *x.shape)) for x, _ in signature.results
                    ]
                try:
                    if list(map(_TRAITS, found)) == self._promised:
                        return found
                except AttributeError:  # one is no tensor
                    pass
            structure = _describe(result, batch, signature.results, tensors)
        promised = signature.outcome.results
        if structure not in (promised, on_devices(promised, repeat(None))):
            raise ChangedOutcome(
                f"an operation returned {show(structure)} for each call, where it had returned "
                f"{show(promised)}. These types must not depend on the values "
                "or the number of rows. If the model has changed, make its weaves again."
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


def _call(target: Target, arguments: Structure, batch: Batch) -> object:
    before, context.recorder = context.recorder, INSIDE_OPERATION
    try:
        return call_with(target.function, arguments, batch.tensors, batch.offsets)
    finally:
        context.recorder = before


def _describe(
    result: object, batch: Batch, promised: Sequence[Slot], tensors: list[Tensor]
) -> Structure:
    """Return the structure of a result, and append its tensors to `tensors`."""
    if isinstance(result, Tensor):
        tensor = result if type(result) is Tensor else materialise(result)
        shape = tuple(tensor.shape)
        if shape[:1] != (batch.rows,):
            raise ValueError(
                f"an operation must return one row per call, but for {batch.rows} it returned "
                f"shape {list(shape)}. Keep the first axis: a loss needs reduction='none'."
            )
        tensors.append(tensor)
        return Slot(RowType(shape[1:], tensor.dtype))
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
    """Return the index of the call's list whose groups a `Ragged` result has."""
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
