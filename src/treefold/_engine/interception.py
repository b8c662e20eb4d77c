"""Show an operation's torch calls on its weights to `DeferredWeights`, at little cost to the rest.

A `TorchFunctionMode` finds the weights, closures included, but slows every torch call. So it
watches only a signature's first step. In later ones the weights that it found are given a subclass
that reports their use, and other calls run at full speed.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from treefold._engine.products import faster_products
from treefold._engine.signature import Batch, Signature
from treefold._engine.weights import DeferredWeights


class Interceptor(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.weights = DeferredWeights()
        self._found: dict[Signature, list[Any] | None] = {}  # None: keep to the mode

    def run(self, signature: Signature, batch: Batch) -> Sequence[Tensor]:
        if not signature.mode.grad:
            with faster_products(batch.rows):
                return signature.run(batch)
        weights = self._found.get(signature)
        if weights is None:
            self.weights.used.clear()
            with self:
                results = signature.run(batch)
            used = list(self.weights.used.values())
            if all(type(weight) is nn.Parameter for weight in used):
                self._found.setdefault(signature, used)
            return results

        outer, _running.weights = _running.weights, self.weights
        for weight in weights:
            weight.__class__ = _Reporting
        try:
            return signature.run(batch)
        finally:
            _running.weights = outer
            for weight in weights:
                if type(weight) is not _Reporting:
                    self._found[signature] = None
                weight.__class__ = nn.Parameter

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = self.weights.defer(func, args, kwargs) if types in ((), (Tensor,)) else None
        return func(*args, **kwargs or {}) if result is None else result


class _Running(threading.local):
    weights: DeferredWeights | None = None


_running = _Running()


class _Reporting(nn.Parameter):
    """Any use but a deferred one, by another thread too, makes it a plain parameter again."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        weights = _running.weights if {cls, Tensor}.issuperset(types) else None
        if weights and (result := weights.defer(func, args, kwargs)) is not None:
            return result
        for argument in (*args, *(kwargs or {}).values()):
            for x in argument if isinstance(argument, list | tuple) else [argument]:
                if type(x) is cls:
                    x.__class__ = nn.Parameter  # type: ignore[assignment]
        return func(*args, **kwargs or {})
