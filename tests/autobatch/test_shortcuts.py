"""After many like calls, one that differs in any way must still get its own answer."""

from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from models import assert_same, loop
from torch import nn

import treefold as td

Pair = namedtuple("Pair", "first second")
USUAL = 40  # calls, enough for a shortcut


@td.batched
def mix(pair, number, how):
    first, second = pair if isinstance(pair, tuple) else (pair.sum(), pair.mean())
    scale = 3 if number.dtype is torch.bool or type(pair) is Pair else 1
    total = getattr(torch, how or "cos")(first + second) * number.view(-1, 1) * scale
    return {"total": total.float().sum(1), "nothing": None}


def without_gradient(x):
    with torch.no_grad():
        return mix((x, x), 2, "sin")["total"]


MARKED = {
    "the same": lambda x: mix((x, x), 5, "sin")["total"],
    "a float": lambda x: mix((x, x), 2.5, "sin")["total"],
    "a flag": lambda x: mix((x, x), True, "sin")["total"],
    "a string": lambda x: mix((x, x), 2, "tanh")["total"],
    "None": lambda x: mix((x, x), 2, None)["total"],
    "a shape": lambda x: mix((x, x[:1]), 2, "sin")["total"],
    "a dtype": lambda x: mix((x, x.long()), 2, "sin")["total"],
    "a real tensor": lambda x: mix((x, torch.ones(3)), 2, "sin")["total"],
    "a named tuple": lambda x: mix(Pair(x, x), 2, "sin")["total"],
    "a list": lambda x: mix([x, x], 2, "sin")["total"],
    "a keyword": lambda x: mix((x, x), 2, how="tanh")["total"],
    "no_grad": without_gradient,
}


@pytest.mark.parametrize("name", MARKED)
def test_a_marked_call_that_differs(name):
    embed = td.batched(nn.Embedding(4, 3))

    def example(word):
        x = embed(word)
        usual = [mix((x, x), n, "sin")["total"] / USUAL for n in range(USUAL)]
        return torch.stack([sum(usual), MARKED[name](x)])

    assert_same(
        td.autobatch(example)([1, 2]),
        loop(example, [1, 2]),
        embed.parameters(),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize(
    "differing",
    [
        lambda x, layers: F.linear(x, layers[1].weight, layers[0].bias),
        lambda x, layers: F.linear(x, layers[0].weight, None),
        lambda x, layers: torch.cat([x, x, x], 0)[3:6],
        lambda x, layers: x * 3,
        lambda x, layers: x * -0.25,
        lambda x, layers: (x.long() * 2.5).float(),
        lambda x, layers: x.roll(2),
    ],
)
def test_a_torch_call_that_differs(differing):
    layers = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)])

    def example(x):
        for _ in range(USUAL):
            x = torch.cat([layers[0](x), x], 0).roll(1).chunk(2)[0] * 0.9
        return differing(x, layers)

    batch = torch.randn(2, 3)
    actual, expected = (
        x + layers[1](batch) for x in (td.autobatch(example)(batch), loop(example, batch))
    )
    assert_same(actual, expected, layers.parameters())


def test_a_value_of_another_example_is_not_taken_for_its_own():
    double, kept = td.batched(lambda x: 2 * x), []

    def example(x):
        for _ in range(USUAL):
            kept.append(x := double(x))
        return double(kept[0])

    assert td.autobatch(example)([1.0, 2.0]).tolist() == [4, 4]


def test_a_weight_that_changes_between_calls_is_read_as_it_was():
    layer = nn.Linear(2, 2)

    def example(x):
        for _ in range(USUAL):
            x = layer(x)
        with torch.no_grad():
            layer.weight.mul_(2)
        return layer(x)

    before = layer.weight.detach().clone()
    expected = example(torch.ones(2))
    layer.weight.data.copy_(before)
    torch.testing.assert_close(td.autobatch(example)(torch.ones(1, 2))[0], expected)


def test_a_shortcut_for_zero_does_not_take_minus_zero():
    linear = nn.Linear(2, 2)

    def signs(zero):
        return torch.full_like(linear(torch.ones(2)), zero).signbit()

    zeros = [0.0] * 20 + [-0.0]
    assert td.autobatch(signs)(zeros)[:, 0].tolist() == [False] * 20 + [True]


def test_each_frequent_way_to_make_a_call_gets_a_shortcut(counts):
    embed = nn.Embedding(4, 4)

    def decode(word):
        embed(word), embed(word)  # these indices are real, and most later ones pending
        for _ in range(3):
            word = nn.functional.dropout(embed(word), 0.0).argmax()
        return word

    words = [torch.tensor(i % 4) for i in range(100)]
    found = td.autobatch(decode, trace=False)(words)
    assert found.tolist() == [decode(word) for word in words]
    assert 0 < counts.general_calls < 50


@td.batched
def pool(x, children):
    parts = children if isinstance(children, tuple) else [children]
    return x.sum(1) + sum(i * y.sum().sum(1) for i, y in enumerate(parts, 1 + len(parts)))


LISTS = {
    "longer": lambda x: [x, x * 2, x, x],
    "empty": lambda x: [],
    "a real member": lambda x: [x, torch.ones(3)],
    "a shape": lambda x: [x[:2]],
    "triples": lambda x: [(x, x * 2, x)],
    "named tuples": lambda x: [Pair(x, -x)],
    "a group": lambda x: td.ragged([x, x]),
}


@pytest.mark.parametrize("name", LISTS)
@pytest.mark.parametrize("member", [lambda x: x, lambda x: (x, x.cos())], ids=["alone", "pairs"])
def test_a_list_that_differs(name, member):
    embed = td.batched(nn.Embedding(4, 3))

    def example(word):
        x = embed(word)
        usual = [pool(x, [member(x * i) for i in range(1 + n % 3)]) for n in range(USUAL)]
        return torch.stack([sum(usual) / USUAL, pool(x, LISTS[name](x)), pool(x, [])])

    words = [1, 2, 3]
    assert_same(
        td.autobatch(example)(words), loop(example, words), embed.parameters(), atol=1e-4, rtol=1e-4
    )
