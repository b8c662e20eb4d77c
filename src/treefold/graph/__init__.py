"""A deferred dataflow graph with TensorFlow 1's names: `import treefold.graph as tf`."""

import importlib as _importlib
import sys as _sys
from typing import Any as _Any

from treefold.graph import (
    _left_out,
    contrib as contrib,
    control_flow_ops as control_flow_ops,
    errors as errors,
    gfile as gfile,
    image as image,
    layers as layers,
    logging as logging,
    losses as losses,
    math as math,
    metrics as metrics,
    nn as nn,
    python_io as python_io,
    random as random,
    summary as summary,
    tensor_array_ops as tensor_array_ops,
    train as train,
)
from treefold.graph._core.build import (
    control_dependencies as control_dependencies,
    group as group,
    name_scope as name_scope,
    no_op as no_op,
)
from treefold.graph._core.convert import (
    constant as constant,
    convert_to_tensor as convert_to_tensor,
    stack as stack,
)
from treefold.graph._core.dtypes import (
    DType as DType,
    as_dtype as as_dtype,
    boolean as _boolean,
    float32 as float32,
    float64 as float64,
    int32 as int32,
    int64 as int64,
    string as string,
    uint8 as uint8,
)
from treefold.graph._core.graph import (
    Graph as Graph,
    GraphKeys as GraphKeys,
    add_to_collection as add_to_collection,
    device as device,
    get_collection as get_collection,
    get_default_graph as get_default_graph,
    get_default_session as get_default_session,
    reset_default_graph as reset_default_graph,
)
from treefold.graph._core.shapes import Dimension as Dimension, TensorShape as TensorShape
from treefold.graph._core.tensor import Operation as Operation, Tensor as Tensor
from treefold.graph._ops.arrays import (
    concat as concat,
    expand_dims as expand_dims,
    reshape as reshape,
    shape as shape,
    size as size,
    split as split,
    squeeze as squeeze,
    tile as tile,
    transpose as transpose,
    unstack as unstack,
)
from treefold.graph._ops.contractions import einsum as einsum, tensordot as tensordot
from treefold.graph._ops.control import cond as cond, while_loop as while_loop
from treefold.graph._ops.coordinates import (
    gather_nd as gather_nd,
    pad as pad,
    reverse as reverse,
    reverse_sequence as reverse_sequence,
    scatter_nd as scatter_nd,
    sequence_mask as sequence_mask,
)
from treefold.graph._ops.elementwise import (
    cast as cast,
    clip_by_value as clip_by_value,
    div as div,
    identity as identity,
    stop_gradient as stop_gradient,
    to_float as to_float,
    to_int32 as to_int32,
    to_int64 as to_int64,
    where as where,
)
from treefold.graph._ops.functional import map_fn as map_fn, scan as scan
from treefold.graph._ops.indexing import (
    boolean_mask as boolean_mask,
    gather as gather,
    slice as slice,
)
from treefold.graph._ops.random import (
    multinomial as multinomial,
    random_normal as random_normal,
    random_uniform as random_uniform,
    set_random_seed as set_random_seed,
    truncated_normal as truncated_normal,
)
from treefold.graph._ops.reductions import matmul as matmul, norm as norm
from treefold.graph._ops.segments import unique as unique, unique_with_counts as unique_with_counts
from treefold.graph._ops.slices import (
    IndexedSlices as IndexedSlices,
    clip_by_global_norm as clip_by_global_norm,
    clip_by_norm as clip_by_norm,
    global_norm as global_norm,
)
from treefold.graph._ops.sources import (
    fill as fill,
    linspace as linspace,
    one_hot as one_hot,
    ones as ones,
    ones_like as ones_like,
    placeholder as placeholder,
    placeholder_with_default as placeholder_with_default,
    range as range,
    zeros as zeros,
    zeros_like as zeros_like,
)
from treefold.graph._ops.tensor_array import TensorArray as TensorArray
from treefold.graph._state import torch_calls as _torch_calls  # noqa: F401  (adds to OPERATORS)
from treefold.graph._state.gradients import gradients as gradients
from treefold.graph._state.initializers import (
    constant_initializer as constant_initializer,
    glorot_uniform_initializer as glorot_uniform_initializer,
    ones_initializer as ones_initializer,
    random_normal_initializer as random_normal_initializer,
    random_uniform_initializer as random_uniform_initializer,
    truncated_normal_initializer as truncated_normal_initializer,
    uniform_unit_scaling_initializer as uniform_unit_scaling_initializer,
    zeros_initializer as zeros_initializer,
)
from treefold.graph._state.overrides import RegisterGradient as RegisterGradient
from treefold.graph._state.scopes import (
    AUTO_REUSE as AUTO_REUSE,
    get_variable as get_variable,
    get_variable_scope as get_variable_scope,
    variable_scope as variable_scope,
)
from treefold.graph._state.session import (
    ConfigProto as ConfigProto,
    GPUOptions as GPUOptions,
    InteractiveSession as InteractiveSession,
    Session as Session,
)
from treefold.graph._state.variables import (
    Variable as Variable,
    assign as assign,
    assign_add as assign_add,
    assign_sub as assign_sub,
    global_variables as global_variables,
    global_variables_initializer as global_variables_initializer,
    local_variables as local_variables,
    local_variables_initializer as local_variables_initializer,
    moving_average_variables as moving_average_variables,
    trainable_variables as trainable_variables,
    variables_initializer as variables_initializer,
)
from treefold.graph.math import *  # noqa: F403

bool, newaxis, arg_max, arg_min = _boolean, None, math.argmax, math.argmin
all_variables, initialize_all_variables = global_variables, global_variables_initializer
initialize_variables = variables_initializer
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


def __getattr__(name: str) -> _Any:
    """What needs the extra `scripts` loads when it is first used."""
    if name in ("app", "flags"):
        return _importlib.import_module(f"{__name__}.{name}")
    if name == "Summary":
        return _left_out.from_extra("tensorboard.compat.proto.summary_pb2").Summary
    return _left_out.explain_missing(__name__)(name)


_left_out.complete(_sys.modules[__name__])
