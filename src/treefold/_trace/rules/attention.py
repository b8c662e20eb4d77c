"""Attention: `scaled_dot_product_attention`, and the same written out with `softmax`.

Its work grows with the square of the padded length. So on a CPU the calls are sorted into a few
blocks of like length, each padded only to its own longest.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treefold._device.transfers import HOST
from treefold._journal import note
from treefold._ragged.arrays import Ints, bounds, ranges
from treefold._ragged.jagged import Jagged, Pad, Padded, Unpad
from treefold._ragged.sizes import Axis, Padding, Shapes, on_device, values_of
from treefold._torch.settings import without_cudnn_attention
from treefold._trace.graph import require
from treefold._trace.nodes import OWN, Node, Ref, Unsupported, per_call, places_in
from treefold._trace.rules.address import moved, padded_for
from treefold._trace.rules.padding import require_finite, with_padding
from treefold._trace.rules.shapes import broadcast
from treefold._trace.rules.table import Aten, Operand, Single, emit_one, rule
from treefold._trace.rules.views import is_same

# The CPU's kernel is fastest on multiples of this length, and small batches do not repay blocks.
_GRAIN, _MAX_BLOCKS, _MIN_SCORES = 16, 4, 2**17


@rule("scaled_dot_product_attention")
def _attention(
    op: Aten, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *args: object, **options: object
) -> Tensor:
    require(min(q.dim(), k.dim(), v.dim()) >= 2)
    require(q.shape[-1] == k.shape[-1] and k.shape[-2] == v.shape[-2])
    if options.get("enable_gqa") and q.shape[-3] != k.shape[-3]:
        if (
            mask is None
            and not any(args)
            and is_same(q.shape[-2], 1)
            and k.shape[-3] == v.shape[-3]
        ):
            # The heads that share keys can be their queries, which spares a copy of a long cache.
            require(k.shape[-3] > 0 and q.shape[-3] % k.shape[-3] == 0)
            q = q.squeeze(-2).unflatten(-2, (k.shape[-3], q.shape[-3] // k.shape[-3]))
            found: Tensor = _attention(op, q, k, v, None, *args, scale=options.get("scale"))
            return found.flatten(-3, -2).unsqueeze(-2)
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    stack = broadcast(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    if mask is not None:
        scores = [*stack, q.shape[-2], k.shape[-2]]
        require(2 <= mask.dim() <= len(scores))
        require(all(n == m or n == 1 for n, m in zip(mask.shape[::-1], scores[::-1], strict=False)))
    shape = [*stack, q.shape[-2], v.shape[-1]]
    one, scale = F.scaled_dot_product_attention, options.get("scale")
    return emit_one(one, run_attention, shape, q, k, v, mask, *args, scale=scale)


class _Block(NamedTuple):
    """Calls that are padded to one length. `calls` is None for all; `real` masks their keys."""

    calls: Tensor | None
    size: int
    queries: int
    keys: int
    real: Tensor | None


def _blocks(out: Shapes, keys: Any) -> tuple[list[_Block], Padding | None, Padding | None]:
    """Sort calls into blocks. Also return the padding of the queries and of the keys, if any."""
    queries, heads = out.sizes[-2], math.prod(out.row[:-2])
    own = [out.with_sizes([size]) for size in (queries, keys)]
    scores = out.count * heads * own[0].longest[0] * own[1].longest[0]
    if out.device.type != "cpu" or scores < _MIN_SCORES:
        real = own[1].packing.mask[:, None, None] if own[1].varying else None
        block = _Block(None, out.count, own[0].longest[0], own[1].longest[0], real)
        rows, columns = (x.packing.padding if x.varying else None for x in own)
        return [block], rows, columns
    known = (queries if type(queries) is Axis else keys).packings
    if (key := ("blocks", *[getattr(x, "key", x) for x in (queries, keys)])) not in known:
        lengths = [np.broadcast_to(values_of(x), out.count) for x in (queries, keys)]
        rounded = -(-lengths[type(keys) is Axis] // _GRAIN)
        if len(tops := np.unique(rounded)) > _MAX_BLOCKS:
            tops = np.unique(np.sort(rounded)[::-1][:: -(-out.count // _MAX_BLOCKS)])
        parts = [(tops.searchsorted(rounded) == place).nonzero()[0] for place in range(len(tops))]
        blocks = [_block(calls, *lengths) for calls in parts]
        rows = _in_blocks(lengths[0], parts, [x.queries for x in blocks])
        columns = (
            rows if queries is keys else _in_blocks(lengths[1], parts, [x.keys for x in blocks])
        )
        known[key] = blocks, rows, columns
    return known[key]  # type: ignore[no-any-return]


def _block(calls: Ints, queries: Ints, keys: Ints) -> _Block:
    height, width = (-(-int(x[calls].max()) // _GRAIN) * _GRAIN for x in (queries, keys))
    real = on_device(np.arange(width) < keys[calls, None, None, None], HOST)
    return _Block(on_device(calls, HOST), len(calls), height, width, real)


def _in_blocks(lengths: Ints, parts: list[Ints], longest: list[int]) -> Padding:
    starts, edges = np.empty_like(lengths), bounds(np.repeat(longest, list(map(len, parts))))
    starts[np.concatenate(parts)] = edges[:-1]
    slots, sources = ranges(starts, lengths), np.full(edges[-1], -1)
    sources[slots] = np.arange(len(slots))
    arrays = slots, (sources < 0).nonzero()[0], sources.clip(0)
    return Padding(*[on_device(x, HOST) for x in arrays])


_attend_to_new_shapes: Single = without_cudnn_attention()(F.scaled_dot_product_attention)


def run_attention(
    op: object,
    out: Shapes,
    q: Operand,
    k: Operand,
    v: Operand,
    mask: Any,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> Jagged:
    q, k, v = (per_call(x, out.count) for x in (q, k, v))
    require_finite(q.tensor, k.tensor, v.tensor)  # each of torch's kernels treats them its own way
    stack, keys = out.longest[:-2], k.shapes.sizes[-2]
    is_changing = q.tensor.is_cuda and bool(out.varying or k.shapes.varying)
    attend: Single = _attend_to_new_shapes if is_changing else F.scaled_dot_product_attention

    def heads(x: Tensor) -> Tensor:
        """Merge the leading dimensions into one of heads, as the fast kernels take only four."""
        x = x.expand(len(x), *stack, -1, -1)
        return x.reshape(len(x), math.prod(stack), *x.shape[-2:])

    if mask is not None:
        mask = padded_for(per_call(mask, out.count), out)
        if mask.is_floating_point():
            require_finite(mask.detach().clamp(min=0))
        alike = math.prod(mask.shape[1:-2]) == 1
        mask = mask.reshape(out.count, 1, *mask.shape[-2:]) if alike else heads(mask)
    varying = {dim for x in (q, k, v) for dim in x.shapes.varying}
    if varying != {-2}:
        if -1 in q.shapes.varying and scale is None:
            raise Unsupported("has heads of different widths")
        operands = [heads(padded_for(x, out, [-1])) for x in (q, k, v)]
        if type(keys) is Axis:
            real = out.with_sizes([1, 1, keys]).mask([-1])
            mask, causal = _within(mask, real, causal, out.longest[-2]), False
        found = attend(*operands, mask, dropout, causal, scale=scale)
        return with_padding(out, found.reshape(out.count, *out.longest))

    def split(x: Jagged, padding: Padding | None, longest: list[int]) -> Sequence[Tensor]:
        rows = x.rows.movedim(-2, 1).flatten(0, 1)
        rows = rows.view(len(rows), *[1] * (out.rank - x.shapes.rank), *rows.shape[1:])
        rows = rows.expand(-1, *stack, -1).reshape(len(rows), math.prod(stack), rows.shape[-1])
        cells = Pad.apply(rows, padding, 0) if padding else rows
        sizes = [(block.size, size) for block, size in zip(blocks, longest, strict=True)]
        parts = cells.split(list(map(math.prod, sizes)))
        return [y.unflatten(0, own).transpose(1, 2) for y, own in zip(parts, sizes, strict=True)]

    blocks, rows, columns = _blocks(out, keys)
    if rows:
        note(Padded(len(rows.slots), len(rows.sources)))
    heights, widths, results = [x.queries for x in blocks], [x.keys for x in blocks], []
    parts = split(q, rows, heights), split(k, columns, widths), split(v, columns, widths)
    for block, *operands in zip(blocks, *parts, strict=True):
        own = mask if mask is None else _cut(mask, block)
        if own is None and causal and keys is out.sizes[-2]:  # which hides the padding too
            found = attend(*operands, None, dropout, True, scale=scale)
        elif block.real is None:
            found = attend(*operands, own, dropout, causal, scale=scale)
        else:
            own = _within(own, block.real, causal, block.queries)
            found = attend(*operands, own, dropout, scale=scale)
        results.append(found.transpose(1, 2).flatten(0, 1))
    cells = torch.cat(results) if len(results) > 1 else results[0]
    packed = Unpad.apply(cells, rows) if rows else cells
    return Jagged(out, packed.reshape(out.total, out.row[-2], *stack, out.row[-1]).movedim(1, -2))


def _cut(mask: Tensor, block: _Block) -> Tensor:
    """Return the masks of a block's calls, cut or padded to its lengths."""
    rows, columns = mask.shape[-2:]
    right = 0 if columns == 1 else block.keys - columns
    extra = 0, right, 0, 0 if rows == 1 else block.queries - rows
    return mask if block.calls is None else F.pad(mask.index_select(0, block.calls), extra)


