"""Hold computed blocks and gather rows from them, differentiably and in linear time.

The buffers are outside autograd: writing into a tracked tensor would cost steps x values in
backward. Their gradients collect in twin buffers instead. Storing a block gives an empty token,
and a gather takes the tokens of the blocks it touches, so autograd unwinds every reader of a block
before the block itself, while the operations stay in the ordinary graph.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from treefold._engine.internals import Function
from treefold._engine.layout import Layout, Read
from treefold._engine.mode import TRAINING
from treefold._engine.passes import PerPass
from treefold._engine.signature import RowType


class Buffers:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.blocks: dict[int, Tensor] = {}
        """The blocks that are not stored."""
        self._layout, self._device = layout, device
        self._buffers: dict[RowType, Tensor] = {}
        self._tokens: dict[int, Tensor] = {}
        self._gradients = PerPass(partial(_Gradients, layout.buffer_sizes, device))

    def gather(self, reads: Sequence[Read], indices: Tensor) -> list[Tensor]:
        """The tensor for each read. A whole read gives the block itself, not a copy."""
        tensors: list[Any] = []
        tracked: list[tuple[int, Read, Tensor]] = []
        tokens: dict[int, Tensor] = {}
        grad = torch.is_grad_enabled()
        for read in reads:
            if read.whole:
                tensors.append(self.blocks[read.sources[0]])
                continue
            buffer = self._buffer(read.type)
            for block in self.blocks.keys() & read.sources:
                self._store(block, buffer)
            index = indices[read.indices]
            if grad and (found := {b: self._tokens[b] for b in read.sources if b in self._tokens}):
                tokens |= found
                tracked.append((len(tensors), read, index))
            tensors.append(buffer.index_select(0, index))
        if tracked:
            gathered = _Gather.apply(self._gradients, tracked, tensors, *tokens.values())
            for (position, _, _), tensor in zip(tracked, gathered, strict=True):
                tensors[position] = tensor
        return tensors

    def _buffer(self, type: RowType) -> Tensor:
        old, size = self._buffers.get(type), self._layout.buffer_sizes.get(type, 0)
        if old is not None and len(old) >= size:
            return old
        if old is not None:
            size = max(size, 2 * len(old))
        with TRAINING.entered():  # an inference tensor could not be written to by other steps
            new = torch.empty(size, *type.shape, dtype=type.dtype, device=self._device)
        if old is not None:
            new[: len(old)] = old
        self._buffers[type] = new
        return new

    def _store(self, block: int, buffer: Tensor) -> None:
        tensor = self.blocks.pop(block)
        start = int(self._layout.block_starts[block])
        rows = slice(start, start + tensor.shape[0])
        buffer[rows] = tensor.detach()
        if tensor.requires_grad:
            type = self._layout.block_types[block]
            with TRAINING.entered():  # the first reader may be under no_grad, and the next not
                self._tokens[block] = _Store.apply(self._gradients, block, type, rows, tensor)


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
    @staticmethod
    def forward(
        ctx: Any, gradients: PerPass[_Gradients], block: int, type: RowType, rows: slice, x: Tensor
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.place = gradients, block, type, rows
        return x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        per_pass, block, type, rows = ctx.place
        gradients = per_pass.get()
        # A view would share its version counter with rows that are still being added to.
        gradient = gradients.buffer(type)[rows].clone() if block in gradients.reached else None
        return None, None, None, None, gradient


class _Gather(Function):
    """Attaches rows that were gathered outside autograd to the tokens of their blocks."""

    @staticmethod
    def forward(
        ctx: Any,
        gradients: PerPass[_Gradients],
        tracked: list[tuple[int, Read, Tensor]],
        tensors: list[Tensor],
        *tokens: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.gradients, ctx.tracked, ctx.inputs = gradients, tracked, 3 + len(tokens)
        return tuple(tensors[position] for position, _, _ in tracked)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[None, ...]:
        gradients = ctx.gradients.get()
        for (_, read, index), gradient in zip(ctx.tracked, incoming, strict=True):
            if gradient is not None:
                gradients.buffer(read.type).index_add_(0, index, gradient)
                gradients.reached.update(read.sources)
        return (None,) * int(ctx.inputs)
