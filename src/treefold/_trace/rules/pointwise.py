"""Operators that work number by number, with broadcasting."""

from collections.abc import Callable, Collection, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from treefold._device.transfers import HOST
from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Shapes
from treefold._torch.facts import facts
from treefold._torch.symbols import SYMBOLIC, hint, pinned
from treefold._trace.graph import current_graph, emit, is_shared, require, with_put
from treefold._trace.nodes import per_call
from treefold._trace.rules.address import padded_for, rows_for
from treefold._trace.rules.padding import cleared, is_finite
from treefold._trace.rules.shapes import Scalar, broadcast
from treefold._trace.rules.table import RULES, Aten, Operand, Single, base_name, emit_one, rule

_TRACED = (Tensor, *SYMBOLIC)
# These keep finite padding finite, in values and derivatives, so they can stay in the padded form.
_KEEP_FINITE = """add sub rsub mul div sigmoid where masked_fill eq ne lt le gt ge logical_not
logical_and logical_or bitwise_not bitwise_and bitwise_or"""
_KEEP_ZERO = {"clone", "detach", "_to_copy", "dropout", "neg", "abs", "relu", "leaky_relu"}
_KEEP_ZERO |= {"gelu", "tanh"}
_PADDED = _KEEP_ZERO.union(_KEEP_FINITE.split())
# Torch does not tag all of these as pointwise. Those that it tags get `RULE` from the dispatcher.
_UNTAGGED = """floor_divide rsub gelu softplus hardswish hardsigmoid hardtanh hardshrink softshrink
threshold leaky_relu elu celu mish silu log_sigmoid _prelu_kernel isclose complex polar
heaviside masked_fill where bernoulli poisson zeros_like ones_like empty_like rand_like randn_like
randint_like _to_copy clone"""
# These overwrite a tensor without reading it.
FILLS = {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "exponential_", "random_"}
FILLS |= {"geometric_", "cauchy_", "log_normal_"}


@rule(_UNTAGGED, symbolic="self other exponent min max value")
def pointwise(op: Aten, *args: Any, **kwargs: object) -> Any:
    name, is_arithmetic = base_name(op), facts(op.overloadpacket).arithmetic
    if name == "where" and len(args) == 1:
        return NotImplemented
    # A condition takes no part in the dtype.
    condition = {"where": 0, "masked_fill": 1}.get(name)
    places = [i for i, x in enumerate(args) if isinstance(x, _TRACED) and i != condition]
    operands = [args[i] for i in places]
    if any(isinstance(x, SYMBOLIC) or not x.dim() for x in operands) and name != "_to_copy":
        dtype = operands[0].dtype if name == "masked_fill" else _common_dtype(operands)
        if is_symbolic := any(isinstance(x, SYMBOLIC) for x in operands):
            if name in ("mul", "div") and dtype in (torch.float16, torch.bfloat16):
                # Torch does not round such a factor to the tensor's precision.
                wide = [x.float() if isinstance(x, Tensor) else x for x in args]
                return pointwise(op, *wide, **kwargs).to(dtype)
            if name == "pow" and isinstance(args[1], SYMBOLIC) and not dtype.is_floating_point:
                require(args[1] >= 0)  # torch raises for a number, but not for a tensor
        args = tuple([_as(x, dtype) if i in places else x for i, x in enumerate(args)])
        op = _overload_for(op, args, kwargs) if is_symbolic else op
    if name == "masked_fill" and not isinstance(args[2], int | float) and not is_shared(args[2]):
        return torch.where(args[1], args[2], args[0])
    shape = broadcast(*[x.shape for x in args if isinstance(x, Tensor)])
    if "memory_format" in kwargs:  # the rows have another rank
        kwargs["memory_format"] = torch.contiguous_format
    run = partial(_maybe_padded, name, is_arithmetic) if name in _PADDED else on_rows
    return emit(op, run, shape, *args, **kwargs)


RULE = RULES["where"]


