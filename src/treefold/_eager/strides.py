"""Find the strides that a pending value would have in a loop.

They decide whether `contiguous` or `reshape` copies. Few programs can tell, so nothing is done
until one can. Then the calls that led to the value are made again, on filler with like strides.

The user's own code is not run for this. Its results are taken once to be contiguous, and once to be
as far from that as can be. An answer counts only if it is the same both ways.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from treefold._ir.outcome import NeedsLoop
from treefold._ir.rows import RowType, first_positions
from treefold._ir.structure import call_with
from treefold._ir.tape import Call
from treefold._ops.builtin import STACK, UNBIND
from treefold._ops.context import INSIDE_OPERATION, switched
from treefold._ops.kind import Recorded
from treefold._ops.samples import filler
from treefold._record.builder import TapeBuilder
from treefold._record.thread_state import Outside
from treefold._state.dry_run import dry_run
from treefold._torch.internals import without_function_modes
from treefold._torch.mode import TRAINING
from treefold._trace.vectorise import tensors_in

Answer = TypeVar("Answer")
Steps = tuple[int, ...]
Order = tuple[int, ...]
"""Axes, from the one with the longest stride to that with the shortest."""
_UNKNOWN: tuple[Steps, ...] = ()


class Rehearsal:
    """Makes recorded torch calls on made-up tensors, to learn what they would do in a loop."""

    def __init__(self, outside: Outside, device: torch.device) -> None:
        self._outside, self._device = outside, device

    @contextmanager
    def aside(self) -> Iterator[torch.device]:
        """Open a block in which nothing is recorded and draws are undone. It gives the device."""
        outside = self._outside.entered(INSIDE_OPERATION)
        with outside, TRAINING.entered(), dry_run(self._device, swaps=False):
            yield self._device

    def call(self, signature: Recorded, rows: list[Tensor]) -> list[Tensor] | None:
        """Return a tensor for each result slot, or None if the call refuses such numbers."""
        outcome, kind = signature.outcome, signature.kind
        try:
            with kind.mode._replace(inference=False).entered(), kind.guard.entered():
                result = call_with(kind.function, signature.structure, rows)
        except (RuntimeError, ValueError, IndexError):
            return None
        made = [] if outcome.same and outcome.overwrites else tensors_in(result)
        return made + [rows[slot] for slot in outcome.overwrites]


class Strides:
    def __init__(self, builder: TapeBuilder, rehearsal: Rehearsal) -> None:
        self._builder, self._rehearsal = builder, rehearsal
        self._found: dict[int, Sequence[Steps] | None] = {}
        """By value: its strides both ways, None if it is contiguous, or `_UNKNOWN`."""
        self._orders: dict[Hashable, list[Order] | None] = {}

    def ask(self, value: int, type: RowType, question: Callable[[Tensor], Answer]) -> Answer:
        """Put a question to a tensor without numbers that has the value's strides."""
        self._find(value)
        with without_function_modes():
            first, *others = [
                question(torch.empty_strided(type.shape, x, dtype=type.dtype, device="meta"))
                for x in dict.fromkeys(self._both(value, type))
            ]
        if any(x != first for x in others):
            raise NeedsLoop(
                f"the program depends on the strides of a pending {type}, which are not known. "
                "Use clone(memory_format=torch.contiguous_format) for a tensor of its own."
            )
        return first

    def require_viewable(self, value: int, type: RowType, view: Callable[[Tensor], Tensor]) -> None:
        """Raise torch's own error if the value's strides do not allow a view."""

        def refusal(x: Tensor) -> str:
            try:
                view(x)
            except RuntimeError as error:
                return str(error)
            return ""

        if message := self.ask(value, type, refusal):
            raise RuntimeError(message)

    def note_contiguous(self, value: int) -> None:
        """Note that a value is contiguous in a loop, whichever calls were recorded for it."""
        self._found[value] = None

    def note_unknown(self, value: int) -> None:
        self._found[value] = _UNKNOWN

    def renumber(self, values: Iterable[int]) -> None:
        """Note that the tape has started afresh with these values, whose calls are gone."""
        self._found = dict.fromkeys(values, _UNKNOWN)
        self._orders.clear()

    def _both(self, value: int, type: RowType) -> Sequence[Steps]:
        if found := self._found[value]:
            return found
        axes = tuple(range(len(type.shape)))
        plain = _dense(type.shape, axes)
        return plain, plain if found is None else _dense(type.shape, axes[::-1], step=2)

    def _find(self, wanted: int) -> None:
        builder, found, stack = self._builder, self._found, [wanted]
        while stack:
            if (value := stack.pop()) in found:
                continue
            origin = builder.origins.get(value)
            call = builder.maker(value) if origin is None else None
            needed = self._needed(call) if call else [] if origin is None else [origin]
            if missing := [x for x in needed if x not in found]:
                stack += [value, *missing]
            elif origin is not None:
                found[value] = found[origin]
            elif call:
                for result, steps in enumerate(self._results(call), call.first_result):
                    if result not in builder.origins:
                        found.setdefault(result, steps)
            else:
                given = builder.constants.strides.get(value)
                found[value] = (given, given) if given else None

    def _needed(self, call: Call) -> Sequence[int]:
        """Return the operands whose strides matter. A new vector is contiguous in any case."""
        signature = self._builder.signature_of(call)
        outcome = signature.outcome
        if signature.kind.target.is_torch_call:
            has_axes = any(len(type.shape) > 1 for type, _ in signature.results)
            return call.operands if has_axes or outcome.views or outcome.overwrites else ()
        return call.operands if _is(signature, UNBIND) or _is_plain_trace(signature) else ()

    def _results(self, call: Call) -> Sequence[Sequence[Steps] | None]:
        signature = self._builder.signature_of(call)
        count, outcome = first_positions(signature.results, call.lengths)[-1], signature.outcome
        if not (self._needed(call) or _is_plain_trace(signature)):
            is_contiguous = signature.kind.target.is_torch_call or _is(signature, STACK)
            return [None if is_contiguous else _UNKNOWN] * count
        types = [slot.type for slot in signature.arguments]
        given = list(map(self._both, call.operands, types))
        if _is(signature, UNBIND):
            return [[steps[1:] for steps in given[0]]] * count
        written = [given[slot] for slot in outcome.overwrites]
        if len(written) == count:
            return written
        given_ways = dict.fromkeys(zip(*given, strict=True)) or [()]
        ways = [self._made(signature, way) for way in given_ways]
        first, last = ways[0], ways[-1]
        if first is None or last is None:
            return [_UNKNOWN] * count
        return [*zip(first, last, strict=True)][: count - len(written)] + written

    def _made(self, signature: Recorded, given: Sequence[Steps]) -> list[Steps] | None:
        """Return the results' strides. New tensors are dense, so one trial serves like sizes."""
        if _is_plain_trace(signature):  # whose results may be slices
            with self._rehearsal.aside() as device, switched(recorder=None):
                return self._tried(signature, given, partial(_with_filler, device))
        if signature.outcome.views:
            with without_function_modes():
                return self._tried(signature, given, _without_numbers)
        shapes = [slot.type.shape for slot in signature.arguments]
        key = signature.family or signature, *map(_layout_key, shapes, given)
        shapes = [slot.type.shape for slot in signature.results]
        if key not in self._orders:
            with self._rehearsal.aside() as device:
                tried = self._tried(signature, given, partial(_with_filler, device))
            self._orders[key] = None if tried is None else list(map(_order, shapes, tried))
        return None if (orders := self._orders[key]) is None else list(map(_dense, shapes, orders))

    def _tried(
        self, signature: Recorded, given: Sequence[Steps], make: Callable[[RowType, Steps], Tensor]
    ) -> list[Steps] | None:
        """Return the strides of a call's results on operands from `make`, or None if it fails."""
        rows = [make(x.type, steps) for x, steps in zip(signature.arguments, given, strict=True)]
        results = self._rehearsal.call(signature, rows)
        return None if results is None else [x.stride() for x in results]


