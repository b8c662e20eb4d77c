"""Functions of batch tensors that own graph variables, which all their uses share."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import treefold.graph as tf
from treefold._blocks.block import CONVERTERS, Piped
from treefold._blocks.inference import IOBase, Port
from treefold._blocks.tensors import Function
from treefold._blocks.types import TensorType
from treefold.graph._core.convert import convert
from treefold.graph._state.scopes import FormerScopes, VariableScope


class _Taken(set[str]):
    """The names that a graph's layers have in checkpoints of versions 1 and 2."""


def create_variable_scope(name: str) -> VariableScope:
    """Make a new variable scope under the current one.

    Args:
        name: The scope's name. It is made unique as in Fold, unless it ends in a slash.

    Returns:
        The scope, to give to `tf.variable_scope` or to a layer.

    Raises:
        TypeError: The name is not a string.
        ValueError: The name is empty.

    Examples:
        >>> td.create_variable_scope("tree").name, td.create_variable_scope("tree").name
        ('tree', 'tree_2')
    """
    if not isinstance(name, str):
        raise TypeError(f"a name must be a string, not {name!r:.60}")
    if not name:
        raise ValueError("a variable scope needs a name")
    if not name.endswith("/"):
        # Fold numbers it among the name scopes, and the names in its checkpoints follow from that.
        whole = tf.get_variable_scope()._inner(name)
        with tf.name_scope(None), tf.name_scope(whole) as unique:
            name += unique[len(whole) : -1]
        graph = tf.get_default_graph()
        graph._extra(FormerScopes).add(unique[:-1], whole, graph._extra(_Taken))
    with tf.variable_scope(name.removesuffix("/")) as scope:
        return scope


class Layer(IOBase, Piped):
    """The base of layers: functions of batch tensors, whose uses all share their graph variables.

    A subclass defines `__call__`. A layer can be used as a block, or called on graph tensors.

    Args:
        input_type: What it takes, or None to infer that.
        output_type: What it gives, or None to infer that.
        name_or_scope: Its `variable_scope`, or a name for a new one. By default the class's name.

    Examples:
        >>> class Double(td.Layer):
        ...     def __call__(self, x): return 2 * x
        >>> (td.Scalar() >> Double()).eval(3, tolist=True)
        6.0
    """

    def __init__(
        self, input_type: Any = None, output_type: Any = None, name_or_scope: Any = None
    ) -> None:
        scope = type(self).__name__ if name_or_scope is None else name_or_scope
        super().__init__(input_type, output_type, getattr(scope, "name", scope))
        is_scope = isinstance(scope, VariableScope)
        self.variable_scope: Any = scope if is_scope else create_variable_scope(scope)
        self._graph = tf.get_default_graph()

    def __call__(self, *inputs: Any) -> Any:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<td.{type(self).__name__} {self.name!r}>"


CONVERTERS.append(lambda x: Function(x) if isinstance(x, Layer) else None)


class TensorLayer(Layer):
    """A layer from one tensor to one, whose type is fixed at its first use."""

    _variables: dict[str, tf.Variable] | None = None

    def __call__(self, *inputs: Any) -> Any:
        with self._graph.as_default():
            if len(inputs) != 1:
                raise TypeError(f"{self.name} takes one tensor, not {len(inputs)}")
            x = convert(inputs[0])
            if not x.shape[1:].is_fully_defined():
                raise TypeError(f"{self.name} needs known sizes after the batch axis, not {x!r}")
            self.set_input_type(TensorType(x.shape.as_list()[1:], x.dtype))
            self.create_variables()
            with tf.variable_scope(self.variable_scope):
                return self._apply(x)

    def create_variables(self) -> None:
        """Create the variables now, which takes a known input type."""
        if self.input_type is None:
            raise TypeError(f"{self.name} needs its input type to create its variables")
        if self._variables is None:
            with self._graph.as_default(), tf.variable_scope(self.variable_scope):
                self._variables = self._create()

    def _create(self) -> dict[str, tf.Variable]:
        return {}

    def _apply(self, x: tf.Tensor) -> Any:
        raise NotImplementedError

    def _variable(self, name: str) -> tf.Variable:
        if name not in (self._variables or {}):
            raise RuntimeError(
                f"{self.name} has no {name} until it is called or compiled with them"
            )
        return (self._variables or {})[name]


