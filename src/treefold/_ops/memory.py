"""Remember what probes found across batches, by the function and the types of its arguments.

What is remembered must itself tell whether it still holds for the model as it is now.
"""

import weakref
from collections.abc import Hashable
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from treefold._ir.structure import Container, Static, Structure, is_plain
from treefold._ops.target import Target

_MAX_REMEMBERED, _MAX_PER_MODEL = 20_000, 2_000


class _Entry(NamedTuple):
    outcome: Any
    """A list of `Probed`, or for code that is written for one example its `Traces`."""
    objects: list[weakref.ref[Any]]
    """What the key names by id, which means nothing once they are gone."""


_remembered: dict[Hashable, _Entry] = {}


class Memory:
    """The place where one signature's outcome is remembered.

    That of a torch function is kept for the whole process. That of a marked one refers to the
    model, and so goes into a `store` of the model's own.
    """

    def __init__(
        self,
        target: Target,
        pattern: Structure,
        *circumstances: Hashable,
        store: dict[Hashable, Any] | None = None,
    ) -> None:
        self._store = _remembered if store is None else store
        self._objects: list[weakref.ref[Any]] = []
        self._lasting = True
        # Torch's functions last, and not all of them can be referred to weakly.
        function = target if target.is_torch_call else self._typed(target.function)
        self._key: Hashable = (function, self._typed_pattern(pattern), *circumstances)

    def recall(self) -> Any:
        entry = self._store.get(self._key) if self._lasting else None
        is_gone = entry is None or any(ref() is None for ref in entry.objects)
        return None if entry is None or is_gone else entry.outcome

    def remember(self, outcome: Any) -> None:
        if len(self._store) >= (_MAX_REMEMBERED if self._store is _remembered else _MAX_PER_MODEL):
            self._store.clear()
        if self._lasting:
            self._store[self._key] = _Entry(outcome, self._objects)

    def _typed_pattern(self, x: Structure) -> object:
        if isinstance(x, Container):
            return x.shell, *map(self._typed_pattern, x.items)
        return self._typed(x.value) if isinstance(x, Static) else x

    def _typed(self, value: object) -> object:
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
