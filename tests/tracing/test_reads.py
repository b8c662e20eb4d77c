"""A value that traced code reads is a guard, or a size."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from with_loop import assert_like_loop, assert_one_step, rows

import treefold as td

LAYER = nn.Linear(4, 4)
marks = pytest.mark.parametrize("mark", [lambda f: f, td.traced], ids=["wrapped", "traced"])


def masked(x, mask):
    h = LAYER(x).tanh()
    return h.mean(0) if mask.all() else h.masked_fill(~mask[:, None], 0).sum(0) / mask.sum()


@marks
def test_a_mask_of_ones_is_a_guard(mark):
    batch = rows()
    masks = [torch.ones(len(x), dtype=torch.bool) for x in batch]
    assert_one_step(mark(masked), batch, masks, weights=LAYER.parameters())


def test_the_few_examples_that_fail_a_guard_take_their_own_branch():
    model, batch = td.autobatch(masked), rows()
    masks = [torch.ones(len(x), dtype=torch.bool) for x in batch]
    for _ in range(2):
        model(batch, masks)
    masks[1][0] = masks[4][2] = False
    for _ in range(3):
        assert_close(model(batch, masks), torch.stack([*map(masked, batch, masks)]))
    assert sorted(x.rows for x in td.explain(model, batch, masks).steps) == [2, 4]


def test_a_branch_that_is_not_taken_adds_no_nan_to_a_gradient():
    def example(x):
        h = LAYER(x).sum() * 100
        return h.sqrt() / 100 if h > 0 else (-h).log() / 100

    assert_like_loop(example, rows(*range(1, 12)), weights=LAYER.parameters())


def test_an_assertion_raises_for_its_example_alone():
    def example(x):
        assert x.isfinite().all(), "not finite"
        return LAYER(x).tanh().sum(0)

    model, batch = td.autobatch(example), rows()
    for _ in range(3):
        model(batch)
    batch[3][0, 0] = torch.nan
    with pytest.raises(AssertionError, match="not finite") as caught:
        model(batch)
    assert caught.value.example_index == 3


def test_a_distribution_checks_its_arguments_in_a_trace():
    def example(x):
        return torch.distributions.Normal(LAYER(x), 1 + x.exp()).log_prob(x).mean()

    assert_one_step(example, rows(), weights=LAYER.parameters())


SIZES = {
    "a mask": lambda h, k: h[k > 1],
    "a mask on the weights' result": lambda h, k: h[h[:, 0] > 0],
    "a mask that takes nothing": lambda h, k: h[k > 9].sum(0),
    "masked_select": lambda h, k: h.masked_select(k[:, None] > 0),
    "nonzero": lambda h, k: h[k.nonzero()[:, 0]],
    "unique": lambda h, k: h.sum() * k.unique(),
    "repeat_interleave": lambda h, k: h.repeat_interleave(k, dim=0),
    "int": lambda h, k: h.new_zeros(int(k.max()) + 1, 4).index_add(0, k, h),
    "item": lambda h, k: h * k.sum().item(),
}


@marks
@pytest.mark.parametrize("name", SIZES)
def test_a_size_may_depend_on_values(mark, name):
    batch = rows(*range(4, 12))
    keys = [torch.randperm(len(x)) % (3 + len(x) % 2) for x in batch]
    example = mark(lambda x, k: SIZES[name](LAYER(x), k).tanh())
    report = assert_like_loop(example, batch, keys, weights=LAYER.parameters())
    assert report.traced and not report.not_traced
    assert len(report.steps) <= 2  # a selection of one row, or none, may get its own trace


@marks
def test_edges_are_dropped_by_a_mask(mark):
    def spread(x, links):
        links = links[:, links[0] != links[1]]
        return x.index_add(0, links[1], LAYER(x)[links[0]]).mean(0)

    batch = rows(*range(4, 12))
    links = [torch.randint(len(x), (2, 9)) for x in batch]
    assert_one_step(mark(spread), batch, links, weights=LAYER.parameters())
