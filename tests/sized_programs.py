"""Random programs whose examples differ in two sizes, `n` (at least 1) and `m` (which may be 0).

A value's kind says its shape: N is [n, 4], M [m, 4], S [n, n], C [n, m], V [4], and I has m indices
into the n rows.
"""

import math
import random

import torch
import torch.nn.functional as F
from torch import nn

import treefold as td


def written(s, x, y):
    out = x.clone()
    out[0] = y
    out[1:] = x[:-1] * 2
    return out


def added_to(s, x, y):
    out = x * 1
    out += y
    return out.relu_()


def through_views(s, x, y):
    out = x + 1
    first, columns = out[0], out.T[1:3]
    out[1:] += y
    columns -= x[:, 0]
    first.add_(y)
    return out + columns.sum()


def into_zeros(s, x, i, y):
    total = torch.zeros(len(x), 4, dtype=x.dtype)
    total.index_add_(0, i, y)
    total[0] += x[-1]
    return total.tanh()


def masked_write(s, x):
    out, chosen = torch.zeros_like(x), x[:, 1] > 0.123
    out[chosen] = s.linear(x[chosen])
    return out


def hooked(s, x):
    y = x.sin() * s.linear.bias
    z = y.exp()
    if torch.is_grad_enabled():
        y.register_hook(lambda gradient: gradient * len(x))
    return y + z


def grown(s, x, y):
    cache = x
    for _ in range(2):
        cache = torch.cat([cache, (cache @ y).softmax(0)[None] @ cache])
    return cache[2:]


def causal(s, x, y):
    hidden = torch.ones(len(x), len(x), dtype=torch.bool).triu(1)
    return (x @ y.T / 2).masked_fill(hidden, -math.inf).softmax(-1) @ y


def heads(x):
    return x.view(len(x), 2, 2).transpose(0, 1)


def attended(s, x, y, causal=False):
    found = F.scaled_dot_product_attention(heads(x), heads(y), heads(y), is_causal=causal)
    return found.transpose(0, 1).reshape(-1, 4)


