"""Each operator that a trace's kernel can have gives a loop's values and gradients."""

import math

import pytest
import torch
import torch.nn.functional as F
from models import assert_same, skip_on_older_torch
from torch import nn
from torch.testing import assert_close

import treefold as td
from treefold._compile.traces import derivatives, segments

pytestmark = [pytest.mark.fuses, pytest.mark.filterwarnings("error:.*not fused")]

torch.manual_seed(0)
NET = nn.ModuleDict(
    {
        "linear": nn.Linear(6, 70),
        "narrow": nn.Linear(6, 1),
        "norm": nn.LayerNorm(6),
        "table": nn.Embedding(3, 6, padding_idx=1),
        "conv": nn.Conv1d(6, 5, 2, stride=2),
        "lstm": nn.LSTMCell(6, 6),
        "gru": nn.GRUCell(6, 6),
    }
).double()


def written(x, i):
    y = x * 1
    y[1:] *= x[:-1]
    y[:, 0] = x[:, 1].exp()
    y[-1] += 2
    return [y, x.index_put((i,), x.cos(), True), x.index_add(0, i, x.sin())]


def masked(x, i):
    chosen, y = x[:, 0] >= x[0, 0], x * 2
    y[chosen] = x[chosen].tanh()
    return [y, x[:, 1].masked_scatter(chosen, x[chosen][:, 2])]


