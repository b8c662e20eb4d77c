import copy
import math
import pickle
import random
import re
import sys
import warnings
from collections import deque
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from models import TREES, assert_same, loop, steps
from torch import nn
from torch.testing import assert_close

import treefold as td
from treefold._tuning import counts


def sentences(*lengths):
    return [torch.randint(10, (n,)) for n in lengths or (3, 1, 6, 2, 5)]


class Classifier(nn.Module):
    offset = 0.0

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(10, 4), nn.Linear(4, 2)
        self.register_buffer("shift", torch.zeros(4))
        self.temperature, self.gain = 1.0, torch.tensor(1.0)
        self.history, self.stats = deque([1.0]), {"calls": 0, "scale": 1.0}

    def forward(self, words):
        x = self.embed(words) * self.history[-1] * self.stats["scale"] + self.shift + self.offset
        x = x * torch.tensor([self.gain])
        return self.head(x.sum(0) / len(x)) / self.temperature * (2 if self.training else 1)


def code_run_by(function):
    seen = set()
    sys.setprofile(lambda frame, *_: seen.add(frame.f_code))
    try:
        function()
    finally:
        sys.setprofile(None)
    return seen


def test_a_model_is_one_call_and_its_python_does_not_run_again():
    module, batch = Classifier(), sentences()
    model = td.autobatch(td.traced(module))
    assert list(model.state_dict()) == list(module.state_dict())
    assert_same(model(batch), loop(module, batch), module.parameters())
    assert Classifier.forward.__code__ not in code_run_by(lambda: model(sentences(7, 8, 4)))
    assert steps(model, batch) == [("Classifier", 5)]
    assert "len" not in globals()
    td.check(model, batch)


