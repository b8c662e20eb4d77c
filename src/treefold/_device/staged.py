"""`Staged`: a small tensor that was asked for on a device, but is still on the host.

`torch.tensor(word, device="cuda")` at each leaf would be a copy and a wait for each. A staged one
instead goes over with all of its batch's constants. Simple calls on it run on the host. Any other
use first turns it, and all that share its memory, into plain tensors on the device.
"""

import re
import weakref
from functools import cache
from typing import Any

import torch
from torch import Tensor

from treefold._device.transfers import moved
from treefold._torch.host import HOST
from treefold._torch.internals import (
    swap_contents,
    tensors_among,
    without_function_modes,
    without_subclass_functions,
)
from treefold._torch.mode import TRAINING

# These give the same on any device, and autocast leaves them alone.
_SIMPLE = re.compile(
    "shape|dtype|ndim|layout|size|dim|numel|len|stride|requires_grad|_version|is_(inference|nested"
    "|sparse|contiguous|floating_point|complex)|item|tolist|bool|int|float|index|long|double"
    "|getitem|setitem|unbind|view|reshape|flatten|(un)?squeeze|expand|t|T|transpose|permute"
    "|detach|contiguous|clone|repeat|cat|stack|fill|zero|masked_fill|tri[ul]|neg|invert|and|or"
    "|r?(add|sub|mul)|div|floordiv|remainder|eq|ne|[lg][te]"
)


class Staged(Tensor):
    home: torch.device

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, tensors = kwargs or {}, _name(func), tensors_among((args, kwargs))
        staged = [x for x in tensors if type(x) is Staged]
        if staged and name in _PLACE:
            return _PLACE[name](staged[0].home)
        with without_subclass_functions():
            if staged and _is_simple(name) and _suit_the_host(name, tensors):
                result = func(*args, **kwargs)
                for x in tensors_among(result):
                    if not any(x is y for y in tensors):
                        stage(x, staged[0].home)
                return result
        for x in staged:
            unstage(x)
        if all(kind is Staged or kind is Tensor for kind in types):
            with without_subclass_functions():
                return func(*args, **kwargs)
        return func(*args, **kwargs) if staged else NotImplemented


DATA = (Tensor, Staged)
"""The classes of an example's own real tensors."""
_PLACE: dict[str, Any] = {
    "device": lambda home: home,
    **{f"is_{x}": lambda home, x=x: home.type == x for x in ("cpu", "cuda", "mps", "xpu")},
}


def _name(func: Any) -> str:
    name = getattr(func, "__name__", "")
    name = func.__self__.__name__ if name == "__get__" else name
    return name.removeprefix("__").rstrip("_") if name != "requires_grad_" else name


@cache
def _is_simple(name: str) -> bool:
    return bool(_SIMPLE.fullmatch(name))


def _suit_the_host(name: str, tensors: list[Tensor]) -> bool:
    """Whether the others are numbers or indices, which a device takes from the host too."""
    indexes = name.endswith("etitem")
    if indexes and type(tensors[0]) is not Staged:
        return False
    others = [x for x in tensors if type(x) is not Staged]
    return all(
        type(x) is Tensor and x.is_cpu and not x.requires_grad and (indexes or not x.dim())
        for x in others
    )


def unstage_for(func: Any, tensors: list[Tensor]) -> None:
    """Call it before any torch function, since some do not ask their arguments' classes."""
    if (
        Staged in map(type, tensors)
        and (name := _name(func)) not in _PLACE
        and not _is_simple(name)
    ):
        for x in tensors:
            unstage(x)


def stage(x: Tensor, home: torch.device) -> Tensor:
    """Let a new host tensor stand for one on a device. Function modes must be off."""
    x.__class__ = Staged
    vars(x)["home"] = home
    vars(x.untyped_storage()).setdefault("staged", []).append(weakref.ref(x))
    return x


def unstage(x: Tensor) -> Tensor:
    """Turn a tensor, if it is staged, into a plain one on its device."""
    if type(x) is not Staged:
        return x
    with without_function_modes(), TRAINING.entered():
        storage = x.untyped_storage()
        members = [y for ref in vars(storage)["staged"] if type(y := ref()) is Staged]
        if members[1:]:
            block = moved(torch.empty(0, dtype=torch.uint8, device=HOST).set_(storage), x.home)
            whole = {dtype: block.view(dtype) for dtype in {y.dtype for y in members}}
            new = [
                whole[y.dtype].as_strided(y.shape, y.stride(), y.storage_offset()) for y in members
            ]
        else:
            new = [moved(x, x.home)]
        for member, tensor in zip(members, new, strict=True):
            member.__class__ = Tensor  # type: ignore[assignment]
            del vars(member)["home"]
            swap_contents(member, tensor)
    return x


def device_of(x: Tensor) -> torch.device:
    """Where a tensor says that it is, even with function modes off."""
    return x.home if type(x) is Staged else x.device
