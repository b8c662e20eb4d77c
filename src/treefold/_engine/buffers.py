"""Hold computed blocks and gather rows from them, differentiably and in linear time.

The buffers are outside autograd: writing into a tracked tensor would cost steps x values in
backward. Their gradients collect in twin buffers instead. Storing a block gives an empty token,
and a gather takes the tokens of the blocks it touches, so autograd unwinds every reader of a block
before the block itself, while the operations stay in the ordinary graph.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treefold._engine.internals import Function
from treefold._engine.layout import Layout, Read
from treefold._engine.mode import TRAINING
from treefold._engine.passes import PerPass
from treefold._engine.signature import RowType


class Buffers:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._layout, self._device = layout, device
        self._blocks: dict[int, Tensor] = {}  # those that are not stored
        self._buffers: dict[RowType, Tensor] = {}
        self._tokens: dict[int, tuple[int, Tensor]] = {}  # by block; each with its id
        self._gradients = PerPass(partial(_Gradients, layout.buffer_sizes, device))

    def prepare(self) -> None:
        """Catch up with the layout, after it has planned reads."""
        with TRAINING.entered():  # the first reader may be under no_grad, and the next not
            for type, size in self._layout.buffer_sizes.items():
                old = self._buffers.get(type)
                if old is None or len(old) < size:
                    size = size if old is None else max(size, 2 * len(old))
                    new = torch.empty(size, *type.shape, dtype=type.dtype, device=self._device)
                    if old is not None:
                        new[: len(old)] = old
                    self._buffers[type] = new
            for block in self._blocks.keys() & self._layout.take_newly_stored():
                self.add(block, [self._blocks.pop(block)])

    def add(self, first_block: int, tensors: Sequence[Tensor]) -> None:
        """Take the blocks that one step made."""
        places, tracked = [], []
        for block, tensor in enumerate(tensors, first_block):
            start = self._layout.block_starts.item(block)
            if start < 0:
                self._blocks[block] = tensor
                continue
            type, rows = self._layout.block_types[block], slice(start, start + tensor.shape[0])
            self._buffers[type][rows].copy_(tensor.detach())
            if tensor.requires_grad:
                places.append((block, type, rows))
                tracked.append(tensor)
        if tracked:
            token = _Store.apply(self._gradients, places, *tracked)
            self._tokens.update((block, (id(token), token)) for block, _, _ in places)

    def gather(self, reads: Sequence[Read], indices: Tensor) -> list[Tensor]:
        """The tensor for each read. A whole read gives the block itself, not a copy."""
        tensors: list[Any] = [None] * len(reads)
        runs: list[_Run] = []
        tokens: dict[int, Tensor] = {}
        known = self._tokens if torch.is_grad_enabled() else {}
        for position, read in enumerate(reads):
            if read.whole:
                tensors[position] = self._blocks[read.sources[0]]
            elif not read.sources:
                shape, dtype = read.type
                tensors[position] = torch.empty(0, *shape, dtype=dtype, device=self._device)
            elif found := [known[block] for block in read.sources if block in known]:
                tokens.update(found)
                if runs and runs[-1].continued_by(read):
                    runs[-1].reads.append(read)
                else:
                    runs.append(_Run(self._buffers[read.type], [read]))
            else:
                tensors[position] = self._buffers[read.type].index_select(0, indices[read.indices])
        if not runs:
            return tensors
        tracked = iter(_Gather.apply(self._gradients, runs, indices, *tokens.values()))
        return [next(tracked) if x is None else x for x in tensors]


class _Run(NamedTuple):
    """Neighbouring reads of one type, such as a cell's children, which one kernel can serve."""

    buffer: Tensor
    reads: list[Read]

    def continued_by(self, read: Read) -> bool:
        last = self.reads[-1]
        return last.indices.stop == read.indices.start and last.type == read.type


class _Gradients:
    """The buffers' twins in one backward pass."""

    def __init__(self, sizes: dict[RowType, int], device: torch.device) -> None:
        self.reached: set[int] = set()
        """Blocks that were sent a gradient. The others get None, not zeros, as in a loop."""
        self._sizes, self._device = sizes, device
        self._buffers: dict[RowType, Tensor] = {}

    def buffer(self, type: RowType) -> Tensor:
        if type not in self._buffers:
            shape = (self._sizes[type], *type.shape)
            self._buffers[type] = torch.zeros(shape, dtype=type.dtype, device=self._device)
        return self._buffers[type]


class _Store(Function):
    """Gives the token for one step's stored blocks, and hands them their gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        gradients: PerPass[_Gradients],
        places: list[tuple[int, RowType, slice]],
        *blocks: Tensor,
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.gradients, ctx.places = gradients, places
        return blocks[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients.get()
        found = [
            gradients.buffer(type)[rows] if block in gradients.reached else None
            for block, type, rows in ctx.places
        ]
        # No reader is left to add to these rows, so views will do, unless they are to be saved for
        # a second derivative: they share their version counter with the rest of the buffer.
        if torch.is_grad_enabled():
            found = [x if x is None else x.clone() for x in found]
        return None, None, *found


class _Gather(Function):
    @staticmethod
    def forward(
        ctx: Any, gradients: PerPass[_Gradients], runs: list[_Run], indices: Tensor, *tokens: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.gradients, ctx.indices, ctx.runs = gradients, indices, []
        tensors: list[Tensor] = []
        for buffer, reads in runs:
            index = indices[reads[0].indices.start : reads[-1].indices.stop]
            ctx.runs.append((index, reads))
            rows = buffer.index_select(0, index)
            sizes = [read.indices.stop - read.indices.start for read in reads]
            tensors += rows.unsafe_split_with_sizes(sizes) if len(reads) > 1 else [rows]
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[None, ...]:
        gradients, remaining = ctx.gradients.get(), iter(incoming)
        for index, reads in ctx.runs:
            given = [(read, x) for read, x in zip(reads, remaining, strict=False) if x is not None]
            if not given:
                continue
            if len(given) < len(reads):
                index = torch.cat([ctx.indices[read.indices] for read, _ in given])
            # From a strided source, such as the gradient of `cat`, adding is five times slower.
            rows = torch.cat([x for _, x in given]) if len(given) > 1 else given[0][1].contiguous()
            gradients.buffer(reads[0].type).index_add_(0, index, rows)
            for read, _ in given:
                gradients.reached.update(read.sources)
        return (None,) * len(ctx.needs_input_grad)
