"""Each fast path is taken on the product's defaults, which results alone would not show."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import treefold as td


class Chain(nn.Module):
    def __init__(self, mark=lambda x: x, width=4):
        super().__init__()
        self.cell, self.start = mark(nn.Linear(width, width)), torch.ones(width)

    def forward(self, length):
        x = self.cell(self.start * length)
        for _ in range(length):
            x = self.cell(x)
        return x


def assert_like_loop(model, batch):
    assert_close(model(batch), torch.stack(list(map(model.module, batch))))


def sentences(*lengths):
    return [torch.randn(n, 4) for n in lengths]


@pytest.mark.parametrize("mark", [td.batched, td.traced, lambda x: x])
@pytest.mark.on_default_path
def test_frequent_calls_take_a_shortcut(mark, counts):
    assert_like_loop(td.autobatch(Chain(mark)), [40] * 20)
    assert 0 < counts.general_calls < 60
    assert counts.plans == 1 and counts.steps <= 41 and not counts.looped_examples


@pytest.mark.parametrize("mark", [td.batched, td.traced, lambda x: x])
def test_a_later_batch_needs_no_probe_and_no_trace(mark, counts, always_batched):
    model = td.autobatch(Chain(mark, width=5))
    for _ in range(2):  # the second batch tries lockstep
        model([2, 3])
    before = counts.probes, counts.traces
    assert sum(before) > 0
    assert_like_loop(model, [4, 1, 2])
    assert (counts.probes, counts.traces) == before


def test_a_model_with_hundreds_of_traced_functions_traces_each_once(counts):
    layers = [td.traced(lambda x, k=k: x + k) for k in range(300)]
    model = td.autobatch(lambda x: sum(layer(x) for layer in layers), trace=False)
    model(sentences(2, 2))
    before = counts.traces
    assert before >= len(layers)
    assert_like_loop(model, sentences(2, 2))
    assert counts.traces == before


def test_a_model_that_is_one_traced_call_skips_the_tape(counts):
    layer = nn.Linear(4, 2)
    model = td.autobatch(td.traced(lambda x: layer(x).mean(0)))
    model(sentences(2, 3))
    plans = counts.plans
    assert_like_loop(model, sentences(5, 2, 4))
    assert (counts.untaped_batches, counts.plans) == (1, plans)
    (step,) = td.explain(model, sentences(5, 2, 4)).steps
    assert (counts.untaped_batches, step.rows, step.arguments) == (2, 3, "float32[*, 4]")


def test_weaves_are_not_recorded_again(counts):
    model = td.autobatch(Chain(td.batched))
    weaves = [model.weave(n) for n in (1, 2, 3)]
    before = counts.general_calls
    assert_close(model(weaves), torch.stack([model.module(n) for n in (1, 2, 3)]))
    assert counts.general_calls == before


def test_a_schedule_is_not_planned_again(counts):
    model = td.autobatch(Chain(td.batched))
    schedule, before = model.collate([1, 2, 3]), counts.plans
    assert_close(model(schedule), torch.stack([model.module(n) for n in (1, 2, 3)]))
    assert counts.plans == before == 1


@pytest.mark.on_default_path
def test_a_wide_layer_defers_its_gradient(counts):
    td.autobatch(Chain(td.batched, width=64))([3, 4]).sum().backward()
    assert counts.deferred_gradients > 0


def test_a_large_batch_without_gradients_uses_rows_again(counts):
    with torch.no_grad():
        td.autobatch(Chain(td.batched, width=256))(range(50, 150))
    assert counts.recycled_plans == 1


def test_examples_that_share_no_work_run_as_a_loop_and_explain_says_so(counts):
    def halve(x):
        for _ in range(60):
            x = (layer(x) / 2) * (x.sum().item() != 0)
        return x

    layer, batch = nn.Linear(4, 4), [torch.ones(4)]
    model = td.autobatch(halve)
    for _ in range(8):
        assert_like_loop(model, batch)
    assert counts.looped_examples > 0
    assert "plain loop, since they share too little work" in str(td.explain(model, batch))


@pytest.mark.fuses
def test_fused_steps_run_in_compiled_code_and_explain_says_so(counts):
    model = td.autobatch(Chain(td.batched), fuse=True)
    assert_like_loop(model, [3, 4])
    assert counts.compiled_steps == counts.steps == 5
    assert {step.how for step in td.explain(model, [3, 4]).steps} == {"compiled"}


@pytest.mark.on_default_path
def test_arithmetic_on_large_tensors_runs_call_by_call(counts):
    def overlap(x):
        y = x[:, None] - torch.arange(2.0**14)
        return (y.abs().clamp(max=3) * y.sign() + 1).square().sqrt().mul(2).sum(1).max()

    batch = [torch.randn(n) for n in range(2, 34)]
    torch.testing.assert_close(td.autobatch(overlap)(batch), torch.stack([*map(overlap, batch)]))
    assert counts.stretches
