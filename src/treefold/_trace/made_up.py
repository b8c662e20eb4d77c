"""Make up the numbers for a trial, in tensors like those of a real call.

A real call's numbers may hide a wrong batching: they may be all zeros, all equal or NaN, or be
whatever `torch.empty` left. Made-up numbers differ from one another and are of about one size.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


def signed(x: Tensor, generator: torch.Generator) -> Tensor:
    return x.uniform_(-2, 2, generator=generator)


def positive(x: Tensor, generator: torch.Generator) -> Tensor:
    """Fill a tensor with numbers that `log`, `acos` and functions of probabilities take."""
    return x.uniform_(0.1, 0.9, generator=generator)


def tied(x: Tensor, _: torch.Generator) -> Tensor:
    return x.fill_(0.5)


class Distribution(NamedTuple):
    """A recipe for the numbers of a trial."""

    floats: Callable[[Tensor, torch.Generator], Tensor] | None
    """Fills a tensor of floats. None keeps the real call's."""
    integers_below: int | None = None
    """The bound of integers, which start at 0. None keeps the real call's, and its booleans."""

    def like(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """Return a new leaf that has the type, strides and `requires_grad` of `x`."""
        is_float = x.is_floating_point() or x.is_complex()
        is_dense = x.layout == torch.strided and not (x.is_quantized or x.is_nested)
        if is_dense and is_float and self.floats:
            dtype = x.dtype if x.is_complex() or x.itemsize > 1 else torch.float32
            made = self.floats(torch.empty_like(x, dtype=dtype, device="cpu"), generator)
        elif is_dense and not is_float and self.integers_below:
            bound = 2 if x.dtype == torch.bool else self.integers_below
            made = torch.empty_like(x, device="cpu").random_(bound, generator=generator)
        else:
            made = x.detach().clone()
        return made.to(x.device, x.dtype).requires_grad_(x.requires_grad)
