"""Compile a trace's nodes to loops and products over each call's own sizes, without padding.

`operators` runs the nodes on `lazy` tensors, which write `code`. `derivatives` adds the backward
pass, `kernel` decides what is kept for that, and `text` writes the C++. `launch` runs it on tiles
of a few calls, which stay in the cache. `segments` puts kernels in the place of a trace's nodes.
"""
