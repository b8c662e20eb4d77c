"""The C++ of each kind of operator gives torch's values and gradients."""

import pytest
import torch
import torch.nn.functional as F
from models import assert_same, gradients
from torch import nn
from torch.testing import assert_close

import treefold as td

pytestmark = [pytest.mark.fuses, pytest.mark.filterwarnings("error:.*not fused")]


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm, self.lstm = nn.Linear(6, 6), nn.LayerNorm(6), nn.LSTMCell(6, 6)
        self.table, self.prelu = nn.Embedding(6, 6, padding_idx=0), nn.PReLU()
        self.batch = nn.BatchNorm1d(6).eval()
        self.batch.running_var.uniform_(1, 2), self.batch.running_mean.normal_()
        self.w, self.v = nn.Parameter(torch.randn(6, 6)), nn.Parameter(torch.randn(6))


ACTIVATIONS = F.gelu, F.silu, F.elu, F.softplus, F.leaky_relu, F.relu, F.hardtanh, F.logsigmoid
ROWS = {
    "activations": lambda m, x, i: [f(x) for f in (*ACTIVATIONS, m.prelu, F.mish, F.glu)],
    "arithmetic": lambda m, x, i: [
        *(x.abs().pow(1.5), 2**x, 1 - x, x / (1 + x * x), x.clamp(-0.5, 0.7), x.lerp(m.v, 0.3)),
        *(x.maximum(m.v), x.where(x > 0, m.v), x.addcmul(x, m.v, value=2), x % 0.7, x.atan2(m.v)),
        *(x.add(m.v, alpha=3), x.masked_fill(x < 0, 2), x * i[:, None], x.double().float()),
    ],
    "integers": lambda m, x, i: [(i - 3) // 2, (i - 3) % 4, i**2, i & 1, (i > 2) | (i == 0), i / 4],
    "reductions": lambda m, x, i: [
        *(x.sum(1), x.mean(1), x.amax(1), x.max(1)[0], x.argmin(1), x.var(1), x.norm(dim=1)),
        *(x.logsumexp(1), x.view(len(x), 2, 3).sum(1), (x > 1).any(1), x.std(1)),
    ],
    "norms": lambda m, x, i: [
        m.norm(x),
        x.softmax(1),
        x.log_softmax(1),
        F.normalize(x),
        m.batch(x),
    ],
    "views": lambda m, x, i: [
        *(x.view(-1, 2, 3).transpose(1, 2).flatten(1) * m.v, x[:, ::2].exp(), x[:, 4].sin()),
        *(torch.stack(x.chunk(3, 1), 2), x[:, None].expand(-1, 2, -1) * 2, F.pad(x, (1, 2))),
        *(m.v.repeat(len(x), 2), x.repeat(1, 2)),
    ],
    "products": lambda m, x, i: [
        *(m.layer(m.layer(x)), x @ m.w.t().tanh(), x @ m.v, x[:, :2] @ m.w[1:3, ::2]),
        *(x.view(-1, 2, 3) @ x.view(-1, 3, 2), x.view(-1, 3, 2) @ m.w[:2], *m.lstm(x, (x, x * x))),
        *(
            m.layer(torch.ones(len(x), 6)),
            torch.einsum("bi,bj->bij", x, x),
            m.w[:, :2] @ x.view(-1, 2, 3),
        ),
    ],
    "lookups": lambda m, x, i: [
        *(m.table(i), m.w[i - 6], x.gather(1, i[:, None]), m.w.index_select(0, i) * x),
        *(F.cross_entropy(x, i, reduction="none"), x.scatter(1, i[:, None], 3.0)),
    ],
    "writes": lambda m, x, i: [(y := x * 2).add_(m.v) + 1, y[:, :2].mul_(3) + 1, y.relu_()],
}
LISTS = {
    "reductions": lambda m, xs, x: [xs.sum(), xs.mean(), xs.max(), xs.min(), xs.logsumexp()],
    "members": lambda m, xs, x: [
        xs.with_values(m.layer(xs.values).tanh() * xs.expand(x)).softmax().max(),
    ],
}


@pytest.mark.parametrize("name", ROWS)
def test_operators_on_rows(name, counts):
    module, x, ids = Parts(), torch.randn(70, 6, requires_grad=True), torch.arange(70) % 6
    operation = td.batched(lambda x, i: tuple(ROWS[name](module, x, i)))
    found, expected = td.autobatch(operation, fuse=True)(x, ids), ROWS[name](module, x, ids)
    leaves, tolerance = [x, *module.parameters()], {"atol": 1e-4, "rtol": 1e-4}
    assert_close(found, expected, **tolerance)
    for pair in zip(found, expected, strict=True):
        if pair[1].requires_grad:
            assert_close(*[gradients(y, leaves, retain_graph=True) for y in pair], **tolerance)
    assert counts.compiled_steps


@pytest.mark.parametrize("name", LISTS)
def test_operators_on_lists(name, counts):
    module, rows = Parts(), torch.randn(70, 6, requires_grad=True)
    operation = td.batched(lambda xs, x: torch.cat(LISTS[name](module, xs, x), 1))
    batch = [list(rows[i : i + 1 + i % 4]) for i in range(60)], rows[:60]
    fused, default = (td.autobatch(operation, fuse=x)(*batch) for x in (True, False))
    assert_same(fused, default, [rows, *module.parameters()])
    assert counts.compiled_steps


@pytest.mark.parametrize("function", [torch.exp, torch.tanh, torch.sigmoid, torch.erf])
def test_its_own_functions_are_right_over_all_floats(function, counts):
    sizes = torch.cat([torch.logspace(-30, 30, 2000), torch.linspace(0, 100, 20_000)])
    x = torch.cat([sizes, -sizes, torch.tensor([torch.inf, -torch.inf, torch.nan, 0])])
    x = x.view(-1, 4)
    found = td.autobatch(td.batched(lambda x: function(x)), fuse=True)(x)
    assert_close(found, function(x), rtol=1e-6, atol=1e-37, equal_nan=True)
    assert counts.compiled_steps
