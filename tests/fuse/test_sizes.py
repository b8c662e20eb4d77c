"""The kernels that take over from padding, when calls differ in size."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from models import assert_same
from torch import nn

import treefold as td
from treefold._compile import build

pytestmark = pytest.mark.fuses

SIZES = [(5, 3), (2, 19), (33, 2), (9, 9), (4, 26), (17, 5), (1, 1)]
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that have run, where `counts` could not tell them apart."""
    names, library = set(), build.kernels()

    class Noting:
        def __getattr__(self, name):
            names.add(name)
            return getattr(library, name)

    monkeypatch.setattr(build, "kernels", Noting)
    return names


def assert_fused_like_loop(example, weights, dtype, sizes=SIZES):
    batch = [[torch.randn(n, 6, dtype=dtype, requires_grad=True) for n in own] for own in sizes]
    model, inputs = td.autobatch(td.traced(example), fuse=True), [x for own in batch for x in own]
    tolerance = {"atol": 2e-4, "rtol": 2e-4} if dtype is torch.float32 else {}
    for _ in range(2):  # the second batch of a traced model takes another path
        expected = torch.stack([example(*own) for own in batch])
        assert_same(model(*zip(*batch, strict=True)), expected, [*weights, *inputs], **tolerance)
    with torch.inference_mode():
        torch.testing.assert_close(model(*zip(*batch, strict=True)), expected, **tolerance)


def heads(x):
    return x.view(-1, 2, 3).transpose(0, 1)


def attend(q, k, v, **options):
    return F.scaled_dot_product_attention(q, k, v, **options)


PAIRS = {
    "both vary": ("products", lambda x, y: (x @ y.T).tanh() @ y),
    "summed over": ("products", lambda x, y: (x.T @ x.cos()) @ y.T),
    "own matrix": ("products", lambda x, y: x @ (y.T @ y)),
    "vector": ("products", lambda x, y: (y @ x.mean(0)).softmax(0) @ y),
    "heads": ("products", lambda x, y: heads(x) @ heads(y).mT),
    "one for all heads": ("products", lambda x, y: heads(x) @ y[:, :3].T),
    "attention": ("attention", lambda x, y: attend(heads(x), heads(y), heads(y.cos()))),
    "wide values": ("attention", lambda x, y: attend(x, y, y.repeat(1, 4), scale=-0.7)),
    "causal": ("attention", lambda x, y: attend(x, x.sin(), x.cos(), is_causal=True) + y.sum()),
    "causal across": ("attention", lambda x, y: attend(x, y, y.cos(), is_causal=True)),
    "one query": ("attention", lambda x, y: attend(x.sum(0, True), y, y)),
    "shared keys": ("attention", lambda x, y: attend(heads(x), y[:, :3], y[:, 3:])),
}


@DTYPES
@pytest.mark.parametrize("name", PAIRS)
def test_products_and_attention(launched, dtype, name):
    (kernel, body), layer = PAIRS[name], nn.Linear(6, 6).to(dtype)

    def example(x, y):
        return body(layer(x), layer(y)).sin().sum()

    assert_fused_like_loop(example, [*layer.parameters()], dtype)
    assert launched == {kernel}


def test_attention_that_is_written_out_or_has_a_mask(launched):
    def example(x, y):
        found = (x @ y.T / math.sqrt(6)).softmax(-1) @ y
        return attend(found, y, y, attn_mask=(y[:, 0] >= y[0, 0])[None]).sum(0)

    assert_fused_like_loop(example, [], torch.float64)
    assert launched == {"attention"}


def test_empty_matrices():
    def example(x, y):
        return ((x @ y.T) @ y).sum(0) + (x.T @ x).sum(0)

    assert_fused_like_loop(example, [], torch.float64, [(2, 3), (0, 2), (0, 4), (3, 0)])


def test_dropout_in_attention_has_the_gradient_of_what_it_drew(launched):
    model = td.autobatch(td.traced(lambda x: attend(x, x, x, dropout_p=0.5).sum(0)), fuse=True)

    def run(*batch):
        torch.manual_seed(0)
        return model(batch)

    batch = [torch.randn(n, 2, dtype=torch.float64, requires_grad=True) for n in (2, 9, 4)]
    run(*batch)
    assert torch.autograd.gradcheck(run, batch)
    means = model([torch.ones(n, 1).double() for n in [40, 50] * 20])[:, 0] / torch.tensor(
        [40, 50] * 20
    )
    assert launched == {"attention"} and 0 < means.std() < 0.1 and abs(means.mean() - 1) < 0.02


@DTYPES
@pytest.mark.parametrize("options", [{"num_layers": 2, "bidirectional": True}, {"bias": False}])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(counts, dtype, kind, options):
    layer = kind(6, 5, **options).to(dtype)

    def example(x, y):
        first = y.mean(0)[:5].expand(4 if layer.bidirectional else 1, 5).contiguous()
        rows, last = layer(x, (first, first.cos()) if kind is nn.LSTM else first)
        last = torch.cat(last) if kind is nn.LSTM else last
        return torch.cat([(rows * x[:, :1]).sum(0), last.flatten()])

    assert_fused_like_loop(example, [*layer.parameters()], dtype, SIZES * 8)
    assert counts.kernel_calls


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


@pytest.mark.parametrize(
    "layer", [nn.LSTM(6, 4, proj_size=2), nn.RNN(6, 4)], ids=["projected", "plain"]
)
def test_other_recurrent_layers_take_the_default_path(counts, layer):
    def example(x, y):
        return layer(x)[0].sum() * y.sum()

    assert_fused_like_loop(example, [*layer.parameters()], torch.float32)
    assert not counts.kernel_calls


@pytest.mark.parametrize("options", [{"create_graph": True}, {"is_grads_batched": True}])
def test_gradients_that_compiled_code_cannot_give_are_refused(options):
    batch = [torch.randn(n, 2, requires_grad=True) for n in (2, 3)]
    result = td.autobatch(td.traced(lambda x: (x @ x.T).sum()), fuse=True)(batch)
    weights = torch.eye(2) if "is_grads_batched" in options else torch.ones(2)
    with pytest.raises(RuntimeError, match="not work with fuse=True"):
        torch.autograd.grad(result, batch, weights, **options)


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


def test_a_query_that_sees_no_key_gives_zeros(counts):
    def example(x):
        return attend(torch.full((2, 1), -math.inf), x, x).sum(0)

    batch = [torch.ones(2, 1), torch.ones(3, 1)]
    assert td.autobatch(td.traced(example), fuse=True)(batch).tolist() == [[0], [0]]
    assert not counts.kernel_calls  # infinite queries are left to torch's own kernel


def test_without_a_compiler_it_warns_once(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(build, "kernels", build.kernels.__wrapped__)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_fused_like_loop(lambda x, y: (x @ y.T).sum(), [], torch.float64)
    assert ["no C++ compiler" in str(x.message) for x in caught] == [True]
