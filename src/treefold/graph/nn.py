"""Activations, losses and lookups."""

from treefold.graph._layers.normalization import moments as moments, normalize as _normalize
from treefold.graph._layers.recurrence import (
    bidirectional_dynamic_rnn as bidirectional_dynamic_rnn,
    dynamic_rnn as dynamic_rnn,
    static_rnn as static_rnn,
)
from treefold.graph._ops.elementwise import sigmoid as sigmoid, tanh as tanh
from treefold.graph._ops.nn import (
    elu as elu,
    embedding_lookup as embedding_lookup,
    in_top_k as in_top_k,
    l2_loss as l2_loss,
    l2_normalize as l2_normalize,
    leaky_relu as leaky_relu,
    log_softmax as log_softmax,
    relu as relu,
    relu6 as relu6,
    sigmoid_cross_entropy_with_logits as sigmoid_cross_entropy_with_logits,
    softmax as softmax,
    softmax_cross_entropy_with_logits as softmax_cross_entropy_with_logits,
    softmax_cross_entropy_with_logits_v2 as softmax_cross_entropy_with_logits_v2,
    softplus as softplus,
    sparse_softmax_cross_entropy_with_logits as sparse_softmax_cross_entropy_with_logits,
    top_k as top_k,
    xw_plus_b as xw_plus_b,
    zero_fraction as zero_fraction,
)
from treefold.graph._ops.random import dropout as dropout
from treefold.graph._ops.windows import (
    atrous_conv2d as atrous_conv2d,
    avg_pool as avg_pool,
    bias_add as bias_add,
    conv1d as conv1d,
    conv2d as conv2d,
    conv2d_transpose as conv2d_transpose,
    depthwise_conv2d as depthwise_conv2d,
    max_pool as max_pool,
)
from treefold.graph.contrib import rnn as _rnn

batch_normalization, rnn_cell = _normalize, _rnn