def _within(mask: Tensor | None, real: Tensor, causal: bool, queries: int) -> Tensor:
    """Return a mask that hides the padded keys as well as what the calls' own `mask` hides."""
    if causal:
        real = real & real.new_ones(queries, real.shape[-1]).tril()
    if mask is None or mask.dtype == torch.bool:
        return real if mask is None else mask & real
    return torch.where(real, mask, -math.inf)


def fuse_attention(nodes: list[Node], outputs: Sequence[int], device: torch.device) -> None:
    """Make `softmax(q @ k * scale + mask) @ v` one node, if nothing else reads its parts."""
    makers = {node.results[0]: node for node in nodes if len(node.results) == 1}
    uses = Counter([*outputs, *(place for node in nodes for place in places_in(node.args))])

    for last in [node for node in nodes if node.op is torch.matmul and node.depends == OWN]:
        chain, x = [], last.args[0]
        for names in [["dropout"], ["softmax"], ["masked_fill", "add"], ["mul", "div"], ["matmul"]]:
            node = makers.get(x.place) if type(x) is Ref and uses[x.place] == 1 else None
            name = getattr(node.op, "overloadpacket", node.op).__name__ if node else ""
            found = node and name in names and node.grad == last.grad and not node.kwargs
            chain.append(node if found else None)
            x = node.args[0] if node and found else x
        dropout, softmax, masking, scaling, product = chain
        if not (softmax and product) or softmax.args[1] != -1:
            continue
        if any(node and node.shapes != product.shapes for node in chain):  # a mask broadcasts them
            continue
        factor = scaling.args[1] if scaling else 1
        fills = masking is not None and len(masking.args) > 2
        if type(factor) not in (int, float) or not factor:
            continue
        # Off the host, `_require_a_key` would wait for the device.
        if masking and (type(masking.args[1]) is not Ref or device != HOST):
            continue
        if masking and fills and masking.args[2] != -math.inf:
            continue
        scale = 1 / factor if scaling and "div" in scaling.op.__name__ else factor
        mask, chance = masking and masking.args[1], dropout.args[1] if dropout else 0.0
        last.args = (*product.args, last.args[1], mask, fills, chance, scale)
        last.name, last.op, last.run = "attention", written_out, run_written_out


