"""Activations, losses and lookups."""

from typing import TYPE_CHECKING

from treefold.graph._layers.normalization import moments
from treefold.graph._layers.normalization import normalize as batch_normalization
from treefold.graph._layers.recurrence import bidirectional_dynamic_rnn, dynamic_rnn, static_rnn
from treefold.graph._left_out import explain_missing
from treefold.graph._ops.elementwise import sigmoid, tanh
from treefold.graph._ops.nn import (
    elu,
    embedding_lookup,
    in_top_k,
    l2_loss,
    l2_normalize,
    leaky_relu,
    log_softmax,
    relu,
    relu6,
    sigmoid_cross_entropy_with_logits,
    softmax,
    softmax_cross_entropy_with_logits,
    softmax_cross_entropy_with_logits_v2,
    softplus,
    sparse_softmax_cross_entropy_with_logits,
    top_k,
    xw_plus_b,
    zero_fraction,
)
from treefold.graph._ops.random import dropout
from treefold.graph._ops.windows import (
    avg_pool,
    bias_add,
    conv1d,
    conv2d,
    conv2d_transpose,
    max_pool,
)
from treefold.graph.contrib import rnn as rnn_cell

__all__ = [
    "avg_pool",
    "batch_normalization",
    "bias_add",
    "bidirectional_dynamic_rnn",
    "conv1d",
    "conv2d",
    "conv2d_transpose",
    "dropout",
    "dynamic_rnn",
    "elu",
    "embedding_lookup",
    "in_top_k",
    "l2_loss",
    "l2_normalize",
    "leaky_relu",
    "log_softmax",
    "max_pool",
    "moments",
    "relu",
    "relu6",
    "rnn_cell",
    "sigmoid",
    "sigmoid_cross_entropy_with_logits",
    "softmax",
    "softmax_cross_entropy_with_logits",
    "softmax_cross_entropy_with_logits_v2",
    "softplus",
    "sparse_softmax_cross_entropy_with_logits",
    "static_rnn",
    "tanh",
    "top_k",
    "xw_plus_b",
    "zero_fraction",
]

if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)
