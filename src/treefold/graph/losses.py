"""Losses that are weighted, reduced to a scalar, and added to `GraphKeys.LOSSES`."""

from typing import TypedDict, Unpack

import torch

from treefold.graph._core.build import builds, make, name_scope
from treefold.graph._core.convert import convert
from treefold.graph._core.dims import Dims, merge, show
from treefold.graph._core.graph import GraphKeys, add_to_collection, get_collection
from treefold.graph._core.tensor import Tensor, TensorLike
from treefold.graph._ops import nn
from treefold.graph._ops.arrays import shape, size, squeeze
from treefold.graph._ops.elementwise import add_n, cast, equal, not_equal, square
from treefold.graph._ops.reductions import reduce_sum

__all__ = [
    "Reduction",
    "compute_weighted_loss",
    "get_regularization_loss",
    "get_total_loss",
    "mean_squared_error",
    "sigmoid_cross_entropy",
    "softmax_cross_entropy",
    "sparse_softmax_cross_entropy",
]


class Reduction:
    """The ways to combine weighted losses. `MEAN` divides their sum by that of the weights.

    Examples:
        >>> total = tf.losses.compute_weighted_loss([1.0, 2.0], reduction=tf.losses.Reduction.SUM)
        >>> total.eval().item()
        3.0
    """

    NONE, SUM, MEAN = "none", "weighted_sum", "weighted_mean"
    SUM_OVER_BATCH_SIZE = "weighted_sum_over_batch_size"
    SUM_BY_NONZERO_WEIGHTS = SUM_OVER_NONZERO_WEIGHTS = "weighted_sum_by_nonzero_weights"


class _Options(TypedDict, total=False):
    scope: str | None
    loss_collection: str | None
    reduction: str


def _spread(weights: Dims, losses: Dims) -> Dims:
    """Weights of a lower rank would broadcast along the wrong axis."""
    if weights and losses is not None:
        pairs = zip(weights, losses, strict=False)
        if len(weights) != len(losses) or not all(
            m in (1, None) or n in (m, None) for m, n in pairs
        ):
            raise ValueError(f"shape {show(weights)} is no scalar, and does not fit {show(losses)}")
    return losses


@builds
def compute_weighted_loss(
    losses: TensorLike,
    weights: TensorLike = 1.0,
    scope: str | None = None,
    loss_collection: str | None = GraphKeys.LOSSES,
    reduction: str = Reduction.SUM_BY_NONZERO_WEIGHTS,
) -> Tensor:
    """Weigh losses and combine them.

    Args:
        losses: A tensor of numbers, whose dtype the result has.
        weights: A scalar, or a tensor of the rank of `losses` that broadcasts to their shape.
        scope: The name scope.
        loss_collection: The collection that the result joins, or None.
        reduction: One of `Reduction`. The default divides by the count of nonzero weights.

    Returns:
        A scalar, which is 0 if all weights are. With `Reduction.NONE`, the weighted losses.

    Examples:
        >>> tf.losses.compute_weighted_loss([1.0, 2.0, 9.0], [1.0, 2.0, 0.0]).eval().item()
        2.5
    """
    with name_scope(scope, "weighted_loss"):
        given = convert(losses)
        x = given if given.dtype.is_floating else cast(given, "float32")
        arguments = [cast(weights, x.dtype), x]
        weights = make("Weights", torch.Tensor.expand_as, arguments, x.dtype, _spread, check=True)
        counts = {
            Reduction.MEAN: lambda: weights,
            Reduction.SUM_OVER_BATCH_SIZE: lambda: size(x),
            Reduction.SUM_BY_NONZERO_WEIGHTS: lambda: not_equal(weights, 0),
        }
        if reduction not in (*counts, Reduction.NONE, Reduction.SUM):
            raise ValueError(f"reduction must be one of tf.losses.Reduction, not {reduction!r}")
        loss = x * weights if reduction == Reduction.NONE else reduce_sum(x * weights)
        if reduction in counts:
            count = reduce_sum(cast(counts[reduction](), x.dtype))
            is_zero = cast(equal(count, 0), x.dtype)
            loss = loss * (1 - is_zero) / (count + is_zero)
        loss = cast(loss, given.dtype)
    if loss_collection:
        add_to_collection(loss_collection, loss)
    return loss


