"""Split one call's arguments into a spec, which groups calls, and the operands to stack."""

from collections.abc import Callable
from typing import Any

from treefold._autobatch.constants import NUMERIC
from treefold._autobatch.pending import Example, Pending, settle
from treefold._autobatch.spec import Spec, Whole
from treefold._autobatch.structure import split
from treefold._engine.signature import RowType


class Arguments:
    __slots__ = ("_constant", "example", "lengths", "operands")
    operands: list[Any]
    lengths: list[int]

    def __init__(self, constant: Callable[[Any], tuple[RowType, Any]]) -> None:
        """`constant` gives the type and operand of a number, array or real tensor."""
        self._constant = constant
        self.example: Example | None = None

    def of_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Spec:
        """The spec of `(kwargs, *args)`. It starts `operands` and `lengths` anew."""
        operands = self.operands = []
        self.lengths = []
        spec = [tuple, self.describe(dict(sorted(kwargs.items()))) if kwargs else _NO_KEYWORDS]
        for x in args:
            # The usual cases of `describe`, without the call.
            if type(x) is Pending and x.example is self.example:
                operands.append(x.value)
                spec.append(x.row_type)
            elif type(x) is int:
                row_type, operand = self._constant(x)
                operands.append(operand)
                spec.append(row_type)
            else:
                spec.append(self.describe(x))
        return tuple(spec)

    def describe(self, x: Any) -> Spec:
        kind = type(x)
        if kind is Pending:
            if x.example is self.example:
                self.operands.append(x.value)
                return x.row_type
            x = settle(x)
        elif kind is tuple:
            return tuple, *map(self.describe, x)
        if isinstance(x, NUMERIC):
            row_type, operand = self._constant(x)
            self.operands.append(operand)
            return row_type
        if kind is Whole:
            return x
        if isinstance(x, list):
            raise TypeError("an operation cannot take a list; pass a tuple, or use td.shared")
        if parts := split(x):
            return parts[0], *map(self.describe, parts[1])
        return Whole(x)


_NO_KEYWORDS = (dict,)
