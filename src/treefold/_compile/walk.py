"""Run many steps of compiled operations in one call, as one node of autograd's graph."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import Node

from treefold._compile import build
from treefold._compile.followed import FollowedWalk
from treefold._compile.memory import address, save, saved, suit_compiled_code
from treefold._compile.program import MAX_LEVELS, Program
from treefold._compile.retrace import Retrace
from treefold._compile.statements import Buffer, Product, Values
from treefold._ir.rows import RowType, Slot
from treefold._ir.signature import Signature
from treefold._plan.plan import Plan
from treefold._ragged.arrays import Bools, Ints, ints, slices
from treefold._run.buffers import Buffers, GradientBuffers
from treefold._run.liveness import Liveness
from treefold._run.weights import added
from treefold._torch.graph import edges_of, retains_graph
from treefold._torch.internals import Function
from treefold._tuning import thresholds

_MAX_COPIED = 2**14  # numbers
_LIVE, _SAVED, _EMITTED_ROWS, _ROOM = -1 - 3 * MAX_LEVELS, *range(-3 * MAX_LEVELS, 0, MAX_LEVELS)


class Bound(NamedTuple):
    """A program with today's weights."""

    program: Program
    weights: Sequence[Tensor]
    values: Values
    """What `shared` gave, and forward's packed weights."""
    has_gradients: bool


def bind(program: Program, weights: Sequence[Tensor], has_gradients: bool) -> Bound:
    """Compute and pack all that a program needs of its weights."""
    with torch.no_grad():
        values = program.shared(weights)
        values |= {x: program.pack(x, values) for x in program.stages.forward if type(x) is Product}
    # Backward must not enter the graph of a weight that is only read detached or under no_grad.
    pairs = zip(weights, program.stages.weight_gradients, strict=True)
    return Bound(program, [x if used else x.detach() for x, used in pairs], values, has_gradients)


class _Frame:
    """The runtime's `Operation`, and all that it points to."""

    def __init__(self, program: Program, values: Values, has_gradients: bool) -> None:
        results = "result" if ("result", 0) in values else "tangent"
        groups = (
            program.source.pointers,
            [(results, slot) for slot in range(len(program.results))],
            [("argument", slot) for slot in range(len(program.arguments))],
        )
        self.values = values
        self._arrays = [ints([address(values.get(key)) for key in keys]) for keys in groups]
        pointers = [x.ctypes.data for x in self._arrays]
        self.fields = ints([*program.header, *pointers, has_gradients, *[0] * (1 + 3 * MAX_LEVELS)])


def _rows(buffers: Iterable[Buffer], counts: Sequence[int]) -> Values:
    """Allocate the buffers for so many rows of each level."""
    sizes = {x: counts[x.level or 0] * x.size for x in buffers}
    return {x: torch.empty(size, dtype=x.dtype, device="cpu") for x, size in sizes.items()}


def _by_slot(role: str, slots: Sequence[Slot], of: Callable[[RowType], Tensor | None]) -> Values:
    return {(role, i): x for i, slot in enumerate(slots) if (x := of(slot.type)) is not None}


