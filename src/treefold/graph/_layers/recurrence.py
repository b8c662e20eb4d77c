"""Run a cell over sequences. Past its length, a sequence has zero outputs and keeps its state."""

from typing import Any

from treefold.graph._core.build import builds
from treefold.graph._core.convert import convert
from treefold.graph._core.dtypes import int32
from treefold.graph._core.nest import flatten, map_nest, pack
from treefold.graph._core.tensor import Tensor
from treefold.graph._layers.cells import RNNCell
from treefold.graph._layers.dense import Scope, known_size
from treefold.graph._ops.arrays import transpose
from treefold.graph._ops.control import while_loop
from treefold.graph._ops.coordinates import reverse, reverse_sequence
from treefold.graph._ops.elementwise import cast, where
from treefold.graph._ops.sources import zeros_like
from treefold.graph._ops.tensor_array import TensorArray
from treefold.graph._state.scopes import variable_scope


def _first_state(cell: RNNCell, given: Any, dtype: Any, x: Tensor, axis: int) -> Any:
    if given is not None:
        return map_nest(convert, given)
    if dtype is None:
        raise ValueError("without an initial_state, give its dtype")
    return cell.zero_state(known_size(x, axis), dtype)


def _step(cell: RNNCell, x: Any, state: Any, time: Any, lengths: Tensor | None) -> tuple[Any, Any]:
    output, new = cell(x, state)
    if lengths is None:
        return output, pack(state, flatten(new))
    goes_on = time < lengths
    kept = [where(goes_on, *pair) for pair in zip(flatten(new), flatten(state), strict=True)]
    # Zeros that are made from the output itself are on its device.
    output = map_nest(lambda y: where(goes_on, y, zeros_like(y, optimize=False)), output)
    return output, pack(state, kept)


def _swapped(x: Tensor) -> Tensor:
    if x._dims is None:
        raise ValueError(f"the rank of {x!r} must be known at build; set_shape can give it")
    return transpose(x, [1, 0, *range(2, len(x._dims))])


@builds
def dynamic_rnn(
    cell: RNNCell,
    inputs: Any,
    sequence_length: Any = None,
    initial_state: Any = None,
    dtype: Any = None,
    parallel_iterations: int | None = None,
    swap_memory: bool = False,
    time_major: bool = False,
    scope: Scope = None,
) -> tuple[Any, Any]:
    """Run a cell over a batch of sequences, in a loop whose length may differ from run to run.

    Args:
        cell: The cell to apply at each step.
        inputs: A tensor of `[batch, time, ...]`, or a structure of them. A list is a structure.
        sequence_length: Each sequence's length. Past it, outputs are zero and the state stays.
        initial_state: The first state. By default it is zeros.
        dtype: The dtype of that state of zeros, and of the outputs.
        parallel_iterations: Ignored.
        swap_memory: Ignored.
        time_major: The inputs and outputs are `[time, batch, ...]` instead.
        scope: The variable scope; by default `rnn`.

    Returns:
        All outputs, as `[batch, time, output_size]`, and the last state.

    Raises:
        ValueError: There is neither an `initial_state` nor a `dtype`.

    Examples:
        >>> cell = tf.contrib.rnn.GRUCell(4)
        >>> outputs, state = tf.nn.dynamic_rnn(cell, tf.ones([2, 3, 5]), [3, 1], dtype=tf.float32)
        >>> sess.run(tf.global_variables_initializer())
        >>> sess.run(outputs).any(axis=2).tolist()
        [[True, True, True], [True, False, False]]
    """
    with variable_scope(scope or "rnn"):
        xs = [convert(x) if time_major else _swapped(convert(x)) for x in flatten(inputs)]
        lengths = None if sequence_length is None else cast(sequence_length, int32)
        state, steps = _first_state(cell, initial_state, dtype, xs[0], 1), known_size(xs[0], 0)
        given, outputs = [TensorArray(x.dtype, steps).unstack(x) for x in xs], []

        def body(time: Tensor, flat: list[Tensor], arrays: list[TensorArray]) -> Any:
            x = pack(inputs, [array.read(time) for array in given])
            output, new = _step(cell, x, pack(state, flat), time, lengths)
            outputs.append(output)
            pairs = zip(arrays, flatten(output), strict=True)
            return time + 1, flatten(new), [array.write(time, y) for array, y in pairs]

        arrays = [
            TensorArray(dtype or flatten(state)[0].dtype, steps) for _ in flatten(cell.output_size)
        ]
        _, flat, arrays = while_loop(lambda t, *_: t < steps, body, (0, flatten(state), arrays))
        ys = [array.stack() if time_major else _swapped(array.stack()) for array in arrays]
        return pack(outputs[-1], ys), pack(state, flat)


