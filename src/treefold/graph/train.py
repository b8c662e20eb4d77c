"""Optimizers and checkpoints."""

from typing import TYPE_CHECKING

from treefold.graph._left_out import explain_missing
from treefold.graph._optimizers import (
    AdagradOptimizer,
    AdamOptimizer,
    GradientDescentOptimizer,
    MomentumOptimizer,
    Optimizer,
    RMSPropOptimizer,
    get_or_create_global_step,
)
from treefold.graph._saver import Saver, latest_checkpoint

__all__ = [
    "AdagradOptimizer",
    "AdamOptimizer",
    "GradientDescentOptimizer",
    "MomentumOptimizer",
    "Optimizer",
    "RMSPropOptimizer",
    "Saver",
    "get_or_create_global_step",
    "latest_checkpoint",
]

if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)
