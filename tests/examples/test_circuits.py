import itertools
import random
import re

import circuits
import pytest
import torch
from circuits import Gate

import treefold as td


@pytest.fixture(autouse=True)
def keep_threads(monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)


def test_probabilities_match_trying_every_input():
    circuit, cases = circuits.generate(random.Random(0)), []
    for signals in map(list, itertools.product([False, True], repeat=circuits.INPUTS)):
        for gate in circuit:
            signals.append(all(signals[i] != negated for i, negated in zip(*gate, strict=True)))
        cases.append(signals[circuits.INPUTS :])
    assert circuits.simulate(circuit) == torch.tensor(cases).double().mean(0).tolist()


def test_assuming_independence_fails_only_where_paths_meet():
    circuit = [Gate([0, 1], [False, True]), Gate([circuits.INPUTS, 0], [False, True])]
    assert circuits.simulate(circuit) == [0.25, 0]
    assert circuits.assume_independence(circuit) == [0.25, 0.125]


def test_batching_changes_nothing_and_a_shared_gate_runs_once():
    rng = random.Random(0)
    batch = [circuits.generate(rng) for _ in range(4)]
    model = td.autobatch(circuits.Predictor(width=8))
    td.check(model, batch)
    rows = [step.rows for step in td.explain(model, batch).steps if step.op == "gate"]
    assert sum(rows) == len(batch) * circuits.GATES
    assert len(rows) < circuits.GATES


def test_a_short_run_halves_the_error_of_the_best_constant_guess(capsys):
    circuits.main(["--train", "1600", "--held-out", "100"])
    guess, _, error = map(float, re.findall(r"error ([\d.]+)", capsys.readouterr().out))
    assert error < guess / 2
