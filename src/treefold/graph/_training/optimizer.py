"""What all optimizers share: gradients, state, and sparse updates."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import torch

from treefold.graph._core.build import (
    builds,
    control_dependencies,
    graph_of,
    group,
    name_scope,
    untuned,
)
from treefold.graph._core.convert import convert, operand
from treefold.graph._core.dims import merge, with_rank
from treefold.graph._core.dtypes import FLOATS, NUMBERS
from treefold.graph._core.nest import flatten
from treefold.graph._core.tensor import RUN, Operand, Operation, Plain, Tensor
from treefold.graph._ops.slices import IndexedSlices, to_dense
from treefold.graph._ops.sources import fill
from treefold.graph._runtime.run import Run
from treefold.graph._state.gradients import gradients
from treefold.graph._state.scopes import get_variable_scope
from treefold.graph._state.variables import Variable, assign_add, trainable_variables

Tensors = Sequence[torch.Tensor]


class FormerNames(Counter[str]):
    """The names of a graph's optimizer state in checkpoints of version 1, which had no scopes."""

    def take(self, name: str) -> str:
        self[name] += 1
        return name if self[name] == 1 else f"{name}_{self[name] - 1}"


def new_slot(x: Variable | Tensor, name: str, start: Callable[[], Tensor]) -> Variable:
    """Make a variable for some state about `x`, under the name that TensorFlow gives it."""
    with name_scope(None), x.graph._at(device=x.device):
        slot = Variable(start, False, name=get_variable_scope()._inner(f"{x.op.name}/{name}"))
    slot._about = x.op.name
    return slot


