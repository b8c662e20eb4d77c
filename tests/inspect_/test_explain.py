import math
from collections import Counter

import pytest
import torch
from models import TREES, Encoder, steps
from torch import nn
from torch.testing import assert_close

import treefold as td
from treefold._inspect.advice import Findings, advise


@pytest.mark.on_default_path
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
    model = td.autobatch(
        td.batched(nn.Sequential(nn.Dropout(), nn.BatchNorm1d(2)), mixes_rows=True)
    )
    state = torch.get_rng_state()
    td.explain(model, torch.ones(3, 2))
    assert torch.equal(torch.get_rng_state(), state)
    assert_close(model.module.module[1].state_dict(), nn.BatchNorm1d(2).state_dict())


LAYER = nn.Linear(2, 2)
POOL = td.batched(lambda x: x.sum(1), name="pool")
SHIFT = td.batched(lambda x: x + 1)


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: sum(LAYER(row).tanh() for row in x), "move its body into a function"),
        (lambda x: LAYER(x).sum(0).tolist()[0] * LAYER(x).sum(), "between reads"),
        (td.traced(lambda x: LAYER(x).sum(1).tolist()), "can be traced"),
        (td.traced(lambda x: LAYER(x).sum() / math.log(len(x))), "torch.tensor(n) instead"),
        (lambda x: LAYER(SHIFT(x[0])).tanh().sum(), "before and after your operations"),
        (lambda x: td.batched(lambda y: y * 2)(x[0]), "once, outside forward"),
        (POOL, "Write pool for one example"),
        (lambda x: torch.histogram(LAYER(x).detach(), 3).hist, "Replace histogram"),
        (lambda x: x.sum(), "Nothing was batched"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*td.explain shows")
def test_advice_names_what_keeps_calls_apart(function, advice):
    report = td.explain(td.autobatch(function), [torch.ones(n, 2) for n in range(2, 22)])
    assert advice in report.advice and report.advice in str(report)
    assert report.seconds["recording"] > 0


@pytest.mark.parametrize(
    ("recording", "steps", "plans", "advice"),
    [
        (9, 1, 1, "weave"),
        (9, 1, 5, "fewer calls"),
        (1, 9, 1, "Leave out fuse=False"),
        (1, 900, 1, "None"),
    ],
)
def test_or_else_what_takes_the_time(recording, steps, plans, advice):
    seen = Findings(
        64, False, True, False, plans, Counter(a=2000), Counter(a=20), fusable_calls=2000
    )
    assert advice in advise(
        seen, {"recording": recording / 1e3, "planning": 0, "steps": steps / 1e3}
    )


@pytest.mark.parametrize("count", [12, 40])
@pytest.mark.filterwarnings("ignore:.*td.explain shows")
def test_advice_names_a_string_that_parts_the_calls(count):
    model = td.autobatch(td.traced(lambda example: LAYER(example["points"]) * len(example["id"])))
    batch = [{"kind": "set", "id": f"id{i}", "points": torch.ones(3, 2)} for i in range(count)]
    assert "such as 'id9'. Pass it only the tensors" in td.explain(model, batch).advice
