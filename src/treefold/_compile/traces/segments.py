"""Put kernels in the place of a trace's nodes, for one pattern of its sizes.

Nodes that cannot be lowered stay with torch, and the others are gathered into as few *segments*
between those as their order allows. A segment that meets a fault runs its nodes in torch instead.
"""

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treefold._compile.errors import Unfusable
from treefold._compile.traces.code import Extent, Lengths, Number
from treefold._compile.traces.kernel import Kernel, Operand, run_nodes
from treefold._compile.traces.launch import (
    Fault,
    Launch,
    Launcher,
    Tiling,
    Trial,
    Weights,
    even_tiles,
    table_for,
)
from treefold._compile.traces.lazy import Code, Lazy
from treefold._compile.traces.recurrent import Layers
from treefold._compile.traces.scan import Scan
from treefold._compile.traces.text import KernelText
from treefold._device.transfers import HOST
from treefold._journal import note
from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Axis, Shapes, values_of
from treefold._torch.internals import versions
from treefold._trace.carried import is_carrying
from treefold._trace.cost import Run, is_window
from treefold._trace.gradients import works_on_graph
from treefold._trace.nodes import OWN, SHARED, Node, Ref, Values, inputs_of, per_call, places_in
from treefold._trace.prelude import with_frees
from treefold._trace.rules.pointwise import dropout_factors, on_rows
from treefold._trace.rules.recurrent import run_layers
from treefold._trace.rules.reductions import LONG_SUM
from treefold._trace.trace import RanCompiled, Trace
from treefold._tuning import thresholds

_FAULT, _MAX_FAULTS = 16, 2  # the steps that make up for a launch in vain, and how many may be owed
_MAX_TILINGS = 256
_AS_IT_IS = nullcontext()
_MAX_SCRATCH = 2**25  # bytes, past which a tile is far from fitting any cache
_PACKED_PER_NODE = 2**14  # numbers, which take as long to pack as a node does to run in torch
_DRAW_BY_SIZES = "attention", "scaled_dot_product_attention", "lstm", "gru", "rnn_tanh", "rnn_relu"


class Step(NamedTuple):
    """The calls that a trace is run on. `run` runs any of its nodes in torch."""

    values: Values
    shapes: Sequence[Shapes]
    calls: int
    run: Run
    variables: tuple[Any, ...]
    kept: dict[object, Any]
    """What lasts for the batch."""


class _Form:
    """Moves a value between a trace's form and a kernel's, in which `dims` are outermost."""

    def __init__(self, shape: Lengths) -> None:
        self._dims = tuple([d for d, x in enumerate(shape, -len(shape)) if isinstance(x, Extent)])
        self._front = tuple(range(-len(shape), len(self._dims) - len(shape)))
        self._is_plain = all(
            x == 1
            for x in shape[: max(self._dims, default=-1 - len(shape)) + 1 or None]
            if type(x) is int
        )

    def _is_as_rows(self, shapes: Shapes) -> bool:
        """Tell whether a `Jagged`'s rows have the kernel's layout. Raise if they vary otherwise."""
        varying = shapes.varying
        if varying == self._dims or (self._is_plain and varying == self._dims[: len(varying)]):
            return True
        if varying:
            raise Fault
        return False

    def of(self, x: Tensor | Jagged, count: int) -> Tensor:
        if not isinstance(x, Jagged):
            if count == 1:
                return (x if self._is_plain else x.movedim(self._dims, self._front)).contiguous()
            x = per_call(x, count)
        rows = x.rows
        return (
            rows if self._is_as_rows(x.shapes) else rows.movedim(self._dims, self._front)
        ).contiguous()

    def size(self, shapes: Shapes) -> Sequence[int]:
        """Return the shape of the tensor that `of` gives."""
        row: Sequence[int] = shapes.row
        if not self._is_as_rows(shapes):
            row = [row[d] for d in self._dims] + [
                n for d, n in enumerate(row, -len(row)) if d not in self._dims
            ]
        return row if shapes.count == 1 else (shapes.total, *row)

    def value(self, x: Tensor, shapes: Shapes) -> Tensor | Jagged:
        """Undo `of`."""
        rows = x if self._is_as_rows(shapes) else x.movedim(self._front, self._dims)
        return rows if shapes.count == 1 else Jagged(shapes, rows)


