"""Sizes as symbols: each has the value that it had in one sample, and a formula for any other.

They are torch's own `SymInt`, `SymFloat` and `SymBool`, so shapes and torch's arguments take them.
A decision on one follows the sample, and leaves a guard that other sizes must pass. Formulas are
evaluated by Python, so integers never wrap, and a call whose arithmetic raises fails a guard.

>>> symbols = Symbols()
>>> n = symbols.input(5)
>>> bool(n > 2)
True
>>> evaluate = symbols.compile([n * n - 1], guarded=True)
>>> evaluate(3), evaluate(2)
((8,), None)
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partialmethod
from typing import Any, NamedTuple

import torch
import torch.fx.experimental.sym_node  # which gives the symbolic classes their operators

from treefold._torch.frames import is_library, users_line

SYMBOLIC: tuple[Any, ...] = (torch.SymInt, torch.SymFloat, torch.SymBool)
Symbol = torch.SymInt | torch.SymFloat | torch.SymBool
NUMBER_ERRORS = (ArithmeticError, ValueError, TypeError)

_INFIX = {"add": "+", "sub": "-", "mul": "*", "mod": "%", "eq": "==", "ne": "!=", "lt": "<"}
_INFIX |= {"le": "<=", "gt": ">", "ge": ">=", "sym_and": "&", "sym_or": "|"}
_INFIX |= {"xor": "^", "lshift": "<<", "rshift": ">>"}
_INFIX |= dict.fromkeys(["floordiv", "int_floordiv"], "//")
_INFIX |= dict.fromkeys(["truediv", "int_truediv", "float_truediv"], "/")
_INFIX |= dict.fromkeys(["pow", "float_pow", "pow_by_natural"], "**")
_FORMULAS = {name: f"{{}} {sign} {{}}" for name, sign in _INFIX.items()}
_FORMULAS |= {"neg": "-{}", "pos": "+{}", "abs": "abs({})", "sym_not": "{} ^ True"}
_FORMULAS |= {"invert": "~{}", "sym_float": "float({})", "sym_sqrt": "sqrt({})"}
_FORMULAS |= {"sym_min": "min({}, {})", "sym_max": "max({}, {})"}
_FORMULAS |= {name: f"{name}({{}})" for name in ("floor", "ceil", "trunc")}
_MATH = {name: getattr(math, name) for name in ("floor", "ceil", "trunc", "sqrt", "inf", "nan")}
_EVALUATE = {
    name: eval(f"lambda a, b=None: {x.format('a', 'b')}", dict(_MATH))
    for name, x in _FORMULAS.items()
}
_DIVISIONS = ("mod", "floordiv", "int_floordiv")
# On integers, these never raise and always give the same type.
_TOTAL = {"add", "sub", "mul", "neg", "pos", "abs", "eq", "ne", "lt", "le", "gt", "ge"}
_TOTAL |= {"sym_and", "sym_or", "sym_not", "sym_min", "sym_max"}


class Pin(NamedTuple):
    """A guard that a tensor's size is just what it was in the sample."""

    size: Symbol
    value: float
    reason: str
    line: str


