"""A deferred dataflow graph with TensorFlow 1's names: `import treefold.graph as tf`."""

import importlib
from typing import Any

from treefold.graph import (
    contrib,
    control_flow_ops,
    errors,
    gfile,
    layers,
    logging,
    math,
    nn,
    random,
    summary,
    tensor_array_ops,
    train,
)
from treefold.graph._core.build import control_dependencies, group, name_scope, no_op
from treefold.graph._core.convert import constant, convert_to_tensor, stack
from treefold.graph._core.dtypes import DType, as_dtype, float32, float64, int32, int64, uint8
from treefold.graph._core.dtypes import boolean as bool
from treefold.graph._core.graph import (
    Graph,
    GraphKeys,
    add_to_collection,
    device,
    get_collection,
    get_default_graph,
    get_default_session,
    reset_default_graph,
)
from treefold.graph._core.shapes import Dimension, TensorShape
from treefold.graph._core.tensor import Operation, Tensor
from treefold.graph._left_out import explain_missing, from_extra
from treefold.graph._ops.arrays import (
    concat,
    expand_dims,
    reshape,
    shape,
    size,
    split,
    squeeze,
    tile,
    transpose,
    unstack,
)
from treefold.graph._ops.contractions import einsum, tensordot
from treefold.graph._ops.control import cond, while_loop
from treefold.graph._ops.coordinates import (
    gather_nd,
    pad,
    reverse,
    reverse_sequence,
    scatter_nd,
    sequence_mask,
)
from treefold.graph._ops.elementwise import (
    abs,
    add,
    add_n,
    cast,
    ceil,
    clip_by_value,
    cos,
    div,
    divide,
    equal,
    exp,
    floor,
    floordiv,
    greater,
    greater_equal,
    identity,
    less,
    less_equal,
    log,
    logical_and,
    logical_not,
    logical_or,
    maximum,
    minimum,
    mod,
    multiply,
    negative,
    not_equal,
    pow,
    round,
    rsqrt,
    sigmoid,
    sign,
    sin,
    sqrt,
    square,
    squared_difference,
    stop_gradient,
    subtract,
    tanh,
    to_float,
    to_int32,
    to_int64,
    where,
)
from treefold.graph._ops.functional import map_fn, scan
from treefold.graph._ops.indexing import boolean_mask, gather, slice
from treefold.graph._ops.random import (
    multinomial,
    random_normal,
    random_uniform,
    set_random_seed,
    truncated_normal,
)
from treefold.graph._ops.reductions import (
    argmax,
    argmin,
    matmul,
    norm,
    reduce_all,
    reduce_any,
    reduce_logsumexp,
    reduce_max,
    reduce_mean,
    reduce_min,
    reduce_prod,
    reduce_sum,
)
from treefold.graph._ops.segments import (
    segment_max,
    segment_mean,
    segment_min,
    segment_prod,
    segment_sum,
    unique,
    unique_with_counts,
    unsorted_segment_max,
    unsorted_segment_mean,
    unsorted_segment_min,
    unsorted_segment_prod,
    unsorted_segment_sum,
)
from treefold.graph._ops.slices import (
    IndexedSlices,
    clip_by_global_norm,
    clip_by_norm,
    global_norm,
    scalar_mul,
)
from treefold.graph._ops.sources import (
    fill,
    linspace,
    one_hot,
    ones,
    ones_like,
    placeholder,
    placeholder_with_default,
    range,
    zeros,
    zeros_like,
)
from treefold.graph._ops.tensor_array import TensorArray
from treefold.graph._state import torch_calls as _torch_calls  # noqa: F401  (adds to OPERATORS)
from treefold.graph._state.gradients import gradients
from treefold.graph._state.initializers import (
    constant_initializer,
    glorot_uniform_initializer,
    ones_initializer,
    random_normal_initializer,
    random_uniform_initializer,
    truncated_normal_initializer,
    uniform_unit_scaling_initializer,
    zeros_initializer,
)
from treefold.graph._state.overrides import RegisterGradient
from treefold.graph._state.scopes import (
    AUTO_REUSE,
    get_variable,
    get_variable_scope,
    variable_scope,
)
from treefold.graph._state.session import ConfigProto, GPUOptions, InteractiveSession, Session
from treefold.graph._state.variables import (
    Variable,
    assign,
    assign_add,
    assign_sub,
    global_variables,
    global_variables_initializer,
    local_variables,
    local_variables_initializer,
    trainable_variables,
    variables_initializer,
)

