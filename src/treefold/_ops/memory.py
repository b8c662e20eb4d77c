"""Remember what probes found across batches, by the function and the types of its arguments.

What is remembered must itself tell whether it still holds for the model as it is now.
"""

import weakref
from collections.abc import Hashable
from types import MethodType
from typing import Any, Generic, TypeVar

import numpy as np
from torch import Tensor

from treefold._ir.outline import Outline
from treefold._ir.structure import Container, Static, Structure, is_plain
from treefold._ops.target import Target

_MAX_REMEMBERED, _MAX_PER_MODEL = 20_000, 2_000

Known = TypeVar("Known")
Store = dict[Hashable, tuple[Any, list[weakref.ref[object]]]]
"""Maps a key to what is known, and to the objects that the key names by id and needs alive."""

_remembered: Store = {}


class Memory(Generic[Known]):
    """The place where what is known of one kind of call is remembered.

    For a torch function it is kept for the whole process. For a marked function it refers to the
    model, and so goes into a `store` of the model's own.
    """

    def __init__(
        self, target: Target, pattern: Structure, *details: Hashable, store: Store | None = None
    ) -> None:
        self._store = _remembered if store is None else store
        self._objects: list[weakref.ref[object]] = []
        self._lasting = True
        # Torch's functions last, and not all of them can be referred to weakly.
        function = target if target.is_torch_call else self._typed(target.function)
        self._key: Hashable = (function, self._typed_pattern(pattern), *details)

    def recall(self) -> Known | None:
        known, objects = self._store.get(self._key, (None, ())) if self._lasting else (None, ())
        return None if any(ref() is None for ref in objects) else known

    def remember(self, known: Known) -> None:
        if len(self._store) >= (_MAX_REMEMBERED if self._store is _remembered else _MAX_PER_MODEL):
            self._store.clear()
        if self._lasting:
            self._store[self._key] = known, self._objects

    def _typed_pattern(self, x: Structure) -> object:
        if isinstance(x, Container):
            return x.shell, *map(self._typed_pattern, x.items)
        return self._typed(x.value) if isinstance(x, Static) else x

    def _typed(self, value: object) -> object:
        """Return a key for a static argument, which keeps no model's object alive."""
        if type(value) is Outline:
            return value
        if is_plain(value):
            return type(value), repr(value)
        if isinstance(value, Tensor | np.ndarray):
            traits = [getattr(value, name, None) for name in ("requires_grad", "layout", "device")]
            return type(value), tuple(value.shape), value.dtype, *traits
        if isinstance(value, tuple):
            return type(value), *map(self._typed, value)
        if isinstance(value, MethodType):
            return self._typed(value.__self__), self._typed(value.__func__)
        try:
            self._objects.append(weakref.ref(value))
        except TypeError:
            self._lasting = False
        return id(value)


def forget_outcomes() -> None:
    _remembered.clear()
