"""Losses: each is found for every element, and then reduced within each call."""

from typing import Any

import torch
from torch import Tensor

from treefold._device.asserts import require_in_range
from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Shapes, Size
from treefold._trace.graph import require
from treefold._trace.rules.pointwise import on_rows
from treefold._trace.rules.shapes import broadcast, require_equal
from treefold._trace.rules.table import Aten, Operand, Single, emit_one, rule
from treefold._trace.trace import per_call

_NONE, _MEAN, _SUM = range(3)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


@rule("mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss")
@rule("binary_cross_entropy binary_cross_entropy_with_logits")
def _elementwise(op: Aten, *args: Any) -> Tensor:
    place = [x.name for x in op._schema.arguments].index("reduction")
    shape = broadcast(*[x.shape for x in args if isinstance(x, Tensor)])
    operands = [x.expand(shape) if isinstance(x, Tensor) else x for x in args]

    def one(*args: object) -> object:
        tensors = iter(torch.broadcast_tensors(*[x for x in args if isinstance(x, Tensor)]))
        return op(*[next(tensors) if isinstance(x, Tensor) else x for x in args])

    operands[place] = _NONE
    return _reduced(emit_one(one, on_rows, shape, *operands), args[place])


@rule("cross_entropy_loss")
def _cross_entropy(op: Aten, x: Tensor, target: Tensor, *options: Any) -> Tensor:
    weight, reduction, ignored, smoothing = options
    require(x.dim())
    dim = min(x.dim() - 1, 1)
    scores, classes = x.log_softmax(dim), x.shape[dim]
    if not (target.is_floating_point() or smoothing):
        return _likelihood(op, scores, target, weight, reduction, ignored)
    weighted = scores if weight is None else scores * weight.view(-1, *[1] * (x.dim() - dim - 1))
    if target.is_floating_point():
        require_equal(x.shape, target.shape)
        target = target * (1 - smoothing) + smoothing / classes if smoothing else target
        return _reduced(-(weighted * target).sum(dim), reduction)
    losses, counted = _picked(scores, target, weight, ignored)
    spread = -weighted.sum(dim).masked_fill(target == ignored, 0)
    return _weighed(losses * (1 - smoothing) + spread * (smoothing / classes), counted, reduction)


@rule("nll_loss_nd nll_loss")
def _likelihood(
    op: Aten, scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> Tensor:
    return _weighed(*_picked(scores, target, weight, ignored), reduction)


def _picked(scores: Tensor, target: Tensor, weight: Any, ignored: int) -> tuple[Tensor, Tensor]:
    """Return each element's negative log likelihood, and the weight that it has in a mean."""
    require(scores.dim())
    dim, shape = min(scores.dim() - 1, 1), list(scores.shape)
    classes = shape.pop(dim)
    if not shape and target.dim():
        target = target.view(())
    require_equal(target.shape, shape)
    if not target.is_cpu:
        target = emit_one(require_in_range, _checked, shape, target, 0, classes, ignored)
    skipped = target == ignored
    target = target.long().masked_fill(skipped, 0)
    losses = -scores.gather(dim, target.unsqueeze(dim)).squeeze(dim).masked_fill(skipped, 0)
    if weight is None:
        return losses, ~skipped
    require_equal(weight.shape, [classes])
    counted = torch.ops.aten.index(weight, [target]).masked_fill(skipped, 0)
    return losses * counted, counted


def _checked(op: Single, out: Shapes, x: Operand, low: int, classes: Size, ignored: int) -> Jagged:
    """Run `require_in_range` once for all the calls, against the largest number of classes."""
    own = per_call(x, out.count)
    op(own.tensor, low, getattr(classes, "longest", classes), ignored)
    return own


def _weighed(losses: Tensor, counted: Tensor, reduction: int) -> Tensor:
    return losses.sum() / counted.sum() if reduction == _MEAN else _reduced(losses, reduction)
