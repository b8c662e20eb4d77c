"""Operations on pictures."""

from collections.abc import Sequence

import torch

from treefold.graph._core.build import builds, make
from treefold.graph._core.convert import integers, operand
from treefold.graph._core.dims import Dims, Size, with_rank
from treefold.graph._core.dtypes import NUMBERS, float32
from treefold.graph._core.tensor import Tensor, TensorLike

__all__ = ["resize_bilinear"]


@builds
def resize_bilinear(
    images: TensorLike,
    size: TensorLike,
    align_corners: bool = False,
    name: str | None = None,
    half_pixel_centers: bool = False,
) -> Tensor:
    """Resize pictures by linear interpolation. By default only their top left corners align.

    Args:
        images: Numbers, `[batch, height, width, channels]`.
        size: The new height and width.
        align_corners: Align the centres of all four corner pixels.
        half_pixel_centers: Align the pictures' outer edges, as torch does by default.

    Returns:
        Pictures of that size, in `float32`.

    Examples:
        >>> tf.image.resize_bilinear([[[[0], [4]]]], [1, 4])[0, 0, :, 0].eval().tolist()
        [0.0, 2.0, 4.0, 4.0]
    """

    def compute(x: torch.Tensor, sizes: list[int]) -> torch.Tensor:
        # Torch's `interpolate` has no mode for TensorFlow's default.
        x, half = x.float(), 0.5 * half_pixel_centers
        for axis, new in enumerate(sizes, 1):
            old = x.shape[axis]
            scale = (old - 1) / (new - 1) if align_corners and new > 1 else old / new
            places = ((torch.arange(new, device=x.device) + half) * scale - half).clamp(0, old - 1)
            low, high = (x.index_select(axis, y.long()) for y in (places.floor(), places.ceil()))
            x = low.lerp(high, places.frac().view(-1, *[1] * (3 - axis)))
        return x

    def shape(dims: Dims, sizes: Sequence[Size] | None) -> Dims:
        sizes = [None, None] if sizes is None else sizes
        if len(sizes) != 2 or any(n is not None and n < 1 for n in sizes):
            raise ValueError(f"size must be a positive height and width, not {sizes}")
        batch, _, _, channels = with_rank(dims, 4)
        return batch, *sizes, channels

    if align_corners and half_pixel_centers:
        raise ValueError("align_corners and half_pixel_centers cannot both be true")
    arguments = [operand(images, NUMBERS), integers(size)]
    return make("ResizeBilinear", compute, arguments, float32, shape, name, check=True)
