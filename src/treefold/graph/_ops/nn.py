"""Activations and losses. Classes lie on the last axis, and losses are never averaged."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from treefold.graph._core.build import builds, make, static
from treefold.graph._core.convert import axis_of, convert, indices_of, integer, operand, operands
from treefold.graph._core.dims import Dims, merge, replace, size_at, with_rank
from treefold.graph._core.dtypes import FLOATS, NUMBERS, boolean, float32, int32
from treefold.graph._core.tensor import Operation, Tensor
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


@builds
def relu(features: Any, name: str | None = None) -> Tensor:
    x = operand(features, NUMBERS)
    return make("Relu", torch.relu, [x], x.dtype, x._dims, name)


@builds
def relu6(features: Any, name: str | None = None) -> Tensor:
    x = operand(features, NUMBERS)
    return make("Relu6", F.relu6, [x], x.dtype, x._dims, name)


@builds
def leaky_relu(features: Any, alpha: float = 0.2, name: str | None = None) -> Tensor:
    x = operand(features, FLOATS)
    return make("LeakyRelu", F.leaky_relu, [x, float(alpha)], x.dtype, x._dims, name)


@builds
def elu(features: Any, name: str | None = None) -> Tensor:
    x = operand(features, FLOATS)
    return make("Elu", F.elu, [x], x.dtype, x._dims, name)


@builds
def softplus(features: Any, name: str | None = None) -> Tensor:
    x = operand(features, FLOATS)
    return make("Softplus", F.softplus, [x], x.dtype, x._dims, name)


@builds
def l2_normalize(
    x: Any, axis: Any = None, epsilon: float = 1e-12, name: str | None = None, dim: Any = None
) -> Tensor:
    """`x / sqrt(max(sum(x ** 2), epsilon))`, with the sum over `axis` or all."""
    x = operand(x, FLOATS)
    return multiply(
        x, rsqrt(maximum(reduce_sum(square(x), either(axis, dim), True), epsilon)), name
    )


def zero_fraction(value: Any, name: str | None = None) -> Tensor:
    return reduce_mean(cast(equal(value, 0), float32), name=name)


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


@builds
def top_k(input: Any, k: Any = 1, sorted: bool = True, name: str | None = None) -> TopK:
    """The largest numbers on the last axis, and their places. Equal ones keep their order."""

    def compute(x: torch.Tensor, count: int) -> Any:
        values, places = x.sort(dim=-1, descending=True, stable=True)
        return values.narrow(-1, 0, count), places.narrow(-1, 0, count).int()

    x, count = operand(input, NUMBERS), integer(k)
    results = [(dtype, replace(x._dims, -1, (static(count),))) for dtype in (x.dtype, int32)]
    return TopK(*Operation("TopKV2", name, compute, [x, count], results, many=True).outputs)


@builds
def in_top_k(predictions: Any, targets: Any, k: Any, name: str | None = None) -> Tensor:
    """For each row, whether fewer than `k` classes score higher than its target."""

    def compute(x: torch.Tensor, targets: torch.Tensor, count: int) -> torch.Tensor:
        own = x.gather(1, targets.long()[:, None])
        return ((x > own).sum(1) < count) & own[:, 0].isfinite()

    arguments = [x := operand(predictions, FLOATS), indices_of(targets), integer(k)]
    return make("InTopKV2", compute, arguments, boolean, with_rank(x._dims, 2)[:1], name)


@builds
def softmax(logits: Any, axis: int = -1, name: str | None = None, dim: Any = None) -> Tensor:
    x, axis = operand(logits, FLOATS), _class_axis(axis, dim)
    return make("Softmax", torch.softmax, [x, axis_of(axis)], x.dtype, _with_axis, name)


@builds
def log_softmax(logits: Any, axis: int = -1, name: str | None = None, dim: Any = None) -> Tensor:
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
def softmax_cross_entropy_with_logits_v2(
    labels: Any, logits: Any, name: str | None = None
) -> Tensor:
    """The same, with a gradient for the labels too."""
    x = operand(logits, FLOATS)
    labels = cast(convert(labels, x.dtype), x.dtype)
    zero = reduce_sum((stop_gradient(labels) - labels) * stop_gradient(log_softmax(x)), -1)
    return add(softmax_cross_entropy_with_logits(labels=labels, logits=x), zero, name)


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
