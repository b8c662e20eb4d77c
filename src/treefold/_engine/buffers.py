"""Hold computed blocks and gather rows from them, differentiably and in linear time.

The buffers are outside autograd: writing into a tracked tensor would cost steps x values in
backward. Their gradients collect in twin buffers instead. Storing a block gives an empty token,
and a gather takes the tokens of the blocks it touches, so autograd unwinds every reader of a block
before the block itself, while the operations stay in the ordinary graph.

Within a stretch of like steps, one node stores a step's results and gathers the next one's
arguments, and the latest token stands for all the stretch's blocks.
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
    block: int
    type: RowType
    rows: slice


class _Stretch:
    """Like steps in a row: their token, and the last one's blocks until they are stored."""

    __slots__ = ("places", "tensors", "token")

    def __init__(self) -> None:
        self.token: Tensor | None = None
        self.places: list[_Place] = []
        self.tensors: list[Tensor] = []


class Buffers:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._layout, self._device = layout, device
        self._blocks: dict[int, Tensor] = {}  # those that are not stored
        self._buffers: dict[RowType, Tensor] = {}
        self._tracked: dict[int, _Stretch] = {}  # by block
        self._stretch = _Stretch()
        self.recycled: dict[int, Tensor] = {}
        """The rows of each block, if rows are used more than once."""
        self.gradients = PerPass(partial(Gradients, layout.buffer_sizes, device))

    @property
    def recycles(self) -> bool:
        return bool(self.recycled)

    def of(self, type: RowType) -> Tensor:
        return self._buffers[type] if type in self._buffers else type.empty(0, self._device)

    def place(self, block: int) -> Any:
        """The rows of a stored block in its buffer."""
        if self.recycled:
            return self.recycled[block]
        start = self._layout.block_starts.item(block)
        return slice(start, start + self._layout.block_sizes.item(block))

    def tracks(self, blocks: Iterable[int]) -> bool:
        return not self._tracked.keys().isdisjoint(blocks)

    def tokens(self, blocks: Iterable[int]) -> list[Tensor]:
        """What a reader of these blocks takes, so that it is unwound before them."""
        return [x.token for x in set(map(self._tracked.get, blocks)) if x and x.token is not None]

    def track(self, blocks: Iterable[int], token: Tensor) -> None:
        """Note blocks that the token's node has stored, and will take the gradients of."""
        stretch = _Stretch()
        stretch.token = token
        self._tracked.update(dict.fromkeys(blocks, stretch))

    @property
    def unstored(self) -> dict[int, Tensor]:
        return self._blocks

    def drop(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            del self._blocks[block]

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
            for block in self._blocks.keys() & self._layout.take_newly_stored():
                self.add(block, [self._blocks.pop(block)])
                self.end_stretch()

    def add(self, first_block: int, tensors: Sequence[Tensor]) -> None:
        """Take the blocks that one step made."""
        layout, stretch = self._layout, self._stretch
        for block, tensor in enumerate(tensors, first_block):
            start = layout.block_starts.item(block)
            if start < 0:
                self._blocks[block] = tensor
                continue
            type, rows = layout.block_types[block], slice(start, start + tensor.shape[0])
            if self.recycled:
                self._buffers[type][self.recycled[block]] = tensor.detach()
            elif tensor.requires_grad:
                self._tracked[block] = stretch
                stretch.places.append(_Place(block, type, rows))
                stretch.tensors.append(tensor)
            else:
                self._buffers[type][rows] = tensor

    def rows(self, values: Sequence[int]) -> list[Tensor]:
        """Views of values, only to be looked at."""
        layout, found = self._layout, []
        blocks = layout.block_of[ints(values)].tolist()
        # Splitting a block whole is several times cheaper per row than indexing it.
        sources = {
            block: self._block(block).unbind() if 4 * count >= layout.block_sizes[block] else None
            for block, count in Counter(blocks).items()
        }
        for block, row in zip(blocks, layout.row_of[ints(values)].tolist(), strict=True):
            found.append((sources[block] or self._block(block))[row])
        return found

    def _block(self, block: int) -> Tensor:
        if block in self._blocks:
            return self._blocks[block].detach()
        layout = self._layout
        start, size = layout.block_starts.item(block), layout.block_sizes.item(block)
        return self._buffers[layout.block_types[block]][start : start + size]

    def end_stretch(self) -> None:
        if self._stretch.places:
            self._exchange([], None, set())
        if self._stretch.token is not None:
            self._stretch = _Stretch()

    def gather(self, reads: Sequence[Read], indices: Tensor) -> list[Tensor]:
        """The tensor for each read. A whole read gives the block itself, not a copy."""
        tensors: list[Any] = []
        runs: list[list[Read]] = []
        stretches: set[Any] = set()
        for read in reads:
            type, whole, sources, part = read
            if whole:
                block = self._blocks[sources[0]]  # which an operation may return as it is
                tensors.append(block if torch.is_grad_enabled() else block.detach())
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
        places, blocks, own.places, own.tensors = own.places, own.tensors, [], []
        tokens = [x.token for x in sources | {own} if x and x.token is not None]
        tensors: Sequence[Tensor] = _Exchange.apply(
            self._buffers, self.gradients, places, runs, indices, *blocks, *tokens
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
        """Blocks that were sent a gradient. The others get None, not zeros, as in a loop."""
        self._sizes, self._device = sizes, device
        self._buffers: dict[RowType, Tensor] = {}

    def buffer(self, type: RowType) -> Tensor:
        if type not in self._buffers:
            self._buffers[type] = type.empty(self._sizes[type], self._device).zero_()
        return self._buffers[type]


class _Exchange(Function):
    """Stores blocks, then gathers runs of reads. If it stores any, its last result is a token."""

    @staticmethod
    def forward(
        ctx: Any,
        buffers: dict[RowType, Tensor],
        gradients: PerPass[Gradients],
        places: list[_Place],
        runs: list[list[Read]],
        indices: Tensor,
        *blocks_and_tokens: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        for (_, type, rows), block in zip(places, blocks_and_tokens, strict=False):
            buffers[type][rows] = block
        tensors: list[Tensor] = []
        joined = []
        for reads in runs:
            joined.append(indices[reads[0].indices.start : reads[-1].indices.stop])
            found = buffers[reads[0].type].index_select(0, joined[-1])
            sizes = [read.indices.stop - read.indices.start for read in reads]
            tensors += found.unsafe_split_with_sizes(sizes) if len(reads) > 1 else [found]
        ctx.plan = gradients, places, runs, joined, indices, len(blocks_and_tokens) - len(places)
        return (*tensors, blocks_and_tokens[0].new_empty(0)) if places else tuple(tensors)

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
            gradients.buffer(type)[rows] if block in gradients.reached else None
            for block, type, rows in places
        ]
        # No reader is left to add to these rows, so views will do, unless they are to be saved for
        # a second derivative: they share their version counter with the rest of the buffer.
        if torch.is_grad_enabled():
            found = [x if x is None else x.clone() for x in found]
        return (*[None] * 5, *found, *[None] * tokens)
