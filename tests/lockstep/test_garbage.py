"""A batch leaves little to the cycle collector, and leaves its settings as they were."""

import gc

import pytest
import torch
from torch import nn

import treefold as td
from treefold._lockstep.frames import Frame
from treefold._model.garbage import aging_slowly

LAYER = nn.Linear(4, 4)


def with_a_closure(x):
    def turn(h):
        return LAYER(h).tanh() + x

    h = x
    for _ in range(5):
        h = turn(h)
        if h.sum() > 0:
            break
    return h


def test_a_frame_with_a_closure_is_freed_at_once(counts):
    model, xs = td.autobatch(with_a_closure), torch.ones(16, 4) * torch.linspace(-1, 1, 16)[:, None]
    model(xs), model(xs)
    gc.collect()
    gc.disable()
    try:
        before, frames = counts.lockstep_batches, sum(type(x) is Frame for x in gc.get_objects())
        model(xs)
        assert counts.lockstep_batches > before
        assert sum(type(x) is Frame for x in gc.get_objects()) == frames
    finally:
        gc.enable()


def test_only_lockstep_collects_less_often(counts, monkeypatch):
    given, put, before = [], gc.set_threshold, gc.get_threshold()
    monkeypatch.setattr(gc, "set_threshold", lambda *x: given.append(x) or put(*x))
    model, xs = td.autobatch(with_a_closure), torch.ones(16, 4) * torch.linspace(-1, 1, 16)[:, None]
    model(xs)
    assert not given and not counts.lockstep_batches
    model(xs)
    assert given[0][1] > before[1] and given[-1] == before


def test_the_collectors_thresholds_are_put_back_unless_an_example_sets_them():
    before = gc.get_threshold()
    try:
        with pytest.raises(KeyError), aging_slowly(), aging_slowly():
            assert gc.get_threshold() != before
            raise KeyError
        assert gc.get_threshold() == before
        with aging_slowly():
            gc.set_threshold(900, 7)
        assert gc.get_threshold()[:2] == (900, 7)
    finally:
        gc.set_threshold(*before)


@pytest.mark.filterwarnings("ignore")
def test_examples_that_run_one_after_another_keep_the_users_thresholds():
    model = td.autobatch(lambda _: gc.get_threshold()[1], max_examples=1)
    assert model([1, 2]).tolist() == [gc.get_threshold()[1]] * 2
