"""Hold computed slabs and gather rows from them, differentiably and in linear time.

The buffers are outside autograd: writing into a tracked tensor would cost steps x values in
backward. Their gradients collect in twin buffers instead. Storing a slab gives an empty token,
and a gather takes the tokens of the slabs it touches, so autograd unwinds every reader of a slab
before the slab itself, while the operations stay in the ordinary graph.

Within a stretch of like steps, one node stores a step's results and gathers the next one's
arguments, and the latest token stands for all the stretch's slabs.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treefold._engine.arrays import ints
from treefold._engine.internals import Function, shares_memory
from treefold._engine.layout import Layout, Read
from treefold._engine.mode import TRAINING
from treefold._engine.passes import PerPass
from treefold._engine.signature import RowType

# Neighbouring reads share a kernel up to this many elements. Beyond, that saves nothing, and one
# of them that is saved for backward would keep the others alive.
_MAX_SHARED_READ = 2**14


class _Place(NamedTuple):
    slab: int
    type: RowType
    rows: slice


class _Stretch:
    """Like steps in a row: their token, and the last one's slabs until they are stored."""

    __slots__ = ("places", "tensors", "token")

    def __init__(self) -> None:
        self.token: Tensor | None = None
        self.places: list[_Place] = []
        self.tensors: list[Tensor] = []


class Buffers:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._layout, self._device = layout, device
        self._slabs: dict[int, Tensor] = {}  # those that are not stored
        self._buffers: dict[RowType, Tensor] = {}
        self._tracked: dict[int, _Stretch] = {}  # by slab
        self._stretch = _Stretch()
        self.recycled: dict[int, Tensor] = {}
        """The rows of each slab, if rows are used more than once."""
        self.gradients = PerPass(partial(Gradients, layout.buffer_sizes, device))

    @property
    def recycles(self) -> bool:
        return bool(self.recycled)

    def of(self, type: RowType) -> Tensor:
        return self._buffers[type] if type in self._buffers else type.empty(0, self._device)

    def place(self, slab: int) -> Any:
        """The rows of a stored slab in its buffer."""
        if self.recycled:
            return self.recycled[slab]
        start = self._layout.slab_starts.item(slab)
        return slice(start, start + self._layout.slab_sizes.item(slab))

    def tracks(self, slabs: Iterable[int]) -> bool:
        return not self._tracked.keys().isdisjoint(slabs)

    def tokens(self, slabs: Iterable[int]) -> list[Tensor]:
        """What a reader of these slabs takes, so that it is unwound before them."""
        return [x.token for x in set(map(self._tracked.get, slabs)) if x and x.token is not None]

    def track(self, slabs: Iterable[int], token: Tensor) -> None:
        """Note slabs that the token's node has stored, and will take the gradients of."""
        stretch = _Stretch()
        stretch.token = token
        self._tracked.update(dict.fromkeys(slabs, stretch))

    @property
    def unstored(self) -> dict[int, Tensor]:
        return self._slabs

    def drop(self, slabs: Iterable[int]) -> None:
        for slab in slabs:
            del self._slabs[slab]

    def prepare(self) -> None:
        """Catch up with the layout, after it has planned reads."""
        with TRAINING.entered():  # the first reader may be under no_grad, and the next not
            for type, size in self._layout.buffer_sizes.items():
                old = self._buffers.get(type)
                if old is None:
                    self._buffers[type] = type.empty(size, self._device)
                elif len(old) < size:
                    self._buffers[type] = type.empty(max(size, 2 * len(old)), self._device)
                    self._buffers[type][: len(old)] = old
            for slab in self._slabs.keys() & self._layout.take_newly_stored():
                self.add(slab, [self._slabs.pop(slab)])
                self.end_stretch()

    def add(self, first_slab: int, tensors: Sequence[Tensor]) -> None:
        """Take the slabs that one step made."""
        layout, stretch = self._layout, self._stretch
        for slab, tensor in enumerate(tensors, first_slab):
            start = layout.slab_starts.item(slab)
            if start < 0:
                self._slabs[slab] = tensor
                continue
            type, rows = layout.slab_types[slab], slice(start, start + tensor.shape[0])
            if self.recycled:
                self._buffers[type][self.recycled[slab]] = tensor.detach()
            elif tensor.requires_grad:
                self._tracked[slab] = stretch
                stretch.places.append(_Place(slab, type, rows))
                stretch.tensors.append(tensor)
            else:
                self._buffers[type][rows] = tensor

    def rows(self, values: Sequence[int]) -> list[Tensor]:
        """Views of values, only to be looked at."""
        layout, found = self._layout, []
        slabs = layout.slab_of[ints(values)].tolist()
        # Splitting a slab whole is several times cheaper per row than indexing it.
        sources = {
            slab: self._slab(slab).unbind() if 4 * count >= layout.slab_sizes[slab] else None
            for slab, count in Counter(slabs).items()
        }
        for slab, row in zip(slabs, layout.row_of[ints(values)].tolist(), strict=True):
            found.append((sources[slab] or self._slab(slab))[row])
        return found

    def _slab(self, slab: int) -> Tensor:
        if slab in self._slabs:
            return self._slabs[slab].detach()
        layout = self._layout
        start, size = layout.slab_starts.item(slab), layout.slab_sizes.item(slab)
        return self._buffers[layout.slab_types[slab]][start : start + size]

    def end_stretch(self) -> None:
        if self._stretch.places:
            self._exchange([], None, set())
        if self._stretch.token is not None:
            self._stretch = _Stretch()

    def gather(self, reads: Sequence[Read], indices: Tensor) -> list[Tensor]:
        """The tensor for each read. A whole read gives the slab itself, not a copy."""
        tensors: list[Any] = []
        runs: list[list[Read]] = []
        stretches: set[Any] = set()
        for read in reads:
            type, whole, sources, part = read
            if whole:
                slab = self._slabs[sources[0]]  # which an operation may return as it is
                tensors.append(slab if torch.is_grad_enabled() else slab.detach())
            elif not sources:
                tensors.append(type.empty(0, self._device))
            elif self._tracked.keys().isdisjoint(sources) or not torch.is_grad_enabled():
                tensors.append(self._buffers[type].index_select(0, indices[part]))
            else:
                tensors.append(None)
                stretches.update(map(self._tracked.get, sources))
                if runs and _continues(read, runs[-1][-1]):
                    runs[-1].append(read)
                else:
                    runs.append([read])
        if not runs:
            return tensors
        tracked = iter(self._exchange(runs, indices, stretches))
        return [next(tracked) if x is None else x for x in tensors]

    def _exchange(
        self, runs: list[list[Read]], indices: Tensor | None, sources: set[Any]
    ) -> Sequence[Tensor]:
        own = self._stretch
        places, slabs, own.places, own.tensors = own.places, own.tensors, [], []
        tokens = [x.token for x in sources | {own} if x and x.token is not None]
        tensors: Sequence[Tensor] = _Exchange.apply(
            self._buffers, self.gradients, places, runs, indices, *slabs, *tokens
        )
        if places:
            own.token = tensors[-1]
        return tensors


