"""Look into an `lru_cache`, whose results are state that all its callers share.

A cache has no way to list or to remove an entry. Its entries are found among what it shows to the
garbage collector, and a bounded one is put back by emptying it and calling it again for each.
"""

import gc
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import count
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from treefold._state.places import MISSING, Condition, Place
from treefold._state.search import ATOMS, CODE

if TYPE_CHECKING:
    from functools import _lru_cache_wrapper as Cached

Entry = tuple[Hashable, object]
"""A key and its result."""


class CachedResults(Place[Sequence[Entry]]):
    """The entries of a cache whose results have Python state, which a caller could change.

    Its other entries may come and go, since no caller can tell.
    """

    __slots__ = ("_counted", "_found", "_function", "_is_bounded", "_table", "_witness")
    holder: "Cached[object]"

    def __init__(self, cached: "Cached[object]") -> None:
        super().__init__(cached)
        _, self._table, function = _opened(cached)
        self._function = getattr(function, "__func__", function)
        self._is_bounded = cached.cache_info().maxsize is not None
        self._found: Sequence[Entry] = ()
        self._scan()

    def save(self) -> Sequence[Entry]:
        """Scan the entries only if the cache has had a miss since, or has been emptied."""
        key, held = self._witness
        if self._counts() != self._counted or self._table.get(key, MISSING) is not held:
            self._scan()
        return self._found

    def holds(self, saved: Sequence[Entry]) -> bool:
        return _have_same_results(self.save(), saved)

    def conditions(self, saved: Sequence[Entry]) -> list[Condition]:
        return [("{0}() is {1}", self.save, self.save())]

    def leads_elsewhere(self, old: object, new: object) -> bool:
        return True

    def can_put(self, saved: Sequence[Entry]) -> bool:
        return not (saved and self._is_bounded) or type(self._function) is FunctionType

    def put(self, saved: Sequence[Entry]) -> None:
        cached, keys = self.holder, {key for key, _ in saved}
        entries = [x for x in self._entries() if not (_is_mutable(x[1]) or x[0] in keys)]
        entries += saved
        if not self._is_bounded:
            self._table.clear()  # which leaves the count of misses for other snapshots to go by
            self._table.update(entries)
            return
        cached.cache_clear()
        if type(self._function) is FunctionType:
            is_typed = cached.cache_parameters()["typed"]
            with _returning(self._function, (result for _, result in entries)):
                for key, _ in entries:
                    args, kwargs = _arguments(key, is_typed)
                    cached(*args, **kwargs)

    def _counts(self) -> tuple[int, int]:
        return self.holder.cache_info().misses, len(self._table)

    def _entries(self) -> list[Entry]:
        return _opened(self.holder)[0] if self._is_bounded else list(self._table.items())

    def _scan(self) -> None:
        self._counted, entries = self._counts(), self._entries()
        if not _have_same_results(found := [x for x in entries if _is_mutable(x[1])], self._found):
            self._found = found
        # Emptying a cache starts its count of misses again, so the count may come to be the same.
        key = (found or entries)[-1][0] if entries else MISSING
        self._witness = key, self._table.get(key, MISSING)


def _have_same_results(one: Sequence[Entry], other: Sequence[Entry]) -> bool:
    return one is other or {id(x) for _, x in one} == {id(x) for _, x in other}


def _is_mutable(x: object) -> bool:
    if isinstance(x, tuple):
        return any(map(_is_mutable, x))
    return not (type(x) in ATOMS or isinstance(x, (Tensor, *CODE)))


def _opened(cached: "Cached[object]") -> tuple[list[Entry], dict[Hashable, object], object]:
    """Return a bounded cache's entries from the least recent on, its table and its function.

    The garbage collector is shown its class, three objects for each such entry, and then the other
    two. The table is known by being a dictionary, which no key is.
    """
    held = gc.get_referents(cached)
    end = next(place for place in count(1, 3) if type(held[place]) is dict)
    return list(zip(held[1:end:3], held[2:end:3], strict=True)), held[end], held[end + 1]


def _keywords_mark() -> object:
    """Return the object that comes between the positional arguments and the keywords in a key."""
    (cached := lru_cache(lambda **_: None))(keyword=None)
    key: Any = _opened(cached)[0][0][0]
    return key[0]


_KEYWORDS = _keywords_mark()


def _arguments(key: Hashable, is_typed: bool) -> tuple[Sequence[Any], dict[str, Any]]:
    """Return arguments that have this key. In a typed cache it ends with each one's class."""
    if not is_typed:  # where a key is just the positional arguments, unless that is a single one
        return key if type(key) is tuple else [key], {}
    assert isinstance(key, tuple)
    positional = next((i for i, x in enumerate(key) if x is _KEYWORDS), len(key) // 2)
    keywords = (len(key) - 2 * positional) // 3
    pairs = key[positional + 1 :][: 2 * keywords]
    return key[:positional], dict(zip(pairs[::2], pairs[1::2], strict=True))


@contextmanager
def _returning(function: FunctionType, results: Iterator[object]) -> Iterator[None]:
    """Have a function give these results in turn, and run none of its code, within a block."""
    before = function.__code__, function.__kwdefaults__
    function.__code__ = _stub(len(function.__code__.co_freevars))
    function.__kwdefaults__ = {"_treefold_next": results.__next__}
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = before


@lru_cache
def _stub(cells: int) -> CodeType:
    """Compile code that returns what a keyword's default gives, and fits a closure of this size."""
    names, made = "".join(f"x{i}, " for i in range(cells)), dict[str, Callable[..., Any]]()
    inner = f"lambda *_, _treefold_next, **__: ({names}) if False else _treefold_next()"
    exec(f"def outer({names}): return {inner}", made)
    code: CodeType = made["outer"](*range(cells)).__code__
    return code
