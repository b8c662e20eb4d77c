"""The matrix products of linear layers, by the faster of torch's two CPU libraries.

Torch multiplies with MKL, which uses AVX-512 only on Intel processors. On AMD's, oneDNN is twice
as fast. It has no derivative, so it serves only where autograd is not looking, as inside a
`Function`.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from treefold._ir.signature import Batch
from treefold._torch.internals import (
    Function,
    function_modes,
    is_batched_by_vmap,
    is_plain_eager,
    onednn_linear,
)
from treefold._tuning import counts, thresholds

Result = TypeVar("Result")
_FEW_ROWS, _MANY_COLUMNS = range(6, 49), 768
# This many rows make an efficient product by themselves, so holding more would only cost memory.
FULL_PRODUCT = 512


class ForSpeed(TorchFunctionMode):
    """A mode that only makes some torch calls faster, so that compiled code may pass it by."""


class Defers(ForSpeed):
    """A mode that makes one product for the weight's gradient of many small calls of `F.linear`."""


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear`, by oneDNN where that is faster. The result may be a view."""
    suits = thresholds.prefers_onednn and _suits_onednn(x, weight)
    if not suits or (bias is not None and bias.dtype != x.dtype):
        return F.linear(x, weight, bias)
    counts.onednn_products += 1
    rows = x.shape[0]
    if extra := -rows % _grain(rows):
        x = torch.cat([x, x[:extra]])
    if rows in _FEW_ROWS and weight.is_contiguous() and len(weight) >= _MANY_COLUMNS:
        # oneDNN rearranges its second operand, which for a few rows takes as long as the product.
        y = onednn_linear(weight, x, None).t()[:rows]
        return y.contiguous() if bias is None else torch.add(y, bias, out=x.new_empty(y.shape))
    return onednn_linear(x, weight, bias if bias is None else bias.contiguous())[:rows]


def product(x: Tensor, weight: Tensor) -> Tensor:
    """Compute `x @ weight`, by oneDNN where that is faster."""
    return linear(x, weight.t()) if thresholds.prefers_onednn else x.matmul(weight)


def weight_gradient(x: Tensor, gradient: Tensor, total: Tensor | None = None) -> Tensor:
    """Compute `gradient.T @ x`, and add it into `total` if there is one."""
    if not thresholds.prefers_onednn:
        return gradient.t() @ x if total is None else total.addmm_(gradient.t(), x)
    if total is not None:
        return total.add_(weight_gradient(x, gradient))
    if x.shape[1] < gradient.shape[1]:  # oneDNN copies its first operand
        return weight_gradient(gradient, x).t()
    rows = len(x) - len(x) % _grain(len(x))
    left, right = gradient[:rows].t(), x[:rows].t()
    if not _suits_onednn(left, right):
        return gradient.t() @ x
    counts.onednn_products += 1
    return onednn_linear(left, right, None).addmm_(gradient[rows:].t(), x[rows:])


def any_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` of a contiguous tensor of any rank, with gradients or without."""
    work = x.numel() * weight.shape[0] if thresholds.prefers_onednn and x.is_cpu else 0
    may_pay = work and work >= thresholds.onednn_multiplications and _are_ordinary(x, weight, bias)
    if not (may_pay and is_plain_eager()):
        return F.linear(x, weight, bias)
    may_be_deferred = torch.is_grad_enabled() and x.shape[:-1].numel() < FULL_PRODUCT
    if may_be_deferred and any(isinstance(mode, Defers) for mode in function_modes()):
        return F.linear(x, weight, bias)
    run = _Linear.apply if torch.is_grad_enabled() else linear
    return run(x.flatten(0, -2), weight, bias).view(*x.shape[:-1], weight.shape[0])


class _Linear(Function):
    """Gives `linear` a derivative, whose products may go to oneDNN as well."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        by_x, by_weight, _ = ctx.needs_input_grad
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if by_weight else None, weight if by_x else None)
        return linear(
            x, weight, bias
        ).detach()  # autograd forbids writes to a view that is made here

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None
        (x, weight), (by_x, by_weight, by_bias) = ctx.saved_tensors, ctx.needs_input_grad
        if torch.is_grad_enabled() or not is_plain_eager() or is_batched_by_vmap(gradient):
            of_x = gradient @ weight if by_x else None
            of_weight = gradient.t() @ x if by_weight else None
        else:
            of_x = product(gradient := gradient.contiguous(), weight) if by_x else None
            of_weight = weight_gradient(x, gradient) if by_weight else None
        return of_x, of_weight, gradient.sum(0) if by_bias else None


def with_faster_products(run: Callable[[Batch], Result]) -> Callable[[Batch], Result]:
    """Send the linear layers of steps without gradients through `linear`, where that may pay."""

    def watched(batch: Batch) -> Result:
        with _FasterProducts() if batch.rows >= thresholds.onednn_rows else nullcontext():
            return run(batch)

    return watched if thresholds.prefers_onednn else run


class _FasterProducts(ForSpeed):
    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if func is F.linear and not kwargs and _are_ordinary(*args) and is_plain_eager():
            return linear(*args)
        return func(*args, **kwargs or {})


def _are_ordinary(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    tensors = (x, weight) if bias is None else (x, weight, bias)
    return (
        all(type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided for t in tensors)
        and not x.is_nested
        and weight.dim() == 2
        and (bias is None or bias.shape == weight.shape[:1])
    )


def _grain(rows: int) -> int:
    """Return the multiple to round rows to, since oneDNN compiles a kernel for each new shape."""
    return 1 << max(rows.bit_length() - 4, 0)


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        x.dim() == 2
        and (shape := x.shape)[0] * weight.numel() >= thresholds.onednn_multiplications
        and min(shape) >= thresholds.onednn_side
        and shape[1] == weight.shape[1]
        and x.dtype == weight.dtype == torch.float32
        and x.is_cpu
        and weight.is_cpu
        and (weight.is_contiguous() or weight.t().is_contiguous())
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_grad_enabled()
    )
