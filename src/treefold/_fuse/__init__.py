"""Compile operations with PyTorch's own compiler. Any failure here leaves the default path.

This is where private names of torch's tracer and of Inductor may be used. Importing them is slow,
so only `fuser` is imported up front.
"""
