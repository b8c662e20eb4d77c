"""Attention: `scaled_dot_product_attention`, and the same written out with `softmax`.

Its work grows with the square of the padded length. So on a CPU the calls are sorted into a few
blocks of like length, each padded only to its own longest.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treefold._ir.arrays import Ints, bounds, ranges
from treefold._ir.jagged import Jagged, Pad, Unpad, watch
from treefold._ir.sizes import Axis, Shapes, on_device, values_of
from treefold._lift.graph import emit, require
from treefold._lift.rules.address import moved, padded_for
from treefold._lift.rules.table import broadcast, rule
from treefold._lift.trace import OWN, Node, Ref, Unsupported, per_call, places_in

# The CPU's kernel is fastest on multiples of this length, and small batches do not repay blocks.
_GRAIN, _MAX_BLOCKS, _MIN_SCORES = 16, 4, 2**17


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
        require(2 <= mask.dim() <= len(scores))
        require(all(n == m or n == 1 for n, m in zip(mask.shape[::-1], scores[::-1], strict=False)))
    shape = [*stack, q.shape[-2], v.shape[-1]]
    one, scale = F.scaled_dot_product_attention, options.get("scale")
    return emit(one, _attend, shape, q, k, v, mask, dropout, causal, scale=scale)


class _Block:
    """Some calls, their padded lengths, and where their keys are real."""

    def __init__(self, calls: Ints, queries: Ints, keys: Ints, grain: int, device: Any) -> None:
        self.calls, self.count = on_device(calls, device), len(calls)
        self.queries, self.keys = (
            -(-int(x[calls].max()) // grain) * grain for x in (queries, keys)
        )
        self.real = on_device(np.arange(self.keys) < keys[calls, None, None, None], device)


class _Cells:
    """Where rows lie in padded blocks that follow one another. It serves `Pad` as a `Packing`."""

    def __init__(self, lengths: Ints, parts: list[Ints], longest: list[int], device: Any) -> None:
        self.sizes = [len(calls) * size for calls, size in zip(parts, longest, strict=True)]
        starts = np.empty_like(lengths)
        starts[np.concatenate(parts)] = bounds(np.repeat(longest, list(map(len, parts))))[:-1]
        slots, sources = ranges(starts, lengths), np.full(sum(self.sizes), -1)
        sources[slots] = np.arange(len(slots))
        self.slots, self.gaps = (
            on_device(slots, device),
            on_device((sources < 0).nonzero()[0], device),
        )
        self.sources = on_device(sources.clip(0), device)


def _blocks(out: Shapes, keys: Any) -> tuple[list[_Block], _Cells, _Cells]:
    queries, device = out.sizes[-2], out.device
    heads = math.prod(out.row[:-2])
    known = (queries if type(queries) is Axis else keys).packings
    key = "blocks", heads, device, *[getattr(x, "key", x) for x in (queries, keys)]
    if key not in known:
        lengths = [np.broadcast_to(values_of(x), out.count) for x in (queries, keys)]
        parts, grain = [np.arange(out.count)], 1
        scores = out.count * heads * lengths[0].max() * lengths[1].max()
        if device.type == "cpu" and scores >= _MIN_SCORES:
            grain, rounded = _GRAIN, -(-lengths[type(keys) is Axis] // _GRAIN)
            if len(tops := np.unique(rounded)) > _MAX_BLOCKS:
                tops = np.unique(np.sort(rounded)[::-1][:: -(-out.count // _MAX_BLOCKS)])
            places = tops.searchsorted(rounded)
            parts = [(places == place).nonzero()[0] for place in range(len(tops))]
        blocks = [_Block(calls, lengths[0], lengths[1], grain, device) for calls in parts]
        rows = _Cells(lengths[0], parts, [x.queries for x in blocks], device)
        same = queries is keys
        columns = rows if same else _Cells(lengths[1], parts, [x.keys for x in blocks], device)
        known[key] = blocks, rows, columns
    return known[key]  # type: ignore[no-any-return]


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
    stack, keys = out.longest[:-2], k.shapes.sizes[-2]
    attend: Any = F.scaled_dot_product_attention

    def heads(x: Tensor) -> Tensor:
        """The fast kernels take four dimensions."""
        x = x.expand(len(x), *stack, -1, -1)
        return x.reshape(len(x), math.prod(stack), *x.shape[-2:])

    if mask is not None:
        mask = padded_for(per_call(mask, out.count), out)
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
        return Jagged(out, padded=found.reshape(out.count, *out.longest))

    def split(x: Jagged, cells: _Cells) -> Sequence[Tensor]:
        rows = x.rows.movedim(-2, 1).flatten(0, 1)
        rows = rows.view(len(rows), *[1] * (out.rank - x.shapes.rank), *rows.shape[1:])
        rows = rows.expand(-1, *stack, -1).reshape(len(rows), math.prod(stack), rows.shape[-1])
        return Pad.apply(rows, cells, 0).split(cells.sizes)  # type: ignore[no-any-return]

    blocks, rows, columns = _blocks(out, keys)
    watch.note(len(rows.slots), len(rows.sources))
    results = []
    for block, *parts in zip(
        blocks, split(q, rows), split(k, columns), split(v, columns), strict=True
    ):
        lengths = block.queries, block.keys, block.keys
        operands = [
            x.view(block.count, size, *x.shape[1:]).transpose(1, 2)
            for x, size in zip(parts, lengths, strict=True)
        ]
        if mask is None and causal and keys is out.sizes[-2]:  # which hides the padding too
            found = attend(*operands, None, dropout, True, scale=scale)
        else:
            own = mask if mask is None else _cut(mask, block)
            found = attend(
                *operands, _within(own, block.real, causal, block.queries), dropout, scale=scale
            )
        results.append(found.transpose(1, 2).flatten(0, 1))
    packed = Unpad.apply(torch.cat(results) if len(results) > 1 else results[0], rows)
    return Jagged(out, packed.view(out.total, out.row[-2], *stack, out.row[-1]).movedim(1, -2))


def _cut(mask: Tensor, block: _Block) -> Tensor:
    rows, columns = mask.shape[-2:]
    extra = (
        0,
        0 if columns == 1 else block.keys - columns,
        0,
        0 if rows == 1 else block.queries - rows,
    )
    return F.pad(mask.index_select(0, block.calls), extra)


def _within(mask: Tensor | None, real: Tensor, causal: bool, queries: int) -> Tensor:
    """A call's own mask, with the padded keys hidden too."""
    if causal:
        real = real & real.new_ones(queries, real.shape[-1]).tril()
    if mask is None or mask.dtype == torch.bool:
        return real if mask is None else mask & real
    return torch.where(real, mask, -math.inf)


