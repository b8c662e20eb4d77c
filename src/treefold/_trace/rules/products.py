"""Matrix products. A varying axis that is summed over is padded with zeros."""

import string
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Shapes
from treefold._run.products import any_linear
from treefold._trace.graph import is_shared, require
from treefold._trace.nodes import per_call
from treefold._trace.rules.address import padded_for, rows_for
from treefold._trace.rules.padding import for_finite, with_padding
from treefold._trace.rules.shapes import SymSize, broadcast, from_end, require_equal
from treefold._trace.rules.table import Aten, Operand, Single, base_name, emit_one, rule
from treefold._trace.rules.views import reshaped


@rule("linear")
def _linear(op: Aten, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    def run(op: Single, out: Shapes, x: Jagged, weight: Tensor, bias: Tensor | None) -> Jagged:
        return Jagged(out, any_linear(x.rows.contiguous(), weight, bias))

    if not is_shared(weight, bias) or weight.dim() != 2 or (bias is not None and bias.dim() > 1):
        return x @ weight.t() if bias is None else x @ weight.t() + bias
    require(x.dim() and x.shape[-1] == weight.shape[1])
    return emit_one(F.linear, run, [*x.shape[:-1], weight.shape[0]], x, weight, bias)


def _varying(x: Operand) -> tuple[int, ...]:
    return x.shapes.varying if type(x) is Jagged else ()


def run_product(op: Single, out: Shapes, a: Any, b: Any) -> Jagged:
    if type(b) is not Jagged and b.dim() == 2:
        return Jagged(out, any_linear(a.rows.contiguous(), b.t()))
    if type(a) is not Jagged and a.dim() == 2:
        return Jagged(out, (b.rows.mT @ a.mT).mT)
    if max([*_varying(a), *_varying(b)], default=-3) < -2:
        return Jagged(out, _product(rows_for(a, out), rows_for(b, out)))
    return with_padding(out, _product(padded_for(a, out, [-1]), padded_for(b, out, [-2])))


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b`. On a CPU, torch is several times slower with a column than with a row."""
    if b.shape[-1] != 1 or a.shape[-2] == 1 or not a.is_cpu:
        return a @ b
    if a.requires_grad and a.dtype in (torch.float32, torch.float64):
        return (a * b.mT).sum(-1, keepdim=True)
    return (b.mT @ a.mT).mT


@rule("matmul mm bmm mv dot")
def _matmul(op: Aten, a: Tensor, b: Tensor) -> Tensor:
    require(a.dim() and b.dim())
    if base_name(op) == "bmm":
        require(a.shape[0] == b.shape[0])
    left, right = a if a.dim() > 1 else a[None], b if b.dim() > 1 else b[:, None]
    require(left.shape[-1] == right.shape[-2])
    stack = broadcast(left.shape[:-2], right.shape[:-2])
    shape = [*stack, left.shape[-2], right.shape[-1]]
    result = emit_one(torch.matmul, run_product, shape, left, right)
    if a.dim() > 1 and b.dim() > 1:
        return result
    return reshaped(result, [*stack, *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ())])


@rule("addmm baddbmm addmv")
def _add_product(
    op: Aten, x: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    product = a @ b if alpha == 1 else a @ b * alpha
    require_equal(broadcast(product.shape, x.shape), product.shape)
    return product.add(x, alpha=beta) if beta else product


@rule("bilinear")
@for_finite
def _bilinear(op: Aten, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    halves = F.linear(b, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    result: Tensor = (halves * a.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


@rule("tensordot")
def _tensordot(op: Aten, a: Tensor, b: Tensor, own: list[int], other: list[int]) -> Tensor:
    left, right = list(range(a.dim())), list(range(a.dim(), a.dim() + b.dim()))
    for i, j in zip(own, other, strict=True):
        right[j] = left[i]
    terms = ["".join(string.ascii_letters[i] for i in x) for x in (left, right)]
    kept = "".join(x for x in "".join(terms) if "".join(terms).count(x) == 1)
    return torch.einsum(f"{terms[0]},{terms[1]}->{kept}", a, b)


@rule("einsum")
def _einsum(op: Aten, equation: str, tensors: list[Tensor], **_: object) -> object:
    batch, *spare = [x for x in string.ascii_letters if x not in equation]
    terms, result = _spelled_out(equation.replace(" ", ""), tensors, "".join(spare))
    sizes: dict[str, SymSize] = {}
    for term, x in zip(terms, tensors, strict=True):
        require(len(term) == x.dim())
        for letter, size in zip(term, x.shape, strict=True):
            (sizes[letter],) = broadcast([sizes.get(letter, 1)], [size])

    def one(tensors: list[Tensor]) -> Tensor:
        return torch.einsum(f"{','.join(terms)}->{result}", *tensors).clone()

    def run(op: Single, out: Shapes, tensors: list[Operand]) -> Jagged:
        pairs = list(zip(terms, tensors, strict=True))
        kept = [result[dim] for dim in out.varying]
        packed = all([t[d] for d in _varying(x)] == kept for t, x in pairs if type(x) is Jagged)
        operands = [
            x if type(x) is not Jagged else x.rows if packed else x.padded(_varying(x))
            for x in tensors
        ]
        inputs = ",".join(batch * (type(x) is Jagged) + term for term, x in pairs)
        found = torch.einsum(f"{inputs}->{batch}{result}", *operands)
        return Jagged(out, found) if packed else with_padding(out, found)

    for term, x in zip(terms, tensors, strict=True):  # a sum over padding would count a broadcast
        axes = zip(term, x.shape, strict=True)
        if not all(n == sizes[letter] for letter, n in axes if letter not in result):
            return NotImplemented
    return emit_one(one, run, [sizes[letter] for letter in result], tensors)


def _spelled_out(equation: str, tensors: list[Tensor], spare: str) -> tuple[list[str], str]:
    """Return an equation's terms and result, with spare letters in place of each ellipsis."""
    inputs, arrow, result = equation.partition("->")
    terms = inputs.split(",")
    hidden = [(t, x.dim() - len(t.replace("...", ""))) for t, x in zip(terms, tensors, strict=True)]
    letters = spare[: max(n if "..." in t else 0 for t, n in hidden)]
    if not arrow:
        result = "..." + "".join(sorted(x for x in inputs if x.isalpha() and inputs.count(x) == 1))
    spelled = [t.replace("...", letters[len(letters) - n :]) for t, n in hidden]
    return spelled, result.replace("...", letters)


@rule("cdist")
def _cdist(op: Aten, a: Tensor, b: Tensor, *options: object) -> Tensor:
    def run(op: Single, out: Shapes, a: Operand, b: Operand, *options: object) -> Jagged:
        padded = [padded_for(per_call(x, out.count), out, [-1]) for x in (a, b)]
        return with_padding(out, op(*padded, *options))

    require(a.dim() > 1 and b.dim() > 1 and a.shape[-1] == b.shape[-1])
    shape = [*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2]]
    return emit_one(op, run, shape, a, b, *options)


@rule("linalg_cross cross")
def _cross(op: Aten, a: Tensor, b: Tensor, dim: int | None = -1) -> object:
    def run(op: Single, out: Shapes, a: Operand, b: Operand, dim: int) -> Jagged:
        rows = [rows_for(per_call(x, out.count), out) for x in (a, b)]
        return Jagged(out, op(rows[0], rows[1], dim))

    if dim is None:  # the first of size 3
        dim = next(d for d, size in enumerate(a.shape) if size == 3)
    dim = from_end(dim, a.dim())
    require(a.dim() == b.dim() and a.shape[dim] == 3 and b.shape[dim] == 3)
    return emit_one(torch.cross, run, broadcast(a.shape, b.shape), a, b, dim)


@rule("linalg_vecdot vdot")
def _vector_product(op: Aten, a: Tensor, b: Tensor, *, dim: int = -1) -> Tensor:
    if base_name(op) == "vdot":
        require_equal(a.shape, b.shape)
    return ((a.conj_physical() if a.is_complex() else a) * b).sum(dim, dtype=a.dtype)


@rule("kron")
def _kronecker(op: Aten, a: Tensor, b: Tensor) -> Tensor:
    rank = max(a.dim(), b.dim())
    left, right = ([1] * (rank - x.dim()) + list(x.shape) for x in (a, b))
    product = a.reshape([k for n in left for k in (n, 1)]) * b.reshape(
        [k for n in right for k in (1, n)]
    )
    return product.reshape([m * n for m, n in zip(left, right, strict=True)]).clone()
