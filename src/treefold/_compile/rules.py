"""Turn an operator on batches into statements for one row.

A rule takes the lowering, a view for the result, and the operator's arguments.
"""

import math
from collections.abc import Callable
from typing import Any, Protocol

import torch

from treefold._compile.formulas import ADD, COMPARISONS, COSTLY, FORMULAS, REDUCTIONS
from treefold._compile.statements import Index, Loop, Product, Statement, View, new_view
from treefold._compile.watch import MIXES_ROWS, Unfusable

_MAX_LOOPED = 2**16  # multiplications in a row's product of two matrices of its own
RULES: dict[str, Callable[..., None]] = {}


class Sink(Protocol):
    def add(self, statement: Statement) -> None: ...
    def counting(self, level: int) -> View:
        """The number of each row within its step."""


def rule(names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def register(function: Callable[..., None]) -> Callable[..., None]:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def loop(sink: Sink, out: View, formula: str, *inputs: Any, **options: Any) -> None:
    """Broadcast the views. Their rows must run along the same dimension."""
    views = [x for x in (out, *inputs) if isinstance(x, View)]
    shape = tuple(torch.broadcast_shapes(*[x.shape for x in views]))
    out, *operands = [_expanded(x, shape) for x in (out, *inputs)]
    views = [x for x in (out, *operands) if isinstance(x, View)]
    views += [x.lookup.view for x in views if x.lookup]
    rows = {(x.axis, x.rows) for x in views if x.rows is not None}
    if len(rows) != 1 or out.rows is None:
        raise Unfusable(MIXES_ROWS)
    options.setdefault("dtype", out.dtype)
    sink.add(Loop(out, formula, operands, rows.pop()[1], **options))


def _expanded(x: Any, shape: tuple[int, ...]) -> Any:
    if not isinstance(x, View):
        return x
    index = x.lookup and x.lookup._replace(view=x.lookup.view.expanded(shape))
    return x.expanded(shape)._replace(lookup=index)


def copy(sink: Sink, out: View, x: Any) -> None:
    loop(sink, out, "{0}", x)


def _pointwise(name: str) -> Callable[..., None]:
    def apply(sink: Sink, out: View, *args: Any, alpha: Any = 1, **options: Any) -> None:
        formula = FORMULAS[name].replace("{alpha}", f"{{{len(args)}}}")
        if options.get("rounding_mode") == "floor":
            formula = FORMULAS["floor_divide"]
        elif options.get("rounding_mode") or options.get("decimals"):
            raise Unfusable(f"it calls {name} with {options}")
        if name in ("add", "sub", "rsub") and args[2:]:
            formula, args, alpha = FORMULAS[name].replace("alpha", "2"), args[:2], args[2]
        if name == "pow" and args[1] in (0.5, -0.5):  # torch takes a root, which differs at -inf
            formula = FORMULAS["sqrt" if args[1] > 0 else "rsqrt"]
        dtype = _common_dtype(args) if name in COMPARISONS else out.dtype
        is_cheap = name == "pow" and args[1] in (1, 2)
        costly = name in COSTLY and not is_cheap
        loop(sink, out, formula, *args, alpha, dtype=dtype, is_costly=costly)

    return apply


def _common_dtype(args: Any) -> torch.dtype:
    samples = [
        torch.empty([1] * bool(x.shape), dtype=x.dtype) if type(x) is View else x for x in args
    ]
    return torch.result_type(samples[0], samples[-1])


RULES.update({name: _pointwise(name) for name in FORMULAS})


@rule("clamp")
def _clamp(sink: Sink, out: View, x: View, low: Any, high: Any) -> None:
    formula = "{0}" if low is None else "tf::maximum({0}, {1})"
    formula = formula if high is None else f"tf::minimum({formula}, {{2}})"
    loop(sink, out, formula, x, low, high)


@rule("zeros zeros_like new_zeros zero_ empty empty_like new_empty empty_strided new_empty_strided")
def _zeros(sink: Sink, out: View, *_: Any, **__: Any) -> None:
    copy(sink, out, 0)


@rule("ones ones_like new_ones")
def _ones(sink: Sink, out: View, *_: Any, **__: Any) -> None:
    copy(sink, out, 1)


@rule("full full_like new_full fill fill_")
def _full(sink: Sink, out: View, *args: Any, **_: Any) -> None:
    copy(sink, out, args[-1])


@rule("copy_ copy")
def _copy(sink: Sink, out: View, _: View, x: View, *__: Any) -> None:
    copy(sink, out, x)


@rule("arange")
def _arange(sink: Sink, out: View, *args: Any, **_: Any) -> None:
    if args[1:] or out.shape != (1,) or out.rows is None:
        raise Unfusable(MIXES_ROWS)
    copy(sink, out, sink.counting(out.rows))


@rule("cat")
def _cat(sink: Sink, out: View, parts: list[View], dim: int) -> None:
    if (dim := dim % len(out.shape)) == out.axis:
        raise Unfusable(MIXES_ROWS)
    start = 0
    for x in filter(lambda x: math.prod(x.shape), parts):
        copy(sink, out.narrowed(dim, start, x.shape[dim]), x)
        start += x.shape[dim]


def _reduction(name: str) -> Callable[..., None]:
    def apply(
        sink: Sink, out: View, x: View, dim: Any = None, keep: bool = False, **_: Any
    ) -> None:
        rank = len(x.shape)
        dims = {d % rank for d in ([dim] if isinstance(dim, int) else dim or range(rank))}
        kept = iter(range(len(out.shape)))
        aligned = (
            out if keep else out.permuted(*[None if d in dims else next(kept) for d in range(rank)])
        )
        loop(sink, out, REDUCTIONS[name][0])
        loop(sink, aligned, "{0}", x, combine=REDUCTIONS[name][1], is_costly=True)

    return apply


RULES.update({name: _reduction(name) for name in REDUCTIONS})


@rule("mm bmm")
def _product(sink: Sink, out: View, x: View, y: View) -> None:
    if len(out.shape) == 2:
        out, x, y = (view.permuted(None, 0, 1) for view in (out, x, y))
    if x.buffer.level is None and y.buffer.level is not None:
        out, y, x = (view.permuted(0, 2, 1) for view in (out, x, y))
    is_shared = y.buffer.level is None and (y.shape[0] == 1 or not y.strides[0])
    if is_shared and y.axis in (None, 0) and x.axis in (0, 1) and out.dtype.is_floating_point:
        if (x.axis, x.rows) != (out.axis, out.rows) or out.rows is None:
            raise Unfusable(MIXES_ROWS)
        rows = (
            x if x.is_dense and x.buffer.role == "own" and x.buffer.level is not None else _like(x)
        )
        if rows is not x:
            copy(sink, rows, x)
        result = out if out.is_dense else _like(out)
        sink.add(Product(result, rows, y.permuted(1, 2), out.rows))
        if result is not out:
            copy(sink, out, result)
        return
    if math.prod(x.shape) * y.shape[2] > _MAX_LOOPED:
        raise Unfusable("it multiplies large matrices that differ from row to row")
    copy(sink, out, 0)
    factors = x.permuted(0, 1, 2, None), y.permuted(0, None, 1, 2)
    loop(sink, out.permuted(0, 1, None, 2), "{0} * {1}", *factors, combine=ADD, is_costly=True)


def _like(x: View) -> View:
    return new_view(x.dtype, x.shape, x.rows, x.axis)


def _at(x: View, dim: int, index: View, wraps: bool = False) -> View:
    """`x` with the numbers of `index` in place of a dimension. They have the same rank."""
    shape, strides = list(x.shape), list(x.strides)
    shape[dim], strides[dim] = index.shape[dim], 0
    if dim != x.axis:
        place = Index(index, x.strides[dim], x.shape[dim], wraps)
        return x._replace(shape=tuple(shape), strides=tuple(strides), lookup=place)
    # A member may only meet the row of its own call.
    if index.buffer.role != "owners" or x.rows != 0 or x.shape[dim] != 1 or index.axis != dim:
        raise Unfusable(MIXES_ROWS)
    return x._replace(level=index.rows)


def _along(x: View, dim: int, index: View, wraps: bool = False) -> View:
    """`x` with the dimensions of `index` in place of one."""
    dim, count, rank = dim % len(x.shape), len(index.shape), len(x.shape)
    wide = x.permuted(*range(dim + 1), *[None] * (count - 1), *range(dim + 1, rank))
    aligned = index.permuted(*[None] * dim, *range(count), *[None] * (rank - dim - 1))
    return _at(wide, dim, aligned, wraps)


def _only_index(indices: list[Any]) -> tuple[int, View]:
    given = [(dim, x) for dim, x in enumerate(indices) if x is not None]
    if given[1:] or given[0][1].dtype not in (torch.int32, torch.int64) or not given[0][1].shape:
        raise Unfusable("it indexes by a mask, or by several tensors")
    return given[0]


@rule("embedding")
def _embedding(
    sink: Sink, out: View, table: View, ids: View, _: int, by_count: bool, *__: Any
) -> None:
    if by_count:
        raise Unfusable(MIXES_ROWS)
    copy(sink, out, _along(table, 0, ids))


@rule("index_select")
def _index_select(sink: Sink, out: View, x: View, dim: int, index: View) -> None:
    copy(sink, out, _along(x, dim, index if index.shape else index.permuted(None)))


@rule("index")
def _index(sink: Sink, out: View, x: View, indices: list[Any]) -> None:
    copy(sink, out, _along(x, *_only_index(indices), wraps=True))


def _within(x: View, index: View, but: int | None = None) -> View:
    """The part of `x` that `gather` and `scatter` reach."""
    shape = tuple(x.shape[d] if d == but else n for d, n in enumerate(index.shape))
    return x._replace(shape=shape)


@rule("gather")
def _gather(sink: Sink, out: View, x: View, dim: int, index: View, **_: Any) -> None:
    dim %= len(x.shape)
    copy(sink, out, _at(_within(x, index, dim), dim, index))


@rule("index_add")
def _index_add(
    sink: Sink, out: View, x: View, dim: int, index: View, y: View, alpha: Any = 1
) -> None:
    copy(sink, out, x)
    loop(sink, _along(out, dim, index), "{0} * {1}", y, alpha, combine=ADD, is_costly=True)


@rule("index_put")
def _index_put(sink: Sink, out: View, x: View, indices: list[Any], y: View, adds: bool) -> None:
    copy(sink, out, x)
    loop(sink, _along(out, *_only_index(indices), wraps=True), "{0}", y, combine=ADD * adds)


def _scatter(combine: str) -> Callable[..., None]:
    def apply(
        sink: Sink, out: View, x: View, dim: int, index: View, y: Any, *how: Any, **options: Any
    ) -> None:
        if options.get("reduce") or not set(how) <= {"sum", "amax", "amin"}:
            raise Unfusable("it scatters by a mean or a product")
        dim, (start, own) = dim % len(x.shape), REDUCTIONS[how[0]] if how else ("", combine)
        places = _at(_within(out, index, dim), dim, index)
        copy(sink, out, x)
        if not options.get("include_self", True):
            loop(sink, places, start)
        y = _within(y, index) if type(y) is View else y
        loop(sink, places, "{0}", y, combine=own, is_costly=True)

    return apply


RULES.update(scatter=_scatter(""), scatter_add=_scatter(ADD), scatter_reduce=_scatter(""))
