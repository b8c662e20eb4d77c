"""Dense layers, batch normalisation, initializers and regularizers."""

from typing import TYPE_CHECKING

from treefold.graph._layers.dense import (
    flatten,
    fully_connected,
    l1_regularizer,
    l2_regularizer,
    linear,
)
from treefold.graph._layers.normalization import batch_norm
from treefold.graph._left_out import explain_missing
from treefold.graph._state.initializers import variance_scaling_initializer, xavier_initializer
from treefold.graph._state.initializers import xavier_initializer as xavier_initializer_conv2d

__all__ = [
    "batch_norm",
    "flatten",
    "fully_connected",
    "l1_regularizer",
    "l2_regularizer",
    "linear",
    "variance_scaling_initializer",
    "xavier_initializer",
    "xavier_initializer_conv2d",
]

if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)