class Optimizer:
    """The base of the optimizers. Their numbers may be tensors, which are read at each step.

    Make one of its subclasses. The starting values of their state must be plain numbers.

    Args:
        name: The name of its operations and state.
        settings: The numbers or scalar tensors that the update rule takes.
        state: The starting value of each tensor that is kept per variable.

    Examples:
        >>> w, optimizer = tf.Variable(1.0), tf.train.GradientDescentOptimizer(0.25)
        >>> pairs = [(tf.minimum(g, 1.0), x) for g, x in optimizer.compute_gradients(w * w)]
        >>> sess.run(tf.global_variables_initializer())
        >>> sess.run(optimizer.apply_gradients(pairs))
        >>> float(sess.run(w))
        0.75
    """

    GATE_NONE, GATE_OP, GATE_GRAPH = range(3)
    _by_rows: ClassVar[bool] = True
    """Whether a sparse gradient changes only its own rows."""

    def __init__(self, name: str, settings: Sequence[Any], state: Sequence[float] = ()) -> None:
        self._name, self._settings, self._starts = name, settings, state
        self._states: dict[Variable, list[Variable]] = {}

    @untuned
    def minimize(
        self,
        loss: Any,
        global_step: Variable | None = None,
        var_list: Iterable[Variable] | None = None,
        name: str | None = None,
    ) -> Operation:
        """Call `compute_gradients`, then `apply_gradients`.

        Args:
            loss: The floating-point tensor to lower.
            global_step: A variable to add 1 to after the step.
            var_list: The variables to train; by default the trainable ones.

        Returns:
            An operation that takes one step. Its state needs initialising after this call.

        Raises:
            ValueError: There are no variables, or the loss depends on none of them.
        """
        return self.apply_gradients(self.compute_gradients(loss, var_list), global_step, name)

    @builds
    def compute_gradients(
        self, loss: Any, var_list: Iterable[Variable] | None = None, *, grad_loss: Any = None
    ) -> list[tuple[Any, Variable]]:
        """Build the gradients of a loss.

        Args:
            loss: A floating-point tensor.
            var_list: The variables to train; by default the trainable ones.
            grad_loss: The gradient that arrives at `loss`; by default ones.

        Returns:
            A `(gradient or None, variable)` for each variable.

        Raises:
            ValueError: There are no variables.
        """
        variables = trainable_variables() if var_list is None else var_list
        variables = flatten(variables if isinstance(variables, Variable) else list(variables))
        if not variables:
            raise ValueError("there are no variables to optimize")
        return list(
            zip(gradients(operand(loss, FLOATS), variables, grad_loss), variables, strict=True)
        )

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Variable]],
        global_step: Variable | None = None,
        name: str | None = None,
    ) -> Operation:
        """Build the update of variables by their gradients.

        Args:
            grads_and_vars: `(gradient, variable)` pairs. Those with a gradient of None are skipped.
            global_step: A variable to add 1 to after the step.

        Returns:
            An operation that takes one step. Its state needs initialising after this call.

        Raises:
            ValueError: No variable has a gradient.
            TypeError: A pair's second item is not a variable.
        """
        pairs = [(g, variable) for g, variable in grads_and_vars if g is not None]
        if not pairs:
            raise ValueError("no variable has a gradient; does the loss depend on any?")
        if odd := [variable for _, variable in pairs if not isinstance(variable, Variable)]:
            raise TypeError(f"only variables can be optimized, not {odd[0]!r:.80}")
        with graph_of(pairs).as_default():
            self._prepare()
        with graph_of(pairs).as_default(), name_scope(name, self._name) as scope:
            settings = list(map(_setting, self._step_settings()))
            pairs = [
                (g if isinstance(g, IndexedSlices) else convert(g, x.dtype), x) for g, x in pairs
            ]
            updates: list[Any] = [self._apply(g, variable, settings) for g, variable in pairs]
            if global_step is not None:
                with control_dependencies(updates):
                    updates = [assign_add(global_step, 1)]
            return group(updates, name=scope)

    def variables(self) -> list[Variable]:
        """List the variables that hold its state."""
        return [x for state in self._states.values() for x in state]

    def _prepare(self) -> None:
        """Make any state that belongs to no variable."""

    def _step_settings(self) -> Sequence[Any]:
        return self._settings

    def _update(self, w: torch.Tensor, g: torch.Tensor, state: Tensors, *settings: Any) -> Tensors:
        """The variable's new value, then that of each part of its state."""
        raise NotImplementedError

    def _apply(self, gradient: Any, variable: Variable, settings: list[Any]) -> Operation:
        if variable not in self._states:
            self._states[variable] = [self._new_state(variable, start) for start in self._starts]
        sparse = isinstance(gradient, IndexedSlices)
        values = gradient.values if sparse else gradient
        operand(values, [variable.dtype])
        merge(values._dims, (None, *(variable._dims or ())[1:]) if sparse else variable._dims)
        variable._note_write()
        targets = [variable, *self._states[variable]]
        arguments = [RUN, targets, values, gradient.indices if sparse else None, *settings]
        return Operation(f"update_{variable.op.name}", None, self._step, arguments)

    def _new_state(self, variable: Variable, start: float) -> Variable:
        state = new_slot(
            variable, self._name, lambda: fill(variable.shape, convert(start, variable.dtype))
        )
        state._former = (
            variable.graph._extra(FormerNames).take(f"{variable.op.name}/{self._name}"),
            None,
        )
        return state

    @torch.no_grad()
    def _step(
        self,
        run: Run,
        variables: list[Variable],
        g: torch.Tensor,
        indices: torch.Tensor | None,
        *settings: Any,
    ) -> None:
        w, *state = map(run.read, variables)
        if indices is None or not self._by_rows:
            g = g if indices is None else to_dense(g, indices, w.shape)
            merge(w.shape, g.shape)
            for variable, new in zip(variables, self._update(w, g, state, *settings), strict=True):
                run.write(variable, new)
            return
        rows, places = indices.long().unique(return_inverse=True)
        w, *state = (x.index_select(0, rows) for x in (w, *state))
        news = self._update(w, to_dense(g, places, w.shape), state, *settings)
        for variable, new in zip(variables, news, strict=True):
            run.write_rows(variable, rows, new)


def _setting(value: Any) -> Any:
    if not isinstance(value, Operand):
        return float(value)
    x = operand(value, NUMBERS)
    with_rank(x._dims, 0)
    return Plain(x)
