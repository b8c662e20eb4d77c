"""Ways to fill a new variable. Each is called with a shape, and gives a tensor."""

import math
from dataclasses import dataclass
from typing import Any

from treefold.graph._core.convert import constant
from treefold.graph._core.dtypes import DType, as_dtype, float32
from treefold.graph._core.shapes import TensorShape
from treefold.graph._core.tensor import Tensor
from treefold.graph._ops.random import random_normal, random_uniform, truncated_normal
from treefold.graph._ops.sources import ones, zeros


class Initializer:
    dtype: Any = float32

    def __call__(self, shape: Any, dtype: Any = None, partition_info: Any = None) -> Tensor:
        dtype = as_dtype(self.dtype if dtype is None else dtype)
        return self._make(TensorShape(shape).as_list(), dtype)

    def _make(self, shape: list[int], dtype: DType) -> Tensor:
        raise NotImplementedError


@dataclass(eq=False)
class zeros_initializer(Initializer):
    """Fills a variable with zeros.

    Args:
        dtype: Used if the call gives none; `get_variable` always gives one.

    Examples:
        >>> tf.zeros_initializer()([2]).eval().tolist()
        [0.0, 0.0]
    """

    dtype: Any = float32

    def _make(self, shape: list[int], dtype: DType) -> Tensor:
        return zeros(shape, dtype)


@dataclass(eq=False)
class ones_initializer(Initializer):
    """Fills a variable with ones.

    Args:
        dtype: Used if the call gives none; `get_variable` always gives one.

    Examples:
        >>> v = tf.get_variable("v", [2], initializer=tf.ones_initializer())
        >>> v.initial_value.eval().tolist()
        [1.0, 1.0]
    """

    dtype: Any = float32

    def _make(self, shape: list[int], dtype: DType) -> Tensor:
        return ones(shape, dtype)


@dataclass(eq=False)
class constant_initializer(Initializer):
    """Fills a variable with given values.

    Args:
        value: A number, list or array. If there are too few values, the last one repeats.
        dtype: Used if the call gives none; `get_variable` always gives one.

    Examples:
        >>> tf.constant_initializer([1, 2])([3]).eval().tolist()
        [1.0, 2.0, 2.0]
    """

    value: Any = 0
    dtype: Any = float32

    def _make(self, shape: list[int], dtype: DType) -> Tensor:
        return constant(self.value, dtype, shape)


@dataclass(eq=False)
class random_uniform_initializer(Initializer):
    """Fills a variable with uniform random numbers.

    Args:
        minval: The lowest value.
        maxval: The bound that values stay below. For floats it is 1 by default.
        seed: Makes the numbers repeatable.
        dtype: Used if the call gives none; `get_variable` always gives one.

    Examples:
        >>> x = tf.random_uniform_initializer(2, 3, seed=0)([100]).eval()
        >>> bool(2 <= x.min() < x.max() < 3)
        True
    """

    minval: Any = 0
    maxval: Any = None
    seed: int | None = None
    dtype: Any = float32

    def _make(self, shape: list[int], dtype: DType) -> Tensor:
        return random_uniform(shape, self.minval, self.maxval, dtype, self.seed)


@dataclass(eq=False)
class truncated_normal_initializer(Initializer):
    """Fills a variable with normal random numbers within two standard deviations of the mean.

    Args:
        mean: The mean.
        stddev: The standard deviation before the tails are cut off.
        seed: Makes the numbers repeatable.
        dtype: Used if the call gives none; `get_variable` always gives one.

    Examples:
        >>> x = tf.truncated_normal_initializer(stddev=0.5, seed=0)([1000]).eval()
        >>> bool(abs(x).max() <= 1)
        True
    """

    mean: Any = 0.0
    stddev: Any = 1.0
    seed: int | None = None
    dtype: Any = float32

    def _make(self, shape: list[int], dtype: DType) -> Tensor:
        return truncated_normal(shape, self.mean, self.stddev, dtype, self.seed)


@dataclass(eq=False)
class glorot_uniform_initializer(Initializer):
    """Fills a variable with uniform random numbers within `sqrt(6 / (fan_in + fan_out))`.

    Args:
        seed: Makes the numbers repeatable.
        dtype: Used if the call gives none; `get_variable` always gives one.

    Examples:
        >>> x = tf.glorot_uniform_initializer(seed=0)([300, 300]).eval()
        >>> round(x.max().item(), 3)
        0.1
    """

    seed: int | None = None
    dtype: Any = float32

    def _make(self, shape: list[int], dtype: DType) -> Tensor:
        limit = math.sqrt(6 / max(sum(_fans(shape)), 2))
        return random_uniform(shape, -limit, limit, dtype, self.seed)


