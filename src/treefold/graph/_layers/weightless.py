"""The layers of `tf.layers` that have no variables: pools and dropout."""

from typing import Protocol

from treefold.graph._core.build import builds, name_scope
from treefold.graph._core.convert import convert
from treefold.graph._core.tensor import Operand, Tensor, TensorLike
from treefold.graph._ops import random
from treefold.graph._ops.arrays import shape
from treefold.graph._ops.control import cond
from treefold.graph._ops.declarations import docstring, named
from treefold.graph._ops.elementwise import identity
from treefold.graph._ops.windows import Pool, Steps, avg_pool, max_pool


class Pooling(Protocol):
    def __call__(
        self,
        inputs: TensorLike,
        pool_size: Steps,
        strides: Steps,
        padding: str = "valid",
        data_format: str = "channels_last",
        name: str | None = None,
    ) -> Tensor: ...


def _pooling(title: str, pool: Pool, summary: str, result: str) -> Pooling:
    @builds
    def function(
        inputs: TensorLike,
        pool_size: Steps,
        strides: Steps,
        padding: str = "valid",
        data_format: str = "channels_last",
        name: str | None = None,
    ) -> Tensor:
        with name_scope(name, title):
            return pool(inputs, pool_size, strides, padding.upper(), data_format)

    doc = docstring(
        f"layers.{title}",
        (summary, "[[[[1.0], [2.0]], [[3.0], [4.0]]]], 2, 2", result),
        "Images with one entry per window and channel.",
        inputs="Images, `[batch, height, width, channels]` by default.",
        pool_size="The window's height and width, or one number for both.",
        strides="The window's steps down and across, or one number for both.",
        padding='`"valid"` pads nothing; with `"same"`, only the strides shrink the image.',
        data_format='`"channels_last"` or `"channels_first"`.',
    )
    return named(title, function, doc)


max_pooling2d = _pooling("max_pooling2d", max_pool, "Apply `nn.max_pool`.", "[[[[4.0]]]]")
average_pooling2d = _pooling("average_pooling2d", avg_pool, "Apply `nn.avg_pool`.", "[[[[2.5]]]]")


@builds
def dropout(
    inputs: TensorLike,
    rate: TensorLike = 0.5,
    noise_shape: "TensorLike | None" = None,
    seed: int | None = None,
    training: bool | Operand = False,
    name: str | None = None,
) -> Tensor:
    """Apply `nn.dropout` in training, and otherwise change nothing.

    Args:
        inputs: A tensor of floats.
        rate: The probability that an entry becomes zero.
        noise_shape: The shape of the draws, which are broadcast. None keeps an axis whole.
        seed: With a seed, every new session replays the same draws.
        training: Whether to drop entries; may be a tensor.

    Returns:
        A tensor of the same shape.

    Examples:
        >>> sorted(set(tf.layers.dropout(tf.ones([1000]), training=True).eval().tolist()))
        [0.0, 2.0]
    """

    def dropped() -> Tensor:
        return random.dropout(x, None, noise_shape, seed=seed, rate=rate)

    x = convert(inputs)
    if isinstance(noise_shape, list | tuple):
        noise_shape = [shape(x)[i] if n is None else n for i, n in enumerate(noise_shape)]
    if isinstance(training, Operand):
        return identity(cond(training, dropped, lambda: x), name)
    return identity(dropped() if training else x, name)


@builds
def contrib_dropout(
    inputs: TensorLike,
    keep_prob: float | Operand = 0.5,
    noise_shape: "TensorLike | None" = None,
    is_training: bool | Operand = True,
    *,
    scope: str | None = None,
    seed: int | None = None,
) -> Tensor:
    """Apply `layers.dropout` with a rate of `1 - keep_prob`, and by default as in training.

    Args:
        inputs: A tensor of floats.
        keep_prob: The probability that an entry is kept.
        noise_shape: The shape of the draws, as in `layers.dropout`.
        is_training: Whether to drop entries; may be a tensor.
        scope: The result's name.
        seed: With a seed, every new session replays the same draws.

    Returns:
        A tensor of the same shape.

    Examples:
        >>> sorted(set(tf.contrib.layers.dropout(tf.ones([1000]), 0.25).eval().tolist()))
        [0.0, 4.0]
    """
    return dropout(inputs, 1 - keep_prob, noise_shape, seed, is_training, scope)
