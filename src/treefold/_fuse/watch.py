"""Tell which program an operation is today, by watching its torch calls on two rows.

That one look per batch replaces guards per call: a changed flag, attribute or weight shows as
another call or another outside tensor.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treefold._engine.internals import inside_autograd_function

_PLAIN = int | float | str | EllipsisType | torch.dtype | torch.device | torch.memory_format | None
_ON_AUTOGRAD = frozenset(["backward", "grad", "register_hook", "retain_grad", "requires_grad_"])
Tree = dict[Hashable, Any]


class Unfusable(Exception):
    """Its message completes "cannot be fused, since ..."."""


class Unknown(BaseException):
    """Stops an operation before a call that was not seen before, and may change something."""


class Watch(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Tensor], known: Tree | None) -> None:
        """`known` is a tree of the sequences of calls to allow. None allows any."""
        super().__init__()
        self.calls: list[tuple[Hashable, ...]] = []
        self.weights: list[Tensor] = []
        """The tensors that it neither was given nor made, in order of first use."""
        self.before: list[tuple[Tensor, Tensor]] = []
        self.rest, self._inputs, self._tensors = known, inputs, list(inputs)
        self._numbers = {id(x): number for number, x in enumerate(inputs)}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if inside_autograd_function() or getattr(func, "__name__", "") in _ON_AUTOGRAD:
            raise Unfusable("it has a backward of its own, or works on autograd's graph")
        self.note(func, args, kwargs and tuple(kwargs.items()))
        result = func(*args, **kwargs or {})
        for x in result if isinstance(result, list | tuple) else [result]:
            if isinstance(x, Tensor):
                self._number(x)
        return result

    def made(self) -> list[weakref.ref[Tensor]]:
        given = {*map(id, self._inputs), *map(id, self.weights)}
        return [weakref.ref(x) for x in self._tensors if id(x) not in given]

    def note(self, func: Any, *arguments: Any) -> None:
        self.calls.append(call := (func, torch.is_grad_enabled(), self._describe(arguments)))
        if self.rest is not None:
            if call not in self.rest:
                raise Unknown
            self.rest = self.rest[call]

    def _number(self, x: Tensor) -> None:
        self._numbers.setdefault(id(x), len(self._tensors))
        self._tensors.append(x)  # kept, or another might take its id

    def _describe(self, x: Any) -> Hashable:
        if isinstance(x, Tensor):
            if (number := self._numbers.get(id(x))) is not None:
                return number
            if not x.is_cpu or x.layout != torch.strided:
                raise Unfusable("it uses a tensor that is sparse, or not on the CPU")
            self._number(x)
            self.weights.append(x)
            if self.rest is None and not x.requires_grad:
                self.before.append((x, x.clone()))
            return x.shape, x.stride(), x.dtype, x.requires_grad
        if isinstance(x, list | tuple):
            return type(x), *map(self._describe, x)
        if isinstance(x, slice):
            return slice, self._describe((x.start, x.stop, x.step))
        if isinstance(x, _PLAIN | torch.layout):
            return repr(x)
        if isinstance(x, dict) and not x:
            return None
        raise Unfusable(f"it passes torch a {type(x).__name__}")
