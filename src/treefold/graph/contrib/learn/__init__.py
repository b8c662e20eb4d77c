"""Readers of data, and the names of a model's modes."""

from types import SimpleNamespace

from treefold.graph.contrib.learn import datasets, preprocessing

__all__ = ["ModeKeys", "datasets", "preprocessing"]
ModeKeys = SimpleNamespace(TRAIN="train", EVAL="eval", INFER="infer")
