"""Lower pointwise operators, factories, reductions and layers. Importing it fills `OPERATORS`."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from treefold._compile.errors import Unfusable
from treefold._compile.formulas import COMPARISONS
from treefold._compile.traces.code import Combine, Length, Number, learns, usual, volume
from treefold._compile.traces.derivatives import DERIVATIVES
from treefold._compile.traces.lazy import OPERATORS, Code, Lazy, pointwise
from treefold._compile.traces.views import along_all, lowers, narrowed, read

_Operand = Lazy | Number
_Dims = Sequence[int]
_LOWEST = {torch.int64: -(2**63), torch.int32: -(2**31), torch.bool: 0}
_FEW_COORDINATES = 8
_BITWISE = "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"
OPERATORS.update({x: partial(pointwise, x) for x in (*DERIVATIVES, *COMPARISONS, *_BITWISE)})
where = partial(pointwise, "where")


def _scaled(x: _Operand, alpha: Number) -> _Operand:
    return x if alpha == 1 else x * alpha  # type: ignore[operator, return-value]


def _fallible(name: str, x: _Operand, y: _Operand) -> Lazy:
    found = pointwise(name, x, y)
    if learns(found.value):
        raise Unfusable(f"it has no derivative for {name}")
    return found if found.dtype.is_floating_point else found.checked()


def _div(x: _Operand, y: _Operand, rounding_mode: str | None = None) -> Lazy:
    return pointwise("div", x, y) if not rounding_mode else _refuse("it rounds a quotient")


def _refuse(why: str) -> Lazy:
    raise Unfusable(why)


@lowers("to _to_copy clone")
def _to(x: Lazy, dtype: torch.dtype | None = None, **_: object) -> Lazy:
    return x if dtype in (None, x.dtype) else pointwise("clone", x, dtype=dtype)


@lowers("pow")
def _pow(x: _Operand, n: _Operand) -> Lazy:
    if isinstance(x, Lazy) and isinstance(n, int | float) and x.dtype.is_floating_point:
        if n in (0.5, -0.5, -1):  # as torch does
            return pointwise({0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}[n], x)
        if n in (1, 2, 3):
            x = x.simple()
            return math.prod([x] * (int(n) - 1), start=x)
        if n:
            return pointwise("pow", x, n)
    if isinstance(x, Lazy) and type(n) is int and n == 2:
        return x * x
    return _fallible("pow", x, n)


@lowers("clamp")
def _clamp(x: Lazy, low: _Operand | None = None, high: _Operand | None = None) -> Lazy:
    if any(isinstance(y, Lazy) and learns(y.value) for y in (low, high)):
        raise Unfusable("it clamps to limits that learn")
    x = x if low is None else pointwise("clamp_min", x, low)
    return x if high is None else pointwise("clamp_max", x, high)


def _slope(x: Lazy, value: Lazy, slope: Any) -> Lazy:
    """Give a function of `x` a derivative, which `slope` computes only when it is needed."""
    return value.with_derivative(x, lambda g, y: g * slope(y))


@lowers("gelu")
def _gelu(x: Lazy, approximate: str = "none") -> Lazy:
    x = x.simple()
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())  # type: ignore[no-any-return]
    below = 0.5 * (1 + (x * math.sqrt(0.5)).erf())
    return _slope(x, x * below, lambda _: below + x * (-0.5 * x * x).exp() / math.sqrt(2 * math.pi))


@lowers("silu")
def _silu(x: Lazy) -> Lazy:
    gate = (x := x.simple()).sigmoid()
    return _slope(x, x * gate, lambda _: gate * (1 + x * (1 - gate)))


@lowers("softplus")
def _softplus(x: Lazy, beta: float = 1, threshold: float = 20) -> Lazy:
    scaled = ((x := x.simple()) * beta).simple()
    value = where(scaled > threshold, x, scaled.exp().log1p() / beta)
    return _slope(x, value, lambda _: where(scaled > threshold, 1, scaled.sigmoid()))


@lowers("log_sigmoid")
def _log_sigmoid(x: Lazy) -> Lazy:
    x = x.simple()
    return _slope(x, x.clamp_max(0) - (-x.abs()).exp().log1p(), lambda _: (-x).sigmoid())


@lowers("elu")
def _elu(x: Lazy, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Lazy:
    inner, low = ((x := x.simple()) * input_scale).simple(), alpha * scale
    value = where(x <= 0, inner.expm1() * low, x * scale)
    return _slope(x, value, lambda _: where(x <= 0, inner.exp() * (low * input_scale), scale))


@lowers("hardtanh")
def _hardtanh(x: Lazy, low: float = -1, high: float = 1) -> Lazy:
    x = x.simple()
    return _clamp(x, low, high).with_derivative(
        x, lambda g, _: where((x <= low) | (x >= high), 0, g)
    )


@lowers("binary_cross_entropy_with_logits")
def _logistic_loss(x: Lazy, target: Lazy, weight: None, of_positives: None, _: int) -> Lazy:
    if weight is not None or of_positives is not None:
        raise Unfusable("it weighs a loss")
    return (1 - target) * x - _log_sigmoid(x)


def _huber(x: Lazy, target: Lazy, _: int, delta: float) -> Lazy:
    gap = (x - target).simple()
    value = where(gap.abs() < delta, 0.5 * gap * gap, delta * (gap.abs() - 0.5 * delta))
    return _slope(gap, value, lambda _: _clamp(gap, -delta, delta))


OPERATORS.update(
    add=lambda x, y, alpha=1: pointwise("add", x, _scaled(y, alpha)),
    sub=lambda x, y, alpha=1: pointwise("sub", x, _scaled(y, alpha)),
    rsub=lambda x, y, alpha=1: pointwise("sub", y, _scaled(x, alpha)),
    div=_div,
    true_divide=_div,
    remainder=partial(_fallible, "remainder"),
    floor_divide=partial(_fallible, "floor_divide"),
    square=lambda x: _pow(x, 2),
    detach=lambda x: pointwise("detach", x) if learns(x.value) else x,
    masked_fill=lambda x, mask, value: where(mask, value, x, dtype=x.dtype),
    addcmul=lambda x, a, b, value=1: x + _scaled(a * b, value),
    addcdiv=lambda x, a, b, value=1: x + _scaled(a / b, value),
    leaky_relu=lambda x, slope=0.01: where((x := x.simple()) > 0, x, x * slope),
    dropout=lambda x, p=0, *_, **__: _refuse("it draws random numbers") if p else x,
    mse_loss=lambda x, target, _: _pow(x - target, 2),
    l1_loss=lambda x, target, _: (x - target).abs(),
    huber_loss=_huber,
    broadcast_tensors=lambda *given: given,  # as the losses' operands are already
    zeros_like=lambda x, dtype=None, **_: x.code.full(x.shape, 0, dtype or x.dtype),
    ones_like=lambda x, dtype=None, **_: x.code.full(x.shape, 1, dtype or x.dtype),
    full_like=lambda x, number, dtype=None, **_: x.code.full(x.shape, number, dtype or x.dtype),
    tril=lambda x, k=0: where(_above(x.code, x.shape) <= k, x, 0, dtype=x.dtype),
    triu=lambda x, k=0: where(_above(x.code, x.shape) >= k, x, 0, dtype=x.dtype),
)


def _above(code: Code, shape: Sequence[Length]) -> Lazy:
    """Return how far each place is above the diagonal."""
    return code.counting(shape, -1) - code.counting(shape, -2)


def made(name: str, code: Code, dtype: torch.dtype, args: Sequence[Any]) -> Lazy:
    """Lower an operator that is given no tensor. Its shape and dtype are the node's."""
    (shape,) = code.shapes
    if name in ("zeros", "empty", "ones"):
        return code.full(shape, int(name == "ones"), dtype)
    if name in ("full", "scalar_tensor"):
        return code.full(shape, args[-1], dtype)
    if name == "eye":
        return _to(_above(code, shape).eq(0), dtype)
    if name != "arange":
        raise Unfusable(f"it calls {name}")
    steps = code.counting(shape, 0)
    if args[1:]:
        wide = torch.float64 if dtype.is_floating_point else torch.int64
        steps = _to(steps, wide) * (*args, 1)[2] + args[0]
    return _to(steps, dtype)


