"""Layers with a kernel and a bias, under the names of `contrib.layers` and of `tf.layers`."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from treefold.graph._core.build import builds
from treefold.graph._core.convert import convert, fixed_integers
from treefold.graph._core.dims import product, size_at
from treefold.graph._core.graph import add_to_collection
from treefold.graph._core.shapes import Dimension
from treefold.graph._core.tensor import Tensor, TensorLike
from treefold.graph._ops import windows
from treefold.graph._ops.arrays import reshape, shape
from treefold.graph._ops.coordinates import pad
from treefold.graph._ops.elementwise import abs
from treefold.graph._ops.nn import l2_loss, relu
from treefold.graph._ops.reductions import matmul, reduce_sum
from treefold.graph._ops.windows import Steps
from treefold.graph._state.initializers import glorot_uniform_initializer, zeros_initializer
from treefold.graph._state.scopes import VariableScope, get_variable, variable_scope

Activation = Callable[[Any], Any]
Scope = str | VariableScope | None


def width(x: Tensor, axis: int = -1) -> int:
    if (size := size_at(x._dims, axis)) is None:
        raise ValueError(f"size {axis} of {x!r} must be known at build; set_shape can give it")
    return size


def known_size(x: Tensor, axis: int) -> Any:
    """A number if the size is known at build, so that later shapes are too, or else a tensor."""
    return size_at(x._dims, axis) or shape(x)[axis]


def layer_scope(scope: Scope, default: str, reuse: Any) -> Any:
    """Under `reuse`, a layer without a name takes the variables of the first such one."""
    return variable_scope(default if reuse and scope is None else scope, default, reuse=reuse)


def collect(collections: Any, name: str, x: Any) -> Any:
    """`collections` has their names, or for each variable's name has those."""
    keys = collections.get(name) if isinstance(collections, Mapping) else collections
    for key in [keys] if isinstance(keys, str) else keys or ():
        add_to_collection(key, x)
    return x


def _times(x: Tensor, weights: Any) -> Tensor:
    return matmul(x[None], weights)[0] if x.shape.ndims == 1 else matmul(x, weights)


@builds
def fully_connected(
    inputs: Any,
    num_outputs: int,
    activation_fn: Activation | None = relu,
    normalizer_fn: Callable[..., Any] | None = None,
    normalizer_params: Mapping[str, Any] | None = None,
    weights_initializer: Any = glorot_uniform_initializer,
    weights_regularizer: Any = None,
    biases_initializer: Any = zeros_initializer,
    biases_regularizer: Any = None,
    reuse: Any = None,
    variables_collections: Any = None,
    outputs_collections: Iterable[str] | str | None = None,
    trainable: bool = True,
    scope: Scope = None,
) -> Any:
    """Apply a new layer, `activation_fn(inputs @ weights + biases)`, on the last axis.

    There are no biases with a `normalizer_fn`, or without a `biases_initializer`.

    Args:
        inputs: A tensor whose last size is known at build.
        num_outputs: The last size of the result.
        activation_fn: Applied last. The default is `relu`; None applies nothing.
        normalizer_fn: Applied in place of the biases, such as `batch_norm`.
        normalizer_params: Keyword arguments for `normalizer_fn`.
        weights_initializer: Gives the first weights.
        weights_regularizer: A function from the weights to a regularization loss.
        biases_initializer: Gives the first biases.
        biases_regularizer: A function from the biases to a regularization loss.
        reuse: Take the variables that already exist in the scope.
        variables_collections: Collections for the variables, or a dict of these by name.
        outputs_collections: Collections for the result.
        trainable: Whether the variables join the trainable ones.
        scope: The variable scope, or its name.

    Returns:
        A tensor of shape `[..., num_outputs]`.

    Examples:
        >>> y = tf.contrib.layers.fully_connected(
        ...     [[1.0, 2.0], [-1.0, -2.0]], 1, weights_initializer=tf.ones_initializer()
        ... )
        >>> sess.run(tf.global_variables_initializer())
        >>> sess.run(y).tolist()
        [[3.0], [0.0]]
    """

    def variable(name: str, dims: list[int], initializer: Any, regularizer: Any) -> Any:
        made = get_variable(name, dims, x.dtype, initializer, regularizer, trainable)
        return collect(variables_collections, name, made)

    x = convert(inputs)
    with layer_scope(scope, "fully_connected", reuse):
        dims = [width(x), num_outputs]
        y = _times(x, variable("weights", dims, weights_initializer, weights_regularizer))
        if normalizer_fn is not None:
            y = normalizer_fn(y, **normalizer_params or {})
        elif biases_initializer is not None:
            y += variable("biases", dims[1:], biases_initializer, biases_regularizer)
        return collect(outputs_collections, "", y if activation_fn is None else activation_fn(y))


