"""Batch normalisation: by a batch's statistics in training, and otherwise by moving averages."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from treefold.graph._core.build import builds, control_dependencies, name_scope
from treefold.graph._core.convert import axis_of, convert, operand, operands
from treefold.graph._core.dtypes import FLOATS, boolean
from treefold.graph._core.graph import GraphKeys
from treefold.graph._core.tensor import Operation, Plain, Tensor
from treefold.graph._layers.dense import Activation, Scope, collect, layer_scope, width
from treefold.graph._ops.arrays import squeeze
from treefold.graph._ops.elementwise import identity, rsqrt, squared_difference, stop_gradient
from treefold.graph._ops.reductions import reduce_mean
from treefold.graph._ops.windows import is_channels_first
from treefold.graph._state.initializers import ones_initializer, zeros_initializer
from treefold.graph._state.scopes import get_variable
from treefold.graph._state.variables import assign_sub

_STARTS = {"beta": zeros_initializer, "gamma": ones_initializer}
_STARTS |= {"moving_mean": zeros_initializer, "moving_variance": ones_initializer}


@builds
def moments(
    x: Any, axes: Any, shift: Any = None, name: str | None = None, keep_dims: bool = False
) -> tuple[Tensor, Tensor]:
    """Compute the mean and the variance over some axes.

    Args:
        x: A floating-point tensor.
        axes: The axes to reduce.
        shift: Ignored.
        keep_dims: Keep those axes, with size 1.

    Returns:
        The mean, and the mean squared distance from it.

    Examples:
        >>> [float(x) for x in sess.run(tf.nn.moments([1.0, 5.0], [0]))]
        [3.0, 4.0]
    """
    with name_scope(name, "moments"):  # checkpoints hold their moving averages under these names
        mean = reduce_mean(x, axes, True, "mean")
        variance = reduce_mean(squared_difference(x, stop_gradient(mean)), axes, True, "variance")
        return (mean, variance) if keep_dims else (squeeze(mean, axes), squeeze(variance, axes))


@builds
def normalize(
    x: Any,
    mean: Any,
    variance: Any,
    offset: Any,
    scale: Any,
    variance_epsilon: Any,
    name: str | None = None,
) -> Tensor:
    """Normalise a tensor by a given mean and variance.

    Args:
        x: A floating-point tensor, which the others broadcast against.
        mean: The mean to subtract.
        variance: The variance, by whose root to divide.
        offset: Added last, unless None.
        scale: A factor for the normalised values, unless None.
        variance_epsilon: Added to the variance.

    Returns:
        `(x - mean) / sqrt(variance + variance_epsilon) * scale + offset`.

    Examples:
        >>> sess.run(tf.nn.batch_normalization([1.0, 5.0], 3.0, 4.0, 10.0, None, 0.0)).tolist()
        [9.0, 11.0]
    """
    x, mean, variance = operands([x, mean, variance], FLOATS)
    factor = rsqrt(variance + variance_epsilon) * (1 if scale is None else scale)
    return identity(x * factor + ((0 if offset is None else offset) - mean * factor), name)


def _compute(
    x: Any, gamma: Any, beta: Any, mean: Any, variance: Any, training: bool, options: Any
) -> Any:
    """The result, and the statistics that the moving averages are to move towards."""
    (axis, epsilon, is_unbiased), old = options, (mean.detach(), variance.detach())
    mean, variance = (None, None) if training else old
    y, mean, scale = torch.native_batch_norm(
        x.movedim(axis, 1), gamma, beta, mean, variance, training, 0, epsilon
    )
    if not training:
        return y.movedim(1, axis), *old
    count = math.prod(x.shape) // x.shape[axis]
    variance = (scale.detach() ** -2 - epsilon).clamp(min=0)
    return y.movedim(1, axis), mean.detach(), variance * (count / max(count - is_unbiased, 1))


def _normalized(
    x: Tensor,
    variable: Callable[[str, list[int]], Any],
    training: Any,
    decay: Any,
    options: tuple[int, float, bool],
) -> tuple[Tensor, list[Tensor]]:
    """`variable` makes one, or gives None. Also returns the updates of the moving averages."""
    names = "gamma", "beta", "moving_mean", "moving_variance"
    made = [variable(name, [width(x, options[0])]) for name in names]
    flag = Plain(operand(training, [boolean])) if hasattr(training, "graph") else bool(training)
    arguments = [x, *[y if y is None else convert(y) for y in made], flag, options]
    results = [(x.dtype, y._dims) for y in (x, *made[2:])]
    y, *found = Operation("FusedBatchNorm", None, _compute, arguments, results, many=True).outputs
    pairs = zip(made[2:], found, strict=True) if flag else ()
    # From the current value, or the updates of a layer that is used many times would overshoot.
    return y, [assign_sub(old, (old.read_value() - new) * (1 - decay)) for old, new in pairs]


@builds
def batch_norm(
    inputs: Any,
    decay: Any = 0.999,
    center: bool = True,
    scale: bool = False,
    epsilon: float = 0.001,
    activation_fn: Activation | None = None,
    param_initializers: Mapping[str, Any] | None = None,
    param_regularizers: Mapping[str, Any] | None = None,
    updates_collections: Any = GraphKeys.UPDATE_OPS,
    is_training: Any = True,
    reuse: Any = None,
    variables_collections: Any = None,
    outputs_collections: Any = None,
    trainable: bool = True,
    *,
    fused: bool | None = None,
    data_format: str = "NHWC",
    scope: Scope = None,
) -> Any:
    """Apply a new batch normalisation layer, which by default is in training.

    The moving averages change when `updates_collections` are run, or with None at each use.

    Args:
        inputs: A floating-point tensor whose number of channels is known at build.
        decay: The share of the moving averages that an update keeps.
        center: Add a learned offset, `beta`.
        scale: Multiply by a learned factor, `gamma`.
        epsilon: Added to the variance.
        activation_fn: Applied last, if given.
        param_initializers: A dict by `beta`, `gamma`, `moving_mean` and `moving_variance`.
        param_regularizers: A dict of regularizers, by the same names.
        updates_collections: Collections for the updates of the moving averages, or None.
        is_training: Use the batch's statistics and not the moving averages; may be a tensor.
        reuse: Take the variables that already exist in the scope.
        variables_collections: Collections for the variables, or a dict of these by name.
        outputs_collections: Collections for the result.
        trainable: Whether `beta` and `gamma` join the trainable variables.
        fused: Unless False, the moving variance follows the unbiased one for inputs of rank 4,
            and for rank 2 if `updates_collections` is not the default.
        data_format: `"NHWC"` has the channels last, and `"NCHW"` on axis 1.
        scope: The variable scope, or its name.

    Returns:
        A tensor of the shape of `inputs`.

    Examples:
        >>> y = tf.contrib.layers.batch_norm([[1.0], [5.0]])
        >>> sess.run(tf.global_variables_initializer())
        >>> sess.run(y).round(2).tolist()
        [[-1.0], [1.0]]
    """

    def variable(name: str, dims: list[int]) -> Any:
        if not {"beta": center, "gamma": scale}.get(name, True):
            return None
        initializer = (param_initializers or {}).get(name, _STARTS[name])
        regularizer, learns = (param_regularizers or {}).get(name), "moving" not in name
        made = get_variable(name, dims, x.dtype, initializer, regularizer, trainable and learns)
        return collect(variables_collections, name, made)

    x, axis = operand(inputs, FLOATS), 1 if is_channels_first(data_format) else -1
    # TensorFlow's fused kernel, and only that, gives the averages an unbiased variance.
    ranks = (4,) if updates_collections is GraphKeys.UPDATE_OPS else (2, 4)
    options = axis, epsilon, fused is not False and x.shape.ndims in ranks
    with layer_scope(scope, "BatchNorm", reuse):
        y, updates = _normalized(x, variable, is_training, decay, options)
        for update in updates:
            collect(updates_collections, "", update)
        if updates_collections is None:
            with control_dependencies(updates):
                y = identity(y)
        return collect(outputs_collections, "", y if activation_fn is None else activation_fn(y))


@builds
def batch_normalization(
    inputs: Any,
    axis: int = -1,
    momentum: Any = 0.99,
    epsilon: float = 0.001,
    center: bool = True,
    scale: bool = True,
    *,
    training: Any = False,
    trainable: bool = True,
    name: Scope = None,
    reuse: Any = None,
    fused: bool | None = None,
    **parts: Any,
) -> Tensor:
    """Apply a new batch normalisation layer, which by default uses its moving averages.

    The moving averages change when the collection `GraphKeys.UPDATE_OPS` is run.

    Args:
        inputs: A floating-point tensor whose number of channels is known at build.
        axis: The axis of the channels.
        momentum: The share of the moving averages that an update keeps.
        epsilon: Added to the variance.
        center: Add a learned offset, `beta`.
        scale: Multiply by a learned factor, `gamma`.
        training: Use the batch's statistics and not the moving averages; may be a tensor.
        trainable: If false, no variable is trainable, and no updates are collected.
        reuse: Take the variables that already exist in the scope.
        fused: Unless False, the moving variance follows the unbiased one for inputs of rank 4.
        **parts: An `_initializer` or a `_regularizer` for `beta`, `gamma`, `moving_mean` or
            `moving_variance`, such as `gamma_initializer`.

    Returns:
        A tensor of the shape of `inputs`.

    Raises:
        TypeError: `parts` has another name.

    Examples:
        >>> y = tf.layers.batch_normalization([[1.0], [5.0]], training=True)
        >>> sess.run(tf.global_variables_initializer())
        >>> sess.run(y).round(2).tolist()
        [[-1.0], [1.0]]
    """

    def variable(name: str, dims: list[int]) -> Any:
        initializer = parts.pop(f"{name}_initializer", _STARTS[name])
        regularizer, learns = parts.pop(f"{name}_regularizer", None), "moving" not in name
        if not {"beta": center, "gamma": scale}.get(name, True):
            return None
        return get_variable(name, dims, x.dtype, initializer, regularizer, trainable and learns)

    x = operand(inputs, FLOATS)
    options = axis_of(axis), epsilon, fused is not False and x.shape.ndims == 4
    with layer_scope(name, "batch_normalization", reuse):
        y, updates = _normalized(x, variable, training, momentum, options)
    if parts:
        raise TypeError(f"batch_normalization has no argument {min(parts)!r}")
    for update in updates if trainable else ():
        collect(GraphKeys.UPDATE_OPS, "", update)
    return y
