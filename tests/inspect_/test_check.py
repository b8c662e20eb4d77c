import pytest
import torch
from models import TREES, Encoder
from torch import nn
from torch.testing import assert_close

import treefold as td


class MixesBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient.cumsum(0))


def encoder_with(function):
    layer = nn.Linear(8, 4)
    return td.autobatch(Encoder(lambda x: function(layer(x))))


@pytest.mark.parametrize("woven", [False, True])
@pytest.mark.parametrize("function", [torch.tanh, nn.Dropout(), lambda x: x + torch.randn_like(x)])
def test_a_sound_model_passes_untouched(function, woven):
    model = encoder_with(function)
    batch, state = [model.weave(tree) for tree in TREES] if woven else TREES, torch.get_rng_state()
    td.check(model, batch)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(weight.grad is None for weight in model.parameters())


def test_an_operation_that_mixes_rows_is_named():
    with pytest.raises(AssertionError, match=r"operation join mixes rows.*result depends"):
        td.check(encoder_with(lambda x: x.softmax(0)), TREES)


def test_gradients_that_mix_behind_integer_arguments_are_noticed():
    table = nn.Embedding(5, 2)
    embed = td.batched(lambda word: MixesBackward.apply(table(word)), name="embed")
    with pytest.raises(AssertionError, match="gradients differ"):
        td.check(td.autobatch(lambda word: embed(word)), [0, 1, 2, 3])


def test_batch_norm_fails_only_in_training_and_keeps_its_statistics():
    model, inputs = td.autobatch(td.batched(nn.BatchNorm1d(2), mixes_rows=True)), torch.randn(4, 2)
    with pytest.raises(AssertionError, match="mixes rows"):
        td.check(model, inputs)
    assert_close(model.state_dict(), nn.BatchNorm1d(2).state_dict())
    td.check(model.eval(), inputs)


def test_an_infinite_derivative_is_found():
    weight = torch.ones((), requires_grad=True)
    root = td.batched(lambda x: (x * weight).sqrt(), name="root")
    with pytest.raises(AssertionError, match="root has no finite derivative") as caught:
        td.check(td.autobatch(root), [1.0, 0.0, 2.0])
    assert caught.value.example_index == 1
    td.check(td.autobatch(root, stack=False), [1.0, 0.0, 2.0])


def test_state_kept_between_calls_is_found():
    seen = []
    with pytest.raises(AssertionError, match="values differ"):
        td.check(td.autobatch(lambda x: seen.append(x) or len(seen)), [1, 2])


def test_a_weight_gradient_that_depends_on_the_step_is_found():
    with pytest.raises(AssertionError, match="gradients differ"):
        td.check(td.autobatch(Encoder(scale_grad_by_freq=True)), TREES)


@pytest.mark.parametrize("tool", [td.check, td.explain])
def test_the_model_must_come_from_autobatch(tool):
    with pytest.raises(TypeError, match=r"td\.autobatch"):
        tool(Encoder(), TREES)


def test_floats_take_the_dtype_of_the_model_in_the_loop_too():
    column, linear = td.batched(lambda x: x[:, None]), td.batched(nn.Linear(1, 1).double())
    assert td.check(td.autobatch(lambda x: linear(column(x))), [0.1]) is None
