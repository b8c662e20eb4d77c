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
    dtype: Any = float32

    def _make(self, shape: list[int], dtype: DType) -> Tensor:
        return zeros(shape, dtype)


@dataclass(eq=False)
class ones_initializer(Initializer):
    dtype: Any = float32

    def _make(self, shape: list[int], dtype: DType) -> Tensor:
        return ones(shape, dtype)


@dataclass(eq=False)
class constant_initializer(Initializer):
    """If there are too few values, the last one repeats."""

    value: Any = 0
    dtype: Any = float32

    def _make(self, shape: list[int], dtype: DType) -> Tensor:
        return constant(self.value, dtype, shape)


@dataclass(eq=False)
class random_uniform_initializer(Initializer):
    minval: Any = 0
    maxval: Any = None
    seed: int | None = None
    dtype: Any = float32

    def _make(self, shape: list[int], dtype: DType) -> Tensor:
        return random_uniform(shape, self.minval, self.maxval, dtype, self.seed)


@dataclass(eq=False)
class truncated_normal_initializer(Initializer):
    mean: Any = 0.0
    stddev: Any = 1.0
    seed: int | None = None
    dtype: Any = float32

    def _make(self, shape: list[int], dtype: DType) -> Tensor:
        return truncated_normal(shape, self.mean, self.stddev, dtype, self.seed)


@dataclass(eq=False)
class glorot_uniform_initializer(Initializer):
    """Uniform within `sqrt(6 / (fan_in + fan_out))`."""

    seed: int | None = None
    dtype: Any = float32

    def _make(self, shape: list[int], dtype: DType) -> Tensor:
        limit = math.sqrt(6 / max(sum(_fans(shape)), 2))
        return random_uniform(shape, -limit, limit, dtype, self.seed)


@dataclass(eq=False)
class uniform_unit_scaling_initializer(Initializer):
    """Uniform within `factor * sqrt(3 / n)`, for `n` the product of all sizes but the last."""

    factor: float = 1.0
    seed: int | None = None
    dtype: Any = float32

    def _make(self, shape: list[int], dtype: DType) -> Tensor:
        limit = self.factor * math.sqrt(3 / max(math.prod(shape[:-1]), 1))
        return random_uniform(shape, -limit, limit, dtype, self.seed)


@dataclass(eq=False)
class random_normal_initializer(Initializer):
    mean: Any = 0.0
    stddev: Any = 1.0
    seed: int | None = None
    dtype: Any = float32

    def _make(self, shape: list[int], dtype: DType) -> Tensor:
        return random_normal(shape, self.mean, self.stddev, dtype, self.seed)


@dataclass(eq=False)
class variance_scaling_initializer(Initializer):
    """That of `contrib.layers`: a variance of about `factor` over the fan that `mode` names."""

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
    """A variance of `2 / (fan_in + fan_out)`."""
    return variance_scaling_initializer(1.0, "FAN_AVG", uniform, seed, dtype)


def _fans(shape: list[int]) -> tuple[int, int]:
    if len(shape) < 2:
        return math.prod(shape), math.prod(shape)
    return math.prod(shape[:-1]), math.prod(shape[:-2]) * shape[-1]
