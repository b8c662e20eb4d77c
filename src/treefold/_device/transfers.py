"""Move tensors between the host and a device, in few copies and without needless waits.

>>> parcel = Parcel([torch.tensor([1, 2]), torch.tensor(0.5)])
>>> parcel.on(HOST)
[tensor([1, 2]), tensor(0.5000)]
"""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

Numbers = NDArray[Any]
HOST = torch.device("cpu")
_ALIGNMENT = 16  # bytes in the widest dtype


def exact(device: torch.device | str | int | None) -> torch.device:
    """Return a device as its tensors report it, which for "cuda" includes an index."""
    return torch.empty(0, device=device).device


def moved(x: Tensor, device: torch.device, is_own: bool = False) -> Tensor:
    """Return `x.to(device)`, without waiting for the device's queue where that is safe.

    The queue reads pinned memory only later, so that must be our own. Apple's reads any memory
    later, by which time it may have been freed.
    """
    if x.device == device:
        return x
    is_safe = x.is_cpu and device.type != "mps" and (is_own or not x.is_pinned())
    return x.to(device, non_blocking=is_safe)


class Parcel:
    """Host tensors of any types, without gradients, in one block of memory."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._places, size = [], 0
        for x in tensors:
            self._places.append((size, size + x.nbytes, x.dtype, x.shape))
            size += x.nbytes + -x.nbytes % _ALIGNMENT
        self._bytes = torch.empty(size, dtype=torch.uint8, device=HOST)
        for place, x in zip(self.on(HOST), tensors, strict=True):
            place.copy_(x)

    def pin(self) -> None:
        self._bytes = self._bytes.pin_memory()

    def on(self, device: torch.device) -> list[Tensor]:
        """Return the tensors on a device, by one copy. They share their memory."""
        # A copy from pageable memory may wait for all that is queued on the device.
        block = self._bytes.pin_memory() if device.type == "cuda" else self._bytes
        block = moved(block, device, is_own=True)
        return [block[a:b].view(dtype).view(shape) for a, b, dtype, shape in self._places]


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the tensors on the host, with one wait for each device. They should be contiguous."""
    groups: dict[torch.device, dict[torch.dtype, list[int]]] = {}
    for place, x in enumerate(tensors):
        if not x.is_cpu:
            groups.setdefault(x.device, {}).setdefault(x.dtype, []).append(place)
    found = list(tensors)
    for by_dtype in groups.values():
        parts = [torch.cat([found[i].flatten() for i in places]) for places in by_dtype.values()]
        blocks = [x.view(torch.uint8) for x in parts]
        joined = torch.cat(blocks) if blocks[1:] else blocks[0]
        copies = joined.cpu().split(list(map(len, blocks)))
        for (dtype, places), copy in zip(by_dtype.items(), copies, strict=True):
            rows = copy.clone().view(dtype).split([found[i].numel() for i in places])
            for place, row in zip(places, rows, strict=True):
                found[place] = row.view(found[place].shape)
    return found


def nonzero(mask: Tensor, count: int) -> Tensor:
    """Return `mask.nonzero()`, whose length is known, without waiting for the device."""
    is_missing = mask.is_mps and torch.__version__ < "2.13"
    return mask.nonzero() if is_missing else mask.nonzero_static(size=count, fill_value=0)


def with_numbers(x: Tensor, numbers: Numbers) -> Tensor:
    """Note what a small tensor on a device holds, as a NumPy array, for `numbers_of`."""
    if not x.is_cpu and not x.is_inference():
        vars(x)["_treefold_numbers"] = numbers, x._version
    return x


def known_numbers(x: Tensor) -> Numbers | None:
    """Return what `with_numbers` noted, or None if it did not or the tensor has changed since."""
    numbers, version = vars(x).get("_treefold_numbers", (None, None))
    return numbers if numbers is not None and version == x._version else None


def numbers_of(x: Tensor) -> Numbers:
    """Return a tensor's numbers in NumPy, for reading only. It waits unless they are known."""
    known = known_numbers(x)
    return x.numpy(force=True) if known is None else known
