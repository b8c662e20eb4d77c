"""Readers of data, and the names of a model's modes."""

from types import SimpleNamespace
from typing import TYPE_CHECKING

from treefold.graph._left_out import explain_missing
from treefold.graph.contrib.learn import datasets, preprocessing

__all__ = ["ModeKeys", "datasets", "preprocessing"]
ModeKeys = SimpleNamespace(TRAIN="train", EVAL="eval", INFER="infer")

if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)
