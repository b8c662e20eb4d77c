"""NaN, infinity and ties end up where a loop has them, in values and in gradients."""

import math
import random

import pytest
import sized_programs
import torch
from sizes.test_layers import CASES, Model, tensors
from torch import nn
from torch.testing import assert_close

import treefold as td

PLANTED = [math.nan, math.inf, -math.inf]
LENGTHS = [5, 1, 7, 4, 2]


def plant(x, number):
    x.view(-1)[torch.randint(x.numel(), ())] = number
    return x


def observe(results, inputs, in_gradient=None):
    """The results and the inputs' gradients. Each run gets the same uneven cotangents."""
    results = [x for x in tensors(results) if x.requires_grad]
    with torch.random.fork_rng():
        cotangents = [torch.randn(x.shape, dtype=x.dtype) for x in results]
        if in_gradient is not None:
            plant(cotangents[0], in_gradient)
    return results, torch.autograd.grad(results, inputs, cotangents, materialize_grads=True)


def assert_like_loop(function, batch, weights=(), in_gradient=None, **options):
    inputs = [*[x.requires_grad_() for x in tensors(batch) if x.is_floating_point()], *weights]
    expected = observe(list(map(function, batch)), inputs, in_gradient)
    found = observe(
        td.autobatch(td.traced(function), stack=False, **options)(batch), inputs, in_gradient
    )
    if in_gradient is not None:  # whether it then gives NaN or infinity depends on the formula
        found, expected = (
            [x.where(x.isfinite(), math.nan) for x in y[1]] for y in (found, expected)
        )
    assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"binary"}))
def test_a_layer(name):
    draw, make, use = CASES[name]
    module = Model(make(), use)
    for number in PLANTED:
        batch = list(map(draw, LENGTHS))
        plant(batch[3], number)
        assert_like_loop(module, batch, module.parameters())


@pytest.mark.parametrize("name", sorted(CASES))
def test_a_gradient_that_is_not_finite(name):
    draw, make, use = CASES[name]
    module = Model(make(), use)
    for number in PLANTED[:2]:
        assert_like_loop(module, list(map(draw, LENGTHS)), in_gradient=number)


@pytest.mark.parametrize("number", range(len(sized_programs.STEPS) - len(sized_programs.READS) - 1))
def test_a_step_of_the_random_programs(number):
    (wanted, _, step), program = sized_programs.STEPS[number], sized_programs.Program(0)
    for planted in PLANTED:
        batch = []
        for n, m in (3, 2), (2, 5), (6, 3), (4, 4):
            shapes = {"N": (n, 4), "M": (m, 4), "S": (n, n), "C": (n, m), "V": (4,)}
            batch.append(
                [
                    torch.randint(n, (m,)) if x == "I" else torch.randn(shapes[x]).double()
                    for x in wanted
                ]
            )
        plant(random.Random(number).choice([x for x in batch[1] if x.is_floating_point()]), planted)
        assert_like_loop(lambda values: step(program, *values) * 1, batch)


def scores(x):
    return x @ x.cos().T


PADDED = {
    "product into a sum": lambda x: (x.sin() @ x.T).sum(1).tanh(),
    "product into a product": lambda x: ((x.sin().nan_to_num() @ x.T) @ torch.ones_like(x)).tanh(),
    "broadcast factor": lambda x: (scores(x.nan_to_num(1, 1, 1)).softmax(1) * x[:, :1]).sum(1),
    "broadcast divisor": lambda x: (scores(x.nan_to_num(1, 1, 1)).softmax(1) / (1 / x[:, :1])).sum(
        1
    ),
    "mask by multiplication": lambda x: (scores(x) * torch.eye(len(x))).sum(0),
    "softmax into a sum": lambda x: (x[:, :1] + x[:, 1]).softmax(1).sum(0),
    "places of the largest": lambda x: x * x[:, [0, 0]].repeat(2, 1).max(0).indices.sum(),
    "order": lambda x: x[x[:, 0].argsort(descending=True)] + x[x[:, 0].argsort()],
}


@pytest.mark.parametrize("name", PADDED)
@pytest.mark.parametrize("number", PLANTED)
def test_padding_meets_no_number_of_an_example(name, number):
    batch = [torch.randn(n, 4).double() for n in LENGTHS]
    batch[3][1, 0] = number
    assert_like_loop(PADDED[name], batch)


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("lengths", [LENGTHS, [4] * 4])
def test_written_out_attention_with_all_keys_masked_gives_nan(adds, lengths):
    def attend(x):
        found, hidden = x @ x.T / 2, x[:, 0] > 0
        mask = torch.zeros_like(x[:, 0]).masked_fill(hidden, -math.inf)
        return (found + mask if adds else found.masked_fill(hidden, -math.inf)).softmax(-1) @ x

    batch = [-torch.rand(n, 4).double() for n in lengths]
    assert [
        x.how
        for x in td.explain(td.autobatch(td.traced(attend), stack=False), batch).steps
        if "singly" in x.how
    ] == []
    batch[3] = -batch[3]
    assert attend(batch[3]).isnan().all()
    assert_like_loop(attend, batch)


def test_a_recurrent_state_that_overflows_only_past_the_end():
    layer = nn.RNN(1, 1, nonlinearity="relu", bias=False).double()
    nn.init.constant_(layer.weight_hh_l0, 1e100), nn.init.ones_(layer.weight_ih_l0)
    batch = [torch.ones(2, 1).double(), -torch.ones(9, 1).double()]
    assert_like_loop(lambda x: layer(x)[0], batch, layer.parameters())


@pytest.mark.parametrize("largest", [False, True])
def test_ties_go_as_in_a_loop(largest):
    def picks(x):
        wide = torch.stack([x[:5].repeat(8), x[-5:].repeat(8)]).repeat(len(x), 1)
        found = [y.topk(2, largest=largest) for y in (x, wide)] + [
            y.sort(descending=largest) for y in (x, wide)
        ]
        return [y.indices for y in found]

    batch = [torch.randint(3, (n,)).float() for n in (5, 40, 17, 9, 33)]
    assert_close(td.autobatch(td.traced(picks), stack=False)(batch), list(map(picks, batch)))


@pytest.mark.fuses
@pytest.mark.parametrize("name", ["lstm", "gru", "multihead", "attention", "attention, causal"])
def test_a_compiled_kernel(name):
    draw, make, use = CASES[name]
    module = Model(make(), use)
    for number in PLANTED:
        batch = list(map(draw, LENGTHS))
        plant(batch[3], number)
        assert_like_loop(module, batch, module.parameters(), fuse=True)
        assert_like_loop(PADDED["product into a product"], batch, fuse=True)


@pytest.mark.fuses
@pytest.mark.filterwarnings("error")
def test_the_look_for_nan_does_not_keep_a_cell_from_being_fused():
    cell, batch = nn.Sequential(nn.Linear(4, 4), nn.RMSNorm(4)), torch.randn(3, 4)
    assert_close(td.autobatch(td.traced(cell), fuse=True)(batch), cell(batch))
