"""What is known of code for one example, whatever the sizes that it is called with.

A `Form` stands for a torch function or a traced one, with all about its arguments but their sizes.
It holds the traces found so far, and from those gives the `Case` for any sizes without a probe.

The form of arguments is a key, as in `arguments`, with a `pattern` for each type and the class
`int` or `float` for each number. A call's `details` are the rest: its types, then its numbers.
"""

from collections.abc import Hashable, Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treefold._ir.outcome import AT_ONCE, SINGLY, TRACE, VMAP, Outcome
from treefold._ir.rows import RowType, Slot
from treefold._ir.structure import (
    Container,
    Static,
    Structure,
    is_plain,
    on_devices,
    slots,
    statics,
)
from treefold._ops.arguments import Key
from treefold._ops.target import Target
from treefold._torch.interrupts import holding_interrupts
from treefold._trace.graph import Untraceable
from treefold._trace.trace import Trace
from treefold._trace.tracing import Number, trace
from treefold._trace.trial import examine, with_copies

Details = tuple[Any, ...]
_MAX_CASES, _MAX_TRACES = 2048, 64
_MAX_PINNED = 6  # traces of a torch function that differ only in a size that they need fixed


def is_number(x: Any, floats: bool) -> bool:
    """Whether calls may differ in this argument and still share a step."""
    if type(x) is int:
        return -(2**52) < x < 2**52  # it must survive a matrix of floats
    return floats and type(x) is float and abs(x) < 1e300 and repr(x) != "-0.0"


def form_of(structure: Structure, floats: bool) -> tuple[Key, Details]:
    types: list[RowType] = []
    numbers: list[float] = []
    return _erased(structure, floats, types, numbers), (*types, *numbers)


def _erased(x: Structure, floats: bool, types: list[RowType], numbers: list[float]) -> Key:
    if isinstance(x, Container):
        return x.kind, *[_erased(y, floats, types, numbers) for y in x.items]
    if isinstance(x, Slot):
        types.append(x.type)
        return x.type.pattern
    if not is_number(x.value, floats):
        return x
    numbers.append(x.value)
    return type(x.value)


def structure_of_form(key: Key, details: Details, symbolic: bool = False) -> Structure:
    types = (x for x in details if type(x) is RowType)
    numbers = (Number(x) if symbolic else x for x in details if type(x) is not RowType)
    return _filled(key, types, numbers)


def _filled(key: Key, types: Iterator[RowType], numbers: Iterator[Any]) -> Structure:
    if type(key) is tuple:
        return Container(key[0], tuple([_filled(x, types, numbers) for x in key[1:]]))
    if type(key) is RowType:
        return Slot(next(types))
    structure: Structure = key if type(key) is Static else Static(next(numbers))
    return structure


def _sizes(details: Details) -> list[Any]:
    sizes: list[Any] = []
    for x in details:
        sizes += x.shape if type(x) is RowType else (x,)
    return sizes


def _numbers(details: Details) -> Hashable:
    return tuple([x for x in details if type(x) is not RowType])


class Case(NamedTuple):
    """A form at some sizes."""

    outcome: Outcome
    arguments: tuple[Slot, ...]
    results: tuple[Slot, ...]
    types: tuple[RowType, ...]
    """Those of the results."""
    sizes: tuple[Any, ...]
    trace: Trace | None
    obstacle: str
    """Why it cannot share a step with other sizes, if so."""

    @staticmethod
    def of(details: Details, outcome: Outcome, trace: Trace | None, obstacle: str = "") -> "Case":
        arguments, sizes = tuple([Slot(x) for x in details if type(x) is RowType]), _sizes(details)
        if arguments and (device := arguments[0].type.device):  # where it runs
            outcome = outcome._replace(results=on_devices(outcome.results, repeat(device)))
        results: tuple[Slot, ...] = ()
        if outcome.method != AT_ONCE:
            results = (
                (outcome.results,) if type(outcome.results) is Slot else slots(outcome.results)
            )
            results += tuple([arguments[slot] for slot in outcome.overwrites])
        for slot in results:
            sizes += slot.type.shape
        return Case(
            outcome,
            arguments,
            results,
            tuple([x for x, _ in results]),
            tuple(sizes),
            trace,
            obstacle,
        )


