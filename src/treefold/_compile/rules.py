"""Turn an operator on batches into statements for one row.

A rule takes the lowering, a view for the result, and the operator's arguments.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch

from treefold._compile.decompositions import Dims
from treefold._compile.errors import MIXES_ROWS, Unfusable
from treefold._compile.formulas import ADD, COMPARISONS, COSTLY, FORMULAS, REDUCTIONS
from treefold._compile.statements import Index, Loop, Operand, Product, Statement, View, dense_like

_MAX_LOOPED = 2**16  # multiplications in a row's product of two matrices of its own
Rule = Callable[..., None]
RULES: dict[str, Rule] = {}


class Body(Protocol):
    """The code for one row, to which a rule adds statements."""

    def add(self, statement: Statement) -> None: ...
    def counting(self, level: int) -> View:
        """Return the number of each row within its step."""


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def loop(body: Body, out: View, formula: str, *inputs: Operand, **options: Any) -> None:
    """Add a `Loop` over the broadcast views, whose rows must run along the same dimension."""
    views = [x for x in (out, *inputs) if isinstance(x, View)]
    shape = tuple(torch.broadcast_shapes(*[x.shape for x in views]))
    out = _expanded(out, shape)
    operands = [_expanded(x, shape) if isinstance(x, View) else x for x in inputs]
    views = [x for x in (out, *operands) if isinstance(x, View)]
    views += [x.lookup.view for x in views if x.lookup]
    rows = {(x.axis, x.rows) for x in views if x.rows is not None}
    if len(rows) != 1 or out.rows is None:
        raise Unfusable(MIXES_ROWS)
    options.setdefault("dtype", out.dtype)
    body.add(Loop(out, formula, operands, rows.pop()[1], **options))


def _expanded(x: View, shape: tuple[int, ...]) -> View:
    index = x.lookup and x.lookup._replace(view=x.lookup.view.expanded(shape))
    return x.expanded(shape)._replace(lookup=index)


def copy(body: Body, out: View, x: Operand) -> None:
    loop(body, out, "{0}", x)


def _pointwise(
    name: str, body: Body, out: View, *args: Operand, alpha: Operand = 1, **options: object
) -> None:
    formula = FORMULAS[name].replace("{alpha}", f"{{{len(args)}}}")
    if options.get("rounding_mode") == "floor":
        formula = FORMULAS["floor_divide"]
    elif options.get("rounding_mode") or options.get("decimals"):
        raise Unfusable(f"it calls {name} with {options}")
    if name in ("add", "sub", "rsub") and args[2:]:
        formula, args, alpha = FORMULAS[name].replace("alpha", "2"), args[:2], args[2]
    if name == "pow" and args[1] in (0.5, -0.5):  # torch takes a root, which differs at -inf
        formula = FORMULAS["sqrt" if args[1] > 0 else "rsqrt"]
    dtype = _common_dtype(args[0], args[-1]) if name in COMPARISONS else out.dtype
    is_cheap = name == "pow" and args[1] in (1, 2)
    costly = name in COSTLY and not is_cheap
    loop(body, out, formula, *args, alpha, dtype=dtype, is_costly=costly)


def _common_dtype(*args: Any) -> torch.dtype:
    a, b = [torch.empty(x.shape[:1], dtype=x.dtype) if type(x) is View else x for x in args]
    return torch.result_type(a, b)


RULES.update({name: partial(_pointwise, name) for name in FORMULAS})


@rule("clamp")
def _clamp(body: Body, out: View, x: View, low: Operand, high: Operand) -> None:
    formula = "{0}" if low is None else "tf::maximum({0}, {1})"
    formula = formula if high is None else f"tf::minimum({formula}, {{2}})"
    loop(body, out, formula, x, low, high)


@rule("zeros zeros_like new_zeros zero_ empty empty_like new_empty empty_strided new_empty_strided")
def _zeros(body: Body, out: View, *_: object, **__: object) -> None:
    copy(body, out, 0)


@rule("ones ones_like new_ones")
def _ones(body: Body, out: View, *_: object, **__: object) -> None:
    copy(body, out, 1)


@rule("full full_like new_full fill fill_")
def _full(body: Body, out: View, *args: Operand, **_: object) -> None:
    copy(body, out, args[-1])


@rule("copy_ copy")
def _copy(body: Body, out: View, _: View, x: View, *__: object) -> None:
    copy(body, out, x)


@rule("arange")
def _arange(body: Body, out: View, *args: object, **_: object) -> None:
    if args[1:] or out.shape != (1,) or out.rows is None:
        raise Unfusable(MIXES_ROWS)
    copy(body, out, body.counting(out.rows))


@rule("cat")
def _cat(body: Body, out: View, parts: list[View], dim: int) -> None:
    if (dim := dim % len(out.shape)) == out.axis:
        raise Unfusable(MIXES_ROWS)
    start = 0
    for x in filter(lambda x: math.prod(x.shape), parts):
        copy(body, out.narrowed(dim, start, x.shape[dim]), x)
        start += x.shape[dim]


def _reduction(
    name: str, body: Body, out: View, x: View, dim: Dims = None, keep: bool = False, **_: object
) -> None:
    rank = len(x.shape)
    dims = {d % rank for d in ([dim] if isinstance(dim, int) else dim or range(rank))}
    kept = iter(range(rank))
    order = [None if d in dims else next(kept) for d in range(rank)]
    aligned = out if keep else out.permuted(*order)
    loop(body, out, REDUCTIONS[name][0])
    loop(body, aligned, "{0}", x, combine=REDUCTIONS[name][1], is_costly=True)


RULES.update({name: partial(_reduction, name) for name in REDUCTIONS})


@rule("mm bmm")
def _product(body: Body, out: View, x: View, y: View) -> None:
    if len(out.shape) == 2:
        out, x, y = (view.permuted(None, 0, 1) for view in (out, x, y))
    if x.buffer.level is None and y.buffer.level is not None:
        out, y, x = (view.permuted(0, 2, 1) for view in (out, x, y))
    is_shared = y.buffer.level is None and (y.shape[0] == 1 or not y.strides[0])
    if is_shared and y.axis in (None, 0) and x.axis in (0, 1) and out.dtype.is_floating_point:
        if (x.axis, x.rows) != (out.axis, out.rows) or out.rows is None:
            raise Unfusable(MIXES_ROWS)
        is_usable = x.is_dense and x.buffer.role == "own" and x.buffer.level is not None
        rows = x if is_usable else dense_like(x, x.axis)
        if rows is not x:
            copy(body, rows, x)
        result = out if out.is_dense else dense_like(out, out.axis)
        body.add(Product(result, rows, y.permuted(1, 2), out.rows))
        if result is not out:
            copy(body, out, result)
        return
    if math.prod(x.shape) * y.shape[2] > _MAX_LOOPED:
        raise Unfusable("it multiplies large matrices that differ from row to row")
    copy(body, out, 0)
    factors = x.permuted(0, 1, 2, None), y.permuted(0, None, 1, 2)
    loop(body, out.permuted(0, 1, None, 2), "{0} * {1}", *factors, combine=ADD, is_costly=True)


def _at(x: View, dim: int, index: View, wraps: bool = False) -> View:
    """Return `x` looked up along one dimension by an `index` of the same rank, as in `gather`."""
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
    """Return `x` looked up along one dimension, which the dimensions of `index` replace."""
    dim, count, rank = dim % len(x.shape), len(index.shape), len(x.shape)
    wide = x.permuted(*range(dim + 1), *[None] * (count - 1), *range(dim + 1, rank))
    aligned = index.permuted(*[None] * dim, *range(count), *[None] * (rank - dim - 1))
    return _at(wide, dim, aligned, wraps)


def _only_index(indices: list[View | None]) -> tuple[int, View]:
    given = [(dim, x) for dim, x in enumerate(indices) if x is not None]
    if given[1:] or given[0][1].dtype not in (torch.int32, torch.int64) or not given[0][1].shape:
        raise Unfusable("it indexes by a mask, or by several tensors")
    return given[0]


@rule("embedding")
def _embedding(body: Body, out: View, x: View, ids: View, _: int, scales: bool, *__: bool) -> None:
    if scales:  # the gradient, by how often each id occurs in the step
        raise Unfusable(MIXES_ROWS)
    copy(body, out, _along(x, 0, ids))


@rule("index_select")
def _index_select(body: Body, out: View, x: View, dim: int, index: View) -> None:
    copy(body, out, _along(x, dim, index if index.shape else index.permuted(None)))


@rule("index")
def _index(body: Body, out: View, x: View, indices: list[View | None]) -> None:
    copy(body, out, _along(x, *_only_index(indices), wraps=True))


def _within(x: View, index: View, but: int | None = None) -> View:
    """Return the part of `x` that `gather` and `scatter` reach."""
    shape = tuple(x.shape[d] if d == but else n for d, n in enumerate(index.shape))
    return x._replace(shape=shape)


@rule("gather")
def _gather(body: Body, out: View, x: View, dim: int, index: View, **_: object) -> None:
    dim %= len(x.shape)
    copy(body, out, _at(_within(x, index, dim), dim, index))


@rule("index_add")
def _index_add(
    body: Body, out: View, x: View, dim: int, index: View, y: View, alpha: float = 1
) -> None:
    copy(body, out, x)
    loop(body, _along(out, dim, index), "{0} * {1}", y, alpha, combine=ADD, is_costly=True)


@rule("index_put")
def _index_put(
    body: Body, out: View, x: View, indices: list[View | None], y: View, adds: bool
) -> None:
    copy(body, out, x)
    loop(body, _along(out, *_only_index(indices), wraps=True), "{0}", y, combine=ADD * adds)


@rule("scatter scatter_reduce")
def _scatter(
    body: Body, out: View, x: View, dim: int, index: View, y: Operand, *how: str, **options: bool
) -> None:
    if options.get("reduce") or not set(how) <= {"sum", "amax", "amin"}:
        raise Unfusable("it scatters by a mean or a product")
    dim, (start, own) = dim % len(x.shape), REDUCTIONS[how[0]] if how else ("", "")
    places = _at(_within(out, index, dim), dim, index)
    copy(body, out, x)
    if not options.get("include_self", True):
        loop(body, places, start)
    y = _within(y, index) if type(y) is View else y
    loop(body, places, "{0}", y, combine=own, is_costly=True)


@rule("scatter_add")
def _scatter_add(body: Body, out: View, x: View, dim: int, index: View, y: View) -> None:
    _scatter(body, out, x, dim, index, y, "sum")
