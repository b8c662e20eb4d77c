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
    """A kind of value in a loom: a named tuple of a dtype, a shape and a tag.

    Args:
        dtype: A dtype, or its name.
        shape: A list or tuple of sizes, without the batch axis.
        tag: Tells apart kinds that are otherwise equal.
        tensor: A tensor whose dtype and whole shape to take, in place of those two.

    Raises:
        TypeError: One of them is not valid, or `tensor` comes with `dtype` or `shape`.

    Examples:
        >>> from treefold import loom
        >>> loom.TypeShape(tf.float32, [3], "word")
        TypeShape(dtype='float32', shape=(3,), tag='word')
    """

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
    """The base of a loom's batched operations. A subclass defines `instantiate_batch`.

    Args:
        input_type_shapes: The kind of each argument.
        output_type_shapes: The kind of each result.

    Raises:
        TypeError: A list is empty, or holds something other than a `TypeShape`.

    Examples:
        >>> from treefold import loom
        >>> class Negate(loom.LoomOp):
        ...     def instantiate_batch(self, inputs): return [-inputs[0]]
        >>> kinds = [loom.TypeShape("int32", ())]
        >>> sess.run(Negate(kinds, kinds).instantiate_batch([tf.constant([1, 2])]))
        [array([-1, -2], dtype=int32)]
    """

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
        """The kind of each argument."""
        return self._input_type_shapes

    @cached_property
    def output_type_shapes(self) -> list[TypeShape]:
        """The kind of each result."""
        return self._output_type_shapes

    def instantiate_batch(self, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        """Build the computation for a batch of calls. A loom calls this once.

        Args:
            inputs: A graph tensor for each argument, with a row for each call.

        Returns:
            A list with such a tensor for each result.
        """
        raise NotImplementedError


class PassThroughLoomOp(LoomOp):
    """An operation that gives its one argument unchanged.

    Args:
        type_shape: The kind of that argument.

    Examples:
        >>> from treefold import loom
        >>> loom.PassThroughLoomOp(loom.TypeShape("int32", ())).output_type_shapes
        [TypeShape(dtype='int32', shape=(), tag='')]
    """

    def __init__(self, type_shape: TypeShape) -> None:
        super().__init__([type_shape], [type_shape])

    def instantiate_batch(self, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        """Return the inputs."""
        return inputs
