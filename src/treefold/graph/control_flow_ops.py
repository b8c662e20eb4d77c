"""For code that imported these from TensorFlow's internals."""

from treefold.graph._ops.control import cond, while_loop

__all__ = ["cond", "while_loop"]