def written_out(
    q: Tensor, kt: Tensor, v: Tensor, mask: Tensor | None, fills: bool, dropout: float, scale: float
) -> Tensor:
    scores = q @ kt * scale
    if mask is not None:
        scores = scores.masked_fill(mask, -math.inf) if fills else scores + mask
    return F.dropout(scores.softmax(-1), dropout) @ v


def _require_a_key(mask: Jagged) -> None:
    """Refuse a query whose keys are all masked: `softmax` gives NaN, but attention zeros."""
    seen = mask.with_tensor(mask.tensor if mask.dtype is torch.bool else mask.tensor > -math.inf)
    if not mask.shapes.rank:
        found = seen.tensor
    else:
        others = [dim for dim in mask.shapes.varying if dim != -1]
        found = seen.padded([-1]).any(-1, keepdim=True) | ~mask.shapes.mask(others)
    if not found.all():
        raise Unsupported("has a query for which all keys are masked")


def run_written_out(
    op: object,
    out: Shapes,
    q: Operand,
    keys: Operand,
    v: Operand,
    mask: Operand | None,
    fills: bool,
    dropout: float,
    scale: float,
) -> Jagged:
    """Run a node that `fuse_attention` made. `keys` are transposed, as the product took them."""
    keys = per_call(keys, out.count)
    shapes = out.with_sizes([*keys.shapes.sizes[:-2], *keys.shapes.sizes[:-3:-1]])
    if {-1, -2} <= set(shapes.varying):
        k = Jagged(shapes, padded=keys.padded().mT)
    else:
        k = moved(keys, shapes, keys.tensor.mT)
    if mask is not None:
        mask = per_call(mask, out.count)
        mask = mask.with_tensor(~mask.tensor if fills else mask.tensor.to(k.dtype))
        _require_a_key(mask)
    return run_attention(None, out, q, k, v, mask, dropout, False, scale=scale)
