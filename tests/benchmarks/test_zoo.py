import pytest
import torch
import zoo

import treefold as td


@pytest.mark.parametrize("name", zoo.ZOO)
def test_all_ways_agree_with_the_loop(name):
    zoo.require_agreement(name)


@pytest.mark.parametrize("name", [name for name in zoo.ZOO if name not in zoo.BRANCHING])
def test_a_model_without_branches_is_traced_whole(name):
    model, batch = zoo.ZOO[name](6, 0)
    report = td.explain(td.autobatch(td.traced(model)), batch)
    assert [(step.rows, step.batched) for step in report.steps] == [(6, True)]


def test_it_prints_a_row_for_each_model(capsys, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    zoo.main(["pointnet", "--batch-size", "3", "--steps", "1"])
    assert "pointnet" in capsys.readouterr().out
