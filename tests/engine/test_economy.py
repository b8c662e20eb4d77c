"""Fewer steps for mixed operations, and fewer rows without gradients."""

import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import treefold as td
from treefold._plan.order import depths_of, heights, lower_bound, order_calls
from treefold._tuning import thresholds


def test_an_agenda_is_valid_and_no_longer_than_the_order_of_depth(seed):
    rng = random.Random(seed)
    kinds = np.array([rng.randrange(3) for _ in range(60)])
    edges = [(w, r) for r in range(1, 60) for w in rng.sample(range(r), min(r, rng.randrange(3)))]
    writers, readers = np.array(edges).T
    (order, sizes), depths = order_calls(kinds, writers, readers), [0] * 60
    steps = np.arange(len(sizes)).repeat(sizes)[order.argsort()]
    for writer, reader in edges:
        depths[reader] = max(depths[reader], depths[writer] + 1)
    assert (steps[writers] < steps[readers]).all()
    count = len(set(zip(steps, kinds, strict=True)))
    by_depth = len(set(zip(depths, kinds, strict=True)))
    height = heights(kinds, depths_of(len(kinds), writers, readers), writers, readers)
    for kind in set(kinds.tolist()):
        most = (kinds == kind).astype(int)
        for writer, reader in zip(writers[::-1], readers[::-1], strict=True):
            most[writer] = max(most[writer], most[reader] + (kinds[writer] == kind))
        assert (height == most)[kinds == kind].all()
    assert lower_bound(kinds, height) <= count == steps.max() + 1 <= by_depth


def test_chains_that_are_out_of_phase_still_share_steps():
    ops = {"a": td.batched(torch.sin), "b": td.batched(torch.cos)}

    def chain(letters):
        x = 1.0
        for letter in letters:
            x = ops[letter](x)
        return x

    assert len(td.explain(td.autobatch(chain), ["abababab", "babababa"]).steps) == 9


@pytest.mark.parametrize("woven", [False, True])
def test_inference_needs_rows_only_for_a_level_or_two(woven, monkeypatch, counts):
    monkeypatch.setattr(thresholds, "recycled_numbers", 0)
    mix = td.batched(lambda a, b: (a + 2 * b).sin())

    def chain(length):
        a = b = mix(1.0, length / 7)
        for _ in range(length):
            a, b = b, mix(a, b)
        return b

    model, lengths = td.autobatch(chain), range(10, 60)
    with torch.no_grad():
        actual = model(list(map(model.weave, lengths)) if woven else lengths)
    assert 0 < counts.most_buffer_rows <= 4 * len(lengths)
    assert_close(actual, model(lengths))
