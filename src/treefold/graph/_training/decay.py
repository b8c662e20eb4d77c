"""Learning rates that follow the global step."""

from collections.abc import Callable, Sequence
from typing import Any

from treefold.graph._core.build import builds
from treefold.graph._core.convert import convert, operand, stack
from treefold.graph._core.dtypes import FLOATS, float32, float64, int32
from treefold.graph._core.tensor import Tensor, TensorLike
from treefold.graph._ops.declarations import named
from treefold.graph._ops.elementwise import cast, ceil, exp, floor, identity, maximum, minimum, pow
from treefold.graph._ops.indexing import gather
from treefold.graph._ops.reductions import reduce_sum


def _progress(rate: Any, step: Any, steps: Any, staircase: bool) -> tuple[Tensor, Tensor]:
    if step is None:
        raise ValueError("a decay needs a global_step")
    rate = operand(convert(rate, float32), FLOATS)
    share = cast(step, rate.dtype) / cast(steps, rate.dtype)
    return rate, floor(share) if staircase else share


_DOCSTRING = """Make a learning rate {}.

Args:
    learning_rate: The rate at step 0.
    global_step: The number of steps taken.
    decay_steps: The steps in one period; `t` is `global_step / decay_steps`.
    decay_rate: {}.
    staircase: Use the whole part of `t`.

Returns:
    `learning_rate {}`.

Raises:
    ValueError: `global_step` is None.

Examples:
    >>> round(float(sess.run(tf.train.{kind}(1.0, 200, 100, 0.5))), 3)
    {}
"""


def _decay(
    kind: str, decayed: Callable[[Tensor, TensorLike, Tensor], Tensor], *about: str
) -> Callable[..., Tensor]:
    """`decayed` takes the first rate, `decay_rate` and `t`. `about` fills the docstring's gaps."""

    def function(
        learning_rate: TensorLike,
        global_step: TensorLike,
        decay_steps: TensorLike,
        decay_rate: TensorLike,
        staircase: bool = False,
        name: str | None = None,
    ) -> Tensor:
        rate, t = _progress(learning_rate, global_step, decay_steps, staircase)
        return identity(decayed(rate, decay_rate, t), name)

    return named(kind, function, _DOCSTRING.format(*about, kind=kind))


exponential_decay = _decay(
    "exponential_decay",
    lambda rate, decay, t: rate * pow(decay, t),
    "that shrinks by a factor in each period",
    "The factor",
    "* decay_rate ** t",
    "0.25",
)
inverse_time_decay = _decay(
    "inverse_time_decay",
    lambda rate, decay, t: rate / (1 + t * decay),
    "whose inverse grows evenly with the steps",
    "What the divisor grows by in a period",
    "/ (1 + decay_rate * t)",
    "0.5",
)
natural_exp_decay = _decay(
    "natural_exp_decay",
    lambda rate, decay, t: rate * exp(-t * decay),
    "whose logarithm falls evenly with the steps",
    "What the logarithm falls by in a period",
    "* exp(-decay_rate * t)",
    "0.368",
)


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
    """Make a learning rate that falls to a final value in a given number of steps.

    Args:
        learning_rate: The rate at step 0.
        global_step: The number of steps taken.
        decay_steps: The steps that the fall takes; `t` is `global_step / decay_steps`, at most 1.
        end_learning_rate: The final rate.
        power: The curve's exponent; 1 gives a straight line.
        cycle: After `decay_steps`, aim at their next multiple instead of staying at the end.

    Returns:
        `(learning_rate - end_learning_rate) * (1 - t) ** power + end_learning_rate`.

    Raises:
        ValueError: `global_step` is None.

    Examples:
        >>> rates = [tf.train.polynomial_decay(1.0, step, 100, 0.5) for step in (0, 50, 200)]
        >>> [float(x) for x in sess.run(rates)]
        [1.0, 0.75, 0.5]
    """
    rate, t = _progress(learning_rate, global_step, decay_steps, False)
    t = t / maximum(ceil(t), 1) if cycle else minimum(t, 1)
    return identity((rate - end_learning_rate) * pow(1 - t, power) + end_learning_rate, name)


@builds
def piecewise_constant(
    x: Any, boundaries: Sequence[Any], values: Sequence[Any], name: str | None = None
) -> Tensor:
    """Choose a value by the interval that a step lies in.

    Args:
        x: A scalar, usually the global step.
        boundaries: The ends of the intervals, in rising order.
        values: A value for each interval, so one more than there are boundaries.

    Returns:
        The first value up to and at the first boundary, then the second, and so on.

    Raises:
        ValueError: There is not exactly one more value than boundaries.

    Examples:
        >>> rates = [tf.train.piecewise_constant(step, [10], [1.0, 0.5]) for step in (10, 11)]
        >>> [float(x) for x in sess.run(rates)]
        [1.0, 0.5]
    """
    if len(values) != len(boundaries) + 1:
        raise ValueError(f"{len(boundaries)} boundaries need one more value, not {len(values)}")
    passed = cast(x, float64) > cast(stack(boundaries), float64)
    return gather(stack(values), reduce_sum(cast(passed, int32)), name=name)
