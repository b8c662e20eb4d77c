"""`Staged`: a small tensor that was asked for on a device, but is still on the host.

`torch.tensor(word, device="cuda")` at each leaf would be a copy and a wait for each. A staged one
instead goes over with all of its batch's constants. Simple calls on it run on the host. Any other
use first turns it, and all that share its memory, into plain tensors on the device.
"""

import weakref
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from treefold._device.transfers import HOST, moved
from treefold._torch.calls import Args, Func, Kwargs, tensors_among
from treefold._torch.facts import facts, name_of
from treefold._torch.internals import (
    swap_contents,
    without_function_modes,
    without_subclass_functions,
)
from treefold._torch.mode import TRAINING


class Staged(Tensor):
    home: torch.device

    @classmethod
    def __torch_function__(
        cls, func: Func, types: Collection[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs, name, tensors = kwargs or {}, name_of(func), tensors_among((args, kwargs))
        staged = [x for x in tensors if type(x) is Staged]
        if staged and name in _PLACE:
            return _PLACE[name](staged[0].home)
        with without_subclass_functions():
            if staged and facts(func).suits_host and _suit_the_host(name, tensors):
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
_PLACE: dict[str, Callable[..., object]] = {
    ".device": lambda home: home,
    **{f".is_{x}": lambda home, x=x: home.type == x for x in ("cpu", "cuda", "mps", "xpu")},
}


def _suit_the_host(name: str, tensors: list[Tensor]) -> bool:
    """Tell whether a call's other tensors are numbers or indices, which may come from the host."""
    indexes = name.endswith("etitem__")
    if indexes and type(tensors[0]) is not Staged:
        return False
    others = [x for x in tensors if type(x) is not Staged]
    return all(
        type(x) is Tensor and x.is_cpu and not x.requires_grad and (indexes or not x.dim())
        for x in others
    )


def unstage_for(func: object, tensors: list[Tensor]) -> None:
    """Unstage the tensors if a torch function needs that. Some never ask an argument's class."""
    if Staged in map(type, tensors) and not (name_of(func) in _PLACE or facts(func).suits_host):
        for x in tensors:
            unstage(x)


def stage(x: Tensor, home: torch.device) -> Tensor:
    """Mark a new host tensor as staged for a device. Function modes must be off."""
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
    """Return the device that a tensor reports, even with function modes off."""
    return x.home if type(x) is Staged else x.device
