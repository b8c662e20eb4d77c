"""Normalisations. Each call's statistics are its own, as they are in a loop."""

import math
from typing import Any

import torch
from torch import Tensor

from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Shapes
from treefold._trace.graph import current_graph, emit, is_shared, require
from treefold._trace.rules.padding import for_finite
from treefold._trace.rules.table import require_equal, rule


def _standardised(x: Tensor, dims: list[int], eps: float) -> Any:
    wide = x.float() if x.element_size() < 4 else x
    count = torch.sym_max(math.prod([x.shape[dim] for dim in dims]), 1)  # an empty mean is NaN
    centred: Tensor = wide - wide.sum(dims, True) / count
    return (centred * ((centred * centred).sum(dims, True) / count + eps).rsqrt()).to(x.dtype)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    place = (..., *[None] * trailing)
    result = x if weight is None else x * weight[place]
    return (result if bias is None else result + bias[place]).to(x.dtype)


@rule("layer_norm", symbolic="normalized_shape")
@for_finite
def _layer_norm(op: Any, x: Tensor, shape: list[Any], weight: Any, bias: Any, *options: Any) -> Any:
    def run(op: Any, out: Shapes, x: Jagged, *others: Any) -> Jagged:
        return Jagged(out, op(x.rows, *others))

    require_equal(x.shape[x.dim() - len(shape) :], shape)
    if weight is None or not is_shared(weight, bias):
        return _affine(_standardised(x, list(range(-len(shape), 0)), options[0]), weight, bias)
    require_equal(weight.shape, shape)
    return emit(torch.layer_norm, run, x.shape, x, list(weight.shape), weight, bias, *options)


@rule("rms_norm", symbolic="normalized_shape")
@for_finite
def _rms_norm(op: Any, x: Tensor, shape: list[Any], weight: Any, eps: float | None) -> Tensor:
    require_equal(x.shape[x.dim() - len(shape) :], shape)
    if weight is not None:
        require_equal(weight.shape, shape)
    wide = x.float() if x.element_size() < 4 else x
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    scale = ((wide * wide).mean(list(range(-len(shape), 0)), True) + eps).rsqrt()
    return _affine(wide * scale, weight, None).to(x.dtype)


@rule("group_norm")
@for_finite
def _group_norm(
    op: Any, x: Tensor, groups: int, weight: Any, bias: Any, eps: float, _: bool
) -> Any:
    require(x.dim() >= 2)
    result = _standardised(x.unflatten(1, (groups, -1)), list(range(2, x.dim() + 1)), eps)
    return _affine(result.flatten(1, 2), weight, bias, x.dim() - 2)


@rule("batch_norm instance_norm")
@for_finite
def _batch_norm(
    op: Any, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, own: bool, *options: Any
) -> Tensor:
    require(x.dim() >= 2)
    trailing, eps = x.dim() - 2, options[1]
    if not own:
        scale = (variance + eps).rsqrt() if weight is None else (variance + eps).rsqrt() * weight
        return _affine(x, scale, -mean * scale if bias is None else bias - mean * scale, trailing)
    if mean is not None:
        current_graph().refuse("updates running statistics")
    dims = [0] * (op.overloadpacket.__name__ == "batch_norm") + list(range(2, x.dim()))
    return _affine(_standardised(x, dims, eps), weight, bias, trailing)
