"""The table of rules, and what they use to work out shapes."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from treefold._torch.symbols import hint
from treefold._trace.graph import require

Apply = TypeVar("Apply", bound=Callable[..., Any])


class Rule(NamedTuple):
    apply: Callable[..., Any]
    """Takes the operator and all its arguments. `NotImplemented` leaves it to the next way."""
    symbolic: Collection[str]
    """The arguments that may be symbolic numbers. All others are pinned."""


RULES: dict[str, Rule] = {}


def rule(names: str, symbolic: str = "") -> Callable[[Apply], Apply]:
    """Make a function the rule for all overloads of these operators."""

    def register(apply: Apply) -> Apply:
        RULES.update(dict.fromkeys(names.split(), Rule(apply, symbolic.split())))
        return apply

    return register


def from_end(dim: int, rank: int) -> int:
    """A dimension as a negative number."""
    require(-rank <= dim < rank)
    return dim % rank - rank


def dims_of(x: Tensor, dims: int | Sequence[int] | None) -> list[int]:
    """Sorted and negative. None or an empty list is all of them."""
    dims = [dims] if isinstance(dims, int) else dims or range(x.dim())
    return sorted([from_end(dim, x.dim()) for dim in dims])


def replaced(shape: Sequence[Any], dims: int | Sequence[int], size: Any) -> list[Any]:
    result = list(shape)
    for dim in [dims] if isinstance(dims, int) else dims:
        result[dim] = size
    return result


def broadcast(*shapes: Sequence[Any]) -> list[Any]:
    result: list[Any] = []
    for shape in shapes:
        result[:0] = [1] * (len(shape) - len(result))
        for dim, size in enumerate(shape, -len(shape)):
            if type(result[dim]) is int and result[dim] == 1:
                result[dim] = size
            elif type(size) is int and size == 1:
                continue
            elif hint(result[dim]) == hint(size):
                require(result[dim] == size)
            elif hint(size) != 1:
                require(result[dim] == 1)
                result[dim] = size
            else:
                require(size == 1)
    return result


def require_equal(one: Sequence[Any], other: Sequence[Any]) -> None:
    require(len(one) == len(other) and all(x == y for x, y in zip(one, other, strict=True)))
