"""Operators that make a tensor from sizes."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Shapes
from treefold._torch.symbols import SYMBOLIC, hint, simplified
from treefold._trace.graph import current_graph, emit, require
from treefold._trace.rules.padding import cleared
from treefold._trace.rules.table import rule


@rule("zeros ones empty rand randn randint full", symbolic="size fill_value")
def _factory(op: Any, *args: Any, **kwargs: Any) -> Any:
    place = next(i for i, x in enumerate(args) if type(x) is list)
    require(all(size >= 0 for size in args[place]))
    if isinstance(args[-1], SYMBOLIC):
        kwargs["dtype"] = kwargs.get("dtype") or _dtype_of(args[-1])
        return torch.scalar_tensor(args[-1], **kwargs).expand(args[0]).clone()
    kwargs.pop("memory_format", None)

    def run(op: Any, out: Shapes, *args: Any, **kwargs: Any) -> Jagged:
        size = [out.count, *out.longest] if len(out.varying) > 1 else [out.total, *out.row]
        made = op(*args[:place], size, *args[place + 1 :], **kwargs)
        return cleared(out, made) if len(out.varying) > 1 else Jagged(out, made)

    return emit(op, run, args[place], *args, **kwargs)


@rule("new_zeros new_ones new_empty new_full", symbolic="size fill_value")
def _new(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    make = getattr(torch.ops.aten, op.overloadpacket.__name__.removeprefix("new_"))
    given = {name: value for name, value in kwargs.items() if value is not None}
    return make(*args, **{"dtype": x.dtype, "device": x.device} | given)


@rule("scalar_tensor", symbolic="s")
def _scalar(op: Any, number: Any, **kwargs: Any) -> Any:
    def run(op: Any, out: Shapes, number: Any, **kwargs: Any) -> Jagged:
        dtype = kwargs.get("dtype") or torch.get_default_dtype()
        return Jagged(out, out.spread(number).to(dtype))

    _require_in_range(number, kwargs.get("dtype") or torch.get_default_dtype())
    return emit(op, run, [], number, **kwargs)


def _require_in_range(number: Any, dtype: torch.dtype) -> None:
    """A number that a dtype cannot hold wraps, overflows or raises, depending on the operator."""
    if not isinstance(number, SYMBOLIC):
        return
    limits: list[torch.iinfo | torch.finfo] = [
        torch.iinfo(torch.int64) if type(hint(number)) is int else torch.finfo(torch.float64)
    ]
    if dtype is not torch.bool:
        limits.append(
            (torch.finfo if dtype.is_floating_point or dtype.is_complex else torch.iinfo)(dtype)
        )
    if type(hint(number)) is not bool and not max(x.min for x in limits) <= number <= min(
        x.max for x in limits
    ):
        current_graph().refuse(f"uses a number that {dtype} cannot hold")


def _dtype_of(*numbers: Any) -> torch.dtype:
    kinds = {type(hint(x)) for x in numbers}
    if float in kinds:
        return torch.get_default_dtype()
    return torch.int64 if int in kinds else torch.bool


def _range(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]


@rule("arange", symbolic="start end step")
def _arange(op: Any, *args: Any, **kwargs: Any) -> Any:
    start, end, step = _range(args)
    if any(isinstance(x, Tensor) for x in args):
        return NotImplemented
    require(step != 0 and (end - start) * step >= 0)
    whole = _dtype_of(*args) is torch.int64
    count = -((start - end) // step) if whole else math.ceil((end - start) / step)

    def run(op: Any, out: Shapes, *args: Any, **kwargs: Any) -> Jagged:
        steps = out.position(-1) if whole else out.position(-1).double()
        start, _, step = map(out.spread, _range(args))
        rows = steps * step + start
        return Jagged(out, rows.to(dtype).expand(out.total, *out.row))

    dtype = kwargs.get("dtype") or _dtype_of(*args)
    return emit(op, run, [end if (len(args), whole) == (1, True) else count], *args, **kwargs)


def offsets_from_diagonal(rows: Any, columns: Any) -> Tensor:
    device = current_graph().device
    return torch.arange(columns, device=device) - torch.arange(rows, device=device)[:, None]


@rule("eye", symbolic="n m")
def _eye(op: Any, *sizes: Any, **kwargs: Any) -> Any:
    def run(op: Any, out: Shapes, *_: Any, **kwargs: Any) -> Jagged:
        whole = torch.eye(*out.longest, **kwargs)
        ends = out.with_sizes([1]).spread_by(np.minimum, *out.sizes)
        kept = torch.arange(len(whole), device=out.device) < ends
        return Jagged(out, padded=whole * kept[:, :, None], clean=out.varying)

    require(all(size >= 0 for size in sizes))
    return emit(op, run, [sizes[0], sizes[-1]], *sizes, **kwargs)


@rule("tril triu", symbolic="diagonal")
def _triangle(op: Any, x: Tensor, diagonal: Any) -> Any:
    def run(op: Any, out: Shapes, x: Jagged, diagonal: int) -> Jagged:
        if max(out.varying, default=-3) < -2:
            return Jagged(out, op(x.rows, diagonal))
        return Jagged(out, padded=op(x.padded(), diagonal), clean=x.clean)

    require(x.dim() >= 2)
    if not isinstance(simplified(diagonal), SYMBOLIC):
        return emit(op, run, x.shape, x, diagonal)
    beyond = offsets_from_diagonal(*x.shape[-2:]) - diagonal
    return x.masked_fill(beyond > 0 if op.overloadpacket.__name__ == "tril" else beyond < 0, 0)