GROUPS = {
    "arithmetic": lambda x, i: [
        *(x / (x[:1].abs() + 1), 2 - x, -x * len(x), x.square(), x**3, (x.abs() + 1) ** -1.5),
        *(x.maximum(x.round()), x.minimum(x[0]), x.clamp(-0.5, 0.3), x.floor() + x.sign()),
        *(torch.addcmul(x, x, x, value=2), (i % 2 + i // 2) / 3, x.where(x > 0, 3.0), x.float()),
    ],
    "functions": lambda x, i: [
        *(x.exp(), x.expm1(), x.abs().log(), x.abs().log1p(), x.abs().log2(), x.abs().sqrt()),
        *(x.abs().rsqrt(), x.sin(), x.cos(), x.erf(), x.reciprocal()),
    ],
    "activations": lambda x, i: [
        *(F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.softplus(x, 2, 1), F.elu(x, 0.7)),
        *(F.leaky_relu(x), F.hardtanh(x), F.logsigmoid(x), x.relu(), x.sigmoid(), x.tanh()),
    ],
    "reductions": lambda x, i: [
        *(x.sum(0), x.mean(1), x.round().amax(0), x.amin(), *x.max(0), *x.round().min(1)),
        *((x > 1).any(0), (x > -1).all(1), x.norm(dim=1), x.norm(1), x.std(0)),
    ],
    "along a size": lambda x, i: [
        *(x.softmax(0), x.log_softmax(0), x.logsumexp(0), x.cumsum(0), x.logcumsumexp(0)),
        *(torch.cdist(x, x + 1), (x @ x.T).tril(), x + torch.arange(1, len(x) + 1)[:, None]),
    ],
    "views": lambda x, i: [
        *(x[1:], x[::2], x[-1], x.flip(0), x.T.reshape(-1), torch.cat([x, x[:1], x * 2])),
        *(*x.chunk(2, 1), *x.unbind(1)[:2], x[len(x) // 2], torch.eye(len(x)), F.pad(x, (1, 2))),
    ],
    "indices": lambda x, i: [
        *(x[i], x[i - len(x), i % 6], x.gather(0, i[:, None].expand(-1, 6)), NET.table(i % 3)),
        *(F.one_hot(i % 3, 3), x.scatter_add(0, i[:, None].expand(-1, 6), x)),
    ],
    "writes": written,
    "masks": masked,
    "layers": lambda x, i: [
        *(NET.linear(x), NET.narrow(x), NET.norm(x), NET.conv(x.T), NET.linear.weight @ x.T),
        *(*NET.lstm(x, (x.sin(), x)), NET.gru(x[0], x[1])),
    ],
    "losses": lambda x, i: [
        *(F.cross_entropy(x, i % 6), F.mse_loss(x, x.sin()), F.huber_loss(x, -x)),
        F.binary_cross_entropy_with_logits(x, x.sigmoid()),
    ],
}


def examples(lengths=(2, 5, 19, 3, 40)):
    xs = [torch.randn(n, 6, dtype=torch.float64, requires_grad=True) for n in lengths]
    return xs, [torch.randint(n, (n,)) for n in lengths]


@pytest.fixture
def in_torch(monkeypatch):
    """The names of the nodes, other than those on weights alone, that are left to torch."""
    names, run = [], segments.Segments.run

    def noting(self, step):
        def in_torch(nodes, *others):
            names.extend(x.name for x in nodes if x.depends)
            step.run(nodes, *others)

        run(self, step._replace(run=in_torch))

    monkeypatch.setattr(segments.Segments, "run", noting)
    return names


@pytest.mark.parametrize("name", GROUPS)
@pytest.mark.on_default_path
def test_operators(name, in_torch, counts):
    def example(x, i):
        return torch.stack([y.double().mul(0.7).sin().sum() for y in GROUPS[name](x, i)])

    model, batch = td.autobatch(td.traced(example), fuse=True), examples()
    for _ in range(3):
        in_torch.clear()
        counts.kernel_calls, expected = 0, torch.stack([*map(example, *batch)])
        assert_same(model(*batch), expected, [*batch[0], *NET.parameters()], atol=1e-6, rtol=1e-6)
    skip_on_older_torch(not counts.kernel_calls)
    assert counts.kernel_calls and not in_torch


@pytest.mark.parametrize("threads", [1, 3])
def test_many_tiles_and_sizes_that_begin_to_vary(threads, counts):
    def example(x, i):
        return NET.linear(x[i].T.contiguous().T).tanh().mean(0)

    model, before = td.autobatch(td.traced(example), fuse=True), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for lengths in [4] * 3, range(2, 150), [7] * 90, [5]:
            batch, counts.kernel_calls = examples(lengths), 0
            expected = torch.stack([*map(example, *batch)])
            assert_same(model(*batch), expected, [*batch[0], *NET.linear.parameters()])
        assert model(*examples(range(2, 9))).shape == (7, 70) and counts.kernel_calls
    finally:
        torch.set_num_threads(before)


def test_an_index_out_of_range_names_its_example():
    model, (xs, indices) = (
        td.autobatch(td.traced(lambda x, i: x[i].sin().sum()), fuse=True),
        examples(),
    )
    model(xs, indices)
    indices[3][1] = 3
    with pytest.raises(IndexError) as caught:
        model(xs, indices)
    assert caught.value.example_index == 3


@pytest.mark.parametrize("stack", [True, False])
def test_a_result_that_is_ignored_sends_no_gradient(stack, counts):
    def example(x):
        return NET.narrow(x).sum(), (NET.linear(x) * 0).sqrt().sum(), x.sin().sum()

    model, (xs, _) = td.autobatch(td.traced(example), stack=stack, fuse=True), examples()
    seen, weights = [], [NET.narrow.weight, NET.linear.weight]
    with NET.linear.weight.register_hook(seen.append):
        for _ in range(2):
            results = model([x.detach() for x in xs])
            first, _, last = results if stack else results[0]
            found = torch.autograd.grad(first.sum(), weights, allow_unused=True)
            assert_close(found[0][0], sum(x.sum(0) for x in (xs if stack else xs[:1])))
            assert found[1] is None and not (seen or last.requires_grad)
    assert counts.kernel_calls


def test_a_bias_may_change_before_backward_as_in_a_loop():
    layer, (xs, _) = nn.Linear(6, 8).double(), examples()
    model = td.autobatch(td.traced(lambda x: layer(x).tanh().sum()), fuse=True)
    found, expected = model(xs), torch.stack([layer(x).tanh().sum() for x in xs])
    with torch.no_grad():
        layer.bias += 1
    assert_same(found, expected, [*xs, layer.weight])


def test_nan_and_infinity_go_where_they_do_in_a_loop():
    def example(x):
        parts = NET.norm(x), x.logsumexp(0), x.softmax(0), x.amax(0), x.max(0).values, x.relu()
        return torch.stack([y.reshape(-1, 6).sum(0) for y in parts])

    model = td.autobatch(td.traced(example), fuse=True)
    for planted in 0, math.nan, math.inf, -math.inf:
        xs, _ = examples()
        xs[2].data[1, 2] = planted
        assert_same(model(xs), torch.stack([*map(example, xs)]), xs, equal_nan=True)


def test_a_kernel_whose_backward_is_wrong_is_refused(monkeypatch):
    monkeypatch.setitem(derivatives.DERIVATIVES, "tanh", [lambda g, y, x: g * (1 - y)])
    model, (xs, _) = td.autobatch(td.traced(lambda x: x.tanh().sum()), fuse=True), examples()
    with pytest.warns(UserWarning, match="gives other values"):
        for _ in range(5):
            assert_same(model(xs), torch.stack([x.tanh().sum() for x in xs]), xs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_points_with_few_coordinates_and_long_rows(dtype, counts):
    anchors = torch.randn(70, 4, dtype=dtype).round()

    def example(boxes):
        corners = torch.maximum(boxes[:, None, :2], anchors[:, 2:]) / 2
        gaps = (boxes[:, None, 1:] - anchors[:, :3]).square().sum(-1) + corners[..., 1]
        best, places = gaps.max(1)
        windows = boxes.flatten().unfold(0, 3, 1).sin().sum()
        return torch.stack([best.sum(), places.sum(), gaps.amin(1).sum(), windows])

    model = td.autobatch(td.traced(example), fuse=True)
    batch = [torch.randn(n, 4, dtype=dtype, requires_grad=True) for n in (2, 35, 3)]
    assert_same(model(batch), torch.stack([*map(example, batch)]), batch, rtol=1e-4, atol=1e-3)
    with torch.no_grad():
        batch[1][7, 3] = math.nan
        assert_close(model(batch), torch.stack([*map(example, batch)]), equal_nan=True)
    skip_on_older_torch(not counts.kernel_calls)
    assert counts.kernel_calls
