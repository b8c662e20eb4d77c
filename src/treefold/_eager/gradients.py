"""Autograd inside an example: hooks, new leaves, `backward` and `autograd.grad`.

Only real tensors are in autograd's graph. So the example pauses, and the pending value is anchored:
it gets a real tensor of its own, which all the calls that use it then read.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from treefold._eager.deferred import make_deferred_calls
from treefold._eager.effects import Effects, pending_in
from treefold._eager.torch_recorder import TorchRecorder
from treefold._ir.containers import leaves, map_leaves
from treefold._ir.outcome import NeedsLoop
from treefold._ir.values import materialise
from treefold._record.pending import Pending, drop_anchor, tracked_anchor
from treefold._torch.calls import Args, Func, Kwargs
from treefold._torch.frames import users_line
from treefold._torch.internals import SET_DATA, without_function_modes
from treefold._torch.mode import TRAINING


class _Request(NamedTuple):
    """The arguments of one example's call of `autograd.grad`."""

    outputs: Sequence[Tensor]
    inputs: Sequence[Tensor]
    weights: Args
    options: Kwargs


class Gradients:
    def __init__(self, recorder: TorchRecorder, effects: Effects) -> None:
        self._recorder, self._builder, self._reader = recorder, recorder.builder, recorder.reader
        self._aliases, self._groups = recorder.aliases, recorder.groups
        self._tally = recorder.evaluator.executor.tally
        self._writes, self._saved = effects.writes, effects.saved

    def call(self, function: Func, args: Args, kwargs: Kwargs) -> object:
        """Make a torch call that works on autograd's graph."""
        name, x = function.__name__, args[0]
        make_deferred_calls(self._builder)
        if function is torch.autograd.grad:
            return self._grad(*args, **kwargs)
        if name == "backward":  # other examples share the graph
            inputs = kwargs.get("inputs") and self._all_anchored(leaves(kwargs["inputs"]))
            if not inputs:  # and the weights' `grad`, which this one may have just cleared
                self._reader.compute_alone(pending_in(args, {}))
            self._note_backward(x, kwargs)
            args, kwargs = map_leaves(materialise, (args, kwargs))
            self._tally.differentiated += self._tally.in_loop
            return function(*args, **kwargs | {"inputs": inputs or None, "retain_graph": True})
        if not isinstance(x, Pending):
            return function(*map_leaves(materialise, args), **kwargs)
        self._aliases.require_uncopied(x._value)
        if function == SET_DATA:
            self._set_data(x, args[1])
            return None
        if name == "detach_" and self._has_views(x):
            raise NeedsLoop(
                "detach_ is used on a pending value while a view shares its memory. Write "
                "x = x.detach() instead."
            )
        makes_leaf = name == "requires_grad_" and [*args[1:], *kwargs.values(), True][0]
        if name in ("detach_", "requires_grad_") and not makes_leaf:
            self._groups.point_at(x, self._recorder.emit(Tensor.detach, x))
            return x
        if makes_leaf:
            tensor = materialise(x)
            with without_function_modes():
                leaf = None if tensor.requires_grad else tensor.detach().requires_grad_()
            if leaf is not None:
                self._anchor(x, leaf)
            elif not x._anchor:  # in a loop this changes nothing, so it may not raise
                self._anchor_uses(x)
            return x
        tensor = self.anchored(x)
        with without_function_modes():
            return function(tensor, *map_leaves(materialise, args[1:]), **kwargs)

    def _has_views(self, x: Pending) -> bool:
        """Tell whether a value in use shares the memory of `x`, other than through `detach`."""
        places = [self._aliases.place(y._value, y.row_type) for y in self._writes.sharers(x) or ()]
        return not all(place and place.detached for place in places)

    def _note_backward(self, outputs: object, options: Kwargs) -> None:
        if not (options.get("retain_graph") or options.get("create_graph")):
            self._saved.note_backward(x._value for x in leaves(outputs) if type(x) is Pending)

    def _set_data(self, x: Pending, numbers: Tensor) -> None:
        """Record `x.data = numbers`. Its views, and its place in the graph, stay as they were."""
        emit = self._recorder.emit
        self._saved.require_unsaved([x._value])
        if (anchor := tracked_anchor(x)) is not None:
            real = materialise(numbers)
            with without_function_modes():
                anchor.data = real
            return self._builder.become(x, anchor)
        if (numbers.shape, numbers.dtype) != (x.shape, x.dtype):
            x._is_retired = True
            return self._builder.become(x, emit(Tensor.clone, emit(Tensor.detach, numbers)))
        with torch.set_grad_enabled(self._reader.outside.mode.grad):
            new = emit(Tensor.clone, x)
        with torch.no_grad():
            emit(Tensor.copy_, new, numbers)
        self._groups.point_at(x, new)

    def _anchor(self, x: Pending, tensor: Tensor) -> None:
        old = x._value
        self._builder.become(x, tensor)
        self._builder.note_successor(x._value, old)
        self._aliases.join(x._value, old)

    def _all_anchored(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Anchor several values, the earlier first, since computing a later one runs their uses."""
        for x in sorted((x for x in inputs if type(x) is Pending), key=attrgetter("_value")):
            self.anchored(x)
        return list(map(self.anchored, inputs))

    def anchored(self, x: Tensor) -> Tensor:
        """Return the real tensor through which every use of a value sends its gradient."""
        if isinstance(x, Pending) and not x._anchor and not self._anchor_uses(x):
            raise NeedsLoop(
                "a hook or a gradient is asked of a pending value whose uses have run already, for "
                "a read or another gradient. Call retain_grad() on it when it is made."
            )
        return materialise(x)  # type: ignore[no-any-return]

    def _anchor_uses(self, x: Pending) -> bool:
        """Anchor a value for its earlier uses too, unless one of those has run."""
        if x._value in self._builder.conflated:
            raise NeedsLoop(
                "a hook or a gradient is asked of a tensor that is indexed row by row, or of a row "
                "that was taken twice. Ask it of a clone, and use that."
            )
        tensor, old = materialise(x), x._value
        with without_function_modes(), TRAINING.entered():  # a view loses its hooks to a write
            tensor = tensor.clone()
        self._anchor(x, tensor)
        if not (is_done := self._builder.tape.replace(old, x._value, self._reader.is_computed)):
            x._value = old
            drop_anchor(x)
        return is_done

    def _grad(
        self, outputs: Args, inputs: Args, grad_outputs: object = None, **options: object
    ) -> object:
        # By shared weights, each pass would go through the steps of all the examples. And a second
        # derivative would enter the steps past the nodes that keep it out of dead calls.
        is_slow = self._recorder.shortcuts.has_many_examples and any(
            isinstance(x, nn.Parameter) for x in inputs
        )
        if is_slow or options.get("create_graph"):
            what = "by weights" if is_slow else "to differentiate again"
            cause = f"each takes a gradient {what}, in code that is not traced, at {users_line()}"
            self._reader.isolation.run_alone(cause)
        inputs = self._all_anchored(inputs)
        self._reader.wait_for(pending_in((outputs, grad_outputs), {}))
        self._note_backward(outputs, options)
        outputs, weights = map_leaves(materialise, (list(outputs), grad_outputs))
        weights = [weights] if isinstance(weights, Tensor) else weights or [None] * len(outputs)
        request = _Request(outputs, inputs, list(weights), options | {"retain_graph": True})
        return self._reader.together(self._differentiate, request)

    def _differentiate(self, requests: Sequence[_Request]) -> list[tuple[Tensor, ...]]:
        """Return each request's gradients, from one backward pass if each has inputs of its own."""
        inputs = [x for request in requests for x in request.inputs]
        options, count = requests[0].options, len(requests[0].inputs)
        alike = all(x.options == options and len(x.inputs) == count for x in requests)
        own = len({id(x) for x in inputs if not isinstance(x, nn.Parameter)}) == len(inputs)
        if len(requests) > 1 and not (alike and own and not options.get("is_grads_batched")):
            return [self._differentiate([request])[0] for request in requests]
        outputs = [x for request in requests for x in request.outputs]
        weights = [x for request in requests for x in request.weights]
        given = weights if any(x is not None for x in weights) else None
        self._tally.differentiated += self._tally.in_loop
        found = torch.autograd.grad(outputs, inputs, given, **options)
        return [found[start : start + count] for start in range(0, len(found), count)]


def only_if_reached(hook: Callable[[Tensor], Tensor | None]) -> Callable[..., Tensor | None]:
    """Wrap a hook to skip a gradient of None, which means that backward ignored its example."""
    return lambda gradient: None if gradient is None else hook(gradient)
