"""Hold computed columns and gather rows from them, differentiably and in linear time.

The buffers are outside autograd: writing into a tracked tensor would cost steps x values in
backward. Each has a gradient buffer instead, which gathers add to. Storing a column gives an empty
token, and a gather takes the tokens of the columns that it touches. So autograd runs the backward
of every reader of a column before that of the column, and operations stay in the ordinary graph.

Within a segment of like steps, one node stores a step's results and gathers the next one's
arguments, and the latest token stands for all the segment's columns.
"""

import threading
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain, compress
from types import NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treefold._device.transfers import with_numbers
from treefold._ir.rows import RowType
from treefold._plan.plan import Column, Plan, Read
from treefold._ragged.arrays import Ints, ints
from treefold._ragged.jagged import Jagged, as_jagged
from treefold._ragged.sizes import on_device
from treefold._run.passes import PerPass
from treefold._torch.internals import Function, is_batched_by_vmap, shares_memory
from treefold._torch.mode import TRAINING, current_mode
from treefold._tuning import counts

_MAX_RECENT = 2
_NO_INDICES, _NO_ROWS = torch.empty(0, dtype=torch.int64), ints([])


class _Writer:
    """The segment that stored some columns, represented by its latest token."""

    __slots__ = ("token",)

    def __init__(self, token: Tensor | None = None) -> None:
        self.token = token


