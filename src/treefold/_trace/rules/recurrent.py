"""Recurrent layers and cells.

On a CPU a layer runs one direction at a time on the padded sequences, which is several times faster
than a `PackedSequence`. To go backwards, each sequence is mirrored within its own length. On CUDA
all the layers are one packed call, since cuDNN copies any weights but a module's whole set.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from treefold._ragged.arrays import Ints, bounds
from treefold._ragged.forecast import from_sizes
from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Shapes, values_of
from treefold._trace.graph import emit_each, is_shared, require
from treefold._trace.nodes import Node, Unsupported, per_call, places_in
from treefold._trace.rules.padding import require_finite
from treefold._trace.rules.shapes import require_equal
from treefold._trace.rules.table import Aten, Operand, Single, base_name, rule

_Outputs = tuple[Tensor, list[Tensor]]  # at every time step, and the last states
_SATURATED = 1e4  # its sigmoid is exactly 1
_STAGES, _MIN_STAGED, _GRAIN = 3, 16, 4  # sizes are rounded, as kernels are compiled for each


@rule("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def _cell(op: Aten, x: Tensor, state: Tensor | list[Tensor], *weights: Tensor) -> object:
    def run(op: Aten, outs: list[Shapes], x: Operand, state: Any, *weights: Tensor) -> list[Jagged]:
        out, is_pair = outs[0], type(state) is list
        operands = [x, *state] if is_pair else [x, state]
        rows, *states = [per_call(y, out.count).rows.flatten(0, 1) for y in operands]
        found = op(rows, states if is_pair else states[0], *weights)
        parts = [found] if isinstance(found, Tensor) else found
        return [Jagged(out, y.view(out.total, *out.row)) for y in parts]

    if not is_shared(*weights):
        return NotImplemented
    states = state if isinstance(state, list) else [state]
    shape = [x.shape[0], weights[1].shape[1]]
    require_equal(x.shape[1:], weights[0].shape[1:])
    for part in states:
        require_equal(part.shape, shape)
    return emit_each(op, run, [shape] * len(states), x, state, *weights)


@rule("lstm gru rnn_tanh rnn_relu")
def _layers(op: Aten, x: Tensor, state: Any, weights: list[Tensor], *options: Any) -> object:
    if op._overloadname != "input" or not is_shared(*weights):
        return NotImplemented
    _, layers, _, _, bidirectional, batch_first = options
    states, x = state if type(state) is list else [state], x.transpose(0, 1) if batch_first else x
    directions, width = 1 + bidirectional, weights[1].shape[1]
    require(x.dim() == 3 and x.shape[0] > 0 and x.shape[2] == weights[0].shape[1])
    widths = [width, weights[0].shape[0] // 4]
    for part, size in zip(states, widths, strict=False):
        require_equal(part.shape, [layers * directions, x.shape[1], size])
    shapes = [[*x.shape[:2], directions * width], *[part.shape for part in states]]
    output, *last = emit_each(op, run_layers, shapes, x, state, weights, *options[:-1], False)
    return output.transpose(0, 1) if batch_first else output, *last


def run_layers(
    op: Aten, outs: list[Any], x: Operand, state: Any, weights: list[Tensor], *options: Any
) -> list[Operand]:
    biased, layers, dropout, training, bidirectional, _ = options
    count, own = outs[0].count, outs[0]
    if -2 in own.varying:
        raise Unsupported("has batches of different sizes")
    x, directions = per_call(x, count), 1 + bidirectional
    states = [per_call(y, count).rows for y in (state if type(state) is list else [state])]
    if own.device.type == "cuda":
        results = _packed(op, x, states, weights, options[:-1])
        return [*map(Jagged, outs, results), *results[len(outs) :]]
    length, size = own.sizes[0], len(weights) // (layers * directions)
    last, mirror = from_sizes(_ends, own.device, length.values) if own.varying else (-1, None)

    def flipped(rows: Tensor) -> Tensor:
        return rows.flip(1) if mirror is None else rows.index_select(0, mirror)

    rows, finals, holds = x.rows, [], len(outs) > 2
    for layer in range(layers):
        rows, halves = F.dropout(rows, dropout, training) if layer else rows, []
        for direction in range(directions):
            place = layer * directions + direction
            inputs = Jagged(own.replaced(-1, rows.shape[-1]), flipped(rows) if direction else rows)
            own_weights = weights[place * size : (place + 1) * size]
            first = [y[:, place] for y in states]
            padded, cell = _one_way(op, inputs, first, own_weights, biased, training, holds)
            if own.varying:  # backward runs through the steps past a sequence's end
                require_finite(padded)
            calls = torch.arange(count, device=own.device) if own.varying else slice(None)
            finals.append([padded[calls, last], *cell])
            found = Jagged(own.replaced(-1, padded.shape[-1]), padded=padded).rows
            halves.append(flipped(found) if direction else found)
        rows = torch.cat(halves, -1) if bidirectional else halves[0]
    stacked = [torch.stack(column, 1) for column in zip(*finals, strict=True)]
    return [*map(Jagged, outs, [rows, *stacked]), *stacked[len(outs) - 1 :]]


def _packed(
    op: Aten, x: Jagged, states: list[Tensor], weights: list[Tensor], options: Sequence[float]
) -> list[Tensor]:
    """Run all the layers in one call, and return the rows of the output and of each last state."""
    count, batch = x.shapes.count, x.shapes.sizes[-2]
    lengths = np.broadcast_to(values_of(x.shapes.sizes[-3]), count).copy()
    order, back, by_time, by_call = from_sizes(_time_major, x.device, lengths)
    running = torch.from_numpy((count - np.bincount(lengths).cumsum()[:-1]) * batch)
    first = [y.index_select(0, order).transpose(0, 1).flatten(1, 2).contiguous() for y in states]
    steps = x.rows.flatten(0, 1).index_select(0, by_time).flatten(0, 1)
    layers = getattr(torch, base_name(op))
    output, *last = layers(steps, running, first if first[1:] else first[0], weights, *options)
    rows = output.unflatten(0, (-1, batch)).index_select(0, by_call)
    last = [y.unflatten(1, (count, batch)).transpose(0, 1).index_select(0, back) for y in last]
    return [rows.view(*x.rows.shape[:-1], -1), *last]


def _time_major(lengths: Ints) -> list[Ints]:
    """Return the sequences, longest first, and the rows by time. Each comes with its inverse."""
    order = (-lengths).argsort(kind="stable")
    times = np.arange(lengths.sum()) - bounds(lengths)[:-1].repeat(lengths)
    by_time = np.lexsort((order.argsort().repeat(lengths), times))
    return [order, order.argsort(), by_time, by_time.argsort()]


def drop_unused_states(nodes: list[Node], outputs: Sequence[int]) -> None:
    """Tell each LSTM whose last cell state is never read to skip the work of finding it."""
    used = {*outputs, *(place for node in nodes for place in places_in(node.args))}
    for node in nodes:
        if node.run is run_layers and isinstance(node.shapes, list) and node.results[2:]:
            node.shapes = node.shapes if node.results[2] in used else node.shapes[:2]


def _ends(lengths: Ints) -> list[Ints]:
    """Return each sequence's last place, and for each row its mirror image in its sequence."""
    starts = bounds(lengths)
    return [lengths - 1, (starts[:-1] + starts[1:] - 1).repeat(lengths) - np.arange(starts[-1])]


