"""The C++ of pointwise operators. `{0}` is the first argument, as the `T` that it computes in."""

import math

_SAME = "sin cos tan asin acos atan sinh cosh asinh acosh atanh exp exp2 expm1 log log2 log10 log1p"
_SAME += " sqrt tanh erf erfc sigmoid"
COSTLY = {name: f"tf::{name}({{0}})" for name in _SAME.split()} | {
    "atan2": "tf::atan2({0}, {1})",
    "pow": "tf::pow({0}, {1}, bad)",
    "rsqrt": "1 / tf::sqrt({0})",
    "silu": "{0} * tf::sigmoid({0})",
    "softplus": "{0} * {1} > {2} ? {0} : tf::log1p(tf::exp({0} * {1})) / {1}",
}
"""The operators whose results are saved for backward, and not computed again."""
_SIGNS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
COMPARISONS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _SIGNS.items()},
    "isnan": "{0} != {0}",
    "isinf": "tf::abs({0}) == tf::infinity",
    "logical_and": "{0} != 0 && {1} != 0",
    "logical_or": "{0} != 0 || {1} != 0",
    "logical_xor": "({0} != 0) != ({1} != 0)",
    "logical_not": "{0} == 0",
}
"""The operators that compute in their arguments' common type, and not in their result's."""
FORMULAS = {
    **COSTLY,
    **COMPARISONS,
    **dict.fromkeys(["clone", "_to_copy"], "{0}"),
    **{name: f"tf::{name}({{0}})" for name in ("abs", "floor", "ceil", "round", "trunc")},
    **dict.fromkeys(["sign", "sgn"], "({0} > 0) - ({0} < 0)"),
    "add": "{0} + {1} * {alpha}",
    "sub": "{0} - {1} * {alpha}",
    "rsub": "{1} - {0} * {alpha}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "reciprocal": "1 / {0}",
    "remainder": "tf::remainder({0}, {1}, bad)",
    "floor_divide": "tf::floor_divide({0}, {1}, bad)",
    "maximum": "tf::maximum({0}, {1})",
    "minimum": "tf::minimum({0}, {1})",
    "clamp_min": "tf::maximum({0}, {1})",
    "clamp_max": "tf::minimum({0}, {1})",
    "where": "{0} != 0 ? {1} : {2}",
    "masked_fill": "{1} != 0 ? {2} : {0}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "bitwise_not": "tf::invert({0})",
    "relu": "{0} < 0 ? 0 : {0}",
    "sigmoid_backward": "{0} * (1 - {1}) * {1}",
    "tanh_backward": "{0} * (1 - {1} * {1})",
    "threshold_backward": "{1} <= {2} ? 0 : {0}",
}
REDUCTIONS = {
    "sum": ("0", "{0} + {1}"),
    "amax": ("tf::lowest<T>()", "tf::maximum({0}, {1})"),
    "amin": ("tf::highest<T>()", "tf::minimum({0}, {1})"),
    "any": ("0", "{0} | {1}"),
    "all": ("1", "{0} & {1}"),
}
"""For each reduction, its initial value and the formula that takes in one more number."""
ADD = REDUCTIONS["sum"][1]


def literal(x: object) -> str:
    """Write a Python number in C++. Anything else stands for an argument that is not used."""
    if isinstance(x, float) and not math.isfinite(x):
        return "tf::nan" if math.isnan(x) else "-tf::infinity" if x < 0 else "tf::infinity"
    if isinstance(x, float):
        return repr(x)
    return f"int64_t({x % 2**64}ull)" if isinstance(x, int) else "0"