def linear(
    inputs: Any,
    num_outputs: int,
    activation_fn: Activation | None = None,
    *,
    scope: Scope = None,
    **options: Any,
) -> Any:
    """Apply `fully_connected` without an activation.

    Args:
        inputs: A tensor whose last size is known at build.
        num_outputs: The last size of the result.
        activation_fn: Applied last, if given.
        scope: The variable scope, or its name.
        **options: The other arguments of `fully_connected`.

    Returns:
        A tensor of shape `[..., num_outputs]`.

    Examples:
        >>> y = tf.contrib.layers.linear([[1.0, -3.0]], 1, weights_initializer=tf.ones_initializer)
        >>> sess.run(tf.global_variables_initializer())
        >>> sess.run(y).tolist()
        [[-2.0]]
    """
    return fully_connected(inputs, num_outputs, activation_fn, scope=scope, **options)


def _layer(
    default_name: str,
    apply: Callable[[Any], Tensor],
    dtype: Any,
    dims: list[int],
    units: int,
    activation: Activation | None = None,
    use_bias: bool = True,
    kernel_initializer: Any = None,
    bias_initializer: Any = zeros_initializer,
    kernel_regularizer: Any = None,
    bias_regularizer: Any = None,
    trainable: bool = True,
    name: Scope = None,
    reuse: Any = None,
    data_format: str | None = None,
) -> Any:
    with layer_scope(name, default_name, reuse):
        y = apply(
            get_variable("kernel", dims, dtype, kernel_initializer, kernel_regularizer, trainable)
        )
        if use_bias:
            bias = get_variable(
                "bias", [units], dtype, bias_initializer, bias_regularizer, trainable
            )
            y = windows.bias_add(y, bias, data_format)
        return y if activation is None else activation(y)


@builds
def dense(inputs: Any, units: int, activation: Activation | None = None, **options: Any) -> Any:
    """Apply a new layer, `activation(inputs @ kernel + bias)`, on the last axis.

    Args:
        inputs: A tensor whose last size is known at build.
        units: The last size of the result.
        activation: Applied last, if given.
        **options: `use_bias`, `trainable`, `name`, `reuse`, `kernel_initializer`,
            `bias_initializer`, `kernel_regularizer` and `bias_regularizer`.

    Returns:
        A tensor of shape `[..., units]`.

    Examples:
        >>> y = tf.layers.dense([[1.0, 2.0]], 3, kernel_initializer=tf.ones_initializer())
        >>> sess.run(tf.global_variables_initializer())
        >>> sess.run(y).tolist()
        [[3.0, 3.0, 3.0]]
    """
    x = convert(inputs)
    return _layer(
        "dense", partial(_times, x), x.dtype, [width(x), units], units, activation, **options
    )


def _pair(value: Any) -> list[int]:
    return (fixed_integers(value) * 2)[:2]


def _convolution(
    rank: int,
    inputs: TensorLike,
    filters: int,
    kernel_size: Steps,
    strides: Steps,
    padding: str,
    data_format: str,
    rates: Steps,
    options: Mapping[str, Any],
) -> Any:
    x, axis = convert(inputs), 1 if windows.is_channels_first(data_format) else -1
    convolve = windows.conv1d if rank == 1 else windows.conv2d

    def apply(kernel: TensorLike) -> Tensor:
        return convolve(x, kernel, strides, padding.upper(), None, data_format, dilations=rates)

    dims = [*_pair(kernel_size)[:rank], width(x, axis), filters]
    return _layer(f"conv{rank}d", apply, x.dtype, dims, filters, data_format=data_format, **options)


@builds
def conv1d(
    inputs: TensorLike,
    filters: int,
    kernel_size: Steps,
    strides: Steps = 1,
    padding: str = "valid",
    data_format: str = "channels_last",
    dilation_rate: Steps = 1,
    **options: object,
) -> Tensor:
    """Apply a new convolution layer to sequences.

    Args:
        inputs: Sequences, `[batch, width, channels]` by default.
        filters: The number of output channels.
        kernel_size: The window's width.
        strides: The step between windows.
        padding: `"valid"` pads nothing; with `"same"`, only the strides shorten a sequence.
            `"causal"` does that by padding only the start, so that no window reads ahead.
        data_format: `"channels_last"` or `"channels_first"`.
        dilation_rate: The spacing of the positions that a window reads.
        **options: `activation`, and the options of `dense`.

    Returns:
        Sequences with `filters` channels.

    Examples:
        >>> tf.layers.conv1d(tf.ones([1, 8, 3]), 16, 3).shape.as_list()
        [1, 6, 16]
    """
    if padding.lower() == "causal":
        margins, axis = [[0, 0], [0, 0], [0, 0]], 1 + windows.is_channels_first(data_format)
        margins[axis][0] = (_pair(kernel_size)[0] - 1) * _pair(dilation_rate)[0]
        inputs, padding = pad(inputs, margins), "valid"
    window = strides, padding, data_format, dilation_rate
    return convert(_convolution(1, inputs, filters, kernel_size, *window, options))


