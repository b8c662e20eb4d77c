"""Factorisations, inverses, determinants and linear systems of square matrices.

A smaller matrix is padded with the identity, and its right-hand side with zeros. The padded matrix
is block diagonal, so its factor, inverse or solution holds the call's own in the top left corner,
and its determinant is the call's own. Eigenvalues, singular values and QR take no such padding, so
those run by size.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Shapes
from treefold._trace.graph import emit_each, require
from treefold._trace.nodes import Unsupported, per_call
from treefold._trace.rules.by_size import by_size
from treefold._trace.rules.padding import cleared, require_finite
from treefold._trace.rules.shapes import SymSize, broadcast, dims_of, from_end
from treefold._trace.rules.table import Aten, Operand, Results, base_name, rule
from treefold._trace.vectorise import tensors_in

_OnMatrices = Callable[..., Results]  # takes a square matrix, and perhaps a right-hand side


@rule("cholesky linalg_cholesky linalg_cholesky_ex cholesky_inverse")
@rule("inverse linalg_inv linalg_inv_ex matrix_power linalg_matrix_power")
@rule("matrix_exp linalg_matrix_exp")
def _of_matrix(op: Aten, a: Tensor, *options: object, **named: object) -> object:
    _require_square(a)
    shapes = [a.shape, a.shape[:-2]][: len(op._schema.returns)]
    return _returned(emit_each(lambda a: op(a, *options, **named), _run, shapes, a))


@rule("det linalg_det logdet slogdet linalg_slogdet")
def _determinant(op: Aten, a: Tensor) -> object:
    def run(op: _OnMatrices, outs: list[Shapes], a: Jagged) -> list[Jagged]:
        results = _run(op, outs, a)
        # The derivative at a singular matrix is a special case, which depends on the size.
        if gives_value and -1 in a.shapes.varying and not results[0].rows.all():
            raise Unsupported("has a singular matrix")
        return results

    _require_square(a)
    gives_value = "log" not in base_name(op)
    return _returned(emit_each(op, run, [a.shape[:-2]] * len(op._schema.returns), a))


@rule("linalg_solve linalg_solve_ex")
def _solve(op: Aten, a: Tensor, b: Tensor, *, left: bool = True, **named: object) -> object:
    solve = partial(op, left=left, **named)
    is_vector = b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1])
    if is_vector and not left:
        return NotImplemented
    b = b.unsqueeze(-1) if is_vector else b
    # With one dimension fewer than `a`, some sizes would make torch take `b` for vectors.
    while b.dim() < a.dim():
        b = b.unsqueeze(0)
    x, *codes = tensors_in(_system(solve, a, b, left, len(op._schema.returns)))
    return _returned([x.squeeze(-1) if is_vector else x, *codes])


@rule("linalg_solve_triangular")
def _solve_triangular(
    op: Aten, a: Tensor, b: Tensor, *, left: bool = True, **named: object
) -> Results:
    return _system(partial(op, left=left, **named), a, b, left)


@rule("cholesky_solve")
def _cholesky_solve(op: Aten, b: Tensor, factor: Tensor, upper: bool) -> Results:
    return _system(lambda factor, b: op(b, factor, upper), factor, b, True)


def _system(solve: _OnMatrices, a: Tensor, b: Tensor, left: bool, results: int = 1) -> Results:
    """Add a node that solves `a @ x = b`, or `x @ a = b`. A second result is an error code."""
    dim = -2 if left else -1

    def run(solve: _OnMatrices, outs: list[Shapes], a: Operand, b: Operand) -> list[Jagged]:
        if isinstance(a, Jagged) or isinstance(b, Tensor) or a.dim() > 2 or results > 1:
            return _run(solve, outs, a, b)
        # The calls share the matrix, so it is factorised once, for all their right-hand sides.
        vectors = b.rows.movedim(dim, 0)
        sides = vectors.flatten(1)
        (x,) = _attempt(solve, a, sides if left else sides.T)
        return [Jagged(outs[0], (x if left else x.T).reshape(vectors.shape).movedim(0, dim))]

    _require_square(a)
    require(b.dim() > 1 and b.shape[dim] == a.shape[-1])
    shape = [*broadcast(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]]
    return _returned(emit_each(solve, run, [shape, a.shape[:-2]][:results], a, b))


def _by_matrix(
    op: Aten, a: Tensor, ends: Sequence[Sequence[SymSize]], *options: object, **named: object
) -> object:
    """Add a node that takes no padding. `ends` are the results' shapes for a single matrix."""

    def run(op: _OnMatrices, outs: list[Shapes], a: Jagged) -> list[Jagged]:
        return by_size(partial(_attempt, op), outs, 2, [a])

    if any(isinstance(x, Tensor) for x in (*options, *named.values())):
        return NotImplemented
    if ends[1:] and not a.is_cpu:  # there a batch has another algorithm, which picks other signs
        return NotImplemented
    shapes = [[*a.shape[:-2], *end] for end in ends]
    return _returned(emit_each(lambda a: op(a, *options, **named), run, shapes, a))


