"""For code that imported this from TensorFlow's internals."""

from treefold.graph._ops.tensor_array import TensorArray

__all__ = ["TensorArray"]
