"""Learning rates that follow the global step."""

from collections.abc import Sequence
from typing import Any

from treefold.graph._core.build import builds
from treefold.graph._core.convert import convert, operand, stack
from treefold.graph._core.dtypes import FLOATS, float32, float64, int32
from treefold.graph._core.tensor import Tensor
from treefold.graph._ops.elementwise import cast, ceil, exp, floor, identity, maximum, minimum, pow
from treefold.graph._ops.indexing import gather
from treefold.graph._ops.reductions import reduce_sum


def _progress(rate: Any, step: Any, steps: Any, staircase: bool) -> tuple[Tensor, Tensor]:
    if step is None:
        raise ValueError("a decay needs a global_step")
    rate = operand(convert(rate, float32), FLOATS)
    share = cast(step, rate.dtype) / cast(steps, rate.dtype)
    return rate, floor(share) if staircase else share


@builds
def exponential_decay(
    learning_rate: Any,
    global_step: Any,
    decay_steps: Any,
    decay_rate: Any,
    staircase: bool = False,
    name: str | None = None,
) -> Tensor:
    """`learning_rate * decay_rate ** t`, for `t = global_step / decay_steps`, or its whole part."""
    rate, t = _progress(learning_rate, global_step, decay_steps, staircase)
    return identity(rate * pow(decay_rate, t), name)


@builds
def inverse_time_decay(
    learning_rate: Any,
    global_step: Any,
    decay_steps: Any,
    decay_rate: Any,
    staircase: bool = False,
    name: str | None = None,
) -> Tensor:
    """`learning_rate / (1 + decay_rate * t)`."""
    rate, t = _progress(learning_rate, global_step, decay_steps, staircase)
    return identity(rate / (1 + decay_rate * t), name)


@builds
def natural_exp_decay(
    learning_rate: Any,
    global_step: Any,
    decay_steps: Any,
    decay_rate: Any,
    staircase: bool = False,
    name: str | None = None,
) -> Tensor:
    """`learning_rate * exp(-decay_rate * t)`."""
    rate, t = _progress(learning_rate, global_step, decay_steps, staircase)
    return identity(rate * exp(-decay_rate * t), name)


@builds
def polynomial_decay(
    learning_rate: Any,
    global_step: Any,
    decay_steps: Any,
    end_learning_rate: Any = 0.0001,
    power: Any = 1.0,
    cycle: bool = False,
    name: str | None = None,
) -> Tensor:
    """Falls as `(1 - t) ** power`. With `cycle` it then aims at the next multiple of the steps."""
    rate, t = _progress(learning_rate, global_step, decay_steps, False)
    t = t / maximum(ceil(t), 1) if cycle else minimum(t, 1)
    return identity((rate - end_learning_rate) * pow(1 - t, power) + end_learning_rate, name)


@builds
def piecewise_constant(
    x: Any, boundaries: Sequence[Any], values: Sequence[Any], name: str | None = None
) -> Tensor:
    """The first value up to and at the first boundary, then the second, and so on."""
    if len(values) != len(boundaries) + 1:
        raise ValueError(f"{len(boundaries)} boundaries need one more value, not {len(values)}")
    passed = cast(x, float64) > cast(stack(boundaries), float64)
    return gather(stack(values), reduce_sum(cast(passed, int32)), name=name)
