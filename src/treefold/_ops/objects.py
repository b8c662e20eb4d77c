"""Let traced code take objects, return them and change them.

It never sees the caller's own. It is given copies, built around its symbolic tensors and numbers.
What it returns and what it changes become a second outline, which is applied to each call's own.

>>> from types import SimpleNamespace
>>> state = SimpleNamespace(steps=3, log=[])
>>> def advance(state):
...     state.log.append(state.steps)
...     return state
>>> call = Flattener()((state,), {})
>>> after, *leaves = call_flattened(advance, (), call.outline, *call.leaves)
>>> state.log, leaves
([], [3])
>>> call.apply(after, leaves) is state, state.log
(True, [3])
"""

import weakref
from collections import Counter
from collections.abc import Container, Hashable, Iterable, Sequence
from functools import lru_cache
from itertools import chain
from operator import is_
from types import ModuleType, NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treefold._ir.outline import (
    CONSTANT,
    LEAF,
    OLD_LEAF,
    PART,
    SEALED,
    ClassLayout,
    Outline,
    OutlinePart,
    Reference,
    layout_of,
)
from treefold._ir.reason import Cause, Reason
from treefold._ir.structure import Static, is_plain
from treefold._ops.matchers import Matcher, matcher
from treefold._ops.seals import Seals
from treefold._state.effects import Refused
from treefold._torch.calls import Args, Func, Kwargs
from treefold._torch.symbols import SYMBOLIC
from treefold._tuning import thresholds

_MAX_SIZE, _MAX_DEPTH = 2048, 48
_MAX_OUTLINES = 8  # of one function, that may get matchers
_FLAGS = frozenset([NoneType, bool, torch.dtype, torch.device])
_FLAT = _FLAGS | {int, float, str, Static, type(...)}
_constant = lru_cache(maxsize=1024, typed=True)(lambda x: (CONSTANT, Static(x)))


def are_flat(items: Iterable[object], depth: int = _MAX_DEPTH) -> bool:
    """Tell whether arguments need no outline: tensors, numbers, options, modules and tuples."""
    for x in items:
        if (cls := type(x)) in _FLAT or issubclass(cls, Tensor | torch.nn.Module):
            continue
        if cls is not tuple or not (depth and are_flat(x, depth - 1)):  # type: ignore[arg-type]
            return False
    return True


class _Walk:
    """Describes objects. `shared` has the ids of those that belong to the model, not to a call."""

    def __init__(self, shared: Container[int]) -> None:
        self._shared, self._depth = shared, 0
        self._met: dict[int, Reference] = {}
        self._parts: list[OutlinePart | None] = []
        self.objects: list[object] = []
        self.leaves: list[object] = []

    def _reference(self, x: Any, name: Hashable = None) -> Reference:
        """Describe an object that has this name in its holder, with all that it holds."""
        cls: type = type(x)
        if cls in _FLAGS:
            return _constant(x)
        if cls is int or cls is float or issubclass(cls, SYMBOLIC):
            self.leaves.append(x)
            return LEAF, len(self.leaves) - 1
        if known := self._met.get(id(x)):
            return known
        is_whole: bool = cls is str or issubclass(cls, Tensor)
        layout = None if is_whole else layout_of(cls)
        if cls is weakref.ref and (x.__callback__ or id(x()) not in self._met):
            layout = None
        if layout is None or (id(x) in self._shared and cls is not tuple) or _is_fixed(x, layout):
            return self._whole(x, name)
        found = self._met[id(x)] = PART, len(self._parts)
        self.objects.append(x)
        self._parts.append(None)
        self._parts[found[1]] = self._part(x, layout)
        return found

    def _part(self, x: object, layout: ClassLayout) -> OutlinePart:
        cls, reference = type(x), self._reference
        if self._depth > _MAX_DEPTH or len(self._parts) + len(self.leaves) > _MAX_SIZE:
            raise Refused(Reason(Cause.ARGUMENT, f"takes or gives a very large {cls.__name__}"))
        self._depth += 1
        items, attributes = layout.contents(x)
        if issubclass(cls, dict):
            keys = [_constant(k) if type(k) in (str, int) else reference(k) for k in items[::2]]
            own = tuple(chain(*zip(keys, map(reference, items[1::2], keys), strict=True)))
        else:
            own = tuple(map(reference, items))
        part = OutlinePart(
            cls, own, tuple(attributes), tuple(map(reference, attributes.values(), attributes))
        )
        self._depth -= 1
        return part

    def _leaf(self, x: object, leaf: object) -> Reference:
        self.leaves.append(leaf)
        return self._met.setdefault(id(x), (LEAF, len(self.leaves) - 1))

    def _whole(self, x: object, name: Hashable) -> Reference:
        """Return a leaf, constant or sealed reference for an object that is not taken apart."""
        raise NotImplementedError


def _is_fixed(x: object, layout: ClassLayout) -> bool:
    """Tell whether an object is a member of an enumeration, or is its own `__dict__`."""
    if not layout.has_dictionary:
        return False
    return is_plain(x) or object.__getattribute__(x, "__dict__") is x


def identities(objects: Iterable[object]) -> list[int]:
    """Return the ids of some parts, and of their `__dict__`s, through which they may change too."""
    own = [x for x in objects if type(x) is not tuple]
    tables = [object.__getattribute__(x, "__dict__") for x in own if type(x).__dictoffset__]
    return list(map(id, own + tables))