def _reduced(x: Lazy, dims: _Dims, combine: Combine, start: Number) -> Lazy:
    """Combine the numbers along some dimensions, which are kept with a size of 1."""
    dims = [dim % x.dim() for dim in dims]
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    if tuple(shape) == x.shape:
        return x
    out = x.code.new(shape, x.dtype, x.order())
    return out.assign(x.code.full(shape, start, x.dtype)).assign(x, combine)


def _kept(x: Lazy, dims: _Dims, keepdim: bool) -> Lazy:
    gone = [dim % x.dim() for dim in dims]
    return x if keepdim else x.along([dim for dim in range(x.dim()) if dim not in gone])


@lowers("sum")
def _sum(x: Lazy, dims: _Dims, keepdim: bool = False, dtype: torch.dtype | None = None) -> Lazy:
    x = _to(x, dtype or (x.dtype if x.dtype.is_floating_point else torch.int64))
    return _kept(_reduced(x, dims, "sum", 0), dims, keepdim)


@lowers("mean")
def _mean(x: Lazy, dims: _Dims, keepdim: bool = True) -> Lazy:
    return _sum(x, dims, keepdim) / volume([x.shape[dim] for dim in dims])


def _extreme(combine: Combine, x: Lazy, dims: _Dims) -> Lazy:
    lowest = _LOWEST.get(x.dtype, -math.inf)
    start = lowest if combine != "amin" else -lowest - 1 + 2 * (x.dtype is torch.bool)
    return _reduced(x.detach(), dims, combine, start)