def _is(signature: Recorded, builtin: object) -> bool:
    return signature.kind.target.function is builtin


def _is_plain_trace(signature: Recorded) -> bool:
    """Tell whether a call is of a traced function that goes the same way for any numbers."""
    return signature.kind.target.is_traced and bool(signature.trace) and not signature.trace.prelude


def _dense(shape: Sequence[int], order: Order, step: int = 1) -> Steps:
    strides = [0] * len(shape)
    for axis in reversed(order):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def _order(shape: Sequence[int], strides: Steps) -> Order:
    return tuple(sorted(range(len(shape)), key=lambda i: (-strides[i], shape[i] <= 1)))


def _layout_key(shape: Sequence[int], strides: Steps) -> Hashable:
    """Return all about an operand's layout that a result's layout may depend on."""
    order = _order(shape, strides)
    is_dense = strides == _dense(shape, order)
    return order, is_dense, *[(n <= 1, step == 0) for n, step in zip(shape, strides, strict=True)]


def _without_numbers(type: RowType, strides: Steps) -> Tensor:
    """Make an operand for a view. A scalar may be an index, which is read on the host."""
    if not type.shape:
        return torch.zeros((), dtype=type.dtype, device="cpu")
    return torch.empty_strided(type.shape, strides, dtype=type.dtype, device="meta")


def _with_filler(device: torch.device, type: RowType, strides: Steps) -> Tensor:
    span = 1 + sum(max(n - 1, 0) * step for n, step in zip(type.shape, strides, strict=True))
    return filler(type.sized((span,)), device).detach().as_strided(type.shape, strides)
