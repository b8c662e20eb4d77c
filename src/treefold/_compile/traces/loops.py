"""Compile the trace of a loop's body as a scan, in which each turn has the same sizes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from treefold._compile.errors import Unfusable
from treefold._compile.timetable import Pending, Timetable
from treefold._compile.traces.kernel import Operand, run_nodes
from treefold._compile.traces.launch import Fault
from treefold._compile.traces.lazy import Code, Lazy
from treefold._compile.traces.scan import Scan, Turns
from treefold._compile.traces.segments import source_of
from treefold._compile.traces.tiers import name_of
from treefold._device.transfers import HOST
from treefold._ragged.arrays import Ints
from treefold._ragged.jagged import Jagged
from treefold._trace.assembly import with_nodes
from treefold._trace.nodes import SHARED, Ref, Values, inputs_of
from treefold._trace.trace import Trace

_MAX_VARIANTS = 4


class LoopTier:
    """One trace as the body of a loop. It holds no reference to the trace."""

    def __init__(self, trace: Trace, timetable: Timetable) -> None:
        own = [x for x in trace.nodes if x.depends != SHARED]
        first = [replace(x, frees=()) for x in trace.nodes if x.depends == SHARED]
        self._of_weights = with_nodes(replace(trace, outputs=[]), first)
        self._of_turn = with_nodes(trace, own)
        self._inputs, self._timetable = inputs_of(own, trace.numbers), timetable
        self._scans: dict[object, tuple[Scan, Pending | None]] = {}

    def run(
        self, values: Values, sizes: tuple[float, ...], states: Sequence[int | None], lengths: Ints
    ) -> list[tuple[Tensor, Ints]] | None:
        """Return each result's rows with the row of each turn, or None if there is no code yet.

        `values` start a run of all the turns. `states` has each result's place among those, if any.
        """
        trace, turns = self._of_turn, Turns(lengths)
        self._of_weights.resume(values, 2, HOST, sizes)
        starts = torch.from_numpy((lengths.cumsum() - lengths).clip(max=lengths.sum() - 1))
        dtypes = {
            x: y for node in trace.nodes for x, y in zip(node.results, node.dtypes, strict=False)
        }
        shapes = {
            x: y
            for node in trace.nodes
            for x, y in zip(node.results, node.result_shapes, strict=False)
        }
        fixed: list[tuple[int, ...]] = [
            tuple([values[x.place] if isinstance(x, Ref) else x for x in own])
            for own in trace.shapes
        ]
        tensors = [
            values[state].rows[starts]
            if state is not None
            else starts.new_zeros(len(starts), *fixed[shapes[x]], dtype=dtypes[x])
            for x, state in zip(trace.outputs, states, strict=True)
        ]
        others = [x for x in self._inputs if x not in states]
        tensors += [x.rows if type(x := values[place]) is Jagged else x for place in others]
        places = [*states, *others]
        are_own = [True] * len(states) + [x in trace.own for x in others]
        operands = [
            Operand(
                tuple(x.shape[is_own:]),
                x.dtype,
                "picked" if is_own else "shared",
                x.requires_grad and torch.is_grad_enabled(),
            )
            for x, is_own in zip(tensors, are_own, strict=True)
        ]
        if any(x.learns for x in operands):
            floats = [x._replace(learns=x.dtype.is_floating_point) for x in operands[: len(states)]]
            operands[: len(states)] = floats
        numbers = {place: values[place] for place in trace.numbers}
        if not (scan := self._scan(operands, places, numbers, fixed)):
            return None
        cell = partial(self._cell, places, are_own, sizes)
        try:
            found = scan.run(turns, tensors, [turns.rows] * (sum(are_own) - len(states)), cell)
        except Fault:
            raise Unfusable("its loop meets what only torch can answer") from None
        return [(x[len(lengths) :], turns.after - len(lengths)) for x in found]

    def _scan(
        self,
        operands: list[Operand],
        places: list[int | None],
        numbers: dict[int, float],
        shapes: list[tuple[int, ...]],
    ) -> Scan | None:
        trace = self._of_turn

        def compute(code: Code, given: list[Lazy]) -> list[Lazy]:
            values = {x: y for x, y in zip(places, given, strict=True) if x is not None}
            run_nodes(code, trace.nodes, values, shapes, numbers)
            return [values[place] for place in trace.outputs]

        if (key := (*operands, *places, *map(repr, numbers.values()))) not in self._scans:
            if len(self._scans) >= _MAX_VARIANTS:
                raise Unfusable("its loop keeps getting other sizes or numbers")
            new = Scan(operands, compute)
            source = source_of({new.text.text: "scan"})
            self._scans[key] = new, self._timetable.start(source, name_of(trace), new.text.size)
        scan, pending = self._scans[key]
        if pending:
            if not (library := self._timetable.library(pending)):
                return None
            scan.load(library, "scan")
            self._scans[key] = scan, None
        return scan

    def _cell(
        self,
        places: Sequence[int | None],
        are_own: Sequence[bool],
        sizes: tuple[float, ...],
        given: list[Tensor],
    ) -> list[Tensor]:
        """Take one turn of some examples in torch."""
        trace, count = self._of_turn, len(given[0])
        values = trace.constants.copy()
        for place, is_own, x in zip(places, are_own, given, strict=True):
            if place is not None:
                values[place] = x if not is_own else Jagged.stacked(x) if count > 1 else x[0]
        return [x.rows for x in trace.resume(values, count, HOST, sizes)]
