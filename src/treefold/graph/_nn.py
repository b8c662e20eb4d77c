"""Activations and losses. Classes lie on the last axis, and losses are never averaged."""

from typing import Any

import torch
import torch.nn.functional as F

from treefold.graph._build import builds, make
from treefold.graph._convert import axis_of, convert, indices_of, operand, operands
from treefold.graph._dims import Dims, merge, replace, size_at, with_rank
from treefold.graph._dtypes import FLOATS, NUMBERS
from treefold.graph._elementwise import add, cast, stop_gradient
from treefold.graph._indexing import gather
from treefold.graph._reductions import matmul
from treefold.graph._tensor import Tensor


@builds
def relu(features: Any, name: str | None = None) -> Tensor:
    x = operand(features, NUMBERS)
    return make("Relu", torch.relu, [x], x.dtype, x._dims, name)


@builds
def relu6(features: Any, name: str | None = None) -> Tensor:
    x = operand(features, NUMBERS)
    return make("Relu6", F.relu6, [x], x.dtype, x._dims, name)


@builds
def softmax(logits: Any, axis: int = -1, name: str | None = None) -> Tensor:
    x = operand(logits, FLOATS)
    return make("Softmax", torch.softmax, [x, axis_of(axis)], x.dtype, _with_axis, name)


@builds
def log_softmax(logits: Any, axis: int = -1, name: str | None = None) -> Tensor:
    x = operand(logits, FLOATS)
    return make("LogSoftmax", torch.log_softmax, [x, axis_of(axis)], x.dtype, _with_axis, name)


def _with_axis(dims: Dims, axis: int) -> Dims:
    size_at(dims, axis)
    return dims


@builds
def l2_loss(t: Any, name: str | None = None) -> Tensor:
    """Half the sum of squares."""
    x = operand(t, FLOATS)
    return make("L2Loss", lambda x: (x * x).sum() / 2, [x], x.dtype, (), name)


@builds
def xw_plus_b(x: Any, weights: Any, biases: Any, name: str | None = None) -> Tensor:
    x, weights, biases = operands([x, weights, biases], NUMBERS)
    product = matmul(x, weights)
    merge((size_at(product._dims, -1),), with_rank(biases._dims, 1))
    return add(product, biases, name or "xw_plus_b")


@builds
def embedding_lookup(params: Any, ids: Any, name: str | None = None) -> Tensor:
    """The rows of a table. Its gradient is an `IndexedSlices`."""
    if isinstance(params, list | tuple) and len(params) == 1 and hasattr(params[0], "graph"):
        params = params[0]  # a table in one partition
    return gather(params, ids, name=name or "embedding_lookup")


@builds
def softmax_cross_entropy_with_logits(
    *, labels: Any, logits: Any, name: str | None = None
) -> Tensor:
    """The gradient is `softmax(logits) - labels`, whatever the labels sum to. They get none."""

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
def sparse_softmax_cross_entropy_with_logits(
    *, labels: Any, logits: Any, name: str | None = None
) -> Tensor:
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
    def compute(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        # Torch's own loss rounds a small one away.
        return -(labels * F.logsigmoid(logits) + (1 - labels) * F.logsigmoid(-logits))

    xs = operands([logits, labels], FLOATS)
    return make("SigmoidCrossEntropy", compute, xs, xs[0].dtype, merge, name, check=True)
