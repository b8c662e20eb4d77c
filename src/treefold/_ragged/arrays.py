"""Idioms on NumPy integer arrays, with which merging and planning need no Python loop per call.

Most deal with runs: groups of different sizes that are laid end to end in one array.
"""

import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Array = NDArray[np.generic]


def ints(values: ArrayLike) -> Ints:
    return np.array(values, dtype=np.int64)


def packed(values: Sequence[int]) -> Ints:
    """Convert a list to an array like `ints`, in half the time if it is long."""
    result = np.empty(len(values), np.int64)
    struct.pack_into(f"{len(values)}q", result.data, 0, *values)
    return result


def bounds(sizes: ArrayLike) -> Ints:
    """Return where runs of these sizes start when laid end to end, and where the last stops.

    >>> bounds([2, 0, 3]).tolist()
    [0, 2, 2, 5]
    """
    sizes = np.asarray(sizes, dtype=np.int64)
    result = np.zeros(len(sizes) + 1, dtype=np.int64)
    sizes.cumsum(out=result[1:])
    return result


def slices(edges: Ints) -> list[slice]:
    """Return a slice for each run between these bounds."""
    stops = edges.tolist()
    return list(map(slice, stops, stops[1:]))


def ranges(starts: Ints | int, sizes: Ints) -> Ints:
    """Concatenate the ranges with these starts and sizes.

    >>> ranges(ints([10, 20]), ints([2, 3])).tolist()
    [10, 11, 20, 21, 22]
    """
    edges = bounds(sizes)
    return (starts - edges[:-1]).repeat(sizes) + np.arange(edges[-1])


def owners(sizes: Ints) -> Ints:
    """Return the run that each item belongs to, given the size of each run.

    >>> owners(ints([2, 0, 1])).tolist()
    [0, 0, 2]
    """
    return np.arange(len(sizes)).repeat(sizes)


def with_room(array: Ints, size: int) -> Ints:
    """Pad an array with -1 to at least this size. Doubling keeps repeated growth linear."""
    if size <= len(array):
        return array
    return np.concatenate([array, np.full(max(size - len(array), len(array)), -1)])
