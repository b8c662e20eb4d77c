"""Helpers for feeding a model."""

import random
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice, tee
from typing import Any, Generic, TypeVar

import numpy as np

Item = TypeVar("Item")


def group_by_batches(
    iterable: Iterable[Item], batch_size: int, truncate: bool = False
) -> Iterator[list[Item]]:
    """Lists of `batch_size` items. The last is shorter, or with `truncate` dropped.

    >>> list(group_by_batches(range(5), 2))
    [[0, 1], [2, 3], [4]]
    """
    if batch_size <= 0:
        raise ValueError(f"batch_size must be positive, not {batch_size}")
    items = iter(iterable)
    while (batch := list(islice(items, batch_size))) and not (truncate and len(batch) < batch_size):
        yield batch


def epochs(
    items: Iterable[Item],
    n: int | None = None,
    shuffle: bool = True,
    prng: Callable[[], float] | None = None,
) -> Iterator[Iterator[Item]]:
    """`n` passes over `items`, or passes without end, reading them only once.

    The first is in their order. With `shuffle`, the others are shuffled by `prng()`.
    """
    if n is not None and n < 0:
        raise ValueError(f"the number of epochs cannot be negative, as {n} is")
    first, kept = tee(items)
    yield first
    seen = None
    for _ in range(n - 1) if n else count():
        seen = list(kept) if seen is None else seen
        if shuffle:
            seen = sorted(seen, key=lambda _: (prng or random.random)())
        yield iter(seen)


class EdibleIterator(Generic[Item]):
    """An iterator that can be fed, any number of times: that drains it once, into `value`."""

    def __init__(self, iterable: Iterable[Item]) -> None:
        self._items = iter(iterable)
        self._failure: Exception | None = None
        self.value: np.ndarray[Any, Any] | None = None

    def __iter__(self) -> "EdibleIterator[Item]":
        return self

    def __next__(self) -> Item:
        return next(self._items)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if self._failure:  # trying again would skip what failed
            raise self._failure
        if self.value is None:
            try:
                self.value = np.array(list(self._items), dtype)
            except Exception as error:
                self._failure = error
                raise
        return np.array(self.value, dtype) if copy else np.asarray(self.value, dtype)
