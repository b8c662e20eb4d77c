"""The count of training steps, under its older names."""

from typing import TYPE_CHECKING

from treefold.graph._left_out import explain_missing
from treefold.graph._training.global_step import get_global_step, get_or_create_global_step

__all__ = ["get_global_step", "get_or_create_global_step"]

if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)
