"""Find numbers of one `Jagged` by their coordinates, for each row of another.

Slices, indices, joins and broadcasts along a varying axis all come down to this: the source becomes
a table with a line for each place that can be named, and one kernel reads or writes its lines.
"""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Shapes
from treefold._torch.internals import Function
from treefold._trace.rules.table import Operand

Write = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes a table, the numbers of some of its lines and values for them, and returns a new table."""


class Address:
    """The places in `x` at which tensors of the shapes `at` are read or written.

    `coordinates` has, for some dimensions of `x`, numbers that broadcast to the rows of `at`.
    Each other dimension runs along the one of `at` that it `follows`: by default, the same one.
    """

    def __init__(
        self,
        x: Operand,
        at: Shapes,
        coordinates: Mapping[int, Tensor | int],
        follows: Mapping[int, int] | None = None,
    ) -> None:
        own = x.shapes if isinstance(x, Jagged) else Shapes(1, x.shape, x.device)
        self._rows: Any = x.rows if isinstance(x, Jagged) else x[None]
        self._own, self._at, coordinates = own, at, dict(coordinates)
        kept = {}
        for dim, size in enumerate(own.sizes, -own.rank):
            if dim not in coordinates:
                along = follows[dim] if follows else dim
                if type(size) is int and size == at.sizes[along] and not _spans(coordinates, along):
                    kept[along] = size
                else:
                    coordinates[dim] = 0 if size == 1 else at.position(along)
        self._kept, self._line = tuple(kept), tuple(kept.values())
        self._named = tuple(sorted(set(coordinates) - set(own.varying)))

        number: Tensor | int = 0
        for dim, axis in zip(own.varying, own.axes, strict=True):
            first = dim == own.varying[0]
            number = coordinates[dim] if first else number * at.spread(axis) + coordinates[dim]
        if isinstance(x, Jagged):
            number = number + at.first_rows(own)
        for dim in self._named:
            number = number * own.row[dim] + coordinates[dim]
        grid = [1 if d in kept else n for d, n in enumerate(at.row, -at.rank)]
        if not isinstance(number, Tensor):
            number = torch.full((), number, device=at.device)
        self.lines = number.expand(at.total, *grid).flatten()

    def of(self, x: Operand | None) -> "Address":
        """Return the same places in another tensor of these shapes. None lets go of the tensor."""
        new = copy.copy(self)
        new._rows = x.rows if isinstance(x, Jagged) else x if x is None else x[None]
        return new

    def table(self) -> Tensor:
        """Return the tensor with a line for each place. `lines` says which are meant."""
        grid: Tensor = self._rows.movedim(self._named, tuple(range(1, len(self._named) + 1)))
        return grid.reshape(grid.shape[: len(self._named) + 1].numel(), *self._line)

    def read(self) -> Jagged:
        at, table = self._at, self.table()
        is_tracked = table.requires_grad and table.is_cpu and torch.is_grad_enabled()
        found = _Take.apply(table, self.lines) if is_tracked else table.index_select(0, self.lines)
        rest = [n for dim, n in enumerate(at.row, -at.rank) if dim not in self._kept]
        grid = found.view(at.total, *rest, *self._line)
        return Jagged(at, grid.movedim(tuple(range(-len(self._kept), 0)), self._kept))

    def write(self, write: Write, rows: Tensor) -> Jagged:
        """Return a copy of `x` with new values here. `rows` broadcast to the rows of `at`."""
        grid = rows.expand(self._at.total, *self._at.row)
        grid = grid.movedim(self._kept, tuple(range(-len(self._kept), 0)))
        values = grid.reshape(len(self.lines), *self._line)
        return self.from_table(write(self.table(), self.lines, values))

    def from_table(self, table: Tensor) -> Jagged:
        """Undo `table`."""
        own, named = self._own, self._named
        rest = [n for dim, n in enumerate(own.row, -own.rank) if dim not in named]
        grid = table.reshape(own.total, *[own.row[dim] for dim in named], *rest)
        return Jagged(own, grid.movedim(tuple(range(1, len(named) + 1)), named))


class _Take(Function):
    """`index_select`, whose own backward adds a strided gradient six times as slowly."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, lines: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.shape, ctx.lines = table.shape, lines
        return table.index_select(0, lines)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        if gradient is None:
            return None, None
        return gradient.new_zeros(ctx.shape).index_add_(0, ctx.lines, gradient.contiguous()), None


def _spans(coordinates: Mapping[int, object], dim: int) -> bool:
    """Tell whether a coordinate changes along this dimension of the result."""
    return any(isinstance(x, Tensor) and x.shape[dim] != 1 for x in coordinates.values())


def rows_for(x: Any, out: Shapes) -> Any:
    """Return a `Jagged` as a tensor that broadcasts to the rows of `out`, and all else as it is."""
    if type(x) is not Jagged:
        return x
    own = x.shapes
    if own.rank == out.rank and own.varying == out.varying:
        return x.rows
    if own.varying and own.varying != out.varying:
        sizes = [1] * (out.rank - own.rank) + list(own.sizes)
        for dim in out.varying:
            sizes[dim] = out.sizes[dim]
        return Address(x, out.with_sizes(sizes), {}).read().rows
    rows = with_rank(x.rows, out.rank)
    return rows if own.varying == out.varying else rows.index_select(0, out.packing.owners)


def padded_for(x: Any, out: Shapes, dims: Collection[int] = (), fill: float = 0) -> Any:
    """Return a `Jagged` padded and with the rank of `out`, and all else as it is."""
    return with_rank(x.padded(dims, fill), out.rank) if type(x) is Jagged else x


def with_rank(x: Tensor, rank: int) -> Tensor:
    """Give each call in a packed or padded tensor this rank, by leading dimensions of size 1."""
    missing = rank + 1 - x.dim()
    return x.unsqueeze(1) if missing == 1 else x[:, *[None] * missing] if missing > 0 else x


def moved(x: Jagged, out: Shapes, tensor: Tensor) -> Jagged:
    """Wrap a view of `x.tensor` that keeps the order of the varying axes and moves no padding."""
    if x.is_packed:
        return Jagged(out, tensor)
    pairs = zip(x.shapes.varying, out.varying, strict=True)
    return Jagged(out, padded=tensor, clean=[new for old, new in pairs if old in x.clean])
