"""Batches of tensors whose sizes differ, and the index arithmetic that they need."""
