"""The symbols that the user's code gets, which behave as Python's own `int` and `float` do.

Torch's symbols differ from those in many small ways: `round(n, -1)` is `n`, `1.0 // x` is floored
after rounding, and `isinstance(n, int)` is false. Here arithmetic is Python's and stays symbolic, a
comparison gives a real `bool` and leaves a guard, and all else pins the number to the sample's.

>>> from treefold._torch.symbols import Symbols
>>> n = as_number(Symbols().input(15))
>>> (n << 70) % 7 == 2, (n > 2) is True, round(n, -1)
(True, True, 20)
"""

import dis
import numbers
import operator
import sys
from collections.abc import Callable
from functools import partial, partialmethod
from itertools import islice
from types import FrameType

import numpy as np
import torch

from treefold._torch.frames import knows_symbols
from treefold._torch.symbols import SYMBOLIC, SymNode, pinned

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_BITWISE = ("and", "or", "xor", "lshift", "rshift")
_UNARY = ("neg", "pos", "abs", "floor", "ceil", "trunc")
_PINNING = ("__format__", "__round__", "__divmod__", "__rdivmod__", "__reduce_ex__")


class _Number:
    node: SymNode

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self if knows_symbols(sys._getframe(1)) else self.node.hint)

    def __bool__(self) -> bool:
        return bool(self._binary("ne", False, 0))

    def __hash__(self) -> int:
        if self.node.is_size and _expects_unhashable(sys._getframe(1)):
            raise TypeError("a symbolic size is unhashable")
        return hash(pinned(self))

    def __array__(self, dtype: np.dtype[np.generic] | None = None, copy: object = None) -> object:
        return np.array(pinned(self), dtype)

    def __deepcopy__(self, _: object = None) -> "_Number":
        return self

    __copy__ = __deepcopy__

    def _attribute(self, name: str) -> object:
        return getattr(pinned(self), name)

    def _pinning(self, name: str, *args: object) -> object:
        return getattr(pinned(self), name)(*map(pinned, args))

    def _unary(self, name: str) -> object:
        return _of_node(getattr(self.node, name)())

    def _binary(self, name: str, is_reflected: bool, other: object, *modulus: object) -> object:
        order = -1 if is_reflected else 1
        if (type(other) in (int, float, bool) or isinstance(other, SYMBOLIC)) and not modulus:
            operands = self.node, getattr(other, "node", None) or self.node.literal(other)  # type: ignore[arg-type]
            left, right = operands[::order]
            return _of_node(getattr(left, f"{name}_" if name in ("and", "or") else name)(right))
        if not isinstance(other, (numbers.Number, np.ndarray, np.generic, *SYMBOLIC)):
            return NotImplemented
        function: Callable[..., object] = pow if modulus else getattr(operator, f"__{name}__")
        return function(*map(pinned, [*(self, other)[::order], *modulus]))


class _Int(_Number, torch.SymInt):
    __invert__ = partialmethod(_Number._unary, "invert")


class _Float(_Number, torch.SymFloat):
    pass


for _kind, _plain in (_Int, int), (_Float, float):
    for _name in [x for x in dir(_plain) if not x.startswith("_")]:
        setattr(_kind, _name, property(partial(_Number._attribute, name=_name)))
for _name in _PINNING:
    setattr(_Number, _name, partialmethod(_Number._pinning, _name))
for _name in _UNARY:
    setattr(_Number, f"__{_name}__", partialmethod(_Number._unary, _name))
for _name in (*_COMPARISONS, *_ARITHMETIC, *_BITWISE):
    setattr(_Number, f"__{_name}__", partialmethod(_Number._binary, _name, False))
for _name in (*_ARITHMETIC, *_BITWISE):
    setattr(_Number, f"__r{_name}__", partialmethod(_Number._binary, _name, True))


def as_number(x: object) -> object:
    """Make a symbol, or those in a shape, act as Python's numbers. Other values pass unchanged."""
    if type(x) is torch.Size:
        return torch.Size(map(as_number, x))  # type: ignore[arg-type]
    return _of_node(x.node) if isinstance(x, SYMBOLIC) else x


def _of_node(node: SymNode) -> object:
    node = node.simplest()
    if node.is_literal or not (node.is_int() or node.is_float()):
        return node.guard()
    return (_Int if node.is_int() else _Float)(node)


def _expects_unhashable(frame: FrameType) -> bool:
    """Tell whether a frame's line is in a `try` whose first clause is `except TypeError`.

    That is how code asks a cache for a shape and does without if the sizes are torch's symbols.
    Hashing them would pin them, and every size would need a trace of its own.
    """
    code = dis.Bytecode(frame.f_code)
    for entry in code.exception_entries:  # type: ignore[attr-defined]
        if entry.start <= frame.f_lasti < entry.end:
            handler = (x.argval or x.opname for x in code if x.offset > entry.target)
            return list(islice(handler, 2)) == ["TypeError", "CHECK_EXC_MATCH"]
    return False
