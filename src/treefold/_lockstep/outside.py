"""Run for real, for each example, what is neither tensor code nor harmless on stand-ins.

That is a call of NumPy, of an environment, or of any function that gets no tensor with a gradient.
It may change the example's own arguments, which are saved first, so that the batch can still be
given up. Any change to what the examples share does give it up, and is undone.
"""

import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from treefold._device.random_state import RandomState
from treefold._ir.containers import leaves
from treefold._ir.reason import Cause, Reason
from treefold._lockstep.handles import Handle, Opaque
from treefold._lockstep.objects import (
    PLAIN,
    SCALARS,
    HeldObject,
    Lifter,
    holding,
    is_constant,
    is_pure,
)
from treefold._pause.isolation import CHEAP_BULK
from treefold._pause.sharing import Sharing
from treefold._ragged.arrays import Array
from treefold._ragged.jagged import Jagged
from treefold._state.arguments import SavedArguments, write_to_overlap
from treefold._state.code import is_between_threads, package_of
from treefold._state.effects import Refused, home_in_c, is_pure_in_c
from treefold._state.snapshot import OtherThreads, Snapshot
from treefold._torch.calls import Args, Func, Kwargs, tensors_among
from treefold._torch.compare import are_identical
from treefold._torch.facts import facts
from treefold._torch.frames import profiled, users_line
from treefold._torch.internals import memory_users, shares_memory, versions
from treefold._torch.mode import current_mode
from treefold._torch.settings import current_settings, have_switched, set_settings

_RAW = PLAIN | SCALARS | {np.ndarray}
_FROM_DATA = frozenset([torch.tensor, torch.as_tensor, torch.asarray, torch.from_numpy])
_MAKE_LOCKS = "RLock", "__init__"
Call = tuple[Func, Args, Kwargs]


def _refusal(what: str, line: str = "") -> Refused:
    return Refused(Reason(Cause.EFFECT, what, line))