__all__ = [
    "AUTO_REUSE",
    "AggregationMethod",
    "ConfigProto",
    "DType",
    "Dimension",
    "GPUOptions",
    "Graph",
    "GraphKeys",
    "IndexedSlices",
    "InteractiveSession",
    "Operation",
    "RegisterGradient",
    "Session",
    "Tensor",
    "TensorArray",
    "TensorShape",
    "Variable",
    "abs",
    "add",
    "add_n",
    "add_to_collection",
    "all_variables",
    "arg_max",
    "argmax",
    "argmin",
    "as_dtype",
    "assign",
    "assign_add",
    "assign_sub",
    "bool",
    "boolean_mask",
    "cast",
    "ceil",
    "clip_by_global_norm",
    "clip_by_norm",
    "clip_by_value",
    "concat",
    "cond",
    "constant",
    "constant_initializer",
    "contrib",
    "control_dependencies",
    "control_flow_ops",
    "convert_to_tensor",
    "cos",
    "device",
    "disable_v2_behavior",
    "div",
    "divide",
    "einsum",
    "equal",
    "errors",
    "exp",
    "expand_dims",
    "fill",
    "float32",
    "float64",
    "floor",
    "floordiv",
    "gather",
    "gather_nd",
    "get_collection",
    "get_default_graph",
    "get_default_session",
    "get_variable",
    "get_variable_scope",
    "gfile",
    "global_norm",
    "global_variables",
    "global_variables_initializer",
    "glorot_uniform_initializer",
    "gradients",
    "greater",
    "greater_equal",
    "group",
    "identity",
    "initialize_all_variables",
    "int32",
    "int64",
    "layers",
    "less",
    "less_equal",
    "linspace",
    "local_variables",
    "local_variables_initializer",
    "log",
    "logging",
    "logical_and",
    "logical_not",
    "logical_or",
    "map_fn",
    "math",
    "matmul",
    "maximum",
    "minimum",
    "mod",
    "multinomial",
    "multiply",
    "name_scope",
    "negative",
    "newaxis",
    "nn",
    "no_op",
    "norm",
    "not_equal",
    "one_hot",
    "ones",
    "ones_initializer",
    "ones_like",
    "pad",
    "placeholder",
    "placeholder_with_default",
    "pow",
    "random",
    "random_normal",
    "random_normal_initializer",
    "random_uniform",
    "random_uniform_initializer",
    "range",
    "reduce_all",
    "reduce_any",
    "reduce_logsumexp",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_prod",
    "reduce_sum",
    "reset_default_graph",
    "reshape",
    "reverse",
    "reverse_sequence",
    "round",
    "rsqrt",
    "scalar_mul",
    "scan",
    "scatter_nd",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_prod",
    "segment_sum",
    "sequence_mask",
    "set_random_seed",
    "shape",
    "sigmoid",
    "sign",
    "sin",
    "size",
    "slice",
    "split",
    "sqrt",
    "square",
    "squared_difference",
    "squeeze",
    "stack",
    "stop_gradient",
    "subtract",
    "summary",
    "tanh",
    "tensor_array_ops",
    "tensordot",
    "tile",
    "to_float",
    "to_int32",
    "to_int64",
    "train",
    "trainable_variables",
    "transpose",
    "truncated_normal",
    "truncated_normal_initializer",
    "uint8",
    "uniform_unit_scaling_initializer",
    "unique",
    "unique_with_counts",
    "unsorted_segment_max",
    "unsorted_segment_mean",
    "unsorted_segment_min",
    "unsorted_segment_prod",
    "unsorted_segment_sum",
    "unstack",
    "variable_scope",
    "variables_initializer",
    "where",
    "while_loop",
    "zeros",
    "zeros_initializer",
    "zeros_like",
]

newaxis, arg_max = None, argmax
all_variables, initialize_all_variables = global_variables, global_variables_initializer
__version__ = VERSION = "1.15.5"
"""That of the TensorFlow whose numbers it gives."""


class AggregationMethod:
    """Values for `aggregation_method`, which is ignored.

    Examples:
        >>> x, method = tf.constant(3.0), tf.AggregationMethod.EXPERIMENTAL_TREE
        >>> tf.gradients(x * x, x, aggregation_method=method)[0].eval().tolist()
        6.0
    """

    ADD_N = DEFAULT = 0
    EXPERIMENTAL_TREE, EXPERIMENTAL_ACCUMULATE_N = 1, 2


def disable_v2_behavior() -> None:
    """Does nothing, as there is no other behaviour.

    Examples:
        >>> tf.disable_v2_behavior()
        >>> tf.constant(1)
        <tf.Tensor 'Const:0' shape=() dtype=int32>
    """


def __getattr__(name: str) -> Any:
    """What needs the extra `scripts` loads when it is first used."""
    if name in ("app", "flags"):
        return importlib.import_module(f"{__name__}.{name}")
    if name == "Summary":
        return from_extra("tensorboard.compat.proto.summary_pb2").Summary
    return explain_missing(__name__)(name)
