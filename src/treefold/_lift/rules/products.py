"""Matrix products and attention. A varying axis that is summed over is padded with zeros."""

import math
import string
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treefold._ir.jagged import Jagged
from treefold._ir.sizes import Axis, Shapes
from treefold._lift.graph import emit, is_shared, require
from treefold._lift.rules.address import padded_for, rows_for, with_rank
from treefold._lift.rules.table import broadcast, rule
from treefold._lift.rules.views import reshaped
from treefold._lift.trace import Unsupported, per_call


@rule("linear")
def _linear(op: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    def run(op: Any, out: Shapes, x: Jagged, weight: Tensor, bias: Tensor | None) -> Jagged:
        rows = x.rows.reshape(x.rows.shape[:-1].numel(), weight.shape[1])
        return Jagged(out, op(rows, weight, bias).view(out.total, *out.row))

    if not is_shared(weight, bias) or weight.dim() != 2 or (bias is not None and bias.dim() > 1):
        return x @ weight.t() if bias is None else x @ weight.t() + bias
    require(x.dim() and x.shape[-1] == weight.shape[1])
    return emit(F.linear, run, [*x.shape[:-1], weight.shape[0]], x, weight, bias)


def _varying(x: Any) -> tuple[int, ...]:
    return x.shapes.varying if type(x) is Jagged else ()


def _product(op: Any, out: Shapes, a: Any, b: Any) -> Jagged:
    if type(b) is not Jagged and b.dim() == 2:
        rows = a.rows.reshape(a.rows.shape[:-1].numel(), b.shape[0])
        return Jagged(out, (rows @ b).view(out.total, *out.row))
    if type(a) is not Jagged and a.dim() == 2:
        return Jagged(out, (b.rows.mT @ a.mT).mT)
    if max([*_varying(a), *_varying(b)], default=-3) < -2:
        return Jagged(out, rows_for(a, out) @ rows_for(b, out))
    return Jagged(out, padded=padded_for(a, out, [-1]) @ padded_for(b, out, [-2]))


@rule("matmul mm bmm mv dot")
def _matmul(op: Any, a: Tensor, b: Tensor) -> Any:
    require(a.dim() and b.dim())
    if op.overloadpacket.__name__ == "bmm":
        require(a.shape[0] == b.shape[0])
    left, right = a if a.dim() > 1 else a[None], b if b.dim() > 1 else b[:, None]
    require(left.shape[-1] == right.shape[-2])
    stack = broadcast(left.shape[:-2], right.shape[:-2])
    result = emit(torch.matmul, _product, [*stack, left.shape[-2], right.shape[-1]], left, right)
    if a.dim() > 1 and b.dim() > 1:
        return result
    return reshaped(result, [*stack, *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ())])


