"""Data sets, read from local files."""

from treefold.graph.contrib.learn.datasets import mnist

__all__ = ["mnist"]
