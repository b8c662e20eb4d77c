import torch
from models import TREES, Encoder, steps
from torch import nn
from torch.testing import assert_close

import treefold as td


def test_steps_and_table():
    model = td.autobatch(Encoder())
    assert steps(model, TREES) == [("leaf", 11), ("join", 4), ("join", 2), ("join", 1)]
    lines = [line.split() for line in str(td.explain(model, TREES)).splitlines()]
    assert ["join", "7", "3", "2.3"] in lines and ["0", "leaf", "11", "int64[]"] in lines


def test_a_long_table_is_cut():
    tree = 0
    for _ in range(99):
        tree = tree, 1
    report = td.explain(td.autobatch(Encoder()), [tree])
    assert len(report.steps) == 100 and "(40 more)" in str(report)


def test_buffers_and_random_state_stay():
    model = td.autobatch(td.batched(nn.Sequential(nn.Dropout(), nn.BatchNorm1d(2))))
    state = torch.get_rng_state()
    td.explain(model, torch.ones(3, 2))
    assert torch.equal(torch.get_rng_state(), state)
    assert_close(model.module.module[1].state_dict(), nn.BatchNorm1d(2).state_dict())
