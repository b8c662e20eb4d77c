"""Nestings of lists, tuples, namedtuples and dicts."""

from collections.abc import Callable, Iterable
from copy import copy
from typing import Any


def flatten(nest: Any, like: Any = ...) -> list[Any]:
    """The leaves, with those of a dict by sorted key. `like` says how deep to go."""
    like = nest if like is ... else like
    if isinstance(like, dict):
        return [leaf for key in _keys(like) for leaf in flatten(nest[key], like[key])]
    if isinstance(like, list | tuple):
        return [leaf for pair in zip(nest, like, strict=True) for leaf in flatten(*pair)]
    return [nest]


def pack(like: Any, leaves: Iterable[Any]) -> Any:
    """The opposite of `flatten`."""
    leaves = iter(leaves)
    if isinstance(like, dict):
        packed = copy(like)
        packed.update((key, pack(like[key], leaves)) for key in _keys(like))
        return packed
    if isinstance(like, list | tuple):
        return same_kind(like, [pack(item, leaves) for item in like])
    return next(leaves)


def map_nest(function: Callable[[Any], Any], nest: Any) -> Any:
    return pack(nest, map(function, flatten(nest)))


def same_kind(like: Any, items: Iterable[Any]) -> Any:
    """A list, tuple or namedtuple."""
    return getattr(like, "_make", type(like))(items)


def require_same(a: Any, b: Any, what: str, for_kind: type[Exception] = ValueError) -> None:
    """Raise a `ValueError` if the nestings differ, or `for_kind` if only a container does."""
    problem = f"{what} differ in structure: {_outline(a)} and {_outline(b)}"
    pairs = [(a, b)]
    for x, y in pairs:
        nested = [isinstance(z, list | tuple | dict) for z in (x, y)]
        if not any(nested):
            continue
        if not all(nested) or len(x) != len(y):
            raise ValueError(problem)
        if isinstance(x, dict) and isinstance(y, dict):
            if x.keys() != y.keys():
                raise ValueError(problem)
            pairs += [(x[key], y[key]) for key in x]
        elif type(x).__name__ != type(y).__name__:
            raise for_kind(problem)
        else:
            pairs += zip(x, y, strict=True)


def _keys(mapping: dict[Any, Any]) -> list[Any]:
    return sorted(mapping, key=repr)


def _outline(nest: Any) -> str:
    return repr(map_nest(lambda _: ..., nest)).replace("Ellipsis", "_")
