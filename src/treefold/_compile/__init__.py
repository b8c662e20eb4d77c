"""Compile operations to C++ that works row by row. Any failure here leaves the default path.

An operation on rows of fixed sizes goes through `operator_log`, `lowering`, `stages`, `source` and
`build`, and `walk` runs many steps in one call. `traces` compiles code whose calls differ in size.
`fuser` and `timetable` decide when. The compilers themselves are loaded only when they are needed.
"""
