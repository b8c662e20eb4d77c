"""Compare a batched computation with a reference, in values and gradients, up to rounding."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

import torch
from torch import Tensor

from treefold._torch.mode import current_mode

_traits = attrgetter("shape", "dtype", "device")
_TF32_TOLERANCE = 1e-2  # a GPU may round the factors of a float32 product to ten bits


def gradients_of(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], cotangent: Callable[[Tensor], Tensor]
) -> list[Tensor]:
    """Return the inputs' dense gradients, with zeros for an input that gets none."""
    outputs = [x for x in outputs if x.requires_grad]
    wanted = [x for x in inputs if x.requires_grad]
    found: Iterator[Tensor | None] = iter(())
    if outputs and wanted:
        cotangents = list(map(cotangent, outputs))
        found = iter(torch.autograd.grad(outputs, wanted, cotangents, True, allow_unused=True))
    gradients = [next(found, None) if x.requires_grad else None for x in inputs]
    return [
        torch.zeros_like(x) if g is None else g.to_dense()
        for x, g in zip(inputs, gradients, strict=True)
    ]


def uneven(x: Tensor) -> Tensor:
    """Return a random cotangent. It exposes a gradient sent to the wrong row, as ones would not."""
    generator = torch.Generator().manual_seed(x.numel())
    return torch.randn(x.shape, generator=generator, device=generator.device).to(x)


def close(
    actual: Tensor, expected: Tensor, through: Sequence[Tensor] = (), scale: float = 0
) -> bool:
    """Tell whether two tensors agree up to the rounding of their dtype or any in `through`.

    Their numbers are taken to come from terms of at least this `scale`.
    """
    if _traits(actual) != _traits(expected):
        return False
    if actual.is_complex():
        actual, expected = (torch.view_as_real(x.resolve_conj()) for x in (actual, expected))
    if (equal := torch.equal(actual, expected)) or not actual.is_floating_point():
        return equal
    dtypes = [x.dtype for x in (actual, *through) if x.is_floating_point()]
    dtypes += [torch.bfloat16] if current_mode().autocast else []
    tolerance = max(torch.finfo(dtype).eps for dtype in dtypes) ** 0.5
    if torch.float32 in dtypes and not actual.is_cpu:
        tolerance = max(tolerance, _TF32_TOLERANCE)
    # Sums in another order round differently, by an amount that follows the largest entry. But a
    # large entry that was only passed through, as from `torch.empty`, must not excuse the others.
    sizes = expected.detach().nan_to_num(0, 0, 0).abs()
    scale += float(sizes.where(actual != expected, sizes.clamp(max=1)).max()) + 0.01
    return torch.allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)


def are_identical(x: Tensor, y: Tensor) -> bool:
    """Tell whether two tensors hold just the same numbers, with NaN taken to equal itself."""
    if _traits(x) != _traits(y):
        return False
    return torch.equal(x, y) or bool(((x == y) | ((x != x) & (y != y))).all())