CHANGES = {
    "flag": lambda m: m.eval(),
    "attribute": lambda m: setattr(m, "temperature", 0.5),
    "buffer": lambda m: m.shift.add_(1),
    "new buffer": lambda m: setattr(m, "shift", torch.ones(4)),
    "weight": lambda m: setattr(m.head, "bias", nn.Parameter(torch.ones(2))),
    "layer": lambda m: setattr(m, "head", nn.Linear(4, 3)),
    "option of a layer": lambda m: setattr(m.embed, "padding_idx", 1),
    "dtype": lambda m: m.double(),
    "frozen": lambda m: m.embed.requires_grad_(False),
    "attribute over a default": lambda m: setattr(m, "offset", 2.0),
    "method of an instance": lambda m: setattr(m.head, "forward", lambda x: x[:2] + m.head.bias),
    "item of a deque": lambda m: m.history.append(3.0),
    "item beside a counter": lambda m: m.stats.update(scale=3.0),
    "tensor in a list": lambda m: m.gain.mul_(2),
    "hook": lambda m: m.head.register_forward_hook(lambda m, x, y: -y),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_trace_follows_the_model(name):
    module, batch = Classifier(), [*sentences(), torch.tensor([1, 1])]
    model = td.autobatch(td.traced(module))
    model(batch), model(batch)
    CHANGES[name](module)
    for _ in range(2):
        assert_same(model(batch), loop(module, batch), module.parameters())


def test_it_follows_closures_and_configuration_too():
    scale, config = 1.0, SimpleNamespace(offsets={"a": 0})
    model = td.autobatch(td.traced(lambda x: x.sum() * scale + config.offsets["a"]))
    batch = [torch.ones(2), torch.ones(3)]
    assert model(batch).tolist() == [2, 3]
    scale = 2.0
    assert model(batch).tolist() == [4, 6]
    config.offsets["a"] = 1
    assert model(batch).tolist() == [5, 7]


def test_an_attribute_that_examples_change_is_read_as_each_left_it():
    module = Classifier()
    traced = td.traced(module)

    def example(words):
        module.temperature = float(len(words))
        return traced(words)

    batch = sentences(*range(1, 12))
    assert_same(td.autobatch(example)(batch), loop(example, batch), module.parameters())


class Trees(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Embedding(10, 4), td.batched(nn.Linear(8, 4))

    @td.traced
    def leaf(self, word):
        return self.embed(torch.tensor(word))

    @td.traced
    def join(self, left, right, decay):
        return self.mix(torch.cat([left, right])).tanh() * decay

    def forward(self, tree, depth=1):
        if isinstance(tree, int):
            return self.leaf(tree)
        return self.join(*[self(child, depth + 1) for child in tree], 1 / depth)


def test_a_cell_in_a_recursion_takes_numbers_and_calls_operations():
    module = Trees()
    model = td.autobatch(module)
    assert steps(model, TREES) == [("leaf", 11), ("join", 4), ("join", 2), ("join", 1)]
    weaves = pickle.loads(pickle.dumps([model.weave(tree) for tree in TREES]))
    for batch in (TREES, weaves, model.collate(TREES)):
        assert_same(model(batch), loop(module), module.parameters())
    twin = copy.deepcopy(model).double()
    assert_same(twin(weaves), loop(twin.module), twin.parameters())


def test_it_serves_in_a_block():
    layer = nn.Linear(2, 2)
    block = td.Map(td.Vector(2) >> td.Function(td.traced(lambda x: layer(x).softmax(0))))
    batch = [[[1.0, 2.0]], [[0.0, 1.0], [3.0, 1.0]]]
    expected = layer(torch.tensor([x for item in batch for x in item])).softmax(1)
    compiler = td.Compiler.create(block)
    assert len(list(compiler.parameters())) == 2
    assert_same(compiler(batch).values, expected, layer.parameters())


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient)


def keeps(x, kept=SimpleNamespace()):  # noqa: B008
    kept.last = x * 2
    return kept.last.sum()


UNTRACEABLE = {
    "reads a tensor's values at test_traced.py": lambda x: x.sum() * max(x.tolist()),
    "size as a Python number at test_traced.py": lambda x: x.sum() / math.sqrt(len(x)),
    "uses a size": lambda x: sum(row for row in x),
    "random numbers with Python": lambda x: x.sum() + 0 * random.random(),
    "changes '__defaults__[0].last'": keeps,
    "random numbers with Python at": lambda x, rng=random.Random(0): x.sum() + (rng.random() > 2),  # noqa: B008
    "gives other results": lambda x: x.sum() * (2 if type(len(x)) is int else 3),
}


@pytest.mark.parametrize("reason", UNTRACEABLE)
def test_what_cannot_be_traced_is_recorded_and_explained(reason):
    weight, function = nn.Parameter(torch.ones(())), UNTRACEABLE[reason]
    traced, batch = td.traced(function, name="f"), [torch.randn(n) for n in (2, 5, 3, 7)]
    model = td.autobatch(lambda x: traced(x * weight))
    assert_same(model(batch), loop(lambda x: function(x * weight), batch), [weight])
    report = td.explain(td.autobatch(lambda x: traced(x * weight)), batch)
    assert reason in report.not_traced["f"] and re.search(
        "f is not (always )?traced: it ", str(report)
    )


@pytest.mark.parametrize("run", [loop, lambda f, batch: td.autobatch(f)(batch)])
def test_shared_values_reach_a_function_that_runs_as_python(run):
    scale, batch = torch.tensor(2.0), torch.rand(3, 2)
    counted = td.traced(lambda x, a, more, b: x * a * more[0] * b + 0 * random.random())

    def example(x):
        return counted(x, td.shared(scale), [td.shared(3)], b=td.shared(scale))

    assert_close(run(example, batch), batch * 12)


def test_a_custom_derivative_is_never_lost():
    weight = nn.Parameter(torch.ones(()))
    function, batch = td.traced(lambda x: Reverse.apply(x * weight).sum()), [torch.ones(2)]
    assert_same(td.autobatch(function)(batch), loop(function, batch), [weight])


def test_tracing_adds_no_gradient():
    layer, batch = nn.Linear(2, 1), torch.rand(3, 2)

    def trains(x):
        layer(x).sum().backward()
        return x

    td.autobatch(td.traced(trains))(batch)
    assert_close(layer.weight.grad[0], batch.sum(0))


@pytest.mark.filterwarnings("ignore:.*jit")
def test_a_scripted_layer_may_be_inside():
    module, batch = nn.Sequential(nn.Tanh(), torch.jit.script(nn.Linear(2, 2))), torch.rand(3, 2)
    assert_same(td.autobatch(td.traced(module))(batch), loop(module, batch), module.parameters())


def test_tracing_stops_while_an_attribute_keeps_changing(always_batched):
    module, batch = nn.LeakyReLU(), torch.randn(3, 2)
    model = td.autobatch(td.traced(module))
    for _ in range(10):
        module.negative_slope += 1
        assert_close(model(batch), module(batch))
    assert "'negative_slope', which keeps" in td.explain(model, batch).not_traced["LeakyReLU"]
    for _ in range(30):
        model(batch)
    assert steps(model, batch) == [("LeakyReLU", 3)]


HEADS = {"h0": 1.0, "h1": 2.0, 0: 3.0, 1: 4.0}


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, k: x.sum() * HEADS[f"h{k}"],
        lambda x, y, k: x.sum() * HEADS[k],
        lambda x, y, k: x.sum() + (k if isinstance(k, int) else 0),
        lambda x, y, k: x.sum() * (2 if x is y else 3),
        lambda x, y, k: x.std() + torch.tensor(x.shape).sum(),
    ],
)
def test_what_python_asks_of_an_argument_is_answered_for_each_call(function):
    xs = [torch.rand(n) for n in (1, 3, 2, 4)]
    model, columns = td.autobatch(td.traced(function)), (xs, [xs[1]] * 4, [0, 1, 1, 0])
    for _ in range(2):
        with warnings.catch_warnings(action="ignore"):
            assert_close(model(*columns), torch.stack([*map(function, *columns)]), equal_nan=True)


