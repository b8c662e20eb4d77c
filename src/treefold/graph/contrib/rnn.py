"""Recurrent cells."""

from typing import TYPE_CHECKING

from treefold.graph._layers.cells import (
    BasicLSTMCell as BasicLSTMCell,
    BasicRNNCell as BasicRNNCell,
    DropoutWrapper as DropoutWrapper,
    GRUCell as GRUCell,
    LSTMCell as LSTMCell,
    LSTMStateTuple as LSTMStateTuple,
    MultiRNNCell as MultiRNNCell,
    RNNCell as RNNCell,
)
from treefold.graph._layers.recurrence import static_rnn as static_rnn
from treefold.graph._left_out import explain_missing, public_names

if not TYPE_CHECKING:
    __all__, __getattr__ = public_names(globals()), explain_missing(__name__)
