"""Take tuples, lists, namedtuples, dataclasses and dicts apart, and put them together again.

>>> kind, items = split({"h": 1, "c": 2})
>>> join(kind, [10 * x for x in items])
{'h': 10, 'c': 20}
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from treefold._ragged.ragged import Ragged


class Keyed(NamedTuple):
    """The kind of a dict or dataclass. That of a tuple or list is just its class."""

    container: type
    keys: tuple[Hashable, ...]


Shell = type | Keyed


def split(value: Any) -> tuple[Shell, Sequence[Any]] | None:
    """The kind and items of a container whose length is fixed. None for all else, lists too."""
    kind = type(value)
    if isinstance(value, tuple):
        return None if kind is torch.Size else (kind, value)
    if isinstance(value, dict):
        return Keyed(kind, tuple(value)), list(value.values())
    if hasattr(kind, "__dataclass_fields__") and not isinstance(value, Ragged | torch.nn.Module):
        names = tuple(field.name for field in dataclasses.fields(value))
        return Keyed(kind, names), [getattr(value, name) for name in names]
    return None


def split_any(value: Any) -> tuple[Shell, Sequence[Any]] | None:
    """`split`, for lists and slices too."""
    if type(value) is slice:
        return slice, (value.start, value.stop, value.step)
    return (list, value) if isinstance(value, list) else split(value)


def columns(items: Sequence[Any]) -> tuple[Shell, list[Sequence[Any]]] | None:
    """The kind of some like containers, and what they have in each place. None for others."""
    if not items or not (first := split(items[0])):
        return None
    if set(map(type, items)) == {tuple} and len(set(map(len, items))) == 1:
        return tuple, list(zip(*items, strict=True))
    kind, size = first[0], len(first[1])
    rows = []
    for item in items:
        if isinstance(item, dict) and isinstance(kind, Keyed) and item.keys() == set(kind.keys):
            rows.append([item[key] for key in kind.keys])
        elif (parts := split(item)) and parts[0] == kind and len(parts[1]) == size:
            rows.append(list(parts[1]))
        else:
            raise TypeError(f"the members of a list differ in form: {items[0]!r:.60}, {item!r:.60}")
    return kind, list(zip(*rows, strict=True))


def join(kind: Shell, items: Iterable[Any]) -> Any:
    if not isinstance(kind, Keyed):
        return slice(*items) if kind is slice else getattr(kind, "_make", kind)(items)
    # Constructors are bypassed: they may check or convert fields that now hold a whole batch.
    result = kind.container.__new__(kind.container)  # type: ignore[call-overload]
    assign: Any = type(result).__setitem__ if isinstance(result, dict) else object.__setattr__
    for key, item in zip(kind.keys, items, strict=True):
        assign(result, key, item)
    return result


def map_leaves(function: Callable[[Any], Any], root: Any) -> Any:
    """Rebuild containers, lists too, around mapped leaves. Any depth will do."""
    done: list[Any] = []
    rebuilt: dict[int, Any] = {}
    unfinished: set[int] = set()
    stack: list[tuple[Any, tuple[Shell, Sequence[Any]] | None]] = [(root, None)]
    while stack:
        value, parts = stack.pop()
        if parts:
            start = len(done) - len(parts[1])
            done[start:] = [rebuilt.setdefault(id(value), join(parts[0], done[start:]))]
        elif id(value) in rebuilt:
            done.append(rebuilt[id(value)])
        elif _may_split(value.__class__) and (parts := split_any(value)):
            if id(value) in unfinished:
                raise ValueError(f"a {type(value).__name__} contains itself")
            unfinished.add(id(value))
            stack.append((value, parts))
            if any(map(_may_split, set(map(type, parts[1])))):
                stack += [(item, None) for item in reversed(parts[1])]
            else:
                done += map(function, parts[1])
        else:
            done.append(function(value))
    return done[0]


@lru_cache(maxsize=256)
def _may_split(kind: type) -> bool:
    return issubclass(kind, tuple | list | dict | slice) or hasattr(kind, "__dataclass_fields__")


def leaves(root: Any) -> list[Any]:
    """In order. A container that is met again is skipped."""
    found, stack, seen = [], [root], set()
    while stack:
        value = stack.pop()
        kind = value.__class__
        if kind is tuple or kind is list:
            items = value
        elif _may_split(kind) and (parts := split_any(value)):
            items = parts[1]
        else:
            found.append(value)
            continue
        if id(value) not in seen:
            seen.add(id(value))
            stack += items[::-1]
    return found