def _weights(shape: list[int], dtype: str, initializer: Any, trainable: bool = True) -> tf.Variable:
    if callable(initializer):
        return tf.get_variable("weights", shape, dtype, initializer, trainable=trainable)
    return tf.get_variable(
        "weights", None, dtype, _fitting(initializer, shape), trainable=trainable
    )


def _fitting(initializer: Any, shape: list[int]) -> Any:
    found = tf.TensorShape(getattr(initializer, "shape", None) or np.shape(initializer))
    if not callable(initializer) and not found.is_compatible_with(shape):
        raise ValueError(f"the weights have shape {shape}, and their initializer {found}")
    return initializer


_GAINS: dict[Any, float] = {
    **dict.fromkeys([tf.nn.relu, tf.nn.relu6, torch.relu, torch.nn.functional.relu], 1.43),
    **dict.fromkeys([tf.tanh, torch.tanh], 1.15),
    None: 1.0,
}


class FC(TensorLayer):
    """A fully connected layer: `activation(x @ weights + bias)`.

    It takes a vector of floats, and gives one of `num_units_out`.

    Args:
        num_units_out: The size of the output.
        activation: A function of batch tensors, by default ReLU, or None.
        initializer: For the weights: an initializer or an array. The default suits the activation.
        input_keep_prob: For dropout of the input, the share kept: a number or scalar tensor.
        output_keep_prob: The same for the output.
        normalization_fn: Applied before the activation, if there is one.
        weight_norm: Use each column of the weights at unit length, times a learned scale.

    Raises:
        TypeError: It is given something other than a vector of floats.

    Examples:
        >>> layer = td.FC(1, initializer=tf.ones_initializer())
        >>> (td.Vector(2) >> layer).eval([3, 4], tolist=True)
        [7.0]
    """

    def __init__(
        self,
        num_units_out: int,
        activation: Callable[[Any], Any] | None = tf.nn.relu,
        initializer: Any = None,
        input_keep_prob: Any = None,
        output_keep_prob: Any = None,
        normalization_fn: Callable[[Any], Any] | None = None,
        weight_norm: bool = False,
        name: str | None = None,
    ) -> None:
        (self.output_size,) = TensorType([num_units_out]).shape
        if initializer is None and activation in _GAINS:
            initializer = tf.uniform_unit_scaling_initializer(_GAINS[activation])
        elif initializer is None:
            initializer = tf.truncated_normal_initializer(stddev=0.01)
        self._activation, self._normalization = activation, normalization_fn
        self._initializer, self._weight_norm = initializer, weight_norm
        self._keep = input_keep_prob, output_keep_prob
        super().__init__(name_or_scope=f"FC_{num_units_out}" if name is None else name)

    @property
    def weights(self) -> tf.Variable:
        """The matrix, of shape `[input size, num_units_out]`, once the layer has been used."""
        return self._variable("weights")

    @property
    def bias(self) -> tf.Variable:
        """The bias, which starts as zeros."""
        return self._variable("bias")

    @property
    def scales(self) -> tf.Variable:
        """With `weight_norm`, the length of each column."""
        return self._variable("scales")

    def _infer(self) -> None:
        for port in (self._in, self._out):
            if found := port.type:
                if not (
                    isinstance(found, TensorType) and found.ndim == 1 and "float" in found.dtype
                ):
                    port.refuse("a vector of floats")
                self._out.set(TensorType([self.output_size], found.dtype), Port(self, "gives"))

    def _assume(self) -> None:
        self._out.set(self._out.type or self.output_size)

    def _create(self) -> dict[str, tf.Variable]:
        size, dtype = self.output_size, self.input_type.dtype
        variables = {"weights": _weights([self.input_type.size, size], dtype, self._initializer)}
        variables["bias"] = tf.get_variable("bias", [size], dtype, tf.zeros_initializer)
        if self._weight_norm:
            variables["scales"] = tf.get_variable("scales", [size], dtype, tf.ones_initializer)
        return variables

    def _apply(self, x: tf.Tensor) -> Any:
        y = _dropout(x, self._keep[0]) @ self.weights
        if self._weight_norm:
            y *= self.scales / tf.sqrt(tf.maximum(tf.reduce_sum(tf.square(self.weights), 0), 1e-12))
        y += self.bias
        if self._activation is not None:
            y = self._activation(y if self._normalization is None else self._normalization(y))
        return _dropout(y, self._keep[1])


