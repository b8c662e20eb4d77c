"""Examples that reset their state on `self` run in lockstep, and leave what the last one would."""

from operator import attrgetter
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from with_loop import rows, tensors_in

import treefold as td
from treefold._tuning import thresholds

pytestmark = pytest.mark.filterwarnings("ignore")


TEMPLATE, STEPS_OF, FIVE = "{0.steps}", attrgetter("steps"), SimpleNamespace(size=5)


class Box:
    pass


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.h, self.history, self.steps = nn.GRUCell(4, 4), torch.zeros(4), [], 0
        self.box, self.space = Box(), SimpleNamespace()
        self.table = vars(self.box)

    def reset(self):
        self.h, self.history = torch.zeros(4), []
        self.steps = 0

    def advance(self, row):
        self.h = self.cell(row, self.h)
        self.history.append(self.h.sum())
        self.steps += 1

    def score(self):
        return (self.h * self.h).sum() / (self.steps + 1)

    def forward(self, x):
        self.reset()
        history = self.history
        for row in x:
            self.advance(row)
        return self.score() * len(history)

    def with_reads(self, x):
        self.reset()
        for row in x:
            self.advance(row)
            if self.h[0] > 0.1:
                break
        return self.score() + torch.stack([y * self.steps for y in self.history]).sum()

    def only_some_assign(self, x):
        if len(x) % 2:
            self.h = self.cell(x[0])
            return self.score()
        return sum(self.cell(row).sum() for row in x)

    def without_a_reset(self, x):
        for row in x:
            self.h = self.cell(row, self.h.detach())
        return self.score()

    def reset_by_only_some(self, x):
        if len(x) % 2:
            self.h = self.cell(x[0]).detach()
        return self.score() + sum(self.cell(row).sum() for row in x)

    def read_by_a_computed_name(self, x):
        for row in x:
            self.h = self.cell(row)
        return _squared(self, "H".lower())

    def read_by_a_property(self, x):
        for row in x:
            self.h = self.cell(row)
        return self.doubled.sum()

    def read_by_a_template(self, x):
        self.steps = len(x)
        return sum(self.cell(row).sum() for row in x) * int(TEMPLATE.format(self))

    def read_by_a_getter(self, x):
        self.steps = len(x)
        return sum(self.cell(row).sum() for row in x) * STEPS_OF(self)

    def read_through_its_dictionary(self, x):
        self.box.size = len(x)
        return sum(self.cell(row).sum() for row in x) * self.table["size"]

    def read_by_code_in_c(self, x):
        self.space.size = len(x)
        return sum(self.cell(row).sum() for row in x) * (1 + (self.space == FIVE))

    def a_flag_of_a_layer(self, x):
        self.cell.training = len(x) % 2 == 0
        return sum(self.cell(row).sum() * self.cell.training for row in x)

    @property
    def doubled(self):
        return self.h * 2


def _squared(holder, name):
    return getattr(holder, name).square().sum()


def agree(name):
    modules = [module := Stateful(), Stateful()]
    modules[1].load_state_dict(module.state_dict())
    model, loop = td.autobatch(getattr(module, name)), getattr(modules[1], name)
    for lengths in [(3, 7, 5, 2, 6, 4), (4, 1, 2, 5, 3, 6), (2, 2, 5, 3, 4, 7)]:
        batch = rows(*lengths)
        found = []
        for x, result in zip(
            modules, (model(batch), torch.stack([*map(loop, batch)])), strict=True
        ):
            state = tensors_in([x.h, x.history])
            loss = result.sin().sum() + sum(y.sum() for y in state)
            gradients = torch.autograd.grad(loss, [*x.parameters()])
            found.append([result, [y * 1 for y in state], x.steps, x.cell.training, gradients])
        assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["forward", "with_reads", "only_some_assign"])
def test_state_that_each_example_resets_is_its_own(name, counts):
    agree(name)
    assert counts.lockstep_batches == 2


@pytest.mark.parametrize(
    "name",
    [
        "without_a_reset",
        "reset_by_only_some",
        "read_by_a_computed_name",
        "read_by_a_property",
        "read_by_a_template",
        "read_by_a_getter",
        "read_through_its_dictionary",
        "read_by_code_in_c",
        "a_flag_of_a_layer",
    ],
)
def test_other_state_is_left_to_the_tape(name, counts, monkeypatch):
    monkeypatch.setattr(thresholds, "is_lockstep_first", True)
    agree(name)
    assert counts.lockstep_batches == 0
