"""A batch is an ordinary part of autograd's graph."""

import gc
import weakref
from functools import partial

import pytest
import torch
from models import TREES, Encoder, assert_like_loop, assert_same, gradients, loop, loss
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import treefold as td


def test_a_retained_graph_gives_any_gradients_again():
    encoder = Encoder()
    actual, expected = td.autobatch(encoder)(TREES), loop(encoder)
    table, weight, bias = encoder.parameters()
    for wanted in [[bias], [table], [weight], [table, weight, bias], [table, weight, bias]]:
        assert_close(*(gradients(x, wanted, retain_graph=True) for x in (actual, expected)))
    assert table.grad is weight.grad is None


def test_a_second_backward_needs_retain_graph():
    total = td.autobatch(Encoder())(TREES).sum()
    total.backward()
    with pytest.raises(RuntimeError, match="second time"):
        total.backward()


@pytest.mark.parametrize("order", [2, 3])
def test_higher_derivatives(order):
    encoder = Encoder().double()
    weights = list(encoder.parameters())

    def derivative(result):
        for _ in range(order - 1):
            found = gradients(result.sin(), weights, create_graph=True)
            result = torch.cat([x.flatten() for x in found])
        return result

    assert_same(derivative(td.autobatch(encoder)(TREES)), derivative(loop(encoder)), weights)


def test_gradient_hooks_fire_once():
    encoder, seen = Encoder(), []
    for name, weight in encoder.named_parameters():
        weight.register_hook(lambda _, name=name: seen.append(name))
        weight.register_post_accumulate_grad_hook(lambda _, name=name: seen.append(name))
    td.autobatch(encoder)(TREES).sum().backward()
    assert sorted(seen) == sorted([*dict(encoder.named_parameters())] * 2)


def test_two_batches_share_a_backward_pass():
    encoder = Encoder()
    model = td.autobatch(encoder)
    assert_same(torch.cat([model(TREES[:2]), model(TREES[2:])]), loop(encoder), model.parameters())


def test_a_weight_changed_before_backward_raises():
    encoder = Encoder()
    total = td.autobatch(encoder)(TREES).sum()
    with torch.no_grad():
        encoder.join.cell[0].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        total.backward()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("where", ["outside", "inside"])
def test_checkpoint(where, reentrant):
    encoder = Encoder()
    expected = gradients(loop(encoder), encoder.parameters())
    model = td.autobatch(encoder)
    if where == "inside":
        cell = encoder.join.cell
        cell.forward = partial(checkpoint, cell.forward, use_reentrant=reentrant)
        result = model(TREES)
    else:
        one = torch.ones((), requires_grad=True)
        result = checkpoint(lambda x: model(TREES) * x, one, use_reentrant=reentrant)
    loss(result).backward()
    assert_close([weight.grad for weight in encoder.parameters()], expected)


@pytest.mark.parametrize("woven", [False, True])
def test_autocast(woven):
    encoder, trees = Encoder(), [tree for tree in TREES if tree != 5]
    model = td.autobatch(encoder)
    batch = [model.weave(tree) for tree in trees] if woven else trees
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = model(batch), loop(encoder, trees)
    assert actual.dtype == torch.bfloat16
    assert_same(actual, expected, encoder.parameters(), atol=0.05, rtol=0.05)
    assert model(batch).dtype == torch.float32


def test_each_call_keeps_the_modes_it_was_made_under():
    layer = td.batched(nn.Linear(2, 2))

    def three_ways(x):
        with torch.no_grad():
            frozen = layer(x)
        with torch.autocast("cpu", torch.bfloat16):
            low = layer(x)
        return frozen, low, layer(x)

    frozen, low, usual = td.autobatch(three_ways)(torch.ones(3, 2))
    assert (frozen.requires_grad, usual.requires_grad) == (False, True)
    assert (low.dtype, usual.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_training_follows_inference(mode):
    encoder = Encoder(nn.LazyLinear(4))
    model = td.autobatch(encoder)
    with mode():
        weaves = [model.weave(tree) for tree in TREES]
        assert not model(TREES).requires_grad
        assert not model(weaves).requires_grad
    assert_like_loop(encoder)
    assert_same(model(weaves), loop(encoder), encoder.parameters())


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("woven", [False, True])
def test_a_batch_is_freed_without_the_cycle_collector(woven, backward):
    encoder, storages = Encoder(mark=partial(td.batched, mixes_rows=True)), []
    model = td.autobatch(encoder)
    batch = [model.weave(tree) for tree in TREES] if woven else TREES
    encoder.join.register_forward_hook(
        lambda _, args, y: storages.extend(weakref.ref(x.untyped_storage()) for x in (*args, y))
    )
    gc.disable()
    try:
        result = model(batch)
        assert any(ref() is not None for ref in storages)
        result.sum().backward() if backward else (result := None)
        assert all(ref() is None for ref in storages)
    finally:
        gc.enable()


def test_a_discarded_call_sends_no_gradient_to_its_inputs():
    double = td.batched(lambda x: 2 * x)
    used, unused, zero = (torch.zeros(2, requires_grad=True) for _ in range(3))
    model = td.autobatch(lambda x: [double(unused), double(zero.sqrt()), double(x)][-1])
    model([used]).sum().backward()
    assert (used.grad.tolist(), unused.grad, zero.grad) == ([2, 2], None, None)


@pytest.mark.parametrize("cell", [lambda x: x, lambda x: x + 1])
def test_an_operation_may_pass_its_gradient_straight_through(cell):
    step, start = td.batched(cell), torch.ones(3, requires_grad=True)

    def chain(length):
        return step(chain(length - 1)) if length else start

    assert_same(td.autobatch(chain)([1, 2, 3]), loop(chain, [1, 2, 3]), [start])
