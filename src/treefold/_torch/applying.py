"""Find, from inside an `autograd.Function`'s forward, the call of `apply` that led there.

Until torch 2.13 `apply` has a Python frame, which holds that call. Since, only `forward` has,
and once that has returned there are only the objects that `apply` has just made.
"""

import dis
import gc
import inspect
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from torch.autograd import Function
from torch.autograd.function import FunctionCtx

_APPLY: CodeType | None = getattr(Function.apply, "__code__", None)
_LOST = "this autograd.Function must be applied inside a td.batched operation"


def outermost_frame() -> FrameType | None:
    codes = {_APPLY} if _APPLY else _forwards()
    frame: FrameType | None = sys._getframe()
    found = None
    while frame:
        found, frame = frame if frame.f_code in codes else found, frame.f_back
    return found


def call_of(frame: FrameType) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The class, and the arguments that its `apply` was given."""
    values, code = frame.f_locals, frame.f_code
    if _APPLY:
        return values["cls"], values["args"], values["kwargs"]
    names, rest, _ = inspect.getargs(code)
    assigned = {
        name
        for step in dis.get_instructions(code)
        if step.offset < frame.f_lasti and step.opname.startswith(("STORE_FAST", "STORE_DEREF"))
        for name in (step.argval if type(step.argval) is tuple else [step.argval])
    }
    args = [values[name] for name in names[: code.co_argcount]] + list(values.get(rest or "", ()))
    has_context = bool(args) and hasattr(type(args[0]), "_forward_cls")
    owners = [args[0]._forward_cls] if has_context else _forwards()[code]
    if owners[1:] or not assigned.isdisjoint([*names, rest]):
        raise RuntimeError(_LOST)
    given = args[1 : 1 + len(args[0].needs_input_grad)] if has_context else args
    return owners[0], tuple(given), {name: values[name] for name in names[code.co_argcount :]}


def newest_context() -> Any:
    """The `ctx` of a function whose forward has just returned."""
    return None if _APPLY else _newest(lambda x: issubclass(type(x), FunctionCtx))


def call_returning(context: Any, x: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """As `call_of`, for a function that has returned its argument `x` as it is."""
    count = len(context.needs_input_grad)

    def is_arguments(y: Any) -> bool:
        # Torch is still filling some tuples, and only the collector may look into those.
        items = gc.get_referents(y) if type(y) is tuple and len(y) == count else ()
        return len(items) == count and any(item is x for item in items)

    if (args := _newest(is_arguments)) is None:
        raise RuntimeError(_LOST)
    return context._forward_cls, args, {}


def _newest(is_wanted: Callable[[Any], bool]) -> Any:
    for generation in range(3):
        for x in reversed(gc.get_objects(generation)):
            if is_wanted(x):
                return x
    return None


def _forwards() -> dict[CodeType | None, list[Any]]:
    found: dict[CodeType | None, list[Any]] = {}
    classes: list[Any] = Function.__subclasses__()
    for kind in classes:
        classes += kind.__subclasses__()
        found.setdefault(getattr(kind.forward, "__code__", None), []).append(kind)
    return found
