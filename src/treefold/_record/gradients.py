"""Autograd inside an example: hooks, new leaves, `autograd.grad`, and the user's `Function`s.

Only real tensors are in autograd's graph. So the example pauses, and the pending value is anchored:
it gets a real tensor of its own, which all the calls that use it then read.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from treefold._ir.containers import leaves, map_leaves
from treefold._ir.signature import RowType
from treefold._ir.values import materialise
from treefold._record.aliases import Aliases
from treefold._record.builder import TapeBuilder
from treefold._record.deferred import as_it_is, deferred, make_deferred_calls, resolved
from treefold._record.groups import point_at, record
from treefold._record.pending import Pending, tracked_anchor
from treefold._record.reading import Reader
from treefold._record.writes import Writes
from treefold._torch.applying import call_of, call_returning, newest_context, outermost_frame
from treefold._torch.internals import SET_DATA, without_function_modes
from treefold._torch.mode import TRAINING
from treefold._torch.staged import DATA, Staged, stage


class Gradients:
    def __init__(
        self, builder: TapeBuilder, reader: Reader, aliases: Aliases, writes: Writes
    ) -> None:
        self._builder, self._reader, self._aliases, self._writes = builder, reader, aliases, writes
        self.is_enabled = torch.is_grad_enabled()
        """Grad mode as the example last set it, which a `Function`'s forward hides."""
        self._application: _Application | None = None

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Make a torch call that works on autograd's graph."""
        name, x = function.__name__, args[0]
        make_deferred_calls(self._builder)
        if function is torch.autograd.grad:
            return self._grad(*args, **kwargs)
        if name == "backward":  # other examples share the graph
            inputs = kwargs.get("inputs") and self._all_anchored(leaves(kwargs["inputs"]))
            if not inputs:  # and the weights' `grad`, which this one may have just cleared
                self._reader.compute_alone([y for y in leaves(args) if isinstance(y, Pending)])
            args, kwargs = map_leaves(materialise, (args, kwargs))
            return function(*args, **kwargs | {"inputs": inputs or None, "retain_graph": True})
        if not isinstance(x, Pending):
            return function(*map_leaves(materialise, args), **kwargs)
        if function == SET_DATA:
            return self._set_data(x, args[1])
        makes_leaf = name == "requires_grad_" and [*args[1:], *kwargs.values(), True][0]
        if name in ("detach_", "requires_grad_") and not makes_leaf:
            point_at(x, record(Tensor.detach, x))
            return x
        if makes_leaf:
            tensor = materialise(x)
            with without_function_modes():
                leaf = None if tensor.requires_grad else tensor.detach().requires_grad_()
            if leaf is not None:
                self._anchor(x, leaf)
            elif "anchor" not in vars(x):  # in a loop this changes nothing, so it may not raise
                self._anchor_uses(x)
            return x
        tensor = self.anchored(x)
        with without_function_modes():
            return function(tensor, *map_leaves(materialise, args[1:]), **kwargs)

    def _set_data(self, x: Pending, numbers: Tensor) -> None:
        """It gets other memory, so its views stay as they were. It keeps its place in the graph."""
        if (anchor := tracked_anchor(x)) is not None:
            real = materialise(numbers)
            with without_function_modes():
                anchor.data = real
            return self._builder.become(x, anchor)
        if (numbers.shape, numbers.dtype) != (x.shape, x.dtype):
            vars(x)["reshaped"] = True
            return self._builder.become(x, record(Tensor.clone, record(Tensor.detach, numbers)))
        with torch.set_grad_enabled(self._reader.outside.mode.grad):
            new = record(Tensor.clone, x)
        with torch.no_grad():
            record(Tensor.copy_, new, numbers)
        point_at(x, new)

    def _anchor(self, x: Pending, tensor: Tensor) -> None:
        old = x.value
        self._builder.become(x, tensor)
        self._aliases.join(x.value, old)

    def _all_anchored(self, inputs: Sequence[Any]) -> list[Any]:
        """Earlier values first, since computing a later one runs their uses."""
        for x in sorted((x for x in inputs if type(x) is Pending), key=attrgetter("value")):
            self.anchored(x)
        return list(map(self.anchored, inputs))

    def anchored(self, x: Any) -> Any:
        """The tensor through which every use of a value sends its gradient."""
        if isinstance(x, Pending) and "anchor" not in vars(x) and not self._anchor_uses(x):
            raise RuntimeError(
                "a hook or a gradient is asked of a pending value whose uses have run already, for "
                "a read or another gradient. Call retain_grad() on it when it is made."
            )
        return materialise(x)

    def _anchor_uses(self, x: Pending) -> bool:
        """Anchor a value for its earlier uses too, unless one of those has run."""
        tensor, old = materialise(x), x.value
        with without_function_modes(), TRAINING.entered():  # a view loses its hooks to a write
            tensor = tensor.clone()
        self._anchor(x, tensor)
        if not (is_done := self._builder.tape.replace(old, x.value, self._reader.is_computed)):
            x.value = old
            del vars(x)["anchor"]
        return is_done

    def _grad(self, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> Any:
        inputs = self._all_anchored(inputs)
        self._reader.wait_for(
            [x for x in leaves((outputs, grad_outputs)) if isinstance(x, Pending)]
        )
        outputs, weights = map_leaves(materialise, (list(outputs), grad_outputs))
        weights = [weights] if isinstance(weights, Tensor) else weights or [None] * len(outputs)
        request = outputs, inputs, list(weights), options | {"retain_graph": True}
        return self._reader.together(_differentiate, request)

    def is_applying(self) -> bool:
        """Whether the `Function` whose forward is running was given pending values."""
        return self.is_enabled and (found := self._current()) is not None and found.is_pending

    def _current(self, given: Any = None) -> "_Application | None":
        frame = outermost_frame()
        if (token := frame or (None if given is None else newest_context())) is None:
            return None
        if self._application is None or self._application.token is not token:
            call = call_of(frame) if frame else call_returning(token, given)
            self._application = _Application(token, map_leaves(self._snapshot, call), self._reader)
        return self._application

    def _snapshot(self, x: Any) -> Any:
        if type(x) is Pending and tracked_anchor(x) is None:
            return as_it_is(self._builder, x)
        if type(x) in DATA and self._writes and (stand_in := self._writes.snapshot(x)) is not None:
            return stand_in
        with without_function_modes():
            if type(x) not in DATA or x.requires_grad:
                return x
            return stage(x.clone(), x.home) if type(x) is Staged else x.clone()

    def inside_function(self, run: Callable[[], Any], given: Any = None) -> Any:
        """Record a call from a `Function`'s forward, whose results may be the function's own.

        The function sees no input that needs a gradient, so it makes no node. It is applied again,
        to real tensors, when the example uses one of those results. `given` is the call's first
        argument.
        """
        if (application := self._current(given)) is None:
            raise RuntimeError(
                "this autograd.Function must be applied inside a td.batched operation"
            )

        def unapplied(x: Any) -> Any:
            if type(x) not in (Pending, *DATA):
                return x
            like = x.row_type.on(None) if type(x) is Pending else RowType.of(x)
            result = deferred(self._builder, like, lambda: application.result(x, like))
            vars(result)["meanwhile"] = x
            self._builder.undefer()  # most are only steps on the way, which nothing uses
            return result

        return map_leaves(unapplied, run())

    def close(self) -> None:
        self._application = None


class _Application:
    """A call of `Function.apply`, with its arguments as they were then."""

    def __init__(self, token: object, call: Any, reader: Reader) -> None:
        self.token, self._call, self._reader = token, call, reader
        self.is_pending = any(isinstance(x, Pending) for x in leaves(call))

    @cached_property
    def _results(self) -> list[Tensor]:
        function, args, kwargs = map_leaves(resolved, self._call)
        self._reader.wait_for([x for x in leaves((args, kwargs)) if isinstance(x, Pending)])
        args, kwargs = map_leaves(materialise, (args, kwargs))
        with self._reader.outside.entered(), torch.enable_grad():
            return [x for x in leaves(function.apply(*args, **kwargs)) if isinstance(x, Tensor)]

    def result(self, x: Tensor, like: RowType) -> Tensor:
        """The one that a value from inside the function stands for."""
        results = self._results
        with without_function_modes():
            found = [y for y in results if RowType.of(y) is like]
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
