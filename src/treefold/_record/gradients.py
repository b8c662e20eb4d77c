"""Autograd inside an example: hooks, new leaves, `autograd.grad`, and the user's `Function`s.

Only real tensors are in autograd's graph. So the example pauses, and the pending value is anchored:
it gets a real tensor of its own, which all the calls that use it then read.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from treefold._ir.containers import leaves, map_leaves
from treefold._ir.signature import RowType
from treefold._ir.values import materialise
from treefold._record.builder import TapeBuilder
from treefold._record.deferred import deferred, resolved
from treefold._record.groups import point_at, record
from treefold._record.pending import Pending
from treefold._record.reading import Reader
from treefold._torch.internals import SET_DATA, without_function_modes

_APPLY = torch.autograd.Function.apply.__func__.__code__  # type: ignore[attr-defined]


class Gradients:
    def __init__(self, builder: TapeBuilder, reader: Reader) -> None:
        self._builder, self._reader = builder, reader
        self._application: _Application | None = None

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Make a torch call that works on autograd's graph."""
        name, x = function.__name__, args[0]
        if function is torch.autograd.grad:
            return self._grad(*args, **kwargs)
        if name == "backward":  # other examples share the graph
            inputs = kwargs.get("inputs") and map_leaves(self._anchored, kwargs["inputs"])
            args, kwargs = map_leaves(materialise, (args, kwargs))
            return function(*args, **kwargs | {"inputs": inputs or None, "retain_graph": True})
        if not isinstance(x, Pending):
            return function(*map_leaves(materialise, args), **kwargs)
        if function == SET_DATA:
            with torch.no_grad():
                record(Tensor.copy_, x, args[1])
            return None
        makes_leaf = name == "requires_grad_" and [*args[1:], *kwargs.values(), True][0]
        if name in ("detach_", "requires_grad_") and not makes_leaf:
            point_at(x, record(Tensor.detach, x))
            return x
        if makes_leaf:
            tensor = materialise(x)
            with without_function_modes():
                tensor = tensor if tensor.requires_grad else tensor.detach().requires_grad_()
            self._builder.become(x, tensor)
            return x
        tensor = self._anchored(x)
        with without_function_modes():
            return function(tensor, *map_leaves(materialise, args[1:]), **kwargs)

    def _anchored(self, x: Any) -> Any:
        """The tensor through which every use of a value sends its gradient."""
        if not isinstance(x, Pending) or "anchor" in vars(x):
            return materialise(x)
        tensor, old = materialise(x), x.value
        self._builder.become(x, tensor)
        if not self._builder.tape.replace(old, x.value, self._reader.is_computed):
            raise RuntimeError(
                "a hook or a gradient is asked of a pending value whose uses have run already, for "
                "the sake of a read. Ask before the read, or call retain_grad() when it is made."
            )
        return tensor

    def _grad(self, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> Any:
        inputs = list(map(self._anchored, inputs))
        self._reader.wait_for(
            [x for x in leaves((outputs, grad_outputs)) if isinstance(x, Pending)]
        )
        outputs, weights = map_leaves(materialise, (list(outputs), grad_outputs))
        weights = [weights] if isinstance(weights, Tensor) else weights or [None] * len(outputs)
        request = outputs, inputs, list(weights), options | {"retain_graph": True}
        return self._reader.together(_differentiate, request)

    def inside_function(self, run: Callable[[], Any]) -> Any:
        """Record a call from a `Function`'s forward, whose results may be the function's own.

        The function sees no input that needs a gradient, so it makes no node. It is applied again,
        to real tensors, when the example uses one of those results.
        """
        frame: FrameType | None = sys._getframe()
        outermost = None
        while frame:
            outermost, frame = frame if frame.f_code is _APPLY else outermost, frame.f_back
        if outermost is None:
            raise RuntimeError(
                "this autograd.Function must be applied inside a td.batched operation"
            )
        if self._application is None or self._application.frame is not outermost:
            self._application = _Application(outermost, self._reader)
        application = self._application

        def unapplied(x: Any) -> Any:
            if type(x) is not Pending:
                return x
            result = deferred(self._builder, x.row_type, lambda: application.result(x))
            vars(result)["meanwhile"] = x
            self._builder.undefer()  # most are only steps on the way, which nothing uses
            return result

        return map_leaves(unapplied, run())

    def close(self) -> None:
        self._application = None


class _Application:
    def __init__(self, frame: FrameType, reader: Reader) -> None:
        names, self.frame, self._reader = frame.f_locals, frame, reader
        self._call, self._grad = (names["cls"], names["args"], names["kwargs"]), None

    @cached_property
    def _results(self) -> list[Tensor]:
        function, args, kwargs = map_leaves(resolved, self._call)
        self._reader.wait_for([x for x in leaves((args, kwargs)) if isinstance(x, Pending)])
        args, kwargs = map_leaves(materialise, (args, kwargs))
        with self._reader.outside.entered(), torch.enable_grad():
            return [x for x in leaves(function.apply(*args, **kwargs)) if isinstance(x, Tensor)]

    def result(self, x: Pending) -> Tensor:
        """The one that a value from inside the function stands for."""
        results = self._results
        with without_function_modes():
            found = [y for y in results if RowType.of(y) is x.row_type]
        if len(found) > 1:
            numbers = materialise(x)
            with without_function_modes():
                found = [y for y in found if torch.allclose(y, numbers, equal_nan=True)]
        if len(found) != 1:
            raise RuntimeError(
                "the results of an autograd.Function on pending values cannot be told apart. Apply "
                "it inside a td.batched operation."
            )
        return found[0]


def _differentiate(requests: Sequence[Any]) -> list[Any]:
    """Examples that ask about tensors of their own share one backward pass."""
    inputs = [x for request in requests for x in request[1]]
    options, count = requests[0][3], len(requests[0][1])
    alike = all(request[3] == options and len(request[1]) == count for request in requests)
    own = len(set(map(id, inputs))) == len(inputs) and not any(
        isinstance(x, nn.Parameter) for x in inputs
    )
    if len(requests) > 1 and not (alike and own and not options.get("is_grads_batched")):
        return [_differentiate([request])[0] for request in requests]
    outputs, weights = ([x for request in requests for x in request[place]] for place in (0, 2))
    given = weights if any(x is not None for x in weights) else None
    found = torch.autograd.grad(outputs, inputs, given, **options)
    return [found[start : start + count] for start in range(0, len(found), count)]
