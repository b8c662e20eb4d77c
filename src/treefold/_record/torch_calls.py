"""Record the torch calls that an example makes, so that unmodified models are batched too.

A call is recorded if it has a pending argument, or applies a weight to an example's own data, as
`embed(torch.tensor(i))` does. All others run as usual.
"""

import functools
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from types import EllipsisType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from treefold._ir.containers import Keyed, split_any
from treefold._ir.structure import Static
from treefold._ir.values import materialise
from treefold._ops.arguments import NO_KEYWORDS, Key
from treefold._ops.context import context
from treefold._ops.target import Target
from treefold._record.builder import TapeBuilder
from treefold._record.effects import Effects, call_on_graph
from treefold._record.groups import in_one_piece
from treefold._record.pending import Pending, PendingGroup
from treefold._record.signatures import SignatureCache
from treefold._record.weights import Weights
from treefold._torch.internals import GET_DATA, SET_DATA, function_mode_count, works_on_graph
from treefold._torch.mode import current_mode

# Stacking copies a tensor for each call. Past these sizes, one that many calls use is passed whole.
_MAX_STACKED_WEIGHT, _MAX_STACKED_REUSED = 2**10, 2**12

_ARITHMETIC = "add sub mul div truediv floordiv floor_divide mod remainder pow eq ne lt le gt ge"
_OPERATORS = frozenset(
    function
    for name in _ARITHMETIC.split()
    for form in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
    for owner in (Tensor, torch)
    if (function := getattr(owner, form.format(name), None))
)
_IN_PLACE = re.compile(r".*[^_]_|__(setitem|i(add|sub|mul|truediv))__")
_INDEXING = frozenset([Tensor.__getitem__, Tensor.__setitem__])
_WITH_NUMBERS = _OPERATORS | _INDEXING
_CONSTANTS = frozenset([int, str, bool, type(None), type(...), torch.dtype])
_OPTIONS = _CONSTANTS | {float}


class _Datum:
    """A number that is stacked like a tensor, so that calls with different ones share a step."""

    __slots__ = ("number",)

    def __init__(self, number: float | Tensor) -> None:
        self.number = number


