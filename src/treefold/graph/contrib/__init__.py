"""Cells, layers and readers of data."""

from treefold.graph.contrib import (
    framework as framework,
    layers as layers,
    learn as learn,
    legacy_seq2seq as legacy_seq2seq,
    rnn as rnn,
)
