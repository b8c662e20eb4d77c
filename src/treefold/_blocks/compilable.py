"""What compiling needs of a block, and what a block needs of the compiler."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, ClassVar, Protocol

import torch

from treefold._blocks.functions import BatchFunction
from treefold._blocks.inference import IOBase
from treefold._blocks.run import BlockOperation, Run
from treefold._blocks.types import ResultType

Closure = Callable[[Run, Any], Any]
"""A compiled block. Tensors are `Value`s, sequences lists, and endless ones `Endless`."""


class Builder(Protocol):
    """The model that a block is being compiled into."""

    floats: torch.dtype
    """What float32 has been converted to."""

    def closure(self, block: "Compilable") -> Closure: ...
    def later(self, block: "Compilable") -> list[Closure]: ...
    def operation(
        self, key: Hashable, title: str, function: BatchFunction, input_type: ResultType
    ) -> BlockOperation: ...


class Compilable(IOBase):
    _floats = torch.float32
    """What float32 means here, which `double` on a model of this block changes."""
    _wirings: ClassVar[int] = 0
    """Counts changes to compositions, which outdate compiled programs."""
    _children: list[Any]
    _program: Any
    """Its own, for when it is called or evaluated."""
    _branches = False
    """Whether it waits for a computed value."""

    def _prepare(self) -> None:
        """Raise if it is not wired completely."""

    def _resolve(self, batch_functions: dict[Any, Any]) -> None:
        """Find the types that take running the user's code."""

    def _compile(self, program: Builder) -> Closure:
        raise NotImplementedError

    def _metric(self) -> tuple[str, bool] | None:
        """The name of the metric that it adds to, and whether with labels."""
        return None

    def _named_weights(self) -> list[BatchFunction] | None:
        """What holds its weights before its input type is known. None if it needs that type."""
        return []


def walk(root: Compilable) -> Iterator[Compilable]:
    """Each block of a model once, depth first."""
    seen, stack = set(), [root]
    while stack:
        if (block := stack.pop()) not in seen:
            seen.add(block)
            yield block
            stack += reversed(block._children)
