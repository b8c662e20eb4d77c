"""Remember the outcomes of probes across batches, for as long as the model stays as it was.

An outcome is found by the function, the types of its arguments and the circumstances. It is stale
once a module that took part has other flags, children or types of weights.
"""

import weakref
from collections.abc import Hashable, Iterable
from operator import attrgetter
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from treefold._ir.structure import Static, is_plain
from treefold._ops.arguments import Key
from treefold._ops.target import Target

_MAX_REMEMBERED = 20_000
_traits = attrgetter("shape", "dtype", "device")


class _Entry(NamedTuple):
    outcome: Any
    """An `Outcome`, or for code that is written for one example a `Form`."""
    objects: list[weakref.ref[Any]]
    """What the key names by id, which means nothing once they are gone."""
    modules: list[tuple[weakref.ref[nn.Module], Hashable]]


_remembered: dict[Hashable, _Entry] = {}


class Memory:
    """The place where one signature's outcome is remembered. It keeps no model or tensor alive."""

    def __init__(
        self,
        target: Target,
        arguments: Key,
        *circumstances: Hashable,
        store: dict[Hashable, Any] | None = None,
    ) -> None:
        self._store = _remembered if store is None else store
        self._objects: list[weakref.ref[Any]] = []
        self._lasting = True
        arguments = self._typed_key(arguments)
        # Torch's functions last, and not all of them can be referred to weakly.
        function = target if target.lifted else self._typed(target.function)
        self._key = (function, arguments, *circumstances)

    def recall(self) -> Any:
        entry = self._store.get(self._key) if self._lasting else None
        if entry is None or any(ref() is None for ref in entry.objects):
            return None
        same = all((m := ref()) is not None and _state(m) == state for ref, state in entry.modules)
        return entry.outcome if same else None

    def remember(self, outcome: Any, modules: Iterable[nn.Module] = ()) -> None:
        if len(self._store) >= _MAX_REMEMBERED:
            self._store.clear()
        if self._lasting:
            states = [(weakref.ref(module), _state(module)) for module in modules]
            self._store[self._key] = _Entry(outcome, self._objects, states)

    def _typed_key(self, key: Key) -> Hashable:
        if type(key) is tuple:
            return tuple(map(self._typed_key, key))
        typed: Hashable = self._typed(key.value) if type(key) is Static else key
        return typed

    def _typed(self, value: Any) -> Any:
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


def _state(module: nn.Module) -> Hashable:
    """What may change the types that a module gives."""
    tensors = [*module._parameters.values(), *module._buffers.values()]
    types = [_traits(x) for x in tensors if x is not None and not nn.parameter.is_lazy(x)]
    return module.training, *map(id, module._modules.values()), *types
