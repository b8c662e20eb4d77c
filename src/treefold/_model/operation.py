"""`batched` and `traced`: mark code, written for a batch or for one example, as one operation.

Each returns an `Operation`, whose call is recorded under `autobatch` and runs at once elsewhere.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, overload

import torch
from torch import Tensor, nn

from treefold._eager.methods import install_methods
from treefold._eager.recorder import running
from treefold._ir.containers import join, map_leaves, split
from treefold._ir.rows import RowType
from treefold._ir.signature import Batch
from treefold._ir.structure import Static, build, slots
from treefold._ir.values import NUMERIC, Setting, is_list
from treefold._ops.batched import call
from treefold._ops.context import INSIDE_OPERATION, context, refuse_if_trying, switched
from treefold._ops.namespace import Namespace
from treefold._ops.samples import repeated
from treefold._ops.splitter import Splitter, UnknownMembers, guess_members
from treefold._ops.target import Marked, Target
from treefold._ops.wrapper import Wrapper
from treefold._ragged.ragged import as_group
from treefold._run.blame import name_operation
from treefold._torch.calls import Kwargs
from treefold._torch.symbols import SYMBOLIC, hint
from treefold._trace.graph import active, current_graph

install_methods()

Code = Callable[..., object]
"""A module, function or method."""


class Operation(Marked):
    """What `batched` and `traced` return: a callable that records its calls under `autobatch`."""

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if recorder := running.recorder:
            shortcut = None if kwargs else recorder.shortcuts.get(self._key)
            if shortcut is None or (results := shortcut(args)) is None:
                if self._target.is_traced:
                    return recorder.traced_calls.marked(self, args, kwargs)
                return recorder.call(self, args, kwargs)
            return results
        if self._mixes_rows or not context.is_in_region:
            refuse_if_trying("calls a marked operation")
        if recorder is INSIDE_OPERATION or self._target.is_traced:
            return self._call_directly(args, kwargs)
        if active.graph:
            return _call_in_trace(self._target, args, kwargs)
        return _call_alone(self, args, kwargs)

    @property
    def _marker(self) -> str:
        return "traced" if self._target.is_traced else "batched"

    def _remarked(self) -> tuple[object, ...]:
        """Tell pickle to mark the function again, so that it stores no private name."""
        function, name, _, is_traced = self._target
        marker = traced if is_traced else functools.partial(batched, mixes_rows=self._mixes_rows)
        return functools.partial(marker, name=name), (function,)

    def __getattr__(self, name: str) -> Any:
        if name in ("_target", "_inner") or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._target.function, name)


class FunctionOperation(Operation):
    def __init__(self, target: Target, mixes_rows: bool = False) -> None:
        functools.update_wrapper(self, target.function, updated=())
        self._mark(target, mixes_rows)
        self.module = target.function

    def __get__(self, owner: object, cls: type | None = None) -> "FunctionOperation":
        """Bind like a function, so that a method can be decorated."""
        function = self.module
        if owner is None or not hasattr(type(function), "__get__") or hasattr(function, "__self__"):
            return self
        bound, method = object.__new__(FunctionOperation), MethodType(function, owner)
        _, label, _, is_traced = self._target
        bound.module, bound._target = method, Target(method, label, False, is_traced)
        bound._last_lists, bound._mixes_rows = self._last_lists, self._mixes_rows
        bound._key = (id(owner), id(function)), label, is_traced, self._mixes_rows
        return bound

    def __reduce__(self) -> str | tuple[object, ...]:
        # A decorated function's own name now leads to this wrapper, so pickle could not find it.
        path = getattr(self.module, "__qualname__", "")
        home: object = sys.modules.get(getattr(self.module, "__module__", ""))
        found = functools.reduce(lambda x, name: getattr(x, name, None), path.split("."), home)
        return path if found is self else self._remarked()

    def __repr__(self) -> str:
        return f"{self._marker}({getattr(self.module, '__qualname__', self.module)})"


class ModuleOperation(Operation, Wrapper):
    def __init__(self, target: Target, mixes_rows: bool = False) -> None:
        Wrapper.__init__(self, target.function)
        self._mark(target, mixes_rows)
        # Hooks belong to the real module, since that is what gets called.
        vars(self).update({name: x for name, x in vars(self._inner).items() if "hooks" in name})

    def forward(self, *args: object, **kwargs: object) -> Any:
        return self(*args, **kwargs)

    def register_full_backward_hook(self, *args: Any, **kwargs: Any) -> Any:
        return self._inner.register_full_backward_hook(*args, **kwargs)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "__class__":  # as parametrizations do
            raise TypeError("this changes a module's class, so apply it to the operation's .module")
        setattr(self._inner, name, value)

    def __reduce__(self) -> tuple[object, ...]:
        return self._remarked()

    def __repr__(self) -> str:
        return f"{self._marker}({self.module!r})"


@overload
def batched(f: Code, *, name: str | None = None, mixes_rows: bool = False) -> Any: ...
@overload
def batched(*, name: str | None = None, mixes_rows: bool = False) -> Callable[[Code], Any]: ...
def batched(f: Code | None = None, *, name: str | None = None, mixes_rows: bool = False) -> Any:
    """Mark a module, function or method, written for a leading batch axis, as one operation.

    The wrapper is called with one example's values. Under `autobatch` its calls are recorded and
    run together. Elsewhere it runs at once, so every model is its own reference. `f` is left
    untouched and is the wrapper's `.module`; `state_dict` keys do not change.

    Args:
        f: The code for a batch. It takes and returns tensors with a row for each call.
        name: What errors, `explain` and weaves call it. By default its place in the model.
        mixes_rows: Let the calls in a step affect each other, as BatchNorm's do in training. Its
            hooks, counters and draws then happen once for each step, and not for each call.

    Returns:
        The wrapper, or without `f` a decorator.

    Raises:
        TypeError: If `f` is a class, is not callable, or is marked with `traced`.

    Examples:
        >>> embed = td.batched(nn.Embedding(10, 4))
        >>> embed(7).shape
        torch.Size([4])
    """
    if f is None:
        return functools.partial(batched, name=name, mixes_rows=mixes_rows)
    if isinstance(f, Operation) and f._target.is_traced:
        raise TypeError(f"{f!r:.80} is written for one example, so it cannot be marked as batched")
    return _marked(f, name, "batched", mixes_rows)


@overload
def traced(f: Code, *, name: str | None = None) -> Any: ...
@overload
def traced(*, name: str | None = None) -> Callable[[Code], Any]: ...
def traced(f: Code | None = None, *, name: str | None = None) -> Any:
    """Mark a module, function or method, written for one example, as one operation.

    `autobatch` traces unmarked code too, where that is likely to pay. Marked code is always tried,
    in weaves and blocks as well, and a warning says if it cannot be traced. Its torch calls are
    then recorded one by one. Outside `autobatch` it is `f`, which is the wrapper's `.module`, and
    `state_dict` keys do not change.

    Args:
        f: The code for one example.
        name: What errors, `explain` and weaves call it. By default its place in the model.

    Returns:
        The wrapper, or without `f` a decorator.

    Raises:
        TypeError: If `f` is a class, or is not callable.

    Examples:
        >>> spread = td.traced(lambda x: (x - x.mean()).abs().sum() / len(x))
        >>> td.autobatch(spread)([torch.tensor([1.0, 3.0]), torch.tensor([0.0, 0.0, 9.0])])
        tensor([1., 4.])
    """
    if f is None:
        return functools.partial(traced, name=name)
    return f if isinstance(f, Operation) and not f._target.is_traced else _marked(f, name, "traced")


def _marked(f: Code, name: str | None, marker: str, mixes_rows: bool = False) -> Operation:
    if isinstance(f, Operation):
        mixes_rows |= f._mixes_rows
        f, name = f._target.function, name or f._target.label  # type: ignore[attr-defined]
    require_code(f, marker)
    target = Target(f, name, is_traced=marker == "traced")
    return (ModuleOperation if isinstance(f, nn.Module) else FunctionOperation)(target, mixes_rows)


def require_code(f: object, name: str) -> None:
    if not callable(f) or isinstance(f, type):
        raise TypeError(f"td.{name} needs a module instance, a function or a method, not {f!r:.80}")


class _Tensors:
    """Turns one call's constants into tensors."""

    def __init__(self, namespace: Namespace, hints: object) -> None:
        self._namespace, self._hints = namespace, hints

    @functools.cached_property
    def setting(self) -> Setting:
        return context.setting or self._namespace.setting(hints=self._hints)

    def add(self, constant: object) -> tuple[RowType, Tensor]:
        tensor = constant if isinstance(constant, Tensor) else self.setting.tensor(constant)
        return RowType.of(tensor), tensor

    def add_rows(self, tensor: Tensor) -> tuple[RowType, Sequence[Tensor]]:
        return RowType.of_rows(tensor), tensor.unbind()


