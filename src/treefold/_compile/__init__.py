"""Compile operations to C++ that works row by row. Any failure here leaves the default path.

An operation goes through `tracing`, `lowering`, `stages`, `source` and `build`. Then `walk` runs
many steps in one call. `pairs` and `recurrent` are kernels for calls that differ in size. Only
`fuser` and `watch` are loaded unless something is fused.
"""
