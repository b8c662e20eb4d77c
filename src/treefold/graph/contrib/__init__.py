"""Cells and layers."""

from typing import TYPE_CHECKING

from treefold.graph._left_out import explain_missing, public_names
from treefold.graph.contrib import layers as layers, rnn as rnn

if not TYPE_CHECKING:
    __all__, __getattr__ = public_names(globals()), explain_missing(__name__)
