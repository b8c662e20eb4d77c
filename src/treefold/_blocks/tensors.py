"""Blocks that make and compute tensors."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import nn

import treefold.graph as tf
from treefold._blocks.block import CONVERTERS, Block
from treefold._blocks.compilable import Builder, Closure
from treefold._blocks.functions import BatchFunction, RowByRow, named_by, try_function
from treefold._blocks.inference import IOBase, Port, tie
from treefold._blocks.run import BlockOperation, Run, row_type
from treefold._blocks.types import (
    VOID,
    ResultType,
    SequenceType,
    TensorType,
    TupleType,
    VoidType,
    convert_to_type,
    holds_only_tensors,
    parts_of,
)
from treefold._device.transfers import moved
from treefold._model.operation import Operation
from treefold._ops.target import Marked, identity, unmarked
from treefold.graph._state.foreign import Traced

_ANY = TensorType((), "int64")
_TENSORS = tf.Tensor | tf.Variable | np.ndarray | torch.Tensor


def calling(operation: BlockOperation, input_type: ResultType) -> Closure:
    """A closure that records a call, taking tuples apart and putting them together again."""
    flatten, rebuild = _flattener(input_type), _rebuilder(operation.batch_function.output_type)
    return lambda run, x: rebuild(run.call(operation, flatten(x)))


def _flattener(found: ResultType) -> Callable[[Any], Any]:
    if not isinstance(found, TupleType):
        return lambda x: (x,)
    if all(isinstance(item, TensorType) for item in found):
        return tuple
    if all(isinstance(item, TupleType) and _flattener(item) is tuple for item in found):
        return lambda x: sum(x, ())
    parts = list(map(_flattener, found))
    return lambda x: [y for part, item in zip(parts, x, strict=True) for y in part(item)]


def _rebuilder(found: ResultType) -> Callable[[Any], Any]:
    if not isinstance(found, TupleType):
        return itemgetter(0)
    if all(isinstance(item, TensorType) for item in found):
        return tuple
    return lambda values: found.unflatten(values, None)


class Function(Block):
    """Applies a function of batch tensors, whose rows are independent calls.

    It takes and gives tensors, alone or in tuples. A tuple is spread into the arguments, and a list
    in the result counts as a tuple. A function marked with `td.traced` is written for one call.

    Args:
        tf_fn: A module, a layer, or a function that uses torch or `treefold.graph`.
        infer_output_type: Find the output type by a trial on filler values. If false, declare it
            with `set_output_type`.

    Raises:
        TypeError: `tf_fn` is a block or is not callable, or, when compiled, its results are not
            tensors with the batch axis and fixed sizes after it.

    Examples:
        >>> ((td.Scalar(), td.Scalar()) >> td.Function(torch.add)).eval((1, 2), tolist=True)
        3.0
    """

    def __init__(
        self, tf_fn: Callable[..., Any], name: str | None = None, infer_output_type: bool = True
    ) -> None:
        if not callable(tf_fn) or isinstance(tf_fn, Block):
            raise TypeError(f"Function needs a function, module or layer, not {tf_fn!r:.60}")
        is_traced = isinstance(tf_fn, Marked) and tf_fn._target.is_traced
        self.tf_fn = RowByRow(tf_fn) if is_traced else unmarked(tf_fn)
        self._infers, self._layer = infer_output_type, tf_fn if isinstance(tf_fn, IOBase) else None
        self._batch_function: BatchFunction | None = None
        super().__init__(name=name)
        self._listen(*[self._layer] if self._layer else [])

    def _infer(self) -> None:
        if self._layer:
            tie(self._layer._in, self._in)
            tie(self._layer._out, self._out)
        for port in (self._in, self._out):
            if port.type and not holds_only_tensors(port.type):
                port.refuse("tensors, alone or in tuples")

    def _assume(self) -> None:
        if self._layer:
            self._layer._assume()

    def _resolve(self, batch_functions: dict[Any, Any]) -> None:
        if not self.input_type or not (self._infers or self._out.type):
            return
        key = identity(self.tf_fn), self.input_type
        if self._batch_function is None or self._batch_input != self.input_type:
            declared = None if self._infers and not self._layer else self._out.type
            try:
                self._batch_function = batch_functions.get(key) or try_function(
                    self.tf_fn, self.input_type, declared
                )
            except Exception as error:
                error.add_note(f"  block:     {self._in.claim(self.input_type)}")
                raise
            self._batch_input: ResultType = self.input_type
        # A function that makes variables makes its own for each block, unless it is a layer.
        if self._layer or not getattr(self._batch_function.compute, "made_variables", False):
            self._batch_function = batch_functions.setdefault(key, self._batch_function)
        result = Port(self, "returns")
        self._out.set(self._batch_function.output_type, None if self._out.type is None else result)

    def _compile(self, program: Builder) -> Closure:
        assert self._batch_function is not None
        operation = program.operation(
            self._batch_function, self._label(), self._batch_function, self.input_type
        )
        return calling(operation, self.input_type)

    def _named_weights(self) -> list[BatchFunction] | None:
        if isinstance(self.tf_fn, IOBase):
            return None
        return [BatchFunction(len, VOID, *named_by(self.tf_fn))]  # type: ignore[arg-type]

    def _label(self) -> str:
        if self._layer:
            return self.name or self._layer._title()
        own: str = getattr(self.tf_fn, "__name__", type(self.tf_fn).__name__)
        return self.name or own.strip("<>")

    def _title(self) -> str:
        return self.name or f"Function({self._label()})"


class Concat(Block):
    """Joins a tuple of tensors of one dtype into one tensor. Scalars count as vectors of length 1.

    Args:
        concat_dim: The axis to join along, not counting the batch axis.
        flatten: Also take nested tuples.

    Raises:
        TypeError: The tensors differ in dtype, or in size along another axis.

    Examples:
        >>> ((td.Vector(2), td.Scalar()) >> td.Concat()).eval(([1, 2], 3), tolist=True)
        [1.0, 2.0, 3.0]
    """

    def __init__(self, concat_dim: int = 0, flatten: bool = False, name: str | None = None) -> None:
        self._axis, self._flatten = concat_dim, flatten
        super().__init__(name=name)

    def _infer(self) -> None:
        if not (found := self.input_type):
            return
        flat = isinstance(found, TupleType) and all(isinstance(x, TensorType) for x in found)
        if isinstance(found, TensorType) or not (
            holds_only_tensors(found) and (flat or self._flatten)
        ):
            self._in.refuse("a tuple of tensors, or with flatten=True nested ones")
        items, axis = list(found.terminal_types()), self._axis
        shapes = [list(x.shape or (1,)) for x in items]
        if len({x.dtype for x in items}) > 1:
            self._in.refuse("tensors of one dtype")
        if not all(-len(shape) <= axis < len(shape) for shape in shapes):
            self._in.refuse(f"tensors that have an axis {axis}")
        size = sum(shape[axis] for shape in shapes)
        for shape in shapes:
            shape[axis] = size
        if shapes.count(shapes[0]) < len(shapes):
            self._in.refuse(f"tensors that differ only along axis {axis}")
        self._out.set(TensorType(shapes[0], items[0].dtype))

    def _compile(self, program: Builder) -> Closure:
        batch_function = BatchFunction(
            partial(_concat, self._axis + (self._axis >= 0)), self.output_type
        )
        key = Concat, self._axis, self.input_type
        operation = program.operation(key, self._title(), batch_function, self.input_type)
        return calling(operation, self.input_type)


def _concat(axis: int, *tensors: torch.Tensor) -> list[torch.Tensor]:
    return [torch.cat([x if x.dim() > 1 else x[:, None] for x in tensors], axis)]


class FromTensor(Block):
    """Takes nothing, and gives the same tensor for every example.

    An array is copied as a constant. A tensor or variable is read at each run, and gets gradients.

    Args:
        tensor: A NumPy array, or a tensor or variable of torch or the graph, with no batch axis.

    Raises:
        TypeError: It is none of these, or its shape is not fully known.

    Examples:
        >>> td.FromTensor(torch.ones(2)).eval(None, tolist=True)
        [1.0, 1.0]
    """

    def __init__(self, tensor: Any, name: str | None = None) -> None:
        if not isinstance(tensor, _TENSORS):
            raise TypeError(f"FromTensor needs a tensor, variable or array, not {tensor!r:.60}")
        if not (shape := tf.TensorShape(tensor.shape)).is_fully_defined():
            raise TypeError(f"FromTensor needs a known shape, and {tensor!r} has none")
        self.tensor = tensor.copy() if isinstance(tensor, np.ndarray) else tensor
        self._batch_function: BatchFunction | None = None
        super().__init__((), VOID, TensorType(shape.as_list(), tensor.dtype), name)

    def _resolve(self, batch_functions: dict[Any, Any]) -> None:
        x = self.tensor
        if self._batch_function or isinstance(x, np.ndarray):
            return
        if isinstance(x, torch.Tensor):
            learned = [x] if isinstance(x, nn.Parameter) else []
            self._batch_function = BatchFunction(
                partial(_for_each, x), self.output_type, [], learned, True
            )
            return
        with x.graph.as_default():
            traced = Traced(lambda rows: _graph_for_each(x, *rows), [(tf.int64, (None,))])
        self._batch_function = BatchFunction(traced, self.output_type, is_source=True)

    def _named_weights(self) -> list[BatchFunction]:
        self._resolve({})
        return [self._batch_function] if self._batch_function else []

    def _compile(self, program: Builder) -> Closure:
        if not self._batch_function:
            type, array = row_type(self.output_type), self.tensor
            return once(lambda run: run.constant(type, array))
        operation = program.operation(
            self._batch_function, self._title(), self._batch_function, _ANY
        )
        type = row_type(_ANY)
        return once(lambda run: run.call(operation, [run.constant(type, 0)])[0])


def _for_each(x: torch.Tensor, rows: torch.Tensor) -> list[torch.Tensor]:
    return [moved(x, rows.device).expand(len(rows), *x.shape).contiguous()]


def _graph_for_each(x: Any, rows: tf.Tensor) -> tf.Tensor:
    return tf.tile(tf.expand_dims(x, 0), [tf.size(rows), *[1] * len(x.shape)])


def once(make: Callable[[Run], Any]) -> Closure:
    return lambda run, _: run.once(make)


class Zeros(Block):
    """Takes nothing, and gives the zeros of a type.

    Those are zeros for tensors, `[]` for sequences and None for Void, item by item for tuples.

    Args:
        output_type: A type, or a shorthand for one.

    Raises:
        TypeError: The type holds a Python object or an endless sequence.

    Examples:
        >>> td.Zeros((2, "int32")).eval(None, tolist=True)
        ([0.0, 0.0], 0)
    """

    def __init__(self, output_type: Any, name: str | None = None) -> None:
        super().__init__((), VOID, convert_to_type(output_type), name)

    def _infer(self) -> None:
        require_zeros(self._out)

    def _compile(self, program: Builder) -> Closure:
        return zeros(self.output_type)


def require_zeros(port: Port) -> None:
    kinds = set(map(type, parts_of(port.type or VOID)))
    if not kinds <= {TensorType, TupleType, SequenceType, VoidType}:
        port.refuse("a type that has zeros: no Python object, no endless sequence")


def zeros(whole: ResultType) -> Closure:
    def make(found: ResultType, run: Run) -> Any:
        if isinstance(found, TensorType):
            return run.constant(row_type(found), np.zeros(found.shape, found.dtype))
        if isinstance(found, TupleType):
            return tuple(make(item, run) for item in found)
        return None if found == VOID else []

    return once(partial(make, whole))


CONVERTERS.append(lambda x: FromTensor(x) if isinstance(x, _TENSORS) else None)
CONVERTERS.append(lambda x: Function(x) if isinstance(x, nn.Module | Operation) else None)
