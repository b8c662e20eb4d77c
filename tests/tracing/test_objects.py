"""Objects are arguments and results of traces, and what a trace changes in them is written back."""

from collections import OrderedDict, UserDict, defaultdict, namedtuple
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from with_loop import assert_like_loop, assert_one_step, rows

import treefold as td
from treefold._tuning import thresholds

LAYER = nn.Linear(4, 4)
Pair = namedtuple("Pair", "x scale")


@pytest.fixture(autouse=True, params=[1, 1000], ids=["matched", "walked"])
def _matchers(request, monkeypatch):
    monkeypatch.setattr(thresholds, "matcher_calls", request.param)


@dataclass(slots=True, frozen=True)
class Slotted:
    x: torch.Tensor
    scale: float


class Stored:
    """Keeps its attributes in a dictionary of its own, as graph libraries do."""

    def __init__(self, **items):
        self.__dict__["store"] = UserDict(items)

    def __getattr__(self, name):
        if name not in self.__dict__.get("store", ()):
            raise AttributeError(name)
        return self.store[name]


@dataclass
class Cache:
    keys: list = field(default_factory=list)
    seen: int = 0


def contents(x):
    """Turn objects into lists and dictionaries that `assert_close` can compare."""
    if isinstance(x, str):
        return list(x.encode())
    if isinstance(x, dict):
        return {key: contents(y) for key, y in x.items()}
    if isinstance(x, list | tuple):
        return [contents(type(x).__name__), *map(contents, x)]
    if isinstance(x, torch.Tensor | int | float) or x is None:
        return x
    names = getattr(x, "__slots__", None) or vars(x)
    return {type(x).__name__: {name: contents(getattr(x, name)) for name in names}}


@pytest.mark.parametrize("cls", [SimpleNamespace, Pair, Slotted, Stored])
@pytest.mark.parametrize("mark", [lambda f: f, td.traced], ids=["wrapped", "traced"])
def test_an_object_is_an_argument_and_a_result(cls, mark):
    def example(given):
        return cls(x=LAYER(given.x).tanh() * given.scale, scale=given.scale + 1)

    batch = [cls(x=x, scale=len(x) / 2) for x in rows()]
    assert_one_step(mark(example), batch, weights=LAYER.parameters(), view=contents)


def _appends(cache, y):
    cache.keys.append(y)
    cache.seen += len(y)


CHANGES = {
    "append": _appends,
    "replace": lambda cache, y: cache.keys.__setitem__(0, torch.cat([cache.keys[0], y])),
    "pop": lambda cache, y: cache.keys.pop(),
    "add an attribute": lambda cache, y: setattr(cache, "extra", OrderedDict(b=y, a=None)),
    "delete an attribute": lambda cache, y: delattr(cache, "old"),
    "write to a tensor": lambda cache, y: cache.keys[0].mul_(2),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.filterwarnings("ignore")
def test_changes_to_an_argument_are_written_back(change):
    def example(x, cache):
        CHANGES[change](cache, y := LAYER(x).tanh())
        return y.sum(0), cache

    caches = [Cache([x], len(x)) for x in rows(2, 2, 5, 1, 3, 8)]
    for cache in caches:
        cache.old = defaultdict(list)
    report = assert_like_loop(example, rows(), caches, weights=LAYER.parameters(), view=contents)
    assert change == "write to a tensor" or len(report.steps) == 1


def test_a_returned_argument_is_the_callers_own_object():
    def step(x, cache):
        _appends(cache, LAYER(x).tanh())
        return cache, cache.keys

    def example(x):
        returned, keys = step(x, cache := Cache())
        return sum(keys[0]), returned is cache and keys is cache.keys

    assert "step" in assert_like_loop(example, rows()).traced


@pytest.mark.filterwarnings("ignore")
def test_examples_that_change_one_object_see_each_others_changes():
    def example(x, cache):
        cache.seen += len(x)
        return LAYER(x).sum(0) * cache.seen

    model, batch = td.autobatch(example), rows()
    for _ in range(2):
        model(batch, [Cache() for _ in batch])
    expected = torch.stack([*map(example, batch, [Cache()] * 6)])
    assert_close(model(batch, [shared := Cache()] * 6), expected)
    assert shared.seen == sum(map(len, batch))


def test_one_list_in_two_places_is_not_taken_for_two():
    def example(x, both):
        both.first.append(LAYER(x).tanh())
        return sum(y.sum() for y in both.second) + x.sum()

    batch = [SimpleNamespace(first=(own := []), second=own if i % 2 else []) for i in range(6)]
    assert_like_loop(example, rows(), batch, weights=LAYER.parameters(), view=contents)


def test_a_result_keeps_what_it_has_beside_its_items():
    model = td.autobatch(lambda x: defaultdict(list, h=LAYER(x).tanh()), stack=False)
    for _ in range(2):
        assert all(x["other"] == [] for x in model(rows()))


def test_a_string_parts_the_calls_only_if_it_is_used():
    batch = [{"x": x, "id": f"id{len(x)}", "kind": "ab"[len(x) % 2]} for x in rows()]
    assert_one_step(lambda given: (LAYER(given["x"]).sum(), given["id"]), batch, view=contents)
    report = assert_like_loop(
        lambda given: LAYER(given["x"]).sum() * (2 if given["kind"] == "a" else 3),
        batch,
        view=contents,
    )
    assert report.traced and len(report.steps) == 2


def test_a_cache_grows_through_a_loop_of_traced_calls():
    def step(x, cache):
        _appends(cache, LAYER(x))
        cache.keys[:] = [torch.cat(cache.keys)]
        return (x @ cache.keys[0].T).softmax(-1) @ cache.keys[0]

    def example(x):
        cache = Cache()
        for _ in range(len(x)):
            x = step(x, cache)[-1:]
        return x, cache

    report = assert_like_loop(example, rows(), weights=LAYER.parameters(), view=contents)
    assert "step" in report.traced
