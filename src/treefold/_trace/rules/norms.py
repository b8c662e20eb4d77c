"""Normalisations. Each call's statistics are its own, as they are in a loop."""

import math
from typing import Any

import torch
from torch import Tensor

from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Shapes
from treefold._trace.graph import current_graph, is_shared, require
from treefold._trace.rules.padding import for_finite, with_padding
from treefold._trace.rules.shapes import SymSize, require_equal
from treefold._trace.rules.table import Aten, Single, base_name, emit_one, rule


def _standardised(x: Tensor, dims: list[int], eps: float) -> Tensor:
    wide = x.float() if x.element_size() < 4 else x
    count = torch.sym_max(math.prod([x.shape[dim] for dim in dims]), 1)  # an empty mean is NaN
    centred: Tensor = wide - wide.sum(dims, True) / count
    variance: Tensor = (centred * centred).sum(dims, True) / count
    return (centred * (variance + eps).rsqrt()).to(x.dtype)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    place = (..., *[None] * trailing)
    result = x if weight is None else x * weight[place]
    return (result if bias is None else result + bias[place]).to(x.dtype)


@rule("layer_norm", symbolic="normalized_shape")
@for_finite
def _layer_norm(op: Aten, x: Tensor, shape: list[SymSize], *args: Any) -> Tensor:
    def run(op: Single, out: Shapes, x: Jagged, *others: object) -> Jagged:
        return Jagged(out, op(x.rows, *others))

    weight, bias, eps, _ = args
    require_equal(x.shape[x.dim() - len(shape) :], shape)
    if weight is None or not is_shared(weight, bias):
        return _affine(_standardised(x, list(range(-len(shape), 0)), eps), weight, bias)
    require_equal(weight.shape, shape)
    return emit_one(torch.layer_norm, run, x.shape, x, list(weight.shape), *args)


@rule("rms_norm", symbolic="normalized_shape")
@for_finite
def _rms_norm(
    op: Aten, x: Tensor, shape: list[SymSize], weight: Tensor | None, eps: float | None
) -> Tensor:
    require_equal(x.shape[x.dim() - len(shape) :], shape)
    if weight is not None:
        require_equal(weight.shape, shape)
    wide = x.float() if x.element_size() < 4 else x
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    scale = ((wide * wide).mean(list(range(-len(shape), 0)), True) + eps).rsqrt()
    return _affine(wide * scale, weight, None).to(x.dtype)


@rule("group_norm")
@for_finite
def _group_norm(op: Aten, x: Tensor, groups: int, *args: Any) -> Tensor:
    weight, bias, eps, _ = args
    require(x.dim() >= 2)
    result = _standardised(x.unflatten(1, (groups, -1)), list(range(2, x.dim() + 1)), eps)
    return _affine(result.flatten(1, 2), weight, bias, x.dim() - 2)


def _by_channel(op: Single, out: Shapes, x: Jagged, *others: object) -> Jagged:
    """Scale and shift each channel by torch's own kernel, in the form that the images have."""
    result = op(x.tensor.flatten(0, 1), *others).view(x.tensor.shape)
    return Jagged(out, result) if x.is_packed else with_padding(out, result)


@rule("batch_norm instance_norm")
@for_finite
def _batch_norm(op: Aten, x: Tensor, *args: Any) -> Tensor:
    weight, bias, mean, variance, uses_own_statistics, _, eps, _ = args
    require(x.dim() >= 2)
    trailing = x.dim() - 2
    if not uses_own_statistics and trailing and is_shared(weight, bias, mean, variance):
        require(x.shape[1] == mean.numel())
        return emit_one(op, _by_channel, x.shape, x, *args)
    if not uses_own_statistics:
        scale = (variance + eps).rsqrt() if weight is None else (variance + eps).rsqrt() * weight
        return _affine(x, scale, -mean * scale if bias is None else bias - mean * scale, trailing)
    if mean is not None:
        current_graph().refuse("updates running statistics")
    dims = [0] * (base_name(op) == "batch_norm") + list(range(2, x.dim()))
    return _affine(_standardised(x, dims, eps), weight, bias, trailing)
