"""What an `lru_cache` hands out is state that the examples share."""

import functools

import pytest
import torch

import treefold as td
from treefold._state.caches import CachedResults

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


@pytest.mark.usefixtures("always_batched")
@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("maxsize", [None, 1, 8])
def test_entries_that_a_later_example_adds_are_taken_back(maxsize, typed):
    layer = torch.nn.Linear(4, 4)

    @functools.lru_cache(maxsize, typed)
    def statistics(name, *, start=0):
        return {"n": start, "width": layer.in_features}

    def tick(name):
        own = statistics(name, start=10)
        own["n"] += 1
        return own["n"]

    def example(turns, name):
        for _ in range(turns):
            print(end="")
            layer(torch.ones(4)).sum().item()
        return tick(name)

    found = []
    for wrap in (lambda f: lambda *x: list(map(f, *x)), lambda f: td.autobatch(f, stack=False)):
        statistics.cache_clear()
        tick("old")
        found.append((wrap(example)([3, 1, 2, 1], ["old", "new", "new", "old"]), tick("new")))
    assert found[0] == found[1]


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("maxsize", [None, 6])
def test_a_cache_is_put_back_and_forward_without_a_call_of_its_function(maxsize, typed):
    def make(*args, **kwargs):
        calls.append(args)
        return [args, kwargs]

    calls, cached = [], functools.lru_cache(maxsize, typed)(make)
    given = [((), {}), ((1,), {}), (((1,),), {}), ((1.5, "a"), {}), ((2,), {"a": 1, "b": 2.0})]
    old = [cached(*args, **kwargs) for args, kwargs in given]
    before = (place := CachedResults(cached)).save()
    new = [cached(name) for name in "xyz"]
    after = place.save()
    place.put(before)
    assert place.holds(before) and cached.cache_info().currsize == len(given)
    assert all(cached(*args, **kwargs) is x for (args, kwargs), x in zip(given, old, strict=True))
    place.put(after)
    assert all(cached(name) is x for name, x in zip("xyz", new, strict=True))
    assert len(calls) == 8 and cached("w") == [("w",), {}]


@pytest.mark.parametrize("maxsize", [None, 4])
def test_a_cache_is_scanned_only_after_a_miss_or_a_fresh_start(maxsize, monkeypatch):
    cached = functools.lru_cache(maxsize)(lambda n: [n])
    cached(1)
    before = (place := CachedResults(cached)).save()
    with monkeypatch.context() as patch:
        patch.delattr(CachedResults, "_scan")
        cached(1)
        assert place.holds(before)
    cached.cache_clear()
    cached(1)
    assert not place.holds(before)
