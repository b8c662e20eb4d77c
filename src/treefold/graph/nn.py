"""Activations, losses and lookups."""

from typing import TYPE_CHECKING

from treefold.graph._elementwise import sigmoid, tanh
from treefold.graph._left_out import explain_missing
from treefold.graph._nn import (
    embedding_lookup,
    l2_loss,
    log_softmax,
    relu,
    relu6,
    sigmoid_cross_entropy_with_logits,
    softmax,
    softmax_cross_entropy_with_logits,
    sparse_softmax_cross_entropy_with_logits,
    xw_plus_b,
)
from treefold.graph._random import dropout
from treefold.graph.contrib import rnn as rnn_cell

__all__ = [
    "dropout",
    "embedding_lookup",
    "l2_loss",
    "log_softmax",
    "relu",
    "relu6",
    "rnn_cell",
    "sigmoid",
    "sigmoid_cross_entropy_with_logits",
    "softmax",
    "softmax_cross_entropy_with_logits",
    "sparse_softmax_cross_entropy_with_logits",
    "tanh",
    "xw_plus_b",
]

if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)