def _continues(read: Read, last: Read) -> bool:
    """Whether one kernel should serve both reads, such as a cell's two children."""
    start, stop = read.indices.start, read.indices.stop
    return (
        last.indices.stop == start
        and last.type is read.type
        and (stop - start) * read.type.shape.numel() <= _MAX_SHARED_READ
    )


class Gradients:
    """The buffers' twins in one backward pass."""

    def __init__(self, sizes: dict[RowType, int], device: torch.device) -> None:
        self.reached: set[int] = set()
        """Slabs that were sent a gradient. The others get None, not zeros, as in a loop."""
        self._sizes, self._device = sizes, device
        self._buffers: dict[RowType, Tensor] = {}

    def buffer(self, type: RowType) -> Tensor:
        if type not in self._buffers:
            self._buffers[type] = type.empty(self._sizes[type], self._device).zero_()
        return self._buffers[type]


class _Exchange(Function):
    """Stores slabs, then gathers runs of reads. If it stores any, its last result is a token."""

    @staticmethod
    def forward(
        ctx: Any,
        buffers: dict[RowType, Tensor],
        gradients: PerPass[Gradients],
        places: list[_Place],
        runs: list[list[Read]],
        indices: Tensor,
        *slabs_and_tokens: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        for (_, type, rows), slab in zip(places, slabs_and_tokens, strict=False):
            buffers[type][rows] = slab
        tensors: list[Tensor] = []
        joined = []
        for reads in runs:
            joined.append(indices[reads[0].indices.start : reads[-1].indices.stop])
            found = buffers[reads[0].type].index_select(0, joined[-1])
            sizes = [read.indices.stop - read.indices.start for read in reads]
            tensors += found.unsafe_split_with_sizes(sizes) if len(reads) > 1 else [found]
        ctx.plan = gradients, places, runs, joined, indices, len(slabs_and_tokens) - len(places)
        return (*tensors, slabs_and_tokens[0].new_empty(0)) if places else tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        per_pass, places, runs, joined, indices, tokens = ctx.plan
        gradients, remaining = per_pass.get(), iter(incoming)
        for reads, index in zip(runs, joined, strict=True):
            parts, given = [], []
            for read, x in zip(reads, remaining, strict=False):
                if x is not None:
                    parts.append(read.indices)
                    given.append(x)
                    gradients.reached.update(read.sources)
            if not given:
                continue
            if len(given) < len(reads):
                index = torch.cat([indices[part] for part in parts])
            # From a strided source, such as the gradient of `cat`, adding is five times slower.
            added = torch.cat(given) if len(given) > 1 else given[0].contiguous()
            twin = gradients.buffer(reads[0].type)
            if shares_memory(added, twin):  # an operation such as `a + b` passed a view on
                added = added.clone()
            twin.index_add_(0, index, added)

        found = [
            gradients.buffer(type)[rows] if slab in gradients.reached else None
            for slab, type, rows in places
        ]
        # No reader is left to add to these rows, so views will do, unless they are to be saved for
        # a second derivative: they share their version counter with the rest of the buffer.
        if torch.is_grad_enabled():
            found = [x if x is None else x.clone() for x in found]
        return (*[None] * 5, *found, *[None] * tokens)