class Symbols:
    """The formulas and guards of one trace."""

    def __init__(self) -> None:
        self.pins: list[Pin] = []
        self._reasons = ["uses a size as a Python number"]
        self._is_guarding = True
        self._inputs: list[str] = []
        self._formulas: dict[str, SymNode] = {}
        self._guards: dict[str, SymNode] = {}

    def input(self, value: float, is_size: bool = True) -> Symbol:
        """Return a new symbol: a tensor's size if `is_size`, and else a number that is given."""
        self._inputs.append(f"x{len(self._inputs)}")
        return _wrap(SymNode(self, self._inputs[-1], value, is_size))

    def add_unused(self, place: int, count: int) -> None:
        """Let the functions that are compiled from now on take further inputs at this place."""
        self._inputs[place:place] = [f"unused{i}" for i in range(count)]

    def compile(self, wanted: Sequence[Symbol | float], guarded: bool) -> Callable[..., Any]:
        """Return a function from the inputs' values to a tuple of the wanted values.

        If `guarded`, a failed guard makes it return None, or raise one of `NUMBER_ERRORS`.
        """
        nodes = [x.node for x in wanted if isinstance(x, SYMBOLIC)]
        lines: dict[str, None] = {}

        def define(node: SymNode) -> None:
            if node.operands and (line := f"{node.name} = {node.formula}") not in lines:
                for operand in node.operands:
                    define(operand)
                lines[line] = None

        for condition, node in self._guards.items() if guarded else ():
            define(node)
            lines[f"if not ({condition}): return None"] = None
        for node in nodes:
            define(node)
        results = "".join(f"{x.node.name if isinstance(x, SYMBOLIC) else x}, " for x in wanted)
        body = "\n ".join([*lines, f"return ({results})"])
        return _function(", ".join(self._inputs), body)

    def places(self, wanted: Sequence[Symbol]) -> list[int] | None:
        """Return each symbol's place among the inputs, or None if any is a formula."""
        names = list(map(name_of, wanted))
        return list(map(self._inputs.index, names)) if {*names} <= {*self._inputs} else None

    @contextmanager
    def pinning(self, reason: str) -> Iterator[None]:
        """Run a block in which any size that gets pinned is blamed on this reason."""
        self._reasons.append(reason)
        try:
            yield
        finally:
            self._reasons.pop()

    @contextmanager
    def unguarded(self) -> Iterator[None]:
        """Run a block whose decisions follow the sample and leave no guard."""
        self._is_guarding = False
        try:
            yield
        finally:
            self._is_guarding = True

    def close(self) -> None:
        """Drop the formulas, which form a reference cycle with this object."""
        self.pins, self._formulas, self._guards = [], {}, {}

    def _apply(self, method: str, *operands: "SymNode") -> "SymNode":
        operands = tuple([x.simplest() for x in operands])
        formula = _FORMULAS[method].format(*[x.name for x in operands])
        if formula in self._formulas:
            return self._formulas[formula].simplest()
        try:
            value = _EVALUATE[method](*[x.hint for x in operands])
        except NUMBER_ERRORS:  # the code may catch it, and go on in a way that suits only these
            for x in operands:
                x.guard()
            raise
        first, last = operands[0], operands[-1]
        compares_itself = first is last and type(value) is bool and first.is_int()
        if compares_itself or all(x.is_literal for x in operands):
            return first.literal(value)
        for x, other in (first, last), (last, first):
            neutral = {"add": 0, "mul": 1}.get(method)
            if other.is_literal and other.hint == neutral and x.is_int() and other.is_int():
                return x
        node = SymNode(self, f"v{len(self._formulas)}", value, any(x.is_size for x in operands))
        node.method, node.formula, node.operands = method, formula, operands
        is_total = method in _TOTAL or (method in _DIVISIONS and last.is_literal)
        if not is_total or any(x.is_float() for x in operands):
            # This also makes each call evaluate it, even if its value is never used.
            self._guards[f"type({node.name}) is {type(value).__name__}"] = node
        return self._formulas.setdefault(formula, node)

    def _guard(self, node: "SymNode") -> float:
        if (node := node.simplest()).is_literal or not self._is_guarding:
            return node.hint
        self._guards[f"{node.name} == {node.hint!r}"] = node
        is_number = node.is_int() or node.is_float()
        if node.is_size and is_number and node.hint not in (0, 1):  # these are special
            self.pins.append(Pin(_wrap(node), node.hint, self._reasons[-1], users_line()))
        node.equal = node.literal(node.hint)
        if node.method == ("eq" if node.hint else "ne"):  # later formulas need only one of them
            kept, dropped = sorted([x.simplest() for x in node.operands], key=_complexity)
            if kept is not dropped and not dropped.is_literal and kept.is_int() == dropped.is_int():
                dropped.equal = kept
        return node.hint