def _shared_extreme(combine: Combine, x: Lazy, dims: _Dims, keepdim: bool) -> Lazy:
    def formula(gradient: Lazy, best: Lazy) -> Lazy:
        ties = _to(x.eq(best), x.dtype).simple()
        return gradient / _sum(ties, dims, True) * ties

    x = x.stored()  # so that it is rounded in one way, wherever it is compared
    return _kept(_extreme(combine, x, dims).with_derivative(x, formula), dims, keepdim)


def _place_of_extreme(combine: Combine, x: Lazy, dim: int, keepdim: bool) -> Lazy:
    x = x.stored()
    is_best = x.eq(_extreme(combine, x, [dim])) | x.ne(x)
    places = where(is_best, x.code.counting(x.shape, dim), x.shape[dim])
    return _kept(_extreme("amin", places, [dim]), [dim], keepdim)


def _extreme_and_place(combine: Combine, x: Lazy, dim: int, keepdim: bool) -> list[Lazy]:
    places = _place_of_extreme(combine, x := x.stored(), dim, True).stored()
    return [_kept(y, [dim], keepdim) for y in (read(x, along_all(x, dim, places)), places)]


OPERATORS.update(
    amax=partial(_shared_extreme, "amax"),
    amin=partial(_shared_extreme, "amin"),
    argmax=partial(_place_of_extreme, "amax"),
    argmin=partial(_place_of_extreme, "amin"),
    max=partial(_extreme_and_place, "amax"),
    min=partial(_extreme_and_place, "amin"),
    any=lambda x, dims, keepdim: _sum(x.ne(0), dims, keepdim) > 0,
    all=lambda x, dims, keepdim: _sum(x.eq(0), dims, keepdim).eq(0),
)


