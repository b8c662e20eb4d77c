"""One long chain of an LSTM cell. Nothing batches, so only fusing can beat the loop."""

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
    plain = Chain(cell)

    def treefold(*, fuse: bool) -> Contender:
        model = td.autobatch(Chain(td.batched(cell)), fuse=fuse)
        return torch_contender(cell, lambda batch: model(batch).square().sum())

    def loop(batch: Batch) -> Tensor:
        (inputs,) = batch
        # With [1, width] rows, the cell need not add and remove a batch axis at each step.
        return plain(inputs[:, None]).square().sum()

    return {
        "loop": torch_contender(cell, loop),
        "treefold": treefold(fuse=False),
        "treefold-fused": treefold(fuse=True),
    }
