"""Recurrent cells, with TensorFlow's variable names and gate orders."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from treefold.graph._core.build import builds
from treefold.graph._core.convert import operand
from treefold.graph._core.dims import with_rank
from treefold.graph._core.dtypes import FLOATS
from treefold.graph._core.nest import flatten, map_nest
from treefold.graph._core.shapes import TensorShape
from treefold.graph._core.tensor import Tensor
from treefold.graph._layers.dense import Activation, Scope, layer_scope, width
from treefold.graph._ops.arrays import concat, split
from treefold.graph._ops.elementwise import clip_by_value, sigmoid, tanh
from treefold.graph._ops.random import dropout
from treefold.graph._ops.reductions import matmul
from treefold.graph._ops.sources import zeros
from treefold.graph._state.initializers import ones_initializer, zeros_initializer
from treefold.graph._state.scopes import AUTO_REUSE, VariableScope, get_variable, variable_scope
from treefold.graph._state.variables import Variable


class LSTMStateTuple(NamedTuple):
    """The state of an LSTM, as a named pair.

    Attributes:
        c: The memory.
        h: The last output.

    Examples:
        >>> tf.contrib.rnn.BasicLSTMCell(3).state_size
        LSTMStateTuple(c=3, h=3)
    """

    c: Any
    h: Any


class RNNCell:
    """The base of the recurrent cells, which map an input and a state to an output and a state.

    A subclass gives `state_size`, `output_size` and `__call__(inputs, state, scope=None)`.
    Or it gives `call(inputs, state)`, which runs in a variable scope that all its calls share.

    Examples:
        >>> class Total(tf.contrib.rnn.RNNCell):
        ...     state_size = output_size = 1
        ...     def call(self, inputs, state):
        ...         return inputs + state, inputs + state
        >>> sess.run(tf.nn.dynamic_rnn(Total(), tf.ones([1, 2, 1]), dtype=tf.float32)[0]).tolist()
        [[[1.0], [2.0]]]
    """

    _scope: VariableScope | None = None
    _reuse: Any = None
    _name: str | None = None

    def __init__(self, name: str | None = None, _reuse: Any = None) -> None:
        self._name, self._reuse = name or self._name, _reuse

    if TYPE_CHECKING:

        @property
        def state_size(self) -> Any: ...
        @property
        def output_size(self) -> Any: ...

    @builds
    def __call__(self, inputs: Any, state: Any, scope: Scope = None) -> tuple[Any, Any]:
        """The output, and the new state."""
        default = (
            self._name
            or re.sub("(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", type(self).__name__).lower()
        )
        with layer_scope(self._scope or scope, default.strip("_"), self._reuse) as own:
            result = self.call(inputs, state)
        self._scope = replace(own, reuse=AUTO_REUSE)
        return result

    def call(self, inputs: Any, state: Any) -> tuple[Any, Any]:
        """Build one step, and return the output and the new state. Calling the cell runs this."""
        raise NotImplementedError

    @builds
    def zero_state(self, batch_size: Any, dtype: Any) -> Any:
        """Make a state of zeros.

        Args:
            batch_size: The number of rows, as a number or a tensor.
            dtype: The dtype of the state.

        Returns:
            Tensors in the structure of `state_size`.
        """
        return map_nest(lambda n: zeros([batch_size, *TensorShape(n)], dtype), self.state_size)


class _Gated(RNNCell):
    """A cell that makes its variables at its first call, and keeps them."""

    _name: str

    def __init__(
        self, num_units: int, activation: Activation | None, reuse: Any, name: str | None
    ) -> None:
        super().__init__(name, reuse)
        self._num_units, self._activation = int(num_units), activation or tanh
        self._variables: list[Variable] = []

    @property
    def output_size(self) -> Any:
        return self._num_units

    def call(self, inputs: Any, state: Any) -> tuple[Any, Any]:
        # Another cell's state may be the input.
        x = operand(concat(flatten(inputs), 1) if isinstance(inputs, tuple) else inputs, FLOATS)
        with_rank(x._dims, 2)
        if not self._variables:
            self._variables = self._create(width(x) + self.output_size, x.dtype)
        return self._step(x, state)

    def _create(self, rows: int, dtype: Any) -> list[Variable]:
        raise NotImplementedError

    def _step(self, x: Tensor, state: Any) -> tuple[Any, Any]:
        raise NotImplementedError


def _affine(
    prefix: str, shape: list[int], dtype: Any, bias: Any, initializer: Any = None
) -> list[Variable]:
    kernel = get_variable(f"{prefix}kernel", shape, dtype, initializer)
    return [kernel, get_variable(f"{prefix}bias", shape[1:], dtype, bias)]


class BasicLSTMCell(_Gated):
    """A long short-term memory cell.

    The gates are in the order i, j, f, o, and the state is `(c, h)`.

    Args:
        num_units: The width of the output, and of each of `c` and `h`.
        forget_bias: Added to the forget gate before its sigmoid.
        state_is_tuple: If false, the state is one tensor, with `c` and `h` side by side.
        activation: The nonlinearity. None means `tanh`.
        reuse: Take the variables that already exist in the scope.

    Examples:
        >>> cell = tf.contrib.rnn.BasicLSTMCell(3)
        >>> output, state = cell(tf.ones([2, 5]), cell.zero_state(2, tf.float32))
        >>> output.shape.as_list(), state.c.shape.as_list()
        ([2, 3], [2, 3])
    """

    _name = "basic_lstm_cell"

    def __init__(
        self,
        num_units: int,
        forget_bias: float = 1.0,
        state_is_tuple: bool = True,
        activation: Activation | None = None,
        reuse: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(num_units, activation, reuse, name)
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


class LSTMCell(_Gated):
    """A `BasicLSTMCell` that may have peepholes, a projection of its output, and clipping.

    Args:
        num_units: The width of `c`, and without a projection of the output.
        use_peepholes: Let the gates i, f and o read `c`.
        cell_clip: The largest magnitude in `c`.
        initializer: For all weights but the bias.
        num_proj: The width to project the output and `h` to.
        proj_clip: The largest magnitude in the projected output.
        forget_bias: Added to the forget gate before its sigmoid.
        state_is_tuple: If false, the state is one tensor, with `c` and `h` side by side.
        activation: The nonlinearity. None means `tanh`.
        reuse: Take the variables that already exist in the scope.

    Examples:
        >>> cell = tf.contrib.rnn.LSTMCell(8, num_proj=3)
        >>> cell.output_size, cell.state_size
        (3, LSTMStateTuple(c=8, h=3))
    """

    _name = "lstm_cell"

    def __init__(
        self,
        num_units: int,
        use_peepholes: bool = False,
        cell_clip: float | None = None,
        initializer: Any = None,
        num_proj: int | None = None,
        proj_clip: float | None = None,
        *,
        forget_bias: float = 1.0,
        state_is_tuple: bool = True,
        activation: Activation | None = None,
        reuse: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(num_units, activation, reuse, name)
        self._forget_bias, self._state_is_tuple = forget_bias, state_is_tuple
        self._has_peepholes, self._initializer, self._num_proj = (
            use_peepholes,
            initializer,
            num_proj,
        )
        self._cell_clip, self._proj_clip = cell_clip, proj_clip

    @property
    def output_size(self) -> Any:
        return self._num_proj or self._num_units

    @property
    def state_size(self) -> Any:
        sizes = LSTMStateTuple(self._num_units, self.output_size)
        return sizes if self._state_is_tuple else sum(sizes)

    def _create(self, rows: int, dtype: Any) -> list[Variable]:
        n, initializer = self._num_units, self._initializer
        made = _affine("", [rows, 4 * n], dtype, zeros_initializer, initializer)
        for gate in "fio" if self._has_peepholes else "":
            made.append(get_variable(f"w_{gate}_diag", [n], dtype, initializer))
        if self._num_proj:
            made.append(get_variable("projection/kernel", [n, self._num_proj], dtype, initializer))
        return made

    def _step(self, x: Tensor, state: Any) -> tuple[Any, Any]:
        kernel, bias, *others = self._variables
        c, h = state if self._state_is_tuple else split(state, [self._num_units, -1], 1)
        i, j, f, o = split(matmul(concat([x, h], 1), kernel) + bias, 4, 1)
        if self._has_peepholes:
            f, i = f + others[0] * c, i + others[1] * c
        c = c * sigmoid(f + self._forget_bias) + sigmoid(i) * self._activation(j)
        c = _clipped(c, self._cell_clip)
        h = self._activation(c) * sigmoid(o + others[2] * c if self._has_peepholes else o)
        if self._num_proj:
            h = _clipped(matmul(h, others[-1]), self._proj_clip)
        return h, LSTMStateTuple(c, h) if self._state_is_tuple else concat([c, h], 1)


def _clipped(x: Tensor, limit: float | None) -> Tensor:
    return x if limit is None else clip_by_value(x, -limit, limit)


class BasicRNNCell(_Gated):
    """The plainest recurrent cell.

    `activation(concat([x, h]) @ kernel + bias)` is both the output and the state.

    Args:
        num_units: The width of the output and of the state.
        activation: The nonlinearity. None means `tanh`.
        reuse: Take the variables that already exist in the scope.

    Examples:
        >>> cell = tf.contrib.rnn.BasicRNNCell(3)
        >>> output, state = cell(tf.ones([2, 5]), cell.zero_state(2, tf.float32))
        >>> output.shape.as_list(), output is state
        ([2, 3], True)
    """

    _name = "basic_rnn_cell"

    def __init__(
        self,
        num_units: int,
        activation: Activation | None = None,
        reuse: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(num_units, activation, reuse, name)

    @property
    def state_size(self) -> Any:
        return self._num_units

    def _create(self, rows: int, dtype: Any) -> list[Variable]:
        return _affine("", [rows, self._num_units], dtype, zeros_initializer)

    def _step(self, x: Tensor, state: Any) -> tuple[Any, Any]:
        h = self._activation(matmul(concat([x, state], 1), self._variables[0]) + self._variables[1])
        return h, h


class GRUCell(_Gated):
    """A gated recurrent unit, whose output is also its state.

    Unlike in torch, the reset gate is applied before the candidate's product.

    Args:
        num_units: The width of the output and of the state.
        activation: The candidate's nonlinearity. None means `tanh`.
        reuse: Take the variables that already exist in the scope.
        kernel_initializer: For both kernels.
        bias_initializer: For both biases. By default the gates' is 1, and the candidate's 0.

    Examples:
        >>> cell = tf.contrib.rnn.GRUCell(3)
        >>> output, state = cell(tf.ones([2, 5]), cell.zero_state(2, tf.float32))
        >>> [x.op.name for x in tf.trainable_variables()[::2]]
        ['gru_cell/gates/kernel', 'gru_cell/candidate/kernel']
    """

    _name = "gru_cell"

    _kernel_initializer: Any = None
    _bias_initializer: Any = None

    def __init__(
        self,
        num_units: int,
        activation: Activation | None = None,
        reuse: Any = None,
        kernel_initializer: Any = None,
        bias_initializer: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(num_units, activation, reuse, name)
        self._kernel_initializer, self._bias_initializer = kernel_initializer, bias_initializer

    @property
    def state_size(self) -> Any:
        return self._num_units

    def _create(self, rows: int, dtype: Any) -> list[Variable]:
        n, kernel, bias = self._num_units, self._kernel_initializer, self._bias_initializer
        gates = _affine("gates/", [rows, 2 * n], dtype, bias or ones_initializer, kernel)
        return gates + _affine("candidate/", [rows, n], dtype, bias or zeros_initializer, kernel)

    def _step(self, x: Tensor, state: Any) -> tuple[Any, Any]:
        gates, gates_bias, kernel, bias = self._variables
        r, u = split(sigmoid(matmul(concat([x, state], 1), gates) + gates_bias), 2, 1)
        candidate = self._activation(matmul(concat([x, r * state], 1), kernel) + bias)
        h = u * state + (1 - u) * candidate
        return h, h


class DropoutWrapper(RNNCell):
    """Applies dropout to a cell's input and output, but not to its state.

    Args:
        cell: The cell to wrap.
        input_keep_prob: The chance to keep each number of the input; may be a tensor.
        output_keep_prob: The same for the output.
        seed: Makes the masks repeatable.

    Raises:
        ValueError: A probability is a number outside (0, 1].

    Examples:
        >>> cell = tf.contrib.rnn.DropoutWrapper(tf.contrib.rnn.GRUCell(99), output_keep_prob=0.5)
        >>> step = cell(tf.ones([1, 2]), cell.zero_state(1, tf.float32))
        >>> sess.run(tf.global_variables_initializer())
        >>> output, state = sess.run(step)
        >>> np.unique(output[state != 0] / state[state != 0]).tolist()
        [0.0, 2.0]
    """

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
        """Make the wrapped cell's state of zeros."""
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


