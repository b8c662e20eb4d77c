"""One long chain of an LSTM cell. Nothing batches or pauses, so treefold can only add overhead."""

from collections.abc import Callable

from harness import Batch, Contender, torch_contender
from torch import Tensor, nn

import treefold as td

State = tuple[Tensor, Tensor]


class Chain(nn.Module):
    def __init__(self, cell: Callable[[Tensor, State | None], State]) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, inputs: Tensor) -> Tensor:
        state = None
        for x in inputs:
            state = self.cell(x, state)
        return state[0]


def contenders(hidden: int) -> dict[str, Contender]:
    cell = nn.LSTMCell(hidden, hidden)
    plain, model = Chain(cell), td.autobatch(Chain(td.batched(cell)))

    def loop(batch: Batch) -> Tensor:
        (inputs,) = batch
        # With [1, width] rows, the cell need not add and remove a batch axis at each step.
        return plain(inputs[:, None]).square().sum()

    return {
        "loop": torch_contender(cell, loop),
        "treefold": torch_contender(cell, lambda batch: model(batch).square().sum()),
    }
