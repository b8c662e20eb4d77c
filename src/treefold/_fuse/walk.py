"""Run many steps of compiled operations in one call, as one node of autograd's graph."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treefold._fuse import build
from treefold._fuse.memory import require_first_derivative, save, saved
from treefold._fuse.program import MAX_LEVELS, Program
from treefold._fuse.statements import Buffer, Product
from treefold._ir.arrays import Ints, ints
from treefold._ir.signature import RowType
from treefold._plan.plan import Plan
from treefold._run.buffers import Buffers, Gradients
from treefold._torch.internals import Function

_MAX_COPIED = 2**14  # numbers
_EMITTED = 2**21  # bytes that backward emits before torch takes them, which the cache still holds
_LIVE, _SAVED, _EMITTED_ROWS, _ROOM = -1 - 3 * MAX_LEVELS, *range(-3 * MAX_LEVELS, 0, MAX_LEVELS)


class Bound(NamedTuple):
    """A program with today's weights."""

    program: Program
    weights: Sequence[Tensor]
    values: dict[Any, Tensor]
    """What `shared` gave, and forward's packed weights."""
    has_gradients: bool


def bind(program: Program, weights: Sequence[Tensor], has_gradients: bool) -> Bound:
    with torch.no_grad():
        values = program.shared(weights)
        values |= {x: program.pack(x, values) for x in program.stages.forward if type(x) is Product}
    return Bound(program, weights, values, has_gradients)


class _Frame:
    """The runtime's `Operation`, and all that it points to."""

    def __init__(self, program: Program, values: dict[Any, Any], has_gradients: bool) -> None:
        """`values` has a tensor for each buffer, and for each role with a slot."""
        results = "tangent" if ("tangent", 0) in values else "result"
        groups = (
            program.source.pointers,
            [(results, slot) for slot in range(len(program.results))],
            [("argument", slot) for slot in range(len(program.arguments))],
        )
        self.values = values
        self._arrays = [ints([_address(values.get(key)) for key in keys]) for keys in groups]
        pointers = [x.ctypes.data for x in self._arrays]
        self.fields = ints([*program.header, *pointers, has_gradients, *[0] * (1 + 3 * MAX_LEVELS)])


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def _rows(buffers: Iterable[Buffer], counts: Sequence[int]) -> dict[Any, Tensor]:
    return {
        x: torch.empty(counts[x.level or 0] * x.size, dtype=x.dtype, device="cpu") for x in buffers
    }


def _by_slot(role: str, slots: Sequence[Any], of: Any) -> dict[Any, Tensor]:
    return {(role, place): of(slot.type) for place, slot in enumerate(slots)}


