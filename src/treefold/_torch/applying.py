"""See the calls of `autograd.Function.apply`, which torch shows to no function mode.

By the time that a forward makes its first torch call, autograd has already decided which inputs
need gradients. So while any batch is recorded, `apply` goes through a handler. At all other times
torch is left as it is.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import BackwardCFunction, FunctionCtx, _SingleLevelFunction

from treefold._torch.patches import Patch

Apply = Callable[..., object]
Handler = Callable[[type[Function], Apply], Apply]

# Where `Function.apply` is written in Python, it ends by calling its base class. A handler there
# also sees calls through a name that was bound earlier, as in `swish = Swish.apply`.
_OWNER: Any = _SingleLevelFunction if hasattr(Function.apply, "__code__") else Function
_APPLY = next(vars(x)["apply"] for x in _OWNER.__mro__ if "apply" in vars(x))


class Interception(Patch):
    """A patch of `Function.apply` that calls what `handler(function, apply)` returns instead."""

    def __init__(self, handler: Handler) -> None:
        def apply(function: type[Function], /, *args: object, **kwargs: object) -> object:
            return handler(function, _APPLY.__get__(None, function))(*args, **kwargs)

        super().__init__(_OWNER, "apply", classmethod(apply))


def skip_if_unreached(node: object) -> None:
    """Leave out a function's backward when it is sent no gradient at all.

    Examples share their steps, so a backward pass visits the nodes of those whose results it
    ignores. Torch would run them on zeros, where a loop never comes to them.
    """
    if not isinstance(node, BackwardCFunction):
        return
    ref, count = weakref.ref(node), len(node.needs_input_grad)

    def choose(gradients: Sequence[Tensor | None]) -> None:
        for name in ("apply", "apply_boxed"):  # which autograd looks up on the node
            vars(ref()).pop(name, None)
            if all(x is None for x in gradients):
                vars(ref())[name] = lambda *_: (None,) * count

    node.register_prehook(choose)


class _ContextWithoutNode(FunctionCtx):
    dirty_tensors: tuple[Tensor, ...] = ()

    def __init__(self, args: Sequence[object]) -> None:
        self._args = args

    @cached_property
    def needs_input_grad(self) -> tuple[bool, ...]:
        return tuple(isinstance(x, Tensor) and x.requires_grad for x in self._args)


def apply_without_node(function: type[Function], /, *args: object, **kwargs: object) -> object:
    """Do what `apply` does when no gradient is wanted, with no C++ frame around the forward."""
    ctx = _ContextWithoutNode(args)

    def detached(x: object) -> object:
        is_dirty = any(x is y for y in ctx.dirty_tensors)
        return x.detach() if isinstance(x, Tensor) and not is_dirty else x

    with torch.no_grad():
        if function.setup_context == _SingleLevelFunction.setup_context:
            result = function.forward(ctx, *args, **kwargs)
        else:
            function.setup_context(ctx, args, result := function.forward(*args, **kwargs))
        return tuple(map(detached, result)) if type(result) is tuple else detached(result)