@builds
def conv2d(
    inputs: Any,
    filters: int,
    kernel_size: Any,
    strides: Any = 1,
    padding: str = "valid",
    data_format: str = "channels_last",
    dilation_rate: Any = 1,
    **options: Any,
) -> Any:
    """Apply a new convolution layer to images.

    Args:
        inputs: Images, `[batch, height, width, channels]` by default.
        filters: The number of output channels.
        kernel_size: The window's height and width, or one number for both.
        strides: The window's steps down and across, or one number for both.
        padding: `"valid"` pads nothing; with `"same"`, only the strides shrink the image.
        data_format: `"channels_last"` or `"channels_first"`.
        dilation_rate: The spacing of the pixels that a window reads; a pair or one number.
        **options: `activation`, and the options of `dense`.

    Returns:
        Images with `filters` channels.

    Examples:
        >>> tf.layers.conv2d(tf.ones([1, 8, 8, 3]), 16, 3).shape.as_list()
        [1, 6, 6, 16]
    """
    window = strides, padding, data_format, dilation_rate
    return _convolution(2, inputs, filters, kernel_size, *window, options)


@builds
def conv2d_transpose(
    inputs: Any,
    filters: int,
    kernel_size: Any,
    strides: Any = 1,
    padding: str = "valid",
    data_format: str = "channels_last",
    **options: Any,
) -> Any:
    """Apply a new transposed convolution layer, which enlarges images.

    Args:
        inputs: Images, `[batch, height, width, channels]` by default.
        filters: The number of output channels.
        kernel_size: The window's height and width, or one number for both.
        strides: The factors that the height and width grow by, or one number for both.
        padding: `"same"`, or `"valid"`, which adds what `kernel_size` exceeds `strides` by.
        data_format: `"channels_last"` or `"channels_first"`.
        **options: `activation`, and the options of `dense`.

    Returns:
        Images with `filters` channels.

    Examples:
        >>> tf.layers.conv2d_transpose(tf.ones([1, 4, 4, 3]), 2, 3, 2, "same").shape.as_list()
        [1, 8, 8, 2]
    """
    x, first, spans = convert(inputs), windows.is_channels_first(data_format), _pair(kernel_size)
    sizes: list[Any] = [
        known_size(x, axis) * stride + max(span - stride, 0) * (padding.upper() == "VALID")
        for axis, span, stride in zip((1 + first, 2 + first), spans, _pair(strides), strict=True)
    ]
    filters = int(Dimension(filters))
    sizes = [known_size(x, 0), *([filters, *sizes] if first else [*sizes, filters])]

    def apply(kernel: Any) -> Tensor:
        return windows.conv2d_transpose(x, kernel, sizes, strides, padding.upper(), data_format)

    dims, options["data_format"] = [*spans, filters, width(x, 1 if first else -1)], data_format
    return _layer("conv2d_transpose", apply, x.dtype, dims, filters, **options)


@builds
def flatten(inputs: Any, name: str | None = None, scope: str | None = None) -> Tensor:
    """Join all axes but the first.

    Args:
        inputs: A tensor whose first axis is the batch.
        scope: Used as `name` if there is none.

    Returns:
        A matrix with a row for each example.

    Examples:
        >>> tf.layers.flatten(tf.ones([2, 3, 4])).shape.as_list()
        [2, 12]
    """
    x = convert(inputs)
    size = product(x._dims and x._dims[1:])
    return reshape(x, [known_size(x, 0), -1 if size is None else size], name or scope)


def l1_regularizer(scale: Any, scope: str | None = None) -> Activation:
    """Make a penalty on the magnitudes of weights.

    Args:
        scale: The penalty's factor.
        scope: Ignored.

    Returns:
        A function from weights to `scale` times the sum of their magnitudes.

    Examples:
        >>> float(sess.run(tf.contrib.layers.l1_regularizer(0.5)([3.0, -4.0])))
        3.5
    """
    return lambda weights: scale * reduce_sum(abs(weights))


def l2_regularizer(scale: Any, scope: str | None = None) -> Activation:
    """Make a penalty on the squares of weights.

    Args:
        scale: The penalty's factor.
        scope: Ignored.

    Returns:
        A function from weights to `scale * l2_loss(weights)`; `l2_loss` halves the sum of squares.

    Examples:
        >>> float(sess.run(tf.contrib.layers.l2_regularizer(0.5)([3.0, -4.0])))
        6.25
    """
    return lambda weights: scale * l2_loss(weights)
