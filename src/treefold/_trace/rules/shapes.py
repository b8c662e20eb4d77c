"""Work out a result's shape while code is traced, and guard what that assumes of sizes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from treefold._torch.symbols import hint
from treefold._trace.graph import require

SymSize = int  # may be a `SymInt`, which torch's stubs call an `int` too, as in `Tensor.shape`
Scalar = float | torch.SymInt | torch.SymFloat | torch.SymBool
Dims = int | list[int] | None


def from_end(dim: int, rank: int) -> int:
    """Return a dimension as a negative number, which holds with or without a batch axis."""
    require(-rank <= dim < rank)
    return dim % rank - rank


def dims_of(x: Tensor, dims: Dims) -> list[int]:
    """Return dimensions sorted and counted from the end. None or an empty list means all."""
    given = [dims] if isinstance(dims, int) else dims or range(x.dim())
    return sorted([from_end(dim, x.dim()) for dim in given])


def replaced(shape: Sequence[SymSize], dims: int | Sequence[int], size: SymSize) -> list[SymSize]:
    result = list(shape)
    for dim in [dims] if isinstance(dims, int) else dims:
        result[dim] = size
    return result


def broadcast(*shapes: Sequence[SymSize]) -> list[SymSize]:
    """Broadcast shapes as the sample's sizes do, and guard that other sizes do the same."""
    result: list[SymSize] = []
    for shape in shapes:
        result[:0] = [1] * (len(shape) - len(result))
        for dim, size in enumerate(shape, -len(shape)):
            if type(result[dim]) is int and result[dim] == 1:
                result[dim] = size
            elif type(size) is int and size == 1:
                continue
            elif hint(result[dim]) == hint(size):
                require(result[dim] == size)
            elif hint(size) != 1:
                require(result[dim] == 1)
                result[dim] = size
            else:
                require(size == 1)
    return result


def require_equal(one: Sequence[SymSize], other: Sequence[SymSize]) -> None:
    require(len(one) == len(other) and all(x == y for x, y in zip(one, other, strict=True)))
