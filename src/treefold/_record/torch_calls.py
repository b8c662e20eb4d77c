"""Record the torch calls that an example makes, so that unmodified models are batched too.

A call is recorded if it has a pending argument, or applies a weight to an example's own data, as
`embed(torch.tensor(i))` does. All others run as usual.
"""

import re
from collections.abc import Callable
from types import EllipsisType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treefold._ops.context import context
from treefold._ops.regrouping import STACK, UNBIND
from treefold._ops.target import Target
from treefold._record.builder import TapeBuilder
from treefold._record.effects import Effects, call_on_graph
from treefold._record.groups import rows_of, stacked
from treefold._record.lifted import MAX_STACKED_REUSED, OPTIONS, Datum, LiftedArguments
from treefold._record.pending import Pending
from treefold._record.shortcuts import Lifted
from treefold._record.signatures import SignatureCache
from treefold._record.weights import Weights
from treefold._torch.internals import GET_DATA, SET_DATA, function_mode_count, works_on_graph
from treefold._torch.mode import current_mode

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
_ON_LISTS = frozenset([torch.stack, torch.cat, torch.unbind, Tensor.unbind])
_FEW = 4  # a longer list is taken to have one member for each of an example's own steps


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
        self._arguments = LiftedArguments(builder, weights)
        self._lifted = Lifted(signatures.add_case, self._arguments.add_data)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not context.recorder:
            return func(*args, **kwargs or {})
        shortcut = self._shortcuts.get((func, *kwargs) if kwargs else func)
        if (
            shortcut
            and (results := shortcut((*kwargs.values(), *args) if kwargs else args)) is not None
        ):
            return results
        if Pending in types:
            return self.record(func, args, kwargs)
        # A write through `.data` would otherwise go uncounted, and reach earlier calls.
        if func == GET_DATA:
            func = Tensor.detach
        elif func == SET_DATA:
            torch.autograd.graph.increment_version(args[0])
        kwargs = kwargs or {}
        if tensors := _tensors_in([*args, *kwargs.values()]):
            if all(map(self._weights.is_surely_data, tensors)):
                return func(*args, **kwargs)
            shared = [not isinstance(x, Pending) and self._weights.static(x) for x in tensors]
            if len(tensors) > 1 and all(shared):  # positions that are looked up are data
                cut = [not x.is_floating_point() and self._weights.is_cut(x) for x in tensors]
                if any(cut) and any(x.is_floating_point() for x in tensors):
                    return self.record(func, args, kwargs)
            if _is_recorded(func, args, kwargs, tensors, shared):
                return self.record(func, args, kwargs)
            if all(shared):
                return self._weights.derive(func, args, kwargs)
        return func(*args, **kwargs)

    def record(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any] | None) -> Any:
        """Record a call, and return what it would."""
        if func in _ON_LISTS and (result := self._on_list(func, *args, **kwargs or {})) is not None:
            return result
        given = self._with_data(func, args) if func in _WITH_NUMBERS else args
        form, details = self._arguments.split(func, given, kwargs)
        operands, key = self._arguments.operands, (func, current_mode(), form)
        family = self._signatures.families.get(key)
        if family is None:
            if works_on_graph(func):
                return call_on_graph(func, args, kwargs or {})
            family = self._signatures.add_family(key, Target(func, lifted=True))
        entry = family.entries.get(details) or self._signatures.add_case(family, details, operands)
        if entry.usual or (self._effects.changes_nothing(entry) and type(args[0]) is Pending):
            self._shortcuts.note_family(family, entry, args, kwargs, self._lifted)
        if not entry.usual:
            return self._effects.record(entry, operands, (), args, kwargs)
        return self._builder.record(entry, operands, ())

    def _on_list(self, func: Any, x: Any = None, dim: Any = 0, *others: Any, **options: Any) -> Any:
        """Record `stack`, `cat` or `unbind` of many tensors as one call for any number of them."""
        example, joins = self._builder.example, func in (torch.stack, torch.cat)
        members = x if joins and type(x) in (list, tuple) else [x]
        if (
            others
            or options
            or type(dim) is not int
            or not members
            or (joins and len(members) <= _FEW)
        ):
            return None
        type_ = getattr(members[0], "row_type", None)
        if not all(
            type(y) is Pending and y.example is example and y.row_type is type_ for y in members
        ):
            return None
        rank = members[0].dim() + (func is torch.stack)
        if not -rank <= dim < rank or not (joins or x.shape[dim] > _FEW):
            return None
        dim %= rank
        if not joins:
            group = rows_of(UNBIND, self.record(Tensor.movedim, (x, dim, 0), None) if dim else x)
            return tuple([self._builder.pending(group.member_type, y) for y in group.members])
        whole: Tensor = stacked(STACK, members[0].row_type, [y.value for y in members])
        whole = self.record(Tensor.movedim, (whole, 0, dim), None) if dim else whole
        return (
            self.record(Tensor.flatten, (whole, dim, dim + 1), None) if func is torch.cat else whole
        )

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
            return Datum(number)
        if kind in (int, float) and dtype in (torch.float32, torch.float64):
            usual = dtype is self._builder.constants.setting.dtype
            return Datum(float(number) if usual else torch.tensor(number, dtype=dtype))
        return number


def _tensors_in(items: Any) -> list[Tensor]:
    found = []
    for x in items:
        if type(x) in (list, tuple):
            if x and type(x[0]) not in (int, float):
                found += _tensors_in(x)
        elif type(x) not in OPTIONS and isinstance(x, Tensor):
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
        return table.dim() == 2 and table.shape[1] <= MAX_STACKED_REUSED
    return False


def _index_as_data(x: Tensor, index: Any) -> Any:
    if isinstance(index, np.integer):
        index = int(index)
    if type(index) is int:
        if x.dim() and not -len(x) <= index < len(x):  # now, where the example can catch it
            raise IndexError(f"index {index} is out of bounds for dimension 0 with size {len(x)}")
        return Datum(index)
    if type(index) is list and index and all(type(i) is int for i in index):
        return Datum(torch.tensor(index))
    basic = int | np.integer | slice | EllipsisType | None
    if type(index) is tuple and all(isinstance(i, basic) for i in index):
        return tuple(
            Datum(int(i)) if type(i) is int or isinstance(i, np.integer) else i for i in index
        )
    return index
