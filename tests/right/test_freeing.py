"""Without gradients, values are freed after their last read, and never before."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import treefold as td
from treefold._tuning import thresholds


@pytest.fixture(params=["frees", "starts afresh too"])
def eager(request, monkeypatch):
    """Treat every run as large enough to repay freeing."""
    torch.manual_seed(0)
    monkeypatch.setattr(thresholds, "freed_bytes", 0)
    monkeypatch.setattr(thresholds, "recycled_numbers", 0)
    if request.param != "frees":
        monkeypatch.setattr(thresholds, "garbage_bytes", -(2**30))
    with torch.no_grad():
        yield


def assert_like_loop(function, examples, **options):
    model, expected = td.autobatch(function, stack=False, **options), list(map(function, examples))
    assert_close(model(examples), expected)
    assert_close(list(model.stream(examples, max_examples=3)), expected)


def chain(mix, length, start):
    a = b = start
    for _ in range(length):
        a, b = b, mix(a, b)
    return b


@pytest.mark.parametrize("fuse", [False, True])
def test_rows_are_used_again_between_reads(eager, fuse, counts):
    mix = td.batched(lambda a, b: (a + b / 2).sin())

    def function(length):
        kept = [chain(mix, 3, torch.tensor(length / 7))]
        unread = mix(kept[0], mix(kept[0], kept[0]))
        for _ in range(3):
            kept.append(chain(mix, length + (kept[-1].item() > 0), kept[-1]))
        return kept, unread

    lengths = range(40, 50)
    assert_like_loop(function, lengths, fuse=fuse)
    assert 0 < counts.most_buffer_rows < sum(lengths) / 2


def test_a_stream_goes_on_after_a_step_fails(eager):
    mix, table = td.batched(lambda a, b: (a + b / 2).sin()), td.batched(nn.Embedding(12, 1))
    index = td.batched(lambda x, i: i + (x > 9))

    def function(length):
        x = chain(mix, length, torch.tensor(length / 7))
        y = chain(mix, length + (x.item() > 0), x)
        del x
        return chain(mix, length, mix(y, table(index(y, length))[0]))

    found = list(td.autobatch(function).stream([5, 6, 12, 7, 13, 8], return_exceptions=True))
    assert [type(found[i]) for i in (2, 4)] == [IndexError] * 2
    assert_close([found[i] for i in (0, 1, 3, 5)], [function(x) for x in (5, 6, 7, 8)])


def test_a_write_after_a_read_reaches_views_whose_root_is_gone(eager):
    layer = nn.Linear(4, 4)

    def function(x):
        h = layer(x).add_(1).T
        left, right = h[:3], h[1:]
        del h
        for _ in range(2):
            left += left.sum().item()
            right[0] *= 2
        return left, right

    assert_like_loop(function, [torch.randn(n, 4) for n in (2, 3, 5, 3)])


def test_a_buffer_is_written_between_reads(eager):
    layer = nn.Linear(4, 4)

    def function(x):
        out = layer(x)[1:]
        for step in range(len(out)):
            total = out.sum().item()
            out[step] += total / 10
        return out

    assert_like_loop(function, [torch.randn(n, 4) for n in (2, 3, 5, 3)])


def test_a_tape_with_writes_starts_afresh(monkeypatch, counts):
    monkeypatch.setattr(thresholds, "garbage_bytes", 2**16)
    monkeypatch.setattr(thresholds, "freed_bytes", 2**16)

    def function(start):
        x = torch.full([3], start)
        x = td.batched(torch.sin)(x)
        for _ in range(100):
            x += x.sum().item() < 15
        return x

    with torch.no_grad():
        assert_close(
            td.autobatch(function)([1.0, 2.0]), torch.stack([function(1.0), function(2.0)])
        )
    assert counts.compactions > 1


GENERATION = """
import re, sys, torch, treefold as td
from transformers import LlamaConfig, LlamaForCausalLM

torch.set_num_threads(1)
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=99, hidden_size=64, intermediate_size=256, num_hidden_layers=8, num_attention_heads=2
)
lm = LlamaForCausalLM(config).eval()
kib = lambda field: int(re.findall(field + r":\\s*(\\d+)", open("/proc/self/status").read())[0])


def generate(ids):
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    return lm.generate(ids, attention_mask=ids != 0, **options)[:, -6:]


def padded(prompts):
    rows = torch.nn.utils.rnn.pad_sequence([x[0] for x in prompts], True, padding_side="left")
    return generate(rows).split(1)


model, written = td.autobatch(generate, stack=False), []
prompts = [torch.randint(3, 99, (1, 300 + 10 * i)) for i in range(6)]
for way in padded, model, lambda x: list(model.stream(x)):
    way([x[:, -3 - i :] for i, x in enumerate(prompts)])  # loads code and makes traces
    open("/proc/self/clear_refs", "w").write("5")
    before = kib("VmRSS")
    written.append(torch.cat(way(prompts)))
    print(kib("VmHWM") - before)
    assert written[-1].equal(written[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_generation_takes_at_most_twice_the_memory_of_a_padded_batch():
    pytest.importorskip("transformers")
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # so that freed memory is given back
    done = subprocess.run(
        [sys.executable, "-c", GENERATION], env=env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    padded, *others = map(float, done.stdout.split())
    assert max(others) <= 2 * padded