# The kinds that go in, the kind that comes out, and the code.
STEPS = [
    ("N", "N", lambda s, x: s.linear(x).tanh()),
    ("M", "M", lambda s, x: s.linear(x).sin()),
    ("V", "V", lambda s, x: s.linear(x).tanh()),
    ("N", "N", lambda s, x: s.norm(x)),
    ("NN", "N", lambda s, x, y: x * y.sigmoid() - y),
    ("NV", "N", lambda s, x, y: (x + y) / len(x)),
    ("MV", "M", lambda s, x, y: torch.where(x > y, x, y / 2)),
    ("N", "N", lambda s, x: x + s.positions[: len(x)]),
    ("M", "M", lambda s, x: x + s.embed(torch.arange(x.shape[0]))),
    ("N", "N", lambda s, x: x.flip(0).cumsum(0).roll(1, 0) / 4),
    ("N", "N", lambda s, x: x.softmax(0) + x.log_softmax(1) / 9),
    ("M", "M", lambda s, x: x.softmax(0)),
    ("N", "N", lambda s, x: F.layer_norm(x.T, x.shape[:1], eps=0.1).T),
    ("N", "N", lambda s, x: s.conv(x.T).T.tanh()),
    ("N", "N", lambda s, x: F.avg_pool1d(x.T, 3, 1, 1, count_include_pad=False).T),
    ("N", "N", lambda s, x: F.pad(x, (0, 0, 1, 0))[:-1]),
    ("N", "N", lambda s, x: x[x[:, 0].argsort(stable=True)]),
    ("N", "N", lambda s, x: x.reshape(-1).flip(0).view(-1, 4)),
    ("N", "N", lambda s, x: s.lstm(x)[0]),
    ("N", "V", lambda s, x: s.lstm(x)[1][1].flatten()[4:]),
    ("NV", "V", lambda s, x, y: s.gru(x, y[None])[1][0]),
    ("NN", "N", lambda s, x, y: s.attention(x, y, y)[0]),
    ("NN", "N", lambda s, x, y: attended(s, x, y, causal=True)),
    ("MN", "M", lambda s, x, y: attended(s, x, y) if len(x) else x),
    ("NN", "N", causal),
    ("NV", "N", written),
    ("NV", "N", added_to),
    ("NV", "N", grown),
    ("N", "N", lambda s, x: torch.stack([row * row for row in x]).tanh()),
    ("N", "V", lambda s, x: x.mean(0) + x.var(0, correction=0)),
    ("N", "V", lambda s, x: x.max(0).values - x.amin(0) / 2),
    ("N", "V", lambda s, x: x.logsumexp(0) + x[-1] - x[len(x) // 2]),
    ("M", "V", lambda s, x: x.sum(0).tanh()),
    ("MN", "V", lambda s, x, y: torch.cat([x, y]).mean(0)),
    ("N", "V", lambda s, x: (x * x + 1).sqrt().log().norm(dim=0)),
    ("NN", "S", lambda s, x, y: (x @ y.T).tanh()),
    ("NN", "S", lambda s, x, y: (x[:, None] - y[None]).square().sum(-1).neg().exp()),
    ("NM", "C", lambda s, x, y: torch.einsum("ik,jk->ij", x, y).tanh()),
    ("S", "S", lambda s, x: (x + torch.eye(len(x))).tril().T),
    ("S", "S", lambda s, x: x / (x.abs().sum(1, keepdim=True) + 1)),
    ("SS", "S", lambda s, x, y: x.softmax(0) @ y),
    ("SS", "S", lambda s, x, y: x / y.exp()),
    ("SC", "C", lambda s, x, y: (x @ y).sigmoid()),
    ("C", "C", lambda s, x: x.softmax(1) + x.log_softmax(0)),
    ("SN", "N", lambda s, x, y: x.softmax(1) @ y + x.diagonal()[:, None]),
    ("CM", "N", lambda s, x, y: (x @ y).tanh()),
    ("CN", "M", lambda s, x, y: x.T @ y / len(y)),
    ("SV", "V", lambda s, x, y: y * x.mean() + x.max()),
    ("NI", "M", lambda s, x, i: x[i]),
    ("SI", "C", lambda s, x, i: x[:, i]),
    ("NIM", "N", lambda s, x, i, y: x.index_add(0, i, y).tanh()),
    ("NIM", "N", lambda s, x, i, y: x.scatter_reduce(0, i[:, None].expand(-1, 4), y, "mean")),
    ("CIV", "V", lambda s, x, i, y: y * F.cross_entropy(x.T, i, reduction="sum").tanh()),
    ("NN", "V", lambda s, x, y: x[0] * F.mse_loss(x, y)),
    ("NV", "N", through_views),
    ("NIM", "N", into_zeros),
    ("N", "N", lambda s, x: x + s.total(td.ragged(x))),
]
READS = [  # which no weave can hold
    ("N", "N", lambda s, x: x * 2 if x[0, 0] > 0.123 else x.neg()),
    ("N", "V", lambda s, x: s.linear(x[x[:, 0] > 0.123]).sum(0)),
    (
        "N",
        "V",
        lambda s, x: x[torch.where(x[:, 2] < 0.123)[0]].sum(0) + x[: (x[:, 0] > 0.123).sum()].sum(),
    ),
    ("N", "N", masked_write),
    ("N", "N", hooked),
]
STEPS += READS


class Program(nn.Module):
    """`marking` is "none", or "parts" to trace every few steps as a cell. It never reads a value
    if it is `for_weaves`."""

    def __init__(self, seed, marking="none", for_weaves=False):
        super().__init__()
        rng, kinds = random.Random(seed), list("NMVI")
        self.linear, self.norm = nn.Linear(4, 4), nn.LayerNorm(4, eps=0.1)
        self.positions, self.embed = nn.Parameter(torch.randn(300, 4)), nn.Embedding(300, 4)
        self.conv, self.attention = nn.Conv1d(4, 4, 3, padding=1), nn.MultiheadAttention(4, 2)
        # Zero biases would make rows that are equal but for rounding, which then decides a `max`.
        nn.init.normal_(self.attention.in_proj_bias)
        self.lstm, self.gru = nn.LSTM(4, 2, 2, bidirectional=True), nn.GRU(4, 4)
        self.total = td.batched(lambda rows: rows.mean(), name=f"total{seed}")
        self.steps = []
        while len(self.steps) < 12:
            number = rng.randrange(len(STEPS))
            wanted, given, _ = STEPS[number]
            if set(wanted) <= set(kinds) and not (for_weaves and STEPS[number] in READS):
                places = [[i for i, kind in enumerate(kinds) if kind == x][-2:] for x in wanted]
                self.steps.append((number, [rng.choice(x) for x in places]))
                kinds.append(given)
        self.kinds, self.marking = kinds, marking
        self.double()

    def run(self, values, start, stop):
        values = list(values)
        for number, places in self.steps[start:stop]:
            values.append(STEPS[number][2](self, *[values[i] for i in places]))
        return values[start - stop :]

    @td.traced
    def cell(self, values, part):
        return self.run(values, 3 * "abcd".index(part), 3 * "abcd".index(part) + 3)

    def forward(self, example):
        x, y, v, indices = example
        values = [self.linear(x), self.linear(y), self.linear(v), indices]
        for start, part in enumerate("abcd"):
            is_cell = self.marking == "parts" and start != 1
            values += (
                self.cell(values, part) if is_cell else self.run(values, 3 * start, 3 * start + 3)
            )
        pairs = list(zip(self.kinds, values, strict=True))
        rows = [value for kind, value in pairs if kind == "M"][-1]
        return sum(x.sin().sum() for kind, x in pairs if kind != "I"), td.ragged(rows)


def examples(rng):
    """Sometimes all of one size, and sometimes with one far longer than the others."""
    style = rng.choice(["mixed"] * 4 + ["equal", "long"])
    found = []
    for index in range(rng.randint(1, 7)):
        n, m = (6, 4) if style == "equal" else (rng.choice([1, 2, 3, 4, 6, 9]), rng.randrange(7))
        n = 70 if style == "long" and index == 1 else n
        floats = [torch.randn(*shape, dtype=torch.float64) for shape in ([n, 4], [m, 4], [4])]
        found.append((*floats, torch.randint(n, (m,))))
    return found
