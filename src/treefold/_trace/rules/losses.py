"""Losses: each is found for every element, and then reduced within each call."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from treefold._device.asserts import require_in_range
from treefold._device.transfers import numbers_of
from treefold._ragged.arrays import Ints, ints
from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Shapes, Size, on_device, values_of
from treefold._trace.graph import require, require_indices
from treefold._trace.nodes import Unsupported, per_call
from treefold._trace.rules.pointwise import on_rows
from treefold._trace.rules.shapes import broadcast, require_equal
from treefold._trace.rules.table import Aten, Operand, Single, emit_one, rule

_NONE, _MEAN, _SUM = range(3)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


@rule("mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss")
@rule("binary_cross_entropy binary_cross_entropy_with_logits")
def _elementwise(op: Aten, *args: Any) -> Tensor:
    place = [x.name for x in op._schema.arguments].index("reduction")
    shape = broadcast(*[x.shape for x in args if isinstance(x, Tensor)])
    operands = [x.expand(shape) if isinstance(x, Tensor) else x for x in args]
    places = [i for i, x in enumerate(args) if isinstance(x, Tensor)]

    def one(*args: Any) -> object:
        tensors = iter(torch.broadcast_tensors(*[args[i] for i in places]))
        return op(*[next(tensors) if i in places else x for i, x in enumerate(args)])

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
    require_indices(target, classes, ignored)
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


@rule("ctc_loss")
def _ctc(
    op: Aten,
    scores: Tensor,
    targets: Tensor,
    frames: Tensor | list[int],
    labels: Tensor | list[int],
    *options: int,
) -> Tensor:
    """Join the calls' sequences into one batch, since torch's kernel takes each one's lengths."""
    require(scores.dim() in (2, 3) and all(size > 0 for size in scores.shape))
    sequences = scores.shape[1] if scores.dim() == 3 else 1
    for lengths in frames, labels:
        require((lengths.numel() if isinstance(lengths, Tensor) else len(lengths)) == sequences)
    require(targets.dim() == 1 or targets.shape[0] == sequences)
    shape = scores.shape[1:-1] if options[1] == _NONE else []
    return emit_one(op, _ctc_together, shape, scores, targets, frames, labels, *options)


def _ctc_together(
    op: Single,
    out: Shapes,
    scores: Operand,
    targets: Operand,
    frames: Operand | list[int],
    labels: Operand | list[int],
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> Jagged:
    scores, targets = per_call(scores, out.count), per_call(targets, out.count)
    time, *others = scores.shapes.sizes
    if not all(isinstance(size, int) for size in others):
        raise Unsupported("has a number of classes or of sequences that varies")
    classes = scores.shapes.longest[-1]
    spans, counts = _lengths(frames, out.count), _lengths(labels, out.count)
    # Torch checks lengths only against the padded sizes, and labels not at all.
    is_joined, room = targets.shapes.rank == 1, values_of(targets.shapes.sizes[-1])
    fits = counts.sum(1) == room if is_joined else counts.max(1) <= room
    if min(spans.min(), counts.min()) < 0 or not (fits & (spans.max(1) <= values_of(time))).all():
        raise Unsupported("has a length that does not fit")
    if is_joined:
        joined = targets.flat()
    else:
        used = np.arange(targets.shapes.longest[-1]) < counts[..., None]
        joined = targets.padded().take(on_device(np.flatnonzero(used), out.device))
    if ((joined < 0) | (joined >= classes)).any():
        raise Unsupported("has a label that is out of range")
    batch = scores.padded().transpose(0, 1).reshape(-1, counts.size, classes)
    lengths = spans.ravel().tolist(), counts.ravel().tolist()
    losses = torch.ctc_loss(batch, joined, *lengths, blank, _NONE, zero_infinity).view(counts.shape)
    if reduction == _MEAN:
        return Jagged(out, (losses / on_device(counts.clip(1), out.device)).mean(1))
    return Jagged(out, losses.sum(1) if reduction == _SUM else losses.view(out.count, *out.row))


def _lengths(lengths: Operand | list[int], count: int) -> Ints:
    """Return the lengths of all sequences on the host, with a row for each call."""
    if isinstance(lengths, list):
        return np.tile(ints(lengths), (count, 1))
    return ints(numbers_of(per_call(lengths, count).flat())).reshape(count, -1)
