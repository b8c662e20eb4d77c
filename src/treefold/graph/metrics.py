"""Metrics that add up over runs, in local variables."""

import torch

from treefold.graph._core.build import builds, make
from treefold.graph._core.convert import convert
from treefold.graph._core.dims import merge
from treefold.graph._core.dtypes import float32, float64, int64
from treefold.graph._core.graph import GraphKeys
from treefold.graph._core.tensor import Tensor, TensorLike
from treefold.graph._ops.elementwise import cast
from treefold.graph._ops.sources import zeros
from treefold.graph._state.scopes import variable_scope
from treefold.graph._state.variables import Variable

__all__ = ["mean_iou"]


def _confusion(labels: torch.Tensor, predictions: torch.Tensor, classes: int) -> torch.Tensor:
    pairs = torch.stack([labels, predictions]).view(2, -1)
    if len(odd := pairs[(pairs < 0) | (pairs >= classes)]):
        raise ValueError(f"class {int(odd[0])} is not in [0, {classes})")
    counts = (pairs[0] * classes + pairs[1]).bincount(minlength=classes**2)
    return counts.view(classes, classes).double()


def _mean_overlap(counts: torch.Tensor) -> torch.Tensor:
    unions = counts.sum(0) + counts.sum(1) - counts.diagonal()
    return (counts.diagonal() / unions).nanmean().nan_to_num().float()


@builds
def mean_iou(
    labels: TensorLike, predictions: TensorLike, num_classes: int, *, name: str | None = None
) -> tuple[Tensor, Tensor]:
    """Average each class's intersection over union, leaving out the classes that never occurred.

    Args:
        labels: The right classes.
        predictions: The predicted classes, in the same shape.
        num_classes: The number of classes.

    Returns:
        The mean so far, and an update that adds a batch and gives the whole confusion matrix.

    Examples:
        >>> mean, update = tf.metrics.mean_iou([0, 1], [0, 0], 3)
        >>> sess.run(tf.local_variables_initializer())
        >>> update.eval()[:, 0].tolist(), mean.eval().tolist()
        ([1.0, 1.0, 0.0], 0.25)
    """
    xs, dims = [cast(x, int64) for x in (labels, predictions)], (num_classes, num_classes)
    merge(*(x._dims for x in xs))
    with variable_scope(name, "mean_iou"):
        local = [GraphKeys.LOCAL_VARIABLES]
        total = Variable(lambda: zeros(dims, float64), False, local, name="total_confusion_matrix")
        update = total.assign_add(make("Confusion", _confusion, [*xs, num_classes], float64, dims))
        return make("MeanIoU", _mean_overlap, [convert(total)], float32, ()), update
