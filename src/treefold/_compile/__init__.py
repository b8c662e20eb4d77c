"""Compile operations to C++ that works row by row. Any failure here leaves the default path.

An operation goes through `operator_log`, `lowering`, `stages`, `source` and `build`, and `walk`
runs many steps in one call. `pairs` and `recurrent` are kernels for calls that differ in size.
Only `fuser`, `call_log` and `errors` are loaded unless something is fused.
"""
