"""Log the torch calls of an opaque operation, and replay them to tell what it does today.

A replay runs the operation's Python without arithmetic, in each batch in which what it reads may
have changed. Another flag, attribute or weight shows as another torch call or outside tensor.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from types import EllipsisType
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treefold._compile.errors import Unfusable
from treefold._torch.facts import facts
from treefold._torch.internals import GET_DATA, SET_DATA, inside_autograd_function
from treefold._torch.mode import current_mode

_T = TypeVar("_T")
_TORCH_OPTION = torch.dtype | torch.device | torch.memory_format | torch.layout
_PLAIN = int | float | str | np.number | EllipsisType | _TORCH_OPTION
_ASK_AGAIN = object()


class UnseenCall(BaseException):
    """Stops a replay before a call that is in no log, and that may change something."""


class _Made(NamedTuple):
    """A tensor in a call's result: its number, and a meta tensor of its shape and dtype."""

    number: int
    meta: Tensor


@dataclass(eq=False)
class CallTree:
    """The sequences of torch calls that an operation has made. Each leaf stands for a variant."""

    result: object = None
    """The result of the call that leads here."""
    next: dict[Hashable, "CallTree"] = field(default_factory=dict)


def require_loggable(func: object) -> None:
    """Refuse a torch call that does more than its ATen operators show."""
    if func in (GET_DATA, SET_DATA):
        raise Unfusable("it uses .data, which a trace does not see")
    if facts(func).reads or facts(func).exposes_memory:
        raise Unfusable("it reads a value")
    if inside_autograd_function() or facts(func).works_on_graph:
        raise Unfusable("it has a backward of its own, or works on autograd's graph")


def describe_weight(x: Tensor) -> Hashable:
    """Return all that compiled code assumes of a weight."""
    if not x.is_cpu or x.layout != torch.strided:
        raise Unfusable("it uses a tensor that is sparse, or not on the CPU")
    return x.shape, x.stride(), x.dtype, x.requires_grad


class _CallDescriber(TorchFunctionMode):
    """Numbers tensors as they appear, so that a call can be described without them."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.weights: list[Tensor] = []
        """The tensors that the operation neither was given nor made, in order of first use."""
        self._tensors = list(inputs)  # kept, or another might take an id
        self._numbers = {id(x): number for number, x in enumerate(inputs)}

    def _call(self, func: object, *arguments: object) -> tuple[Hashable, ...]:
        require_loggable(func)
        return func, current_mode(), self._describe(arguments)

    def _number(self, x: Tensor) -> int:
        if id(x) not in self._numbers:
            self._numbers[id(x)] = len(self._tensors)
            self._tensors.append(x)
        return self._numbers[id(x)]

    def _add_weight(self, x: Tensor) -> None:
        self._number(x)
        self.weights.append(x)

    def _describe(self, x: object) -> Hashable:
        if (number := self._numbers.get(id(x))) is not None:
            return number
        if x is None or isinstance(x, _PLAIN):
            return repr(x)
        if isinstance(x, list | tuple):
            return type(x), *map(self._describe, x)
        if isinstance(x, slice):
            return slice, self._describe((x.start, x.stop, x.step))
        if not isinstance(x, Tensor):
            raise Unfusable(f"it passes torch a {type(x).__name__}")
        self._add_weight(x)
        return describe_weight(x)


class CallLog(_CallDescriber):
    """Makes an operation's torch calls, and notes each with its result."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__(inputs)
        self.calls: list[tuple[Hashable, ...]] = []
        self.before: list[tuple[Tensor, Tensor]] = []
        """Each outside tensor that needs no gradient, with its values at the start."""
        self._inputs, self._results = len(inputs), list[object]()

    def __torch_function__(
        self, func: Any, _: object, args: Any = (), kwargs: Any = None
    ) -> object:
        self.calls.append(self._call(func, *args, *(kwargs or {}).items()))
        result = func(*args, **kwargs or {})
        # Switches must be thrown, and what a weight says of itself may change.
        on_rows = any(isinstance(x, Tensor) and not self._is_weight(x) for x in args)
        noted = _map(self._note, result, Tensor)
        self._results.append(_ASK_AGAIN if noted is result and not on_rows else noted)
        return result

    def finish(self, results: Sequence[Tensor]) -> None:
        self.calls.append(self._call(None, *results))
        self._results.append(None)

    def made(self) -> list[weakref.ref[Tensor]]:
        """Return a weak reference to each tensor that the operation made."""
        return [weakref.ref(x) for x in self._tensors[self._inputs :] if not self._is_weight(x)]

    def add_to(self, tree: CallTree) -> CallTree:
        """Add the calls to a tree, and return the leaf that they lead to."""
        for call, result in zip(self.calls, self._results, strict=True):
            tree = tree.next.setdefault(call, CallTree(result))
        return tree

    def _is_weight(self, x: Tensor) -> bool:
        return any(x is weight for weight in self.weights)

    def _add_weight(self, x: Tensor) -> None:
        super()._add_weight(x)
        if not x.requires_grad:
            self.before.append((x, x.clone()))

    def _note(self, x: Tensor) -> _Made:
        return _Made(self._number(x), torch.empty(x.shape, dtype=x.dtype, device="meta"))


class CallReplay(_CallDescriber):
    """Answers an operation's torch calls with what they gave before."""

    def __init__(self, inputs: Sequence[Tensor], known: CallTree) -> None:
        super().__init__(inputs)
        self.branch = known

    def __torch_function__(
        self, func: Any, _: object, args: Any = (), kwargs: Any = None
    ) -> object:
        self._follow(self._call(func, *args, *(kwargs or {}).items()))
        if self.branch.result is _ASK_AGAIN:
            return func(*args, **kwargs or {})
        return _map(self._tensor, self.branch.result, _Made)

    def finish(self, results: Sequence[Tensor]) -> None:
        self._follow(self._call(None, *results))

    def _follow(self, call: Hashable) -> None:
        if (branch := self.branch.next.get(call)) is None:
            raise UnseenCall
        self.branch = branch

    def _tensor(self, made: _Made) -> Tensor:
        if made.number == len(self._tensors):
            self._number(made.meta)
        return self._tensors[made.number]


def _map(function: Callable[[_T], object], result: object, kind: type[_T]) -> object:
    """Map the items of one kind in a torch call's result. Without any, it stays the same object."""
    if isinstance(result, kind):
        return function(result)
    if isinstance(result, list | tuple):
        items = [_map(function, x, kind) for x in result]
        if any(new is not old for new, old in zip(items, result, strict=True)):
            return type(result)(items)
    return result
