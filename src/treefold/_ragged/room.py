"""Append to a tensor without copying it, by keeping room after its end.

A tensor's own numbers never change, so the shorter one stays valid. Only the longest tensor in a
storage may grow into the room. Any other is copied, as when two beams extend one cache.

>>> first = appended([torch.ones(4), torch.zeros(1)], -1)
>>> second, third = (appended([first, torch.tensor([x])], -1) for x in (2.0, 3.0))
>>> second[-1], second.data_ptr() == first.data_ptr()
(tensor(2.), True)
>>> third[-1], third.data_ptr() == first.data_ptr()
(tensor(3.), False)
"""

import weakref
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, UntypedStorage

from treefold._tuning import counts

_SPARE = 4  # a new storage has room for one such part of its length

_rooms = weakref.WeakKeyDictionary[UntypedStorage, tuple[Hashable, int]]()
"""For each storage, where its numbers end, and how much longer they may grow."""


def _end_of(x: Tensor, dim: int) -> Hashable:
    """Describe where a tensor ends. Views that differ only in where they start end alike."""
    sizes, strides = list(x.shape), x.stride()
    offset = x.storage_offset() + sizes.pop(dim) * strides[dim]
    return dim, offset, tuple(sizes), strides, torch.is_inference_mode_enabled()


def appended(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """Return what `torch.cat` would, for tensors of one dtype and rank that need no gradient."""
    first, *rest = tensors
    new = rest[0] if len(rest) == 1 else torch.cat(rest or [first.narrow(dim, 0, 0)], dim)
    shape, added = list(first.shape), new.shape[dim]
    start = shape[dim]
    shape[dim] += added
    end, room = _rooms.get(first.untyped_storage(), (None, 0))
    if added <= room and end == _end_of(first, dim):
        counts.appended_in_place += 1
        whole, room = first.as_strided(shape, first.stride()), room - added
    else:
        shape[dim] += (room := shape[dim] // _SPARE + 1)
        whole = first.new_empty(shape).narrow(dim, 0, start + added)
        whole.narrow(dim, 0, start).copy_(first)
    # Through `data`, since backward may have saved the shorter tensor, and would see a new version.
    whole.data.narrow(dim, start, added).copy_(new)
    _rooms[whole.untyped_storage()] = _end_of(whole, dim), room
    return whole
