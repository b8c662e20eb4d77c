"""Operators that make a tensor from sizes."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treefold._ragged.arrays import Array
from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Axis, Shapes
from treefold._torch.symbols import SYMBOLIC, hint, simplified
from treefold._trace.graph import current_graph, require
from treefold._trace.rules.padding import cleared
from treefold._trace.rules.shapes import Scalar, SymSize
from treefold._trace.rules.table import Aten, Single, base_name, emit_one, rule


@rule("zeros ones empty rand randn randint full", symbolic="size fill_value")
def _factory(op: Aten, *args: Any, **kwargs: Any) -> Tensor:
    place = next(i for i, x in enumerate(args) if type(x) is list)
    require(all(size >= 0 for size in args[place]))
    if isinstance(args[-1], SYMBOLIC):
        kwargs["dtype"] = kwargs.get("dtype") or _dtype_of(args[-1])
        return torch.scalar_tensor(args[-1], **kwargs).expand(args[0]).clone()
    kwargs.pop("memory_format", None)

    def run(op: Single, out: Shapes, *args: object, **kwargs: object) -> Jagged:
        size = [out.count, *out.longest] if len(out.varying) > 1 else [out.total, *out.row]
        made = op(*args[:place], size, *args[place + 1 :], **kwargs)
        return cleared(out, made) if len(out.varying) > 1 else Jagged(out, made)

    return emit_one(op, run, args[place], *args, **kwargs)


@rule("new_zeros new_ones new_empty new_full", symbolic="size fill_value")
def _new(op: Aten, x: Tensor, *args: object, **kwargs: object) -> Tensor:
    make: Single = getattr(torch.ops.aten, base_name(op).removeprefix("new_"))
    given = {name: value for name, value in kwargs.items() if value is not None}
    return make(*args, **{"dtype": x.dtype, "device": x.device} | given)


@rule("scalar_tensor", symbolic="s")
def _scalar(op: Aten, number: Scalar, **kwargs: Any) -> Tensor:
    def run(op: Single, out: Shapes, number: Axis, **kwargs: Any) -> Jagged:
        dtype = kwargs.get("dtype") or torch.get_default_dtype()
        is_short = dtype.is_floating_point and dtype is not torch.float64
        return Jagged(out, out.spread_by(_single if is_short else np.asarray, number).to(dtype))

    _require_in_range(number, kwargs.get("dtype") or torch.get_default_dtype())
    return emit_one(op, run, [], number, **kwargs)


def _single(numbers: Array) -> Array:
    """Round floats to float32 while they are on the host, since Apple's GPUs have no float64."""
    return numbers.astype(np.float32) if numbers.dtype == np.float64 else numbers


def _require_in_range(number: Any, dtype: torch.dtype) -> None:
    """Guard that a symbol fits a dtype. If not, it would wrap, overflow or raise, by operator."""
    if not isinstance(number, SYMBOLIC) or type(hint(number)) is bool:
        return
    widest = torch.int64 if type(hint(number)) is int else torch.float64
    limits = [
        torch.finfo(x) if x.is_floating_point or x.is_complex else torch.iinfo(x)
        for x in (widest, dtype)
        if x is not torch.bool
    ]
    if not max(x.min for x in limits) <= number <= min(x.max for x in limits):
        current_graph().refuse(f"uses a number that {dtype} cannot hold")


def _dtype_of(*numbers: Scalar) -> torch.dtype:
    kinds = {type(hint(x)) for x in numbers}
    if float in kinds:
        return torch.get_default_dtype()
    return torch.int64 if int in kinds else torch.bool


def _range(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the start, end and step that the arguments of `arange` stand for."""
    return (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]


@rule("arange", symbolic="start end step")
def _arange(op: Aten, *args: Scalar, **kwargs: Any) -> object:
    start, end, step = _range(args)
    if any(isinstance(x, Tensor) for x in args):
        return NotImplemented
    require(step != 0 and (end - start) * step >= 0)
    whole = _dtype_of(*args) is torch.int64
    count = -((start - end) // step) if whole else math.ceil((end - start) / step)

    def run(op: Single, out: Shapes, *args: object, **kwargs: object) -> Jagged:
        is_single = (
            out.device.type != "cpu" and dtype is not torch.float64
        )  # as torch's kernels are
        steps = out.position(-1)
        steps = steps if whole else steps.float() if is_single else steps.double()
        start, _, step = (
            out.spread_by(_single, x) if is_single and type(x) is Axis else out.spread(x)
            for x in _range(args)
        )
        return Jagged(out, (steps * step + start).to(dtype).expand(out.total, *out.row))

    dtype = kwargs.get("dtype") or _dtype_of(*args)
    return emit_one(op, run, [end if (len(args), whole) == (1, True) else count], *args, **kwargs)


@rule("eye", symbolic="n m")
def _eye(op: Aten, *sizes: SymSize, **kwargs: object) -> Tensor:
    def run(op: Single, out: Shapes, *_: object, **kwargs: Any) -> Jagged:
        whole = torch.eye(*out.longest, **kwargs)
        ends = out.with_sizes([1]).spread_by(np.minimum, *out.sizes)
        kept = torch.arange(len(whole), device=out.device) < ends
        return Jagged(out, padded=whole * kept[:, :, None], clean=out.varying)

    require(all(size >= 0 for size in sizes))
    return emit_one(op, run, [sizes[0], sizes[-1]], *sizes, **kwargs)


@rule("tril triu", symbolic="diagonal")
def _triangle(op: Aten, x: Tensor, diagonal: SymSize) -> Tensor:
    def run(op: Single, out: Shapes, x: Jagged, diagonal: int) -> Jagged:
        if max(out.varying, default=-3) < -2:
            return Jagged(out, op(x.rows, diagonal))
        return Jagged(out, padded=op(x.padded(), diagonal), clean=x.clean)

    require(x.dim() >= 2)
    if not isinstance(simplified(diagonal), SYMBOLIC):
        return emit_one(op, run, x.shape, x, diagonal)
    rows, columns = (torch.arange(size, device=current_graph().device) for size in x.shape[-2:])
    beyond = columns - rows[:, None] - diagonal
    return x.masked_fill(beyond > 0 if base_name(op) == "tril" else beyond < 0, 0)
