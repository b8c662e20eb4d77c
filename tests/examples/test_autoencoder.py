import random
import re

import autoencoder
import pytest
import torch

import treefold as td


@pytest.fixture(autouse=True)
def keep_threads(monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)


@pytest.fixture
def trees():
    return autoencoder.dataset(random.Random(0), 8, 0)[0]


def test_held_out_trees_are_not_in_training():
    training, held_out = autoencoder.dataset(random.Random(0), 1000, 200)
    assert len(set(held_out) - set(training)) == 200


def test_batching_changes_no_loss_or_gradient(trees):
    td.check(td.autobatch(autoencoder.Autoencoder(width=8)), trees)


@torch.no_grad()
def test_generation_equals_the_loop_and_takes_one_step_per_level(trees):
    module = autoencoder.Autoencoder(width=8).double()
    codes = td.autobatch(module.encode)(trees)
    module.split_score.bias -= module.judge.module(codes)[0].quantile(0.5)  # so half of them split
    decode = td.autobatch(module.decode, stack=False)
    grown = decode(codes)
    assert grown == decode(codes) == [module.decode(code) for code in codes]

    def depth(tree):
        return 1 if isinstance(tree, str) else 1 + max(map(depth, tree))

    recorded = td.autobatch(module.decode, stack=False, trace=False)
    levels = [step for step in td.explain(recorded, codes).steps if step.op == "judge"]
    assert len(levels) == max(map(depth, grown)) > 2


def test_a_short_run_rebuilds_unseen_trees(capsys):
    autoencoder.main(["--train", "5000", "--held-out", "100"])
    guess, exact = map(float, re.findall(r"([\d.]+)% exact", capsys.readouterr().out))
    assert exact > guess + 10