@rule("addmm baddbmm addmv")
def _add_product(op: Any, x: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    product = a @ b if alpha == 1 else a @ b * alpha
    x = x.expand(product.shape) if x.dim() > 1 else x
    return product.add(x, alpha=beta) if beta else product


@rule("bilinear")
def _bilinear(op: Any, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    halves = F.linear(b, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    result: Tensor = (halves * a.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


@rule("tensordot")
def _tensordot(op: Any, a: Tensor, b: Tensor, own: list[int], other: list[int]) -> Tensor:
    left, right = list(range(a.dim())), list(range(a.dim(), a.dim() + b.dim()))
    for i, j in zip(own, other, strict=True):
        right[j] = left[i]
    terms = ["".join(string.ascii_letters[i] for i in x) for x in (left, right)]
    kept = "".join(x for x in "".join(terms) if "".join(terms).count(x) == 1)
    return torch.einsum(f"{terms[0]},{terms[1]}->{kept}", a, b)


@rule("einsum")
def _einsum(op: Any, equation: str, tensors: list[Tensor], **_: Any) -> Any:
    batch, *spare = [x for x in string.ascii_letters if x not in equation]
    terms, result = _spelled_out(equation.replace(" ", ""), tensors, "".join(spare))
    sizes: dict[str, Any] = {}
    for term, x in zip(terms, tensors, strict=True):
        require(len(term) == x.dim())
        for letter, size in zip(term, x.shape, strict=True):
            (sizes[letter],) = broadcast([sizes.get(letter, 1)], [size])

    def one(tensors: list[Tensor]) -> Tensor:
        return torch.einsum(f"{','.join(terms)}->{result}", *tensors).clone()

    def run(op: Any, out: Shapes, tensors: list[Any]) -> Jagged:
        pairs = list(zip(terms, tensors, strict=True))
        kept = [result[dim] for dim in out.varying]
        packed = all(
            [term[d] for d in _varying(x)] == kept for term, x in pairs if type(x) is Jagged
        )
        operands = [
            x if type(x) is not Jagged else x.rows if packed else x.padded(_varying(x))
            for x in tensors
        ]
        inputs = ",".join(batch * (type(x) is Jagged) + term for term, x in pairs)
        found = torch.einsum(f"{inputs}->{batch}{result}", *operands)
        return Jagged(out, found) if packed else Jagged(out, padded=found)

    for term, x in zip(terms, tensors, strict=True):  # a sum over padding would count a broadcast
        summed = [
            (letter, n) for letter, n in zip(term, x.shape, strict=True) if letter not in result
        ]
        if not all(n == sizes[letter] for letter, n in summed):
            return NotImplemented
    return emit(one, run, [sizes[letter] for letter in result], tensors)


def _spelled_out(equation: str, tensors: list[Tensor], spare: str) -> tuple[list[str], str]:
    """An equation's terms and result, with spare letters in place of each ellipsis."""
    inputs, arrow, result = equation.partition("->")
    terms = inputs.split(",")
    hidden = [
        x.dim() - len(t) + 3 if "..." in t else 0 for t, x in zip(terms, tensors, strict=True)
    ]
    letters = spare[: max(hidden)]
    if not arrow:
        result = "..." + "".join(sorted(x for x in inputs if x.isalpha() and inputs.count(x) == 1))
    spelled = [
        t.replace("...", letters[len(letters) - n :]) for t, n in zip(terms, hidden, strict=True)
    ]
    return spelled, result.replace("...", letters)


@rule("cdist")
def _cdist(op: Any, a: Tensor, b: Tensor, *options: Any) -> Any:
    def run(op: Any, out: Shapes, a: Any, b: Any, *options: Any) -> Jagged:
        a, b = (padded_for(per_call(x, out.count), out, [-1]) for x in (a, b))
        return Jagged(out, padded=op(a, b, *options))

    require(a.dim() > 1 and b.dim() > 1 and a.shape[-1] == b.shape[-1])
    shape = [*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2]]
    return emit(op, run, shape, a, b, *options)


@rule("scaled_dot_product_attention")
def _attention(
    op: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    dropout: float,
    causal: bool,
    **options: Any,
) -> Any:
    require(min(q.dim(), k.dim(), v.dim()) >= 2)
    require(q.shape[-1] == k.shape[-1] and k.shape[-2] == v.shape[-2])
    if options.get("enable_gqa") and q.shape[-3] != k.shape[-3]:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    stack = broadcast(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    if mask is not None:
        scores = [*stack, q.shape[-2], k.shape[-2]]
        require(len(broadcast(scores, mask.shape)) == len(scores))
        require(all(n == 1 or n == m for n, m in zip(mask.shape[::-1], scores[::-1], strict=False)))
    shape = [*stack, q.shape[-2], v.shape[-1]]
    one, scale = F.scaled_dot_product_attention, options.get("scale")
    return emit(one, _attend, shape, q, k, v, mask, dropout, causal, scale=scale)


def _attend(
    op: Any,
    out: Shapes,
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    dropout: float,
    causal: bool,
    scale: Any,
) -> Jagged:
    q, k, v = (per_call(x, out.count) for x in (q, k, v))
    if -1 in q.shapes.varying:
        raise Unsupported("has heads of different widths")
    keys = k.shapes.sizes[-2]
    mask = padded_for(per_call(mask, out.count), out) if mask is not None else None
    if type(keys) is Axis and not (causal and keys is q.shapes.sizes[-2]):
        real = with_rank(out.with_sizes([keys]).mask([-1]), out.rank)
        if causal:
            mask, causal = real.new_ones(out.longest[-2], keys.longest).tril(), False
        if mask is None or mask.dtype == torch.bool:
            mask = real if mask is None else mask & real
        else:
            mask = torch.where(real, mask, -math.inf)
    stack = out.count, *out.longest[:-2]

    def heads(x: Tensor) -> Tensor:
        """The fast kernels take four dimensions."""
        x = x.expand(*stack, -1, -1)
        return x.reshape(out.count, math.prod(stack[1:]), *x.shape[-2:])

    if mask is not None:
        alike = math.prod(mask.shape[1:-2]) == 1
        mask = mask.reshape(out.count, 1, *mask.shape[-2:]) if alike else heads(mask)
    found = op(*[heads(padded_for(x, out)) for x in (q, k, v)], mask, dropout, causal, scale=scale)
    return Jagged(out, padded=found.reshape(out.count, *out.longest))