class Flattened(NamedTuple):
    """One call's arguments, as an outline and leaves.

    Code and the model's own objects are leaves, which the calls of a step must share. Any other
    object that cannot be taken apart is sealed: calls may differ in it, and the code must leave it
    alone. So is a string inside an argument, until the code is seen to use one of that name.
    """

    outline: Outline
    objects: list[object]
    leaves: list[object]
    sealed: list[object]

    def meets(self, shared: Container[int]) -> bool:
        """Tell whether any object that was taken apart or sealed has one of these ids."""
        own = (x for x in (*self.objects, *self.sealed) if type(x) not in (tuple, str))
        return any(id(x) in shared for x in own)

    def apply(self, after: Outline, leaves: Sequence[object]) -> object:
        """Make the changes that the traced code made to its copies, and return its result."""
        return after.build(leaves, self.sealed, self.objects[:], self.leaves)


class Flattener:
    """Takes apart the arguments of one function. `shared` has the ids of the model's objects."""

    def __init__(self, shared: Container[int] = ()) -> None:
        self._shared, self.opened = shared, set[Hashable]()
        """The names under which arguments hold strings that the function uses."""
        self._matchers: list[tuple[Outline, Matcher]] = []
        self._walks = Counter[Outline]()

    def __call__(self, args: Args, kwargs: Kwargs) -> Flattened:
        given = tuple(kwargs), *args, *kwargs.values()
        for outline, match in self._matchers:
            if found := match(given, self._shared):
                return Flattened(outline, *found)
        flat = _Arguments(self._shared, self.opened).flattened(given)
        if len(self._walks) < _MAX_OUTLINES or flat.outline in self._walks:
            self._walks[flat.outline] += 1
            if self._walks[flat.outline] == thresholds.matcher_calls:
                self._matchers.append((flat.outline, matcher(flat.outline, flat.leaves)))
        return flat

    def open(self, names: Iterable[Hashable]) -> None:
        """Give the function its strings of these names from now on."""
        self.opened.update(names)
        self._matchers, self._walks = [], Counter()


class _Arguments(_Walk):
    def __init__(self, shared: Container[int], opened: Container[Hashable]) -> None:
        super().__init__(shared)
        self._opened, self._sealed = opened, list[tuple[object, Hashable]]()

    def flattened(self, given: Args) -> Flattened:
        """Describe the names of a call's keywords, followed by all of its arguments."""
        self._parts.append(None)
        self.objects.append(given)
        names, *values = given
        items = [_constant(x) if type(x) is str else self._reference(x) for x in values]
        self._parts[0] = OutlinePart(tuple, (_constant(names), *items), (), ())
        if len(set(held := identities(self.objects))) < len(held):
            raise Refused(Reason(Cause.ARGUMENT, "is given an object and its attributes apart"))
        outline = Outline((PART, 0), self._parts, [(type(x), y) for x, y in self._sealed])
        return Flattened(outline, self.objects, self.leaves, [x for x, _ in self._sealed])

    def _whole(self, x: object, name: Hashable) -> Reference:
        if isinstance(x, Tensor | Static):
            return self._leaf(x, x)
        if type(x) is str:
            if name in self._opened:
                return _constant(x)
            self._sealed.append((x, name))
            return SEALED, len(self._sealed) - 1
        if isinstance(x, type | slice) or (is_plain(x) and not isinstance(x, np.generic)):
            return CONSTANT, Static(x)
        if callable(x) or isinstance(x, ModuleType) or id(x) in self._shared:
            return self._leaf(x, Static(x))
        self._sealed.append((x, None))
        return self._met.setdefault(id(x), (SEALED, len(self._sealed) - 1))


class _Aftermath(_Walk):
    """Describes what traced code has returned, and has changed in the copies of its arguments."""

    def __init__(self, shared: Container[int], copies: Args, leaves: Args, seals: Args) -> None:
        super().__init__(shared)
        classes: list[type] = list(map(type, copies))
        layouts = filter(None, map(layout_of, classes))
        self._before = [(x, y, y.contents(x)) for x, y in zip(copies, layouts, strict=True)]
        self._parts += [None] * len(copies)
        for how, items in (PART, copies), (OLD_LEAF, leaves), (SEALED, seals):
            self._met |= {id(x): (how, place) for place, x in enumerate(items)}

    def outline(self, result: object) -> Outline:
        for place, (x, layout, (items, attributes)) in enumerate(self._before):
            now, named = layout.contents(x)
            is_same = len(now) == len(items) and list(named) == list(attributes)
            pairs = [*now, *named.values()], [*items, *attributes.values()]
            if not (is_same and all(map(is_, *pairs))):
                self._parts[place] = self._part(x, layout)
        return Outline(self._reference(result), self._parts)

    def _whole(self, x: object, name: Hashable) -> Reference:
        is_lasting = id(x) in self._shared or isinstance(x, type | torch.nn.Parameter)
        if is_lasting or (is_plain(x) and not isinstance(x, np.generic)):
            return CONSTANT, Static(x)
        if not isinstance(x, Tensor):
            raise Refused(Reason(Cause.OTHER, f"returns a {type(x).__name__}"))
        return self._leaf(x, x)


def call_flattened(
    function: Func, shared: Container[int], outline: Outline, /, *leaves: object
) -> tuple[Any, ...]:
    """Call a function on copies of its arguments. Return the outline after it, and its leaves."""
    seals, copies = Seals(outline.sealed), list[object]()
    names, *given = outline.build(leaves, seals.all, copies)
    walk, first = _Aftermath(shared, copies, leaves, seals.all), len(given) - len(names)
    with seals.watching():
        result = function(*given[:first], **dict(zip(names, given[first:], strict=True)))
    return walk.outline(result), *walk.leaves
