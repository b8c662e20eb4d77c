"""`torch.equal` and `torch.allclose` give real bools."""

import json

import pytest
import torch
from torch import nn

import treefold as td

USES = {
    "identity": lambda same, x, y: same(x, y) is True,
    "instance": lambda same, x, y: isinstance(same(x, y), bool),
    "json": lambda same, x, y: json.dumps({"same": same(x, y)}),
    "and": lambda same, x, y: repr(same(x, y) and None),
    "or": lambda same, x, y: repr(same(x, y) or None),
    "not": lambda same, x, y: repr(not same(x, y)),
    "mapped": lambda same, x, y: repr([*map(same, [x], [y])]),
    "branch": lambda same, x, y: "yes" if same(x, y) else "no",
}


@pytest.mark.filterwarnings("ignore:.*cannot pause")
@pytest.mark.parametrize("same", [torch.equal, torch.allclose, lambda x, y: x.allclose(y)])
@pytest.mark.parametrize("use", USES)
def test_it_is_a_bool(use, same):
    layer, xs = nn.Linear(2, 2), torch.randn(20, 2)

    def example(x):
        return USES[use](same, h := layer(x), h.abs())

    assert td.autobatch(example, stack=False)(xs) == list(map(example, xs))


def test_a_branch_on_it_stays_batched():
    layer = nn.Linear(2, 2)

    def example(x):
        while not torch.allclose(h := layer(x), x, atol=1e3):
            x = h
        return h if torch.equal(h, h) else -h

    steps = td.explain(td.autobatch(example), torch.randn(40, 2)).steps
    assert {step.rows for step in steps} == {40}
