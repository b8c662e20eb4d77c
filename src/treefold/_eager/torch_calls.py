"""Record the torch calls that an example makes, so that unmodified models are batched too.

A call is recorded if it has a pending argument, or applies a weight to an example's own data, as
`embed(torch.tensor(i))` does. All others run as usual.
"""

import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, handle_torch_function

from treefold._device.staged import DATA, Staged, device_of, unstage_for
from treefold._eager.changes import writes_in_place
from treefold._eager.data import WITH_NUMBERS, with_data
from treefold._eager.deferred import (
    Deferred,
    deferred_results,
    make_deferred_calls,
    resolved,
    split_rows,
)
from treefold._eager.effects import Effects, pending_in
from treefold._eager.functions import unseen_function
from treefold._eager.gradients import Gradients, only_if_reached
from treefold._eager.rewrites import ALWAYS_LOOKED_AT, RESHAPES, REWRITES, NeedsValues, Rewriter
from treefold._eager.rows import ROW_CALLS, RowIndexer
from treefold._eager.torch_recorder import TorchRecorder
from treefold._eager.writes import Writes
from treefold._ir.containers import leaves
from treefold._ir.outcome import AT_ONCE, NeedsLoop
from treefold._ir.rows import RowType, Slot
from treefold._ir.structure import Structure, slots, statics
from treefold._ops.context import context
from treefold._ops.splitter import OPTIONS
from treefold._ops.target import Target
from treefold._record.arguments import MAX_STACKED_REUSED
from treefold._record.builder import TapeBuilder
from treefold._record.pending import Pending, tracked_anchor
from treefold._record.placement import MAY_BE_STAGED
from treefold._record.recorder import SplitCall
from treefold._record.shortcuts import DataAdders, TorchHooks
from treefold._record.weights import Weights
from treefold._torch.calls import Args, Func, Kwargs, T
from treefold._torch.facts import facts, name_of
from treefold._torch.frames import calling_frame, is_library
from treefold._torch.internals import (
    GET_DATA,
    SET_DATA,
    SET_REQUIRES_GRAD,
    function_mode_count,
    inside_autograd_function,
    inside_func_transform,
    pop_function_mode,
    push_function_mode,
    unwrapped,
    without_function_modes,
)
from treefold._torch.mode import current_mode
from treefold._torch.operators import has_fixed_results
from treefold._tuning import counts

_NUMBERS = frozenset([int, float])
_DIFFERENTIATES = frozenset([torch.autograd.grad, torch.autograd.backward, Tensor.backward])
_GRAPH_QUERIES = {
    getattr(Tensor, x).__get__: x for x in ("grad", "grad_fn", "is_leaf", "requires_grad")
}
_SETS_FLAG = frozenset([Tensor.requires_grad_, Tensor.detach_, SET_REQUIRES_GRAD])
_TO_NUMPY = frozenset([Tensor.numpy, Tensor.__array__])
# These matter even if they are given only data.
_LOOKED_AT = {*_DIFFERENTIATES, *_SETS_FLAG, GET_DATA, SET_DATA, Tensor.register_hook, *_TO_NUMPY}
_TYPE_QUERIES = frozenset(
    [getattr(Tensor, x).__get__ for x in ("shape", "dtype", "device", "ndim")]
    + [getattr(Tensor, x).__get__ for x in ("is_nested", "is_sparse")]
    + [Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point]
)
_SETTLED = OPTIONS | {Pending, nn.Parameter}
_FLAT = _SETTLED | {Deferred}  # which hold no other tensors, and cannot change unseen
_REAL = (Tensor, nn.Parameter)
_ONE = Slot(RowType((2,), torch.float32))  # stands for one tensor of any type
_gives_one_tensor: set[Hashable] = set()
"""The outlines of the calls that can be put off before their arguments' types are known."""


