"""Compile the operations that a run needs into a Python function, and hold its variables."""
