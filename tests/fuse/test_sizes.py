"""Traces whose calls differ in size, compiled to kernels."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from models import assert_same
from torch import nn

import treefold as td
from treefold._tuning import counts

pytestmark = [pytest.mark.fuses, pytest.mark.filterwarnings("error:.*not fused")]

SIZES = [(5, 3), (2, 19), (33, 2), (9, 9), (4, 26), (17, 5), (1, 1)]


def assert_fused_like_loop(example, weights, dtype, sizes=SIZES):
    batch = [[torch.randn(n, 6, dtype=dtype, requires_grad=True) for n in own] for own in sizes]
    model, inputs = td.autobatch(td.traced(example), fuse=True), [x for own in batch for x in own]
    tolerance = {"atol": 2e-4, "rtol": 2e-4} if dtype is torch.float32 else {}
    for _ in range(5):  # so that a kernel which fails its trials is refused, with a warning
        expected, counts.kernel_calls = torch.stack([example(*own) for own in batch]), 0
        assert_same(model(*zip(*batch, strict=True)), expected, [*weights, *inputs], **tolerance)
    assert counts.kernel_calls
    return model, batch, expected


def heads(x):
    return x.view(-1, 2, 3).transpose(0, 1)


def attend(q, k, v, **options):
    return F.scaled_dot_product_attention(q, k, v, **options)


PAIRS = {
    "both vary": lambda x, y: (x @ y.T).tanh() @ y,
    "summed over": lambda x, y: (x.T @ x.cos()) @ y.T,
    "own matrix": lambda x, y: x @ (y.T @ y),
    "vector": lambda x, y: (y @ x.mean(0)).softmax(0) @ y,
    "heads": lambda x, y: heads(x) @ heads(y).mT,
    "one for all heads": lambda x, y: heads(x) @ y[:, :3].T,
    "attention": lambda x, y: attend(heads(x), heads(y), heads(y.cos())),
    "wide values": lambda x, y: attend(x, y, y.repeat(1, 4), scale=-0.7),
    "causal": lambda x, y: attend(x, x.sin(), x.cos(), is_causal=True) + y.sum(),
    "causal across": lambda x, y: attend(x, y, y.cos(), is_causal=True),
    "one query": lambda x, y: attend(x.sum(0, True), y, y),
    "shared keys": lambda x, y: attend(heads(x), y[:, :3], y[:, 3:]),
}


@pytest.mark.parametrize("name", PAIRS)
def test_products_and_attention(name):
    dtype = (torch.float32, torch.float64)[len(name) % 2]
    layer = nn.Linear(6, 6).to(dtype)

    def example(x, y):
        return PAIRS[name](layer(x), layer(y)).sin().sum()

    assert_fused_like_loop(example, [*layer.parameters()], dtype, SIZES[:-1])


def test_attention_that_is_written_out_or_has_a_mask():
    def example(x, y):
        found = (x @ y.T / math.sqrt(6)).softmax(-1) @ y
        return attend(found, y, y, attn_mask=(y[:, 0] >= y[0, 0])[None]).sum(0)

    model, batch, expected = assert_fused_like_loop(example, [], torch.float64)
    with torch.inference_mode():
        torch.testing.assert_close(model(*zip(*batch, strict=True)), expected)


def test_empty_matrices():
    def example(x, y):
        return ((x @ y.T) @ y).sum(0) + (x.T @ x).sum(0)

    assert_fused_like_loop(example, [], torch.float64, [(2, 3), (0, 2), (0, 4), (3, 0)])


def test_a_seed_gives_the_draws_that_it_gives_without_compiling():
    layer = nn.GRU(6, 6, 2, dropout=0.5)

    def example(x):
        pairs = F.dropout((x @ x.T).tanh(), 0.3) @ (x + torch.randn(len(x), 6))
        return F.dropout(layer(attend(pairs, x, x, dropout_p=0.5))[0].T.sin(), 0.5).sum(1)

    batch, found = [torch.randn(n, 6, requires_grad=True) for n in (2, 9, 4)], []
    for fuse in (False, True):
        model, counts.kernel_calls = td.autobatch(td.traced(example), fuse=fuse), 0
        torch.manual_seed(0)
        found.append(torch.stack([model(batch), model(batch)]))
    assert counts.kernel_calls
    assert_same(*found, [*batch, *layer.parameters()], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        (nn.LSTM, torch.float32, {"num_layers": 2, "bidirectional": True}),
        (nn.GRU, torch.float64, {"bias": False}),
        (nn.RNN, torch.float64, {"nonlinearity": "relu"}),
    ],
)
def test_recurrent_layers(kind, dtype, options):
    layer = kind(6, 5, **options).to(dtype)

    def example(x, y):
        first = y.mean(0)[:5].expand(4 if layer.bidirectional else 1, 5).contiguous()
        rows, last = layer(x, (first, first.cos()) if kind is nn.LSTM else first)
        last = torch.cat(last) if kind is nn.LSTM else last
        return torch.cat([(rows * x[:, :1]).sum(0), last.flatten()])

    assert_fused_like_loop(example, [*layer.parameters()], dtype, SIZES[:-1] * 12)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("used", [lambda rows, _: rows.sum(0), lambda _, last: last[1][0]])
def test_only_some_of_a_layers_results_are_used(threads, used):
    layer, before = nn.LSTM(6, 3).double(), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_fused_like_loop(
            lambda x, y: used(*layer(x @ (y.T @ y))),
            [*layer.parameters()],
            torch.float64,
        )
    finally:
        torch.set_num_threads(before)


def test_a_layer_with_projections_runs_in_torch_between_kernels():
    layer = nn.LSTM(6, 4, proj_size=2).double()
    assert_fused_like_loop(
        lambda x, y: layer(x.sin())[0].sum() * y.sum(), [*layer.parameters()], torch.float64
    )


def test_second_derivatives_and_batched_gradients_run_in_torch():
    layer = nn.GRU(2, 2).double()
    batch = [torch.randn(n, 2, dtype=torch.float64, requires_grad=True) for n in (2, 3, 5)]
    model = td.autobatch(td.traced(lambda x: (layer(x)[0] @ x.T).sin().sum()), fuse=True)
    assert torch.autograd.gradcheck(lambda *xs: model(xs), batch, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(lambda *xs: model(xs), batch)


def test_plain_torch_calls_keep_their_second_derivative():
    batch = [torch.randn(n, 2, dtype=torch.float64, requires_grad=True) for n in (2, 3)]
    model = td.autobatch(
        lambda x, scale: ((x * scale) @ (x * scale).T).sin().sum(), fuse=True, trace=False
    )
    scale = nn.Parameter(torch.ones(2, dtype=torch.float64))
    assert torch.autograd.gradgradcheck(lambda *xs: model(xs, scale=scale), batch)


LAYER = nn.LSTM(6, 6).double()
EACH_KERNEL = pytest.mark.parametrize(
    "body", [lambda x: x @ (x.T @ x), lambda x: attend(x, x, x), lambda x: LAYER(x)[0]]
)


@EACH_KERNEL
def test_a_gradient_without_memory(body):
    assert_fused_like_loop(
        lambda x, y: body(x).sgn().sum() + (x.sum() * y).sum(), [], torch.float64
    )


@EACH_KERNEL
def test_saved_tensors_that_come_back_changed(body):
    batch = [torch.randn(n, 6, dtype=torch.float64, requires_grad=True) for n in (2, 5, 3)]
    model = td.autobatch(td.traced(lambda x: body(x).sum(0)), fuse=True)

    def under(unpack):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
            return model(batch)

    expected = torch.stack([body(x).sum(0) for x in batch])
    assert_same(under(lambda x: torch.stack([x, x], -1)[..., 0]), expected, batch)
    with pytest.raises(RuntimeError, match="was saved for backward"):
        under(lambda x: x.float() if x.is_floating_point() else x).sum().backward()


def test_a_query_that_sees_no_key_gives_zeros():
    def example(x):
        return attend(torch.full((2, 1), -math.inf), x, x).sum(0)

    batch = [torch.ones(2, 1), torch.ones(3, 1)]
    assert td.autobatch(td.traced(example), fuse=True)(batch).tolist() == [[0], [0]]


def test_without_a_compiler_it_warns_once(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    model = td.autobatch(td.traced(lambda x: (x @ x.T).sum()), fuse=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert model([torch.ones(2, 3), torch.ones(4, 3)]).tolist() == [12, 48]
    assert ["no C++ compiler" in str(x.message) for x in caught] == [True]
