"""A `for` whose body is all tensor code runs compiled, and gives a loop's values and gradients."""

import pytest
import torch
from like_a_loop import Programs
from torch import nn
from torch.testing import assert_close
from with_loop import assert_like_loop, rows

import treefold as td
from treefold._tuning import thresholds

pytestmark = [pytest.mark.fuses, pytest.mark.filterwarnings("ignore")]
torch.manual_seed(0)
ONE, TWO = LAYERS = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
SCANS, OTHERS = Programs(), Programs()
LENGTHS = 9, 5, 12, 1, 7


@pytest.fixture(autouse=True)
def _from_the_first_batch(monkeypatch):
    monkeypatch.setattr(thresholds, "is_lockstep_first", True)


@SCANS
def over_rows(x):
    h = ONE(x[0])
    for row in x[1:]:  # one example takes no turn
        h = TWO(h * row).tanh()
    return h


@SCANS
def over_positions_with_two_states(x):
    h, c, states = torch.zeros(4), x[0], []
    for i in range(len(x)):
        h, c = ONE(x[i] + c).tanh(), TWO(h) + c.sigmoid()
        y = TWO(h)
        states.append(y)
    return torch.stack(states), states[-1], y, c


@SCANS
def over_pairs_with_a_value_from_outside(x):
    h, scale = x[0], TWO(x.mean(0))
    for row, other in zip(x, x.flip(0)):  # noqa: B905
        h = (h * scale + row - other).sin()
    return h


@OTHERS
def a_state_that_grows(x):
    h = x[:1]
    for row in x:
        h = torch.cat([h, ONE(h[-1:] + row)])
    return h


@OTHERS
def a_state_whose_dtype_changes(x):
    h = torch.ones(4, dtype=torch.long)
    for row in x:
        h = h * ONE(row).tanh()
    return h


@OTHERS
def a_state_that_is_written_to(x):
    h = first = ONE(x[0])
    for row in x:
        h *= row
    return h, first


@OTHERS
def a_list_that_turns_read(x):
    h, states = x[0], [x[0]]
    for row in x:
        h = ONE(h + row + states[-1]).tanh()
        states.append(h)
    return states


@pytest.mark.parametrize("name", SCANS)
def test_it_is_a_scan(name, counts):
    assert_like_loop(SCANS[name], rows(*LENGTHS), weights=LAYERS.parameters(), fuse=True)
    assert counts.scans >= 6


@pytest.mark.parametrize("name", OTHERS)
def test_it_takes_its_turns_one_by_one(name, counts):
    assert_like_loop(OTHERS[name], rows(*LENGTHS), weights=LAYERS.parameters(), fuse=True)
    assert not counts.scans


def test_an_ignored_example_adds_nothing_to_a_gradient(counts):
    batch = rows(*LENGTHS)
    batch[2][3] = torch.nan
    found = td.autobatch(over_rows, stack=False, fuse=True)(batch)
    assert counts.scans
    gradients = [torch.autograd.grad(x.sum(), TWO.weight) for x in (found[0], over_rows(batch[0]))]
    assert_close(*gradients)


def test_a_second_derivative(counts):
    def twice(results):
        (first,) = torch.autograd.grad(results.square().sum(), TWO.weight, create_graph=True)
        return torch.autograd.grad(first.square().sum(), list(LAYERS.parameters()))

    batch = rows(*LENGTHS)
    expected = twice(torch.stack([over_rows(x) for x in batch]))
    assert_close(twice(td.autobatch(over_rows, fuse=True)(batch)), expected, rtol=1e-4, atol=1e-4)
    assert counts.scans
