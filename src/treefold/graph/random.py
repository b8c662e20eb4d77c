"""The random operations, under their later names."""

from typing import TYPE_CHECKING

from treefold.graph._left_out import explain_missing
from treefold.graph._ops.random import multinomial, truncated_normal
from treefold.graph._ops.random import random_normal as normal
from treefold.graph._ops.random import random_uniform as uniform

__all__ = ["multinomial", "normal", "truncated_normal", "uniform"]


if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)
