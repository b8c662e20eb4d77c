"""Activations and losses. Classes lie on the last axis, and losses are never averaged."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F

from treefold.graph._core.build import builds, make, static
from treefold.graph._core.convert import axis_of, convert, indices_of, integer, operand, operands
from treefold.graph._core.dims import Dims, merge, replace, size_at, with_rank
from treefold.graph._core.dtypes import FLOATS, NUMBERS, DType, boolean, float32, int32
from treefold.graph._core.tensor import Operation, Tensor, TensorLike
from treefold.graph._ops.declarations import About, docstring, named, tensor_of
from treefold.graph._ops.elementwise import (
    add,
    cast,
    equal,
    maximum,
    multiply,
    rsqrt,
    square,
    stop_gradient,
)
from treefold.graph._ops.indexing import gather
from treefold.graph._ops.reductions import either, matmul, reduce_mean, reduce_sum


class Activation(Protocol):
    def __call__(self, features: TensorLike, name: str | None = None) -> Tensor: ...


def _activation(
    kind: str, compute: Callable[..., torch.Tensor], allowed: Sequence[DType], about: About
) -> Activation:
    def function(features: TensorLike, name: str | None = None) -> Tensor:
        x = operand(features, allowed)
        return make(kind.capitalize(), compute, [x], x.dtype, x._dims, name)

    doc = docstring(f"nn.{kind}", about, "A tensor of the same shape.", features=tensor_of(allowed))
    return named(kind, function, doc)


relu = _activation(
    "relu", torch.relu, NUMBERS, ("Replace negative numbers by zero.", "[-1, 2]", "[0, 2]")
)
relu6 = _activation(
    "relu6", F.relu6, NUMBERS, ("Limit numbers to the range from 0 to 6.", "[-1, 9]", "[0, 6]")
)
elu = _activation(
    "elu", F.elu, FLOATS, ("Replace each negative `x` by `exp(x) - 1`.", "-100.0", "-1.0")
)
softplus = _activation(
    "softplus", F.softplus, FLOATS, ("Compute `log(1 + exp(x))`, a smooth `relu`.", "50.0", "50.0")
)


@builds
def leaky_relu(features: Any, alpha: float = 0.2, name: str | None = None) -> Tensor:
    """Scale the negative numbers, and keep the others.

    Args:
        features: A tensor of floats.
        alpha: The slope below zero.

    Returns:
        A tensor of the same shape.

    Examples:
        >>> tf.nn.leaky_relu([-4.0, 2.0], alpha=0.25).eval().tolist()
        [-1.0, 2.0]
    """
    x = operand(features, FLOATS)
    return make("LeakyRelu", F.leaky_relu, [x, float(alpha)], x.dtype, x._dims, name)


@builds
def l2_normalize(
    x: Any, axis: Any = None, epsilon: float = 1e-12, name: str | None = None, dim: Any = None
) -> Tensor:
    """Scale a tensor to a 2-norm of 1.

    Args:
        x: A tensor of floats.
        axis: The axis or axes of the norm. By default, all.
        epsilon: The least sum of squares to use.
        dim: An older name for `axis`.

    Returns:
        `x / sqrt(max(sum(x ** 2), epsilon))`.

    Examples:
        >>> tf.nn.l2_normalize([[0.0, 4.0], [-2.0, 0.0]], axis=1).eval().tolist()
        [[0.0, 1.0], [-1.0, 0.0]]
    """
    x = operand(x, FLOATS)
    return multiply(
        x, rsqrt(maximum(reduce_sum(square(x), either(axis, dim), True), epsilon)), name
    )


def zero_fraction(value: Any, name: str | None = None) -> Tensor:
    """The share of a tensor's entries that are zero.

    Args:
        value: A tensor of numbers.

    Returns:
        A `float32` scalar.

    Examples:
        >>> tf.nn.zero_fraction([0, 1, 2, 3]).eval().tolist()
        0.25
    """
    return reduce_mean(cast(equal(value, 0), float32), name=name)


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


@builds
def top_k(input: Any, k: Any = 1, sorted: bool = True, name: str | None = None) -> TopK:
    """Find the largest numbers on the last axis. Equal ones keep their order.

    Args:
        input: A tensor of numbers.
        k: How many to find.
        sorted: Ignored: the largest always comes first.

    Returns:
        A named tuple of the `values` and their `int32` `indices`.

    Examples:
        >>> values, indices = tf.nn.top_k([10, 30, 20], k=2)
        >>> values.eval().tolist(), indices.eval().tolist()
        ([30, 20], [1, 2])
    """

    def compute(x: torch.Tensor, count: int) -> Any:
        values, places = x.sort(dim=-1, descending=True, stable=True)
        return values.narrow(-1, 0, count), places.narrow(-1, 0, count).int()

    x, count = operand(input, NUMBERS), integer(k)
    results = [(dtype, replace(x._dims, -1, (static(count),))) for dtype in (x.dtype, int32)]
    return TopK(*Operation("TopKV2", name, compute, [x, count], results, many=True).outputs)


@builds
def in_top_k(predictions: Any, targets: Any, k: Any, name: str | None = None) -> Tensor:
    """For each row, whether fewer than `k` classes score higher than its target.

    Args:
        predictions: Float scores, `[batch, classes]`.
        targets: A class for each row.
        k: The number of places that count.

    Returns:
        A `bool` vector. It is false where the target's score is not finite.

    Examples:
        >>> tf.nn.in_top_k([[0.1, 0.9], [0.8, 0.2]], [1, 1], 1).eval().tolist()
        [True, False]
    """

    def compute(x: torch.Tensor, targets: torch.Tensor, count: int) -> torch.Tensor:
        own = x.gather(1, targets.long()[:, None])
        return ((x > own).sum(1) < count) & own[:, 0].isfinite()

    arguments = [x := operand(predictions, FLOATS), indices_of(targets), integer(k)]
    return make("InTopKV2", compute, arguments, boolean, with_rank(x._dims, 2)[:1], name)


@builds
def softmax(logits: Any, axis: int = -1, name: str | None = None, dim: Any = None) -> Tensor:
    """Turn scores into probabilities.

    Args:
        logits: Float scores.
        axis: The axis of the classes.
        dim: An older name for `axis`.

    Returns:
        `exp(logits)`, divided by its sum over `axis`.

    Examples:
        >>> tf.nn.softmax([3.0, 3.0]).eval().tolist()
        [0.5, 0.5]
    """
    x, axis = operand(logits, FLOATS), _class_axis(axis, dim)
    return make("Softmax", torch.softmax, [x, axis_of(axis)], x.dtype, _with_axis, name)


@builds
def log_softmax(logits: Any, axis: int = -1, name: str | None = None, dim: Any = None) -> Tensor:
    """Turn scores into log-probabilities.

    Args:
        logits: Float scores.
        axis: The axis of the classes.
        dim: An older name for `axis`.

    Returns:
        The logarithm of `softmax(logits)`, computed so that large scores do not overflow.

    Examples:
        >>> tf.nn.log_softmax([1000.0, 0.0]).eval().tolist()
        [0.0, -1000.0]
    """
    x, axis = operand(logits, FLOATS), _class_axis(axis, dim)
    return make("LogSoftmax", torch.log_softmax, [x, axis_of(axis)], x.dtype, _with_axis, name)


def _class_axis(axis: int | None, dim: int | None) -> Any:
    found = either(None if axis == -1 else axis, dim)
    return -1 if found is None else found


def _with_axis(dims: Dims, axis: int) -> Dims:
    size_at(dims, axis)
    return dims


@builds
def l2_loss(t: Any, name: str | None = None) -> Tensor:
    """Half the sum of a tensor's squares.

    Args:
        t: A tensor of floats.

    Returns:
        A scalar.

    Examples:
        >>> tf.nn.l2_loss([3.0, 4.0]).eval().tolist()
        12.5
    """
    x = operand(t, FLOATS)
    return make("L2Loss", lambda x: (x * x).sum() / 2, [x], x.dtype, (), name)


@builds
def xw_plus_b(x: Any, weights: Any, biases: Any, name: str | None = None) -> Tensor:
    """Multiply by a matrix and add a vector.

    Args:
        x: The inputs, `[batch, in]`.
        weights: A matrix, `[in, out]`.
        biases: A vector, `[out]`.

    Returns:
        `matmul(x, weights) + biases`.

    Examples:
        >>> tf.nn.xw_plus_b([[1, 2]], [[10], [100]], [5]).eval().tolist()
        [[215]]
    """
    x, weights, biases = operands([x, weights, biases], NUMBERS)
    product = matmul(x, weights)
    merge((size_at(product._dims, -1),), with_rank(biases._dims, 1))
    return add(product, biases, name or "xw_plus_b")


@builds
def embedding_lookup(params: Any, ids: Any, name: str | None = None) -> Tensor:
    """Take rows of a table. The table's gradient is an `IndexedSlices`.

    Args:
        params: The table, or a list that holds it as its only tensor or variable.
        ids: Row numbers of any shape, which must not be negative.

    Returns:
        A tensor with the shape of `ids`, then that of a row.

    Examples:
        >>> tf.nn.embedding_lookup(tf.constant([[1, 2], [3, 4]]), [1, 1, 0]).eval().tolist()
        [[3, 4], [3, 4], [1, 2]]
    """
    if isinstance(params, list | tuple) and len(params) == 1 and hasattr(params[0], "graph"):
        params = params[0]  # a table in one partition
    return gather(params, ids, name=name or "embedding_lookup")


@builds
def softmax_cross_entropy_with_logits(
    *, labels: Any, logits: Any, name: str | None = None
) -> Tensor:
    """The cross-entropy of `softmax(logits)` against a distribution over the classes.

    The gradient is `softmax(logits) - labels`, whatever the labels sum to. They get none.

    Args:
        labels: Probabilities, in the shape of `logits`.
        logits: Float scores, with the classes on the last axis.

    Returns:
        The losses, without the last axis. They are not averaged.

    Examples:
        >>> loss = tf.nn.softmax_cross_entropy_with_logits(labels=[[0, 1]], logits=[[50.0, 0.0]])
        >>> loss.eval().tolist()
        [50.0]
    """

    def compute(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        loss = -(labels * logits.log_softmax(-1)).sum(-1)
        if not logits.requires_grad:
            return loss
        normaliser = (logits - logits.detach().amax(-1, True)).logsumexp(-1)
        return loss + (1 - labels.sum(-1)) * (normaliser - normaliser.detach())

    def shape(logits: Dims, labels: Dims) -> Dims:
        return replace(merge(logits, labels), -1, ())

    x = operand(logits, FLOATS)
    arguments = [x, stop_gradient(cast(convert(labels, x.dtype), x.dtype))]
    return make("SoftmaxCrossEntropy", compute, arguments, x.dtype, shape, name, check=True)


@builds
def softmax_cross_entropy_with_logits_v2(
    labels: Any, logits: Any, name: str | None = None
) -> Tensor:
    """As `softmax_cross_entropy_with_logits`, with a gradient for the labels too.

    Args:
        labels: Probabilities, in the shape of `logits`.
        logits: Float scores, with the classes on the last axis.

    Returns:
        The losses, without the last axis. They are not averaged.

    Examples:
        >>> labels = tf.constant([[0.0, 1.0]])
        >>> tf.nn.softmax_cross_entropy_with_logits_v2(labels, [[50.0, 0.0]]).eval().tolist()
        [50.0]
    """
    x = operand(logits, FLOATS)
    labels = cast(convert(labels, x.dtype), x.dtype)
    zero = reduce_sum((stop_gradient(labels) - labels) * stop_gradient(log_softmax(x)), -1)
    return add(softmax_cross_entropy_with_logits(labels=labels, logits=x), zero, name)


@builds
def sparse_softmax_cross_entropy_with_logits(
    *, labels: Any, logits: Any, name: str | None = None
) -> Tensor:
    """The cross-entropy of `softmax(logits)` against the number of the right class.

    Args:
        labels: Integers in `[0, classes)`, in the shape of `logits` without its last axis.
        logits: Float scores, with the classes on the last axis.

    Returns:
        A loss for each label. They are not averaged.

    Examples:
        >>> z = [[50.0, 0.0]]
        >>> tf.nn.sparse_softmax_cross_entropy_with_logits(labels=[1], logits=z).eval().tolist()
        [50.0]
    """

    def compute(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        # Not F.cross_entropy, which would pass over the label -100 in silence.
        return -logits.log_softmax(-1).gather(-1, labels.long()[..., None])[..., 0]

    def shape(logits: Dims, labels: Dims) -> Dims:
        return merge(replace(logits, -1, ()), labels)

    x = operand(logits, FLOATS)
    arguments = [x, indices_of(labels)]
    return make("SparseSoftmaxCrossEntropy", compute, arguments, x.dtype, shape, name, check=True)


@builds
def sigmoid_cross_entropy_with_logits(
    *, labels: Any, logits: Any, name: str | None = None
) -> Tensor:
    """The cross-entropy of `sigmoid(logits)`, with each entry a yes-or-no choice of its own.

    Args:
        labels: The probabilities of yes, in the shape and dtype of `logits`.
        logits: Float scores.

    Returns:
        A loss for each entry. They are not averaged.

    Examples:
        >>> tf.nn.sigmoid_cross_entropy_with_logits(labels=[0.0], logits=[50.0]).eval().tolist()
        [50.0]
    """

    def compute(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        # Torch's own loss rounds a small one away.
        return -(labels * F.logsigmoid(logits) + (1 - labels) * F.logsigmoid(-logits))

    xs = operands([logits, labels], FLOATS)
    return make("SigmoidCrossEntropy", compute, xs, xs[0].dtype, merge, name, check=True)
