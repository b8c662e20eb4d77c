"""A write to a tensor that an example left in an object is never silently missed by its views."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import treefold as td

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("always_batched")]
LAYER = torch.nn.Linear(4, 4)


@pytest.mark.parametrize("trace", [True, False])
@torch.no_grad()
def test_a_view_raises_once_its_base_has_been_written_to(trace):
    def example(state, x):
        state.all = LAYER(x).tanh()
        state.head = state.all[:2]
        return state.all.sum()

    model = td.autobatch(example, trace=trace)
    for _ in range(3):
        model(states := [SimpleNamespace() for _ in range(4)], torch.randn(4, 4))
        states[0].all.zero_()
        assert not states[0].all.any()
        assert_close(states[1].head, states[1].all[:2])
        with pytest.raises(RuntimeError, match="Leave a clone"):
            states[0].head + 1


@torch.no_grad()
def test_parts_that_do_not_overlap_may_be_written_to():
    def example(state, x):
        state.first, state.second = LAYER(x).tanh().chunk(2)
        return x.sum()

    states, batch = [SimpleNamespace() for _ in range(4)], torch.randn(4, 4)
    td.autobatch(example, trace=False)(states, batch)
    states[0].first.zero_()
    assert_close(states[0].second, LAYER(batch[0]).tanh()[2:])
