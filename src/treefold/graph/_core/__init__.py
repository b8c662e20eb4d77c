"""Graphs, tensors, shapes and dtypes, and how an operation is declared."""
