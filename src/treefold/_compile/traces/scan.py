"""Run a cell along sequences of different lengths, with no Python between its turns.

Each turn of each sequence is one call of a kernel, and a tile has one turn of several sequences. A
state has one tensor, with the first states and then the result of each call, from which the next
call picks its operand. Backward takes the tiles in reverse, so gradients go back the same way.
"""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treefold._compile.errors import Unfusable
from treefold._compile.memory import readable, suit_compiled_code
from treefold._compile.traces.kernel import Kernel, Operand
from treefold._compile.traces.launch import (
    Launch,
    Launcher,
    Tiles,
    Tiling,
    Trial,
    Weights,
    gradients_in_torch,
    launch_of,
    table_for,
)
from treefold._compile.traces.lazy import Code, Lazy
from treefold._compile.traces.text import KernelText
from treefold._ragged.arrays import Ints, bounds, ints
from treefold._torch.internals import Function

_TOGETHER, _FOR_THREAD = 64, 8  # sequences in a tile, and those from which one more thread pays
Cell = Callable[[list[Tensor]], Sequence[Tensor]]
"""Takes the states, the other operands and the weights of some calls, and gives new states."""


class Turns:
    """The calls of a scan over sequences of these lengths, in the order in which they run."""

    def __init__(self, lengths: Ints) -> None:
        count, order = len(lengths), (-lengths).argsort(kind="stable")
        threads = max(min(torch.get_num_threads(), count // _FOR_THREAD), 1)
        groups = -(-count // (_TOGETHER * threads)) * threads
        sequences, times, sizes = list[Ints](), list[Ints](), list[Ints]()
        for group in range(groups):
            members = order[group::groups]
            is_running = np.arange(lengths[members[0]])[:, None] < lengths[members]
            time, member = is_running.nonzero()
            sequences, times = [*sequences, members[member]], [*times, time]
            sizes.append(is_running.sum(1))
        self.sequences, self.times = np.concatenate(sequences), np.concatenate(times)
        self.edges = bounds(np.concatenate(sizes))
        self.lanes = np.ascontiguousarray(bounds(list(map(len, sizes)))[:: groups // threads])
        starts = bounds(lengths)
        self.rows = starts[self.sequences] + self.times
        """Where each call is among the turns of all sequences, end to end."""
        self.after = np.empty_like(self.rows)
        """For each of those turns, the row of the state that it gives."""
        self.after[self.rows] = np.arange(count, count + len(self.rows))
        self.before = np.where(self.times, self.after[self.rows - 1], self.sequences)
        """For each call, the row of the state that it takes."""
        self.last = np.where(lengths, self.after[starts[1:] - 1], np.arange(count))
        """For each sequence, the row of its last state."""


class Scan:
    """A cell as a kernel. Its first operands are its states, one for each of its results."""

    def __init__(
        self, operands: Sequence[Operand], compute: Callable[[Code, list[Lazy]], Sequence[Lazy]]
    ) -> None:
        self._kernel = Kernel(operands, compute)
        self.text, self.trial = KernelText(self._kernel), Trial()
        results, taught = self._kernel.results, 0
        for bits in self._kernel.reaches[len(results) :]:
            taught |= bits
        for place, (x, state) in enumerate(zip(results, self._kernel.inputs, strict=False)):
            if (x.dtype, x.size) != (state.dtype, state.size) or self._kernel.shapes[
                place
            ] != operands[place].shape:
                raise Unfusable("its loop changes the shape or the dtype of a state")
            if state.learns and not taught >> place & 1:  # so only some of its turns might learn
                raise Unfusable("its loop has a state that learns only from other states")

    def load(self, library: ctypes.CDLL, name: str) -> None:
        self.launcher = Launcher(self._kernel, self.text, library, name)

    def run(
        self, turns: Turns, operands: Sequence[Tensor], picks: Sequence[Ints], cell: Cell
    ) -> Sequence[Tensor]:
        """Return all the rows of each state. It may raise `Fault`.

        Each operand that is neither a state nor shared comes with the row that each call `picks`.
        """
        launcher, states = self.launcher, len(self._kernel.results)
        operands = [x.contiguous() for x in operands]
        launcher.require_shared(operands)
        chosen = dict(zip(launcher.own, [*[turns.before] * states, *picks], strict=True))
        table = table_for(self.text, len(turns.rows), (), chosen)
        tiling = Tiling(self.text, Tiles(table, turns.edges, turns.lanes))
        redo = _InTorch(turns.edges, chosen, states, cell)
        launch = Launch(launcher, tiling, Weights(launcher, operands), redo)

        def scanned(operands: Sequence[Tensor]) -> Sequence[Tensor]:
            return _Scanned.apply(launch, *operands)  # type: ignore[no-any-return]

        self.trial.require(scanned, redo, operands, self._kernel)
        return scanned(operands)


@dataclass
class _InTorch:
    """Does what a scan does, with a call of the cell for each tile."""

    edges: Ints
    picks: dict[int, Ints]
    states: int
    cell: Cell

    def __call__(self, operands: Sequence[Tensor]) -> list[Tensor]:
        first, edges = list(operands[: self.states]), self.edges.tolist()
        parts, count, start = [first], len(first[0]), 0
        for low, high in pairwise(edges):
            rows = {i: x[low:high] for i, x in self.picks.items()}
            latest = first if rows[0][0] < count else parts[-1]
            rows |= dict.fromkeys(range(self.states), rows[0] - start * (latest is not first))
            given = [*latest, *operands[self.states :]]
            given = [
                x[torch.from_numpy(ints(rows[i]))] if i in rows else x for i, x in enumerate(given)
            ]
            parts, start = [*parts, list(self.cell(given))], count + low
        return [torch.cat(column) for column in zip(*parts, strict=True)]


class _Scanned(Function):
    @staticmethod
    def forward(ctx: Any, launch: Launch, *operands: Tensor) -> tuple[Tensor, ...]:
        launcher, calls = launch.launcher, launch.tiling.totals[0]
        first = operands[: len(launcher.kernel.results)]
        states = [x.new_empty(len(x) + calls, *x.shape[1:]) for x in first]
        for whole, x in zip(states, first, strict=True):
            whole[: len(x)] = x
        kept = launch.forward([*states, *operands[len(states) :]], [x[-calls:] for x in states])
        launch.save(ctx, operands, [kept, *states])
        ctx.mark_non_differentiable(*[x for x in states if not x.is_floating_point()])
        return tuple(states)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        launch, is_compiled = launch_of(ctx), suit_compiled_code(tangents)
        operands, (kept, *states) = launch.saved(ctx, not is_compiled)
        count, reaches = len(states), launch.launcher.kernel.reaches
        if not is_compiled:
            return None, *gradients_in_torch(launch.redo, operands, tangents)
        live = sum(1 << i for i, x in enumerate(tangents) if x is not None)
        for _ in states:
            live |= sum(1 << i for i in range(count) if reaches[i] & live)
        sums = [
            torch.zeros_like(x) if y is None else readable(y).clone()  # type: ignore[union-attr]
            for x, y in zip(states, tangents, strict=True)
        ]
        first = len(operands[0])
        found = launch.gradients(
            [*states, *operands[count:]], kept, [x[first:] for x in sums], live, sums
        )
        found[:count] = [x[:first] for x in sums]
        is_reached = [
            bool(x & live or (i < count and live >> i & 1)) for i, x in enumerate(reaches)
        ]
        needs = zip(found, is_reached, ctx.needs_input_grad[1:], strict=True)
        return None, *[x if reached and needed else None for x, reached, needed in needs]
