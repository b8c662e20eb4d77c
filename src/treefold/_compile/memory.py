"""Make sure of a tensor's memory before compiled code is given its address."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from treefold._torch.internals import is_batched_by_vmap


def address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def readable(x: Tensor | None) -> Tensor | None:
    """Return the tensor in contiguous memory, of which autograd's zeros may have none at all."""
    if x is None:
        return None
    if x.numel() and not x.data_ptr():
        return torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    return x.resolve_neg().contiguous()


def save(ctx: Any, tensors: Sequence[Tensor | None]) -> None:
    """Save tensors for backward with their layouts, and let missing gradients be None."""
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)
    ctx.layouts = [None if x is None else (x.shape, x.dtype, x.device, x.stride()) for x in tensors]


def saved(ctx: Any) -> list[Any]:
    """Return the saved tensors in their layouts, which a hook or `module.double()` may change."""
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


def suit_compiled_code(gradients: Iterable[Tensor | None]) -> bool:
    """Tell whether backward is free of `create_graph` and `vmap`, which must see into it."""
    is_batched = any(x is not None and is_batched_by_vmap(x) for x in gradients)
    return not (is_batched or torch.is_grad_enabled())