@lowers("cumsum")
def _cumsum(x: Lazy, dim: int, dtype: torch.dtype | None = None) -> Lazy:
    x = _to(x, dtype or (x.dtype if x.dtype.is_floating_point else torch.int64))
    lines = x.detach().transpose(dim, -1)
    found = x.code.new(lines.shape, x.dtype).assign(lines, "running").transpose(dim, -1)
    return found.with_derivative(x, lambda g, _: _cumsum(g.flip([dim]), dim).flip([dim]))  # type: ignore[no-any-return]


@lowers("logcumsumexp")
def _log_cumsum(x: Lazy, dim: int) -> Lazy:
    """Take the sums of powers after one shift, and fail if the first is too small for that."""
    top = _extreme("shift", x := require_finite(x), [dim])
    sums = _cumsum((x - top).exp(), dim)
    _require(_extreme("amin", sums, range(x.dim())) > torch.finfo(x.dtype).tiny ** 0.25)
    return sums.log() + top  # type: ignore[no-any-return]


@lowers("cdist")
def _distances(x: Lazy, y: Lazy, order: float = 2, _: object = None) -> Lazy:
    if usual(x.shape[-1]) > _FEW_COORDINATES:
        raise Unfusable("it takes distances in many dimensions, which a product does faster")
    return _norm(x.unsqueeze(-2) - y.unsqueeze(-3), order, [-1], False)


@lowers("softmax")
def _softmax(x: Lazy, dim: int) -> Lazy:
    powers = ((x := x.simple()) - _extreme("shift", x, [dim])).exp()
    found = powers * (1 / _sum(powers, [dim], True))
    return found.with_derivative(x, lambda g, y: y * (g - _sum(g * y, [dim], True)))  # type: ignore[no-any-return]


@lowers("log_softmax")
def _log_softmax(x: Lazy, dim: int) -> Lazy:
    shifted = ((x := x.simple()) - _extreme("shift", x, [dim])).simple()
    found = shifted - _sum(shifted.exp(), [dim], True).log()
    return found.with_derivative(x, lambda g, y: g - y.exp() * _sum(g, [dim], True))  # type: ignore[no-any-return]


@lowers("logsumexp")
def _logsumexp(x: Lazy, dims: _Dims, keepdim: bool) -> Lazy:
    top = _extreme("shift", x := x.simple(), dims)
    top = where(top.isinf(), 0, top).simple()
    found = _sum((x - top).exp(), dims, True).log() + top
    return _kept(found.with_derivative(x, lambda g, y: g * (x - y).exp()), dims, keepdim)


@lowers("linalg_vector_norm")
def _norm(x: Lazy, order: float, dims: _Dims, keepdim: bool, dtype: None = None) -> Lazy:
    if order not in (1, 2) or dtype:
        raise Unfusable(f"it takes a norm of order {order}")
    if order == 1:
        return _sum(x.abs(), dims, keepdim)
    found = _sum(_pow(x := x.simple(), 2), dims, True).sqrt()
    found = found.with_derivative(x, lambda g, y: g * where(y.eq(0), 0, x / where(y.eq(0), 1, y)))
    return _kept(found, dims, keepdim)


def _require(condition: Lazy) -> None:
    pointwise("required", condition).checked()


def require_finite(x: Lazy) -> Lazy:
    """Make the kernel fail if a tensor has NaN or infinity, for which torch has its own ways."""
    x = x.simple()
    total = _sum(x.detach(), range(x.dim()), True)
    _require((total - total).eq(0))
    return x


