"""The parts of a call, as a handler of torch calls or a wrapper of the user's code gets them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

T = TypeVar("T")
Operator: TypeAlias = "torch._ops.OpOverload[..., object]"
Func = Callable[..., Any]
Args = Sequence[Any]
Kwargs = dict[str, Any]
Block = AbstractContextManager[None]


def map_tensors(function: Callable[[Tensor], Tensor], arguments: T) -> T:
    return tree_map_only(Tensor, function, arguments)  # type: ignore[no-any-return]


def tensors_among(arguments: Any) -> list[Tensor]:
    """Return the tensors in a torch call's arguments or result, at any depth."""
    kind = type(arguments)
    if kind is tuple or kind is list or kind is dict:
        items = arguments.values() if kind is dict else arguments
        return [x for item in items if type(item) not in (int, float) for x in tensors_among(item)]
    return [arguments] if isinstance(arguments, Tensor) else []
