import random
import re

import listops
import pytest
import torch

import treefold as td


@pytest.fixture(autouse=True)
def keep_threads(monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)


def test_values_match_the_printed_expression():
    def reduce(match):
        name, *digits = match[1].split()
        xs = sorted(map(int, digits))
        values = {"MIN": xs[0], "MAX": xs[-1], "MED": xs[(len(xs) - 1) // 2], "SUM": sum(xs) % 10}
        return str(values[name])

    rng = random.Random(0)
    for _ in range(200):
        text = str(expression := listops.generate(rng))
        while "[" in text:
            text = re.sub(r"\[([^][]*)\]", reduce, text)
        assert int(text) == expression.value


def test_held_out_expressions_are_nowhere_in_training():
    training, held_out = listops.dataset(random.Random(0), 1000, 200)
    text = "\n".join(map(str, training))
    assert len(set(held_out)) == 200
    assert not any(str(expression) in text for expression in held_out)


def test_batching_changes_nothing():
    torch.manual_seed(0)
    rng = random.Random(0)
    td.check(td.autobatch(listops.Evaluator(width=8)), [listops.generate(rng) for _ in range(4)])


def test_a_short_run_beats_the_best_constant_guess(capsys):
    listops.main(["--train", "960", "--held-out", "100"])
    guess, accuracy = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert accuracy > guess + 10