def fuse_attention(nodes: list[Node], outputs: Sequence[int]) -> None:
    """Where `softmax(q @ k * scale + mask) @ v` is all that its parts serve, make it one node."""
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
        if (
            type(factor) not in (int, float)
            or not factor
            or (masking and type(masking.args[1]) is not Ref)
        ):
            continue
        if masking and fills and masking.args[2] != -math.inf:
            continue
        scale = 1 / factor if scaling and "div" in scaling.op.__name__ else factor
        mask, chance = masking and masking.args[1], dropout.args[1] if dropout else 0.0
        last.args = (*product.args, last.args[1], mask, fills, chance, scale)
        last.name, last.op, last.run = "attention", _written_out, _run_written_out


def _written_out(
    q: Tensor, keys: Tensor, v: Tensor, mask: Any, fills: bool, dropout: float, scale: float
) -> Tensor:
    scores = q @ keys * scale
    if mask is not None:
        scores = scores.masked_fill(mask, -math.inf) if fills else scores + mask
    return F.dropout(scores.softmax(-1), dropout) @ v


def _run_written_out(
    op: Any,
    out: Shapes,
    q: Any,
    keys: Any,
    v: Any,
    mask: Any,
    fills: bool,
    dropout: float,
    scale: float,
) -> Jagged:
    keys = per_call(keys, out.count)
    shapes = out.with_sizes([*keys.shapes.sizes[:-2], *keys.shapes.sizes[:-3:-1]])
    if {-1, -2} <= set(shapes.varying):
        k = Jagged(shapes, padded=keys.padded().mT)
    else:
        k = moved(keys, shapes, keys.tensor.mT)
    if mask is not None:
        mask = per_call(mask, out.count)
        mask = mask.with_tensor(~mask.tensor if fills else mask.tensor.to(k.dtype))
    return _attend(None, out, q, k, v, mask, dropout, False, scale)
