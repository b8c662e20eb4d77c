"""Caches and other large values that go from one round to the next, and stay where they are."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import treefold as td
from treefold._ragged.room import appended
from treefold._tuning import thresholds

WIDTH, HEADS = 8, 2


class Decoder(nn.Module):
    """Attends over a cache, and over a source that never changes. A seed picks how."""

    def __init__(self, seed):
        super().__init__()
        self.embed, self.mix = nn.Embedding(20, WIDTH), nn.Linear(WIDTH, 4 * WIDTH)
        self.head, choose = nn.Linear(2 * WIDTH, WIDTH), random.Random(seed).choice
        self.attend = choose([self.grouped, self.repeated, self.written_out])
        self.window, self.branches = choose([100, 100, 5]), choose([False, True])

    def grouped(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    def repeated(self, q, k, v):
        k, v = (x[:, None].expand(-1, 2, -1, -1).flatten(0, 1) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v)

    def written_out(self, q, k, v):
        return (q.view(HEADS, 2, -1) @ k.mT / 2).softmax(-1) @ v

    def step(self, h, keys, values, source):
        k, v, q = self.mix(h).view(4 * HEADS, 1, -1).split([HEADS, HEADS, 2 * HEADS])
        keys, values = torch.cat([keys, k], 1), torch.cat([values, v], 1)
        h = self.head(self.attend(q, keys, values).flatten()) + (source @ h).softmax(0) @ source
        return h.tanh(), keys[:, -self.window :], values[:, -self.window :]

    def forward(self, words, turns):
        source = self.embed(words)
        keys = source.view(-1, HEADS, WIDTH // HEADS).transpose(0, 1)
        states, scores = [(source.mean(0), keys, keys.sin())], []
        for _ in range(turns):
            is_back = self.branches and scores[-1:] > [0]  # so an old cache grows a second time
            states.append(self.step(*states[max(len(states) - 1 - is_back, 0)], source))
            scores += states[-1][0].tolist()[:1]
        return states[-1], states[len(states) // 2], scores


@pytest.mark.usefixtures("always_batched")
@pytest.mark.parametrize("case", range(10))
def test_caches_give_the_loops_values(case, monkeypatch):
    rng = random.Random(case)
    monkeypatch.setattr(thresholds, "carried_numbers", rng.choice([1, 1, 80]))
    for name in rng.sample(["garbage_bytes", "freed_bytes", "recycled_numbers"], case % 4):
        monkeypatch.setattr(thresholds, name, 0)
    torch.manual_seed(case)
    decoder = Decoder(case).double()
    model = td.autobatch(lambda x: decoder(*x), stack=False, fuse=case == 0 or None)
    for mode in (torch.no_grad, torch.inference_mode, torch.no_grad):
        lengths = [rng.randint(8, 8 if case % 3 == 1 else 14) for _ in range(6)]
        batch = [(torch.randint(20, (n,)), rng.randint(1, 9)) for n in lengths]
        with mode():
            found = list(model.stream(batch, max_examples=3)) if case % 2 else model(batch)
            assert_close(found, [decoder(*x) for x in batch])


@pytest.mark.parametrize("lengths", [[2100] * 4, [2100, 2200, 2300, 2400]])
@pytest.mark.usefixtures("always_batched")
def test_a_long_cache_is_copied_only_once(lengths, counts):
    decoder = Decoder(seed=0)
    decoder.window, decoder.branches = 10_000, False
    prompts, turns = [torch.randint(20, (n,)) for n in lengths], [9, 12, 15, 18]
    with torch.no_grad():
        found = td.autobatch(decoder, stack=False)(prompts, turns)
        assert_close(found, list(map(decoder, prompts, turns)), rtol=1e-4, atol=1e-4)
    assert all(x.is_contiguous() for last, _, _ in found for x in last)
    assert counts.appended_in_place >= 2 * (sum(turns) - 2 * len(turns))


@pytest.mark.usefixtures("always_batched")
def test_a_cache_that_backward_has_saved_may_grow(monkeypatch):
    monkeypatch.setattr(thresholds, "carried_numbers", 1)
    weight = torch.randn(4, requires_grad=True)
    grow = td.traced(lambda cache: torch.cat([cache, cache.new_ones(1, 4)]))

    def run(cache):
        total = 0
        for _ in range(len(cache) % 5):
            with torch.no_grad():
                cache = grow(cache)
            total = total + (cache * weight).sin().sum()
            total.item()
        return total

    caches = [torch.randn(n, 4) for n in (21, 22, 24)]
    totals = td.autobatch(run)(caches).sum(), sum(map(run, caches))
    assert_close(*[torch.autograd.grad(x, weight) for x in totals])


def test_a_large_cache_in_a_batch_without_reads_is_compiled_as_any_argument():
    grow = td.traced(lambda cache, x: torch.cat([cache, x.tanh()[None]]))
    model, caches = (
        td.autobatch(lambda x: grow(grow(x, x[0]), x[1]), fuse=True, trace=False),
        torch.randn(3, 4100, 4),
    )
    with torch.no_grad():
        assert_close(model(caches), torch.cat([caches, caches[:, :2].tanh()], 1))


def test_appending_never_changes_an_earlier_tensor():
    rng, pairs = random.Random(0), [(start := torch.randn(2, 30, 3), start.clone())]
    for _ in range(300):
        x, expected = rng.choice(pairs[-3:])
        part = rng.choice([..., ..., (slice(None), slice(1, None)), (slice(None), slice(-1))])
        x, expected, dim = x[part], expected[part], rng.choice([-2] * 20 + [-1])
        shape = list(x.shape)
        shape[dim] = rng.randrange(3)
        new = [torch.randn(shape) for _ in range(rng.randrange(3))]
        pairs.append((appended([x, *new], dim), torch.cat([expected, *new], dim)))
    assert all(torch.equal(*pair) for pair in pairs)
    assert len({x.untyped_storage().data_ptr() for x, _ in pairs}) < len(pairs)
