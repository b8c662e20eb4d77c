"""Run a recurrent layer as a scan of its cell over each sequence's own length."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treefold._compile.errors import Unfusable
from treefold._compile.traces.code import usual, volume
from treefold._compile.traces.kernel import Operand
from treefold._compile.traces.launch import Fault
from treefold._compile.traces.scan import Scan, Turns
from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Shapes
from treefold._trace.nodes import Node, per_call, places_in
from treefold._trace.rules.recurrent import run_layers

_MAX_WEIGHTS = 2**20  # numbers in a cell, whose gradient each turn goes through


def _cell(name: str, operands: Sequence[Any]) -> Sequence[Any]:
    """Take one turn, on real or on lazy tensors. The operands are as a `Scan` has them."""
    if name == "lstm":
        return torch.lstm_cell(operands[2], list(operands[:2]), *operands[3:])
    return [getattr(torch, f"{name}_cell")(operands[1], operands[0], *operands[2:])]


class Layers:
    """Takes the place of `run_layers` in a node. `known` has what is known of each value."""

    def __init__(self, node: Node, known: dict[int, Operand]) -> None:
        x, state, weights, biased, layers, _, _, bidirectional, _ = node.args
        own = [known[place] for place in places_in([weights])]
        own = [x._replace(learns=x.learns and node.grad) for x in own]
        self._name, self._size = node.name, 4 if biased else 2
        self._directions, dtype = 1 + bidirectional, known[x.place].dtype
        is_projected = len(own) != self._size * layers * self._directions
        if is_projected or known[x.place].shape[1] != 1 or not dtype.is_floating_point:
            raise Unfusable("it has a recurrent layer with projections, or for several sequences")
        if usual(volume(own[0].shape)) + usual(volume(own[1].shape)) > _MAX_WEIGHTS:
            raise Unfusable("it has a wide recurrent layer")
        states = [Operand(own[1].shape[1:], dtype, "picked", node.grad)] * len(
            [*places_in([state])]
        )
        self.scans = []
        for start in range(0, len(own), self._size):
            rows = Operand(own[start].shape[1:], dtype, "picked", node.grad)
            operands = [*states, rows, *own[start : start + self._size]]
            self.scans.append(Scan(operands, lambda _, given: _cell(self._name, given)))

    def __call__(self, op: Any, outs: list[Shapes], x: Any, state: Any, *others: Any) -> Any:
        if outs[0].varying == (-3,):
            try:
                return self._run(outs, x, state if type(state) is list else [state], *others)
            except Fault:
                pass
        return run_layers(op, outs, x, state, *others)

    def _run(
        self, outs: list[Shapes], x: Any, state: list[Any], weights: list[Tensor], *options: Any
    ) -> list[Jagged | Tensor]:
        (_, layers, dropout, training, _, _), out = options, outs[0]
        if dropout and training and layers > 1 and not all(x.trial.is_right for x in self.scans):
            # A kernel must fail its trial before anything is drawn, if at all.
            self._run(outs, x, state, weights, *options[:2], 0.0, *options[3:])
        turns, starts = Turns(out.packing.counts), out.packing.starts
        mirror = (starts[:-1] + starts[1:] - 1)[turns.sequences] - turns.rows
        after, last = map(torch.from_numpy, (turns.after, turns.last))
        rows, finals = per_call(x, out.count).rows.flatten(1), list[list[Tensor]]()
        states, cell = [per_call(y, out.count).rows for y in state], partial(_cell, self._name)
        for layer in range(layers):
            rows, halves = F.dropout(rows, dropout, training) if layer else rows, list[Tensor]()
            for is_reversed in range(self._directions):
                place = layer * self._directions + is_reversed
                own = weights[place * self._size :][: self._size]
                operands = [*[y[:, place, 0] for y in states], rows, *own]
                picks = mirror if is_reversed else turns.rows
                found = self.scans[place].run(turns, operands, [picks], cell)
                order = (
                    after[torch.from_numpy(mirror[turns.after - out.count])]
                    if is_reversed
                    else after
                )
                halves.append(found[0].index_select(0, order))
                finals.append([y.index_select(0, last) for y in found])
            rows = torch.cat(halves, -1) if halves[1:] else halves[0]
        stacked = [torch.stack(column, 1).unsqueeze(2) for column in zip(*finals, strict=True)]
        results = [rows.view(out.total, *out.row), *stacked]
        return [*map(Jagged, outs, results), *results[len(outs) :]]
