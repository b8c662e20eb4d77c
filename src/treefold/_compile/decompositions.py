"""Operators in terms of simpler ones, where torch's own table has none that would do."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Dims = int | list[int] | None
_Affine = Tensor | None


def _addmm(bias: Tensor, x: Tensor, y: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = x @ y if alpha == 1 else x @ y * alpha
    return product.add(bias, alpha=beta) if beta else product


def _dims(x: Tensor, dim: Dims) -> list[int]:
    return [dim] if isinstance(dim, int) else list(dim or range(x.dim()))


def _mean(x: Tensor, dim: Dims = None, keepdim: bool = False, **options: Any) -> Tensor:
    return x.sum(dim, keepdim, **options) / math.prod(x.shape[d] for d in _dims(x, dim))


def _variance(
    x: Tensor, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    count = math.prod(x.shape[d] for d in _dims(x, dim)) - (1 if correction is None else correction)
    return (x - x.mean(dim, True)).square().sum(dim, keepdim) / count


def _layer_norm(x: Tensor, shape: list[int], weight: _Affine, bias: _Affine, eps: float) -> object:
    dims = list(range(-len(shape), 0))
    centred = x - (mean := x.mean(dims, True))
    result = centred * (scale := ((centred * centred).mean(dims, True) + eps).rsqrt())
    result = result if weight is None else result * weight
    return result if bias is None else result + bias, mean, scale


def _extreme(reduce: Callable[..., Tensor]) -> Callable[..., Any]:
    def with_place(x: Tensor, dim: Dims = None, keepdim: bool = False) -> object:
        if not isinstance(dim, int):
            return NotImplemented
        best, size = reduce(x, dim, True), x.shape[dim]
        places = torch.arange(size).view(size, *[1] * (x.dim() - 1 - dim % x.dim()))
        first = places.where((x == best) | (x != x), size).amin(dim, keepdim)
        return best if keepdim else best.squeeze(dim), first

    return with_place


def _place_of(reduce: Callable[..., Tensor]) -> Callable[..., object]:
    return lambda x, dim, keep: NotImplemented if dim is None else _extreme(reduce)(x, dim, keep)[1]


def _trilinear(a: Tensor, b: Tensor, c: Tensor, *options: list[int]) -> Tensor:
    factors = [a, b, c]
    for place, dims in enumerate(options[:3]):
        for dim in sorted(dims):
            factors[place] = factors[place].unsqueeze(dim)
    return (factors[0] * factors[1] * factors[2]).sum(options[3])


def _spread(gradient: Tensor, shape: list[int], *part: Any) -> Tensor:
    """Return the gradient of `slice` or `select`: zeros, with this gradient in that part."""
    result = gradient.new_zeros(shape)
    view = torch.ops.aten.slice(result, *part) if part[2:] else result.select(*part)
    view.copy_(gradient)
    return result


def _batch_norm(x: Tensor, weight: _Affine, bias: _Affine, *others: Any) -> object:
    mean, variance, *options = others
    if len(options) < 3 or options[0]:  # it takes its statistics from the rows
        return NotImplemented
    y = (x.movedim(1, -1) - mean) * (variance + options[2]).rsqrt()
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).movedim(-1, 1), mean[:0].clone(), mean[:0].clone()


def _batch_norm_backward(gradient: Tensor, x: Tensor, weight: _Affine, *others: Any) -> object:
    mean, variance, _, _, training, eps, wanted = others
    if training:
        return NotImplemented
    gradient, scale = gradient.movedim(1, -1), (variance + eps).rsqrt()
    of_x = (gradient * (scale if weight is None else scale * weight)).movedim(-1, 1)
    terms, dims = (gradient * (x.movedim(1, -1) - mean) * scale, gradient), [*range(x.dim() - 1)]
    return of_x, *[y.sum(dims) if on else None for y, on in zip(terms, wanted[1:], strict=True)]


def repeat(x: Tensor, counts: list[int]) -> Tensor:
    pairs = list(zip(counts, [*[1] * (len(counts) - x.dim()), *x.shape], strict=True))
    wide = x.reshape([n for _, size in pairs for n in (1, size)]).expand(sum(pairs, ()))
    return wide.clone(memory_format=torch.contiguous_format).view([*map(math.prod, pairs)])


DECOMPOSITIONS: dict[str, Callable[..., object]] = {
    "addmm": _addmm,
    "mv": lambda x, y: (x @ y[:, None])[:, 0],
    "mean": _mean,
    "var": _variance,
    "var_mean": lambda x, dim, **options: (
        _variance(x, dim, **options),
        x.mean(dim, options.get("keepdim", False)),
    ),
    "_native_batch_norm_legit": _batch_norm,
    "native_batch_norm_backward": _batch_norm_backward,
    "native_layer_norm": _layer_norm,
    "max": _extreme(torch.amax),
    "min": _extreme(torch.amin),
    "argmax": _place_of(torch.amax),
    "argmin": _place_of(torch.amin),
    "_trilinear": _trilinear,
    "slice_backward": _spread,
    "select_backward": _spread,
    "stack": lambda tensors, dim: torch.cat([x.unsqueeze(dim) for x in tensors], dim),
    "_softmax": lambda x, dim, _: (y := (x - x.amax(dim, True)).exp()) / y.sum(dim, True),
    "_log_softmax": lambda x, dim, _: (y := x - x.amax(dim, True)) - y.exp().sum(dim, True).log(),
    "prims.convert_element_type": lambda x, dtype: x.to(dtype),
}