class Form:
    def __init__(self) -> None:
        self.traces: list[Trace] = []
        self.obstacle = ""
        """For a traced function: why calls of this form are not traced."""
        self.is_random = False
        """Whether a call of this form was seen to draw random numbers."""
        self._cases: dict[Details, Case] = {}
        self._outcomes: dict[Trace, Outcome] = {}
        self._untraceable: dict[Hashable, str] = {}  # by a call's numbers
        self._at_once: dict[Hashable, Outcome] = {}

    def case(self, details: Details) -> Case | None:
        """None if it takes a probe."""
        if (known := self._cases.get(details)) is not None:
            return known
        sizes = _sizes(details)
        for found, outcome in self._outcomes.items():
            if (results := found.results_for(sizes)) is not None:
                _, overwrites, views, same, method = outcome
                # The trial of `vmap` says nothing of empty tensors.
                empty = any(type(x) is RowType and not x.numel for x in details)
                outcome = Outcome(results, overwrites, views, same, TRACE if empty else method)
                return self._keep(details, Case.of(details, outcome, found))
        if self._at_once and (at_once := self._at_once.get(_numbers(details))):
            return Case.of(details, at_once, None, self._untraceable.get(_numbers(details), ""))
        return None

    def trace_for(self, details: Details) -> Trace | None:
        sizes = _sizes(details)
        return next((x for x in self.traces if x.results_for(sizes) is not None), None)

    def why_not_traced(self, details: Details, target: Target) -> str:
        """A reason not to try, or the empty string."""
        sizes = _sizes(details)
        broken = [str(why) for x in self.traces if (why := x.broken_pin(sizes))]
        if target.traced and broken:
            self.give_up(broken[0])
        known = self.obstacle or self._untraceable.get(_numbers(details), "")
        return known or (broken[0] if len(broken) >= _MAX_PINNED else "")

    def give_up(self, reason: str) -> None:
        self.obstacle, self.traces, self._outcomes, self._cases = reason, [], {}, {}

    def add_trace(
        self,
        target: Target,
        key: Key,
        details: Details,
        rows: Sequence[Tensor],
        device: torch.device,
    ) -> tuple[Trace, Outcome] | None:
        """Trace a call with these stacked arguments. Raises whatever the call itself does."""
        if self.why_not_traced(details, target):
            return None
        structure = structure_of_form(key, details, symbolic=True)
        if target.lifted:  # which may write to a buffer, as BatchNorm does
            structure = with_copies(structure, function=target.function)
        try:
            for x in statics(structure):
                is_part = target.traced and (callable(x) and not isinstance(x, type))
                if not (is_plain(x) or isinstance(x, Tensor | Number) or is_part):
                    raise Untraceable(f"is given a {type(x).__name__}")
            if len(devices := {x.device for x in rows} or {device}) > 1:
                raise Untraceable("is given tensors on several devices")
            found, outcome = trace(target.function, structure, rows, devices.pop(), target.lifted)
            if target.lifted and found.singly:
                raise Untraceable(str(found.singly[0]))
        except Untraceable as error:
            if target.traced:
                self.give_up(str(error))
            self._untraceable[_numbers(details)] = str(error)
            return None
        self.traces.append(found)
        if len(self.traces) > _MAX_TRACES:
            self._outcomes.pop(self.traces.pop(0), None)
        return found, outcome

    @holding_interrupts()
    def probe(
        self,
        target: Target,
        key: Key,
        details: Details,
        rows: Sequence[Tensor],
        device: torch.device,
        real: bool,
    ) -> Case | None:
        """Learn a case from a sample call. None if it cannot be traced, or takes `real` numbers."""
        sizes = _sizes(details)
        pinned = next((str(why) for x in self.traces if (why := x.broken_pin(sizes))), "")
        traced = (
            self.add_trace(target, key, details, rows, device) if rows or target.traced else None
        )
        found, outcome = traced or (None, None)
        if target.lifted:
            structure = structure_of_form(key, details)
            tried = examine(target.function, structure, rows, device, only_vmap=bool(found))
            if tried.method == VMAP or not outcome:
                outcome = tried
            if not (found or real or outcome.method == VMAP):
                return None
        if outcome is None:
            return None
        if found:
            self._outcomes[found] = outcome
        elif outcome.method == AT_ONCE:
            self._at_once[_numbers(details)] = outcome
        reason = pinned if found else self.why_not_traced(details, target)
        if outcome.method == SINGLY and not reason:
            reason = "has no batched form"
        return self._keep(details, Case.of(details, outcome, found, reason))

    def _keep(self, details: Details, case: Case) -> Case:
        for known in (self._cases, self._untraceable, self._at_once):
            if len(known) >= _MAX_CASES:
                known.clear()
        self._cases[details] = case
        return case
