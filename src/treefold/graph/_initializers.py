"""Ways to fill a new variable. Each is called with a shape, and gives a tensor."""

import math
from dataclasses import dataclass
from typing import Any

from treefold.graph._convert import constant
from treefold.graph._dtypes import DType, as_dtype, float32
from treefold.graph._random import random_uniform, truncated_normal
from treefold.graph._shapes import TensorShape
from treefold.graph._sources import ones, zeros
from treefold.graph._tensor import Tensor


class Initializer:
    def __call__(self, shape: Any, dtype: Any = None, partition_info: Any = None) -> Tensor:
        dtype = float32 if dtype is None else as_dtype(dtype)
        return self._make(TensorShape(shape).as_list(), dtype)

    def _make(self, shape: list[int], dtype: DType) -> Tensor:
        raise NotImplementedError


class zeros_initializer(Initializer):
    def _make(self, shape: list[int], dtype: DType) -> Tensor:
        return zeros(shape, dtype)


class ones_initializer(Initializer):
    def _make(self, shape: list[int], dtype: DType) -> Tensor:
        return ones(shape, dtype)


@dataclass(eq=False)
class constant_initializer(Initializer):
    """If there are too few values, the last one repeats."""

    value: Any = 0

    def _make(self, shape: list[int], dtype: DType) -> Tensor:
        return constant(self.value, dtype, shape)


@dataclass(eq=False)
class random_uniform_initializer(Initializer):
    minval: Any = 0
    maxval: Any = None
    seed: int | None = None

    def _make(self, shape: list[int], dtype: DType) -> Tensor:
        return random_uniform(shape, self.minval, self.maxval, dtype, self.seed)


@dataclass(eq=False)
class truncated_normal_initializer(Initializer):
    mean: Any = 0.0
    stddev: Any = 1.0
    seed: int | None = None

    def _make(self, shape: list[int], dtype: DType) -> Tensor:
        return truncated_normal(shape, self.mean, self.stddev, dtype, self.seed)


@dataclass(eq=False)
class glorot_uniform_initializer(Initializer):
    """Uniform within `sqrt(6 / (fan_in + fan_out))`."""

    seed: int | None = None

    def _make(self, shape: list[int], dtype: DType) -> Tensor:
        fans = sum(shape[-2:]) * math.prod(shape[:-2]) if len(shape) > 1 else 2 * math.prod(shape)
        limit = math.sqrt(6 / max(fans, 2))
        return random_uniform(shape, -limit, limit, dtype, self.seed)


@dataclass(eq=False)
class uniform_unit_scaling_initializer(Initializer):
    """Uniform within `factor * sqrt(3 / n)`, for `n` the product of all sizes but the last."""

    factor: float = 1.0
    seed: int | None = None

    def _make(self, shape: list[int], dtype: DType) -> Tensor:
        limit = self.factor * math.sqrt(3 / max(math.prod(shape[:-1]), 1))
        return random_uniform(shape, -limit, limit, dtype, self.seed)
