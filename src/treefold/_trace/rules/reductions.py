"""Operators that combine numbers along dimensions. Padding gets a value that changes nothing."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Shapes, Size, on_device
from treefold._trace.graph import emit, require
from treefold._trace.nodes import Unsupported, one_by_one, per_call
from treefold._trace.rules.address import Address
from treefold._trace.rules.padding import (
    cleared,
    for_finite,
    is_finite,
    require_finite,
    without_padding,
)
from treefold._trace.rules.shapes import Dims, SymSize, dims_of, from_end, replaced
from treefold._trace.rules.table import Aten, Operand, Results, Single, base_name, emit_one, rule
from treefold._trace.rules.views import reshaped

_WORTH_A_CALL = 128  # numbers, which take as long to sort as a call does to make
_Neutral = float | Callable[[torch.dtype], float] | None


def lowest(dtype: torch.dtype) -> float:
    return -math.inf if dtype.is_floating_point else dtype != torch.bool and torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> float:
    return math.inf if dtype.is_floating_point else dtype == torch.bool or torch.iinfo(dtype).max


def _varies(x: Jagged, dims: list[int]) -> bool:
    return any(dim in x.shapes.varying for dim in dims)


def _each(make: Callable[[Tensor], object], result: Results) -> Any:
    return make(result) if isinstance(result, Tensor) else list(map(make, result))


def _reduced(op: Single, run: Callable[..., object], x: Tensor, dim: Dims, keepdim: bool) -> Any:
    """Add a node for a reduction. `op` and `run` take a list of dimensions, and keep them."""
    if not x.dim():
        return _reduced(op, run, x.unsqueeze(0), None, False)
    dims = dims_of(x, dim)
    result = emit(op, run, replaced(x.shape, dims, 1), x, dims)
    shape = [size for d, size in enumerate(x.shape, -x.dim()) if keepdim or d not in dims]
    return result if keepdim else _each(lambda y: reshaped(y, shape), result)


def _ignoring(neutral: _Neutral, op: Single, out: Shapes, x: Jagged, dims: list[int]) -> Any:
    """Run a reduction, with padding that does not change it. `neutral` is None if all would."""
    if not _varies(x, dims):
        return _each(lambda y: Jagged(out, y), op(x.rows, dims))
    if neutral is None:
        raise Unsupported("runs along a size that differs")
    padded = x.padded(dims, neutral(x.dtype) if callable(neutral) else neutral)
    return _each(lambda y: without_padding(out, y), op(padded, dims))


LONG_SUM = 2**13
"""The terms from which float32 additions in a row drift visibly, as torch's cascade does not."""


def _sum(op: Single, out: Shapes, x: Jagged, dims: list[int]) -> Jagged:
    if not _varies(x, dims):
        return Jagged(out, x.rows.sum(dims, True))
    if out.varying or not x.is_packed or len(x.shapes.varying) > 1:
        return Jagged(out, padded=x.padded(dims).sum(dims, True))
    rows = x.rows if len(dims) == 1 and x.dtype.is_floating_point else x.rows.sum(dims, True)
    # Low-precision additions one after another would stall at a few hundred rows.
    wide = rows.float() if rows.element_size() < 4 else rows
    if rows.is_cpu and rows.is_floating_point() and x.shapes.packing.counts.max() > LONG_SUM:
        wide = rows.double()
    owners = x.shapes.packing.owners
    totals = wide.new_zeros(out.count, *out.row).index_add_(0, owners, wide.contiguous())
    return Jagged(out, totals.to(rows.dtype))


def _divisors(*sizes: Any) -> Any:
    return np.maximum(math.prod(sizes), 1)


def _mean(op: Single, out: Shapes, x: Jagged, dims: list[int]) -> Jagged:
    if not _varies(x, dims):
        return Jagged(out, op(x.rows, dims))
    dtype, is_empty = x.dtype, (x.shapes.matrix()[:, dims] == 0).any(1)
    if dtype.itemsize < 4:
        x = x.with_tensor(x.tensor.float())
    sizes = [x.shapes.sizes[d] for d in dims]
    means = _sum(op, out, x, dims).rows / out.spread_by(_divisors, *sizes)
    if is_empty.any():
        means = means.masked_fill(out.spread(is_empty), math.nan)
    return Jagged(out, means.to(dtype))