@rule("linalg_eigh linalg_eigvalsh linalg_eig linalg_eigvals")
def _eigenvalues(op: Aten, a: Tensor, *options: object) -> object:
    _require_square(a)
    return _by_matrix(op, a, [a.shape[-1:], a.shape[-2:]][: len(op._schema.returns)], *options)


@rule("linalg_svd linalg_svdvals svd")
def _singular_values(op: Aten, a: Tensor, *options: bool, **named: object) -> object:
    (m, n), name = a.shape[-2:], base_name(op)
    k = torch.sym_min(m, n)
    if name == "linalg_svdvals":
        return _by_matrix(op, a, [[k]], **named)
    is_full = options[0] if name == "linalg_svd" else not all(options)
    left, right = (m, n) if is_full else (k, k)
    last = [right, n] if name == "linalg_svd" else [n, right]
    return _by_matrix(op, a, [[m, left], [k], last], *options, **named)


@rule("linalg_qr")
def _qr(op: Aten, a: Tensor, mode: str) -> object:
    m, n = a.shape[-2:]
    k = m if mode == "complete" else torch.sym_min(m, n)
    return NotImplemented if mode == "r" else _by_matrix(op, a, [[m, k], [k, n]], mode)


@rule("linalg_pinv pinverse")
def _pseudoinverse(op: Aten, a: Tensor, *options: object, **named: object) -> object:
    return _by_matrix(op, a, [[a.shape[-1], a.shape[-2]]], *options, **named)


@rule("linalg_matrix_rank")
def _rank(op: Aten, a: Tensor, *options: object, **named: object) -> object:
    return _by_matrix(op, a, [[]], *options, **named)


@rule("linalg_matrix_norm")
def _matrix_norm(
    op: Aten, a: Tensor, order: float | str, dim: list[int], keepdim: bool, **named: object
) -> object:
    if order == "fro":
        return torch.linalg.vector_norm(a, 2, dim, keepdim, **named)
    if dims_of(a, dim) != [-2, -1]:
        return NotImplemented
    last = [from_end(d, a.dim()) for d in dim]
    return _by_matrix(op, a, [[1, 1] * keepdim], order, last, keepdim, **named)


def _require_square(a: Tensor) -> None:
    require(a.dim() > 1 and a.shape[-1] == a.shape[-2])


def _returned(results: Results) -> Results:
    """Return results as an operator does: one tensor as it is, and several in a tuple."""
    tensors = tensors_in(results)
    return tuple(tensors) if tensors[1:] else tensors[0]


def _run(op: _OnMatrices, outs: list[Shapes], *operands: Operand) -> list[Jagged]:
    """Run an operator once on all the calls' square matrices, and any right-hand sides."""
    a, *sides = own = [per_call(x, outs[0].count) for x in operands]
    forms = {(x.shapes.rank, x.shapes.varying) for x in own}
    if len(forms) == 1 and all(dim < -2 for dim in a.shapes.varying):
        return list(map(Jagged, outs, _attempt(op, *[x.rows for x in own])))
    identity = torch.eye(a.shapes.longest[-1], dtype=a.dtype, device=a.device)
    padded = [a.padded().where(a.shapes.mask(a.shapes.varying), identity)]
    padded += [b.padded(b.shapes.varying) for b in sides]
    rank = max(x.dim() for x in padded)
    results = _attempt(op, *[x.unflatten(0, (-1, *[1] * (rank - x.dim()))) for x in padded])
    require_finite(*padded, *results)
    if any(codes.dtype is torch.int32 and codes.any() for codes in results):
        raise Unsupported("cannot factorise a matrix")  # what torch leaves then depends on sizes
    results = [x.reshape(out.count, *out.longest) for out, x in zip(outs, results, strict=True)]
    return [
        cleared(out, x) if out.varying else Jagged(out, x)
        for out, x in zip(outs, results, strict=True)
    ]


def _attempt(op: _OnMatrices, *matrices: Tensor) -> Sequence[Tensor]:
    """Return an operator's results. If it fails, the call at fault must raise its own error."""
    try:
        return tensors_in(op(*matrices))
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        raise Unsupported("cannot factorise a matrix") from None
