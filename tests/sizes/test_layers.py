"""Stock layers at a mix of lengths: the loop's values and gradients, with all sizes in one step."""

import math

import pytest
import torch
import torch.nn.functional as F
from models import assert_same
from torch import nn

import treefold as td

LENGTHS = [5, 1, 9, 4, 2, 7]


def sequence(n):
    return torch.randn(n, 4, dtype=torch.float64)


def image(n):
    return torch.randn(4, n + 3, 14 - n, dtype=torch.float64)


def labels(x):
    return torch.arange(len(x)) % 3


def encoder(**options):
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, **options)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


def decoded(m, x):
    mask = nn.Transformer.generate_square_subsequent_mask(len(x), dtype=x.dtype)
    return m(x, x.repeat(2, 1).sin(), tgt_mask=mask, tgt_is_causal=True)


def attention(x, **options):
    x = x.view(1, -1, 2, 2).transpose(1, 2)
    return F.scaled_dot_product_attention(x, x.cos(), x.sin(), **options)


def alone(m, x):
    return m(x)


def across(m, x):
    return m(x.T)


def of_one(m, x):
    return m(x[None])


def channels(m, x):
    return m(x.T[None])


SEQUENCES = {
    "lstm": (lambda: nn.LSTM(4, 3, 2, bidirectional=True), alone),
    "lstm, batch first": (lambda: nn.LSTM(4, 3, batch_first=True, bias=False), of_one),
    "lstm, projected": (
        lambda: nn.LSTM(4, 3, 2, proj_size=2),
        lambda m, x: m(x.view(-1, 2, 2).repeat(1, 1, 2)),
    ),
    "gru": (
        lambda: nn.GRU(4, 4, 2, bidirectional=True),
        lambda m, x: m(x, x[0].expand(4, 4).contiguous()),
    ),
    "rnn": (lambda: nn.RNN(4, 3, 2, nonlinearity="relu", bidirectional=True), alone),
    "cells": (lambda: nn.LSTMCell(4, 4), lambda m, x: m(x, (x.sin(), x.cos()))),
    "multihead": (
        lambda: nn.MultiheadAttention(4, 2),
        lambda m, x: m(x, x.repeat(2, 1), x.repeat(2, 1)),
    ),
    "multihead, masked": (
        lambda: nn.MultiheadAttention(4, 2, batch_first=True, add_bias_kv=True),
        lambda m, x: m(*[x[None]] * 3, key_padding_mask=x[None, :, 0] > 0, need_weights=False)[0],
    ),
    "encoder": (encoder, alone),
    "encoder, batch first": (lambda: encoder(batch_first=True, norm_first=True), of_one),
    "decoder": (
        lambda: nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 8, 0.0), 2),
        decoded,
    ),
    "attention": (nn.Identity, lambda m, x: attention(x)),
    "attention, causal": (nn.Identity, lambda m, x: attention(x, is_causal=True, scale=0.3)),
    "attention, with a bias": (nn.Identity, lambda m, x: attention(x, attn_mask=x @ x.T)),
    "conv": (lambda: nn.Conv1d(4, 6, 3, padding=2, dilation=2, groups=2), across),
    "conv, strided": (lambda: nn.Conv1d(4, 3, 3, 2, 1), channels),
    "conv, same": (lambda: nn.Conv1d(4, 3, 3, padding="same", padding_mode="replicate"), across),
    "conv, transposed": (lambda: nn.ConvTranspose1d(4, 3, 3, 2, 1, 1), across),
    "max pool": (lambda: nn.MaxPool1d(3, 2, 1, ceil_mode=True), across),
    "average pool": (lambda: nn.AvgPool1d(3, 2, 1), across),
    "pool over all": (nn.Identity, lambda m, x: F.max_pool1d(x.T[None], x.size(0))),
    "adaptive pool": (lambda: nn.AdaptiveAvgPool1d(3), across),
    "group norm": (lambda: nn.GroupNorm(2, 4), channels),
    "rms norm": (lambda: nn.RMSNorm(4), alone),
    "batch norm, fixed": (lambda: nn.BatchNorm1d(4).eval(), alone),
    "cross entropy": (
        lambda: nn.CrossEntropyLoss(torch.rand(4), ignore_index=1, label_smoothing=0.1),
        lambda m, x: m(x, labels(x)),
    ),
    "soft cross entropy": (nn.CrossEntropyLoss, lambda m, x: m(x, x.sin().softmax(1))),
    "likelihood": (nn.NLLLoss, lambda m, x: m(x.T[None], labels(x)[None])),
    "binary": (nn.BCEWithLogitsLoss, lambda m, x: m(x, x.cos().sigmoid().detach())),
    "huber": (nn.HuberLoss, lambda m, x: m(x, x.flip(0).sin())),
    "divergence": (lambda: nn.KLDivLoss(reduction="batchmean"), lambda m, x: m(x, x.softmax(0))),
    "cosine": (lambda: nn.CosineEmbeddingLoss(), lambda m, x: m(x, x.cos(), torch.ones(len(x)))),
    "distances": (nn.Identity, lambda m, x: torch.cdist(x, x.cos()).topk(1, largest=False).values),
    "bag": (lambda: nn.EmbeddingBag(3, 4), lambda m, x: m(x[None].argmax(2) % 3) + x[0]),
}
IMAGES = {
    "conv": (lambda: nn.Sequential(nn.Conv2d(4, 3, 3, 2, 1), nn.ReLU(), nn.Conv2d(3, 2, 2)), alone),
    "conv, transposed": (lambda: nn.ConvTranspose2d(4, 2, 3, 2), of_one),
    "max pool": (lambda: nn.MaxPool2d(2), alone),
    "average pool": (lambda: nn.AvgPool2d(3, 2, ceil_mode=True), of_one),
    "adaptive pool": (lambda: nn.AdaptiveAvgPool2d((2, 3)), alone),
    "adaptive max": (lambda: nn.AdaptiveMaxPool2d(2), of_one),
    "instance norm": (lambda: nn.InstanceNorm2d(4, affine=True), alone),
    "upsample": (lambda: nn.Upsample(scale_factor=2), of_one),
    "resize": (lambda: nn.Upsample((3, 5), mode="bilinear"), of_one),
    "reflect": (lambda: nn.ReflectionPad2d(2), alone),
}
CASES = {name: (sequence, *case) for name, case in SEQUENCES.items()}
CASES |= {f"image {name}": (image, *case) for name, case in IMAGES.items()}


