"""Models with no treefold name in them, wrapped in `autobatch`."""

import contextlib
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import TREES, assert_like_loop, assert_same, loop, steps
from torch import nn
from torch.testing import assert_close

import treefold as td


class Calls(nn.Module):
    """Applies a function to a word's vector `x`, with some layers at hand."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.embed, self.linear, self.norm = nn.Embedding(9, 4), nn.Linear(4, 4), nn.LayerNorm(4)
        self.lstm_cell, self.gru_cell = nn.LSTMCell(4, 4), nn.GRUCell(4, 4)
        self.lstm, self.bilinear = nn.LSTM(4, 4), nn.Bilinear(4, 4, 2)
        self.attention = nn.MultiheadAttention(4, 2)
        self.frequent = nn.Embedding(9, 4, scale_grad_by_freq=True)
        self.matrix = nn.Parameter(torch.randn(4, 4))
        self.register_buffer("fixed", torch.randn(4))
        self.double()

    def forward(self, i):
        return self.function(self, self.embed(torch.tensor(i)), i)


WORDS = [0, 3, 1, 3, 2]


def added_in_place(m, x, i):
    y = alias = x * 2
    y += m.linear(x)
    y.relu_()
    return alias


def assigned(m, x, i):
    y = x.clone()
    y[i] = x.sum()
    y[:1] = 0.5
    return y


BATCHED = {
    "operators": lambda m, x, i: (-x * 2 + 1 / (x**2 + 1) - x.abs()) @ m.matrix,
    "numbers as data": lambda m, x, i: x * i + 0.5 * i - (i - x) / (i + 1),
    "comparisons": lambda m, x, i: torch.where((x > 0) & ~(x > i), x, x.exp()),
    "an integer index": lambda m, x, i: x[i] * x[-1],
    "a NumPy index": lambda m, x, i: x[np.int64(i)],
    "a list index": lambda m, x, i: x[[i, 0, i]],
    "a pending index": lambda m, x, i: x[x.argmax()] + m.embed(x.argmin()),
    "a tuple index": lambda m, x, i: x.outer(x)[i, 1:, None],
    "a row of a weight": lambda m, x, i: m.matrix[i] * x,
    "a transposed weight": lambda m, x, i: x @ m.matrix.t() + (m.fixed * 2).sin(),
    "iteration": lambda m, x, i: sum(a * b for a, b in zip(x, x.flip(0), strict=True)),
    "lists of tensors": lambda m, x, i: torch.stack([torch.cat([x, m.fixed]), x.repeat(2)], dim=1),
    "several results": lambda m, x, i: x.topk(2).values + x.chunk(2)[1] * x.max(0)[0],
    "shapes": lambda m, x, i: x.view(2, -1).T.reshape(x.size(0)).unsqueeze(0).expand(3, -1),
    "layers": lambda m, x, i: m.norm(F.gelu(m.linear(x))).softmax(-1),
    "lstm cell": lambda m, x, i: m.lstm_cell(x, m.lstm_cell(x))[0],
    "lstm cell on a row": lambda m, x, i: m.lstm_cell(x[None], m.lstm_cell(x[None]))[1],
    "gru cell": lambda m, x, i: m.gru_cell(x, m.gru_cell(x)),
    "gru cell on a row": lambda m, x, i: m.gru_cell(x[None], x[None]),
    "a loss": lambda m, x, i: F.cross_entropy(x[None], torch.tensor([i])),
    "a loss without a row": lambda m, x, i: F.nll_loss(x.log_softmax(0), torch.tensor(i)),
    "einsum": lambda m, x, i: torch.einsum("i,ij,j->", x, m.matrix, x),
    "new tensors": lambda m, x, i: x.new_ones(4) + torch.zeros_like(x) + x * torch.full([4], i),
    "conversions": lambda m, x, i: x.float().to(x.dtype).type_as(x) + x.detach(),
    "an array": lambda m, x, i: x * torch.from_numpy(np.arange(4.0) * i),
    "in place": added_in_place,
    "assignment": assigned,
}
OTHERS = {
    "bilinear": lambda m, x, i: m.bilinear(x, x),
    "data": lambda m, x, i: x * x.data,
    "a mask": lambda m, x, i: x[x > 0].sum(),
    "nonzero": lambda m, x, i: x.sum() * len((x > 0).nonzero()),
    "unique": lambda m, x, i: x.sum() * (x > 0).long().unique().sum(),
    "a whole lstm": lambda m, x, i: m.lstm(x.expand(i + 1, 4))[0][-1],
    "attention": lambda m, x, i: m.attention(*[x.outer(x)] * 3)[0],
    "gradients by frequency": lambda m, x, i: m.frequent(torch.tensor([i, 1, 1])),
    "a slice by a value": lambda m, x, i: x[: x.argmax() + 1].sum(),
    "a slice by data": lambda m, x, i: x[: i + 1].sum(),
    "a list indexed by a value": lambda m, x, i: [x, -x, x * x, x.sin()][x.argmax()],
    "a tensor of values": lambda m, x, i: m.embed(torch.LongTensor([x.argmax()])),
    "a new tensor of values": lambda m, x, i: x[:2] * torch.tensor([x.argmax(), x.argmin()]),
    "equal": lambda m, x, i: x * torch.equal(x, x.abs()),
    "categorical": lambda m, x, i: torch.distributions.Categorical(logits=x).log_prob(x.argmax()),
    "normal": lambda m, x, i: torch.distributions.Normal(x, x.exp()).entropy(),
}


@pytest.mark.parametrize("name", BATCHED | OTHERS)
def test_a_torch_call_gives_the_values_and_gradients_of_the_loop(name):
    module = Calls((BATCHED | OTHERS)[name])
    for _ in range(2):  # the second time, the probes are remembered
        assert_like_loop(module, WORDS)


@pytest.mark.parametrize("name", BATCHED)
def test_a_torch_call_is_batched_across_examples(name):
    report = td.explain(td.autobatch(Calls(BATCHED[name]), trace=False), WORDS)
    assert all(step.batched and step.rows >= len(WORDS) for step in report.steps), report


@pytest.mark.parametrize("name", BATCHED)
def test_a_weave_of_torch_calls_follows_the_weights(name):
    weaves = [td.autobatch(Calls(BATCHED[name])).weave(i) for i in WORDS]
    module = Calls(BATCHED[name])
    actual = td.autobatch(module)(pickle.loads(pickle.dumps(weaves)))
    assert_same(actual, loop(module, WORDS), module.parameters())


@pytest.mark.parametrize("name", ["nonzero", "gradients by frequency"])
def test_explain_says_what_is_not_batched(name):
    report = td.explain(td.autobatch(Calls(OTHERS[name]), trace=False), WORDS)
    assert not all(step.batched for step in report.steps)
    assert "not batched" in str(report)


def test_equal_parts_of_a_weight_are_shared_as_one():
    matrices, project = nn.Parameter(torch.randn(2, 3, 3)), td.batched(torch.matmul)

    def example(k):
        return project(torch.ones(3), td.shared(matrices[k].t()))

    assert_same(td.autobatch(example)([0, 1, 0]), loop(example, [0, 1, 0]), [matrices])
    assert sorted(rows for _, rows in steps(td.autobatch(example), [0, 1, 0])) == [1, 2]


class TreeLSTM(nn.Module):
    def __init__(self, row):
        super().__init__()
        self.row, self.embed, self.gates = row, nn.Embedding(10, 4), nn.Linear(8, 12)

    def state(self, tree):
        if isinstance(tree, int):
            c = self.embed(torch.tensor([tree] if self.row else tree))
            return c.tanh(), c
        (left_h, left_c), (right_h, right_c) = map(self.state, tree)
        i, f, u = self.gates(torch.cat([left_h, right_h], dim=-1)).chunk(3, dim=-1)
        c = torch.sigmoid(i) * torch.tanh(u) + f.sigmoid() * (left_c + right_c)
        return c.tanh(), c

    def forward(self, tree):
        return self.state(tree)[0]


@pytest.mark.parametrize("row", [False, True])
def test_a_tree_model_is_batched_level_by_level(row):
    assert_like_loop(module := TreeLSTM(row))
    found = steps(td.autobatch(module, trace=False), TREES)
    assert [rows for op, rows in found if op == "embedding"] == [11]
    assert [rows for op, rows in found if op == "linear"] == [4, 2, 1]


@pytest.mark.parametrize("draw", [lambda x: F.dropout(x, 0.5), torch.rand_like, torch.bernoulli])
def test_each_example_draws_its_own_numbers(draw):
    half = td.batched(lambda x: x[:, None].expand(-1, 200) / 2)
    result = td.autobatch(lambda x: draw(half(x)))([1.0] * 8)
    assert len(result.unique(dim=0)) == 8
    assert 0.4 < result.mean() < 0.6


def test_dropout_follows_the_training_flag():
    model = td.autobatch(nn.Sequential(nn.Linear(2, 50), nn.Dropout()))
    x = torch.ones(3, 2)
    assert (model(x) == 0).any()
    assert_close(model.eval()(x), model.module(x))


def test_sampling_follows_each_examples_distribution():
    def sample(i):
        return torch.distributions.Categorical(logits=table[i] * 50).sample()

    table = nn.Parameter(torch.eye(3))
    assert td.autobatch(sample)([2, 0, 1, 2]).tolist() == [2, 0, 1, 2]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class ReversedAsItIs(Reversed):
    @staticmethod
    def forward(ctx, x):
        return x


@pytest.mark.parametrize("function", [Reversed, ReversedAsItIs])
def test_an_autograd_function_never_loses_its_gradient(function):
    assert_like_loop(Calls(lambda m, x, i: function.apply(x).sin() + x), WORDS)
    marked = td.batched(function.apply)
    assert_like_loop(Calls(lambda m, x, i: marked(x)), WORDS)


def changes_a_view(m, x, i):
    y = x * 2
    y[:2].zero_()
    return y


def changes_a_base(m, x, i):
    y = x * 2
    view = y.view(2, 2)
    y += 1
    return view


def fills_a_real_tensor(m, x, i):
    out = torch.zeros(2, 4)
    out[0] = x
    return out


def adds_to_a_real_tensor(m, x, i):
    total = torch.zeros(4)
    total += x
    return total


def writes_through_a_real_view(m, x, i):
    out = torch.zeros(3, 4)
    row, column = out[1], out[:, 2]
    row += x
    out[2][1:] = x[:3]
    out[i % 3] *= 2
    return torch.cat([out.sum(0), column])


def writes_through_a_detached_view(m, x, i):
    y = x * 2
    y.detach()[:2].mul_(3)
    y.data[3] = 1
    return y + 1


def writes_to_a_copy_by_strides(m, x, i):
    y = x.outer(x + 1)
    y.T.reshape(-1).mul_(2)
    y.T[0].add_(x)
    y[x.argmax()] *= 3
    return y


def writes_into_out(m, x, i):
    real, pending = torch.empty(0), x.detach() * 1
    torch.add(x.detach(), 1, out=real)
    torch.mul(real, real, out=pending)
    return pending * x


def reshapes_in_place(m, x, i):
    y = x * 2
    y.unsqueeze_(0).t_()
    return y


def hooks_after_a_use(m, x, i):
    y = x.sin()
    z = y * y
    y.register_hook(lambda gradient: gradient * (i + 1))
    return z + y


def chains_unknown_sizes(m, x, i):
    chosen = torch.cat([x[x > 0], x[torch.nonzero(x < 0)[:, 0]].exp()])
    return torch.tanh(torch.sin(chosen)).sum() + (x.argmax() in torch.tensor([0, 1]))


@pytest.mark.parametrize(
    "function",
    [
        *(changes_a_view, changes_a_base, fills_a_real_tensor, adds_to_a_real_tensor),
        *(writes_through_a_real_view, writes_through_a_detached_view, writes_to_a_copy_by_strides),
        *(writes_into_out, reshapes_in_place, hooks_after_a_use, chains_unknown_sizes),
    ],
)
def test_changes_in_place_and_hooks_act_as_in_the_loop(function):
    for _ in range(2):
        assert_like_loop(Calls(function), WORDS)


def test_an_example_may_call_backward():
    module = Calls(lambda m, x, i: (x.square().sum().backward(), x.detach())[1])
    loop(module, WORDS)
    expected = module.embed.weight.grad.clone()
    module.zero_grad()
    td.autobatch(module)(WORDS)
    assert_close(module.embed.weight.grad, expected)


@pytest.mark.parametrize("name", ["Gamma", "Beta", "Dirichlet"])
def test_reparametrised_samples_have_their_means_and_gradients(name):
    shape, kind = nn.Parameter(torch.tensor([2.0, 6.0])), getattr(torch.distributions, name)

    def distribution(scale):
        return kind(*[shape * scale] * (1 if name == "Dirichlet" else 2))

    samples = td.autobatch(lambda scale: distribution(scale).rsample())(torch.ones(200))
    assert_close(samples.mean(0), distribution(1).mean, atol=0.15, rtol=0)
    assert torch.autograd.grad(samples[:, 0].square().sum(), shape)[0][0] != 0


def test_a_step_runs_under_its_calls_settings_and_a_pause_hides_them():
    seen, backend = [], torch.nn.attention.SDPBackend.MATH

    @td.batched
    def attend(x):
        flash = torch.backends.cuda.flash_sdp_enabled()
        return F.scaled_dot_product_attention(x, x, x) * 0 + flash

    def example(is_math):
        seen.append(torch.backends.cuda.flash_sdp_enabled())
        with torch.nn.attention.sdpa_kernel(backend) if is_math else contextlib.nullcontext():
            return attend(torch.ones(1, 1)).item()

    assert td.autobatch(example)([True, False, True]).tolist() == [0, 1, 0]
    assert all(seen) and torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.parametrize("mark", [td.batched, td.traced])
def test_functional_call_lends_each_example_its_weights(mark):
    net = nn.Sequential(mark(nn.Linear(2, 2)))
    lent = [
        {k: torch.randn_like(x, requires_grad=True) for k, x in net.named_parameters()}
        for _ in "ab"
    ]

    def example(i):
        x = net(torch.ones(2))
        return sum(torch.func.functional_call(net, lent[i % 2], (x * k,)) for k in range(20))

    weights = [*net.parameters(), *lent[0].values(), *lent[1].values()]
    assert_same(
        td.autobatch(example)(range(3)), loop(example, range(3)), weights, atol=1e-4, rtol=1e-4
    )


def test_a_line_that_cannot_pause_is_named():
    class Reading(nn.Module):
        def forward(self, x):
            return x.tolist()

    layer = nn.Linear(2, 2)

    def example(x):
        return torch.func.functional_call(Reading(), {}, layer(x))

    with pytest.warns(UserWarning, match=r"cannot pause at test_torch_calls.py:\d+"):
        td.autobatch(example)(torch.rand(8, 2))


@pytest.mark.parametrize(("trace", "name"), [(False, "embedding"), (True, "Calls")])
def test_a_failing_torch_call_names_its_example(trace, name):
    model = td.autobatch(Calls(lambda m, x, i: x), trace=trace)
    with pytest.raises(IndexError) as caught:
        model([0, 1, 9, 2])
    assert caught.value.example_index == 2
    assert name in caught.value.__notes__[-1]


def test_an_upward_pass_feeds_a_downward_one_between_batched_tensors():
    encoder, up, down = nn.Linear(3, 4), td.batched(nn.GRUCell(4, 4)), nn.GRUCell(4, 4)

    def tag(tree, words):
        def rise(node):
            if isinstance(node, int):
                return words[node], ()
            children = tuple(map(rise, node))
            return up(children[0][0], children[1][0]), children

        def fall(node, above):
            state = down(node[0], above)
            return [state, *(x for child in node[1] for x in fall(child, state))]

        return fall(rise(tree), words.mean(0))

    inputs = torch.randn(len(TREES), 8, 3)
    states = td.autobatch(tag)(TREES, encoder(inputs))
    expected = [x for pair in zip(TREES, encoder(inputs), strict=True) for x in tag(*pair)]
    assert states.lengths.tolist() == [9, 1, 5, 3]
    weights = [*encoder.parameters(), *up.parameters(), *down.parameters()]
    assert_same(states.values, torch.stack(expected), weights)


@pytest.mark.filterwarnings("ignore:.*jit")
def test_a_scripted_function_is_traced_or_marked_or_else_runs_in_a_loop():
    def swish(x):
        return x * torch.sigmoid(x) + 1

    layer, scripted, batch = nn.Linear(2, 2), torch.jit.script(swish), torch.rand(3, 2)
    expected = loop(lambda x: scripted(layer(x)), batch)
    model = td.autobatch(lambda x: scripted(layer(x)), trace=False)
    assert "Mark such a scripted function" in str(td.explain(model, batch))
    assert_close(model(batch), expected)
    assert_close(td.autobatch(lambda x: scripted(layer(x)))(batch), expected)
    marked = td.batched(lambda x: scripted(x))
    assert_same(td.autobatch(lambda x: marked(layer(x)))(batch), expected, layer.parameters())


def scripted_branch():
    def branch(x):
        return x.sin() if bool(x[0] > 0) else x * 2

    return torch.jit.script(branch)


def with_fallback():
    branch = scripted_branch()

    def attempt(x):
        with contextlib.suppress(RuntimeError):
            return branch(x)
        return x

    return attempt


def by_address():
    """Like a C++ extension, `to_dlpack` takes the address of the numbers, unseen by any mode."""
    return lambda x: x * torch.from_dlpack(torch.utils.dlpack.to_dlpack(x.detach()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [scripted_branch, with_fallback, by_address])
@pytest.mark.parametrize("mark", [lambda x: x, td.batched])
def test_code_that_cannot_be_followed_gives_the_loops_result(make, mark):
    layer, hidden, batch = nn.Linear(2, 2), make(), 3 * torch.randn(12, 2)
    first, expected = mark(layer), loop(lambda x: hidden(layer(x)), batch)
    model = td.autobatch(lambda x: hidden(first(x)))
    with torch.no_grad():
        assert_close(torch.stack(list(model.stream(batch))), expected)
    for _ in range(3):
        assert_same(model(batch), loop(lambda x: hidden(layer(x)), batch), layer.parameters())


@pytest.mark.parametrize("index", [(2, 0), (0, -4), (None, 1, ..., 3), (..., 2, slice(2))])
def test_an_example_can_catch_an_index_that_is_out_of_bounds(index):
    layer, batch = nn.Linear(3, 3), torch.rand(8, 2, 3)
    inside = tuple(0 if type(i) is int else i for i in index)

    def example(x):
        total = sum((h := layer(x))[inside] for _ in range(4))
        with contextlib.suppress(IndexError):
            return h[index]
        return total

    assert_same(td.autobatch(example)(batch), loop(example, batch), layer.parameters())