class SymNode:
    """What a symbolic number holds. Torch calls these methods, from Python and from C++."""

    method = formula = ""
    operands: tuple["SymNode", ...] = ()
    equal: "SymNode | None" = None
    is_literal = False

    def __init__(self, symbols: Symbols, name: str, hint: float, is_size: bool) -> None:
        self.symbols, self.name, self.hint, self.is_size = symbols, name, hint, is_size

    def literal(self, value: float) -> "SymNode":
        node = SymNode(self.symbols, f"({value!r})", value, False)
        node.is_literal = True
        return node

    def simplest(self) -> "SymNode":
        return self.equal.simplest() if self.equal else self

    def guard(self, *_: object) -> float:
        return self.symbols._guard(self)

    def is_int(self) -> bool:
        return type(self.hint) is int

    def is_float(self) -> bool:
        return type(self.hint) is float

    def is_bool(self) -> bool:
        return type(self.hint) is bool

    def is_constant(self) -> bool:
        """Admit only booleans: torch would make others plain, and its division then fails."""
        return self.is_bool() and self.simplest().is_literal

    def maybe_as_int(self) -> float | None:
        return self.hint if self.simplest().is_literal else None

    def statically_known_true(self, *_: object) -> bool:
        return self.is_constant() and bool(self.hint)

    def _true(self, *_: object) -> "SymNode":
        return self.literal(True)

    def _false(self, *_: object) -> "SymNode":
        return self.literal(False)

    def _apply(self, method: str, *others: "SymNode") -> "SymNode":
        return self.symbols._apply(method, self, *others)

    def has_hint(self) -> bool:
        return True

    def is_nested_int(self) -> bool:
        return False

    def __repr__(self) -> str:
        """Pin the value for the user's code, which may use the text. Torch only makes messages."""
        return repr(self.hint if is_library(sys._getframe(2)) else self.guard())

    def round(self, digits: int | None = None) -> "SymNode":
        return self.literal(round(self.guard(), digits))

    wrap_int = wrap_float = wrap_bool = literal
    guard_int = guard_float = guard_bool = int_ = bool_ = expect_true = guard
    guard_or_false = guard_or_true = guard_size_oblivious = guard
    is_contiguous = is_non_overlapping_and_dense = _true
    is_channels_last_contiguous_2d = is_channels_last_contiguous_3d = _false
    is_channels_last_strides_2d = is_channels_last_strides_3d = _false
    clone, _graph_repr = simplest, __repr__


@lru_cache(maxsize=1024)  # since many traces have the same guards
def _function(parameters: str, body: str) -> Callable[..., object]:
    names = dict(_MATH)
    exec(f"def evaluate({parameters}):\n {body}", names)
    return names.pop("evaluate")  # type: ignore[no-any-return]


SymNode.str = SymNode.__repr__  # type: ignore[attr-defined]
for _method in _FORMULAS:
    setattr(SymNode, _method, partialmethod(SymNode._apply, _method))
SymNode.and_, SymNode.or_ = SymNode.sym_and, SymNode.sym_or  # type: ignore[attr-defined]


def _complexity(node: SymNode) -> tuple[bool, bool, str]:
    return not node.is_literal, bool(node.operands), node.name


def _wrap(node: SymNode) -> Symbol:
    return SYMBOLIC[(int, float, bool).index(type(node.hint))](node)  # type: ignore[no-any-return]


def hint(x: object) -> Any:
    """Return a symbol's value in the sample, without a guard. Other values pass unchanged."""
    return x.node.hint if isinstance(x, SYMBOLIC) else x


def pinned(x: object) -> Any:
    """Return a symbol's value in the sample, and guard that every call has that value."""
    return x.node.guard() if isinstance(x, SYMBOLIC) else x


def simplified(x: object) -> Any:
    """Return a plain number if the guards fix the symbol, or else the simplest equal symbol."""
    if not isinstance(x, SYMBOLIC):
        return x
    node = x.node.simplest()
    return node.hint if node.is_literal else _wrap(node)


def name_of(x: Symbol) -> str:
    """Return a symbol's variable name, which all symbols with the same formula share."""
    return str(x.node.name)