class RealCalls:
    """The real world of one batch. `arguments` gives the real ones of each example."""

    def __init__(
        self, sharing: Sharing, arguments: Iterable[Iterable[object]], device: torch.device
    ) -> None:
        self._sharing, self._arguments, self._device = sharing, arguments, device
        self._shared: Snapshot | None = None
        self._saved: list[SavedArguments] = []
        self._loans: list[tuple[Array, Tensor]] = []
        self._tried: set[Hashable] = set()

    def watch(self) -> None:
        """Save all that real code may change. Only the first call does anything."""
        if self._shared is not None:
            return
        self._of_model = shared = self._sharing.take()
        given = dict[int, object]()
        for arguments in self._arguments:
            self._saved.append(own := SavedArguments(arguments, (given, shared.reach.found)))
            if own.opaque:
                raise _refusal(f"is given {own.opaque}")
            own.copy_large()
            given |= own.objects
            own.show_code(shared)
            if new := [x for x in own.shared if id(x) not in shared.reach.found]:
                shared = shared.copy() if shared is self._of_model else shared
                shared.add(new)
        self._generators = [(x, x.save()) for x in shared.reach.generators]
        if unseen := shared.reach.unwatched or shared.reach.foreign:
            raise _refusal(f"uses {unseen}")
        if shared.reach.usage.seeds:
            raise _refusal("uses a seed")
        self._shared, self._threads = shared, OtherThreads()
        self._versions = versions(shared.reach.tensors)
        self._random = RandomState.capture(self._device)

    def is_reached(self, x: object) -> bool:
        """Tell whether the model or the examples' arguments lead to an object."""
        self.watch()
        assert self._shared is not None
        return id(x) in self._shared.reach.found or any(id(x) in y.objects for y in self._saved)

    def lend(self, array: Array, numbers: Tensor) -> None:
        """Note an array that must keep these numbers, since in a loop it would be a tensor's."""
        self._loans.append((array, numbers))

    def run(self, place: Hashable, calls: Sequence[Call], lifter: Lifter) -> list[Any]:
        """Make each example's call, which has stand-ins, and return those of the results.

        The first call from each `place` is watched closely, and stopped before any effect outside
        Python, which could not be undone.
        """
        self.watch()
        mode, settings, copies = current_mode(), current_settings(), list[Callable[[], bool]]()
        real, has_arrays = partial(_real, copies), self.look_at_arrays()
        try:
            found = list[Any]()
            for function, args, kwargs in calls:
                if len(found) == 1 and _is_common_view(found[0], calls):
                    return [lifter.common_view(found[0])] * len(calls)
                are_raw = _RAW.issuperset(map(type, (*args, *kwargs.values()) if kwargs else args))
                args = args if are_raw else list(map(real, args))
                kwargs = kwargs and {name: real(x) for name, x in kwargs.items()}
                if place in self._tried:
                    found.append(real(function)(*args, **kwargs))
                else:
                    found.append(_closely(real(function), args, kwargs))
                    self._tried.add(place)
                # Each time, since the next example may put a change back.
                if has_arrays or not (are_raw and _is_numerical(function)):
                    self.look()
            del args, kwargs
        finally:
            if has_switched := mode != current_mode() or have_switched(settings):
                mode.restore()
                set_settings(settings)
        if has_switched or not all(is_untouched() for is_untouched in copies):
            raise _refusal("switches a mode, or keeps or changes an argument")
        self.look()
        if _RAW.issuperset(map(type, found)) and np.ndarray not in map(type, found):
            return found
        lifter.add_tensors([y for x in found for y in (x if type(x) is tuple else [x])])
        return [tuple(map(lifter.lift, x)) if type(x) is tuple else lifter.lift(x) for x in found]

    def look(self, bulk: bool = False) -> None:
        """Raise if anything that the examples share has changed. Costly `bulk` is left out."""
        shared = self._shared
        for change in (
            shared.changes(bulk or shared.reach.bulk_cost <= CHEAP_BULK) if shared else ()
        ):
            raise _refusal(f"changes {self._shared.name(change)!r}")  # type: ignore[union-attr]

    def look_at_arrays(self) -> bool:
        """Do the same after code that can change only arrays. Tell whether any is shared."""
        if has_arrays := bool(self._shared and self._shared.reach.has_arrays):
            self.look()
        return has_arrays

    def verify(self, lifter: Lifter) -> None:
        """Raise unless the examples have stayed apart, and no copy has gone out of date."""
        if not all(are_identical(torch.from_numpy(x), y) for x, y in self._loans):
            raise _refusal("writes to a tensor through a NumPy array")
        if self._shared is None:
            return
        self.look(bulk=True)
        if versions(self._shared.reach.tensors) != self._versions:  # though the numbers are back
            raise _refusal("writes to a tensor that the examples share")
        if write_to_overlap(self._saved):
            raise _refusal("writes to arguments that share memory")
        with torch.no_grad():
            for column in {x._column for x in lifter.packed}:
                now = Jagged.of(column.sources)
                if not are_identical(now.flat(), column.jagged.detach().flat()):
                    raise _refusal("changes a tensor that it was given or has made of an array")

    def undo(self) -> None:
        if (shared := self._shared) is not None:
            changes = [x for x in shared.changes() if shared.can_undo([x])]
            shared.undo([x for x in changes if not self._threads.may_have_made([x])])
            for own in reversed(self._saved):
                own.put_back()
            for generator, state in self._generators:
                generator.put(state)
            self._random.restore()

    def close(self) -> None:
        if self._shared is not None:
            self._sharing.keep(self._of_model)


def _real(copies: list[Callable[[], bool]], x: Any) -> Any:
    """Return the real object for a stand-in. For a copy, add a test that it was only read."""
    if (cls := type(x)) is HeldObject:
        value, lifter, _ = holding(x)
        view: Any = value.__self__ if type(value) in (BuiltinFunctionType, MethodType) else value
        if id(view) not in lifter.views:
            return value
        own = [view[...]]  # each example has a view of its own
        copies.append(partial(_is_only_read, own, _traits(own[0])))
        return own[0] if view is value else getattr(own[0], value.__name__)
    if cls in _RAW or cls is FunctionType or is_pure(x):
        return x
    if cls is BuiltinFunctionType and type(x.__self__) in _RAW:
        return x
    if cls is tuple:
        return tuple([_real(copies, y) for y in x])
    if cls is Handle and not (column := x._current()).jagged.requires_grad:
        column.is_aliased, row = True, column.rows[x._row]
        tensor = column.sources[x._row] if column.sources else row.clone()
        copies.append(partial(are_identical, tensor, row))
        if not column.sources:  # a write to a view or an array of the copy would be lost
            copies.append(partial(_has_no_alias, tensor, memory_users(tensor)))
        return tensor
    if cls is list:
        items = x if _RAW.issuperset(map(type, x)) else [_real(copies, y) for y in x]
        held, ids = [items[:]], list(map(id, items))
        copies.append(lambda: sys.getrefcount(held[0]) == _UNHELD and list(map(id, held[0])) == ids)
        return held[0]
    raise Opaque