def _call_alone(operation: Operation, args: tuple[object, ...], kwargs: Kwargs) -> object:
    """Run one call of a batched operation outside `autobatch`, as a batch of one row."""
    target = operation._target
    namespace = Namespace(target.function)
    constants = _Tensors(namespace, (args, kwargs))
    splitter = Splitter(constants)
    try:
        structure = splitter.for_batch(operation, args, kwargs)
    except UnknownMembers as error:
        with switched(setting=constants.setting):
            guess_members(error, operation, (args, kwargs), constants.setting)
        return _call_alone(operation, args, kwargs)
    rows, lengths = splitter.operands, splitter.lengths
    if lengths:
        batch = repeated(1, slots(structure), rows, lengths, constants.setting.device)
    else:
        batch = Batch(1, [x[None] for x in rows])
    try:
        results, tensors = call(target, structure, batch)
    except Exception as error:
        name_operation(error, namespace.title(target), slots(structure))
        raise
    pairs = zip(slots(results), tensors, strict=True)
    return build(results, (x.squeeze(0) if n < 0 else as_group(x[:]) for (_, n), x in pairs))


def _call_in_trace(target: Target, args: tuple[object, ...], kwargs: Kwargs) -> object:
    """Run one call as a batch of one row in a trace, where symbolic sizes can make no `RowType`."""
    setting = context.setting or Namespace(target.function).setting()

    def batch_of_one(x: object) -> Any:
        if is_list(x):
            current_graph().refuse("gives a list to a td.batched operation")
        if isinstance(x, SYMBOLIC):
            return torch.tensor([x], dtype=setting.tensor(hint(x)).dtype, device=setting.device)
        if isinstance(x, NUMERIC):
            return (x if isinstance(x, Tensor) else setting.tensor(x))[None]
        if parts := split(x):
            return join(parts[0], map(batch_of_one, parts[1]))
        return x.value if isinstance(x, Static) else x

    args, kwargs = batch_of_one((args, kwargs))
    with switched(recorder=INSIDE_OPERATION):
        return map_leaves(lambda x: x if x is None else x[0], target.function(*args, **kwargs))
