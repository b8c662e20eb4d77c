"""Cells, layers and readers of data."""

from typing import TYPE_CHECKING

from treefold.graph._left_out import explain_missing, public_names
from treefold.graph.contrib import (
    framework as framework,
    layers as layers,
    learn as learn,
    legacy_seq2seq as legacy_seq2seq,
    rnn as rnn,
)

if not TYPE_CHECKING:
    __all__, __getattr__ = public_names(globals()), explain_missing(__name__)
