"""`batched`: mark code written for a batch of rows, so that examples can call it for one."""

import functools
import sys
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, overload

from torch import Tensor, nn

from treefold._autobatch.arguments import Arguments
from treefold._autobatch.callee import Callee, call
from treefold._autobatch.constants import Setting, type_of
from treefold._autobatch.context import INSIDE_OPERATION, context
from treefold._autobatch.directory import Directory, Marked
from treefold._autobatch.probe import repeated
from treefold._autobatch.spec import build, slots
from treefold._autobatch.wrapper import Wrapper
from treefold._engine.blame import name_operation
from treefold._engine.ragged import as_group
from treefold._engine.signature import Batch, RowType


class Operation(Marked):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if recorder := context.recorder:
            return recorder.call(self, args, kwargs)
        if recorder is INSIDE_OPERATION:
            return self.callee.function(*args, **kwargs)
        return _call_alone(self, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("callee", "_inner") or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.callee.function, name)


class FunctionOperation(Operation):
    def __init__(self, callee: Callee) -> None:
        functools.update_wrapper(self, callee.function, updated=())
        self.mark(callee)
        self.module = callee.function

    def __get__(self, owner: object, _: type | None = None) -> "FunctionOperation":
        """Bind like a function, so that a method can be decorated."""
        if (
            owner is None
            or not hasattr(type(self.module), "__get__")
            or hasattr(self.module, "__self__")
        ):
            return self
        bound = FunctionOperation.__new__(FunctionOperation)
        bound.module = MethodType(self.module, owner)
        bound.mark(Callee(bound.module, self.callee.label), unbound=self)
        return bound

    def __reduce__(self) -> str | tuple[Any, ...]:
        # A decorated function's own name now leads to this wrapper, so pickle could not find it.
        path = getattr(self.module, "__qualname__", "")
        home = sys.modules.get(getattr(self.module, "__module__", ""))
        found: Any = functools.reduce(lambda x, name: getattr(x, name, None), path.split("."), home)
        return path if found is self else (FunctionOperation, (self.callee,))

    def __repr__(self) -> str:
        return f"batched({getattr(self.module, '__qualname__', self.module)})"


class ModuleOperation(Operation, Wrapper):
    def __init__(self, callee: Callee) -> None:
        Wrapper.__init__(self, callee.function)
        self.mark(callee)
        # Hooks belong to the real module, where they see the batch.
        vars(self).update({name: x for name, x in vars(self._inner).items() if "hooks" in name})

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self(*args, **kwargs)

    def register_full_backward_hook(self, *args: Any, **kwargs: Any) -> Any:
        return self._inner.register_full_backward_hook(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__":  # as parametrizations do
            raise TypeError("this changes a module's class, so apply it to the operation's .module")
        setattr(self._inner, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return ModuleOperation, (self.callee,)

    def __repr__(self) -> str:
        return f"batched({self.module!r})"


@overload
def batched(f: Callable[..., Any], *, name: str | None = None) -> Any: ...
@overload
def batched(*, name: str | None = None) -> Callable[[Callable[..., Any]], Any]: ...
def batched(f: Callable[..., Any] | None = None, *, name: str | None = None) -> Any:
    """Mark a module, function or method, written for a leading batch axis, as one operation.

    The wrapper is called with one example's values. Under `autobatch` its calls are recorded and
    run together. Elsewhere it runs at once, so every model is its own reference. `f` is left
    untouched and is the wrapper's `.module`; `state_dict` keys do not change.

    >>> import treefold as td
    >>> embed = td.batched(nn.Embedding(10, 4))
    >>> embed(7).shape
    torch.Size([4])
    """
    if f is None:
        return functools.partial(batched, name=name)
    if isinstance(f, Operation):
        return batched(f.callee.function, name=name or f.callee.label)
    if not callable(f) or isinstance(f, type):
        raise TypeError(
            f"td.batched needs a module instance, a function or a method, not {f!r:.80}"
        )
    return (ModuleOperation if isinstance(f, nn.Module) else FunctionOperation)(Callee(f, name))


class _Tensors:
    """Turns one call's constants into tensors."""

    def __init__(self, directory: Directory, hints: Any) -> None:
        self._directory, self._hints = directory, hints

    @functools.cached_property
    def setting(self) -> Setting:
        return context.setting or self._directory.setting(hints=self._hints)

    def add(self, constant: Any) -> tuple[RowType, Tensor]:
        tensor = constant if isinstance(constant, Tensor) else self.setting.tensor(constant)
        return type_of(tensor), tensor

    def add_rows(self, tensor: Tensor) -> tuple[RowType, Sequence[Tensor]]:
        return RowType(tensor.shape[1:], tensor.dtype), tensor.unbind()


def _call_alone(operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    callee = operation.callee
    directory = Directory(callee.function)
    constants = _Tensors(directory, (args, kwargs))
    arguments = Arguments(constants)
    spec = arguments.of_call(operation, args, kwargs)
    rows, lengths = arguments.operands, arguments.lengths
    if lengths:
        batch = repeated(1, slots(spec), rows, lengths, constants.setting.device)
    else:
        batch = Batch(1, [x[None] for x in rows])
    try:
        results, tensors = call(callee, spec, batch)
    except Exception as error:
        name_operation(error, directory.title(callee), slots(spec))
        raise
    pairs = zip(slots(results), tensors, strict=True)
    return build(results, (x.squeeze(0) if n < 0 else as_group(x[:]) for (_, n), x in pairs))
