"""Take tuples, lists, namedtuples, dataclasses and dicts apart, and put them together again.

>>> shell, items = split({"h": 1, "c": 2})
>>> join(shell, [10 * x for x in items])
{'h': 10, 'c': 20}
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from treefold._ragged.ragged import Ragged


class Keyed(NamedTuple):
    """The shell of a dict or dataclass: its class and its keys."""

    container: type
    keys: tuple[Hashable, ...]


Shell = type | Keyed
"""A container without its items. For a tuple or list, that is just its class."""
Parts = tuple[Shell, Sequence[Any]]


def split(value: object) -> Parts | None:
    """Return the shell and items of a container of fixed length, or None for all else."""
    cls = type(value)
    if isinstance(value, tuple):
        return None if cls is torch.Size else (cls, value)
    if isinstance(value, dict):
        return Keyed(cls, tuple(value)), list(value.values())
    if hasattr(cls, "__dataclass_fields__") and not isinstance(value, Ragged | torch.nn.Module):
        names = tuple(field.name for field in dataclasses.fields(value))  # type: ignore[arg-type]
        return Keyed(cls, names), [getattr(value, name) for name in names]
    return None


def split_any(value: object) -> Parts | None:
    """Take a container apart as `split` does, and a list or a slice too."""
    if type(value) is slice:
        return slice, (value.start, value.stop, value.step)
    return (list, value) if isinstance(value, list) else split(value)


def columns(items: Sequence[Any]) -> Parts | None:
    """Return the shell of like containers and their items by place, or None for other values."""
    if not items or not (first := split(items[0])):
        return None
    if set(map(type, items)) == {tuple} and len(set(map(len, items))) == 1:
        return tuple, list(zip(*items, strict=True))
    shell, size = first[0], len(first[1])
    rows = []
    for item in items:
        if isinstance(item, dict) and isinstance(shell, Keyed) and item.keys() == set(shell.keys):
            rows.append([item[key] for key in shell.keys])
        elif (parts := split(item)) and parts[0] == shell and len(parts[1]) == size:
            rows.append(list(parts[1]))
        else:
            raise TypeError(f"the members of a list differ in form: {items[0]!r:.60}, {item!r:.60}")
    return shell, list(zip(*rows, strict=True))


def join(shell: Shell, items: Iterable[object]) -> Any:
    """Put items into a new container with this shell, which undoes `split`."""
    if not isinstance(shell, Keyed):
        return slice(*items) if shell is slice else getattr(shell, "_make", shell)(items)
    # Constructors are bypassed: they may check or convert fields that now hold a whole batch.
    result = shell.container.__new__(shell.container)  # type: ignore[call-overload]
    assign: Any = type(result).__setitem__ if isinstance(result, dict) else object.__setattr__
    for key, item in zip(shell.keys, items, strict=True):
        assign(result, key, item)
    return result


def map_leaves(function: Callable[[Any], object], root: object) -> Any:
    """Rebuild containers, lists too, around mapped leaves, without recursion."""
    done: list[object] = []
    rebuilt: dict[int, object] = {}
    unfinished: set[int] = set()
    stack: list[tuple[Any, Parts | None]] = [(root, None)]
    while stack:
        value, parts = stack.pop()
        if parts:
            start = len(done) - len(parts[1])
            new = join(parts[0], done[start:])
            if parts[0] is list and not type(value).__module__.startswith(("builtins", "treefold")):
                list.extend(new := list.__new__(type(value)), done[start:])
            if type(new) not in (tuple, list, dict):
                _copy_attributes(value, new)
            done[start:] = [rebuilt.setdefault(id(value), new)]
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


def _copy_attributes(old: object, new: object) -> None:
    """Give a rebuilt container what the old one had beside its items."""
    if isinstance(old, defaultdict):
        object.__setattr__(new, "default_factory", old.default_factory)
    for name, x in getattr(old, "__dict__", {}).items():
        vars(new).setdefault(name, x)


@lru_cache(maxsize=256)
def _may_split(cls: type) -> bool:
    return issubclass(cls, tuple | list | dict | slice) or hasattr(cls, "__dataclass_fields__")


def leaves(root: Any) -> list[Any]:
    """List what nested containers hold, in order. A container that is met again is skipped."""
    found, stack, seen = [], [root], set()
    while stack:
        value = stack.pop()
        cls = value.__class__
        if cls is tuple or cls is list:
            items = value
        elif _may_split(cls) and (parts := split_any(value)):
            items = parts[1]
        else:
            found.append(value)
            continue
        if id(value) not in seen:
            seen.add(id(value))
            stack += items[::-1]
    return found
