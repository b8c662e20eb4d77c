"""Dense layers."""

from typing import TYPE_CHECKING

from treefold.graph._cells import fully_connected, linear
from treefold.graph._left_out import explain_missing

__all__ = ["fully_connected", "linear"]

if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)
