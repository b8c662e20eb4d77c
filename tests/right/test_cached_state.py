"""What an `lru_cache` hands out is state that the examples share."""

import functools

import pytest
import torch

import treefold as td

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("is_warm", [False, True], ids=["cold", "warm"])
@pytest.mark.parametrize("maxsize", [None, 4])
def test_a_counter_behind_a_cached_getter_counts_as_in_a_loop(maxsize, is_warm):
    layer, statistics = torch.nn.Linear(4, 4), functools.lru_cache(maxsize)(lambda: {"n": 0})

    def tick():
        statistics()["n"] += 1
        return statistics()["n"]

    def example(turns):
        h, seen = torch.ones(4), []
        for _ in range(turns):
            h = layer(h).tanh()
            h.sum().item()
            seen.append(tick())
        return seen

    model, batch = td.autobatch(example, stack=False), [1, 2, 3] * 10
    for _ in range(4):
        statistics.cache_clear()
        if is_warm:
            statistics()
        assert [n for seen in model(batch) for n in seen] == list(range(1, 61))
        assert statistics() == {"n": 60}
