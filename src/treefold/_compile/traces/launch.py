"""Run a compiled kernel on the calls of a step, as one node of autograd's graph."""

import ctypes
import math
import threading
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treefold._compile import build
from treefold._compile.memory import readable, save, saved, suit_compiled_code
from treefold._compile.traces.code import Area
from treefold._compile.traces.kernel import Kernel
from treefold._compile.traces.text import ALIGNMENT, KernelText, Packed
from treefold._device.transfers import HOST
from treefold._ragged.arrays import Ints, ints
from treefold._state.dry_run import plain_saving
from treefold._torch.compare import are_identical, close, uneven
from treefold._torch.graph import retains_graph, spare_hooks_none
from treefold._torch.internals import Function, versions
from treefold._tuning import counts, thresholds

_CANCELLING = 0.1
_TRIES = 3  # steps on which a kernel may disagree, as where rounding moves a number across zero
_SMALL = 2**14  # numbers, which cost little to copy
_MAX_KEPT_SCRATCH = 2**24  # bytes
_BYTES_FOR_THREAD = 2**17  # of scratch memory, from which one more thread pays
Redo = Callable[[Sequence[Tensor]], Sequence[Tensor]]
"""Computes a kernel's results from its operands in torch."""


class Fault(Exception):
    """Compiled code has met what only torch can answer, such as an index out of range."""


class Tiles(NamedTuple):
    """The calls of a launch: their table, each tile's first call, and each thread's first tile."""

    table: Ints
    edges: Ints
    lanes: Ints


class Tiling:
    """Tiles, with what follows from them for one kernel."""

    def __init__(self, text: KernelText, tiles: Tiles) -> None:
        table, edges, lanes = self._tiles = tiles
        totals = table[-1].tolist()
        most = totals if len(edges) == 2 else np.diff(table[edges], axis=0).max(0).tolist()
        self.threads, self.totals = len(lanes) - 1, totals
        self.saved = sum(totals[x] * n for x, n in text.saved.items())
        self.rooms = [
            (sum(most[x] * n for x, n in own.scratch.items()) + own.slack) & -ALIGNMENT
            for own in (text.forward, text.backward)
        ]
        self.header = [self.threads, *[x.ctypes.data for x in tiles], *build.products()]


def table_for(
    text: KernelText, count: int, variables: Sequence[Any], picks: Mapping[int, Ints]
) -> Ints:
    """Make the table of some calls. A variable is a number, or an array with one for each call."""
    table = np.zeros((count + 1, len(text.columns)), np.int64)
    for place, (kind, of) in enumerate(text.columns):
        if kind == "start":
            sizes = math.prod([variables[x] for x in of])
            table[1:, place] = (
                sizes.cumsum() if type(sizes) is np.ndarray else np.arange(1, count + 1) * sizes
            )
        elif kind == "pick":
            table[:-1, place] = picks[of[0]]
        else:
            values = np.asarray(variables[of[0]])
            table[:-1, place] = values.view(np.int64) if values.dtype.kind == "f" else values
    return table


