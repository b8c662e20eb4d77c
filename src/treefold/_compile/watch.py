"""Tell which torch calls an operation makes today, by running its Python without arithmetic.

That one look per batch replaces guards per call: a changed flag, attribute or weight shows as
another torch call or another outside tensor.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treefold._torch.facts import facts
from treefold._torch.internals import GET_DATA, SET_DATA, inside_autograd_function
from treefold._torch.mode import current_mode

_PLAIN = (
    int,
    float,
    str,
    np.number,
    EllipsisType,
    torch.dtype,
    torch.device,
    torch.memory_format,
    torch.layout,
)
_ASK_AGAIN = object()
BY_COUNT = "what it does depends on the number of rows"
MIXES_ROWS = "it does not keep each row to itself"


class Unfusable(Exception):
    """Its message completes "cannot be fused, since ..."."""


class Unknown(BaseException):
    """Stops an operation before a call that was not seen before, and may change something."""


class _Made(NamedTuple):
    """A tensor in a call's result: its number, and one of the same type that takes no memory."""

    number: int
    stand_in: Tensor


@dataclass
class Branch:
    """The sequences of torch calls that an operation has made, as a tree."""

    result: Any = None
    """That of the call that leads here."""
    next: dict[Hashable, "Branch"] = field(default_factory=dict)
    compiled: Any = None


class _Observer(TorchFunctionMode):
    """Numbers tensors as they appear, so that a call can be described without them."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.weights: list[Tensor] = []
        """The tensors that it neither was given nor made, in order of first use."""
        self._tensors = list(inputs)  # kept, or another might take an id
        self._numbers = {id(x): number for number, x in enumerate(inputs)}

    def _call(self, func: Any, args: Any, kwargs: Any) -> tuple[Hashable, ...]:
        if func in (GET_DATA, SET_DATA):
            raise Unfusable("it uses .data, which a trace does not see")
        if facts(func).reads or facts(func).exposes_memory:
            raise Unfusable("it reads a value")
        if inside_autograd_function() or facts(func).works_on_graph:
            raise Unfusable("it has a backward of its own, or works on autograd's graph")
        return func, current_mode(), self._describe((*args, *kwargs.items()))

    def _number(self, x: Tensor) -> int:
        if id(x) not in self._numbers:
            self._numbers[id(x)] = len(self._tensors)
            self._tensors.append(x)
        return self._numbers[id(x)]

    def _add_weight(self, x: Tensor) -> None:
        self._number(x)
        self.weights.append(x)

    def _describe(self, x: Any) -> Hashable:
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
        if not x.is_cpu or x.layout != torch.strided:
            raise Unfusable("it uses a tensor that is sparse, or not on the CPU")
        self._add_weight(x)
        return x.shape, x.stride(), x.dtype, x.requires_grad


class Watch(_Observer):
    """Makes an operation's torch calls, and notes them."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__(inputs)
        self.calls: list[tuple[Hashable, ...]] = []
        self.before: list[tuple[Tensor, Tensor]] = []
        """The buffers that it used, each with its values at the start."""
        self.outcome: list[Tensor] = []
        self._inputs, self._results = len(inputs), list[Any]()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.calls.append(self._call(func, args, kwargs or {}))
        result = func(*args, **kwargs or {})
        # Switches must be thrown, and what a weight says of itself may change.
        on_rows = any(isinstance(x, Tensor) and not self._is_weight(x) for x in args)
        noted = _map(self._note, result, Tensor)
        self._results.append(_ASK_AGAIN if noted is result and not on_rows else noted)
        return result

    def finish(self, results: Sequence[Tensor]) -> None:
        self.calls.append(self._call(None, results, {}))
        self.outcome = [x.detach().clone() for x in results]
        self._results.append(None)

    def made(self) -> list[weakref.ref[Tensor]]:
        return [weakref.ref(x) for x in self._tensors[self._inputs :] if not self._is_weight(x)]

    def add_to(self, tree: Branch) -> Branch:
        for call, result in zip(self.calls, self._results, strict=True):
            tree = tree.next.setdefault(call, Branch(result))
        return tree

    def _is_weight(self, x: Tensor) -> bool:
        return any(x is weight for weight in self.weights)

    def _add_weight(self, x: Tensor) -> None:
        super()._add_weight(x)
        if not x.requires_grad:
            self.before.append((x, x.clone()))

    def _note(self, x: Tensor) -> _Made:
        return _Made(self._number(x), torch.empty(x.shape, dtype=x.dtype, device="meta"))


class Replay(_Observer):
    """Answers an operation's torch calls with what they gave before."""

    def __init__(self, inputs: Sequence[Tensor], known: Branch) -> None:
        super().__init__(inputs)
        self.branch = known

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self._follow(self._call(func, args, kwargs or {}))
        if self.branch.result is _ASK_AGAIN:
            return func(*args, **kwargs or {})
        return _map(self._tensor, self.branch.result, _Made)

    def finish(self, results: Sequence[Tensor]) -> None:
        self._follow(self._call(None, results, {}))

    def _follow(self, call: Hashable) -> None:
        if (branch := self.branch.next.get(call)) is None:
            raise Unknown
        self.branch = branch

    def _tensor(self, made: _Made) -> Tensor:
        if made.number == len(self._tensors):
            self._number(made.stand_in)
        return self._tensors[made.number]


def _map(function: Callable[[Any], Any], result: Any, kind: type) -> Any:
    """Map the items of one kind in a torch call's result. Without any, it stays the same object."""
    if isinstance(result, kind):
        return function(result)
    if isinstance(result, list | tuple):
        items = [_map(function, x, kind) for x in result]
        if any(new is not old for new, old in zip(items, result, strict=True)):
            return type(result)(items)
    return result