@builds
def softmax_cross_entropy(
    onehot_labels: TensorLike,
    logits: TensorLike,
    weights: TensorLike = 1.0,
    label_smoothing: float = 0,
    **options: Unpack[_Options],
) -> Tensor:
    """Weigh and combine `nn.softmax_cross_entropy_with_logits`.

    Args:
        onehot_labels: For each example, a distribution over the classes.
        logits: Floats of the same shape, `[..., classes]`.
        weights: A scalar, or a weight for each example.
        label_smoothing: The share of each label that is spread evenly over the classes.
        **options: The other arguments of `compute_weighted_loss`.

    Returns:
        The combined loss.

    Examples:
        >>> round(tf.losses.softmax_cross_entropy([[0, 1]], [[0.0, 0.0]]).eval().item(), 3)
        0.693
    """
    x = convert(logits)
    spread = label_smoothing / cast(shape(x)[-1], x.dtype)
    labels = cast(onehot_labels, x.dtype) * (1 - label_smoothing) + spread
    losses = nn.softmax_cross_entropy_with_logits(labels=labels, logits=x)
    return compute_weighted_loss(losses, weights, **options)


@builds
def sparse_softmax_cross_entropy(
    labels: TensorLike, logits: TensorLike, weights: TensorLike = 1.0, **options: Unpack[_Options]
) -> Tensor:
    """Weigh and combine `nn.sparse_softmax_cross_entropy_with_logits`.

    Args:
        labels: The number of each example's class. It may have an added last axis of size 1.
        logits: Floats, `[..., classes]`.
        weights: A scalar, or a weight for each example, which may have that axis too.
        **options: The other arguments of `compute_weighted_loss`.

    Returns:
        The combined loss.

    Examples:
        >>> round(tf.losses.sparse_softmax_cross_entropy([1], [[0.0, 0.0]]).eval().item(), 3)
        0.693
    """
    x = convert(logits)
    labels, weights = (
        squeeze(y, -1) if y._dims and y.shape.ndims == x.shape.ndims else y
        for y in map(convert, (labels, weights))
    )
    losses = nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=x)
    return compute_weighted_loss(losses, weights, **options)


@builds
def sigmoid_cross_entropy(
    multi_class_labels: TensorLike,
    logits: TensorLike,
    weights: TensorLike = 1.0,
    label_smoothing: float = 0,
    **options: Unpack[_Options],
) -> Tensor:
    """Weigh and combine `nn.sigmoid_cross_entropy_with_logits`.

    Args:
        multi_class_labels: For each entry, the probability of yes.
        logits: Floats of the same shape.
        weights: A scalar, or a tensor of that rank.
        label_smoothing: How far the labels move towards 0.5, as a share.
        **options: The other arguments of `compute_weighted_loss`.

    Returns:
        The combined loss.

    Examples:
        >>> round(tf.losses.sigmoid_cross_entropy([1], [0.0]).eval().item(), 3)
        0.693
    """
    x = convert(logits)
    labels = cast(multi_class_labels, x.dtype) * (1 - label_smoothing) + label_smoothing / 2
    losses = nn.sigmoid_cross_entropy_with_logits(labels=labels, logits=x)
    return compute_weighted_loss(losses, weights, **options)


@builds
def mean_squared_error(
    labels: TensorLike,
    predictions: TensorLike,
    weights: TensorLike = 1.0,
    **options: Unpack[_Options],
) -> Tensor:
    """Weigh and combine squared differences, in `float32`.

    Args:
        labels: The right values.
        predictions: A tensor of the same shape.
        weights: A scalar, or a tensor of that rank.
        **options: The other arguments of `compute_weighted_loss`.

    Returns:
        The combined loss.

    Examples:
        >>> tf.losses.mean_squared_error([1, 2], [1.0, 4.0]).eval().item()
        2.0
    """
    right, found = cast(labels, "float32"), cast(predictions, "float32")
    merge(right._dims, found._dims)
    return compute_weighted_loss(square(found - right), weights, **options)


def get_regularization_loss(
    scope: str | None = None, name: str = "total_regularization_loss"
) -> Tensor:
    """Add up the collection `GraphKeys.REGULARIZATION_LOSSES`.

    Args:
        scope: A regular expression that the losses' names must start with.

    Returns:
        The sum, which is 0 if there are none.

    Examples:
        >>> tf.losses.get_regularization_loss().eval().item()
        0.0
    """
    return add_n(get_collection(GraphKeys.REGULARIZATION_LOSSES, scope) or [0.0], name)


def get_total_loss(add_regularization_losses: bool = True, name: str = "total_loss") -> Tensor:
    """Add up the collection `GraphKeys.LOSSES`, which must not be empty.

    Args:
        add_regularization_losses: Add those of `GraphKeys.REGULARIZATION_LOSSES` too.

    Returns:
        The sum.

    Examples:
        >>> _ = tf.losses.compute_weighted_loss(1.0), tf.losses.compute_weighted_loss(2.0)
        >>> tf.losses.get_total_loss().eval().item()
        3.0
    """
    penalties = get_collection(GraphKeys.REGULARIZATION_LOSSES) if add_regularization_losses else []
    return add_n(get_collection(GraphKeys.LOSSES) + penalties, name)