class Walk:
    """Some steps of a plan. `bound` has an entry for each of their kinds, as `signatures` do.

    `on_retrace` is called when backward has had to run them again in torch.
    """

    def __init__(
        self,
        plan: Plan,
        steps: range,
        bound: dict[int, Bound],
        signatures: Sequence[Signature] | Mapping[int, Signature],
        on_retrace: Callable[[], None] = lambda: None,
    ) -> None:
        assert plan.table is not None
        self._plan, self._on_retrace = plan, on_retrace
        self._liveness: Liveness | None = None
        self._weights: list[Tensor] = []
        self._table, self._steps, self._kinds = plan.table, steps, len(plan.step_types)
        self._indices, self._is_recycled = plan.indices, plan.recycled
        self._tracked = np.zeros(len(steps), np.int64)
        self._programs = {step_type: x.program for step_type, x in bound.items()}
        self._learning = [step_type for step_type, x in bound.items() if x.has_gradients]
        self._signatures = {x: signatures[x].for_backward() for x in self._learning}
        self._sizes = {step_type: self._sizes_of(step_type) for step_type in bound}
        self._done: dict[int, Ints] = {}
        self._followed: FollowedWalk | None = None
        first, edges = self._table.first_column, self._table.columns
        self.columns = range(first + edges.item(steps.start), first + edges.item(steps.stop))

    def _sizes_of(self, step_type: int) -> list[Ints]:
        """Return, for each level, the rows in each of a kind's steps."""
        table, steps = self._table, self._steps
        own = steps.start + (table.step_types[steps.start : steps.stop] == step_type).nonzero()[0]
        calls = table.calls[own + 1] - table.calls[own]
        lists = self._programs[step_type].level_lists[1:]
        starts = [table.list_starts[table.lists[own] + x] for x in lists]
        return [calls, *[self._indices[start + calls] for start in starts]]

    def follow(self, liveness: Liveness, plan: Plan) -> None:
        """Let backward go by which calls are live."""
        if self._learning:
            self._liveness = liveness
            stages = {step_type: self._programs[step_type].stages for step_type in self._learning}
            self._followed = FollowedWalk(liveness, plan, self._steps, stages)

    def _call(
        self,
        function: Callable[[int, int, int], int],
        frames: dict[int, _Frame],
        marks: Bools,
        steps: range,
        dead: Bools | None = None,
    ) -> int:
        """Call the runtime on some steps. With `dead`, a flag for each call, on only one."""
        discarded = 0 if dead is None else dead.ctypes.data - self._table.calls.item(steps.start)
        operations = np.zeros(self._kinds, np.int64)
        for step_type, frame in frames.items():
            operations[step_type] = frame.fields.ctypes.data
        fields = ints([
            *[x.ctypes.data for x in (self._indices, *self._table[:9])],
            *(self._table.first_column, self._is_recycled, operations.ctypes.data),
            *(torch.get_num_threads(), self._tracked.ctypes.data - 8 * self._steps.start),
            *(marks.ctypes.data, discarded),
        ])  # fmt: skip
        return int(function(fields.ctypes.data, steps.start, steps.stop))

    def forward(
        self, bound: dict[int, Bound], buffers: Buffers, drawn: Sequence[Tensor] = ()
    ) -> int:
        """Run the steps and return where they stopped. After a fault, none is in the graph."""
        frames, table, steps = {}, self._table, self._steps
        for step_type, (program, _, shared, has_gradients) in bound.items():
            stages, sizes = program.stages, self._sizes[step_type]
            totals = [int(x.sum()) for x in sizes]
            values = shared | _rows([*stages.saved, *[x.buffer for x in stages.drawn]], totals)
            for place, (buffer, method, numbers, _) in enumerate(stages.drawn):
                draw = getattr(values[buffer], method)
                values[buffer] = drawn[place] if drawn else draw(*numbers)
            values |= _by_slot("argument", program.arguments, buffers.of)
            values |= _by_slot("result", program.results, buffers.of)
            frames[step_type] = _Frame(program, values, has_gradients or bool(stages.drawn))
        marks, tracked = np.zeros(self.columns.stop, np.bool_), []
        if self._learning:
            low, high = table.read_edges[table.reads[[steps.start, steps.stop]]]
            sources = table.sources[low:high]
            earlier = sources[sources < self.columns.start]
            first = int(earlier.min(initial=self.columns.start))
            read = (np.bincount(earlier - first).nonzero()[0] + first).tolist()
            marks[tracked := [x for x in read if buffers.tracks([x])]] = True
        stop = self._call(build.runtime().forward, frames, marks, steps)
        learning = (marks[self.columns.start :].nonzero()[0] + self.columns.start).tolist()
        if stop == steps.stop and learning and self._learning:
            self._sources, self._gradients, self._learners = tracked, buffers.gradients, learning
            self._done = {x: frames[x].fields[_SAVED:_EMITTED_ROWS] for x in self._learning}
            weights = [x for step_type in self._learning for x in bound[step_type].weights]
            with torch.enable_grad():
                kept = [
                    x
                    for step_type in self._learning
                    for x in self._kept(step_type, frames[step_type].values)
                ]
                self._weights, tokens = weights, buffers.tokens(tracked)
                token = _Walked.apply(self, [*kept, *tokens], *weights, *tokens)
            buffers.track(learning, token)
        return stop

    def _keys(self, step_type: int) -> list[Buffer | tuple[str, int]]:
        """Return the keys of all that a kind saves for backward."""
        program = self._programs[step_type]
        drawn = [x.buffer for x in program.stages.drawn]
        arguments = [("argument", x) for x in range(len(program.arguments))]
        return [*program.in_backward, *program.stages.saved, *drawn, *arguments]

    def _kept(self, step_type: int, values: Values) -> Iterable[Tensor]:
        for key in self._keys(step_type):
            x = values[key]
            if isinstance(key, tuple):
                yield x.data  # later steps write other rows, which `.data` hides from autograd
            elif key.level is None and not x.requires_grad and x.numel() <= _MAX_COPIED:
                # A loop's backward might not read it, as with a running mean, so it may change.
                yield x.clone() if x.is_contiguous() else x
            else:
                yield x

    def backward(self, kept: Sequence[Tensor], weights: Sequence[Node]) -> list[Tensor | None]:
        """Run the steps' backward, and return the gradients of the weights, kind after kind."""
        gradients, marks = self._gradients.get(), np.zeros(self.columns.stop, np.bool_)
        if not suit_compiled_code(gradients.values()):
            return self._in_torch(kept, weights)
        marks[list(gradients.reached.intersection(self._learners))] = True
        missing: list[Tensor | None] = [None]
        totals = {x: missing * len(self._programs[x].stages.weights) for x in self._learning}
        followed = self._followed
        is_whole = not followed or (marks.any() and followed.mark_if_wholly_live())
        if followed and not is_whole:
            followed.expect_none(weights)
        if marks.any():
            remaining = iter(kept)
            frames = {k: _Frame(x, {}, False) for k, x in self._programs.items() if k not in totals}
            for step_type in self._learning:
                values: Values = {key: next(remaining) for key in self._keys(step_type)}
                frames[step_type] = self._backward_frame(step_type, values, gradients)

            def take_emitted() -> None:
                for step_type in self._learning:
                    found = self._take_emitted(step_type, frames[step_type])
                    totals[step_type] = list(map(added, totals[step_type], found))

            if followed and not is_whole:
                for step in reversed(self._steps):
                    self._backward_of_live(step, followed, frames, marks, take_emitted)
                take_emitted()
            else:
                start, stop = self._steps.start, self._steps.stop
                while stop > start:
                    stop = self._call(build.runtime().backward, frames, marks, range(start, stop))
                    take_emitted()
            gradients.reached.update([x for x in self._sources if marks[x]])
        return [x for own in totals.values() for x in own]

    def let_go(self) -> None:
        """Drop what only another backward pass could use, which would keep the model alive."""
        self._signatures, self._weights = {}, []

    def _in_torch(self, kept: Sequence[Tensor], weights: Sequence[Node]) -> list[Tensor | None]:
        if any(x.stages.drawn for x in self._programs.values()):
            raise RuntimeError(
                "create_graph and batched gradients do not work where fuse=True has compiled "
                "an operation that draws random numbers. Leave out fuse."
            )
        self._on_retrace()
        remaining, stored, types = iter(kept), dict[RowType, Tensor](), self._table.step_types
        for step_type in self._learning:
            for key, x in zip(self._keys(step_type), remaining, strict=False):
                if isinstance(key, tuple):
                    stored[self._programs[step_type].arguments[key[1]].type] = x
        steps = [x for x in self._steps if types.item(x) in self._learning]
        if (followed := self._followed) and not followed.mark_if_wholly_live():
            followed.expect_none(weights)
            for step in reversed(steps):
                followed.mark(followed.values(step), types.item(step))
        given = self._signatures, self._sources, self._gradients, self._liveness
        return Retrace(self._plan, steps, *given).gradients(stored, self._weights, list(remaining))

    def _backward_of_live(
        self,
        step: int,
        followed: FollowedWalk,
        frames: dict[int, _Frame],
        marks: Bools,
        make_room: Callable[[], None],
    ) -> None:
        """Run one step's backward once for each group of calls that have the same live results."""
        table, backward = self._table, build.runtime().backward
        if (step_type := table.step_types.item(step)) not in self._learning:
            return
        frame, program, values = frames[step_type], self._programs[step_type], followed.values(step)
        groups, first = (
            followed.mark(values, step_type),
            table.first_column + table.columns.item(step),
        )
        takes_ids = not any(x.type.dtype.is_floating_point for x in program.arguments)
        if takes_ids and groups[1:]:  # the runtime adds up equal calls' gradients, in place
            groups = [([x for y, _ in groups for x in y], np.any([x for _, x in groups], 0))]
        saved, emitted = frame.fields[_SAVED:_EMITTED_ROWS], frame.fields[_EMITTED_ROWS:_ROOM]
        before, own = saved.copy(), marks[first : first + len(program.results)]
        reached = own.copy()
        for results, calls in groups or [([], np.zeros(values.rows, np.bool_))]:
            saved[:], own[:], own[results], starts = before, False, reached[results], emitted.copy()
            if self._call(backward, frames, marks, range(step, step + 1), dead := ~calls) > step:
                make_room()
                starts = emitted.copy()
                self._call(backward, frames, marks, range(step, step + 1), dead)
            if calls.all() or (emitted == starts).all():
                continue
            # Torch makes the weights' gradients from these rows, so the dead ones must go.
            for level, index in enumerate([-1, *program.level_lists[1:]]):
                is_live, start = calls[values.calls_of_list(index)], starts.item(level)
                if emitted[level] - start < len(is_live):
                    is_live = self._of_distinct(step, frame, is_live)
                rows = torch.from_numpy(start + is_live.nonzero()[0])
                for x in program.stages.emitted:
                    if (x.level or 0) == level and x.size:
                        matrix = frame.values[x].view(-1, x.size)
                        matrix[start : start + len(rows)] = matrix[rows]
                emitted[level] = start + len(rows)

    def _of_distinct(self, step: int, frame: _Frame, is_live: Bools) -> Bools:
        """Tell for each group of calls with equal ids, which run once, whether any is live."""
        table = self._table
        edges = table.read_edges[table.reads.item(step) : table.reads.item(step + 1) + 1]
        ids = [
            frame.values["argument", slot].flatten().numpy()[self._indices[part]]
            for slot, part in enumerate(slices(edges))
        ]
        _, firsts, groups = np.unique(ids, axis=1, return_index=True, return_inverse=True)
        found: Bools = np.bincount(groups.ravel(), is_live)[firsts.argsort()] > 0
        return found

    def _backward_frame(self, step_type: int, values: Values, gradients: GradientBuffers) -> _Frame:
        program, sizes = self._programs[step_type], self._sizes[step_type]
        stages, row = program.stages, sum(x.size * x.dtype.itemsize for x in program.stages.emitted)
        usual = max(thresholds.emitted_bytes // max(row, 1), 512)
        room = [max(int(x.max()), min(int(x.sum()), usual)) for x in sizes]

        def of(type: RowType) -> Tensor | None:
            return gradients[type] if type.dtype.is_floating_point else None

        values |= {x: program.pack(x, values) for x in stages.backward if type(x) is Product}
        values |= _rows(stages.emitted, room) | _by_slot("tangent", program.results, of)
        tracked = int(np.bitwise_or.reduce(self._tracked))
        for slot, x in enumerate(program.arguments):
            if tracked >> slot & 1 and (gradient := of(x.type)) is not None:
                values["gradient", slot] = gradient
        frame = _Frame(program, values, True)
        frame.fields[_SAVED:_EMITTED_ROWS] = self._done[step_type]
        frame.fields[_ROOM:][: len(room)] = room
        return frame

    def _take_emitted(self, step_type: int, frame: _Frame) -> list[Tensor | None]:
        fields = frame.fields
        rows, live = fields[_EMITTED_ROWS:_ROOM].tolist(), fields.item(_LIVE)
        fields[_EMITTED_ROWS:_ROOM] = fields[_LIVE] = 0
        return self._programs[step_type].weight_gradients(frame.values, rows, live)


class _Walked(Function):
    """A walk's node in autograd's graph. It gives the token that readers of its columns take."""

    @staticmethod
    def forward(ctx: Any, walk: Walk, kept: list[Tensor], *weights_and_tokens: Tensor) -> Tensor:
        save(ctx, kept)
        ctx.walk = walk
        ctx.weights = sum(x.requires_grad and x.numel() > 0 for x in weights_and_tokens)
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        found = ctx.walk.backward(saved(ctx), [x for x, _ in edges_of(ctx)][: ctx.weights])
        if not retains_graph():
            ctx.walk.let_go()
        return None, None, *found, *[None] * (len(ctx.needs_input_grad) - 2 - len(found))