class TorchCalls(TorchFunctionMode):
    """The function mode that is on while examples run."""

    def __init__(
        self, builder: TapeBuilder, signatures: SignatureCache, effects: Effects, weights: Weights
    ) -> None:
        self._builder, self._signatures = builder, signatures
        self._effects, self._weights = effects, weights
        self._shortcuts = signatures.shortcuts
        self.depth = function_mode_count() + 1
        """How many function modes are on when this one is the innermost."""
        self._operands: list[int] = []

    @cached_property
    def _large(self) -> WeakTensorKeyDictionary:
        """For each large tensor that was used, a copy if it has no gradient."""
        return WeakTensorKeyDictionary()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not context.recorder:
            return func(*args, **kwargs or {})
        if Pending in types:
            shortcut = None if kwargs else self._shortcuts.get(func)
            results = shortcut and shortcut(args)
            return self.record(func, args, kwargs) if results is None else results
        # A write through `.data` would otherwise go uncounted, and reach earlier calls.
        if func == GET_DATA:
            func = Tensor.detach
        elif func == SET_DATA:
            torch.autograd.graph.increment_version(args[0])
        kwargs = kwargs or {}
        if tensors := _tensors_in([*args, *kwargs.values()]):
            shared = [not isinstance(x, Pending) and self._weights.static(x) for x in tensors]
            if _is_recorded(func, args, kwargs, tensors, shared):
                return self.record(func, args, kwargs)
            if all(shared):
                return self._weights.derive(func, args, kwargs)
        return func(*args, **kwargs)

    def record(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any] | None) -> Any:
        """Record a call, and return what it would."""
        operands = self._operands = []
        key = [tuple, self._keywords(kwargs) if kwargs else NO_KEYWORDS]
        arguments = self._keys(key, self._with_data(func, args) if func in _WITH_NUMBERS else args)
        mode = current_mode()
        entry = self._signatures.entries.get((func, mode, arguments))
        if entry is None:
            if works_on_graph(func):
                return call_on_graph(func, args, kwargs or {})
            target = Target(func, lifted=True)
            entry = self._signatures.add((func, mode, arguments), target, arguments, mode, operands)
        if not entry.usual:
            return self._effects.record(entry, operands, (), args, kwargs)
        if not kwargs and func not in _INDEXING:
            self._shortcuts.note(func, entry, arguments, args)
        return self._builder.record(entry, operands, ())

    def _keys(self, key: list[Any], items: Iterable[Any]) -> Key:
        example = self._builder.example
        for x in items:
            if type(x) is Pending and x.example is example:
                self._operands.append(x.value)
                key.append(x.row_type)
            else:
                key.append(_constant(x) if type(x) in _CONSTANTS else self._key(x))
        return tuple(key)

    def _keywords(self, kwargs: dict[str, Any]) -> Key:
        if _OPTIONS.issuperset(map(type, kwargs.values())):
            return _options(**kwargs)
        return self._key(kwargs)

    def _with_data(self, func: Callable[..., Any], args: Any) -> Any:
        """The arguments, with integer indices and arithmetic operands marked as data."""
        if func in _INDEXING:
            x, index, *value = args
            return x, _index_as_data(x, index), *[self._operand(x, number) for number in value]
        if len(args) != 2 or type(args[1]) is Pending:
            return args
        return args[0], self._operand(*args)

    def _operand(self, x: Any, number: Any) -> Any:
        """Data only where a tensor of the number would give the same dtype and precision."""
        kind, dtype = type(number), getattr(x, "dtype", None)
        if kind not in (int, float) and isinstance(number, np.number):
            return self._operand(x, number.item())
        if kind is int and dtype is torch.int64 and abs(number) < 2**63:
            return _Datum(number)
        if kind in (int, float) and dtype in (torch.float32, torch.float64):
            usual = dtype is self._builder.constants.setting.dtype
            return _Datum(float(number) if usual else torch.tensor(number, dtype=dtype))
        return number

    def _key(self, x: Any) -> Key:
        kind = type(x)
        if kind is list:
            return self._keys([list], x)
        if kind is _Datum:
            return self._stacked(x.number)
        if kind is PendingGroup and x.example is self._builder.example:
            self._operands.append(in_one_piece(x))
            return x.row_type
        if kind is Tensor or isinstance(x, Tensor):
            return self._tensor(x if kind is Tensor else materialise(x))
        if isinstance(x, np.ndarray):
            return self._stacked(torch.from_numpy(x.copy()))
        if isinstance(x, np.generic):
            return Static(x.item())
        parts = split_any(x)
        return self._keys([parts[0]], parts[1]) if parts else Static(x)

    def _tensor(self, x: Tensor) -> Key:
        if static := self._weights.static(x):
            # Small ones are often looked up by an example's data, as `table[i : i + 1]` is.
            small = self._weights.recipe(x) and x.numel() <= _MAX_STACKED_WEIGHT
            return self._stacked(static.value) if small else static
        if x.layout != torch.strided:
            return Static(x)
        if x.numel() > _MAX_STACKED_REUSED:
            # The version misses writes through NumPy, so only a copy shows that it is the same.
            copy = self._large.get(x, x)
            if copy is None or (copy is not x and torch.equal(copy, x)):
                return Static(x if copy is None else copy)
            self._large[x] = None if x.requires_grad or not x.is_cpu else x.clone()
        return self._stacked(x)

    def _stacked(self, constant: Any) -> Key:
        row_type, operand = self._builder.constants.add(constant)
        self._operands.append(operand)
        return row_type


_constant = functools.lru_cache(maxsize=1024, typed=True)(Static)


@functools.lru_cache(maxsize=1024, typed=True)
def _options(**kwargs: Any) -> Key:
    return Keyed(dict, tuple(kwargs)), *map(Static, kwargs.values())


def _tensors_in(items: Any) -> list[Tensor]:
    found = []
    for x in items:
        if type(x) in (list, tuple):
            if x and type(x[0]) not in (int, float):
                found += _tensors_in(x)
        elif type(x) not in _OPTIONS and isinstance(x, Tensor):
            found.append(x)
    return found


def _is_recorded(
    func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], shared: list[Any]
) -> bool:
    """Whether to record a call in which torch itself saw no plain pending value."""
    if not any(shared):
        return any(isinstance(x, Pending) for x in tensors)
    if not all(shared):
        writes = "out" in kwargs or _IN_PLACE.fullmatch(getattr(func, "__name__", ""))
        return not writes or any(isinstance(x, Pending) for x in tensors)
    if func is Tensor.__getitem__ and len(tensors) == 1 and type(args[1]) in (int, list):
        table = tensors[0]  # used as an embedding
        return table.dim() == 2 and table.shape[1] <= _MAX_STACKED_REUSED
    return False


def _index_as_data(x: Tensor, index: Any) -> Any:
    if isinstance(index, np.integer):
        index = int(index)
    if type(index) is int:
        if x.dim() and not -len(x) <= index < len(x):  # now, where the example can catch it
            raise IndexError(f"index {index} is out of bounds for dimension 0 with size {len(x)}")
        return _Datum(index)
    if type(index) is list and index and all(type(i) is int for i in index):
        return _Datum(torch.tensor(index))
    basic = int | np.integer | slice | EllipsisType | None
    if type(index) is tuple and all(isinstance(i, basic) for i in index):
        return tuple(
            _Datum(int(i)) if type(i) is int or isinstance(i, np.integer) else i for i in index
        )
    return index
