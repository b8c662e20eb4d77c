"""The kinds of values in a loom, and its operations."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple, Self

import treefold.graph as tf


class _Fields(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    tag: str


class TypeShape(_Fields):
    """A kind of value: a dtype, a shape without the batch axis, and a tag to tell kinds apart."""

    def __new__(
        cls, dtype: Any = None, shape: Any = None, tag: str = "", tensor: Any = None
    ) -> Self:
        if tensor is not None:
            if dtype is not None or shape is not None or not hasattr(tensor, "shape"):
                raise TypeError("give a TypeShape either a tensor, or a dtype and a shape")
            dtype, shape = tensor.dtype, tensor.shape
        if isinstance(shape, tf.TensorShape) and shape:
            shape = shape.as_list()
        if not isinstance(shape, list | tuple) or not all(
            isinstance(n, Integral) and int(n) >= 0 for n in shape
        ):
            raise TypeError(f"a shape is a list or tuple of integers >= 0, not {shape!r:.60}")
        if not isinstance(tag, str):
            raise TypeError(f"a tag must be a string, not {tag!r:.60}")
        return super().__new__(cls, tf.as_dtype(dtype).name, tuple(map(int, shape)), tag)


class LoomOp:
    """A batched operation. A subclass defines `instantiate_batch`."""

    def __init__(
        self, input_type_shapes: Iterable[TypeShape], output_type_shapes: Iterable[TypeShape]
    ) -> None:
        self._input_type_shapes = list(input_type_shapes)
        self._output_type_shapes = list(output_type_shapes)
        for kinds in (self._input_type_shapes, self._output_type_shapes):
            if not kinds or not all(isinstance(kind, TypeShape) for kind in kinds):
                raise TypeError(
                    f"a LoomOp needs a list of at least one TypeShape, not {kinds!r:.80}"
                )

    # Not properties, so that a subclass may assign these as well as override them.
    @cached_property
    def input_type_shapes(self) -> list[TypeShape]:
        return self._input_type_shapes

    @cached_property
    def output_type_shapes(self) -> list[TypeShape]:
        return self._output_type_shapes

    def instantiate_batch(self, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        """A batch tensor for each output, from one for each input. It is called once."""
        raise NotImplementedError


class PassThroughLoomOp(LoomOp):
    def __init__(self, type_shape: TypeShape) -> None:
        super().__init__([type_shape], [type_shape])

    def instantiate_batch(self, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        return inputs
