"""The elementwise operations and reductions, under their later names."""

from typing import TYPE_CHECKING

from treefold.graph._left_out import explain_missing, public_names
from treefold.graph._ops.elementwise import (
    abs as abs,
    add as add,
    add_n as add_n,
    ceil as ceil,
    cos as cos,
    divide as divide,
    equal as equal,
    exp as exp,
    floor as floor,
    floordiv as floordiv,
    greater as greater,
    greater_equal as greater_equal,
    less as less,
    less_equal as less_equal,
    log as log,
    logical_and as logical_and,
    logical_not as logical_not,
    logical_or as logical_or,
    maximum as maximum,
    minimum as minimum,
    mod as mod,
    multiply as multiply,
    negative as negative,
    not_equal as not_equal,
    pow as pow,
    round as round,
    rsqrt as rsqrt,
    sigmoid as sigmoid,
    sign as sign,
    sin as sin,
    sqrt as sqrt,
    square as square,
    squared_difference as squared_difference,
    subtract as subtract,
    tanh as tanh,
)
from treefold.graph._ops.reductions import (
    argmax as argmax,
    argmin as argmin,
    reduce_all as reduce_all,
    reduce_any as reduce_any,
    reduce_logsumexp as reduce_logsumexp,
    reduce_max as reduce_max,
    reduce_mean as reduce_mean,
    reduce_min as reduce_min,
    reduce_prod as reduce_prod,
    reduce_sum as reduce_sum,
)
from treefold.graph._ops.segments import (
    segment_max as segment_max,
    segment_mean as segment_mean,
    segment_min as segment_min,
    segment_prod as segment_prod,
    segment_sum as segment_sum,
    unsorted_segment_max as unsorted_segment_max,
    unsorted_segment_mean as unsorted_segment_mean,
    unsorted_segment_min as unsorted_segment_min,
    unsorted_segment_prod as unsorted_segment_prod,
    unsorted_segment_sum as unsorted_segment_sum,
)
from treefold.graph._ops.slices import scalar_mul as scalar_mul

if not TYPE_CHECKING:
    __all__, __getattr__ = public_names(globals()), explain_missing(__name__)