def test_a_function_that_reads_its_own_counter_is_not_traced():
    steps = 0

    def warming_up(x):
        nonlocal steps
        steps += 1
        return x.sum() * (steps > 1000)

    report = td.explain(td.autobatch(td.traced(warming_up)), [torch.ones(2)])
    assert report.not_traced == {"warming_up": "changes 'steps'"}


def test_a_branch_on_a_size_is_guarded():
    function = td.traced(lambda x: x.sum() if len(x) > 3 else -x.prod())
    model, batch = td.autobatch(function), [torch.rand(n) for n in (5, 2, 4, 3, 0, 6)]
    for _ in range(2):
        assert_close(model(batch), loop(function, batch))


def test_writes_through_views_are_followed():
    weight = nn.Parameter(torch.ones(()))

    def example(x):
        out = torch.zeros(len(x) + 1, 2)
        column = out[:, 1]
        out[1:] += x[:, None] * weight
        out.T[0].mul_(3)
        with torch.no_grad():
            out[0] = 5
        return column.sum() * out.square().sum()

    model, batch = td.autobatch(td.traced(example)), [torch.rand(n) for n in (2, 5, 3)]
    assert_same(model(batch), loop(example, batch), [weight])
    assert len(steps(model, batch)) == 1


def test_writes_reach_pending_and_real_arguments():
    double, weight = td.traced(lambda x: x.mul_(2).sum()), nn.Parameter(torch.ones(()))

    def example(n):
        real, pending = torch.ones(n), torch.ones(n) * weight
        return double(real) + double(pending) + real.sum() + pending.sum()

    assert_same(td.autobatch(example)([2, 3, 4]), loop(example, [2, 3, 4]), [weight])