def even_tiles(text: KernelText, table: Ints, weights: int) -> Tiles:
    """Cut calls into tiles that fit the cache, and repay going through so many weights."""
    costs, count = text.backward.scratch or text.forward.scratch, len(table) - 1
    total = sum(table.item(-1, x) * n for x, n in costs.items())
    threads = max(min(torch.get_num_threads(), total // _BYTES_FOR_THREAD, count), 1)
    parts = -(-max(total, 1) // (max(thresholds.tile_bytes, 4 * weights) * threads)) * threads
    if parts == 1:
        return Tiles(table, ints([0, count]), ints([0, 1]))
    ends = table[:, list(costs)] @ ints(list(costs.values()))
    edges = ends.searchsorted(np.arange(parts + 1) * (total / parts))
    edges[-1] = count
    return Tiles(table, edges, np.arange(0, parts + 1, parts // threads))


class _Scratch(threading.local):
    memory = torch.empty(0, dtype=torch.uint8, device=HOST)

    def at_least(self, size: int) -> Tensor:
        if size <= self.memory.numel():
            return self.memory
        found = torch.empty(size + size // 4, dtype=torch.uint8, device=HOST)
        if size <= _MAX_KEPT_SCRATCH:
            self.memory = found
        return found


_scratch = _Scratch()


class Launcher:
    """A kernel whose code is loaded."""

    def __init__(self, kernel: Kernel, text: KernelText, library: ctypes.CDLL, name: str) -> None:
        self.kernel, self.text = kernel, text
        self._functions = [getattr(library, f"{name}_{x}") for x in ("forward", "backward")]
        for function in self._functions:
            function.argtypes, function.restype = [ctypes.c_int64], ctypes.c_bool
        self.packs = [
            [x for x in own.data if type(x) is Packed] for own in (text.forward, text.backward)
        ]
        self.weights = sum(x.depth * x.width for x in self.packs[0])
        self.shared = [i for i, x in enumerate(kernel.operands) if x.role == "shared"]
        self.own = [i for i, x in enumerate(kernel.operands) if x.role != "shared"]
        # Backward computes much again. A loop's reads no bias or mask, so these may change before
        # it, and are copied. It does read the matrices of products, so those are only saved.
        small = [i for i in self.shared if kernel.inputs[i].size <= _SMALL]  # type: ignore[operator]
        read = [i for i in self.shared if kernel.inputs[i] in text.backward.data]
        self.copied = sorted({*small, *read}) if any(kernel.reaches) else []
        self.saved = sorted({*self.own, *[x.operand for x in self.packs[1]]})
        self.unreached = [
            i for i, x in enumerate(kernel.operands) if x.learns and not kernel.reaches[i]
        ]
        self.feeds = [
            {i for i, bits in enumerate(kernel.reaches) if bits >> result & 1}
            for result in range(len(kernel.results))
        ]
        given: list[object] = [*kernel.inputs, *kernel.results, *self.packs[0]]
        later: list[object] = [*kernel.inputs, *kernel.tangents, *kernel.gradients, *self.packs[1]]
        self._places = [
            list(map(x.index, y.data)) for x, y in [(given, text.forward), (later, text.backward)]
        ]

    def call(
        self,
        is_backward: bool,
        tiling: Tiling,
        data: Sequence[Tensor | None],
        kept: Tensor | None,
        live: int,
    ) -> None:
        """Run one pass. `data` has all that the pass may use, in the order of `_places`."""
        counts.kernel_calls += 1
        room = tiling.rooms[is_backward]
        scratch, chosen = _scratch.at_least(room * tiling.threads), self._places[is_backward]
        fields = [
            *tiling.header,
            scratch.data_ptr(),
            room,
            0 if kept is None else kept.data_ptr(),
            live,
        ]
        job = array("q", fields + [0 if (x := data[i]) is None else x.data_ptr() for i in chosen])
        if self._functions[is_backward](job.buffer_info()[0]):
            raise Fault

    def require_shared(self, operands: Sequence[Tensor]) -> None:
        """Raise `Fault` unless the shared operands are as the code takes them to be."""
        for i in self.shared:
            x, (shape, dtype, *_) = operands[i], self.kernel.operands[i]
            if (
                (x.shape, x.dtype, x.is_cpu) != (shape, dtype, True)
                or x.is_neg()
                or not x.data_ptr()
            ):
                raise Fault

    def packed(self, is_backward: bool, operands: Sequence[Tensor]) -> list[Tensor]:
        return [build.packed(operands[x.operand], *x[1:]) for x in self.packs[is_backward]]


class Weights:
    """What a kernel needs of its shared operands, which serves all the steps of a batch."""

    def __init__(self, launcher: Launcher, operands: Sequence[Tensor]) -> None:
        self.packed = launcher.packed(False, operands)
        self.for_backward: list[Tensor] | None = None
        self.copies = {i: operands[i].detach().clone() for i in launcher.copied}
        self.versions = versions([operands[i] for i in launcher.shared])


class Launch(NamedTuple):
    """One run of a kernel. Its operands and results are contiguous, in the kernel's layout."""

    launcher: Launcher
    tiling: Tiling
    weights: Weights
    redo: Redo

    def forward(self, operands: Sequence[Tensor], results: Sequence[Tensor]) -> Tensor | None:
        """Fill the results, and return what is saved for backward."""
        launcher, kept = self.launcher, None
        if areas := len(launcher.kernel.saved):
            size = self.tiling.saved + areas * ALIGNMENT
            kept = torch.empty(size, dtype=torch.uint8, device=HOST)
        launcher.call(False, self.tiling, [*operands, *results, *self.weights.packed], kept, 0)
        return kept

    def run(self, operands: Sequence[Tensor], results: Sequence[Tensor]) -> Sequence[Tensor]:
        """Fill the results, and return them in autograd's graph. It may raise `Fault`."""
        launcher, kept = self.launcher, self.forward(operands, results)
        learning = 0
        for x, bits in zip(operands, launcher.kernel.reaches, strict=True):
            if bits and x.requires_grad:
                learning |= bits
        if not learning:
            return results
        # Backward must not enter the graph of an operand that is only read detached.
        operands = [*operands]
        for i in launcher.unreached:
            operands[i] = operands[i].detach()
        with torch.enable_grad():
            found: Sequence[Tensor] = _Launched.apply((self, results, kept, learning), *operands)
        return found

    def save(self, ctx: Any, operands: Sequence[Tensor], others: Sequence[Tensor | None]) -> None:
        """Keep what backward needs: the operands, and some other tensors."""
        chosen = self.launcher.saved
        save(ctx, [*[operands[i] for i in chosen], *others])
        ctx.launch = self
        ctx.unsaved = [None if i in chosen else x for i, x in enumerate(operands)]

    def saved(self, ctx: Any, is_for_torch: bool) -> tuple[list[Tensor], list[Any]]:
        """Return what `save` has kept, with the numbers that the operands had then."""
        launcher, operands, tensors = self.launcher, ctx.unsaved[:], saved(ctx)
        for i, x in zip(launcher.saved, tensors, strict=False):
            operands[i] = x
        copies, now = self.weights.copies, versions([operands[i] for i in launcher.shared])
        for i, old, new in zip(launcher.shared, self.weights.versions, now, strict=True):
            x = operands[i]
            if i in copies and not (is_for_torch and x.requires_grad):
                operands[i] = copies[i]
            elif i in copies and not are_identical(x.detach(), copies[i]):
                operands[i] = x - x.detach() + copies[i]
            elif is_for_torch and i not in copies and old != new:
                raise RuntimeError("a weight was modified by an inplace operation before backward")
        if not retains_graph():
            ctx.unsaved = ctx.launch = None
        return operands, tensors[len(launcher.saved) :]

    def gradients(
        self,
        operands: Sequence[Tensor],
        kept: Tensor | None,
        tangents: Sequence[Tensor | None],
        live: int,
        sums: Sequence[Tensor] = (),
    ) -> list[Tensor | None]:
        """Run backward for the results that are `live`. The first gradients are added to `sums`."""
        launcher, weights, threads = self.launcher, self.weights, self.tiling.threads
        if weights.for_backward is None:
            weights.for_backward = launcher.packed(True, operands)
        pairs = list(zip(operands, launcher.kernel.gradients, strict=True))[len(sums) :]
        found = [*sums, *[_gradient_for(*x, threads) for x in pairs]]
        launcher.call(
            True, self.tiling, [*operands, *tangents, *found, *weights.for_backward], kept, live
        )
        for i in launcher.shared if threads > 1 else ():
            found[i] = None if (x := found[i]) is None else x.sum(0)
        return found


def _gradient_for(x: Tensor, area: Area | None, threads: int) -> Tensor | None:
    if area is None or area.role == "call":
        return None if area is None else x.new_empty(x.shape)
    return x.new_zeros((threads, *x.shape) if threads > 1 and area.role == "shared" else x.shape)


def gradients_in_torch(
    redo: Redo, operands: Sequence[Tensor], tangents: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Differentiate by running the nodes again, which `create_graph` and `vmap` can see into."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        aliases = [x.view_as(x) for x in operands]  # or the weights' hooks would run twice
        results = redo(aliases)
    pairs = [
        x for x in zip(results, tangents, strict=True) if x[1] is not None and x[0].requires_grad
    ]
    if not pairs:
        return [None] * len(operands)
    (outputs, seeds), wanted = zip(*pairs, strict=True), [x for x in aliases if x.requires_grad]
    found = iter(torch.autograd.grad(outputs, wanted, seeds, None, create_graph, allow_unused=True))
    return [next(found) if x.requires_grad else None for x in aliases]


class Trial:
    """Compares a kernel with torch on its first steps, in values and in gradients."""

    def __init__(self) -> None:
        self._tries = _TRIES
        self.is_right: bool | None = None

    def require(self, run: Redo, redo: Redo, operands: Sequence[Tensor], kernel: Kernel) -> None:
        """Raise `Fault` unless the kernel has agreed with torch before, or does so now."""
        if self.is_right is None:
            self._tries -= not (agrees := _agree(run, redo, operands, kernel))
            self.is_right = agrees or (None if self._tries else False)
        if not self.is_right:
            raise Fault


def _agree(run: Redo, redo: Redo, operands: Sequence[Tensor], kernel: Kernel) -> bool:
    pairs = zip(operands, kernel.operands, strict=True)
    own = [x.detach().requires_grad_() if y.learns else x.detach() for x, y in pairs]
    wanted, outcomes = [x for x in own if x.requires_grad], list[list[Tensor | None]]()
    for function in run, redo:
        with torch.set_grad_enabled(any(kernel.reaches)), plain_saving():
            results = function(own)
        outcomes.append(found := list[Tensor | None](results))
        if outputs := [x for x in results if x.requires_grad]:
            found += torch.autograd.grad(
                outputs, wanted, [*map(uneven, outputs)], allow_unused=True
            )
    return len(outcomes[0]) == len(outcomes[1]) and all(
        x is y if x is None or y is None else close(x.detach(), y.detach(), own, least)
        for x, y, least in zip(*outcomes, _scales(outcomes[1], kernel), strict=True)
    )


def _scales(found: Sequence[Tensor | None], kernel: Kernel) -> list[float]:
    """Return the least scale of the rounding in each result and gradient.

    A weight's gradient is a long sum, whose terms may cancel. The other weights show their size.
    """
    are_weights = [False] * len(kernel.results)
    are_weights += [x.role == "shared" for x in kernel.operands if x.learns]
    sums = [
        x for x, y in zip(found, are_weights, strict=False) if y and x is not None and x.numel()
    ]
    scale = max([float(x.nan_to_num(0, 0, 0).abs().max()) for x in sums], default=0)
    return [scale * _CANCELLING * x for x in are_weights[: len(found)]]


def launch_of(ctx: Any) -> Launch:
    """Return the launch that a node has saved. After its backward, torch's own error is raised."""
    launch: Launch = ctx.launch or ctx.saved_tensors
    return launch


class _Launched(Function):
    @staticmethod
    def forward(
        ctx: Any, job: tuple[Launch, Sequence[Tensor], Tensor | None, int], *operands: Tensor
    ) -> tuple[Tensor, ...]:
        launch, results, kept, learning = job
        launch.save(ctx, operands, [kept])
        ctx.feeds = launch.launcher.feeds
        if learning != (1 << len(results)) - 1:
            ctx.mark_non_differentiable(
                *[x for i, x in enumerate(results) if not learning >> i & 1]
            )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        launch, is_compiled = launch_of(ctx), suit_compiled_code(tangents)
        (operands, (kept,)), launcher = launch.saved(ctx, not is_compiled), launch.launcher
        live = sum([1 << i for i, x in enumerate(tangents) if x is not None])
        found: list[Tensor | None] = [None] * len(operands)
        if live and is_compiled:
            found = launch.gradients(operands, kept, list(map(readable, tangents)), live)
        elif live:
            found = gradients_in_torch(launch.redo, operands, tangents)
        for i, bits in enumerate(launcher.kernel.reaches):
            if not (bits & live and ctx.needs_input_grad[i + 1]):
                found[i] = None
                if live and ctx.needs_input_grad[i + 1]:
                    spare_hooks_none([ctx.next_functions[i][0]], set())
        return None, *found
