"""Compile operations with PyTorch's own compiler. Any failure here leaves the default path.

This is where private names of torch's tracer and of Inductor may be used. Importing them is slow,
so `kernels` and what it imports are loaded only when something is compiled.
"""
