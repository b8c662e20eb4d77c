"""Layers as functions that make their variables."""

from typing import TYPE_CHECKING

from treefold.graph._layers.dense import conv2d, conv2d_transpose, dense, flatten
from treefold.graph._layers.normalization import batch_normalization
from treefold.graph._left_out import explain_missing

__all__ = ["batch_normalization", "conv2d", "conv2d_transpose", "dense", "flatten"]

if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)