class TorchCalls(TorchFunctionMode):
    """The function mode that is on while examples run.

    A call takes a shortcut if it has one. Else `dispatch` puts stand-ins among its arguments and
    decides whether it is to be recorded, and `record` finds its signature.
    """

    def __init__(self, recorder: TorchRecorder, effects: Effects) -> None:
        self._recorder, self._builder, self._reader = recorder, recorder.builder, recorder.reader
        self._effects, self._writes, self._changes = effects, effects.writes, effects.changes
        self._signatures, self._shortcuts = recorder.signatures, recorder.shortcuts
        self._splitter, self._placement = recorder.splitter, recorder.placement
        self._weights = recorder.weights
        self._guards_functions = torch.is_grad_enabled() and not inside_autograd_function()
        self._gradients = Gradients(recorder, effects)
        self._rewriter = Rewriter(recorder, self._gradients)
        self.rows = RowIndexer(recorder, effects.writes)
        self.depth = function_mode_count() + 1
        """How many function modes are on when this one is the innermost."""
        self._tally = recorder.evaluator.executor.tally
        add_data = partial(_add_data, self._builder, self._weights, effects.writes)
        adders: DataAdders = {Tensor: add_data, Staged: partial(_without_modes, add_data)}
        self._shortcuts.add_data = None if self._placement.is_needed else adders[Staged]
        self._hooks = TorchHooks(self._signatures.add_traced, adders, effects.write_alone)

    def __torch_function__(
        self, func: Func, types: Any, args: Any = (), kwargs: Kwargs | None = None
    ) -> object:
        if not context.recorder:
            return func(*args, **kwargs or {})
        self._tally.seen_calls += 1
        if inside_func_transform():
            return self._in_transform(func, args, kwargs or {})
        is_by_rows = func in ROW_CALLS and not kwargs
        if is_by_rows and (results := self.rows.index(func, args)) is not NotImplemented:
            return results
        if shortcut := self._shortcuts.get((func, *kwargs) if kwargs else func):
            results = shortcut((*kwargs.values(), *args) if kwargs else args)
            if results is not None:
                return results
        if func in _TYPE_QUERIES and type(args[0]) in _REAL:
            return func(*args, **kwargs or {})
        # Most other calls only work on the example's own data, and need no further look.
        builder, placement = self._builder, self._placement
        if (
            not (placement.is_needed or placement.stages or builder.has_stand_ins)
            and func not in _LOOKED_AT
            and self._weights.are_surely_data((*args, *kwargs.values()) if kwargs else args)
            and not (builder.anchored or inside_autograd_function())
        ):
            if writes_in_place(func, kwargs):
                self._changes.before_call(func, args, kwargs or {})
            return func(*args, **kwargs) if kwargs else func(*args)
        if sys._getframe(1).f_code is not handle_torch_function.__code__:
            return self.dispatch(func, args, kwargs or {}, Pending in types)
        self._reader.hidden_mode = self  # a function in Python: the example may pause
        try:
            return self.dispatch(func, args, kwargs or {}, Pending in types)
        finally:
            self._reader.hidden_mode = None

    def _in_transform(self, func: Func, args: Args, kwargs: Kwargs) -> object:
        """Make a call inside a `torch.func` transform at once, as that needs real tensors."""
        given = map(unwrapped, _tensors_in((*args, *kwargs.values())))
        if self._builder.has_stand_ins or any(isinstance(x, Pending) for x in given):
            raise NeedsLoop("they apply a torch.func transform where it cannot be traced")
        return func(*args, **kwargs)

    def from_python(self, handle: Callable[..., T], *call: object) -> T:
        """Handle a call that torch has not seen, and during which the example may pause."""
        pop_function_mode()
        self._reader.hidden_mode = self
        try:
            return handle(*call)
        finally:
            self._reader.hidden_mode = None
            push_function_mode(self)

    def call(self, func: Func, args: Any, kwargs: Kwargs) -> Any:
        """Record a call by its shortcut if it has one, and else dispatch it."""
        shortcut = self._shortcuts.get((func, *kwargs) if kwargs else func)
        results = shortcut and shortcut((*kwargs.values(), *args) if kwargs else args)
        if results is None:
            return self.dispatch(func, args, kwargs, Pending in map(type, args))
        return results

    def dispatch(self, func: Func, args: Args, kwargs: Kwargs, pending: bool = False) -> object:
        """Record a call, or make it now. With `pending`, an argument is known to be pending."""
        is_unseen = self._guards_functions and inside_autograd_function()
        if is_unseen and not _is_engines_own():
            raise unseen_function()
        if func is Tensor.register_hook:
            args = args[0], only_if_reached(args[1])
        items = (*args, *kwargs.values())
        if self._builder.has_stand_ins and ("out" in kwargs or not {*map(type, items)} <= _SETTLED):
            if (result := self._on_tensor_itself(func, args, kwargs)) is not NotImplemented:
                return result
            found = items if _FLAT.issuperset(map(type, items)) else leaves(items)
            waits = [x for x in found if type(x) is Deferred and not split_rows(x)]
            can_wait = waits and _outline(func, args, kwargs) in _gives_one_tensor
            if can_wait and _gives_dense(func, items) and self._reader.should_put_off():
                return self._put_off(_ONE, func, args, kwargs, waits)
            args, kwargs = self._effects.settled((args, kwargs), found)
            if waits:  # and now it may have a shortcut
                return self.call(func, args, kwargs)
        return self.record(func, args, kwargs) if pending else self._sort(func, args, kwargs)

    def _on_tensor_itself(self, func: Func, args: Args, kwargs: Kwargs) -> object:
        """Make a call for which a stand-in cannot replace its tensor, or give `NotImplemented`."""
        if kwargs.get("out") is not None:
            return self._rewriter.into_out(func, args, kwargs)
        if func in RESHAPES and type(args[0]) in DATA:  # which leaves its memory as it is
            self._changes.before_call(func, args, kwargs)
            return func(*args, **kwargs)
        if func == SET_DATA and type(args[0]) in DATA:
            x, numbers = args[0], self._effects.settled(args[1])
            if not self._writes.takes_back(x, numbers):
                self._work_on_graph(func, (x, numbers), {})
            return None
        if facts(func).works_on_graph:
            self._writes.refuse_views(_asked_of(func, args, kwargs))
        if func in _GRAPH_QUERIES and (x := self._effects.settled(args[0])) is not args[0]:
            return getattr(x, _GRAPH_QUERIES[func])
        return NotImplemented

    def _sort(self, func: Func, args: Args, kwargs: Kwargs) -> object:
        """Record a call or make it now, by whether its tensors are data, weights or pending."""
        weights, placement = self._weights, self._placement
        attribute = self._effects.weaving and _GRAPH_QUERIES.get(func)
        if attribute and not is_library(calling_frame()) and weights.static(args[0]):
            raise NeedsLoop(f"the example reads a weight's {attribute}, which may change")
        stages = placement.stages and func in MAY_BE_STAGED
        if stages and (staged := placement.staged(func, args, kwargs)) is not None:
            return staged
        if func == GET_DATA:
            self._changes.note_data(args[0])
        elif func in _TO_NUMPY:
            self._changes.note_exposed(args[0])
        elif func in _SETS_FLAG and not isinstance(args[0], Pending):
            requires_grad = [*args[1:], *kwargs.values(), func != Tensor.detach_][0]
            self._changes.before_flag(args[0], requires_grad)
        if not (tensors := _tensors_in((*args, *kwargs.values()))):
            return func(*args, **kwargs)
        has_pending = any(isinstance(x, Pending) for x in tensors)
        if (writes := writes_in_place(func, kwargs)) and not has_pending:
            if self._builder.has_stand_ins and not weights.are_surely_data(tensors):
                make_deferred_calls(self._builder, joins=False)
            self._changes.before_call(func, args, kwargs)
            self._effects.before_tracked_write(tensors)
        if func in _DIFFERENTIATES:
            return self._work_on_graph(func, args, kwargs)
        if weights.are_surely_data(tensors):
            result = func(*args, **kwargs)
            self._builder.follow_anchors()
            return result
        shared = [not isinstance(x, Pending) and weights.static(x) for x in tensors]
        if all(shared) and not self._is_lookup(func, args, tensors):
            return weights.derive(func, args, kwargs)
        if all(shared) or has_pending or (any(shared) and not writes):
            return self.record(func, args, kwargs)
        unstage_for(func, tensors)
        return func(*args, **kwargs)

    def _is_lookup(self, func: Func, args: Args, shared: list[Tensor]) -> bool:
        """Tell whether a call on shared tensors looks up rows, as an embedding does."""
        if len(shared) > 1:  # positions that are cut to an example's length are its data
            indices = [x for x in shared if not x.is_floating_point()]
            return len(indices) < len(shared) and any(map(self._weights.is_cut, indices))
        if func is not Tensor.__getitem__ or type(args[1]) not in (int, list):
            return False
        is_table = (table := shared[0]).dim() == 2 and table.shape[1] <= MAX_STACKED_REUSED
        # A copy's row must stay a real view of it.
        return is_table and not (type(args[1]) is int and self._weights.is_copy(table))

    def record(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        """Record a call, and return what it would."""
        if self._guards_functions and inside_autograd_function():
            raise unseen_function()
        if facts(func).exposes_memory:
            raise NeedsLoop(f"they use the memory of a computed value, by {name_of(func)}")
        if any(map(_overrides_torch, args)):
            raise NeedsLoop("they give torch a computed value with an object that overrides torch")
        self._tally.split_torch_calls += 1
        counts.general_calls += 1
        if kwargs and kwargs.get("out") is not None:
            return self._rewriter.into_out(func, args, kwargs)
        if func in REWRITES:
            try:
                if (result := self._rewriter.rewrite(func, args, kwargs)) is not NotImplemented:
                    return result
            except NeedsValues:
                if func is not Tensor.__setitem__:
                    return self._put_off(_ONE, func, args, kwargs)
        elif func == GET_DATA:
            if (anchor := tracked_anchor(args[0])) is not None:  # a write to it must reach that
                self._changes.note_data(anchor)
                return anchor.data
            data = self.record(Tensor.detach, args, kwargs)
            self._effects.aliases.note_data(data._value)
            return data
        if args and type(args[0]) is Tensor and self._weights.is_copy(x := args[0]):
            picks = func is Tensor.__getitem__ and type(args[1]) is not list
            is_viewed = picks and not any(y.dim() for y in _tensors_in(args[1:]))
            if is_viewed or (writes_in_place(func, {}) and not self._weights.is_lent(x)):
                self._weights.release(x)
        given = (
            with_data(func, args, self._builder.constants.setting.dtype)
            if func in WITH_NUMBERS
            else args
        )
        splitter, cache = self._splitter, self._signatures
        if self._placement.is_needed:
            with self._placement.for_torch_call(func, (args, kwargs)):
                pattern = splitter.for_one(func, given, kwargs, False)
        else:
            pattern = splitter.for_one(func, given, kwargs, False)
        operands, details = splitter.operands, splitter.details
        target, works_on_graph = _target_of(func)
        if works_on_graph:
            return self._work_on_graph(func, args, kwargs)
        kind = cache.traced(func, target, pattern, current_mode())
        signature = kind.signatures.get(details) or cache.add_traced(kind, details, operands)
        assert signature is not None  # a torch call that cannot be traced runs singly
        outcome, effects = signature.outcome, self._effects
        is_simple = signature.is_plain or (
            effects.changes_nothing(signature) and type(args[0]) is Pending
        )
        if is_simple and func not in ALWAYS_LOOKED_AT:
            self._shortcuts.note_torch_call(signature, args, kwargs, self._hooks)
        if self._recorder.is_usual(signature):
            if type(outcome.results) is Slot:
                _gives_one_tensor.add(_outline(func, args, kwargs))
            return self._builder.record(signature, operands, ())

        if outcome.overwrites:
            if args and effects.write_alone(signature, operands, args[0]):
                self._shortcuts.note_torch_call(signature, args, kwargs, self._hooks)
                return args[0] if outcome.same else None
            if effects.prepare_write(SplitCall(signature, operands, (), args, kwargs)):
                return self.dispatch(func, args, kwargs)
        elif outcome.method == AT_ONCE:
            items = (*args, *kwargs.values())
            can_wait = _always_gives(func, outcome.results) and _gives_dense(func, items)
            if can_wait and self._reader.should_put_off(pending_in(args, kwargs)):
                return self._put_off(outcome.results, func, args, kwargs)
        return effects.record(SplitCall(signature, operands, (), args, kwargs))

    def _work_on_graph(self, func: Func, args: Args, kwargs: Kwargs) -> object:
        for x in _tensors_in(args[1:2]) if func is torch.autograd.grad else ():
            self._weights.set_apart(func, x)
        if func == SET_DATA and not isinstance(args[0], Pending):
            self._changes.before_call(func, args, {})
        return self._gradients.call(func, args, kwargs)

    def _put_off(
        self, results: Structure, func: Func, args: Args, kwargs: Kwargs, waits: Args = ()
    ) -> object:
        """Return deferred results for a call, which is made after the deferred ones in `waits`."""
        mode = current_mode()
        # A write to a pending argument makes this call first. Other data may change unseen.
        if not _FLAT.issuperset(map(type, (*args, *kwargs.values()))):
            is_view = func is Tensor.__getitem__ and not _tensors_in(_without_slices(args[1]))
            args = self._copied(args, is_view)
            kwargs = {name: self._copied(x, is_view) for name, x in kwargs.items()}

        def now() -> object:
            for x in waits:  # first, so that the call may take a shortcut
                resolved(x)
            return self.call(func, args, kwargs)

        def make() -> object:
            handle = [self.from_python] * (function_mode_count() == self.depth)
            with mode.entered():
                return self._reader.without_putting_off(*handle, now)

        return deferred_results(self._builder, results, make)

    def _copied(self, x: Any, is_view: bool) -> Any:
        """Return an argument with copies of its data. A view's tensors must stay what they are."""
        cls = type(x)
        if cls is tuple or cls is list:
            return cls([self._copied(y, is_view) for y in x])
        if cls in DATA and not is_view and (y := self._writes.stand_in(x)) is not x:
            return y
        is_data = cls is Staged or (cls is Tensor and self._weights.are_surely_data([x]))
        if is_data and not is_view:
            return x.clone()
        return x.copy() if cls is np.ndarray else x


@lru_cache(maxsize=4096)
def _target_of(func: Func) -> tuple[Target, bool]:
    """Return a torch function's target, and whether it works on autograd's graph."""
    return Target(func, is_torch_call=True), facts(func).works_on_graph


def _add_data(
    builder: TapeBuilder, weights: Weights, writes: Writes, x: Tensor
) -> tuple[RowType, int] | None:
    """For a shortcut, make a constant of a real tensor if it is surely one example's own."""
    if (id(x) in weights.suspects or vars(x)) and weights.static(x):
        return None
    if x.layout is not torch.strided or x.numel() > MAX_STACKED_REUSED:
        return None
    if builder.has_stand_ins and writes.has_adopted(x):
        return None
    is_home = device_of(x) == builder.constants.setting.device
    return builder.constants.add_tensor(x) if is_home else None


def _without_modes(function: Callable[[Tensor], T], x: Tensor) -> T:
    with without_function_modes():
        return function(x)


def _is_engines_own() -> bool:
    """Tell whether treefold is the caller, as it is when a value of an earlier batch is read."""
    return bool(calling_frame().f_globals["__name__"].startswith("treefold."))


def _outline(func: Func, args: Args, kwargs: Kwargs) -> Hashable:
    """Return a key of a call's function, the places of its tensors, and its keywords."""
    return func, *[isinstance(x, Tensor) for x in args], *kwargs


def _overrides_torch(x: object) -> bool:
    """Tell whether an object that is no tensor handles torch's calls, with tensors of its own."""
    return hasattr(type(x), "__torch_function__") and not isinstance(x, Tensor)


def _always_gives(func: Func, results: Structure) -> bool:
    """Tell whether a call gives only tensors, and as many as these results whatever its values."""
    is_fixed = type(results) is Slot or facts(func).counts_by_rank or has_fixed_results(func)
    return is_fixed and bool(slots(results)) and not statics(results)


def _gives_dense(func: Func, items: Args) -> bool:
    """Tell whether a call's results are surely dense, as a deferred result has to be."""
    if (known := facts(func)).makes_sparse or known.makes_dense:
        return not known.makes_sparse
    with without_function_modes():
        return all(isinstance(x, Pending) or x.layout == torch.strided for x in _tensors_in(items))


def _asked_of(func: Func, args: Args, kwargs: Kwargs) -> Sequence[Tensor]:
    """Return the tensors whose own place in autograd's graph a call needs."""
    if func not in _DIFFERENTIATES:
        return [args[0]]
    return leaves(args[1] if func is torch.autograd.grad else kwargs.get("inputs"))


def _without_slices(index: object) -> list[object]:
    return [x for x in (index if type(index) is tuple else [index]) if type(x) is not slice]


def _tensors_in(items: Iterable[object]) -> list[Tensor]:
    found = []
    for x in items:
        if isinstance(x, list | tuple):
            if x and not _NUMBERS.issuperset(map(type, x)):
                found += _tensors_in(x)
        elif type(x) is slice:
            found += _tensors_in((x.start, x.stop, x.step))
        elif type(x) not in OPTIONS and isinstance(x, Tensor):
            found.append(x)
    return found
