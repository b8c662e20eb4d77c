"""What a stream pulls, keeps and leaves behind."""

import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from models import Outside
from torch import nn
from torch.testing import assert_close

import treefold as td
from treefold._record import evaluator
from treefold._tuning import thresholds


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.running = nn.Linear(3, 3), Outside()

    def forward(self, length, scale=1):
        h = torch.ones(3) * scale
        self.running.append(key := object())
        try:
            for _ in range(length):
                h = self.layer(h).tanh()
                assert h.sum() < 9
            return h
        finally:
            self.running.remove(key)


def test_it_pulls_only_what_it_needs_and_unwinds_when_left():
    module, pulled = Decoder(), []
    source = (pulled.append(i) or 1 + 5 * (i % 4) for i in itertools.count())
    stream = td.autobatch(module).stream(source, max_examples=4, scale=2)
    assert not pulled
    assert_close(next(stream), module(1, 2))
    assert len(pulled) == 4 and len(module.running) == 3
    del stream
    assert not module.running


def test_new_examples_pass_a_slow_one_but_only_so_far(always_batched):
    model = td.autobatch(Decoder())
    unordered = model.stream([50, 1, 1, 1], max_examples=2, ordered=False)
    assert [index for index, _ in unordered] == [1, 2, 3, 0]
    next(model.stream(source := iter([200] + [0] * 999), max_examples=2))
    assert 960 < len(list(source)) < 990


@pytest.mark.on_default_path
def test_examples_that_come_later_share_steps_with_earlier_ones():
    rows = Outside()
    step = td.batched(lambda x: rows.append(len(x)) or x - 1, mixes_rows=True)

    def count_down(x):
        while (x := step(x)) > 0:
            pass

    list(td.autobatch(count_down).stream([30, 30, *[5] * 5], max_examples=3))
    assert list(rows).count(3) >= 25


def test_the_callers_code_runs_as_usual_and_may_change_the_model():
    module = Decoder()
    stream = td.autobatch(module).stream([1, 400, 2], ordered=False)
    _, first = next(stream)
    assert type(first) is torch.Tensor and not first.requires_grad
    module(2).sum().backward()
    assert_close(td.autobatch(module)([2])[0], module(2))
    torch.optim.SGD(module.parameters(), 0.5).step()
    assert_close(dict(stream)[1], module(400))


def test_it_keeps_the_autocast_in_which_it_was_made():
    with torch.autocast("cpu"):
        stream = td.autobatch(Decoder()).stream([1, 3])
    assert [(x.dtype, torch.is_autocast_enabled("cpu")) for x in stream] == [
        (torch.bfloat16, False)
    ] * 2


def test_errors_come_after_the_results_before_them():
    def source():
        yield from [5, 1]
        raise OSError("unreadable")

    model = td.autobatch(Decoder())
    for examples, error in [(source(), OSError), ([5, 1, None, 9], TypeError)]:
        found = []
        with pytest.raises(error):
            found.extend(model.stream(examples))
        assert_close(found, [model.module(5), model.module(1)])
        assert not model.module.running


def test_values_that_an_example_keeps_or_writes_are_real_when_its_result_comes():
    def fill(job):
        job.kept = model.layer(torch.ones(3) * job.number)
        job.target[1:] = job.kept[:2] * model(job.number)[0].item()
        return SimpleNamespace(inside=job.kept + 1)

    model = Decoder()
    jobs = [SimpleNamespace(number=i, target=torch.zeros(3)) for i in range(9)]
    for job, result in zip(jobs, td.autobatch(fill).stream(jobs, max_examples=4), strict=True):
        twin = SimpleNamespace(number=job.number, target=torch.zeros(3))
        assert_close(result.inside * 1, fill(twin).inside)
        assert_close((job.kept * 1, job.target), (twin.kept, twin.target))


def test_a_write_through_numpy_is_seen():
    def example(i):
        (x := double(1.0)).numpy()[...] = 2 + i % 2
        return double(x)

    double = td.batched(lambda x: 2 * x)
    found = list(td.autobatch(example).stream(range(4), return_exceptions=True))
    assert found == [4, 6, 4, 6]


def test_it_lets_go_of_examples_and_results():
    module = Decoder()
    model, refs = td.autobatch(lambda x: module(int(x[0])) + x), []
    source = (refs.append(weakref.ref(x := torch.ones(3) * (i % 7))) or x for i in range(300))
    stream = model.stream(source, max_examples=4)
    refs += map(weakref.ref, itertools.islice(stream, 250))
    gc.collect()
    assert sum(x() is not None for x in refs) < 30


