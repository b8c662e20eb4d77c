"""The random operations, under their later names."""

from treefold.graph._random import multinomial, truncated_normal
from treefold.graph._random import random_normal as normal
from treefold.graph._random import random_uniform as uniform

__all__ = ["multinomial", "normal", "truncated_normal", "uniform"]
