"""`Jagged`: one tensor for each of several calls, of one rank but of any sizes.

It has three forms, and makes one from another when that is asked for:

- `rows`, `[total, *shape]` with 1 for each varying axis. It has no padding, and an operator that
  leaves the varying axes alone works on it as it is.
- `padded`, `[calls, *longest]`. The padding is always finite, so that a zero gradient stays zero.
- *Apart*, as a tensor for each call. Large data can then be regrouped without a copy.

>>> x = Jagged.of([torch.ones(2, 3), torch.ones(1, 3)])
>>> x.rows.shape, x.padded().shape
(torch.Size([3, 1, 3]), torch.Size([2, 2, 3]))
"""

import math
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treefold._journal import current, note
from treefold._ragged.arrays import Ints, ranges
from treefold._ragged.sizes import Padding, Shapes, on_device
from treefold._torch.internals import Function
from treefold._tuning import thresholds

_PER_ROW = 16  # numbers, which take as long to copy as a row does to index


class Padded(NamedTuple):
    """A journal entry: a step used a padded tensor with so many real rows, of so many in all."""

    real: int
    total: int


class Jagged:
    __slots__ = ("_padded", "_parts", "_rows", "clean", "memo", "shapes")

    def __init__(
        self,
        shapes: Shapes,
        rows: Tensor | None = None,
        padded: Tensor | None = None,
        clean: Collection[int] = (),
    ) -> None:
        """Wrap rows or a padded tensor. `clean` lists the dimensions whose padding is zero."""
        if not shapes.varying:
            rows = padded = padded if rows is None else rows
        self.shapes, self._rows, self._padded, self.clean = shapes, rows, padded, clean
        self._parts: Sequence[Tensor] = ()
        self.memo: dict[object, Any] = {}
        """A cache for what rules have worked out from its numbers."""

    @staticmethod
    def stacked(x: Tensor) -> "Jagged":
        """Wrap a tensor that has a row for each call."""
        return Jagged(Shapes(x.shape[0], x.shape[1:], x.device), x)

    @staticmethod
    def apart(shapes: Shapes, parts: Sequence[Tensor]) -> "Jagged":
        """Wrap each call's tensor where it is. None may need a gradient, or ever be written to."""
        x = Jagged(shapes)
        x._parts = parts
        return x

    @staticmethod
    def of(tensors: Sequence[Tensor], shapes: Shapes | None = None) -> "Jagged":
        shapes = shapes or Shapes.of([tuple(x.shape) for x in tensors], tensors[0].device)
        if not shapes.varying:
            return Jagged(shapes, torch.stack(list(tensors)))
        is_cheap = tensors[0].is_cpu and not any(x.requires_grad for x in tensors)
        if len(shapes.varying) > 1 and is_cheap:  # a copy for each call
            padded = tensors[0].new_zeros(shapes.count, *shapes.longest)
            size, *strides = padded.stride()
            for place, x in enumerate(tensors):
                padded.as_strided(x.shape, strides, place * size).copy_(x)
            return Jagged(shapes, padded=padded, clean=shapes.varying)
        if len(shapes.varying) > 1:
            return Jagged.from_flat(shapes, torch.cat([x.flatten() for x in tensors]))
        (dim,) = shapes.varying
        return Jagged(shapes, torch.cat(list(tensors), dim).movedim(dim, 0).unsqueeze(dim))

    @staticmethod
    def from_flat(shapes: Shapes, flat: Tensor) -> "Jagged":
        """Build one from all the calls' numbers, each call's in row-major order."""
        if _rows_are_flat(shapes):
            return Jagged(shapes, flat.reshape(shapes.total, *shapes.row))
        zeros = flat.new_zeros(shapes.count, *shapes.longest)
        if flat.is_cpu:
            padded = zeros.masked_scatter(shapes.mask(shapes.varying), flat)
        else:  # where going by a mask would wait, here or in backward
            padded = zeros.flatten().index_copy(0, shapes.cells(), flat.flatten()).view_as(zeros)
        return Jagged(shapes, padded=padded, clean=shapes.varying)

    @staticmethod
    def join(parts: Sequence["Jagged"]) -> "Jagged":
        """Concatenate the calls of several."""
        if len(parts) == 1:
            return parts[0]
        shapes = Shapes.of(np.concatenate([x.shapes.matrix() for x in parts]), parts[0].device)
        if any(x.may_be_apart for x in parts) and not any(x.requires_grad for x in parts):
            return Jagged.apart(shapes, [x for part in parts for x in part.parts()])
        if len(shapes.varying) > 1 and not all(x.is_packed for x in parts):
            return Jagged(shapes, padded=torch.cat([_resized(x.padded(), shapes) for x in parts]))
        if all(x.shapes.varying in (shapes.varying, ()) for x in parts):
            return Jagged(shapes, torch.cat([x.rows_along(shapes.varying) for x in parts]))
        if _rows_are_flat(shapes):
            return Jagged.from_flat(shapes, torch.cat([x.flat() for x in parts]))
        return Jagged.of([x for part in parts for x in part.unbind()])

    def rows_along(self, dims: tuple[int, ...]) -> Tensor:
        """Return the rows as if `dims` varied. Either exactly those vary, or none does."""
        if self.shapes.varying == dims:
            return self.rows
        cells = self.rows.movedim(dims, _after_batch(dims)).flatten(0, len(dims))
        row = [1 if dim in dims else n for dim, n in enumerate(self.shapes.row, -self.shapes.rank)]
        return cells.reshape(len(cells), *row)

    @property
    def tensor(self) -> Tensor:
        """The padded form if there is no other, and otherwise the rows."""
        return self.rows if self.is_packed or self._padded is None else self._padded

    @property
    def forms(self) -> list[Tensor]:
        """The rows and the padded form, as far as they exist."""
        return [x for x in (self._rows, self._padded) if x is not None]

    @property
    def dtype(self) -> torch.dtype:
        return (self._parts[0] if self._parts else self.tensor).dtype

    @property
    def device(self) -> torch.device:
        return self.shapes.device

    @property
    def requires_grad(self) -> bool:
        return not self._parts and self.tensor.requires_grad

    @property
    def is_apart(self) -> bool:
        return bool(self._parts)

    @property
    def may_be_apart(self) -> bool:
        """Whether it is data whose calls are so large that they are best copied only on demand."""
        if self._parts or self._rows is None:
            return self.is_apart
        rows, shapes = self._rows, self.shapes
        if max(rows.nbytes // 4, _PER_ROW * len(rows)) < shapes.count * thresholds.carried_numbers:
            return False
        has_views = len(shapes.varying) <= 1 or _rows_are_flat(shapes)
        return has_views and rows.is_cpu and not rows.requires_grad

    @property
    def is_packed(self) -> bool:
        return self._rows is not None or bool(self._parts)

    @property
    def is_padded(self) -> bool:
        return self._padded is not None

    @property
    def rows(self) -> Tensor:
        if self._rows is not None:
            return self._rows
        if self._parts:
            with torch.inference_mode(False):  # they are kept, and backward could not save them
                self._rows = _packed(self._parts, self.shapes)
            return self._rows
        shapes, x = self.shapes, self.tensor
        cells = x.movedim(shapes.varying, _after_batch(shapes.varying)).flatten(
            0, len(shapes.varying)
        )
        rows: Tensor = Unpad.apply(cells, shapes.packing.padding).view(shapes.total, *shapes.row)
        if rows.requires_grad == x.requires_grad:  # or else it was made under no_grad
            self._rows = rows
        return rows

    def padded(self, dims: Collection[int] = (), fill: float = 0) -> Tensor:
        """Return the padded form with `fill`, which may be infinite, past the ends of `dims`."""
        shapes = self.shapes
        if not shapes.varying:
            return self.tensor
        if current.journal:
            note(Padded(shapes.total, shapes.count * math.prod(x.longest for x in shapes.axes)))
        dims = [dim for dim in shapes.varying if dim in dims]
        if self._padded is None and dims and fill != 0 and len(dims) == len(shapes.varying):
            return self._pad(fill)
        padded, clean = self._padded, self.clean
        if padded is None:
            padded, clean = self._pad(0), shapes.varying
            if padded.requires_grad == self.requires_grad:
                self._padded, self.clean = padded, clean
        if not dims or (fill == 0 and all(dim in clean for dim in dims)):
            return padded
        if fill != 0 and len(dims) < len(shapes.varying):  # only `dims` may get the fill
            filler = padded.new_zeros(()).where(shapes.mask(dims), padded.new_full((), fill))
            return padded.where(shapes.mask(shapes.varying), filler)
        padded = padded.where(shapes.mask(dims), padded.new_full((), fill))
        if fill == 0 and padded.requires_grad == self.requires_grad:
            self._padded, self.clean = padded, {*clean, *dims}
        return padded

    def _pad(self, fill: float) -> Tensor:
        shapes = self.shapes
        fixed = [x for x in shapes.sizes if isinstance(x, int)]
        cells = Pad.apply(self.rows.reshape(shapes.total, *fixed), shapes.packing.padding, fill)
        grid: Tensor = cells.view(shapes.count, *[x.longest for x in shapes.axes], *fixed)
        return grid.movedim(_after_batch(shapes.varying), shapes.varying)

    def flat(self) -> Tensor:
        """Return all the calls' numbers as a vector, each call's in row-major order."""
        if _rows_are_flat(self.shapes):
            return self.rows.flatten()
        if not self.tensor.is_cpu:
            return self.padded().flatten().index_select(0, self.shapes.cells())
        return self.padded().masked_select(self.shapes.mask(self.shapes.varying))

    def unbind(self) -> Sequence[Tensor]:
        shapes = self.shapes
        if not shapes.varying:
            return self.rows.unbind()
        if len(shapes.varying) == 1:
            (dim,) = shapes.varying
            joined = self.rows.squeeze(dim).movedim(0, dim)
            return joined.split_with_sizes(shapes.packing.counts.tolist(), dim)
        matrix = shapes.matrix()
        parts = self.flat().split(matrix.prod(1).tolist())
        return [x.view(shape) for x, shape in zip(parts, matrix.tolist(), strict=True)]

    def parts(self) -> Sequence[Tensor]:
        """Return each call's tensor, if possible without a copy. They are only to be read."""
        return self._parts or self.unbind()

    def take(self, calls: Ints) -> "Jagged":
        """Return only these calls: apart if they may be, and else as a copy."""
        if len(calls) and self.may_be_apart:
            parts = self.parts()
            return Jagged.apart(self.shapes.take(calls), [parts[x] for x in calls.tolist()])
        if not self.shapes.varying:
            shapes = Shapes(len(calls), self.shapes.sizes, self.device)
            return Jagged(shapes, self.rows.index_select(0, on_device(calls, shapes.device)))
        old, new = self.shapes, self.shapes.take(calls)
        if not self.is_packed:
            padded = self.tensor[(slice(None), *map(slice, new.longest))]
            chosen = padded.index_select(0, on_device(calls, old.device))
            return Jagged(new, padded=chosen, clean=self.clean)
        packing = old.packing
        places = ranges(packing.starts[calls], packing.counts[calls])
        rows = self.rows.index_select(0, on_device(places, old.device))
        if new.varying == old.varying:
            return Jagged(new, rows)
        if _rows_are_flat(old):
            return Jagged.from_flat(new, rows)
        # Some axes vary no more, so they go from the rows into each row.
        tensors, matrix = rows.split(packing.counts[calls].tolist()), new.matrix()
        fixed = [x for x in old.sizes if isinstance(x, int)]
        order = tuple(range(len(old.varying))), old.varying
        grids = matrix[:, old.varying].tolist()
        return Jagged.of(
            [x.view(*grid, *fixed).movedim(*order) for x, grid in zip(tensors, grids, strict=True)]
        )

    def with_tensor(self, x: Tensor) -> "Jagged":
        """Wrap a copy, alias or gradient of `tensor` in the same shapes."""
        return Jagged(self.shapes, x) if self.is_packed else Jagged(self.shapes, padded=x)

    def detach(self) -> "Jagged":
        if self._parts:
            return self
        forms = [x if x is None else x.detach() for x in (self._rows, self._padded)]
        return Jagged(self.shapes, forms[0], forms[1], self.clean)


def as_jagged(x: Tensor | Jagged) -> Jagged:
    """Return a `Jagged` as it is, or wrap a tensor that has a row for each call."""
    return x if isinstance(x, Jagged) else Jagged.stacked(x)


def _packed(parts: Sequence[Tensor], shapes: Shapes) -> Tensor:
    """Copy each call's tensor into contiguous rows."""
    if len(shapes.varying) > 1 and _rows_are_flat(shapes):
        return Jagged.from_flat(shapes, torch.cat([x.flatten() for x in parts])).rows
    if len(shapes.varying) != 1:
        return Jagged.of(parts, shapes).rows
    (dim,) = shapes.varying
    return torch.cat([x.movedim(dim, 0) for x in parts]).unsqueeze(dim).contiguous()


def _resized(padded: Tensor, shapes: Shapes) -> Tensor:
    pairs = zip(shapes.longest[::-1], padded.shape[::-1], strict=False)
    return F.pad(padded, [extra for new, old in pairs for extra in (0, new - old)])


def _after_batch(dims: Sequence[int]) -> tuple[int, ...]:
    return tuple(range(1, len(dims) + 1))


def _rows_are_flat(shapes: Shapes) -> bool:
    """Tell whether the rows are in row-major order: no fixed axis precedes a varying one."""
    edges = pairwise([-shapes.rank - 1, *shapes.varying])
    return all(math.prod(shapes.row[start + 1 : stop]) == 1 for start, stop in edges)


# Each of these is the other's derivative, so neither pass needs a scatter, which is much slower.
class Pad(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, padding: Padding, fill: float) -> Tensor:
        ctx.padding = padding
        if not len(rows):
            return rows.new_full((len(padding.sources), *rows.shape[1:]), fill)
        return rows.contiguous().index_select(0, padding.sources).index_fill_(0, padding.gaps, fill)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return Unpad.apply(gradient, ctx.padding), None, None


class Unpad(Function):
    @staticmethod
    def forward(ctx: Any, cells: Tensor, padding: Padding) -> Tensor:
        ctx.padding = padding
        return cells.contiguous().index_select(0, padding.slots)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return Pad.apply(gradient, ctx.padding, 0), None
