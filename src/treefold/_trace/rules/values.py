"""Operators whose results have a size that depends on values.

Each reads that size as a new symbol, which a trace's prelude computes for all calls at once. Its
node is then told the size, like that of any other operator.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from treefold._device.transfers import nonzero
from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Shapes
from treefold._trace.graph import current_graph, require
from treefold._trace.nodes import per_call
from treefold._trace.rules.shapes import SymSize, broadcast, from_end
from treefold._trace.rules.table import Aten, Operand, Single, base_name, emit_one, rule


def _size_from(x: Tensor) -> SymSize:
    size: SymSize = current_graph().read(x, is_size=True)  # type: ignore[assignment]
    return size


def _is_for_torch_call() -> bool:
    """Tell whether one torch call is being traced, for which the recorder has its own way."""
    return current_graph().is_torch_call


@rule("_local_scalar_dense")
def _number(op: Aten, x: Tensor) -> object:
    symbol = current_graph().read(x)
    return symbol != 0 if x.dtype is torch.bool else symbol


@rule("nonzero")
def _nonzero(op: Aten, x: Tensor) -> object:
    def run(op: Single, out: Shapes, mask: Operand, _: object) -> Jagged:
        mask, total = per_call(mask, out.count), int(out.matrix()[:, 0].sum())
        if mask.shapes.rank == 1 and mask.shapes.varying:
            rows = op(mask.rows.flatten(), total).flatten()
            return Jagged.from_flat(out, mask.shapes.packing.positions[0].index_select(0, rows))
        return Jagged.from_flat(out, op(mask.padded(mask.shapes.varying), total)[:, 1:])

    if _is_for_torch_call() or not x.dim():
        return NotImplemented
    mask = x if x.dtype is torch.bool else x != 0
    count = _size_from(mask.sum())
    return emit_one(nonzero, run, [count, x.dim()], mask, count)


@rule("masked_select")
def _masked_select(op: Aten, x: Tensor, mask: Tensor) -> object:
    if _is_for_torch_call():
        return NotImplemented
    shape = broadcast(x.shape, mask.shape)
    return torch.ops.aten.index(x.expand(shape).reshape(-1), [mask.expand(shape).reshape(-1)])


@rule("repeat_interleave", symbolic="repeats")
def _repeat_interleave(op: Aten, *args: Tensor, output_size: SymSize | None = None) -> object:
    """Find which item each copy is of. Torch's other overloads then select by that."""

    def one(counts: Tensor, total: int) -> Tensor:
        return torch.repeat_interleave(counts, output_size=total)

    def run(op: Single, out: Shapes, counts: Operand, _: object) -> Jagged:
        counts = per_call(counts, out.count)
        places = counts.shapes.position(-1).expand_as(counts.rows).flatten().to(counts.dtype)
        chosen = op(counts.flat(), int(out.matrix().sum()))
        return Jagged.from_flat(out, places.index_select(0, chosen))

    if _is_for_torch_call() or len(args) > 1:
        return NotImplemented
    (counts,) = args
    require(counts.dim() == 1 and _size_from((counts < 0).sum()) == 0)
    total = _size_from(counts.sum())
    require(output_size is None or output_size == total)
    return emit_one(one, run, [total], counts, total)


@rule("bincount", symbolic="minlength")
def _bincount(op: Aten, x: Tensor, weights: Tensor | None, minlength: SymSize) -> object:
    if _is_for_torch_call() or (weights is not None and not weights.is_floating_point()):
        return NotImplemented
    require(x.dim() == 1 and minlength >= 0 and (weights is None or weights.shape == x.shape))
    if x.shape[0] == 0:
        return x.new_zeros(minlength, dtype=torch.int64)
    size = torch.sym_max(_size_from(x.max() + 1), minlength)
    added = torch.ones_like(x, dtype=torch.int64) if weights is None else weights.detach()
    added = added.double() if added.dtype.itemsize < 4 else added
    return added.new_zeros(size).index_add(0, x.long(), added)


@rule("_unique2 unique_consecutive")
def _unique(op: Aten, x: Tensor, *options: bool | int | None) -> object:
    """Find where each run of equal numbers starts, and take all else from those places."""
    is_sorted = base_name(op) == "_unique2"
    has_inverse, has_counts = options[1:] if is_sorted else options[:2]
    has_dim = not is_sorted and options[2] is not None
    if _is_for_torch_call() or (has_dim and (x.dim() != 1 or from_end(options[2], 1) != -1)):  # type: ignore[arg-type]
        return NotImplemented
    numbers, none = x.detach().reshape(-1), x.new_zeros(0, dtype=torch.int64)
    require(numbers.shape[0] > 0)
    numbers, order = numbers.sort(stable=True) if is_sorted else (numbers, None)
    starts = F.pad(numbers[1:] != numbers[:-1], (1, 0), value=True).nonzero()[:, 0]
    inverse = counts = none
    if has_inverse:
        runs = torch.zeros_like(numbers, dtype=torch.int64).index_fill(0, starts, 1).cumsum(0) - 1
        inverse = (runs if order is None else runs.scatter(0, order, runs)).view(x.shape)
    if has_counts:
        counts = torch.cat([starts[1:], starts.new_full((1,), numbers.shape[0])]) - starts
    return numbers.index_select(0, starts), inverse, counts
