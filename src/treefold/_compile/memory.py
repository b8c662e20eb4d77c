"""Make sure of a tensor's memory before compiled code is given its address."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treefold._torch.internals import is_batched_by_vmap


def readable(x: Any) -> Any:
    """The tensor with its numbers in order, or None. Autograd's zeros may have no memory at all."""
    if x is None:
        return None
    if x.numel() and not x.data_ptr():
        return torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    return x.resolve_neg().contiguous()


def save(ctx: Any, tensors: Sequence[Any]) -> None:
    ctx.save_for_backward(*tensors)
    ctx.layouts = [None if x is None else (x.shape, x.dtype, x.device, x.stride()) for x in tensors]


def saved(ctx: Any) -> list[Any]:
    """As they were saved. A hook, or `module.double()` since then, may have made them otherwise."""
    found = list(ctx.saved_tensors)
    for place, (x, layout) in enumerate(zip(found, ctx.layouts, strict=True)):
        if x is not None and (x.shape, x.dtype, x.device) != layout[:3]:
            raise RuntimeError(
                f"a {layout[1]} tensor of shape {list(layout[0])} was saved for backward, and is "
                f"now a {x.dtype} one of shape {list(x.shape)} on {x.device}"
            )
        if x is not None and x.stride() != layout[3]:
            found[place] = x.new_empty_strided(x.shape, layout[3]).copy_(x)
    return found


def require_first_derivative(*gradients: Tensor | None) -> None:
    """For a backward in compiled code, which autograd and `vmap` cannot see into."""
    if torch.is_grad_enabled():
        raise RuntimeError("create_graph=True does not work with fuse=True")
    if any(x is not None and is_batched_by_vmap(x) for x in gradients):
        raise RuntimeError("batched gradients do not work with fuse=True")
