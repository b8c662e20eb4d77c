"""A model that is no longer used is freed, though it keeps tensors that are in autograd's graph."""

import gc
import weakref
from typing import NamedTuple

import pytest
import torch
from torch import nn

import treefold as td

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Whole(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        h = self.cell(x).tanh()
        return h.sum(0), self.head(h).exp().sum(0)


class Loop(Whole):
    def forward(self, x):
        h = x[0]
        for row in x:
            h = self.cell(h + row).tanh()
            if h.sum() > 0.5:
                break
        return h, self.head(h).exp()


class Attention(Whole):
    def forward(self, x):
        h = x[0]
        for row in x:
            h = self.cell(h + row).tanh()
            self.weights = self.head(h).softmax(0)
        return h, self.head(h).exp()


class Closure(Whole):
    def forward(self, x):
        def turn(row):
            return self.cell(row + states[-1]).tanh() * 2

        states = [self.head(x[0])]
        for row in x:
            states.append(turn(row))
        return states[-1], self.head(states[0]).exp()


class Encoded(NamedTuple):
    model: nn.Module
    h: torch.Tensor


class Returned(Whole):
    def encode(self, x):
        return Encoded(self, self.cell(x).tanh() * 2)

    def forward(self, x):
        for _ in range(3):
            model, x = self.encode(x)
            if x.sum() > 1:
                break
        return x.sum(0), model.head(x).exp().sum(0)


class Marked(Whole):
    def __init__(self):
        super().__init__()
        self.cell = td.batched(self.cell)

    def forward(self, x):
        h = x[0]
        for row in x:
            h = self.cell(h + row)
        return h, self.cell(h)


@pytest.mark.parametrize("has_backward", [False, True])
def test_a_model_that_keeps_a_result_is_freed(has_backward):
    def used(kind, batches):
        module = kind()
        model = td.autobatch(module, stack=False)
        for _ in range(batches):
            results = model([torch.randn(2 + n % 5, 4) for n in range(24)])
            if has_backward:
                sum(x.sum() for x, _ in results).backward()
        module.kept = results[0][1]
        return weakref.ref(module)

    kinds = Whole, Loop, Attention, Closure, Returned, Marked
    modules = [used(kind, batches) for kind in kinds for batches in (1, 3)]
    while gc.collect():
        pass
    assert [type(x()).__name__ for x in modules if x() is not None] == []
