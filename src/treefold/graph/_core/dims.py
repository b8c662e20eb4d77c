"""Arithmetic on shapes that are partly known. A contradiction is a `ValueError`."""

import math
from collections.abc import Iterable
from itertools import zip_longest

Size = int | None
Dims = tuple[Size, ...] | None
"""None if even the rank is unknown."""


def show(dims: Dims) -> str:
    if dims is None:
        return "<unknown>"
    sizes = ", ".join("?" if size is None else str(size) for size in dims)
    return f"({sizes},)" if len(dims) == 1 else f"({sizes})"


def is_known(dims: Dims) -> bool:
    return dims is not None and None not in dims


def product(sizes: Iterable[Size] | None) -> Size:
    known = [None] if sizes is None else list(sizes)
    return None if None in known else math.prod(size or 0 for size in known)


def total(sizes: Iterable[Size]) -> Size:
    known = list(sizes)
    return None if None in known else sum(size or 0 for size in known)


def compatible(a: Dims, b: Dims) -> bool:
    if a is None or b is None:
        return True
    return len(a) == len(b) and all(m == n or None in (m, n) for m, n in zip(a, b, strict=True))


def merge(*shapes: Dims) -> Dims:
    """All that is known of a shape with each of these descriptions."""
    merged = None
    for dims in shapes:
        if not compatible(merged, dims):
            raise ValueError(f"shapes {show(merged)} and {show(dims)} must be equal")
        if dims is not None:
            merged = tuple(m if n is None else n for m, n in zip(merged or dims, dims, strict=True))
    return merged


def common(a: Dims, b: Dims) -> Dims:
    """What is known of a shape that is one or the other."""
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(m if m == n else None for m, n in zip(a, b, strict=True))


def broadcast(a: Dims, b: Dims) -> Dims:
    if a is None or b is None:
        return None
    sizes = []
    for pair in zip_longest(a[::-1], b[::-1], fillvalue=1):
        wide = set(pair) - {1, None}
        if len(wide) > 1:
            raise ValueError(f"shapes {show(a)} and {show(b)} do not broadcast")
        sizes.append(wide.pop() if wide else None if None in pair else 1)
    return tuple(sizes[::-1])


def with_rank(dims: Dims, rank: int) -> tuple[Size, ...]:
    if dims is not None and len(dims) != rank:
        raise ValueError(f"shape {show(dims)} must have rank {rank}")
    return dims or (None,) * rank


def position(axis: int, rank: int) -> int:
    """An axis, counted from the front."""
    if not -rank <= axis < rank:
        raise ValueError(f"there is no axis {axis} at rank {rank}")
    return axis % rank


def size_at(dims: Dims, axis: int) -> Size:
    return None if dims is None else dims[position(axis, len(dims))]


def replace(dims: Dims, axis: int, new: Dims) -> Dims:
    """The shape with any number of axes in place of one."""
    if dims is None:
        return None
    axis = position(axis, len(dims))
    return None if new is None else (*dims[:axis], *new, *dims[axis + 1 :])


def insert(dims: Dims, axis: int, size: Size) -> Dims:
    if dims is None:
        return None
    axis = position(axis, len(dims) + 1)
    return (*dims[:axis], size, *dims[axis:])


def from_sizes(sizes: Iterable[Size] | None) -> Dims:
    dims = None if sizes is None else tuple(sizes)
    if any(size is not None and size < 0 for size in dims or ()):
        raise ValueError(f"shape {show(dims)} has a negative size")
    return dims
