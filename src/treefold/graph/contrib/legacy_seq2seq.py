"""Decoders and losses over lists that have a tensor for each step."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from treefold.graph._core.build import builds, name_scope
from treefold.graph._core.tensor import Tensor, TensorLike
from treefold.graph._layers.cells import RNNCell
from treefold.graph._layers.dense import Scope
from treefold.graph._ops.arrays import reshape
from treefold.graph._ops.elementwise import add_n
from treefold.graph._ops.nn import sparse_softmax_cross_entropy_with_logits
from treefold.graph._state.scopes import variable_scope

__all__ = ["rnn_decoder", "sequence_loss_by_example"]
_State = TypeVar("_State")


@builds
def rnn_decoder(
    decoder_inputs: Sequence[Tensor],
    initial_state: _State,
    cell: RNNCell,
    loop_function: Callable[[Tensor, int], Tensor] | None = None,
    scope: Scope = None,
) -> tuple[list[Tensor], _State]:
    """Run a cell over a list of inputs, or over what follows from its own outputs.

    Args:
        decoder_inputs: A tensor of `[batch, ...]` for each step.
        initial_state: The first state.
        cell: The cell to apply at each step.
        loop_function: Makes each input but the first from the last output and the step's number.
        scope: The variable scope; by default `rnn_decoder`.

    Returns:
        A list of outputs, and the last state.

    Examples:
        >>> cell, x = tf.contrib.rnn.GRUCell(4), tf.ones([2, 4])
        >>> outputs, state = tf.contrib.legacy_seq2seq.rnn_decoder([x] * 3, x, cell)
        >>> len(outputs), state.shape.as_list()
        (3, [2, 4])
    """
    outputs: list[Tensor] = []
    state = initial_state
    with variable_scope(scope or "rnn_decoder") as own:
        for time, x in enumerate(decoder_inputs):
            if loop_function and outputs:
                with variable_scope("loop_function"):
                    x = loop_function(outputs[-1], time)
            output, state = cell(x, state)
            outputs.append(output)
            own.reuse_variables()
    return outputs, state


@builds
def sequence_loss_by_example(
    logits: Sequence[TensorLike],
    targets: Sequence[TensorLike],
    weights: Sequence[TensorLike],
    average_across_timesteps: bool = True,
    softmax_loss_function: Callable[..., Tensor] | None = None,
    name: str | None = None,
) -> Tensor:
    """Add up each sequence's weighted cross-entropies.

    Args:
        logits: For each step, floats of `[batch, classes]`.
        targets: For each step, the right classes.
        weights: For each step, a weight for each sequence.
        average_across_timesteps: Divide by the sum of a sequence's weights.
        softmax_loss_function: Called with `labels=` and `logits=` in place of the cross-entropy.

    Returns:
        A loss for each sequence.

    Examples:
        >>> loss = tf.contrib.legacy_seq2seq.sequence_loss_by_example
        >>> round(loss([[[0.0, 0.0]]], [[1]], [[2.0]]).eval().item(), 3)
        0.693
    """

    def entropy(labels: TensorLike, logits: TensorLike) -> Tensor:
        return sparse_softmax_cross_entropy_with_logits(labels=reshape(labels, [-1]), logits=logits)

    if not len(logits) == len(targets) == len(weights):
        raise ValueError("logits, targets and weights must have the same number of steps")
    with name_scope(name, "sequence_loss_by_example"):
        loss, steps = softmax_loss_function or entropy, zip(logits, targets, weights, strict=True)
        total = add_n([loss(labels=y, logits=x) * weight for x, y, weight in steps])
        return total / (add_n(weights) + 1e-12) if average_across_timesteps else total