class MultiRNNCell(RNNCell):
    """Cells in a stack, each of which reads the output of the one before.

    Args:
        cells: The cells, from the one that reads the input to the one that gives the output.
        state_is_tuple: If false, the state is one tensor, as each cell's must then be.

    Raises:
        ValueError: There are no cells.

    Examples:
        >>> cell = tf.contrib.rnn.MultiRNNCell([tf.contrib.rnn.GRUCell(n) for n in (4, 3)])
        >>> cell.output_size, cell.state_size
        (3, (4, 3))
    """

    def __init__(self, cells: Sequence[RNNCell], state_is_tuple: bool = True) -> None:
        if not cells:
            raise ValueError("a MultiRNNCell needs at least one cell")
        self._cells, self._state_is_tuple = list(cells), state_is_tuple

    @property
    def state_size(self) -> Any:
        sizes = tuple(cell.state_size for cell in self._cells)
        return sizes if self._state_is_tuple else sum(sizes)

    @property
    def output_size(self) -> Any:
        return self._cells[-1].output_size

    def call(self, inputs: Any, state: Any) -> tuple[Any, Any]:
        """Build one step of each cell, and return the last one's output and all new states."""
        if not self._state_is_tuple:
            state = split(state, [cell.state_size for cell in self._cells], 1)
        states = []
        for number, (cell, own) in enumerate(zip(self._cells, state, strict=True)):
            with variable_scope(f"cell_{number}"):
                inputs, new = cell(inputs, own)
            states.append(new)
        return inputs, tuple(states) if self._state_is_tuple else concat(states, 1)