class Buffers:
    """The columns of one batch. Call `begin` with each plan before its steps."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._sizes = device, dict[RowType, int]()
        self._unstored: dict[int, Any] = {}  # a tensor, or if its type varies a Jagged or a list
        self._recent: dict[int, dict[Hashable, Jagged]] = {}  # reads, by their first source
        self._buffers: dict[RowType, Tensor] = {}
        self._writers: dict[int, _Writer] = {}  # of the stored columns that need a gradient
        self._writer = _Writer()
        self._waiting: tuple[list[Column], list[Tensor]] = [], []  # for the next node to store
        self.indices, self.recycled = _NO_INDICES, False
        self._indices = _Indices(_NO_INDICES, _NO_ROWS)
        self.gradients = PerPass(partial(GradientBuffers, self._sizes, device))

    def begin(self, plan: Plan, indices: Tensor) -> None:
        """Make room for a plan and store what it needs. `indices` are its own, on the device."""
        self._sizes.update(plan.buffer_sizes)
        self.indices, self.recycled = indices, plan.recycled
        self._indices = _Indices(indices, plan.indices)
        with TRAINING.entered():  # the first reader may be under no_grad, and the next not
            for type, size in plan.buffer_sizes.items():
                counts.most_buffer_rows = max(counts.most_buffer_rows, size)
                old = self._buffers.get(type)
                if old is None:
                    self._buffers[type] = type.empty(size, self._device)
                elif len(old) < size:
                    self._buffers[type] = type.empty(max(size, 2 * len(old)), self._device)
                    self._buffers[type][: len(old)] = old
            for column in plan.stores:
                self.add([column], [self._unstored[column.number]])
                del self._unstored[column.number]
                self.end_segment()

    def of(self, type: RowType) -> Tensor:
        return self._buffers[type] if type in self._buffers else type.empty(0, self._device)

    def rows_of(self, column: Column) -> Tensor | slice | None:
        """Return the index of a stored column in its buffer: a slice, or a tensor if recycled."""
        return self._indices[column.type.device][column.rows] if self.recycled else column.rows

    def offsets(self, part: slice, device: torch.device | None) -> Tensor:
        return with_numbers(self._indices[device][part], self._indices.on_host[part])

    def look_at(self, column: Column) -> Any:
        """Return a column's rows, outside autograd and if possible without a copy."""
        if column.rows is None:
            x = self._unstored[column.number]
            if type(x) is list:
                return [row.detach() for row in x]
            return x.detach().parts() if type(x) is Jagged else x.detach()
        return self._buffers[column.type][column.rows]

    def unstored(self) -> list[int]:
        return list(self._unstored)

    def unstore(self, column: Column) -> None:
        """Copy a column of a recycled plan out of its buffer."""
        self._unstored[column.number] = self._buffers[column.type][self.rows_of(column)]

    def column(self, number: int) -> Any:
        """Return a column that is not stored, as it is."""
        return self._unstored[number]

    def bytes_in(self, column: int) -> int:
        """Return the bytes in a column that is not stored, or 0 if it has been freed."""
        x = self._unstored.get(column, [])
        if type(x) is Jagged and x.is_apart:
            return x.shapes.numel * x.dtype.itemsize
        tensors = x if type(x) is list else [x.tensor if type(x) is Jagged else x]
        return sum([y.numel() * y.itemsize for y in tensors])

    def tracks(self, columns: Iterable[int]) -> bool:
        """Tell whether any of these stored columns needs a gradient."""
        return not self._writers.keys().isdisjoint(columns)

    def tokens(self, columns: Iterable[int]) -> list[Tensor]:
        """Return the inputs that make a reader's backward run before that of these columns."""
        writers = set(map(self._writers.get, columns))
        return [x.token for x in writers if x and x.token is not None]

    def track(self, columns: Iterable[int], token: Tensor) -> None:
        """Note columns that the token's node has stored, and will take the gradients of."""
        self._writers.update(dict.fromkeys(columns, _Writer(token)))

    def free(self, columns: Iterable[int]) -> None:
        for column in columns:
            del self._unstored[column]
            self._recent.pop(column, None)

    def add(self, columns: Sequence[Column], tensors: Sequence[Any]) -> None:
        """Take a step's results, or constants."""
        for column, tensor in zip(columns, tensors, strict=True):
            if column.rows is None:
                self._unstored[column.number] = tensor
            elif self.recycled:
                self._buffers[column.type][self.rows_of(column)] = tensor.detach()
            elif tensor.requires_grad:
                self._writers[column.number] = self._writer
                self._waiting[0].append(column)
                self._waiting[1].append(tensor)
            else:
                self._buffers[column.type][column.rows] = tensor

    def end_segment(self) -> None:
        if self._waiting[0]:
            self._exchange([], set())
        if self._writer.token is not None:
            self._writer = _Writer()

    def gather(self, reads: Sequence[Read]) -> Sequence[Any]:
        """Return the tensors of these reads. A whole read gives the column itself, not a copy."""
        grad, tracked = torch.is_grad_enabled(), []
        writers: set[_Writer | None] = set()
        tensors: list[Tensor | Jagged | None] = []
        for read in reads:
            type, whole, sources, part, sizes, _, pieces, _ = read
            if whole and isinstance(column := self._unstored[sources[0]], Tensor):
                tensors.append(column if grad else column.detach())
            elif whole or pieces:
                tensors.append(_of_type(type, self._jagged(read)))
            elif not sources:
                tensors.append(type.empty(0, self._device))
            elif grad and any(own := set(map(self._writers.get, sources))):
                tracked.append(read)
                writers |= own
                tensors += [None] * len(sizes)
            else:
                found = self._buffers[type].index_select(0, self._indices[type.device][part])
                tensors += found.unsafe_split_with_sizes(sizes) if len(sizes) > 1 else [found]
        if not tracked:
            return tensors
        results = self._exchange(tracked, writers)
        if len(tracked) == len(reads):
            return results[: len(tensors)]
        remaining = iter(results)
        return [next(remaining) if x is None else x for x in tensors]

    def _jagged(self, read: Read) -> Jagged:
        """Return rows whose sizes may vary. A recent read of the same rows gives the same object.

        So rows that go from one round to the next unchanged are joined, and padded, only once.
        """
        if self.recycled and not all(x.type.varies for x in read.pieces):  # rows are used again
            return self._joined(read)
        rows, order = self._indices.on_host[read.indices], read.order
        key = *read.sources, rows.tobytes(), order is None or order.tobytes(), current_mode()
        known = self._recent.setdefault(read.sources[0], {})
        if (found := known.pop(key, None)) is None:
            found = self._joined(read)
            if len(known) >= _MAX_RECENT:
                del known[next(iter(known))]
        return known.setdefault(key, found)

    def _joined(self, read: Read) -> Jagged:
        joined = Jagged.join(list(map(self._piece, read.pieces or [read])))
        return joined if read.order is None else joined.take(read.order)

    def _piece(self, read: Read) -> Jagged:
        rows = self._indices.on_host[read.indices]
        if not (read.whole or read.type.varies):
            buffer = Jagged.stacked(self._buffers[read.type])
            if self.recycled or self.tracks(read.sources) or not buffer.may_be_apart:
                return Jagged.stacked(self.gather([read])[0])
            return Jagged.apart(buffer.shapes.take(rows), [buffer.rows[x] for x in rows.tolist()])
        if isinstance(column := self._unstored[read.sources[0]], list):
            return Jagged.of([column[row] for row in rows.tolist()])
        x = as_jagged(column) if torch.is_grad_enabled() else as_jagged(column).detach()
        return x if read.whole else x.take(rows)

    def _exchange(self, reads: list[Read], writers: set[_Writer | None]) -> Sequence[Tensor]:
        """Store the waiting columns and gather these reads, in one node of autograd's graph."""
        (columns, tensors), self._waiting = self._waiting, ([], [])
        constant = []
        if None in writers:  # so one of the tensors may need no gradient
            constant = [not self.tracks(part) for read in reads for part in read.parts]
        writers.add(self._writer)
        for writer in writers:
            if writer and writer.token is not None:
                tensors.append(writer.token)
        job = self._buffers, self._indices, self.gradients, columns, reads, constant
        results: Sequence[Tensor] = _Exchange.apply(job, *tensors)
        if columns:
            self._writer.token = results[-1]
        return results