def test_examples_with_gradients_inside_do_not_make_it_grow(monkeypatch):
    def force(length):
        with torch.enable_grad():
            x = torch.ones(3, requires_grad=True)
            return torch.autograd.grad((module(length) * x).sum(), x)[0]

    sizes, size = [], evaluator.Evaluator._size
    monkeypatch.setattr(evaluator.Evaluator, "_size", lambda x: sizes.append(size(x)) or sizes[-1])
    monkeypatch.setattr(thresholds, "garbage_bytes", 2**16)
    monkeypatch.setattr(thresholds, "freed_bytes", 2**16)
    monkeypatch.setattr(thresholds, "max_garbage_bytes", 2**16)
    module, lengths = Decoder(), [1 + i % 5 for i in range(200)]
    assert_close(list(td.autobatch(force).stream(lengths, max_examples=4)), [*map(force, lengths)])
    assert max(sizes) < 2**18


def test_blocks_keywords_for_each_and_another_thread():
    total = td.Compiler.create(td.Map(td.Scalar()) >> td.Sum())
    stream = total.stream([[1, 2], "x", [], [4]], max_examples=2, return_exceptions=True)
    assert next(stream) == 3
    with ThreadPoolExecutor() as pool:
        error, *rest = pool.submit(list, stream).result()
    assert error.example_index == 1 and rest == [0, 4]

    model = td.autobatch(Decoder())
    stream = model.stream([1, 9], scale=td.each([2, 3]))
    assert_close(next(stream), model.module(1, 2))
    with ThreadPoolExecutor() as pool, pytest.raises(RuntimeError, match="one thread"):
        pool.submit(next, stream).result()


@pytest.mark.parametrize("examples, options", [("text", {}), (3, {}), ([], {"max_examples": 0})])
def test_bad_arguments_are_refused_at_once(examples, options):
    with pytest.raises((TypeError, ValueError)):
        td.autobatch(Decoder()).stream(examples, **options)


@pytest.mark.parametrize("how", ["data", "attribute", "replaced"])
def test_examples_that_start_later_see_any_change_to_the_model(how):
    class Scaled(Decoder):
        scale = 1.0

        @td.traced
        def step(self, x):
            return self.layer(x) * self.scale

        def forward(self, length):
            super().forward(length)
            return self.step(self.layer(torch.ones(3)) * self.layer.bias.exp())

    module = Scaled()
    model = td.autobatch(module)
    stream = model.stream([30, 1, 1, 1], max_examples=2, ordered=False)
    next(stream)
    if how == "data":
        module.layer.bias.data.mul_(5)
    else:
        setattr(module, *[("scale", 3.0), ("layer", nn.Linear(3, 3))][how == "replaced"])
    assert_close([dict(stream)[3], model([1])[0]], [module(1)] * 2)


def test_odd_inputs_and_exceptions_fail_alone():
    @dataclass(frozen=True)
    class Frozen(Exception):
        def __len__(self):
            return 0

    def example(x):
        if x is None:
            raise Frozen
        return layer(layer(x) + layer(torch.ones(3)))

    layer, x = td.batched(nn.Linear(3, 3)), torch.ones(3)
    examples = [x, None, x.to("meta"), x.to_sparse(), x * 2]
    found = list(td.autobatch(example).stream(examples, return_exceptions=True))
    assert_close([found[0], found[4]], [example(x), example(x * 2)])
    assert type(found[1]) is Frozen and isinstance(found[2], Exception)


def test_an_error_in_cpp_after_the_reader_has_moved_on_its_stack():
    score = td.batched(nn.Linear(2, 1))

    def example(reads):
        for _ in range(reads):
            score(torch.ones(2)).item()
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            torch.ones(2, 3) @ torch.ones(2, 3)
        return reads

    results = td.autobatch(example).stream(range(20), max_examples=8)

    def from_depth(depth):
        return next(map(from_depth, [depth - 1])) if depth else next(results)

    assert [from_depth(7 * i % 50) for i in range(20)] == list(range(20))


@pytest.mark.filterwarnings("ignore:the examples run one after another")
def test_examples_that_step_large_environments_can_start_again_late_in_a_stream(always_batched):
    def example(environment):
        environment.steps += 1
        log.append(environment.number)
        x = double(float(environment.steps))
        if environment.number == 9:  # which only a loop gets right
            x.numpy()[...] = 7
        return double(x)

    log, double = [], td.batched(lambda x: 2 * x)
    environments = [
        SimpleNamespace(number=i, steps=0, board=[[] for _ in range(50)]) for i in range(12)
    ]
    found = list(td.autobatch(example).stream(environments, max_examples=4))
    assert found == [4] * 9 + [14, 4, 4]
    assert log == list(range(12)) and {x.steps for x in environments} == {1}