class Walk:
    """Some steps of a plan. `bound` has an entry for each of their kinds."""

    def __init__(self, plan: Plan, steps: range, bound: dict[int, Bound]) -> None:
        assert plan.table is not None
        self._table, self._steps, self._kinds = plan.table, steps, len(plan.kinds)
        self._indices, self._is_recycled = plan.indices, plan.recycled
        self._tracked = np.zeros(len(steps), np.int64)
        self._programs = {kind: x.program for kind, x in bound.items()}
        self._learning = [kind for kind, x in bound.items() if x.has_gradients]
        self._sizes = {kind: self._sizes_of(kind) for kind in bound}
        self._done: dict[int, Ints] = {}
        self.discarded: Any = None
        """If it is known, for each call of the plan, whether it reaches no output."""
        first, edges = self._table.first_column, self._table.columns
        self.columns = range(first + edges.item(steps.start), first + edges.item(steps.stop))

    def _sizes_of(self, kind: int) -> list[Ints]:
        """For each level, the rows of each of a kind's steps."""
        table, steps = self._table, self._steps
        own = steps.start + (table.kinds[steps.start : steps.stop] == kind).nonzero()[0]
        calls = table.calls[own + 1] - table.calls[own]
        starts = [
            table.list_starts[table.lists[own] + x] for x in self._programs[kind].level_lists[1:]
        ]
        return [calls, *[self._indices[start + calls] for start in starts]]

    def _call(self, function: Any, frames: dict[int, _Frame], marks: Any, stop: int) -> int:
        operations = np.zeros(self._kinds, np.int64)
        for kind, frame in frames.items():
            operations[kind] = frame.fields.ctypes.data
        fields = ints([
            *[x.ctypes.data for x in (self._indices, *self._table[:9])],
            *(self._table.first_column, self._is_recycled, operations.ctypes.data),
            *(torch.get_num_threads(), self._tracked.ctypes.data - 8 * self._steps.start),
            *(marks.ctypes.data, 0 if self.discarded is None else self.discarded.ctypes.data),
        ])  # fmt: skip
        return int(function(fields.ctypes.data, self._steps.start, stop))

    def forward(self, bound: dict[int, Bound], buffers: Buffers, drawn: Any = None) -> int:
        """Returns the first step that has not run. Its gradients are then not tracked."""
        frames, table, steps = {}, self._table, self._steps
        for kind, (program, _, shared, has_gradients) in bound.items():
            stages, sizes = program.stages, self._sizes[kind]
            totals = [int(x.sum()) for x in sizes]
            values = (
                shared | _rows(stages.saved, totals) | _rows([x[0] for x in stages.drawn], totals)
            )
            for place, (buffer, method, numbers, _) in enumerate(stages.drawn):
                values[buffer] = (
                    drawn[place] if drawn else getattr(values[buffer], method)(*numbers)
                )
            values |= _by_slot("argument", program.arguments, buffers.of)
            values |= _by_slot("result", program.results, buffers.of)
            frames[kind] = _Frame(program, values, has_gradients or bool(stages.drawn))
        marks, tracked = np.zeros(self.columns.stop, np.bool_), []
        if self._learning:
            sources = table.sources[
                slice(*table.read_edges[table.reads[[steps.start, steps.stop]]])
            ]
            earlier = sources[sources < self.columns.start]
            first = int(earlier.min(initial=self.columns.start))
            read = (np.bincount(earlier - first).nonzero()[0] + first).tolist()
            marks[tracked := [x for x in read if buffers.tracks([x])]] = True
        stop = self._call(build.runtime().forward, frames, marks, steps.stop)
        learning = (marks[self.columns.start :].nonzero()[0] + self.columns.start).tolist()
        if stop == steps.stop and learning and self._learning:
            self._sources, self._gradients, self._learners = tracked, buffers.gradients, learning
            self._done = {
                kind: frames[kind].fields[_SAVED:_EMITTED_ROWS] for kind in self._learning
            }
            weights = [x for kind in self._learning for x in bound[kind].weights]
            with torch.enable_grad():
                kept = [x for kind in self._learning for x in self._kept(kind, frames[kind].values)]
                token = _Walked.apply(self, kept, *weights, *buffers.tokens(tracked))
            buffers.track(learning, token)
        return stop

    def _keys(self, kind: int) -> list[Any]:
        program = self._programs[kind]
        drawn, slots = [x[0] for x in program.stages.drawn], range(len(program.arguments))
        return [
            *program.in_backward,
            *program.stages.saved,
            *drawn,
            *[("argument", x) for x in slots],
        ]

    def _kept(self, kind: int, values: dict[Any, Tensor]) -> Iterable[Tensor]:
        for key in self._keys(kind):
            x = values[key]
            if (
                type(key) is tuple
            ):  # later steps write other rows, which `.data` hides from autograd
                yield x.data
            elif (
                key.level is None
                and not x.requires_grad
                and x.numel() <= _MAX_COPIED
                and x.is_contiguous()
            ):
                yield x.clone()  # a loop's backward might not read it, as with a running mean
            else:
                yield x

    def backward(self, kept: Sequence[Tensor]) -> list[Tensor | None]:
        """The gradients of the weights, kind after kind."""
        gradients, marks = self._gradients.get(), np.zeros(self.columns.stop, np.bool_)
        require_first_derivative(*gradients.values())
        marks[list(gradients.reached.intersection(self._learners))] = True
        totals: dict[int, Any] = {
            x: [None] * len(self._programs[x].stages.weights) for x in self._learning
        }
        if marks.any():
            remaining, stop = iter(kept), self._steps.stop
            frames = {
                kind: _Frame(x, {}, False)
                for kind, x in self._programs.items()
                if kind not in totals
            }
            for kind in self._learning:
                values = {key: next(remaining) for key in self._keys(kind)}
                frames[kind] = self._backward_frame(kind, values, gradients)
            while stop > self._steps.start:
                stop = self._call(build.runtime().backward, frames, marks, stop)
                for kind in self._learning:
                    totals[kind] = list(
                        map(_added, totals[kind], self._take_emitted(kind, frames[kind]))
                    )
            gradients.reached.update([x for x in self._sources if marks[x]])
        return [x for own in totals.values() for x in own]

    def _backward_frame(self, kind: int, values: dict[Any, Any], gradients: Gradients) -> _Frame:
        program, sizes = self._programs[kind], self._sizes[kind]
        stages, row = program.stages, sum(x.size * x.dtype.itemsize for x in program.stages.emitted)
        usual = max(_EMITTED // max(row, 1), 512)
        room = [max(int(x.max()), min(int(x.sum()), usual)) for x in sizes]

        def of(type: RowType) -> Tensor | None:
            return gradients[type] if type.dtype.is_floating_point else None

        values |= {x: program.pack(x, values) for x in stages.backward if type(x) is Product}
        values |= _rows(stages.emitted, room) | _by_slot("tangent", program.results, of)
        tracked = int(np.bitwise_or.reduce(self._tracked))
        for slot, x in enumerate(program.arguments):
            values["gradient", slot] = of(x.type) if tracked >> slot & 1 else None
        frame = _Frame(program, values, True)
        frame.fields[_SAVED:_EMITTED_ROWS], frame.fields[_ROOM:][: len(room)] = (
            self._done[kind],
            room,
        )
        return frame

    def _take_emitted(self, kind: int, frame: _Frame) -> list[Tensor | None]:
        fields = frame.fields
        rows, live = fields[_EMITTED_ROWS:_ROOM].tolist(), fields.item(_LIVE)
        fields[_EMITTED_ROWS:_ROOM] = fields[_LIVE] = 0
        return self._programs[kind].weight_gradients(frame.values, rows, live)


def _added(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    if total is None or part is None:
        return part if total is None else total
    return part + total if total.is_sparse else total + part


class _Walked(Function):
    """Its result is the token that readers of the walk's columns take."""

    @staticmethod
    def forward(ctx: Any, walk: Walk, kept: list[Tensor], *weights_and_tokens: Tensor) -> Tensor:
        save(ctx, kept)
        ctx.set_materialize_grads(False)
        ctx.walk = walk
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        found = ctx.walk.backward(saved(ctx))
        return None, None, *found, *[None] * (len(ctx.needs_input_grad) - 2 - len(found))
