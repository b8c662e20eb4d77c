"""The count of training steps, under its older names."""

from treefold.graph._training.global_step import get_global_step, get_or_create_global_step

__all__ = ["get_global_step", "get_or_create_global_step"]
