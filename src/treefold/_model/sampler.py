"""`BalancedSampler`: from the examples' sizes to batches that take about as long on every rank."""

import heapq
import random
from collections.abc import Iterable, Iterator

from torch import distributed
from torch.utils.data import Sampler

_STEPS_PER_POOL = 4  # more would even out further, and make batches less random


class BalancedSampler(Sampler[list[int]]):
    """A `batch_sampler` that evens out batches and ranks by the examples' sizes.

    Every example comes once per epoch, and every rank gets the same number of batches. Only if
    there are fewer examples than that takes are some repeated.

    Args:
        sizes: The cost of each example, such as `len(weave)`.
        batch_size: The most examples in one rank's batch.
        shuffle: Draw another order for each `set_epoch`.
        seed: The same on all ranks.
        drop_last: Leave out the examples that would not fill a batch on every rank.
        num_replicas: How many ranks there are. By default that of the process group, or 1.
        rank: This one's, likewise.

    Raises:
        ValueError: If a number is out of range.

    Examples:
        >>> list(td.BalancedSampler([9, 8, 1, 2], batch_size=2, shuffle=False))
        [[0, 2], [1, 3]]
    """

    def __init__(
        self,
        sizes: Iterable[float],
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        grouped = distributed.is_available() and distributed.is_initialized()
        if num_replicas is None:
            num_replicas = distributed.get_world_size() if grouped else 1
        if rank is None:
            rank = distributed.get_rank() if grouped else 0
        if batch_size < 1 or not 0 <= rank < num_replicas:
            raise ValueError(
                f"cannot make batches of {batch_size} for rank {rank} of {num_replicas}"
            )
        self._sizes = list(map(float, sizes))
        if odd := [i for i, size in enumerate(self._sizes) if not size >= 0]:
            raise ValueError(f"example {odd[0]} has size {self._sizes[odd[0]]}")
        self._batch_size, self._ranks, self._rank = batch_size, num_replicas, rank
        self._shuffle, self._seed, self._drop_last, self._epoch = shuffle, seed, drop_last, 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the order for an epoch. Call it before each one, on every rank."""
        self._epoch = epoch

    def __len__(self) -> int:
        steps, rest = divmod(len(self._sizes), self._batch_size * self._ranks)
        return steps + bool(rest and not self._drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        order, steps = list(range(len(self._sizes))), len(self)
        if self._shuffle:
            random.Random(f"{self._seed} {self._epoch}").shuffle(order)
        width = self._batch_size * self._ranks
        while steps:  # the last pool is the larger, so that it can spread a short batch
            count = steps if steps < 2 * _STEPS_PER_POOL else _STEPS_PER_POOL
            start = (len(self) - steps) * width
            batches = self._deal(order[start : start + count * width], count * self._ranks)
            yield from batches[self._rank :: self._ranks]
            steps -= count

    def _deal(self, pool: list[int], count: int) -> list[list[int]]:
        """Give each example, largest first, to the lightest batch that has room."""
        pool = (pool * count)[: max(count, len(pool))]
        batches: list[list[int]] = [[] for _ in range(count)]
        lightest = [(0.0, 0, place) for place in range(count)]
        for index in sorted(pool, key=lambda index: -self._sizes[index]):
            total, members, place = heapq.heappop(lightest)
            batches[place].append(index)
            if members + 1 < self._batch_size:
                heapq.heappush(lightest, (total + self._sizes[index], members + 1, place))
        return batches
