"""Results whose types are not known yet, such as that of `torch.nonzero` of a pending value.

An example cannot pause inside one of torch's C++ functions. So such a call is put off, and is made,
after a pause, when the example's Python first looks at a result. That then becomes a pending value.
"""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor

from treefold._ir.containers import leaves
from treefold._ir.signature import RowType, Slot
from treefold._ir.structure import Structure, build, slots
from treefold._record.builder import TapeBuilder
from treefold._record.pending import Pending
from treefold._record.pool import placeholder
from treefold._torch.internals import inside_autograd_function

_OWN = frozenset(["__class__", "__dict__", "__torch_function__", "__torch_dispatch__", "example"])


class Deferred(Pending):
    """Its dict has `make`, which gives its tensor. See `gradients` for `meanwhile`."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        if name in _OWN:
            return object.__getattribute__(self, name)
        return getattr(resolved(self), name)


class Truth:
    """What `torch.allclose` or `torch.equal` gives in place of a `bool` that is not known yet."""

    def __init__(self, value: Tensor) -> None:
        self._value = value

    def __bool__(self) -> bool:
        return bool(self._value)


def _as_bool(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    if reflected:
        return lambda self, other: function(other, bool(self))
    return lambda self, *others: function(bool(self), *others)


for _name in ("eq", "ne", "and", "or", "xor", "add", "sub", "mul"):
    setattr(Truth, f"__{_name}__", _as_bool(getattr(operator, f"__{_name}__")))
    setattr(Truth, f"__r{_name}__", _as_bool(getattr(operator, f"__{_name}__"), reflected=True))
for _name in ("int", "float", "index", "hash", "repr", "format"):
    setattr(Truth, f"__{_name}__", _as_bool(getattr(bool, f"__{_name}__")))


def deferred(builder: TapeBuilder, like: RowType, make: Callable[[], Tensor]) -> Any:
    """Only the rank and dtype of `like` matter, and only to torch's argument parser."""
    x = placeholder(Deferred, like)
    x.example = builder.example
    vars(x).update(make=make, builder=builder)
    builder.defer(x)
    return x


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
    builder: TapeBuilder = state["builder"]
    if x.example is not builder.example:
        raise RuntimeError("a pending value was used outside the example that it belongs to")
    made = resolved(state["make"]())
    state.clear()
    x.__class__ = Pending  # type: ignore[assignment]
    builder.become(x, made)
    return x
