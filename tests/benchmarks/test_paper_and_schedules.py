"""The paper's contenders compute the same thing, and steps are counted as described."""

import random

import harness
import paper
import pytest
import schedules
import torch
from schedules import Call


def test_the_paper_reports_every_contender_at_every_batch_size(capsys):
    tiny = ["--batch-sizes", "1", "3", "--state", "4", "--leaves", "5", "--steps", "1"]
    paper.main([*tiny, "--no-fuse", "--threads", str(torch.get_num_threads())])
    out = capsys.readouterr().out
    assert ": one at a time, manual, treefold\n" in out
    assert [out.count(f"\n{name} ") for name in ("one at a time", "manual", "treefold")] == [2] * 3


@pytest.mark.parametrize("name", ["one at a time", "manual", "treefold"])
def test_roots_in_the_wrong_order_are_caught(name):
    methods = paper.methods(words=15, state=4, fuse=False)
    roots = methods[name].roots
    methods[name] = methods[name]._replace(roots=lambda batch: roots(batch[::-1]))
    with pytest.raises(harness.Disagreement, match=name):
        paper.check_agreement(methods, paper.random_batch(random.Random(0), 3, 5))


def test_no_word_or_shape_recurs_in_a_batch():
    batch = paper.random_batch(random.Random(0), size=8, leaves=16)
    assert len({word for example in batch for word in example.words}) == 8 * 16
    assert len({example.shape for example in batch}) == 8
    assert len({example.shared_shape for example in batch}) == 1


def test_counts_for_a_batch_worked_by_hand():
    short = [Call("start"), Call("b", (0,))]
    forked = [Call("start"), Call("a", (0,)), Call("a", (0,)), Call("c", (1, 2)), Call("b", (3,))]
    assert schedules.depth_order_steps([short, forked]) == 5
    assert schedules.lower_bound([short, forked]) == 4
    assert schedules.treefold_steps([short, forked]) == 4


@pytest.mark.parametrize("family", schedules.FAMILIES)
def test_no_schedule_beats_the_bound(family):
    rng = random.Random(0)
    batch = [schedules.FAMILIES[family](rng, size) for size in range(1, 7)]
    assert schedules.lower_bound(batch) <= schedules.treefold_steps(batch)
    assert schedules.lower_bound(batch) <= schedules.depth_order_steps(batch)


def test_every_family_is_printed(capsys):
    schedules.main(["--batch-size", "2", "--size", "3"])
    out = capsys.readouterr().out
    assert all(f"\n{family} " in out for family in schedules.FAMILIES)