def tensors(x):
    return (
        [x] if torch.is_tensor(x) else [y for item in x if item is not None for y in tensors(item)]
    )


class Model(nn.Module):
    def __init__(self, layer, use):
        super().__init__()
        self.scale, self.layer, self.use = nn.Parameter(torch.ones(())), layer, use
        self.double()

    def forward(self, x):
        return self.use(self.layer, x * self.scale)


@pytest.mark.parametrize("mark", [lambda x: x, td.traced], ids=["unmarked", "traced"])
@pytest.mark.parametrize("name", CASES)
def test_a_layer_takes_any_mix_of_sizes(name, mark):
    draw, make, use = CASES[name]
    module, batch = Model(make(), use), list(map(draw, LENGTHS))
    model = td.autobatch(mark(module), stack=False)
    actual, expected = tensors(model(batch)), tensors(map(module, batch))
    assert [x.shape for x in actual] == [x.shape for x in expected]
    joined = [torch.cat([x.flatten() for x in results]) for results in (actual, expected)]
    assert_same(*joined, module.parameters())

    report = td.explain(model, [draw(n) for n in (3, 6, 8, 5, 7)])
    assert not report.not_traced and all(step.batched and step.rows > 1 for step in report.steps)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_attention_in_blocks_of_like_length(causal, masked):
    weight = nn.Parameter(torch.randn(4, 4, dtype=torch.float64))

    def example(x):
        q, k = (x @ weight).view(-1, 4, 1).transpose(0, 1), x.cos().T[..., None]
        k = k if causal else k[:, 2:]
        bias = (q @ k.mT).sin() if masked and not causal else None
        keys = k[:, 1:] if masked and causal else k
        return F.scaled_dot_product_attention(q, keys, keys.sin(), bias, is_causal=causal).sum(1)

    batch = [sequence(n) for n in range(30, 111, 8)]
    assert_same(
        td.autobatch(td.traced(example))(batch), torch.stack([*map(example, batch)]), [weight]
    )


@pytest.mark.parametrize("mark", [lambda x: x, td.traced], ids=["unmarked", "traced"])
def test_dropout_keeps_its_scale_and_differs_between_examples(mark):
    one = nn.Parameter(torch.ones(()))
    model = td.autobatch(mark(lambda x: F.dropout(x * one @ x.T, 0.25)), stack=False)
    results = model([torch.ones(n, 1) for n in (40, 40, 25, 60)])
    assert all(math.isclose(x.mean().item(), 1, abs_tol=0.1) for x in results)
    assert all(len(x.unique()) == 2 for x in results) and not torch.equal(*results[:2])


def test_padding_puts_no_nan_into_a_gradient():
    weight = nn.Parameter(torch.rand(4, dtype=torch.float64) + 1)

    def example(x):
        scores = (x.exp() * weight) @ x.exp().T
        scores = scores + (scores.masked_fill(scores == 0, -math.inf) / weight[0]).softmax(1)
        rows = scores.sum(1, keepdim=True)
        return (scores / rows).log().mean() + (scores.sqrt() / scores).sum() + rows.rsqrt().prod()

    batch = list(map(sequence, LENGTHS))
    for function in (example, td.traced(example)):
        assert_same(td.autobatch(function)(batch), torch.stack([*map(example, batch)]), [weight])


def test_a_ragged_goes_through_a_recurrent_layer_as_a_packed_sequence():
    lstm, batch = nn.LSTM(4, 3, bidirectional=True).double(), list(map(sequence, [2, 5, 2, 1]))

    @td.batched
    def encode(words):
        states, (h, _) = lstm(words.to_packed())
        return td.Ragged.from_packed(states), h[0]

    states, last = td.autobatch(lambda x: encode(td.ragged(x)))(batch)
    expected = list(map(lstm, batch))
    assert states.lengths.tolist() == [2, 5, 2, 1]
    assert_same(states.values, torch.cat([x for x, _ in expected]), lstm.parameters())
    torch.testing.assert_close(last, torch.stack([h[0] for _, (h, _) in expected]))
    with pytest.raises(ValueError, match="empty group"):
        td.Ragged(torch.ones(1, 4), torch.tensor([0, 0, 1])).to_packed()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("mark", [td.traced, lambda f: f], ids=["traced", "unmarked"])
def test_many_long_sequences_leave_a_recurrent_layer_as_they_end(kind, mark):
    layer = kind(4, 3, 2, bidirectional=True).double()

    def example(x):
        start = x.mean(0)[:3].expand(4, 3).contiguous()
        output, last = layer(x, (start, start.cos()) if kind is nn.LSTM else start)
        return output.sin().sum(0) + (torch.cat(last) if kind is nn.LSTM else last).cos().sum()

    batch = [sequence(2 + 7 * i % 29) for i in range(21)]
    expected = torch.stack(list(map(example, batch)))
    assert_same(td.autobatch(mark(example))(batch), expected, layer.parameters())