@rule("sum mean")
def _total(
    op: Aten, x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> object:
    one, run = (torch.sum, _sum) if base_name(op) == "sum" else (torch.mean, _mean)
    result = _reduced(lambda x, dims: one(x, dims, True), run, x.to(dtype or x.dtype), dim, keepdim)
    return result.to(dtype or result.dtype)


def _require_nonempty(x: Tensor, dim: Dims) -> None:
    require(not x.dim() or all(x.shape[d] > 0 for d in dims_of(x, dim)))


@rule("_is_all_true _is_any_true")
def _check(op: Aten, x: Tensor) -> object:
    if x.dtype != torch.bool:
        return NotImplemented
    return x.all() if base_name(op) == "_is_all_true" else x.any()


@rule("amax amin logsumexp any all nansum count_nonzero")
def _plain(op: Aten, x: Tensor, dim: Dims = None, keepdim: bool = False, **options: Any) -> Any:
    name = base_name(op)
    if options.get("dtype") or (dim == [] and name in ("any", "all")):
        return NotImplemented
    if name == "count_nonzero":
        return (x != 0).sum(dim)
    if name in ("amax", "amin"):
        _require_nonempty(x, dim)
    if name == "logsumexp" and not x.is_floating_point():
        x = x.to(torch.get_default_dtype())
    neutrals: dict[str, _Neutral] = {"amin": highest, "any": False, "all": True, "nansum": 0}
    one, neutral = getattr(torch, name), neutrals.get(name, lowest)

    def run(op: Single, out: Shapes, x: Jagged, dims: list[int]) -> Jagged:
        result: Jagged = _ignoring(neutral, op, out, x, dims)
        shares = name in ("amax", "amin") and result.requires_grad and _varies(x, dims)
        if not shares:
            return result
        # An infinite result ties with the padding, whose share of the gradient must be made up for.
        ratios = math.prod(x.shapes.longest[d] for d in dims) / x.shapes.matrix()[:, dims].prod(1)
        rows, end = result.rows, -math.inf if name == "amax" else math.inf
        ratios = ratios if rows.dtype is torch.float64 else ratios.astype(np.float32)
        return Jagged(out, rows * out.spread(ratios).to(rows.dtype).where(rows == end, 1))

    return _reduced(lambda x, dims: one(x, dims, True), run, x, dim, keepdim)


@rule("max min argmax argmin prod")
def _along_one(op: Aten, x: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    name = base_name(op)
    if isinstance(dim, Tensor):
        return torch.maximum(x, dim) if name == "max" else torch.minimum(x, dim)
    if dim is None:
        if name in ("max", "min"):  # these share a gradient among ties
            return _extreme(op, x)
        result = getattr(torch, name)(x.flatten(), 0, **options)
        return result.view([1] * x.dim()) if keepdim else result
    if name != "prod":
        _require_nonempty(x, dim)
    neutral = lowest if "max" in name else highest
    one = getattr(torch, name)
    run = {"max": _largest, "prod": _product}.get(name) or partial(_ignoring, neutral)
    return _reduced(lambda x, dims: one(x, dims[0], True, **options), run, x, dim, keepdim)


@for_finite
def _extreme(op: Aten, x: Tensor) -> Tensor:
    return x.amax() if base_name(op) == "max" else x.amin()


def _product(op: Single, out: Shapes, x: Jagged, dims: list[int]) -> Jagged:
    result: Jagged = _ignoring(1, op, out, x, dims)
    if result.requires_grad:  # torch picks the derivative's formula by a zero in any call
        require_finite(result.tensor)
    return result


def _largest(op: Single, out: Shapes, x: Jagged, dims: list[int]) -> object:
    """Run `max`, on a CPU by pooling, which finds its values and places nine times as fast."""
    usual = x.shapes.varying == tuple(dims) and x.dtype.is_floating_point and x.device.type == "cpu"
    if not usual or 0 in out.row:
        return _ignoring(lowest, op, out, x, dims)
    with torch.no_grad():
        cells = x.padded(dims, -math.inf).movedim(dims[0], 1)
        images = cells.reshape(*cells.shape[:2], 1, -1).permute(0, 3, 1, 2)
        places = F.max_pool2d_with_indices(images, (cells.shape[1], 1))[1].reshape(out.count, -1)
    # Pooling's own derivative would keep all the padded numbers.
    width, starts = places.shape[1], on_device(x.shapes.packing.starts[:-1, None], out.device)
    chosen = (places + starts) * width + torch.arange(width)
    values = x.rows.flatten().index_select(0, chosen.flatten())
    if values.isnan().any():  # pooling gives the last NaN, and `max` the first
        return _ignoring(lowest, op, out, x, dims)
    return [Jagged(out, y.view(out.count, *out.row)) for y in (values, places)]


@rule("linalg_vector_norm")
def _vector_norm(
    op: Aten, x: Tensor, order: float, dim: Dims, keepdim: bool, **options: object
) -> object:
    if order < 0 or order == math.inf:
        _require_nonempty(x, dim)
    run = partial(_ignoring, 0 if order >= 0 else None)
    return _reduced(lambda x, dims: op(x, order, dims, True, **options), run, x, dim, keepdim)


@rule("norm linalg_norm")
def _norm(
    op: Aten, x: Tensor, order: object, dim: Dims = None, keepdim: bool = False, **options: object
) -> object:
    is_matrix = base_name(op) == "linalg_norm" and len(dims_of(x, dim)) > 1
    if is_matrix and order not in (None, "fro"):
        return NotImplemented
    order = 2 if order in (None, "fro") else order
    return torch.linalg.vector_norm(x, order, dim or None, keepdim, **options)


@rule("var std var_mean std_mean")
@for_finite
def _variance(op: Aten, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip([a.name for a in op._schema.arguments[1:]], args, strict=False)) | kwargs
    correction = given.get("unbiased", given.get("correction"))
    name, dim, keepdim = base_name(op), given.get("dim") or None, given.get("keepdim")
    if x.is_complex() or not x.dim():
        return NotImplemented
    if x.element_size() < 4:
        return _each(lambda y: y.to(x.dtype), op(x.float(), *args, **kwargs))
    count = math.prod([x.shape[d] for d in dims_of(x, dim)])
    degrees = torch.sym_max(count - (1 if correction is None else correction + 0), 0)
    if degrees == 0:  # where torch gives NaN, and a gradient that depends on the way there
        return NotImplemented
    mean = x.mean(dim, True)
    if name.startswith("var"):
        result = (x - mean).square().sum(dim, bool(keepdim)) / degrees
    else:  # a norm has a gradient at zero, as `std` does
        result = torch.linalg.vector_norm(x - mean, 2, dim, bool(keepdim)) / degrees**0.5
    return (result, mean.view(result.shape)) if name.endswith("mean") else result


@rule("softmax _softmax log_softmax _log_softmax")
def _softmax(op: Aten, x: Tensor, dim: int, dtype: torch.dtype | bool | None) -> object:
    def run(op: Single, out: Shapes, x: Jagged, dim: int) -> Jagged:
        if dim not in out.varying:
            return Jagged(out, op(x.rows, dim))
        result = op(x.padded([dim], -math.inf), dim)
        # One NaN fills its whole line, with the padding. So does a line with only padding.
        if op is torch.softmax and not result.is_cpu:
            return cleared(out, result)
        if op is torch.softmax and is_finite(result.select(dim, 0)):
            return Jagged(out, padded=result, clean=[dim])
        return without_padding(out, result)

    if not x.dim():
        return NotImplemented
    one = torch.log_softmax if "log" in base_name(op) else torch.softmax
    x = x.to(torch.float32 if dtype is True else dtype or x.dtype)
    return emit_one(one, run, x.shape, x, from_end(dim, x.dim()))


@rule("cumsum cumprod logcumsumexp cummax cummin")
def _cumulative(op: Aten, x: Tensor, dim: int, **options: object) -> object:
    def run(op: Single, out: Shapes, x: Jagged, dim: int, **options: object) -> object:
        if dim not in out.varying:
            return _each(lambda y: Jagged(out, y), op(x.rows, dim, **options))
        padded = x.padded(out.varying, int(is_product))
        if is_product and padded.requires_grad:  # its derivative multiplies along the padding
            require_finite(padded)
        return _each(lambda y: without_padding(out, y), op(padded, dim, **options))

    if not x.dim():
        return NotImplemented
    is_product = base_name(op) == "cumprod"
    return emit(op, run, x.shape, x, from_end(dim, x.dim()), **options)


def _stably_sorted(x: Jagged, dim: int, descending: bool) -> list[Jagged]:
    """Return the sorted values and their places. A stable sort leaves the padding at the end."""
    if dim not in x.shapes.varying:
        found = x.rows.sort(stable=True, dim=dim, descending=descending)
        return [Jagged(x.shapes, y) for y in found]
    last = lowest(x.dtype) if descending else highest(x.dtype)
    padded = x.padded([dim], math.nan if last == math.inf else last)
    found = padded.sort(stable=True, dim=dim, descending=descending)
    return [without_padding(x.shapes, y) for y in found]


def _require_no_ties(ordered: Jagged, dim: int, count: int) -> None:
    """Raise `Unsupported` if any of a call's first `count` sorted numbers ties with the next."""
    if not ordered.tensor.is_cpu:
        return
    shapes, x = ordered.shapes, ordered.padded().detach().movedim(dim, 0)[: count + 1]
    real = shapes.mask(shapes.varying).movedim(dim, 0)[: count + 1].expand_as(x)
    if (real[1:] & ~((x[1:] < x[:-1]) | (x[1:] > x[:-1]))).any():
        raise Unsupported("has ties, which torch breaks in an order of its own")


def _is_worth_calls(x: Jagged) -> bool:
    """Tell whether calls have so many numbers that sorting them padded costs more than a call."""
    return x.device.type == "cpu" and x.shapes.numel > _WORTH_A_CALL * x.shapes.count


@rule("sort argsort")
def _sorted(op: Aten, x: Tensor, dim: int = -1, descending: bool = False, **options: Any) -> object:
    def one(x: Tensor) -> Results:
        return x.sort(stable=stable, dim=dim, descending=descending)

    def run(op: Single, out: Shapes, x: Jagged) -> list[Jagged]:
        if dim in x.shapes.varying and _is_worth_calls(x):  # which also settles ties as torch does
            return list(one_by_one(one, out.count, x))
        found = _stably_sorted(x, dim, descending)
        if not stable:
            _require_no_ties(found[0], dim, out.longest[dim])
        return found

    if not x.dim():
        return NotImplemented
    dim, stable = from_end(options.get("dim", dim), x.dim()), bool(options.get("stable"))
    descending = options.get("descending", descending)
    values, indices = emit(one, run, x.shape, x)
    return indices if base_name(op) == "argsort" else (values, indices)


@rule("topk", symbolic="k")
def _topk(op: Aten, x: Tensor, k: SymSize, dim: int, largest: bool, is_sorted: bool) -> object:
    if not x.dim():
        return NotImplemented
    dim = from_end(dim, x.dim())
    require(k >= 0 and k <= x.shape[dim])

    def run(op: Single, out: Shapes, x: Operand, k: Size, *_: object) -> object:
        x = per_call(x, out.count)
        if dim not in (*x.shapes.varying, *out.varying):
            return [Jagged(out, y) for y in op(x.rows, k, dim, largest, is_sorted)]
        if _is_worth_calls(x) or not is_sorted:  # an unsorted result has torch's own order
            return one_by_one(op, out.count, x, k, dim, largest, is_sorted)
        found = _stably_sorted(x, dim, largest)
        _require_no_ties(found[0], dim, out.longest[dim])
        return [Address(y, out, {}).read() for y in found]

    return emit(op, run, replaced(x.shape, dim, k), x, k, dim, largest, is_sorted)


@rule("median nanmedian")
def _median(op: Aten, x: Tensor, dim: int | None = None, keepdim: bool = False) -> object:
    def of_all(op: Single, out: Shapes, x: Jagged, dims: list[int]) -> Jagged:
        if not x.tensor.is_cpu:
            raise Unsupported("shares its gradient among ties")
        return _ranked(out, x, -1, None)[0]

    if dim is not None:
        return _by_rank(lambda x, dim: op(x, dim, True), x, dim, keepdim, None)
    if x.numel() == 0:
        return NotImplemented
    return _reduced(lambda x, _: op(x).unsqueeze(0), of_all, x.flatten(), 0, False)


@rule("kthvalue")
def _kth_value(op: Aten, x: Tensor, k: int, dim: int, keepdim: bool) -> object:
    require(not x.dim() or k <= x.shape[dim])
    return _by_rank(lambda x, dim: op(x, k, dim, True), x, dim, keepdim, k - 1)


def _by_rank(one: Single, x: Tensor, dim: int, keepdim: bool, rank: int | None) -> object:
    """Add a node that picks the number of some rank along a dimension, or else the median."""

    def run(op: Single, out: Shapes, x: Jagged, dims: list[int]) -> object:
        if _varies(x, dims) and x.tensor.is_cpu:
            return _ranked(out, x, dims[0], rank)
        return _ignoring(None, op, out, x, dims)

    _require_nonempty(x, dim)
    return _reduced(lambda x, dims: one(x, dims[0]), run, x, dim, keepdim)


def _ranked(out: Shapes, x: Jagged, dim: int, rank: int | None) -> list[Jagged]:
    """Return the values and places of one rank. NaN counts as a tie, and so runs singly."""
    found = _stably_sorted(x, dim, False)
    _require_no_ties(found[0], dim, x.shapes.longest[dim])
    place = (out.spread(x.shapes.sizes[dim]) - 1) // 2 if rank is None else rank
    return [Address(y, out, {dim: place}).read() for y in found]


@rule("mode")
def _mode(op: Aten, x: Tensor, dim: int, keepdim: bool) -> object:
    _require_nonempty(x, dim)
    run = partial(_ignoring, None)
    return _reduced(lambda x, dims: op(x, dims[0], True), run, x, dim, keepdim)


@rule("dist")
def _distance(op: Aten, x: Tensor, y: Tensor, order: float) -> object:
    return torch.linalg.vector_norm(x - y, order)


@rule("glu")
def _glu(op: Aten, x: Tensor, dim: int) -> Tensor:
    require(x.shape[dim] % 2 == 0)
    values, gates = x.chunk(2, dim)
    return values * gates.sigmoid()
