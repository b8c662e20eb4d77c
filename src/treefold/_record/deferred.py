"""Results whose types are not known yet, such as that of `torch.nonzero` of a pending value.

An example cannot pause inside one of torch's C++ functions. So such a call is put off, and is made,
after a pause, when the example's Python first looks at a result. That then becomes a pending value.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from treefold._ir.containers import leaves
from treefold._ir.signature import RowType, Slot
from treefold._ir.structure import Structure, build, slots
from treefold._ir.values import materialise
from treefold._record.builder import TapeBuilder
from treefold._record.pending import Pending
from treefold._record.pool import placeholder
from treefold._torch.internals import inside_autograd_function, is_view, without_function_modes
from treefold._torch.staged import DATA

_OWN = {"__class__", "__dict__", "__torch_function__", "__torch_dispatch__"}
_OWN |= {"example", "_materialise"}
_READS = {"detach", "item", "tolist", "numpy", "shape", "dtype"}
_READS |= {f"__{x}__" for x in ("array", "bool", "int", "float", "index", "len")}


class Deferred(Pending):
    """Its dict has `make`, which gives its tensor. See `gradients` for `meanwhile`.

    If that tensor is a view of a real one, it has it as `real`, and stays a proxy for it. A copy to
    the host has its source as `copy_of`, and need not be made to be read.
    """

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        if name in _OWN:
            return object.__getattribute__(self, name)
        if name in _READS and (source := vars(self).get("copy_of")) is not None:
            return (lambda: source.detach().cpu()) if name == "detach" else getattr(source, name)
        return getattr(resolved(self), name)

    def _materialise(self) -> Tensor:
        tensor: Tensor = materialise(resolved(self))
        return tensor


def _forwarding(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: Deferred.__getattribute__(self, name)(*args, **kwargs)


# Python looks these up on the class. The example can pause in them.
_SPECIAL = "len bool int float complex index format repr array contains iter setitem neg invert"
_BINARY = "add sub mul truediv floordiv mod pow and or"
for _name in _SPECIAL.split() + [p + x for x in _BINARY.split() for p in ("", "r", "i")]:
    setattr(Deferred, f"__{_name}__", _forwarding(f"__{_name}__"))


class Truth:
    """What `torch.allclose` or `torch.equal` gives in place of a `bool` that is not known yet."""

    def __init__(self, value: Tensor) -> None:
        self._value = value

    def __bool__(self) -> bool:
        return bool(self._value)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(bool(self), dtype)


def _as_bool(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    if reflected:
        return lambda self, other: function(other, bool(self))
    return lambda self, *others: function(bool(self), *others)


for _name in ("eq", "ne", "and", "or", "xor", "add", "sub", "mul", "truediv"):
    setattr(Truth, f"__{_name}__", _as_bool(getattr(operator, f"__{_name}__")))
    setattr(Truth, f"__r{_name}__", _as_bool(getattr(operator, f"__{_name}__"), reflected=True))
for _name in ("lt", "le", "gt", "ge", "neg", "index"):
    setattr(Truth, f"__{_name}__", _as_bool(getattr(operator, _name)))
for _function in (int, float, hash, repr, format):
    setattr(Truth, f"__{_function.__name__}__", _as_bool(_function))


def deferred(builder: TapeBuilder, like: RowType, make: Callable[[], Tensor]) -> Any:
    """Only the rank and dtype of `like` matter, and only to torch's argument parser."""
    x = placeholder(Deferred, like)
    x.example = builder.example
    vars(x).update(make=make, builder=builder)
    builder.defer(x)
    return x


def as_it_is(
    builder: TapeBuilder, x: Pending, then: Callable[[Pending], Tensor] = lambda x: x
) -> Pending:
    """A value that later writes do not reach, as they would any pending value in its place."""
    type, value = x.row_type, x.value
    result: Pending = deferred(builder, type, lambda: then(builder.pending(type, value)))
    builder.undefer()
    return result


def deferred_results(builder: TapeBuilder, results: Structure, call: Callable[[], Any]) -> Any:
    if type(results) is Slot:
        return deferred(builder, results.type, call)
    made: list[Tensor] = []

    def make(place: int) -> Tensor:
        if not made:
            made.extend([x for x in leaves(call()) if isinstance(x, Tensor)])
            if len(made) != len(types):
                raise RuntimeError("a torch call gave more or fewer tensors than it had before")
        return made[place]

    types = [slot.type for slot in slots(results)]
    return build(results, (deferred(builder, x, lambda i=i: make(i)) for i, x in enumerate(types)))  # type: ignore[misc]


def resolved(x: Any) -> Any:
    """A deferred result as a pending value, which it then is for good. Anything else as it is."""
    if type(x) is not Deferred:
        return bool(x) if type(x) is Truth else x
    state = vars(x)
    if "meanwhile" in state and inside_autograd_function():
        return state["meanwhile"]
    if "real" in state:
        return state["real"]
    builder: TapeBuilder = state["builder"]
    if x.example is not builder.example:
        raise RuntimeError("a pending value was used outside the example that it belongs to")
    made = resolved(state["make"]())
    if "make" not in state:  # a sibling in a fork has made it meanwhile
        return resolved(x)
    state.clear()
    with without_function_modes():
        if type(made) in DATA and is_view(made):
            return state.setdefault("real", made)
    x.__class__ = Pending  # type: ignore[assignment]
    builder.become(x, made)
    return x


def make_deferred_calls(builder: TapeBuilder) -> bool:
    """Make the example's calls that were put off, which must not see a change that comes later.

    Says whether there were any, in which case the example may have paused.
    """
    waiting = [x for x in builder.take_deferred() if "make" in vars(x)]
    for x in waiting:
        resolved(x)
    return bool(waiting)
