"""Optimizers and checkpoints."""

from treefold.graph._core.graph import replica_device_setter as replica_device_setter
from treefold.graph._training.averages import ExponentialMovingAverage as ExponentialMovingAverage
from treefold.graph._training.decay import (
    exponential_decay as exponential_decay,
    inverse_time_decay as inverse_time_decay,
    natural_exp_decay as natural_exp_decay,
    piecewise_constant as piecewise_constant,
    polynomial_decay as polynomial_decay,
)
from treefold.graph._training.global_step import (
    get_global_step as get_global_step,
    get_or_create_global_step as get_or_create_global_step,
    global_step as global_step,
)
from treefold.graph._training.optimizer import Optimizer as Optimizer
from treefold.graph._training.optimizers import (
    AdadeltaOptimizer as AdadeltaOptimizer,
    AdagradDAOptimizer as AdagradDAOptimizer,
    AdagradOptimizer as AdagradOptimizer,
    AdamOptimizer as AdamOptimizer,
    FtrlOptimizer as FtrlOptimizer,
    GradientDescentOptimizer as GradientDescentOptimizer,
    MomentumOptimizer as MomentumOptimizer,
    RMSPropOptimizer as RMSPropOptimizer,
)
from treefold.graph._training.saver import (
    Saver as Saver,
    checkpoint_exists as checkpoint_exists,
    get_checkpoint_state as get_checkpoint_state,
    latest_checkpoint as latest_checkpoint,
)
from treefold.graph._training.supervisor import Supervisor as Supervisor
