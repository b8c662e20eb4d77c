"""Helpers for feeding a model."""

import random
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice
from typing import Any, Generic, TypeVar

import numpy as np

Item = TypeVar("Item")


def group_by_batches(
    iterable: Iterable[Item], batch_size: int, truncate: bool = False
) -> Iterator[list[Item]]:
    """Split items into batches, lazily.

    Args:
        iterable: The items.
        batch_size: The number of items in a batch.
        truncate: Drop the last batch if it is shorter.

    Yields:
        A list for each batch.

    Raises:
        ValueError: When first read, if `batch_size` is not positive.

    Examples:
        >>> list(td.group_by_batches(range(5), 2))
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
) -> Iterator[Iterable[Item]]:
    """Make several passes over items, while reading them only once.

    The first is in their order, and reads them as it goes. The others are lists. Each can be read
    or fed many times, but if there is only one, it is `items` itself.

    Args:
        items: Any iterable.
        n: The number of passes. None or 0 gives passes without end.
        shuffle: Shuffle each pass after the first.
        prng: A function that gives random floats to shuffle by. By default `random.random`.

    Yields:
        An iterable for each pass.

    Raises:
        ValueError: When first read, if `n` is negative.

    Examples:
        >>> [list(x) for x in td.epochs(iter("ab"), 2, shuffle=False)]
        [['a', 'b'], ['a', 'b']]
    """
    if n is not None and n < 0:
        raise ValueError(f"the number of epochs cannot be negative, as {n} is")
    seen: Iterable[Item] = _FirstEpoch(items)
    yield items if n == 1 else seen
    for _ in range(n - 1) if n else count():
        order = sorted(seen, key=lambda _: (prng or random.random)()) if shuffle else seen
        yield (seen := _Epoch(order))


class _Steppable(Iterable[Item]):
    """Also takes `next`, as an iterator does."""

    def __next__(self) -> Item:
        item: Item = next(vars(self).setdefault("_cursor", iter(self)))
        return item


class _Epoch(list[Item], _Steppable[Item]):
    pass


class _FirstEpoch(_Steppable[Item]):
    def __init__(self, items: Iterable[Item]) -> None:
        self._items, self._seen = iter(items), list[Item]()

    def __iter__(self) -> Iterator[Item]:
        for place in count():
            if place == len(self._seen):
                self._seen += islice(self._items, 1)
                if place == len(self._seen):
                    return
            yield self._seen[place]


class EdibleIterator(Generic[Item]):
    """An iterator that can be fed, any number of times: that drains it once, into `value`.

    Args:
        iterable: The items.

    Examples:
        >>> x, items = tf.placeholder(tf.int64), td.EdibleIterator(range(3))
        >>> sess.run(x + 1, {x: items}), items.value
        (array([1, 2, 3]), array([0, 1, 2]))
    """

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
