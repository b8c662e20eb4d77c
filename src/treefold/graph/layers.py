"""Layers as functions that make their variables."""

from treefold.graph._layers.dense import (
    conv1d as conv1d,
    conv2d as conv2d,
    conv2d_transpose as conv2d_transpose,
    dense as dense,
    flatten as flatten,
)
from treefold.graph._layers.normalization import batch_normalization as batch_normalization
from treefold.graph._layers.weightless import (
    average_pooling2d as average_pooling2d,
    dropout as dropout,
    max_pooling2d as max_pooling2d,
)
