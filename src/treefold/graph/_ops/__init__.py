"""The operations that have no variables."""
