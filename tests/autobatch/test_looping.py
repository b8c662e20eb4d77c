"""A model that gains nothing from batching runs as a loop, and only rounding shows it."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from models import Outside, assert_same, loop
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import treefold as td
from treefold._model import base
from treefold._tuning import thresholds


def test_where_nothing_batches_later_batches_are_loops():
    layer, kinds = nn.Linear(2, 2), []

    def chain(x):
        for _ in range(120):
            x = layer(x).tanh()
        kinds.append(x.__class__ is torch.Tensor)
        return x

    model, one, many = td.autobatch(chain), torch.ones(1, 2), torch.ones(4, 2)
    for batch in (one, one, many):
        assert_same(model(batch), loop(lambda x: chain(x), batch), layer.parameters())
    assert kinds[:4:2] == [False, True] and not kinds[4]


def looped_batches(example, batches):
    """For each batch, whether it ran as a plain loop."""
    kinds = Outside()

    def watched(x):
        kinds.append((result := example(x)).__class__ is torch.Tensor)
        return result

    model = td.autobatch(watched, trace=False)
    return [(model(batch), kinds[-1])[1] for batch in batches]


@pytest.mark.parametrize(("width", "loops"), [(2, True), (1024, False)])
def test_small_steps_are_worth_it_only_for_large_weights(width, loops):
    layer = nn.Linear(width, width)

    def chain(x):
        for _ in range(120):
            x = layer(x).tanh()
        return x

    assert looped_batches(chain, [torch.ones(2, width)] * 4)[-1] == loops


def test_a_model_that_keeps_probing_becomes_a_loop():
    layer = nn.Linear(1024, 1024)
    batches = [torch.rand(32, 1024) for _ in range(8)]
    with pytest.warns(UserWarning, match="will run as a plain loop"):
        looped = looped_batches(lambda x: F.leaky_relu(layer(x), x[0].item()), batches)
    assert not any(looped[:4]) and looped[-1]
    with warnings.catch_warnings(action="error"):
        assert not any(looped_batches(lambda x: F.leaky_relu(layer(x), 0.1), batches))


class Chain(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.layer, self.dropout, self.looped = nn.Linear(4, 4), nn.Dropout(dropout), []

    def forward(self, x, length=120, end=lambda x: x):
        for _ in range(length):
            x = self.layer(x).tanh()
        self.looped.append(x.__class__ is torch.Tensor)
        return end(self.dropout(self.dropout(x) + 1))


def test_one_seed_gives_the_same_draws_in_every_batch():
    model, batch = td.autobatch(chain := Chain(0.5)), torch.rand(2, 4)
    results = []
    for _ in range(6):
        torch.manual_seed(1)
        results.append(model.train()(batch))
        assert not chain.looped[-1]
        model.eval()(batch)
    assert chain.looped[-1]
    assert_close(results, results[:1] * 6)


def test_a_loop_that_draws_is_the_last():
    model, batch = td.autobatch(chain := Chain()), torch.rand(1, 4)
    for end in (torch.neg, torch.rand_like, torch.neg):
        model(batch, end=end)
    assert chain.looped == [False, True, False]


def test_a_model_that_must_stay_batched_is_told_that_a_loop_is_faster():
    with pytest.warns(UserWarning, match=r"test_looping.py:\d+ .* a loop would be faster"):
        td.autobatch(Chain(0.5))(torch.rand(8, 4), length=td.each([400] + [1] * 7))


@pytest.mark.parametrize("reentrant", [False, True])
def test_both_runs_of_a_checkpoint_are_batched(reentrant):
    model, batch = td.autobatch(chain := Chain()), torch.rand(1, 4, requires_grad=True)
    model(batch)
    checkpoint(model, batch, use_reentrant=reentrant).square().sum().backward()
    model(batch)
    assert chain.looped == [False, False, False, True]


@pytest.mark.fuses
def test_nor_does_the_second_run_of_a_traced_model_take_another_way():
    layer, batch = nn.Linear(4, 4), torch.rand(3, 2, 4)
    model = td.autobatch(td.traced(lambda x: layer(x).tanh().sum(0)), fuse=True)
    result = checkpoint(model, list(batch), use_reentrant=False)
    assert_same(result, layer(batch).tanh().sum(1), layer.parameters())


def test_a_low_limit_counts_the_same_in_every_batch():
    model = td.autobatch(Chain(), max_calls=300)
    for _ in range(3):
        result = model(torch.rand(1, 4), end=lambda x: x * sum(x.dim() for _ in range(100)))
    assert result.shape == (1, 4)


def test_a_loop_has_the_limits_too(monkeypatch):
    def forks(x):
        return td.fork(forks, [x])

    def calls(x):
        while True:
            x = chain.layer(x)

    monkeypatch.setattr(base, "MAX_CALLS", 1000)
    model, batch = td.autobatch(chain := Chain(), max_calls=1000), torch.rand(1, 4)
    model(batch)
    with pytest.raises(RecursionError, match="more than 100 deep"):
        model(batch, end=forks)
    with pytest.raises(RuntimeError, match="more than 1,000 calls"):
        model(batch, end=calls)
    assert chain.looped == [False, True, True]


@pytest.mark.filterwarnings("error")
def test_one_odd_batch_does_not_end_batching():
    model, batch = td.autobatch(chain := Chain()), torch.rand(64, 4)
    for lengths in ([20] * 64, [200] + [1] * 63, [20] * 64):
        model(batch, length=td.each(lengths))
    assert not any(chain.looped)


def test_lone_requests_to_a_server_run_as_a_loop_and_crowds_do_not(counts):
    layer = nn.Linear(256, 256)

    def request(x):
        for _ in range(20):
            x = layer(x).tanh()
        return x

    model, batch = td.autobatch(request), torch.rand(64, 256)
    with model.serve() as server:
        results = [server.submit(x).result() for x in batch[:20]]
    assert counts.looped_examples > 10
    assert_close(torch.stack(results), request(batch[:20]))
    counts.looped_examples = 0
    assert_close(torch.stack(list(model.stream(batch))), request(batch))
    assert not counts.looped_examples


def test_a_stream_that_gains_nothing_becomes_a_loop(counts):
    chain, batch = Chain(), torch.rand(30, 4)
    results = list(td.autobatch(chain).stream(batch, max_examples=1))
    assert counts.looped_examples > 20
    assert_close(torch.stack(results), chain(batch))


def test_a_number_among_results_gets_the_widest_dtype():
    model = td.autobatch(chain := Chain())
    for _ in range(2):
        result = model(torch.rand(1, 4), end=lambda x: [torch.ones(()).half(), x.sum(), 1234.5])
        assert result.values[2] == 1234.5
    assert chain.looped == [False, True]


def wary(x):
    warnings.warn("started", stacklevel=1)
    return x


def chatty(x):
    print("started")
    return x


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("first", "gives_up"), [(torch.clone, True), (chatty, False), (wary, False)]
)
def test_a_hopeless_batch_starts_again_as_a_loop_unless_that_could_show(
    first, gives_up, counts, monkeypatch, capsys
):
    layer = nn.Linear(2, 2)

    def fussy(x, log):
        x = first(x)
        for _ in range(60):
            x = layer(x).tanh()
            log.append(x[0].item() > 0)
        return x

    monkeypatch.setattr(thresholds, "loss_before_loop", 100)
    xs, logs, expected = list(torch.randn(3, 2)), [[], [], []], [[], [], []]
    found = td.autobatch(fussy)(xs, logs)
    assert counts.looped_examples == 3 * gives_up and (counts.plans < 30) == gives_up
    assert capsys.readouterr().out.count("started") == 3 * (first is chatty)
    assert_same(found, torch.stack(list(map(fussy, xs, expected))), layer.parameters())
    assert logs == expected


@pytest.mark.filterwarnings("ignore")
def test_a_model_that_has_lost_is_not_recorded_again_after_lockstep_refuses_it(counts):
    layer = nn.Linear(2, 2)

    def steps(x):
        for _ in range(120):
            yield (x := layer(x).tanh())[0].item()

    model, xs = td.autobatch(lambda x: sum(steps(x))), torch.randn(2, 2)
    first, plans = model(xs), counts.plans
    assert_close(model(xs), first)
    assert counts.plans == plans and counts.looped_examples == 2


@pytest.mark.parametrize(("size", "loops"), [(4, False), (500, True)])
def test_single_calls_on_large_tensors_of_varying_size_become_a_loop(size, loops):
    layer = nn.Linear(2048, 2048)  # which repays batching, if nothing else costs

    def pairs(x):
        scores = x[:, None] - x + layer(x.mean().expand(2048)).mean()
        for _ in range(12):
            scores = (scores * x).softmax(0)
        return scores.sum()

    batch = [torch.rand(size + i % 8) for i in range(32)]
    with warnings.catch_warnings(action="ignore"):
        assert looped_batches(pairs, [batch] * 3)[-1] == loops


def test_a_step_that_is_mostly_padding_does_not_wait_for_its_kernels(counts):
    layer = nn.Linear(8, 8)

    def pairs(x):
        scores = torch.einsum("iad,jbd->iajb", layer(x), x)
        for _ in range(3):
            scores = (scores * scores.amax(3, keepdim=True)).tanh()
        return scores.mean()

    model = td.autobatch(pairs)
    batch = [torch.rand(8 + 2 * i, 20 - i, 8) for i in range(16)]
    with warnings.catch_warnings(action="ignore"):
        for _ in range(4):
            model(batch)
    assert counts.looped_examples


def test_stretches_that_run_one_call_at_a_time_count_as_no_gain(counts):
    layers = nn.Sequential(*[nn.Conv1d(8, 8, 3, padding=2**i, dilation=2**i) for i in range(8)])

    def residual(x):
        for layer in layers:
            x = (x + layer(x).relu() * 2).tanh()
        return x.mean()

    model = td.autobatch(residual, fuse=False)
    batch = [torch.rand(1, 8, 4000 + i) for i in range(32)]
    with warnings.catch_warnings(action="ignore"):
        for _ in range(8):
            model(batch)
    assert counts.stretches and counts.looped_examples
