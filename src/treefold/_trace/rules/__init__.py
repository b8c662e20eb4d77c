"""How each ATen operator runs on calls of different sizes.

A rule has two parts. While code is traced, it gives the result's shape and guards what the operator
needs of sizes, or else calls simpler operators. At each step, its `run` computes on `Jagged`s, by
the operator itself on packed rows wherever that leaves the varying axes alone.
"""

from treefold._trace.rules import (
    attention,
    factories,
    indexing,
    losses,
    norms,
    pointwise,
    products,
    recurrent,
    reductions,
    views,
    windows,
)
from treefold._trace.rules.table import RULES

__all__ = [
    "RULES",
    "attention",
    "factories",
    "indexing",
    "losses",
    "norms",
    "pointwise",
    "products",
    "recurrent",
    "reductions",
    "views",
    "windows",
]
