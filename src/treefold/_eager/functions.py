"""Apply an example's `autograd.Function`s, each once, so that they get the loop's gradients.

One that may become a node of autograd's graph is applied to real tensors, after a pause. Any other
is only its forward, whose calls are recorded as usual.
"""

import torch
from torch import Tensor
from torch.autograd import Function
from torch.overrides import TorchFunctionMode

from treefold._eager.changes import writes_in_place
from treefold._eager.deferred import make_deferred_calls
from treefold._eager.effects import Effects
from treefold._ir.containers import leaves, map_leaves
from treefold._ir.outcome import NeedsLoop
from treefold._ir.values import materialise
from treefold._ops.context import context
from treefold._record.pending import Pending, tracked_anchor
from treefold._torch.applying import Apply, apply_without_node, skip_if_unreached
from treefold._torch.calls import Args, Func, Kwargs, tensors_among
from treefold._torch.internals import GET_DATA, version, without_function_modes
from treefold._torch.mode import TRAINING


def unseen_function() -> NeedsLoop:
    return NeedsLoop(
        "an autograd.Function was applied in a way that treefold cannot see. Write "
        "TheFunction.apply(...) where it is used, or apply it inside a td.batched operation."
    )


def apply_function(
    effects: Effects, function: type[Function], apply: Apply, /, *args: object, **kwargs: object
) -> object:
    """Do what `function.apply` would in a loop. `apply` is torch's own."""
    builder, reader = effects.builder, effects.reader
    given = [effects.settled(x) for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    if not (torch.is_grad_enabled() and any(map(_may_need_gradient, given))):
        return apply_without_node(function, *args, **kwargs)
    make_deferred_calls(builder, joins=False)
    nested = [effects.settled(x) for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
    reader.wait_for([x for x in nested if isinstance(x, Pending)])
    real = _RealTensors(effects)
    args, kwargs = tuple(map(real.of, args)), {k: real.of(x) for k, x in kwargs.items()}
    with reader.outside.entered(), real:
        result = apply(*args, **kwargs)
    results = result if isinstance(result, tuple) else (result,)
    if stray := [x for x in results if isinstance(x, Pending)]:
        for x in stray:
            x._is_retired = True
        raise NeedsLoop(
            "an autograd.Function returns a pending value that is not one of its arguments. "
            "Pass it as one, or return a clone."
        )
    with without_function_modes():
        for node in {x.grad_fn for x in results if isinstance(x, Tensor)}:
            skip_if_unreached(node)
    builder.follow_anchors()
    return real.give_back(result)


class _RealTensors(TorchFunctionMode):
    """Gives a forward real tensors for the pending values that it reaches, by whatever way."""

    def __init__(self, effects: Effects) -> None:
        self._effects, self._changes = effects, effects.changes
        self._lent: dict[int, tuple[Pending, Tensor, Tensor, int]] = {}
        """By a pending value's id: itself, its numbers, the copy that is lent, and its version."""
        self._given: dict[int, Tensor] = {}  # by the id of a copy, what it stands for
        self._has_taken_data = False

    def __torch_function__(
        self, func: Func, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if any(self.of(x) is not x for x in tensors_among((args, kwargs))):
            args, kwargs = map_leaves(self.of, (args, kwargs))
        if func == GET_DATA:
            self._has_taken_data = True
            self._changes.note_data(args[0])
        elif writes_in_place(func, kwargs):
            self._changes.before_call(func, args, kwargs)
        return func(*args, **kwargs)

    def of(self, given: object) -> object:
        """Return the real tensor for a pending value or adopted tensor, and all else as it is."""
        if not isinstance(given, Tensor):
            return given
        if not context.recorder and self._effects.writes.is_view_of_adopted(given):
            raise NeedsLoop(
                "an autograd.Function uses a view of a tensor that pending values were written "
                "into. Pass the view as an argument."
            )
        x = self._effects.settled(given)
        if not isinstance(x, Pending):
            return x
        if (anchor := tracked_anchor(x)) is not None:
            return anchor
        if id(x) not in self._lent:
            numbers = materialise(x)
            with without_function_modes(), TRAINING.entered():
                copy = numbers.clone()
                self._lent[id(x)] = x, numbers, copy, version(copy)
            self._given[id(copy)] = given
        return self._lent[id(x)][2]

    def give_back(self, result: object) -> object:
        """Pass the forward's writes on to the pending values, and return its result."""
        for x, numbers, copy, before in self._lent.values():
            with without_function_modes():
                is_counted = version(copy) != before
                may_hide = copy.is_cpu or self._has_taken_data  # as NumPy and `.data` do
                is_hidden = not is_counted and may_hide and _differs(copy, numbers)
            if is_hidden:
                self._effects.aliases.note_data(x._value)
            if is_counted or is_hidden:
                with without_function_modes():
                    written = copy.clone()  # or the tape would keep the copy alive
                self._effects.take_numbers(x, written)
            self._effects.aliases.lend(x._value, copy)
        if type(result) is tuple:
            return tuple([self._given.get(id(x), x) for x in result])
        return self._given.get(id(result), result)


def _differs(x: Tensor, y: Tensor) -> bool:
    return not (torch.equal(x, y) or torch.allclose(x, y, rtol=0, atol=0, equal_nan=True))


def _may_need_gradient(x: Tensor) -> bool:
    if isinstance(x, Pending):
        return x.dtype.is_floating_point or x.dtype.is_complex
    with without_function_modes():
        return x.requires_grad
