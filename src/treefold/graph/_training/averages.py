"""Moving averages of variables and tensors."""

from collections.abc import Iterable
from functools import partial

from treefold.graph._core.build import builds, group, name_scope
from treefold.graph._core.convert import operand
from treefold.graph._core.dtypes import FLOATS, float32
from treefold.graph._core.graph import GraphKeys, add_to_collection
from treefold.graph._core.tensor import Operation, Tensor, TensorLike
from treefold.graph._ops.elementwise import cast, minimum
from treefold.graph._ops.sources import zeros
from treefold.graph._state.variables import (
    Variable,
    global_variables,
    moving_average_variables,
    trainable_variables,
)
from treefold.graph._training.optimizer import new_slot


class ExponentialMovingAverage:
    """Keeps averages in variables. A variable's starts at its first value, and a tensor's at zero.

    Args:
        decay: The share of an average that an update keeps.
        num_updates: If given, the decay is at most `(1 + num_updates) / (10 + num_updates)`.

    Examples:
        >>> w, averages = tf.Variable(0.0), tf.train.ExponentialMovingAverage(0.75)
        >>> with tf.control_dependencies([w.assign(4.0)]):
        ...     update = averages.apply([w])
        >>> sess.run(tf.global_variables_initializer())
        >>> sess.run(update)
        >>> float(sess.run(averages.average(w)))
        1.0
    """

    def __init__(
        self,
        decay: TensorLike,
        num_updates: "TensorLike | None" = None,
        *,
        name: str = "ExponentialMovingAverage",
    ) -> None:
        self._decay, self._num_updates, self.name = decay, num_updates, name
        self._averages: dict[Variable | Tensor, Variable] = {}

    @builds
    def apply(self, var_list: Iterable[Variable | Tensor] | None = None) -> Operation:
        """Build the update of some averages, whose variables need initialising after this call.

        Args:
            var_list: Floating-point variables or tensors; by default the trainable variables.

        Returns:
            An operation that moves each average towards the current value.
        """
        with name_scope(self.name) as scope:
            decay, updates = cast(self._decay, float32), []
            if self._num_updates is not None:
                count = cast(self._num_updates, float32)
                decay = minimum(decay, (1 + count) / (10 + count))
            for x in dict.fromkeys(trainable_variables() if var_list is None else var_list):
                value = operand(x, FLOATS)
                average = self._averages[x] if x in self._averages else self._start(x)
                change = (average.read_value() - value) * cast(1 - decay, x.dtype)
                updates.append(average.assign_sub(change))
            return group(updates, name=scope)

    def average(self, var: Variable | Tensor) -> Variable | None:
        """Give the variable that holds an average, or None if `apply` has made none."""
        return self._averages.get(var)

    def average_name(self, var: Variable | Tensor) -> str:
        """Give the name that an average has, or would have in the current name scope."""
        if var in self._averages:
            return self._averages[var].op.name
        return f"{var.graph._place.prefix}{var.op.name}/{self.name}"

    def variables_to_restore(
        self, moving_avg_variables: Iterable[Variable] | None = None
    ) -> dict[str, Variable]:
        """Make a `var_list` with which a `Saver` sets variables to their saved averages.

        Args:
            moving_avg_variables: Those variables; by default the trainable and the averaged ones.

        Returns:
            Those by their averages' names, and the other global variables by their own.
        """
        default = trainable_variables() + moving_average_variables()
        chosen = dict.fromkeys(default if moving_avg_variables is None else moving_avg_variables)
        others = {x.op.name: x for x in global_variables() if x not in chosen}
        return others | {self.average_name(x): x for x in chosen}

    def _start(self, x: Variable | Tensor) -> Variable:
        if isinstance(x, Variable):
            add_to_collection(GraphKeys.MOVING_AVERAGE_VARIABLES, x)
        start = x.initialized_value if isinstance(x, Variable) else partial(zeros, x.shape, x.dtype)
        return self._averages.setdefault(x, new_slot(x, self.name, start))
