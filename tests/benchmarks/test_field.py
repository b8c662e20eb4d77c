import warnings
from dataclasses import replace
from itertools import count

import field
import pytest
import torch
from models import skip_on_older_torch

import treefold as td


@pytest.fixture
def drifting(monkeypatch):
    """Add a program whose results differ from one run to the next."""
    calls = count()
    program = replace(field.build("images"), run=lambda image: image.sum() + next(calls))
    monkeypatch.setitem(field.PROGRAMS, "drifting", lambda: program)


@pytest.mark.parametrize("name", field.PROGRAMS)
def test_a_program_agrees_with_the_loop(name):
    field.require_agreement(name, size=3, turns=1)


def test_it_prints_a_speed_or_a_failure_for_each_program(drifting, capsys, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    field.main(["ctc", "drifting", "--batch-size", "2", "--steps", "1"])
    error, _, _, timed, failed, mean = capsys.readouterr().out.splitlines()
    assert error.startswith("drifting fails: AssertionError")
    assert timed.startswith("| ctc") and "x |" in timed
    assert failed.startswith("| drifting") and "fails" in failed
    assert mean.startswith("| Geometric mean")


def test_whole_traces_that_repeat_work_give_way_to_lockstep_and_not_to_the_loop(counts):
    skip_on_older_torch()
    program = field.build("forces")
    model = td.autobatch(program.run, stack=False)
    with warnings.catch_warnings(action="ignore"):
        for _ in range(4):
            model(*program.draw(64))
    assert (counts.lockstep_batches, counts.looped_examples) == (2, 0)