def _is_numerical(callee: object) -> bool:
    """Tell whether a callee is NumPy's, or else a statement's plain code or an array's method."""
    if type(callee) is not HeldObject:
        return True
    return package_of(getattr(holding(callee).value, "__module__", None)) == "numpy"


def _is_common_view(result: object, calls: Sequence[Call]) -> bool:
    """Tell whether all the calls are one method of a shared tensor, and it gives a view of that."""
    first = calls[0][0]
    method = holding(first).value if type(first) is HeldObject and is_constant(first) else None
    owner = method.__self__ if type(method) is BuiltinFunctionType else None
    if not (type(result) is type(owner) is Tensor and shares_memory(result, owner)):
        return False
    is_plain = all(type(x) is int for _, args, kwargs in calls for x in leaves([args, kwargs]))
    return (
        is_plain
        and result is not owner
        and all(x[0] is first and x[1:] == calls[0][1:] for x in calls)
    )


def _traits(x: Tensor) -> object:
    """Return what code can change in a view and not in its base."""
    return x.shape, x.stride(), x.data_ptr(), x.requires_grad, x.grad_fn, dict(vars(x))


def _is_only_read(held: list[Tensor], traits: object) -> bool:
    """Tell whether a view still has these traits, and nothing but the list refers to it."""
    return _traits(held[0]) == traits and sys.getrefcount(held[0]) == _UNHELD


def _has_no_alias(x: Tensor, users: int) -> bool:
    return memory_users(x) == users


_UNHELD = (lambda held: sys.getrefcount(held[0]))([[]])


def _closely(function: Func, args: Args, kwargs: Kwargs) -> object:
    """Make a call, but stop it before an effect outside Python or any use of a weight."""

    def on_event(frame: FrameType, event: str, called: object) -> None:
        is_for_threads = event == "call" and is_between_threads(frame.f_globals.get("__name__"))
        if is_for_threads and frame.f_code.co_name not in _MAKE_LOCKS:
            raise _refusal("uses an object that is there for threads", users_line())
        if event == "c_call" and called is not sys.setprofile and not _may_call(called):
            raise _refusal(f"calls {getattr(called, '__name__', '')}", users_line())

    home = package_of(getattr(function, "__module__", None) or type(function).__module__)
    inner = function.__init__ if isinstance(function, type) else function  # type: ignore[misc]
    is_python = isinstance(inner, FunctionType | MethodType) or hasattr(inner, "__dict__")
    is_known = is_python or home == "numpy" or _may_call(function)
    switches = home == "torch" or (
        home == "numpy" and str(getattr(function, "__name__", "")).startswith("set")
    )
    if not is_known or home == "treefold" or (switches and function not in _FROM_DATA):
        raise _refusal(f"calls {getattr(function, '__name__', type(function).__name__)}")
    with _WithoutWeights(), profiled(on_event):
        return function(*args, **kwargs)


def _may_call(x: object) -> bool:
    return isinstance(x, BuiltinFunctionType) and (is_pure_in_c(x) or home_in_c(x) == "_random")


class _WithoutWeights(TorchFunctionMode):
    """Stops code that a tape would batch, or that works on autograd's graph."""

    def __torch_function__(
        self, func: Func, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        given = tensors_among((args, kwargs or {}))
        if facts(func).works_on_graph or any(isinstance(x, nn.Parameter) for x in given):
            raise Refused(
                Reason(Cause.OTHER, "uses weights where it cannot be traced", users_line())
            )
        return func(*args, **kwargs or {})