def _overload_for(op: Aten, args: Sequence[object], kwargs: Collection[str]) -> Any:
    """Return the overload that takes tensors where `args` has them, or else leave that to torch.

    Torch would search at every call, and print the tensors for each overload that does not fit.
    """
    packet = op.overloadpacket
    for found in [getattr(packet, name) for name in packet.overloads()]:
        schema = found._schema
        types = [str(x.type) for x in schema.arguments if not x.kwarg_only]
        fits = len(types) == len(args) and all(
            x is None or isinstance(x, Tensor) == ("Tensor" in type)
            for x, type in zip(args, types, strict=True)
        )
        if fits and not schema.is_mutable and {x.name for x in schema.arguments} >= {*kwargs}:
            return found
    return packet


def _common_dtype(operands: list[Tensor | Scalar]) -> torch.dtype:
    """Return torch's promoted dtype. A 0-d tensor has a low priority, but loses it in a batch."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    default = {bool: torch.bool, int: torch.int64, float: torch.get_default_dtype()}
    tiers = [
        [x.dtype for x in tensors if x.dim()],
        [x.dtype for x in tensors if not x.dim()],
        [default[type(hint(x))] for x in operands if not isinstance(x, Tensor)],
    ]
    found = [reduce(torch.promote_types, tier) for tier in tiers if tier]
    return reduce(lambda x, y: x if torch.can_cast(y, x) else torch.promote_types(x, y), found)


def _as(x: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(x, Tensor):
        return x if x.dtype == dtype else x.to(dtype)
    return torch.scalar_tensor(x, dtype=dtype, device=current_graph().device)


def on_rows(op: Callable[..., Any], out: Shapes, *args: Any, **kwargs: object) -> object:
    if Jagged not in map(type, args):  # it is random
        args = per_call(args[0], out.count), *args[1:]
    result = op(*[rows_for(x, out) for x in args], **kwargs)
    return Jagged(out, result) if isinstance(result, Tensor) else [Jagged(out, x) for x in result]


def _maybe_padded(
    name: str, is_arithmetic: bool, op: Single, out: Shapes, *args: Any, **kwargs: object
) -> object:
    """Run an operator of `_PADDED` in the form, packed or padded, that its operands have."""
    if name == "dropout" and out.device == HOST:  # whose draws then follow from the sizes alone
        return Jagged(out, op(per_call(args[0], out.count).rows.contiguous(), *args[1:]))
    if not out.varying:
        return on_rows(op, out, *args, **kwargs)
    packed = [x.is_packed and x.shapes.varying == out.varying for x in args if type(x) is Jagged]
    if (all if len(out.varying) > 1 else any)(packed):
        return on_rows(op, out, *args, **kwargs)
    if torch.float16 in [kwargs.get("dtype"), *[getattr(x, "dtype", None) for x in args]]:
        return on_rows(op, out, *args, **kwargs)  # its padding would soon overflow
    operands = [
        padded_for(x, out, out.varying, 1) if (name, i) == ("div", 1) else padded_for(x, out)
        for i, x in enumerate(args)
    ]
    own = [set(x.clean) if type(x) is Jagged else set() for x in args]
    clean = own[0] if name in _KEEP_ZERO or name == "div" else set()
    if name in ("add", "sub", "mul"):
        clean = own[0] | own[1] if name == "mul" else own[0] & own[1]
    result = op(*operands, **kwargs)
    if name in ("where", "masked_fill"):
        if not (type(args[2]) in (int, float) and abs(args[2]) < 1e3) or _spills(args[:2], out):
            return cleared(out, result)  # a mask may be true in the padding, and put infinity there
    elif is_arithmetic and _spills(args, out, is_divisor=name == "div"):
        if not result.is_cpu:
            return cleared(out, result)
        if not is_finite(result):
            return on_rows(op, out, *args, **kwargs)
    return Jagged(out, padded=result, clean=clean)


def _spills(args: Sequence[object], out: Shapes, is_divisor: bool = False) -> bool:
    """Tell whether broadcasting may put NaN or infinity into the result's padding."""

    def spills(x: object) -> bool:
        if isinstance(x, Jagged):
            return x.shapes.varying != out.varying and x.dtype is not torch.bool
        if isinstance(x, float | int):
            return not abs(x) < 1e30 or (is_divisor and x == 0)
        return isinstance(x, Tensor) and x.dtype is not torch.bool

    return any(map(spills, args))