def _holding_gates(width: int) -> list[NDArray[np.float32]]:
    """Return the weights of an input that shuts the input gate and opens the forget gate."""
    return [np.array([-_SATURATED, _SATURATED, 0, 0], np.float32).repeat(width)[:, None]]


def _one_way(
    op: Single,
    x: Jagged,
    first: list[Tensor],
    weights: Sequence[Tensor],
    biased: bool,
    training: bool,
    holds: bool,
) -> _Outputs:
    """Run one layer in one direction. Return its padded outputs, and an LSTM's cell state.

    The cell state is that at each sequence's end only if `holds` asks to keep it past there.
    """
    padded, weights, is_lstm = x.padded([-3]), list(weights), len(first) > 1
    count, longest, batch, _ = padded.shape
    if holds and x.shapes.varying:
        # One more input, which is 1 in the padding, makes the gates hold the cell state there.
        ended = ~x.shapes.mask([-3]).expand(count, longest, batch, 1)
        padded = torch.cat([padded, ended.to(padded.dtype)], -1)
        column = from_sizes(_holding_gates, x.device, len(weights[0]) // 4)[0].to(weights[0].dtype)
        weights[0] = torch.cat([weights[0], column], 1)

    def run(padded: Tensor, first: list[Tensor]) -> _Outputs:
        states = [y.flatten(0, 1)[None].contiguous() for y in first]
        steps, calls = padded.transpose(0, 1).flatten(1, 2), (len(padded), batch)
        options = biased, 1, 0.0, training, False, False
        output, *last = op(steps, states if is_lstm else states[0], weights, *options)
        return output.unflatten(1, calls).transpose(0, 1), [y[0].unflatten(0, calls) for y in last]

    if padded.is_cpu and x.shapes.varying and min(count, longest) >= _MIN_STAGED:
        output, last = _in_stages(run, padded, first, x.shapes.packing.counts)
    else:
        output, last = run(padded, first)
    return output, last[1:]


def _in_stages(
    run: Callable[..., _Outputs], padded: Tensor, states: list[Tensor], lengths: Ints
) -> _Outputs:
    """Run a few stretches of time, each without the sequences that have ended before it."""
    order, longest = (-lengths).argsort(kind="stable"), padded.shape[1]
    forth, back = torch.from_numpy(order), torch.from_numpy(order.argsort())
    states = [y.index_select(0, forth) for y in states]
    outputs, span = [], -(-longest // (_STAGES * _GRAIN)) * _GRAIN
    for stage, part in enumerate(padded.index_select(0, forth).split(span, 1)):
        count = -(-int((lengths > stage * span).sum()) // _GRAIN) * _GRAIN
        output, last = run(part[:count], [y[:count] for y in states])
        states = [torch.cat([new, old[count:]]) for new, old in zip(last, states, strict=True)]
        outputs.append(F.pad(output, [0] * 7 + [len(part) - len(output)]))
    return torch.cat(outputs, 1).index_select(0, back), [y.index_select(0, back) for y in states]