@builds
def static_rnn(
    cell: RNNCell,
    inputs: Any,
    initial_state: Any = None,
    dtype: Any = None,
    sequence_length: Any = None,
    scope: Scope = None,
) -> tuple[list[Any], Any]:
    """Run a cell over a list of inputs, with operations of its own for each step.

    Args:
        cell: The cell to apply at each step.
        inputs: A list with a tensor of `[batch, ...]` for each step.
        initial_state: The first state. By default it is zeros.
        dtype: The dtype of that state of zeros.
        sequence_length: Each sequence's length. Past it, outputs are zero and the state stays.
        scope: The variable scope; by default `rnn`.

    Returns:
        A list of outputs, and the last state.

    Raises:
        ValueError: There is neither an `initial_state` nor a `dtype`.

    Examples:
        >>> cell = tf.contrib.rnn.GRUCell(4)
        >>> outputs, state = tf.nn.static_rnn(cell, [tf.ones([2, 5])] * 3, dtype=tf.float32)
        >>> len(outputs), state.shape.as_list()
        (3, [2, 4])
    """
    with variable_scope(scope or "rnn") as own:
        state, outputs = (
            _first_state(cell, initial_state, dtype, convert(flatten(inputs)[0]), 0),
            [],
        )
        lengths = None if sequence_length is None else cast(sequence_length, int32)
        for time, x in enumerate(inputs):
            output, state = _step(cell, x, state, time, lengths)
            outputs.append(output)
            own.reuse_variables()
        return outputs, state


@builds
def bidirectional_dynamic_rnn(
    cell_fw: RNNCell,
    cell_bw: RNNCell,
    inputs: Any,
    sequence_length: Any = None,
    initial_state_fw: Any = None,
    initial_state_bw: Any = None,
    dtype: Any = None,
    parallel_iterations: int | None = None,
    swap_memory: bool = False,
    time_major: bool = False,
    scope: Scope = None,
) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
    """Run one cell forwards over a batch of sequences, and another backwards.

    Args:
        cell_fw: The cell that starts at each sequence's start.
        cell_bw: The cell that starts at each sequence's end.
        inputs: A tensor of `[batch, time, ...]`, or a structure of them. A list is a structure.
        sequence_length: Each sequence's length. Past it, outputs are zero and the state stays.
        initial_state_fw: The first state of `cell_fw`. By default it is zeros.
        initial_state_bw: The same for `cell_bw`.
        dtype: The dtype of those states of zeros, and of the outputs.
        parallel_iterations: Ignored.
        swap_memory: Ignored.
        time_major: The inputs and outputs are `[time, batch, ...]` instead.
        scope: The variable scope; by default `bidirectional_rnn`.

    Returns:
        A pair of outputs, both in the order of the inputs, and a pair of last states.

    Raises:
        ValueError: An initial state is missing, and there is no `dtype`.

    Examples:
        >>> fw, bw, x = tf.contrib.rnn.GRUCell(4), tf.contrib.rnn.GRUCell(6), tf.ones([2, 3, 5])
        >>> outputs, states = tf.nn.bidirectional_dynamic_rnn(fw, bw, x, dtype=tf.float32)
        >>> [y.shape.as_list() for y in outputs]
        [[2, 3, 4], [2, 3, 6]]
    """

    def backwards(x: Any) -> Tensor:
        if sequence_length is None:
            return reverse(x, [int(not time_major)])
        return reverse_sequence(
            x, cast(sequence_length, int32), int(not time_major), int(time_major)
        )

    def run(cell: RNNCell, xs: Any, state: Any, name: str) -> Any:
        return dynamic_rnn(
            cell, xs, sequence_length, state, dtype, time_major=time_major, scope=name
        )

    with variable_scope(scope or "bidirectional_rnn"):
        forward, first = run(cell_fw, inputs, initial_state_fw, "fw")
        backward, second = run(cell_bw, map_nest(backwards, inputs), initial_state_bw, "bw")
        return (forward, map_nest(backwards, backward)), (first, second)
