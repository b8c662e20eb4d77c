"""Results whose types are not known yet, such as that of `torch.nonzero` of a pending value.

An example cannot pause inside one of torch's C++ functions. So such a call is put off, and is made,
after a pause, when the example's Python first looks at a result. That then becomes a pending value.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from treefold._device.staged import DATA
from treefold._ir.containers import leaves
from treefold._ir.outcome import NeedsLoop
from treefold._ir.rows import RowType, Slot
from treefold._ir.structure import Structure, build, slots
from treefold._ir.values import materialise
from treefold._record.builder import TapeBuilder
from treefold._record.pending import Deferral, Pending
from treefold._record.pool import placeholder
from treefold._torch.internals import is_view, without_function_modes

_OWN = {"__class__", "__dict__", "__torch_function__", "__torch_dispatch__"}
_OWN |= {"example", "_materialise", "_anchor", "_deferral", "_real_view"}
_READS = {"detach", "item", "tolist", "numpy", "shape", "dtype"}
_READS |= {f"__{x}__" for x in ("array", "bool", "int", "float", "index", "len")}
_WHILE_SPLIT = {"row_type", "shape", "dtype", "device", "size", "dim", "ndim", "numel", "__len__"}
_WHILE_SPLIT |= {"__setitem__", "select", "narrow"}


class Deferred(Pending):
    """A result that waits for its `_deferral`, or that stays a proxy for its `_real_view`."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        if name in _OWN:
            return object.__getattribute__(self, name)
        if deferral := self._deferral:
            if name in _READS and (source := deferral.copy_of) is not None:
                if name == "detach":
                    return lambda: source.detach().cpu()
                return getattr(source, name)
            if name in _WHILE_SPLIT and deferral.rows:
                return getattr(super(), name)
        return getattr(resolved(self), name)

    def _materialise(self) -> Tensor:
        tensor: Tensor = materialise(resolved(self))
        return tensor


def _forwarding(name: str) -> Callable[..., object]:
    return lambda self, *args, **kwargs: Deferred.__getattribute__(self, name)(*args, **kwargs)


# Python looks these up on the class. The example can pause in them.
_SPECIAL = "len bool int float complex index format repr str array contains iter setitem neg invert"
_BINARY = "add sub mul truediv floordiv mod pow and or"
for _name in _SPECIAL.split() + [p + x for x in _BINARY.split() for p in ("", "r", "i")]:
    setattr(Deferred, f"__{_name}__", _forwarding(f"__{_name}__"))


def deferred(
    builder: TapeBuilder, like: RowType, make: Callable[[], Tensor], copy_of: Pending | None = None
) -> Pending:
    """Put off a call. Only torch's argument parser looks at `like`, for its rank and dtype."""
    x: Pending = placeholder(Deferred, like)
    x.example = builder.example
    x._deferral = Deferral(make, builder, copy_of)
    builder.defer(x)
    return x


def defer_in_place(
    builder: TapeBuilder, x: Pending, join: Callable[[], Tensor], split: object
) -> None:
    """Make a pending value wait for `join`. Writes to other tensors need not make it first."""
    vars(x).clear()
    x._deferral = Deferral(join, builder, rows=split)
    x.__class__ = Deferred
    builder.has_stand_ins = True
    builder.splitters.add(builder.example)


def split_rows(x: Pending) -> object:
    """Return the rows that a tensor is split into while they are being written, or None."""
    return x._deferral and x._deferral.rows


def deferred_results(builder: TapeBuilder, results: Structure, call: Callable[[], Any]) -> object:
    """Put off a call, and return a deferred tensor in the place of each of its results."""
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


def resolved(x: Tensor) -> Any:
    """Make a deferred result, which is a pending value from then on. Return others as they are."""
    if type(x) is not Deferred:
        return x
    if (deferral := x._deferral) is None:
        return x._real_view
    if x.example is not deferral.builder.example:
        raise NeedsLoop("a pending value was used outside the example that it belongs to")
    made = resolved(deferral.make())
    if x._deferral is None:  # a sibling in a fork has made it meanwhile
        return resolved(x)
    vars(x).clear()
    with without_function_modes():
        if type(made) in DATA and is_view(made):
            x._real_view = made
            return made
    x.__class__ = Pending  # type: ignore[assignment]
    deferral.builder.become(x, made)
    return x


def make_deferred_calls(builder: TapeBuilder, joins: bool = True) -> bool:
    """Make the example's calls that were put off, which must not see a change that comes later.

    Says whether there were any, in which case the example may have paused. With `joins`, its
    tensors that are split into rows are made whole too.
    """
    waiting = [x for x in builder.take_deferred() if x._deferral]
    for x in waiting:
        resolved(x)
    if joins and builder.example in builder.splitters:
        for x in builder.pool.in_use_by(builder.example):
            resolved(x)
        builder.splitters.discard(builder.example)
    return bool(waiting)
