"""Find numbers of one `Jagged` by their coordinates, for each row of another.

Slices, indices, joins and broadcasts along a varying axis all come down to this: the source becomes
a table with a line for each place that can be named, and one kernel reads or writes its lines.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Shapes


class Address:
    def __init__(
        self,
        x: Tensor | Jagged,
        at: Shapes,
        coordinates: Mapping[int, Any],
        follows: Mapping[int, int] | None = None,
    ) -> None:
        """`x` is a tensor if all calls share it. `at` are the shapes of what is read or written.

        `coordinates` has, for some dimensions of `x`, numbers that broadcast to the rows of `at`.
        Each other one runs along the dimension of `at` that it `follows`: by default, the same.
        """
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

        number: Any = 0
        for dim, axis in zip(own.varying, own.axes, strict=True):
            first = dim == own.varying[0]
            number = coordinates[dim] if first else number * at.spread(axis) + coordinates[dim]
        if isinstance(x, Jagged):
            number = number + at.first_rows(own)
        for dim in self._named:
            number = number * own.row[dim] + coordinates[dim]
        self._grid = [1 if d in kept else n for d, n in enumerate(at.row, -at.rank)]
        if not isinstance(number, Tensor):
            number = torch.full((), number, device=at.device)
        self.lines: Tensor = number.expand(at.total, *self._grid).flatten()

    def of(self, x: Any) -> "Address":
        """The same places in another tensor of these shapes, or in none."""
        new = copy.copy(self)
        new._rows = x.rows if isinstance(x, Jagged) else x if x is None else x[None]
        return new

    def table(self) -> Tensor:
        moved: Tensor = self._rows.movedim(self._named, tuple(range(1, len(self._named) + 1)))
        return moved.reshape(moved.shape[: len(self._named) + 1].numel(), *self._line)

    def read(self) -> Jagged:
        at, found = self._at, self.table().index_select(0, self.lines)
        if found.requires_grad and found.is_cpu:  # a strided gradient is added six times as slowly
            found.register_hook(_contiguous)
        rest = [n for dim, n in enumerate(at.row, -at.rank) if dim not in self._kept]
        grid = found.view(at.total, *rest, *self._line)
        return Jagged(at, grid.movedim(tuple(range(-len(self._kept), 0)), self._kept))

    def as_lines(self, rows: Tensor) -> Tensor:
        """What is to be written, which broadcasts to the rows of `at`, as lines of the table."""
        grid = rows.expand(self._at.total, *self._at.row)
        moved = grid.movedim(self._kept, tuple(range(-len(self._kept), 0)))
        return moved.reshape(len(self.lines), *self._line)

    def from_table(self, table: Tensor) -> Jagged:
        """A changed table, in the shapes of `x`."""
        own, named = self._own, self._named
        rest = [n for dim, n in enumerate(own.row, -own.rank) if dim not in named]
        grid = table.reshape(own.total, *[own.row[dim] for dim in named], *rest)
        return Jagged(own, grid.movedim(tuple(range(1, len(named) + 1)), named))


def _contiguous(gradient: Tensor | None) -> Tensor | None:
    return gradient if gradient is None else gradient.contiguous()


def _spans(coordinates: Mapping[int, Any], dim: int) -> bool:
    """Whether a coordinate changes along this dimension of the result."""
    return any(isinstance(x, Tensor) and x.shape[dim] != 1 for x in coordinates.values())


def rows_for(x: Any, out: Shapes) -> Any:
    """An operand in a form that broadcasts to the rows of a result."""
    if type(x) is not Jagged:
        return x
    own = x.shapes
    if own.varying and own.varying != out.varying:
        sizes = [1] * (out.rank - own.rank) + list(own.sizes)
        for dim in out.varying:
            sizes[dim] = out.sizes[dim]
        return Address(x, out.with_sizes(sizes), {}).read().rows
    rows = with_rank(x.rows, out.rank)
    return rows if own.varying == out.varying else rows.index_select(0, out.packing.owners)


def padded_for(x: Any, out: Shapes, *padding: Any) -> Any:
    """The same for the padded form. `padding` is for `Jagged.padded`."""
    return with_rank(x.padded(*padding), out.rank) if type(x) is Jagged else x


def with_rank(x: Tensor, rank: int) -> Tensor:
    """Either form, with new dimensions of size 1 in front of each call's."""
    missing = rank + 1 - x.dim()
    return x[(slice(None), *[None] * missing)] if missing > 0 else x


def moved(x: Jagged, out: Shapes, tensor: Tensor) -> Jagged:
    """A result from `x.tensor` that keeps the order of its varying axes, and moves no padding."""
    if x.is_packed:
        return Jagged(out, tensor)
    pairs = zip(x.shapes.varying, out.varying, strict=True)
    return Jagged(out, padded=tensor, clean=[new for old, new in pairs if old in x.clean])
