"""With `fuse=True`, compiled kernels take over from the rules whose work would go into padding.

Each function here has the arguments of the `run` that it replaces, and may leave a call to that.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treefold._compile import pairs
from treefold._compile.recurrent import recur
from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Shapes
from treefold._trace.rules.attention import run_attention, run_written_out
from treefold._trace.rules.padding import require_finite
from treefold._trace.rules.products import run_product
from treefold._trace.rules.recurrent import run_layers
from treefold._trace.trace import per_call


def _product(op: Callable[..., Tensor], out: Shapes, x: Any, y: Any) -> Jagged:
    is_padded = type(x) is type(y) is Jagged and (x.shapes.varying or y.shapes.varying)
    if is_padded and pairs.suits(out, x, y):
        return pairs.product(out, x, y)
    return run_product(op, out, x, y)


def _attention(op: object, out: Shapes, *args: Any, scale: float | None) -> Jagged:
    (q, k, v), (mask, dropout, causal) = (per_call(x, out.count) for x in args[:3]), args[3:]
    width, varies = q.shapes.sizes[-1], q.shapes.varying or k.shapes.varying
    if mask is None and varies and type(width) is int and width and pairs.suits(out, q, k, v):
        require_finite(q.tensor, k.tensor, v.tensor)
        scale = width**-0.5 if scale is None else scale
        return pairs.attention(out, q, k, v, dropout, causal, scale)
    return run_attention(op, out, q, k, v, mask, dropout, causal, scale)


def _layers(op: Any, outs: list[Shapes], x: Any, state: Any, weights: Any, *options: Any) -> Any:
    (biased, layers, dropout, training, bidirectional, _), own = options, outs[0]
    size, directions = 4 if biased else 2, 1 + bidirectional
    is_plain = len(weights) == size * layers * directions  # without projections
    suits = op.overloadpacket.__name__ in ("lstm", "gru") and is_plain and own.varying == (-3,)
    if not (suits and own.row[1] == 1 and weights[0].dtype in (torch.float32, torch.float64)):
        return run_layers(op, outs, x, state, weights, *options)
    rows, finals = per_call(x, own.count).rows.flatten(1), list[list[Tensor]]()
    states = [per_call(y, own.count).rows for y in (state if type(state) is list else [state])]
    for layer in range(layers):
        rows, halves = F.dropout(rows, dropout, training) if layer else rows, list[Tensor]()
        for is_reversed in (False, True)[:directions]:
            place = layer * directions + is_reversed
            of_input, of_hidden, *biases = weights[place * size :][:size] + [None] * (4 - size)
            inputs, first = F.linear(rows, of_input, biases[0]), [y[:, place, 0] for y in states]
            h, last = recur(inputs, first, of_hidden, biases[1], own.packing.counts, is_reversed)
            halves, finals = [*halves, h], [*finals, last]
        rows = torch.cat(halves, -1) if bidirectional else halves[0]
    stacked = [torch.stack(column, 1).unsqueeze(2) for column in zip(*finals, strict=True)]
    results = [rows.view(own.total, *own.row), *stacked]
    return [*map(Jagged, outs, results), *results[len(outs) :]]


KERNELS: dict[int, Callable[..., object]] = {
    id(run_product): _product,
    id(run_attention): _attention,
    id(run_written_out): partial(run_written_out, attend=_attention),
    id(run_layers): _layers,
}
"""The kernel for each rule that has one, by the rule's id, since other rules may be unhashable."""