def _of_type(type: RowType, x: Jagged) -> Tensor | Jagged:
    return x if type.varies else x.rows.contiguous()


class _Indices(dict[torch.device | None, Tensor]):
    """A plan's indices on each device that needs them. None is the model's own device."""

    def __init__(self, at_home: Tensor, on_host: Ints) -> None:
        self[None], self.on_host = at_home, on_host

    def __missing__(self, device: torch.device) -> Tensor:
        return self.setdefault(device, on_device(self.on_host, device))


class GradientBuffers(dict[RowType, Tensor]):
    """The gradient buffers of one backward pass, by type."""

    def __init__(self, sizes: dict[RowType, int], device: torch.device) -> None:
        self.reached: set[int] = set()
        """Columns that were sent a gradient. The others get None, not zeros, as in a loop."""
        self._sizes, self._device = sizes, device
        self.lock = threading.Lock()
        """Guards additions, since each device has a backward thread and a node may serve many."""

    def __missing__(self, type: RowType) -> Tensor:
        return self.setdefault(type, type.empty(self._sizes[type], self._device).zero_())

    def like(self, type: RowType, gradient: Tensor) -> Tensor:
        """Return a type's buffer. A new one follows `gradient`, which vmap may have batched."""
        if type not in self:
            self[type] = gradient.new_zeros(self._sizes[type], *type.shape)
        return self[type]


_Job = tuple[
    dict[RowType, Tensor], _Indices, PerPass[GradientBuffers], list[Column], list[Read], list[bool]
]


def read_again(
    stored: Mapping[RowType, Tensor],
    gradients: PerPass[GradientBuffers],
    columns: Sequence[Column],
    tokens: Sequence[Tensor],
) -> Sequence[Tensor]:
    """Gather some stored columns differentiably, after the `Buffers` that had them are gone."""
    rows = np.arange(max([x.rows.stop for x in columns if x.rows], default=0))
    reads = [
        Read(x.type, False, [x.number], x.rows, [len(rows[x.rows])], [1]) for x in columns if x.rows
    ]
    job = stored, _Indices(torch.from_numpy(rows), rows), gradients, (), reads, ()
    found: Sequence[Tensor] = _Exchange.apply(job, *tokens) if reads else ()
    return found


def _is_part(x: Tensor, buffer: Tensor | None) -> bool:
    return buffer is not None and (is_batched_by_vmap(x) or shares_memory(x, buffer))


class _Exchange(Function):
    """Stores columns, then gathers rows. If it stores any, its last result is a token."""

    @staticmethod
    def forward(ctx: Any, job: _Job, *columns_and_tokens: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        buffers, indices, gradients, columns, reads, constant = job
        for (_, type, place), tensor in zip(columns, columns_and_tokens, strict=False):
            buffers[type][place] = tensor
        tensors: list[Tensor] = []
        gathered = []
        for read in reads:
            gathered.append(rows := indices[read.type.device][read.indices])
            found = buffers[read.type].index_select(0, rows)
            tensors += found.unsafe_split_with_sizes(read.sizes) if len(read.sizes) > 1 else [found]
        if constant:
            ctx.mark_non_differentiable(*compress(tensors, constant))
        if columns:
            tensors.append(columns_and_tokens[0].new_empty(0))
        ctx.job = gradients, columns, reads, gathered, len(columns_and_tokens) - len(columns)
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Tensor | None, ...]:
        per_pass, columns, reads, gathered, tokens = ctx.job
        gradients, stop = per_pass.get(), 0
        reached = gradients.reached
        for read, rows in zip(reads, gathered, strict=True):
            row_type, sources, sizes = read.type, read.sources, read.sizes
            given, stop = incoming[stop : stop + len(sizes)], stop + len(sizes)
            if NoneType in map(type, given):
                if not any(present := [x is not None for x in given]):
                    continue
                given, sources = (*compress(given, present),), chain(*compress(read.parts, present))
                rows = torch.cat([*compress(rows.split(sizes), present)])
            reached.update(sources)
            if len(given) > 1:
                added = torch.cat(given)
            elif _is_part(given[0], gradients.get(row_type)):  # `a + b` passes on a view of it
                added = given[0].clone()
            else:  # from a strided source, such as the gradient of `cat`, adding is much slower
                added = given[0].contiguous()
            with gradients.lock:
                gradients.like(row_type, added).index_add_(0, rows, added)

        found = [gradients[x.type][x.rows] if x.number in reached else None for x in columns]
        # No reader is left to add to these rows, so views will do, unless they are to be saved for
        # a second derivative: they share their version counter with the rest of the buffer.
        if torch.is_grad_enabled():
            found = [x if x is None else x.clone() for x in found]
        return (None, *found, *[None] * tokens)
