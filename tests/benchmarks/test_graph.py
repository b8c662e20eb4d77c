"""The graphs that are timed compute what the torch code beside them does."""

import graph
import harness
import pytest
import torch


@pytest.fixture(autouse=True)
def keep_threads(monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)


def test_all_contenders_agree_and_nothing_is_timed(capsys):
    graph.main(["--check-only"])
    out = capsys.readouterr().out
    assert out.count(": torch-fused, treefold\n") == 4
    assert "median ms" not in out


def test_the_check_notices_a_baseline_that_skips_its_update(monkeypatch):
    torch.manual_seed(0)
    contenders, draw = graph.generator_step(words=10, length=3)
    monkeypatch.setattr(torch.optim.Adam, "step", lambda _: None)
    with pytest.raises(harness.Disagreement, match="treefold and torch"):
        harness.check_agreement(contenders, "torch", [draw()])


@pytest.mark.parametrize("build", [graph.chain, graph.loop])
def test_growth_is_timed_only_for_the_right_result(build):
    assert len(graph.growth(build, 20)) == 4
    with pytest.raises(harness.Disagreement):
        graph.growth(lambda x, factor, size: build(x, factor, size - 1), 20)