@lowers("layer_norm")
def _layer_norm(
    x: Lazy, shape: _Dims, weight: Lazy, bias: Lazy | None, eps: float, _: bool
) -> Lazy:
    def formula(g: Lazy, y: Lazy) -> Lazy:
        return (g - _mean(g, dims) - y * _mean(g * y, dims)) * scale  # type: ignore[no-any-return]

    dims, x = range(-len(shape), 0), x.simple()
    centred = x - _mean(x, dims).simple()
    scale = (require_finite(_mean(centred * centred, dims)) + eps).rsqrt()
    found = (centred * scale).with_derivative(x, formula) * weight
    return found if bias is None else found + bias  # type: ignore[no-any-return]


@lowers("scaled_dot_product_attention")
def _attention(
    q: Lazy, k: Lazy, v: Lazy, mask: Lazy | None, p: float, causal: bool, scale: float | None
) -> Lazy:
    if p or not (scale is not None or isinstance(q.shape[-1], int)):
        raise Unfusable("it has attention that draws random numbers, or heads that vary")
    scale = q.shape[-1] ** -0.5 if scale is None else scale  # type: ignore[operator]
    scores = require_finite(q) @ require_finite(k).transpose(-2, -1) * scale
    # Masks are added, as in torch, so that a gradient that is not finite spreads as it does there.
    zero = q.code.full([], 0, q.dtype)
    if causal:
        scores = scores + where(_above(q.code, scores.shape[-2:]) <= 0, zero, -math.inf)
    if mask is not None:
        scores = scores + (where(mask, zero, -math.inf) if mask.dtype is torch.bool else mask)
    return require_finite(_softmax(scores, -1) @ v)


def _gates(x: Lazy, count: int) -> list[Lazy]:
    return x.split_with_sizes([x.shape[-1] // count] * count, -1)  # type: ignore[no-any-return, operator]


def lstm_step(gates: Lazy, cell: Lazy) -> list[Lazy]:
    enter, forget, new, show = _gates(gates, 4)
    cell = (forget.sigmoid() * cell + enter.sigmoid() * new.tanh()).simple()
    return [show.sigmoid() * cell.tanh(), cell]


def gru_step(of_input: Lazy, of_state: Lazy, h: Lazy) -> Lazy:
    (a, b, c), (d, e, f) = _gates(of_input, 3), _gates(of_state, 3)
    new = (c + (a + d).sigmoid() * f).tanh()
    return (h - new) * (b + e).sigmoid() + new  # type: ignore[no-any-return]


def _of_both(x: Lazy, h: Lazy, *weights: Lazy | None) -> tuple[Lazy, Lazy]:
    of_input, of_state, *biases = *weights, None, None
    return x.linear(of_input, biases[0]), h.linear(of_state, biases[1])


def _added(x: Lazy, h: Lazy, *weights: Lazy | None) -> Lazy:
    return pointwise("add", *_of_both(x, h, *weights))


OPERATORS.update(
    lstm_cell=lambda x, state, *weights: lstm_step(_added(x, state[0], *weights), state[1]),
    gru_cell=lambda x, h, *weights: gru_step(*_of_both(x, h, *weights), h),
    rnn_tanh_cell=lambda x, h, *weights: _added(x, h, *weights).tanh(),
    rnn_relu_cell=lambda x, h, *weights: _added(x, h, *weights).relu(),
)


@lowers("convolution")
def _convolution(x: Lazy, weight: Lazy, bias: Lazy | None, *options: Any) -> Lazy:
    """Lower a convolution along one axis to a product for each place in its window."""
    (stride, *_), (padding, *_), (dilation, *_), transposed, _, groups = options
    if weight.dim() != 3 or transposed or groups != 1 or padding:
        raise Unfusable("it has a convolution with padding, groups or several axes")
    length, window = x.code.shapes[0][-1], weight.shape[-1]
    rows = x.transpose(1, 2).dense()
    parts = [
        narrowed(rows, 1, (place * dilation,), length, stride).linear(weight.select(2, place))
        for place in range(window)  # type: ignore[arg-type]
    ]
    return sum(parts[1:], parts[0] if bias is None else parts[0] + bias).transpose(1, 2)  # type: ignore[no-any-return]
