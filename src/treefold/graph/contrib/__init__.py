"""Cells and layers."""

from typing import TYPE_CHECKING

from treefold.graph._left_out import explain_missing
from treefold.graph.contrib import layers, rnn

__all__ = ["layers", "rnn"]

if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)
