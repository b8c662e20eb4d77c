"""Helpers for the operators that slide a window over the last axes of `[batch, channels, ...]`."""

from collections.abc import Sequence

from torch import Tensor

from treefold._ragged.jagged import Jagged
from treefold._trace.rules.table import Single


def per_axis(values: Sequence[int], axes: int) -> list[int]:
    """Return an option for each axis, where torch takes one for all."""
    return list(values) * axes if len(values) == 1 else list(values)


def on_images(op: Single, x: Tensor, axes: int, *args: object) -> Tensor:
    """Apply an operator for `[batch, channels, *axes]` to a tensor with more leading dimensions."""
    front = x.shape[: -axes - 1]
    result = op(x.reshape(front.numel(), *x.shape[-axes - 1 :]), *args)
    return result.reshape(*front, *result.shape[1:])


def varies_in_last(x: Jagged, axes: int) -> bool:
    """Tell whether any of the last `axes` dimensions differs between the calls."""
    return max(x.shapes.varying, default=-axes - 1) >= -axes
