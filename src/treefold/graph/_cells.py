"""Recurrent cells and dense layers, with TensorFlow's variable names and gate orders."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from treefold.graph._arrays import concat, split
from treefold.graph._build import builds
from treefold.graph._convert import convert, operand
from treefold.graph._dims import size_at, with_rank
from treefold.graph._dtypes import FLOATS
from treefold.graph._elementwise import sigmoid, tanh
from treefold.graph._initializers import (
    glorot_uniform_initializer,
    ones_initializer,
    zeros_initializer,
)
from treefold.graph._nest import flatten, map_nest
from treefold.graph._nn import relu
from treefold.graph._random import dropout
from treefold.graph._reductions import matmul
from treefold.graph._scopes import VariableScope, get_variable, variable_scope
from treefold.graph._shapes import TensorShape
from treefold.graph._sources import zeros
from treefold.graph._tensor import Tensor
from treefold.graph._variables import Variable

Activation = Callable[[Any], Any]
Scope = str | VariableScope | None


class LSTMStateTuple(NamedTuple):
    c: Any
    h: Any


class RNNCell:
    """A subclass gives `state_size`, `output_size` and `__call__(inputs, state, scope=None)`."""

    if TYPE_CHECKING:

        @property
        def state_size(self) -> Any: ...
        @property
        def output_size(self) -> Any: ...

    def __call__(self, inputs: Any, state: Any, scope: Scope = None) -> tuple[Any, Any]:
        """The output, and the new state."""
        raise NotImplementedError

    @builds
    def zero_state(self, batch_size: Any, dtype: Any) -> Any:
        return map_nest(lambda n: zeros([batch_size, *TensorShape(n)], dtype), self.state_size)


def _width(x: Tensor) -> int:
    if (width := size_at(x._dims, -1)) is None:
        raise ValueError(f"the last size of {x!r} must be known at build; set_shape can give it")
    return width


class _Gated(RNNCell):
    """A cell that makes its variables at its first call, and keeps them."""

    _name: str

    def __init__(self, num_units: int, activation: Activation | None) -> None:
        self._num_units, self._activation = int(num_units), activation or tanh
        self._variables: list[Variable] = []

    @property
    def output_size(self) -> Any:
        return self._num_units

    @builds
    def __call__(self, inputs: Any, state: Any, scope: Scope = None) -> tuple[Any, Any]:
        # Another cell's state may be the input.
        x = operand(concat(flatten(inputs), 1) if isinstance(inputs, tuple) else inputs, FLOATS)
        with_rank(x._dims, 2)
        if not self._variables:
            with variable_scope(scope, self._name):
                self._variables = self._create(_width(x) + self._num_units, x.dtype)
        return self._step(x, state)

    def _create(self, rows: int, dtype: Any) -> list[Variable]:
        raise NotImplementedError

    def _step(self, x: Tensor, state: Any) -> tuple[Any, Any]:
        raise NotImplementedError


def _affine(prefix: str, shape: list[int], dtype: Any, bias: Any) -> list[Variable]:
    kernel = get_variable(f"{prefix}kernel", shape, dtype)
    return [kernel, get_variable(f"{prefix}bias", shape[1:], dtype, bias)]


class BasicLSTMCell(_Gated):
    """The gates are in the order i, j, f, o, and the state is `(c, h)`."""

    _name = "basic_lstm_cell"

    def __init__(
        self,
        num_units: int,
        forget_bias: float = 1.0,
        state_is_tuple: bool = True,
        activation: Activation | None = None,
    ) -> None:
        super().__init__(num_units, activation)
        self._forget_bias, self._state_is_tuple = forget_bias, state_is_tuple

    @property
    def state_size(self) -> Any:
        n = self._num_units
        return LSTMStateTuple(n, n) if self._state_is_tuple else 2 * n

    def _create(self, rows: int, dtype: Any) -> list[Variable]:
        return _affine("", [rows, 4 * self._num_units], dtype, zeros_initializer)

    def _step(self, x: Tensor, state: Any) -> tuple[Any, Any]:
        kernel, bias = self._variables
        c, h = state if self._state_is_tuple else split(state, 2, 1)
        i, j, f, o = split(matmul(concat([x, h], 1), kernel) + bias, 4, 1)
        c = c * sigmoid(f + self._forget_bias) + sigmoid(i) * self._activation(j)
        h = self._activation(c) * sigmoid(o)
        return h, LSTMStateTuple(c, h) if self._state_is_tuple else concat([c, h], 1)


class GRUCell(_Gated):
    """Unlike in torch, the reset gate is applied before the candidate's product."""

    _name = "gru_cell"

    def __init__(self, num_units: int, activation: Activation | None = None) -> None:
        super().__init__(num_units, activation)

    @property
    def state_size(self) -> Any:
        return self._num_units

    def _create(self, rows: int, dtype: Any) -> list[Variable]:
        gates = _affine("gates/", [rows, 2 * self._num_units], dtype, ones_initializer)
        return gates + _affine("candidate/", [rows, self._num_units], dtype, zeros_initializer)

    def _step(self, x: Tensor, state: Any) -> tuple[Any, Any]:
        gates, gates_bias, kernel, bias = self._variables
        r, u = split(sigmoid(matmul(concat([x, state], 1), gates) + gates_bias), 2, 1)
        candidate = self._activation(matmul(concat([x, r * state], 1), kernel) + bias)
        h = u * state + (1 - u) * candidate
        return h, h


