"""How each ATen operator runs on calls of different sizes.

A rule is called once, while code is traced, with the operator and tensors whose sizes are symbols.
It returns the results, or `NotImplemented` to leave the call to torch's decomposition.
CONTRIBUTING.md shows how to write one.
"""

from treefold._trace.rules import (  # noqa: F401 (importing a module registers its rules)
    attention,
    convolution,
    factories,
    fourier,
    indexing,
    linalg,
    losses,
    norms,
    pointwise,
    pooling,
    products,
    recurrent,
    reductions,
    resampling,
    values,
    views,
)
from treefold._trace.rules.table import RULES

__all__ = ["RULES"]
