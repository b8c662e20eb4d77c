"""The table of rules, and the types that they share."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from treefold._ragged.jagged import Jagged
from treefold._trace.graph import Tracer, emit

Aten: TypeAlias = "torch._ops.OpOverload[..., Any]"  # what a rule gets
Single = Callable[..., Tensor]  # what its `run` gets: the function for one call
Results = Tensor | Sequence[Tensor]
Operand = Jagged | Tensor  # in a `run`: a tensor if all the calls share it
_Apply = TypeVar("_Apply", bound=Callable[..., object])

emit_one: Callable[..., Tracer] = emit
"""`emit`, typed for an operator that has a single result."""


class Rule(NamedTuple):
    apply: Callable[..., Any]
    """Takes the operator and its arguments, and returns its results or `NotImplemented`."""
    symbolic: Collection[str]
    """The arguments that may stay symbolic. All others are pinned to their values in the sample."""


RULES: dict[str, Rule] = {}


def rule(names: str, symbolic: str = "") -> Callable[[_Apply], _Apply]:
    """Make a function the rule for all overloads of these operators."""

    def register(apply: _Apply) -> _Apply:
        RULES.update(dict.fromkeys(names.split(), Rule(apply, symbolic.split())))
        return apply

    return register


def base_name(op: Aten) -> str:
    """Return an operator's name without its overload: `add` for `add.Tensor`."""
    return str(op.overloadpacket.__name__)
