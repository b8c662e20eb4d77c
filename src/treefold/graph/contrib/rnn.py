"""Recurrent cells."""

from typing import TYPE_CHECKING

from treefold.graph._cells import BasicLSTMCell, DropoutWrapper, GRUCell, LSTMStateTuple, RNNCell
from treefold.graph._left_out import explain_missing

__all__ = ["BasicLSTMCell", "DropoutWrapper", "GRUCell", "LSTMStateTuple", "RNNCell"]

if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)
