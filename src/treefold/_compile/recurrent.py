"""One direction of an LSTM or a GRU over sequences that lie end to end, which torch would pad."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treefold._compile import build
from treefold._compile.memory import address, readable, require_first_derivative, save, saved
from treefold._ragged.arrays import Ints, bounds, ints
from treefold._run.products import weight_gradient
from treefold._torch.internals import Function
from treefold._tuning import counts


class _Order(NamedTuple):
    """How time runs through the rows."""

    lengths: Ints
    firsts: Ints
    step: int


def recur(
    x: Tensor, first: list[Tensor], weight: Tensor, bias: Tensor | None, lengths: Ints, back: bool
) -> tuple[Tensor, list[Tensor]]:
    """Return the hidden state at each row, and the last states. No sequence may be empty.

    `x` is the rows times the input weight, with its bias. `first` has `h` and, for an LSTM, `c`.
    `weight` and `bias` are applied to the hidden state.
    """
    edges = bounds(lengths)
    firsts, lasts = (edges[1:] - 1, edges[:-1]) if back else (edges[:-1], edges[1:] - 1)
    order = _Order(np.ascontiguousarray(lengths), firsts, -1 if back else 1)
    rows: Sequence[Tensor] = _Recur.apply(order, *map(readable, (x, weight, bias, *first)))
    return rows[0], [y.index_select(0, torch.from_numpy(lasts)) for y in rows]


def _launch(order: _Order, is_backward: bool, weight: Tensor, *others: Tensor | None) -> None:
    """Run the kernel. The tensors are the fields of the library's `Recurrence`, in its order."""
    counts.kernel_calls += 1
    first_c, calls = others[2], (-order.lengths).argsort(kind="stable")
    sizes = len(calls), weight.shape[1], first_c is not None, torch.get_num_threads()
    job = ints([
        *(*sizes, weight.dtype is torch.float64, is_backward),
        *(calls.ctypes.data, order.lengths.ctypes.data, order.firsts.ctypes.data, order.step),
        *map(address, (weight, *others)),
    ])  # fmt: skip
    build.kernels().recur(job.ctypes.data)


class _Recur(Function):
    @staticmethod
    def forward(
        ctx: Any, order: _Order, inputs: Tensor, weight: Tensor, bias: Tensor | None, *first: Tensor
    ) -> tuple[Tensor, ...]:
        rows = [inputs.new_empty(len(inputs), weight.shape[1]) for _ in first]
        gates = inputs.new_empty(len(inputs), 4 * weight.shape[1])
        states = *(*first, None)[:2], *(*rows, None)[:2], gates
        _launch(order, False, weight, bias, *states, inputs)
        save(ctx, [weight, *states])
        ctx.order = order
        return tuple(rows)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        require_first_derivative(*incoming)
        if all(x is None for x in incoming):
            return (None,) * len(ctx.needs_input_grad)
        (weight, *states), order = saved(ctx), ctx.order
        first_h, first_c, h, _, _ = states
        of_inputs = h.new_empty(len(h), len(weight))
        of_hidden = of_inputs if first_c is not None else torch.empty_like(of_inputs)
        of_rows = list(map(readable, (*incoming, None)[:2]))
        of_first = [x if x is None else torch.zeros_like(x) for x in (first_h, first_c)]
        _launch(order, True, weight, None, *states, of_inputs, of_hidden, *of_rows, *of_first)
        of_weight = None
        if ctx.needs_input_grad[2]:
            before = h.roll(order.step, 0).index_copy_(0, torch.from_numpy(order.firsts), first_h)
            of_weight = weight_gradient(before, of_hidden)
        of_bias = of_hidden.sum(0) if ctx.needs_input_grad[3] else None
        return None, of_inputs, of_weight, of_bias, *of_first[: len(incoming)]