class Segment:
    """Some nodes as one kernel."""

    def __init__(
        self, nodes: list[Node], given: Mapping[int, Operand], outputs: list[int], lower: "_Lower"
    ) -> None:
        def compute(code: Code, operands: list[Lazy]) -> list[Lazy]:
            lower(code, nodes, values := dict(zip(given, operands, strict=True)))
            return [values[place] for place in outputs]

        self.kernel = kernel = Kernel(list(given.values()), compute)
        numbers = [x for x in inputs_of(nodes, ()) if x not in given]
        self.text, self._nodes = KernelText(kernel), with_frees(nodes, [*outputs, *numbers])
        self.inputs, self.outputs = list(given), outputs
        self._forms = [None if x.role == "shared" else _Form(x.shape) for x in given.values()]
        shapes = {
            x: y for node in nodes for x, y in zip(node.results, node.result_shapes, strict=True)
        }
        pairs = zip(outputs, kernel.shapes, kernel.results, strict=True)
        self._results = [(shapes[place], _Form(shape), x.dtype) for place, shape, x in pairs]
        self._constants = [i for i, x in enumerate(given.values()) if not x.learns]
        self._tilings: dict[object, Tiling] = {}
        self.trial, self._faults = Trial(), 0
        self._has_grad = any(node.grad for node in nodes)

    def load(self, library: ctypes.CDLL, name: str) -> None:
        self._launcher = Launcher(self.kernel, self.text, library, name)

    def run(self, step: Step) -> None:
        try:
            # Changes of layout must stay in the graph of code that turns gradients on for itself.
            with torch.enable_grad() if self._has_grad > torch.is_grad_enabled() else _AS_IT_IS:
                self._launch(step)
        except Fault:
            values = step.values[:]
            step.run(self._nodes, values, step.calls)
            for place in self.outputs:
                step.values[place] = values[place]

    def _launch(self, step: Step) -> None:
        values, shapes, count = step.values, step.shapes, step.calls
        if self._faults > _MAX_FAULTS * _FAULT:  # so that it is tried only now and then
            self._faults -= 1
            raise Fault
        launcher = self._launcher
        given = [values[place] for place in self.inputs]
        operands = [
            x.contiguous() if form is None else form.of(x, count)
            for x, form in zip(given, self._forms, strict=True)
        ]
        sizes = (n for x in given if type(x) is Jagged for n in x.shapes.longest)
        if self.kernel.has_sums and max(sizes, default=0) > LONG_SUM:
            raise Fault
        if any(operands[i].requires_grad for i in self._constants):
            raise Fault  # the kernel has no gradient for it
        weights = self._weights(launcher, given, operands, step.kept)
        tiling = self._tiling(launcher, step)
        forms = [x.shapes if type(x) is Jagged else x.shape for x in given]
        redo = partial(
            self._redo, step._replace(values=step.values[:0], kept={}), forms, self._numbers(values)
        )
        launch = Launch(launcher, tiling, weights, redo)
        if not self.trial.is_right:
            self.trial.require(
                lambda x: launch.run(x, self._empty(shapes)), redo, operands, self.kernel
            )
        self._faults += _FAULT
        results = launch.run(operands, self._empty(shapes))
        note(RanCompiled())
        self._faults = max(self._faults - _FAULT - 1, 0)
        for place, x, (shape, form, _) in zip(self.outputs, results, self._results, strict=True):
            values[place] = form.value(x, shapes[shape])

    def _empty(self, shapes: Sequence[Shapes]) -> list[Tensor]:
        return [
            torch.empty(form.size(shapes[x]), dtype=dtype, device=HOST)
            for x, form, dtype in self._results
        ]

    @staticmethod
    def _numbers(values: Values) -> Values:
        return [x if type(x) in (int, float, bool, Axis) else None for x in values]

    def _weights(
        self,
        launcher: Launcher,
        given: Sequence[Any],
        operands: Sequence[Tensor],
        kept: dict[object, Any],
    ) -> Weights:
        """Return the packed weights, unless the batch's steps are too few yet to repay that."""
        shared = [given[i] for i in launcher.shared]
        state, known = [*map(id, shared), *versions(shared)], kept.get(self)
        if type(known) is tuple and known[0] == state:
            return known[2]  # type: ignore[no-any-return]
        launcher.require_shared(operands)
        rows = max(
            [x.numel() // max(x.shape[-1], 1) for i in launcher.own if (x := operands[i]).dim()],
            default=1,
        )
        repaid = (known if type(known) is int else 0) + (len(self._nodes) + rows) * _PACKED_PER_NODE
        if repaid < launcher.weights:
            kept[self] = repaid
            raise Fault
        kept[self] = state, shared, (found := Weights(launcher, operands))
        return found

    def _tiling(self, launcher: Launcher, step: Step) -> Tiling:
        key = step.calls, torch.get_num_threads(), step.variables
        if (found := self._tilings.get(key)) is None or float in map(type, step.variables):
            table = table_for(self.text, step.calls, list(map(values_of, step.variables)), {})
            found = Tiling(self.text, even_tiles(self.text, table, launcher.weights))
            if len(self._tilings) >= _MAX_TILINGS or Axis in map(type, step.variables):
                self._tilings.clear()
            self._tilings[key] = found
        if max(found.rooms) > _MAX_SCRATCH:
            raise Fault
        return found

    def _redo(
        self, step: Step, forms: Sequence[Any], numbers: Values, operands: Sequence[Tensor]
    ) -> list[Tensor]:
        values, count = numbers[:], step.calls
        for place, x, form, own in zip(self.inputs, operands, self._forms, forms, strict=True):
            shapes = own if type(own) is Shapes else Shapes(count, own, HOST)
            values[place] = x if form is None else form.value(x, shapes)
        step.run(self._nodes, values, count)
        return [
            form.of(values[x], count)
            for x, (_, form, _) in zip(self.outputs, self._results, strict=True)
        ]


_Lower = Callable[[Code, Sequence[Node], dict[int, Lazy]], None]


class Segments:
    """A trace's nodes with kernels among them. `given` says what is known of its inputs."""

    def __init__(
        self, trace: Trace, given: Mapping[int, Operand], numbers: Mapping[int, Number]
    ) -> None:
        shapes = [
            tuple([numbers[x.place] if type(x) is Ref else x for x in own]) for own in trace.shapes
        ]
        self._lower: _Lower = partial(run_nodes, shapes=shapes, numbers=numbers)  # type: ignore[arg-type]
        self._shapes: list[Any] = shapes
        self._known, self._numbers = dict(given), numbers
        self._differentiates = trace.differentiates
        self.segments: list[Segment | Scan] = []
        freed = {place for node in trace.nodes for place in node.frees}
        groups = self._groups(list(_with_draws_apart(trace.nodes)))
        live = {
            place for node in trace.nodes for place in (*node.results, *self._reads([node]))
        } - freed
        self._parts: list[tuple[Segment | list[Node], list[int]]] = []
        for is_kernel, nodes in reversed(groups):
            reads = self._reads(nodes)
            made = list(dict.fromkeys(place for node in nodes for place in node.results))
            part: Segment | list[Node] = with_frees(nodes, [*live, *numbers])
            if is_kernel:
                own = Segment(
                    nodes,
                    {x: self._known[x] for x in reads},
                    [x for x in made if x in live],
                    self._lower,
                )
                part = own if _pays(own.kernel, nodes) else part
            self._parts.insert(0, (part, [x for x in reads if x not in live and x not in made]))
            live = live.difference(made).union(reads)
        self.segments += [x for x, _ in self._parts if isinstance(x, Segment)]
        texts = dict.fromkeys(x.text.text for x in self.segments)
        self._names = {text: f"k{place}" for place, text in enumerate(texts)}
        self.source = source_of(self._names)
        self.size = sum({x.text.text: x.text.size for x in self.segments}.values())
        """How many functions the compiler has to make."""

    def _reads(self, nodes: Sequence[Node]) -> list[int]:
        return inputs_of(nodes, self._numbers)

    def _groups(self, nodes: Sequence[Node]) -> list[tuple[bool, list[Node]]]:
        """Sort nodes into groups that are by turns for torch and for a kernel."""
        turns, groups, of_draws = dict[int, int](), dict[int, list[Node]](), 0
        for node in nodes:
            turn = max([turns.get(x, 0) for x in places_in(node.args)], default=0)
            is_lowered = self._try(node)
            if not is_lowered and is_window(node) and node.depends != SHARED:
                raise Unfusable(f"it calls {node.name}")  # which may run faster one call at a time
            if node.is_random and not is_lowered:
                if self._reads([node]) and node.name not in _DRAW_BY_SIZES:
                    raise Unfusable(
                        f"it calls {node.name}, whose draws follow the layout in memory"
                    )
                turn = of_draws = max(turn + turn % 2, of_draws)
            turn += turn % 2 != is_lowered
            groups.setdefault(turn, []).append(self._with_scans(node))
            turns |= dict.fromkeys(node.results, turn)
        return [(bool(turn % 2), groups[turn]) for turn in sorted(groups)]

    def _with_scans(self, node: Node) -> Node:
        if node.run is run_layers and node.depends == OWN and not node.autocast:
            with suppress(Unfusable):
                self.segments += (layers := Layers(node, self._known)).scans
                return replace(node, run=layers)
        return node

    def _try(self, node: Node) -> bool:
        """Tell whether a node can be lowered, and note what is known of its results."""
        given = {x: self._known[x] for x in self._reads([node])}
        learns = node.grad and (self._differentiates or any(x.learns for x in given.values()))

        def compute(code: Code, operands: list[Lazy]) -> list[Lazy]:
            self._lower(code, [node], values := dict(zip(given, operands, strict=True)))
            return [values[place] for place in node.results]

        is_for_torch = node.autocast or works_on_graph(node) or is_carrying(node)
        is_lowered = not (node.depends == SHARED or is_for_torch)
        try:
            is_lowered = is_lowered and bool(Kernel(list(given.values()), compute))
        except (Unfusable, TypeError, AttributeError):  # it does more than a lazy tensor can
            is_lowered = False
        for place, shape, dtype in zip(node.results, node.result_shapes, node.dtypes, strict=False):
            role: Any = "shared" if node.depends == SHARED else "call"
            may_learn = learns and (dtype.is_floating_point or dtype.is_complex)
            self._known[place] = Operand(self._shapes[shape], dtype, role, may_learn)
        return is_lowered

    @property
    def is_wrong(self) -> bool:
        return any(x.trial.is_right is False for x in self.segments)

    def load(self, library: ctypes.CDLL) -> None:
        for x in self.segments:
            x.load(library, self._names[x.text.text])

    def run(self, step: Step) -> None:
        values = step.values
        for part, frees in self._parts:
            if isinstance(part, Segment):
                part.run(step)
                for place in frees:
                    values[place] = None
            else:
                step.run(part, values, step.calls)


def source_of(names: Mapping[str, str]) -> str:
    """Return the C++ of some kernels, given a name for the text of each."""
    lines = ['#include "kernel.h"']
    for text, name in names.items():
        lines.append(f"namespace {name} {{\n{text}\n}}")
        for part in "forward", "backward":
            lines.append(
                f'extern "C" bool {name}_{part}(const Launch& x) {{ return {name}::{part}(x); }}'
            )
    return "\n".join(lines)


def _pays(kernel: Kernel, nodes: Sequence[Node]) -> bool:
    """Tell whether a kernel spares enough nodes. One that only copies must spare more."""
    only_copies = len(kernel.forward) == len(kernel.results)
    return bool(kernel.results) and len(nodes) >= thresholds.kernel_nodes ** (1 + only_copies)


def _with_draws_apart(nodes: Sequence[Node]) -> Iterator[Node]:
    """Let torch draw the factors of each dropout, so that a kernel need only multiply by them."""
    for node in nodes:
        if node.name != "dropout" or not node.is_random or node.depends != OWN:
            yield node
            continue
        draw = partial(dropout_factors, node.dtypes[0], *node.args[1:])
        yield replace(node, run=draw, args=())
        given = node.args[0], Ref(node.results[0])
        yield replace(node, name="mul", op=torch.mul, run=on_rows, args=given, is_random=False)
