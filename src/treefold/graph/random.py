"""The random operations, under their later names."""

from treefold.graph._ops.random import (
    multinomial,
    random_normal as normal,
    random_uniform as uniform,
    truncated_normal,
)

__all__ = ["multinomial", "normal", "truncated_normal", "uniform"]
