"""Look into an `lru_cache`, whose results are state that all its callers share."""

import gc
from typing import TYPE_CHECKING

from torch import Tensor

from treefold._state.places import Gauge
from treefold._state.search import ATOMS, CODE

if TYPE_CHECKING:
    from functools import _lru_cache_wrapper as Cached


def mutable_results(cached: "Cached[object]") -> list[object]:
    """Return the results in a cache that have Python state, which a caller could change."""
    # The garbage collector sees a bounded cache's keys and results, then the table of its entries,
    # and then its function.
    held = gc.get_referents(cached)
    *entries, table = held[: [*map(id, held)].index(id(cached.__wrapped__))]
    return list(filter(_is_mutable, entries if cached.cache_info().maxsize else table.values()))


def _is_mutable(x: object) -> bool:
    if isinstance(x, tuple):
        return any(map(_is_mutable, x))
    return not (type(x) in ATOMS or isinstance(x, (Tensor, *CODE)))


class CachedResults(Gauge):
    """Which mutable results a cache holds.

    A cache that had none is put back by clearing it. Any other keeps what it has gained.
    """

    __slots__ = ()

    def __init__(self, cached: "Cached[object]") -> None:
        super().__init__(
            cached,
            lambda: frozenset(map(id, mutable_results(cached))),
            lambda before: None if before else cached.cache_clear(),
        )
