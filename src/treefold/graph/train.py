"""Optimizers and checkpoints."""

from typing import TYPE_CHECKING

from treefold.graph._left_out import explain_missing
from treefold.graph._training.decay import (
    exponential_decay,
    inverse_time_decay,
    natural_exp_decay,
    piecewise_constant,
    polynomial_decay,
)
from treefold.graph._training.global_step import (
    get_global_step,
    get_or_create_global_step,
    global_step,
)
from treefold.graph._training.optimizer import Optimizer
from treefold.graph._training.optimizers import (
    AdadeltaOptimizer,
    AdagradDAOptimizer,
    AdagradOptimizer,
    AdamOptimizer,
    FtrlOptimizer,
    GradientDescentOptimizer,
    MomentumOptimizer,
    RMSPropOptimizer,
)
from treefold.graph._training.saver import (
    Saver,
    checkpoint_exists,
    get_checkpoint_state,
    latest_checkpoint,
)
from treefold.graph._training.supervisor import Supervisor

__all__ = [
    "AdadeltaOptimizer",
    "AdagradDAOptimizer",
    "AdagradOptimizer",
    "AdamOptimizer",
    "FtrlOptimizer",
    "GradientDescentOptimizer",
    "MomentumOptimizer",
    "Optimizer",
    "RMSPropOptimizer",
    "Saver",
    "Supervisor",
    "checkpoint_exists",
    "exponential_decay",
    "get_checkpoint_state",
    "get_global_step",
    "get_or_create_global_step",
    "global_step",
    "inverse_time_decay",
    "latest_checkpoint",
    "natural_exp_decay",
    "piecewise_constant",
    "polynomial_decay",
]

if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)