class DropoutWrapper(RNNCell):
    """Applies dropout to a cell's input and output, but not to its state."""

    def __init__(
        self,
        cell: RNNCell,
        input_keep_prob: Any = 1.0,
        output_keep_prob: Any = 1.0,
        *,
        seed: int | None = None,
    ) -> None:
        for keep in (input_keep_prob, output_keep_prob):
            if isinstance(keep, int | float) and not 0 < keep <= 1:
                raise ValueError(f"the probability to keep must be in (0, 1], not {keep}")
        self._cell, self._keep, self._seed = cell, (input_keep_prob, output_keep_prob), seed
        self._dropouts = 0

    @property
    def state_size(self) -> Any:
        return self._cell.state_size

    @property
    def output_size(self) -> Any:
        return self._cell.output_size

    def zero_state(self, batch_size: Any, dtype: Any) -> Any:
        return self._cell.zero_state(batch_size, dtype)

    def __call__(self, inputs: Any, state: Any, scope: Scope = None) -> tuple[Any, Any]:
        inputs = map_nest(partial(self._drop, self._keep[0]), inputs)
        output, state = self._cell(inputs, state, scope)
        return map_nest(partial(self._drop, self._keep[1]), output), state

    def _drop(self, keep: Any, x: Any) -> Any:
        if isinstance(keep, int | float) and keep == 1:
            return x
        self._dropouts += 1  # equal seeds would give equal masks
        return dropout(x, keep, seed=None if self._seed is None else self._seed + self._dropouts)


@builds
def fully_connected(
    inputs: Any, num_outputs: int, activation_fn: Activation | None = relu, *, scope: Scope = None
) -> Any:
    """`activation_fn(inputs @ weights + biases)`, on the last axis."""
    x = convert(inputs)
    with variable_scope(scope, "fully_connected"):
        shape = [_width(x), num_outputs]
        weights = get_variable("weights", shape, x.dtype, glorot_uniform_initializer)
        product = matmul(x[None], weights)[0] if x.shape.ndims == 1 else matmul(x, weights)
        y = product + get_variable("biases", shape[1:], x.dtype, zeros_initializer)
        return y if activation_fn is None else activation_fn(y)


def linear(
    inputs: Any, num_outputs: int, activation_fn: Activation | None = None, *, scope: Scope = None
) -> Any:
    """`fully_connected` without an activation."""
    return fully_connected(inputs, num_outputs, activation_fn, scope=scope)