def _dropout(x: Any, keep: Any) -> Any:
    return x if keep is None else tf.nn.dropout(x, keep)


class Embedding(TensorLayer):
    """A layer that looks up a row of a table.

    It takes an integer scalar, and gives a float32 vector.

    Args:
        num_buckets: The number of rows.
        num_units_out: The size of a row.
        initializer: An initializer, or the table as a float32 array. By default uniform.
        trainable: Whether the table is a trainable variable.
        mod_inputs: Look up row `abs(x) % num_buckets`. If false, row `x`.

    Raises:
        ValueError: The given table has another shape or dtype.

    Examples:
        >>> layer = td.Embedding(2, 2, np.float32([[1, 2], [3, 4]]))
        >>> (td.Scalar("int32") >> layer).eval(1, tolist=True)
        [3.0, 4.0]
    """

    def __init__(
        self,
        num_buckets: int,
        num_units_out: int,
        initializer: Any = None,
        name: str | None = None,
        trainable: bool = True,
        mod_inputs: bool = True,
    ) -> None:
        self.num_buckets, self.num_units_out = TensorType([num_buckets, num_units_out]).shape
        if initializer is None:
            initializer = tf.uniform_unit_scaling_initializer()
        elif not callable(initializer):
            _fitting(initializer, [num_buckets, num_units_out])
            if "float32" not in str(getattr(initializer, "dtype", "float32")):
                raise ValueError(f"an Embedding's table is float32, not {initializer.dtype}")
        self._initializer, self._trainable, self._wraps = initializer, trainable, mod_inputs
        name = f"Embedding_{num_buckets}_{num_units_out}" if name is None else name
        super().__init__(None, self.num_units_out, name)

    @property
    def weights(self) -> tf.Variable:
        """The table, once the layer has been used."""
        return self._variable("weights")

    def _infer(self) -> None:
        found = self.input_type
        if found and not (
            isinstance(found, TensorType) and not found.ndim and "int" in found.dtype
        ):
            self._in.refuse("an integer scalar")

    def _create(self) -> dict[str, tf.Variable]:
        shape = [self.num_buckets, self.num_units_out]
        return {"weights": _weights(shape, "float32", self._initializer, self._trainable)}

    def _apply(self, x: tf.Tensor) -> Any:
        ids = tf.cast(x, tf.int64)
        return tf.gather(self.weights, abs(ids) % self.num_buckets if self._wraps else ids)


class ScopedLayer(Layer):
    """A layer from a function that makes graph variables, such as an RNN cell.

    It takes the function's inputs and gives its result. The first call makes the variables, and
    later calls reuse them.

    Args:
        layer_fn: Called as `layer_fn(*inputs, scope=...)`.
        name_or_scope: A variable scope, or a name for a new one. By default the function's name.

    Raises:
        TypeError: `layer_fn` is not callable.

    Examples:
        >>> layer = td.ScopedLayer(lambda x, scope: x * tf.get_variable("k", initializer=2.0))
        >>> (td.Scalar() >> layer >> layer).eval(3, tolist=True), len(tf.global_variables())
        (12.0, 1)
    """

    def __init__(self, layer_fn: Callable[..., Any], name_or_scope: Any = None) -> None:
        if not callable(layer_fn):
            raise TypeError(f"ScopedLayer needs a function or cell, not {layer_fn!r:.60}")
        self._function: Any = layer_fn
        own = getattr(layer_fn, "__name__", type(layer_fn).__name__).strip("<>")
        is_cell = isinstance(layer_fn, tf.contrib.rnn.RNNCell)
        sizes = (self.output_size, self.state_size) if is_cell else None
        super().__init__(None, sizes, own if name_or_scope is None else name_or_scope)

    @property
    def state_size(self) -> Any:
        """That of the cell."""
        return self._function.state_size

    @property
    def output_size(self) -> Any:
        """That of the cell."""
        return self._function.output_size

    def __call__(self, *inputs: Any) -> Any:
        with self._graph.as_default():
            with tf.variable_scope(self.variable_scope) as scope:
                result = self._function(*inputs, scope=scope)
            self.variable_scope = dataclasses.replace(self.variable_scope, reuse=True)
            return result
