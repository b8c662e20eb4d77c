"""Optimizers with TensorFlow's update rules, which differ from torch's in small ways."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import torch

from treefold.graph._build import builds, control_dependencies, graph_of, group, name_scope
from treefold.graph._convert import convert, operand
from treefold.graph._dims import merge, with_rank
from treefold.graph._dtypes import FLOATS, NUMBERS, int64
from treefold.graph._gradients import gradients
from treefold.graph._graph import Graph, get_default_graph
from treefold.graph._nest import flatten
from treefold.graph._run import Run
from treefold.graph._scopes import AUTO_REUSE, VariableScope, get_variable, variable_scope
from treefold.graph._slices import IndexedSlices, to_dense
from treefold.graph._sources import fill
from treefold.graph._tensor import RUN, Operand, Operation, Plain
from treefold.graph._variables import Variable, assign_add, trainable_variables

Tensors = Sequence[torch.Tensor]


class Optimizer:
    """The base of the optimizers. Their numbers may be tensors, which are read at each step."""

    _by_rows: ClassVar[bool] = True
    """Whether a sparse gradient changes only its own rows."""

    def __init__(self, name: str, settings: Sequence[Any], state: Sequence[float] = ()) -> None:
        """`state` gives the starting value of each tensor that is kept per variable."""
        self._name, self._settings, self._starts = name, settings, state
        self._states: dict[Variable, list[Variable]] = {}

    def minimize(
        self,
        loss: Any,
        global_step: Variable | None = None,
        var_list: Iterable[Variable] | None = None,
        name: str | None = None,
    ) -> Operation:
        """An operation that takes one step."""
        return self.apply_gradients(self.compute_gradients(loss, var_list), global_step, name)

    @builds
    def compute_gradients(
        self, loss: Any, var_list: Iterable[Variable] | None = None
    ) -> list[tuple[Any, Variable]]:
        """A `(gradient or None, variable)` for each of `var_list`, or each trainable variable."""
        variables = trainable_variables() if var_list is None else var_list
        variables = flatten(variables if isinstance(variables, Variable) else list(variables))
        if not variables:
            raise ValueError("there are no variables to optimize")
        return list(zip(gradients(operand(loss, FLOATS), variables), variables, strict=True))

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Variable]],
        global_step: Variable | None = None,
        name: str | None = None,
    ) -> Operation:
        """An operation that takes one step. Its state needs initialising after this call."""
        pairs = [(g, variable) for g, variable in grads_and_vars if g is not None]
        if not pairs:
            raise ValueError("no variable has a gradient; does the loss depend on any?")
        if odd := [variable for _, variable in pairs if not isinstance(variable, Variable)]:
            raise TypeError(f"only variables can be optimized, not {odd[0]!r:.80}")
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
        with name_scope(None), variable.graph._at(device=variable.device):
            return Variable(
                lambda: fill(variable.shape, convert(start, variable.dtype)),
                trainable=False,
                name=f"{variable.op.name}/{self._name}",
            )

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


class GradientDescentOptimizer(Optimizer):
    def __init__(self, learning_rate: Any, *, name: str = "GradientDescent") -> None:
        super().__init__(name, [learning_rate])

    def _update(self, w: torch.Tensor, g: torch.Tensor, state: Tensors, *settings: Any) -> Tensors:
        return [w.sub(g, alpha=settings[0])]


class MomentumOptimizer(Optimizer):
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
    """Unlike in torch, `epsilon` is added before the bias correction."""

    _by_rows = False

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
        self._steps: dict[Graph, Variable] = {}

    def _step_settings(self) -> Sequence[Any]:
        if (graph := get_default_graph()) not in self._steps:
            with name_scope(None):
                self._steps[graph] = Variable(0, False, name=f"{self._name}_steps", dtype=int64)
        return [*self._settings, assign_add(self._steps[graph], 1)]

    def _update(self, w: torch.Tensor, g: torch.Tensor, state: Tensors, *settings: Any) -> Tensors:
        rate, beta1, beta2, epsilon, steps = settings
        mean = state[0].lerp(g, 1 - beta1)
        squares = (state[1] * beta2).addcmul_(g, g, value=1 - beta2)
        rate *= math.sqrt(1 - beta2**steps) / (1 - beta1**steps)
        return w.addcdiv(mean, squares.sqrt().add_(epsilon), value=-rate), mean, squares


def get_or_create_global_step() -> Variable:
    """The graph's count of steps, which `minimize` advances when it is given it."""
    for variable in get_default_graph().get_collection("variables", "global_step:0$"):
        found: Variable = variable
        return found
    with variable_scope(VariableScope(), reuse=AUTO_REUSE):
        return get_variable("global_step", [], int64, trainable=False)
