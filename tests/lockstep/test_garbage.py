"""A batch leaves little to the cycle collector, and leaves its settings as they were."""

import gc

import pytest
import torch
from torch import nn

import treefold as td
from treefold._lockstep.frames import Frame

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


@pytest.mark.filterwarnings("ignore")
def test_the_collectors_thresholds_are_put_back_unless_an_example_sets_them():
    before = gc.get_threshold()
    try:
        td.autobatch(lambda x: td.autobatch(LAYER)([x]))(torch.ones(2, 4))
        with pytest.raises(ZeroDivisionError):
            td.autobatch(lambda x: 1 // x)([1, 0])
        assert gc.get_threshold() == before
        td.autobatch(lambda n: gc.set_threshold(n, 7) or n)([900])
        assert gc.get_threshold()[:2] == (900, 7)
    finally:
        gc.set_threshold(*before)