@rule("view_as_complex view_as_real")
def _complex_view(op: Aten, x: Tensor) -> Tensor:
    def run(op: Single, out: Shapes, x: Jagged) -> Jagged:
        return Jagged(out, op(x.rows.resolve_conj().clone(memory_format=torch.contiguous_format)))

    require(x.is_complex() or x.shape[-1] == 2)
    return emit_one(op, run, [*x.shape, 2] if x.is_complex() else x.shape[:-1], x)


@rule("detach")
def _detach(op: Aten, x: Tensor) -> Tensor:
    return emit_one(Tensor.detach, partial(_maybe_padded, "detach", False), x.shape, x)


@rule("alias")
def _alias(op: Aten, x: Tensor) -> object:
    view = emit_one(op, lambda op, out, x: x, x.shape, x)
    return with_put(view, lambda _, new: new)


@rule("lift_fresh lift_fresh_copy")
def _constant(op: Aten, x: Tensor) -> Tensor:
    return x.clone()


@rule("dropout")
def _dropout(op: Aten, x: Tensor, p: float, train: bool) -> object:
    return pointwise(op, x, p, train) if train and p else x


def dropout_factors(dtype: torch.dtype, p: float, train: bool, op: Single, out: Shapes) -> Jagged:
    """Draw the numbers that a node of `dropout` on the host would multiply by."""
    return Jagged(out, op(torch.ones(out.total, *out.row, dtype=dtype, device=HOST), p, train))


@rule("full_like fill", symbolic="fill_value value")
def _full_like(op: Aten, x: Tensor, value: Tensor | Scalar, **kwargs: Any) -> object:
    if isinstance(value, _TRACED):
        return _as(value, kwargs.get("dtype") or x.dtype).expand(x.shape).clone()
    return pointwise(op, x, value, **kwargs)


@rule("normal")
def _normal(
    op: Aten, mean: Tensor | float, std: Tensor | float, *size: object, **kwargs: object
) -> object:
    if size or kwargs:
        return NotImplemented
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    noise = tensors[0].new_empty(broadcast(*[x.shape for x in tensors])).normal_()
    return (noise * std + mean).detach()


def filled(op: Aten, x: Tensor, *args: object, **kwargs: object) -> Any:
    """Return the value that an operator of `FILLS` would leave in `x`."""
    name = base_name(op)
    if name == "copy_" or (name == "fill_" and isinstance(args[0], _TRACED)):
        return _as(args[0], x.dtype).expand(x.shape).clone()

    def fill(x: Tensor, *args: object, **kwargs: object) -> object:
        return op(x.clone(memory_format=torch.contiguous_format), *args, **kwargs)

    def run(op: Single, out: Shapes, x: Operand, *args: object, **kwargs: object) -> object:
        return on_rows(op, out, per_call(x, out.count), *args, **kwargs)

    return emit_one(fill, run, x.shape, x, *map(pinned, args), **kwargs)


def with_gradient_of(old: Tensor, new: Tensor) -> Tensor:
    """Return `new` in the place of `old` in autograd's graph, as a write under `no_grad` does."""

    def overwrite(old: Tensor, new: Tensor) -> Tensor:
        if not old.requires_grad:
            return new
        result: Tensor = torch.broadcast_tensors(old, new)[0].clone()
        result.detach().copy_(new)
        return result

    with torch.enable_grad():
        return emit_one(overwrite, on_rows, old.shape, old, new)
