"""The benchmark's contenders compute the same thing, and its checks would notice if not."""

import importlib.util
import subprocess
import sys
from dataclasses import replace

import harness
import pytest
import sst
import torch
from sst_data import random_trees, read_trees
from sst_model import Cells

TREES = [*random_trees(6, words=10, mean_leaves=4), (1, 7)]


@pytest.fixture
def cells():
    torch.manual_seed(0)
    return Cells(words=10, embedding=6, hidden=4)


def check_against_loop(cells, contender):
    contenders = {"loop": sst.CONTENDERS["loop"](cells), "other": contender}
    return harness.check_agreement(contenders, "loop", TREES)


@pytest.mark.parametrize("name", ["hand", "torchfold", "marked", "weaves"])
def test_a_contender_agrees_with_the_loop(cells, name):
    try:
        contender = sst.CONTENDERS[name](cells)
    except harness.MissingPeer as error:
        pytest.skip(str(error))
    assert "other" in check_against_loop(cells, contender)


@pytest.mark.parametrize("name", ["hand", "marked", "weaves", "blocks-weaves"])
def test_inference_gives_the_same_loss_and_no_gradients(cells, name):
    contenders = {key: harness.inference(sst.CONTENDERS[key](cells)) for key in ("loop", name)}
    assert name in harness.check_agreement(contenders, "loop", TREES)
    assert all(weight.grad is None for weight in cells.parameters())


@pytest.mark.skipif(importlib.util.find_spec("dynet") is None, reason="dynet is not installed")
def test_dynet_agrees():
    # In its own process, because DyNet crashes in one that has loaded Inductor.
    options = ["--contenders", "dynet", "--batch-sizes", "2", "--check-only"]
    run = subprocess.run([sys.executable, sst.__file__, *options], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.endswith(": dynet\n")


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_a_wrong_loss_is_caught(cells, factor):
    hand = sst.CONTENDERS["hand"](cells)
    with pytest.raises(harness.Disagreement, match="other and loop disagree on the loss"):
        check_against_loop(cells, replace(hand, step=lambda batch: factor * hand.step(batch)))


@pytest.mark.parametrize("name", list(Cells(1, 1, 1).state_dict()))
def test_a_gradient_in_the_wrong_rows_is_caught(cells, name):
    hand = sst.CONTENDERS["hand"](cells)

    def rolled():
        gradients = hand.gradients()
        return gradients | {name: gradients[name].roll(1, 0)}

    with pytest.raises(harness.Disagreement, match=f"the gradient of {name}"):
        check_against_loop(cells, replace(hand, gradients=rolled))


def test_a_missing_gradient_is_caught(cells):
    with pytest.raises(harness.Disagreement, match="missing"):
        check_against_loop(cells, replace(sst.CONTENDERS["hand"](cells), gradients=dict))


def test_a_missing_peer_is_skipped_with_advice(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torchfold", None)
    threads = str(torch.get_num_threads())
    sst.main(
        ["--contenders", "torchfold", "--batch-sizes", "1", "--threads", threads, "--check-only"]
    )
    assert 'torchfold is not installed; pip install ".[benchmarks]"' in capsys.readouterr().out


def test_peak_memory_counts_only_what_is_alive_at_once():
    def step(batch):
        for _ in range(3):
            len([torch.empty(2**20, dtype=torch.uint8), bytearray(2**21)])
            len(bytearray(2**21 + 2**19))
        return 0.0

    peak = harness.peak_memory(harness.Contender(step), [])
    assert peak.tensors == 2**20
    assert peak.total == pytest.approx(2**20 + 2**21, rel=0.05)


def test_trees_are_read_with_their_words_numbered(tmp_path):
    path = tmp_path / "train.txt"
    path.write_text("(3 (2 a) (4 8\xa01/2))\n(1 a)\n", encoding="utf-8")
    assert read_trees(path) == ([(3, (2, 0), (4, 1)), (1, 0)], 2)
