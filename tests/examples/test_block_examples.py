import random
import re

import attention
import calculator
import hierarchical_lstm
import json_records
import learned_sum
import molecules
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import treefold as td
import treefold.graph as tf


@pytest.fixture(autouse=True)
def keep_threads_and_graph(monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    yield
    tf.reset_default_graph()


@pytest.fixture
def run(capsys):
    def figures(example, arguments, label):
        example.main(arguments.split())
        return [*map(float, re.findall(rf"(?:{label}) ([\d.]+)", capsys.readouterr().out))]

    return figures


def test_the_learned_sum_beats_guessing_from_the_length(run):
    guess, loss, two = run(learned_sum, "--steps 150", "loss|=")
    assert loss < guess / 2
    assert two == pytest.approx(2, abs=0.3)


def test_each_kind_of_text_is_found():
    source = b'def f(x):\n    "Does it."\n    # Why.\n    raise KeyError(f"no {x}")\n'
    assert [*hierarchical_lstm.texts_of(source)] == [
        ("Does it.", hierarchical_lstm.DOCSTRING),
        ("no {x}'", hierarchical_lstm.ERROR),
        ("    # Why.\n", hierarchical_lstm.COMMENT),
    ]


def test_the_hierarchical_lstm_fits_a_few_sentences():
    # Not held-out text, which differs between Python versions and is noisy in so short a run.
    model = td.Compiler.create(hierarchical_lstm.classifier(width=8))
    sentences, kinds = ["on top", "no top", "top on"], torch.arange(3)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(sentences), kinds).backward()
        optimizer.step()
    assert model(sentences).argmax(1).equal(kinds)


def test_the_hierarchical_lstm_runs_on_the_standard_library(run):
    assert len(run(hierarchical_lstm, "--files 20 --epochs 1", "accuracy")) == 2


def test_missing_null_and_empty_fields_mean_the_same():
    item, customer = {"product": "pen", "quantity": 1}, {"tier": "gold"}
    missing = {"customer": customer, "items": [item]}
    spelled_out = {
        "customer": customer | {"address": None},
        "coupon": None,
        "items": [item | {"extras": []}],
    }
    assert_close(*json_records.estimator()([missing, spelled_out]))


def test_the_json_model_halves_the_error_of_a_line(run):
    line, error = run(json_records, "--steps 70", "error")
    assert error < line / 2


def test_attention_is_a_softmax_average_even_of_huge_scores():
    score = nn.Linear(3, 1)
    nn.init.constant_(score.bias, 100)
    model = td.Compiler.create(td.Map(td.Vector(3)) >> attention.attention(score))
    batch = [torch.randn(length, 3) for length in (1, 4, 7)]
    expected = torch.cat([score(x).softmax(0).T @ x for x in batch])
    assert_close(model([x.tolist() for x in batch]), expected)


def test_attention_beats_a_plain_average(run):
    zero, average, attended = run(attention, "--steps 60", "error")
    assert attended < min(zero, average) / 2


def test_only_pairs_two_bonds_apart_count():
    chain = [[abs(i - j) == 1 for j in range(5)] for i in range(5)]
    assert molecules.count_pairs(molecules.Molecule([*"OCNOO"], chain)) == 2


def test_the_order_of_a_molecules_atoms_does_not_matter():
    molecule = molecules.generate(random.Random(0))
    backwards = molecules.Molecule(molecule.atoms[::-1], [x[::-1] for x in molecule.bonded[::-1]])
    assert_close(*molecules.counter()([molecule, backwards]))


def test_the_molecule_model_trains(run):
    assert len(run(molecules, "--steps 3", "error")) == 2


def test_the_calculator_handles_longer_expressions_than_it_saw(run):
    assert calculator.calculate(("times", ("minus", 2, 5), 4)) == 8
    commonest, accuracy = run(calculator, "--steps 250", "accuracy")
    assert accuracy > 1.5 * commonest
