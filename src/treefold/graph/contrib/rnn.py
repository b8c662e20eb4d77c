"""Recurrent cells."""

from typing import TYPE_CHECKING

from treefold.graph._layers.cells import (
    BasicLSTMCell,
    BasicRNNCell,
    DropoutWrapper,
    GRUCell,
    LSTMCell,
    LSTMStateTuple,
    MultiRNNCell,
    RNNCell,
)
from treefold.graph._layers.recurrence import static_rnn
from treefold.graph._left_out import explain_missing

__all__ = [
    "BasicLSTMCell",
    "BasicRNNCell",
    "DropoutWrapper",
    "GRUCell",
    "LSTMCell",
    "LSTMStateTuple",
    "MultiRNNCell",
    "RNNCell",
    "static_rnn",
]

if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)