@pytest.mark.parametrize("mark", [lambda x: x, td.traced], ids=["unmarked", "traced"])
class TestBothWays:
    def test_results_per_token_are_ragged_whatever_the_sizes(self, mark):
        embed = nn.Embedding(10, 4)
        model = td.autobatch(mark(lambda words: {"tokens": td.ragged(embed(words))}))
        for batch in (sentences(), sentences(2, 2), sentences(0, 3), sentences(4)):
            result = model(batch)["tokens"]
            assert result.lengths.tolist() == list(map(len, batch))
            assert_same(result.values, embed(torch.cat(batch)), embed.parameters())
        with pytest.raises(ValueError, match=r"td\.ragged"):
            td.autobatch(mark(embed))(sentences())

    def test_an_index_cannot_reach_another_example(self, mark):
        weight = nn.Parameter(torch.ones(()))
        model = td.autobatch(mark(lambda x, i: (x * weight)[i].sum()))
        rows = [torch.ones(n) for n in (5, 2, 4)]
        assert model(rows, torch.tensor([[4], [-2], [0]])).tolist() == [1, 1, 1]
        with pytest.raises(IndexError) as caught:
            model(rows, torch.tensor([[4], [2], [0]]))
        assert caught.value.example_index == 1

    def test_sizes_that_do_not_fit_raise_as_in_a_loop(self, mark):
        weight = nn.Parameter(torch.ones(()))
        model = td.autobatch(mark(lambda x, y: (x * weight + y).sum()))
        assert model(*[[torch.ones(n) for n in (3, 4)]] * 2).tolist() == [6, 8]
        with pytest.raises(RuntimeError, match="must match") as caught:
            model([torch.ones(n) for n in (3, 2, 4)], [torch.ones(n) for n in (3, 4, 2)])
        assert caught.value.example_index == 1

    def test_a_new_size_needs_no_probe(self, mark):
        model = td.autobatch(mark(Classifier()))
        model(sentences())
        before = counts.traces
        assert model(sentences(11, 12, 13)).shape == (3, 2)
        assert counts.traces == before

    def test_a_long_example_has_steps_of_its_own(self, mark):
        embed = nn.Embedding(10, 4)
        model = td.autobatch(mark(lambda words: (embed(words) @ embed(words).T).softmax(1).sum()))
        assert {rows for _, rows in steps(model, sentences(3, 4, 400, 5, 2))} <= {1, 4, 2, 8}

    def test_each_gives_a_keyword_a_value_for_each_example(self, mark):
        embed, batch = nn.Embedding(10, 4), sentences()
        function = mark(lambda *, words, scale, shift: embed(words).mean(0) * scale + shift)
        model, scales = td.autobatch(function), [1.0, 2.0, 3.0, 4.0, 5.0]
        keywords = {"words": td.each(batch), "scale": td.each(iter(scales)), "shift": 1}
        expected = [function(words=x, scale=y, shift=1) for x, y in zip(batch, scales, strict=True)]
        for _ in range(2):
            assert_close(model(**keywords), torch.stack(expected))
        td.check(model, **keywords)
        with pytest.raises(ValueError, match=r"different numbers of examples: \[5, 1\]"):
            model(words=td.each(batch), scale=td.each([1.0]), shift=1)

    def test_a_cache_that_grows_shares_its_steps(self, mark):
        embed, layer = nn.Embedding(10, 4), nn.Linear(4, 4)
        step = mark(
            lambda cache: torch.cat([cache, layer((cache @ cache[-1]).softmax(0) @ cache)[None]])
        )

        def example(words):
            cache = embed(words)
            for _ in range(3):
                cache = step(cache)
                if cache.sum() > 100:
                    break
            return cache[-1]

        model, batch = td.autobatch(example), sentences(3, 2, 6, 7, 5)
        assert_same(model(batch), loop(example, batch), [embed.weight, layer.weight])
        assert {rows for _, rows in steps(model, batch)} == {5}


def test_explain_says_how_each_step_ran():
    embed = nn.Embedding(10, 4)
    model = td.autobatch(lambda words: embed(words).softmax(0).median(0).values, trace=False)
    hows = [step.how for step in td.explain(model, sentences(1, 3)).steps]
    assert hows[:2] == ["packed", "padded, 33% padding"]
    assert hows[2].startswith("singly: median at test_traced.py:")


def test_a_model_that_mostly_runs_singly_warns_once_with_the_line():
    embed = nn.Embedding(10, 4)
    model = td.autobatch(lambda words: embed(words).unique().sum(), trace=False)
    batch = sentences(*range(1, 9))
    with torch.no_grad(), pytest.warns(UserWarning, match=r"one at a time.* at test_traced.py:\d+"):
        model(batch)
    with torch.no_grad(), warnings.catch_warnings(action="error"):
        model(batch)
        td.autobatch(lambda words: F.relu(embed(words)).sum())(batch)


def test_a_trace_that_fails_warns_once_with_the_line():
    embed = nn.Embedding(10, 4)
    model = td.autobatch(td.traced(lambda words: sum(row for row in embed(words))))
    with pytest.warns(UserWarning, match=r"not traced.* Python number at test_traced.py:\d+"):
        model(batch := sentences(*range(2, 10)))
    with warnings.catch_warnings(action="error"):
        model(batch)