@dataclass(eq=False)
class uniform_unit_scaling_initializer(Initializer):
    """Fills a variable with uniform random numbers within `factor * sqrt(3 / n)`.

    `n` is the product of all sizes but the last.

    Args:
        factor: Scales the bound.
        seed: Makes the numbers repeatable.
        dtype: Used if the call gives none; `get_variable` always gives one.

    Examples:
        >>> x = tf.uniform_unit_scaling_initializer(seed=0)([300, 100]).eval()
        >>> round(x.max().item(), 3)
        0.1
    """

    factor: float = 1.0
    seed: int | None = None
    dtype: Any = float32

    def _make(self, shape: list[int], dtype: DType) -> Tensor:
        limit = self.factor * math.sqrt(3 / max(math.prod(shape[:-1]), 1))
        return random_uniform(shape, -limit, limit, dtype, self.seed)


@dataclass(eq=False)
class random_normal_initializer(Initializer):
    """Fills a variable with normal random numbers.

    Args:
        mean: The mean.
        stddev: The standard deviation.
        seed: Makes the numbers repeatable.
        dtype: Used if the call gives none; `get_variable` always gives one.

    Examples:
        >>> x = tf.random_normal_initializer(5.0, 2.0, seed=0)([10000]).eval()
        >>> round(x.mean().item()), round(x.std().item())
        (5, 2)
    """

    mean: Any = 0.0
    stddev: Any = 1.0
    seed: int | None = None
    dtype: Any = float32

    def _make(self, shape: list[int], dtype: DType) -> Tensor:
        return random_normal(shape, self.mean, self.stddev, dtype, self.seed)


@dataclass(eq=False)
class variance_scaling_initializer(Initializer):
    """Fills a variable with random numbers whose variance is about `factor` over a fan.

    Args:
        factor: The variance times the fan.
        mode: The fan: "FAN_IN", "FAN_OUT", or "FAN_AVG" for their mean.
        uniform: Whether the numbers are uniform instead of truncated normal.
        seed: Makes the numbers repeatable.
        dtype: Used if the call gives none; `get_variable` always gives one.

    Raises:
        ValueError: When it is used, if `mode` is none of these.

    Examples:
        >>> x = tf.contrib.layers.variance_scaling_initializer(seed=0)([20, 1000]).eval()
        >>> round(x.var().item(), 2)
        0.1
    """

    factor: float = 2.0
    mode: str = "FAN_IN"
    uniform: bool = False
    seed: int | None = None
    dtype: Any = float32

    def _make(self, shape: list[int], dtype: DType) -> Tensor:
        into, out = _fans(shape)
        fans = {"FAN_IN": into, "FAN_OUT": out, "FAN_AVG": (into + out) / 2}
        if self.mode not in fans:
            raise ValueError(f"mode must be one of {', '.join(fans)}, not {self.mode!r}")
        variance = self.factor / max(fans[self.mode], 1)
        if self.uniform:
            return random_uniform(
                shape, -((3 * variance) ** 0.5), (3 * variance) ** 0.5, dtype, self.seed
            )
        return truncated_normal(shape, 0.0, (1.3 * variance) ** 0.5, dtype, self.seed)


def xavier_initializer(
    uniform: bool = True, seed: int | None = None, dtype: Any = float32
) -> Initializer:
    """Fills a variable with random numbers whose variance is about `2 / (fan_in + fan_out)`.

    Args:
        uniform: Whether the numbers are uniform instead of truncated normal.
        seed: Makes the numbers repeatable.
        dtype: Used if the call gives none; `get_variable` always gives one.

    Returns:
        An initializer.

    Examples:
        >>> x = tf.contrib.layers.xavier_initializer(seed=0)([100, 100]).eval()
        >>> round(x.var().item(), 3)
        0.01
    """
    return variance_scaling_initializer(1.0, "FAN_AVG", uniform, seed, dtype)


def _fans(shape: list[int]) -> tuple[int, int]:
    if len(shape) < 2:
        return math.prod(shape), math.prod(shape)
    return math.prod(shape[:-1]), math.prod(shape[:-2]) * shape[-1]
