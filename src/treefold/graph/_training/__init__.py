"""Optimizers, checkpoints, and the supervisor that takes care of both."""
