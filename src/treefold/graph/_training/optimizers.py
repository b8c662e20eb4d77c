"""Optimizers with TensorFlow's update rules, which differ from torch's in small ways."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from treefold.graph._core.build import control_dependencies, untuned
from treefold.graph._core.dtypes import float64, int64
from treefold.graph._core.graph import Graph, get_default_graph
from treefold.graph._core.tensor import Operand
from treefold.graph._ops.elementwise import cast, identity, multiply
from treefold.graph._state.variables import Variable, assign, assign_add
from treefold.graph._training.optimizer import FormerNames, Optimizer, Tensors


class GradientDescentOptimizer(Optimizer):
    """Subtracts the gradient times the learning rate.

    Args:
        learning_rate: The factor of each step.

    Examples:
        >>> w = tf.Variable(1.0)
        >>> step = tf.train.GradientDescentOptimizer(0.1).minimize(w * w)
        >>> sess.run(tf.global_variables_initializer())
        >>> sess.run(step)
        >>> round(float(sess.run(w)), 3)
        0.8
    """

    @untuned
    def __init__(self, learning_rate: Any, *, name: str = "GradientDescent") -> None:
        super().__init__(name, [learning_rate])

    def _update(self, w: torch.Tensor, g: torch.Tensor, state: Tensors, *settings: Any) -> Tensors:
        return [w.sub(g, alpha=settings[0])]


class MomentumOptimizer(Optimizer):
    """Steps along a velocity, which becomes `momentum * velocity + gradient` at each step.

    Args:
        learning_rate: The factor of each step.
        momentum: The share of the velocity that a step keeps.
        use_nesterov: Step along `gradient + momentum * velocity`, with the new velocity.

    Examples:
        >>> w = tf.Variable(1.0)
        >>> step = tf.train.MomentumOptimizer(0.1, 0.5).minimize(w)
        >>> sess.run(tf.global_variables_initializer())
        >>> for _ in range(2):
        ...     sess.run(step)
        >>> round(float(sess.run(w)), 3)  # steps of 0.1 and 0.15
        0.75
    """

    @untuned
    def __init__(
        self,
        learning_rate: Any,
        momentum: Any,
        *,
        use_nesterov: bool = False,
        name: str = "Momentum",
    ) -> None:
        super().__init__(name, [learning_rate, momentum, use_nesterov], state=[0])

    def _update(self, w: torch.Tensor, g: torch.Tensor, state: Tensors, *settings: Any) -> Tensors:
        rate, momentum, nesterov = settings
        velocity = g.add(state[0], alpha=momentum)
        direction = g.add(velocity, alpha=momentum) if nesterov else velocity
        return w.sub(direction, alpha=rate), velocity


class AdagradOptimizer(Optimizer):
    """Divides each gradient by the root of the sum of its squares so far.

    Args:
        learning_rate: The factor of each step.
        initial_accumulator_value: What that sum starts at.

    Raises:
        ValueError: `initial_accumulator_value` is not positive.

    Examples:
        >>> w = tf.Variable(1.0)
        >>> step = tf.train.AdagradOptimizer(0.1, 9.0).minimize(4 * w)
        >>> sess.run(tf.global_variables_initializer())
        >>> sess.run(step)
        >>> round(float(sess.run(w)), 3)
        0.92
    """

    @untuned
    def __init__(
        self, learning_rate: Any, initial_accumulator_value: float = 0.1, *, name: str = "Adagrad"
    ) -> None:
        if initial_accumulator_value <= 0:
            raise ValueError("initial_accumulator_value must be positive: there is no epsilon")
        super().__init__(name, [learning_rate], state=[initial_accumulator_value])

    def _update(self, w: torch.Tensor, g: torch.Tensor, state: Tensors, *settings: Any) -> Tensors:
        squares = state[0].addcmul(g, g)
        return w.addcdiv(g, squares.sqrt(), value=-settings[0]), squares


class RMSPropOptimizer(Optimizer):
    """Divides each gradient by the root of a moving average of its squares, which starts at 1.

    Args:
        learning_rate: The factor of each step.
        decay: The share of that average that a step keeps.
        momentum: The share of the last step that is added to the next.
        epsilon: Added to the average, under the root.

    Examples:
        >>> w = tf.Variable(1.0)
        >>> step = tf.train.RMSPropOptimizer(0.1).minimize(w * w)
        >>> sess.run(tf.global_variables_initializer())
        >>> sess.run(step)
        >>> round(float(sess.run(w)), 3)
        0.825
    """

    @untuned
    def __init__(
        self,
        learning_rate: Any,
        decay: Any = 0.9,
        momentum: Any = 0.0,
        epsilon: Any = 1e-10,
        *,
        name: str = "RMSProp",
    ) -> None:
        super().__init__(name, [learning_rate, decay, momentum, epsilon], state=[1, 0])

    def _update(self, w: torch.Tensor, g: torch.Tensor, state: Tensors, *settings: Any) -> Tensors:
        rate, decay, momentum, epsilon = settings
        squares = (state[0] * decay).addcmul_(g, g, value=1 - decay)
        velocity = (state[1] * momentum).addcdiv_(g, (squares + epsilon).sqrt_(), value=rate)
        return w - velocity, squares, velocity


class AdamOptimizer(Optimizer):
    """Steps by a moving average of the gradient, over the root of one of its squares.

    Unlike in torch, `epsilon` is added before the bias correction. Even with a sparse gradient,
    a step updates all rows.

    Args:
        learning_rate: The factor of each step.
        beta1: The share of the gradient's average that a step keeps.
        beta2: The same for the average of the squares.
        epsilon: Added to the root.

    Examples:
        >>> w = tf.Variable(1.0)
        >>> step = tf.train.AdamOptimizer(0.1).minimize(1000 * w)
        >>> sess.run(tf.global_variables_initializer())
        >>> sess.run(step)
        >>> round(float(sess.run(w)), 3)
        0.9
    """

    _by_rows = False

    @untuned
    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        epsilon: Any = 1e-8,
        *,
        name: str = "Adam",
    ) -> None:
        super().__init__(name, [learning_rate, beta1, beta2, epsilon], state=[0, 0])
        self._clocks: dict[Graph, list[Variable]] = {}

    def variables(self) -> list[Variable]:
        """List the variables that hold its state, with those for the bias correction first."""
        return [*(x for own in self._clocks.values() for x in own), *super().variables()]

    def _prepare(self) -> None:
        """The powers of the betas. If one is a tensor, and may change, a count of steps instead."""
        if (graph := get_default_graph()) in self._clocks:
            return
        former, betas = graph._extra(FormerNames).take(f"{self._name}_steps"), self._settings[1:3]
        if any(isinstance(x, Operand) for x in betas):
            self._clocks[graph] = [Variable(0, False, name=f"{self._name}_steps", dtype=int64)]
            self._clocks[graph][0]._former = former, None
            return
        self._clocks[graph] = []
        for number, beta in enumerate(map(float, betas), 1):
            self._clocks[graph].append(power := Variable(beta, False, name=f"beta{number}_power"))
            power._former = former, partial(_power_after, beta)

    def _step_settings(self) -> Sequence[Any]:
        clocks, betas = self._clocks[get_default_graph()], self._settings[1:3]
        if len(clocks) == 1:
            steps = cast(assign_add(clocks[0], 1), float64)
            return [*self._settings, *[cast(x, float64) ** steps for x in betas]]
        powers = [x.read_value() for x in clocks]
        with control_dependencies([*map(assign, clocks, map(multiply, powers, betas))]):
            return [*self._settings, *map(identity, powers)]

    def _update(self, w: torch.Tensor, g: torch.Tensor, state: Tensors, *settings: Any) -> Tensors:
        rate, beta1, beta2, epsilon, power1, power2 = settings
        mean = state[0].lerp(g, 1 - beta1)
        squares = (state[1] * beta2).addcmul_(g, g, value=1 - beta2)
        rate *= math.sqrt(1 - power2) / (1 - power1)
        return w.addcdiv(mean, squares.sqrt().add_(epsilon), value=-rate), mean, squares


def _power_after(beta: float, steps: torch.Tensor) -> torch.Tensor:
    return torch.tensor(beta ** (int(steps) + 1), dtype=torch.float32)


class AdadeltaOptimizer(Optimizer):
    """Scales each gradient by the size of recent changes over the size of recent gradients.

    Args:
        learning_rate: The factor of each step.
        rho: The share of both moving averages of squares that a step keeps.
        epsilon: Added to both averages, under the root.

    Examples:
        >>> w = tf.Variable(1.0)
        >>> step = tf.train.AdadeltaOptimizer(1.0, epsilon=1e-4).minimize(w * w)
        >>> sess.run(tf.global_variables_initializer())
        >>> sess.run(step)
        >>> round(float(sess.run(w)), 3)
        0.955
    """

    @untuned
    def __init__(
        self,
        learning_rate: Any = 0.001,
        rho: Any = 0.95,
        epsilon: Any = 1e-8,
        *,
        name: str = "Adadelta",
    ) -> None:
        super().__init__(name, [learning_rate, rho, epsilon], state=[0, 0])

    def _update(self, w: torch.Tensor, g: torch.Tensor, state: Tensors, *settings: Any) -> Tensors:
        rate, rho, epsilon = settings
        squares = state[0].lerp(g * g, 1 - rho)
        change = g * ((state[1] + epsilon) / (squares + epsilon)).sqrt()
        return w.sub(change, alpha=rate), squares, state[1].lerp(change * change, 1 - rho)


class FtrlOptimizer(Optimizer):
    """Follows the regularized leader (FTRL-Proximal), which can give sparse weights.

    Args:
        learning_rate: The factor of each step.
        learning_rate_power: The rate is scaled by the sum of squared gradients to this power.
        initial_accumulator_value: What that sum starts at.
        l1_regularization_strength: Draws weights to exactly zero.
        l2_regularization_strength: Shrinks weights.

    Examples:
        >>> w = tf.Variable(1.0)
        >>> step = tf.train.FtrlOptimizer(1.0, l1_regularization_strength=1.0).minimize(w * w)
        >>> sess.run(tf.global_variables_initializer())
        >>> sess.run(step)
        >>> round(float(sess.run(w)), 3)
        0.0
    """

    @untuned
    def __init__(
        self,
        learning_rate: Any,
        learning_rate_power: Any = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: Any = 0.0,
        l2_regularization_strength: Any = 0.0,
        *,
        name: str = "Ftrl",
    ) -> None:
        strengths = l1_regularization_strength, l2_regularization_strength
        super().__init__(
            name, [learning_rate, learning_rate_power, *strengths], [initial_accumulator_value, 0]
        )

    def _update(self, w: torch.Tensor, g: torch.Tensor, state: Tensors, *settings: Any) -> Tensors:
        rate, power, l1, l2 = settings
        squares = state[0].addcmul(g, g)
        linear = state[1] + g - (squares**-power - state[0] ** -power) / rate * w
        new = (l1 * linear.sign() - linear) / (squares**-power / rate + 2 * l2)
        return new.where(linear.abs() > l1, 0), squares, linear


class AdagradDAOptimizer(Optimizer):
    """Adagrad with dual averaging, which sets each weight from the sum of its gradients so far.

    Args:
        learning_rate: The factor of that sum.
        global_step: The number of steps taken, which scales the regularization.
        initial_gradient_squared_accumulator_value: What the sum of squared gradients starts at.
        l1_regularization_strength: Draws weights to exactly zero.
        l2_regularization_strength: Shrinks weights.

    Examples:
        >>> w, count = tf.Variable(1.0), tf.train.get_or_create_global_step()
        >>> step = tf.train.AdagradDAOptimizer(0.1, count, 9.0).minimize(4 * w, count)
        >>> sess.run(tf.global_variables_initializer())
        >>> sess.run(step)
        >>> round(float(sess.run(w)), 3)
        -0.08
    """

    @untuned
    def __init__(
        self,
        learning_rate: Any,
        global_step: Any,
        initial_gradient_squared_accumulator_value: float = 0.1,
        l1_regularization_strength: Any = 0.0,
        l2_regularization_strength: Any = 0.0,
        *,
        name: str = "AdagradDA",
    ) -> None:
        settings = (
            learning_rate,
            global_step,
            l1_regularization_strength,
            l2_regularization_strength,
        )
        super().__init__(name, settings, [0, initial_gradient_squared_accumulator_value])

    def _update(self, w: torch.Tensor, g: torch.Tensor, state: Tensors, *settings: Any) -> Tensors:
        rate, done, l1, l2 = settings
        total, squares, steps = state[0] + g, state[1].addcmul(g, g), done + 1
        shrunk = total.sign() * (total.abs() - l1 * steps).clamp(min=0)
        return -rate * shrunk / (l2 * steps * rate + squares.sqrt()), total, squares
