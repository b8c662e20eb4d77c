import copy
import gc
import pickle
import random
import subprocess
import sys
import weakref
from pathlib import Path

import models
import numpy as np
import pytest
import torch
from models import TREES, Encoder, assert_same, loop
from torch import nn
from torch.testing import assert_close

import treefold as td


class Custom(nn.Module):
    """A model whose per-example code is `function(self, x)`."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.layer, self.drop = td.batched(nn.Linear(2, 2)), td.batched(nn.Dropout(1.0))
        self.scale = td.batched(torch.mul)
        self.start = nn.Parameter(torch.randn(2))
        self.register_buffer("offset", torch.randn(2))

    def forward(self, x):
        return self.function(self, x)


def test_a_weave_runs_without_the_examples_code():
    seen = []
    model = td.autobatch(Custom(lambda self, x: seen.append(x) or self.scale(self.scale(x, 2), 3)))
    weave = model.weave(x=5)
    assert isinstance(weave, td.Weave) and len(weave) == 2
    assert model([weave, 1, weave]).tolist() == [30, 6, 30]
    assert seen == [5, 1]
    with pytest.raises(TypeError, match="all its arguments"):
        model([weave], x=1)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.double(),
        lambda model: model.requires_grad_(True),
        lambda model: [x.data.add_(1) for x in model.state_dict().values()],
        lambda model: model.load_state_dict(Custom(None).state_dict(), assign=True),
    ],
)
def test_a_weave_uses_the_current_weights(change):
    def function(self, x):
        y = self.scale(self.layer(self.start), self.scale(self.offset, np.full(2, x)))
        return self.scale(self.scale(y, td.shared(self.start)), np.array([0.1, 0.2]))

    module = Custom(function)
    module.start.requires_grad_(False)
    model = td.autobatch(module)
    weaves = [model.weave(x) for x in (0.5, 2.0)]
    model(weaves)
    change(model)
    assert_same(model(weaves), loop(module, [0.5, 2.0]), module.parameters())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda _: Encoder()])
def test_a_weave_runs_on_another_copy_of_the_model(clone):
    encoder = Encoder()
    weaves, other = [td.autobatch(encoder).weave(tree) for tree in TREES], clone(encoder)
    assert_same(td.autobatch(other)(weaves), loop(other), other.parameters())


def test_a_weave_comes_from_another_process():
    script = """if True:
        import pickle, sys, models, treefold
        model = treefold.autobatch(models.Encoder())
        pickle.dump([model.weave(tree) for tree in models.TREES], sys.stdout.buffer)
    """
    sent = subprocess.check_output([sys.executable, "-c", script], cwd=Path(models.__file__).parent)
    encoder = Encoder()
    assert_close(td.autobatch(encoder)(pickle.loads(sent)), loop(encoder))


def test_a_weave_may_be_deeper_than_pickle_can_go():
    def count(self, n):
        x = 1.0
        for _ in range(n):
            x = self.scale(x, -1)
        return self.scale(x, 2.0)  # a new signature, whose probe needs the whole chain

    model = td.autobatch(Custom(count))
    assert model([pickle.loads(pickle.dumps(model.weave(1501)))]).tolist() == [-2]


def test_a_weave_for_another_model_is_refused():
    weave = td.autobatch(Encoder()).weave((1, 2))
    with pytest.raises(ValueError, match=r"'leaf'.*another model"):
        td.autobatch(Custom(None))([weave])


OUTSIDE = torch.ones(2, requires_grad=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, x: self.layer(torch.randn(2)), "random numbers"),
        (lambda self, x: self.scale(x, random.random()), "random numbers"),
        (lambda self, x: self.scale(x, np.random.rand()), "random numbers"),
        (lambda self, x: self.layer(OUTSIDE * 2), "needs a gradient"),
        (lambda self, x: self.scale(x, td.shared(OUTSIDE)), "needs a gradient"),
        (lambda self, x: OUTSIDE, "needs a gradient"),
        (lambda self, x: self.scale(x, self.start[0].item()), "value of a weight"),
        (lambda self, x: self.layer(self.start.requires_grad_(False)), "requires_grad"),
        (lambda self, x: self.layer((self.start * 2).relu_()), "writes to a tensor"),
    ],
)
@pytest.mark.parametrize("grad", [True, False])
def test_weaving_refuses_to_freeze_what_should_vary(function, message, grad):
    with torch.set_grad_enabled(grad), pytest.raises(RuntimeError, match=message):
        td.autobatch(Custom(function)).weave(1.0)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: self.layer(self.start * 2),
        lambda self, x: self.scale(x, td.shared(self.start.exp()[0])),
        lambda self, x: self.start * 2,
    ],
)
def test_what_an_example_computes_from_weights_follows_them(function, frozen):
    weave = pickle.loads(
        pickle.dumps(td.autobatch(Custom(function).requires_grad_(not frozen)).weave(1.0))
    )
    other = Custom(function)
    nn.init.normal_(other.start)
    assert_same(td.autobatch(other)([weave]), loop(other, [1.0]), other.parameters())


def test_a_captured_training_flag_is_refused_under_the_other():
    model = td.autobatch(Custom(lambda self, x: self.scale(x, 2 if self.training else 3)))
    weave = model.weave(1)
    assert "training" not in vars(nn.Module)
    with pytest.raises(ValueError, match=r"cannot run under eval\(\)"):
        model.eval()([weave])
    assert model.train()([weave]).tolist() == [2]


def test_a_flag_read_inside_an_operation_stays_free():
    model = td.autobatch(Custom(lambda self, x: self.drop(x)))
    weaves = [model.weave(1.0)]
    assert (model(weaves).item(), model.eval()(weaves).item()) == (0, 1)


def test_colliding_names_raise_only_when_a_weave_is_sent():
    def model_with(*names):
        pair = {td.batched(lambda x, k=k: x * k, name=name) for k, name in enumerate(names, 2)}
        return td.autobatch(lambda x: [operation(x) for operation in pair])

    for names in [(None, None), ("same", "same")]:
        model = model_with(*names)
        weave = model.weave(1)
        assert sorted(model([weave])[0].tolist()) == [2, 3]
        with pytest.raises(pickle.PicklingError, match="unique name="):
            pickle.dumps(weave)
    model = model_with("twice", "thrice")
    assert sorted(model([pickle.loads(pickle.dumps(model.weave(1)))])[0].tolist()) == [2, 3]


class OnTheFly(nn.Linear):
    def forward(self, x):
        return td.batched(lambda v: v @ self.weight)(x)


def test_an_operation_made_around_one_model_does_not_serve_another():
    model = td.autobatch(OnTheFly(2, 2))
    weaves = [model.weave(torch.ones(2))]
    assert_close(model(weaves), model(torch.ones(1, 2)))
    with pytest.raises(ValueError, match="another model"):
        td.autobatch(OnTheFly(2, 2))(weaves)


DROPOUT = nn.Dropout(0.5)


class Dropping(nn.Linear):
    def forward(self, x, given=None):
        for layer in self.unregistered if given is None else [given]:
            x = (layer or DROPOUT)(super().forward(x))
        return x


@pytest.mark.parametrize("where", ["a global", "an argument", "a list that has grown"])
def test_a_flag_is_noticed_in_a_module_outside_the_model(where, monkeypatch):
    module, own, x = Dropping(2, 2), nn.Dropout(0.5), torch.ones(2)
    module.unregistered, model = [], td.autobatch(module)
    model([model.weave(x), model.weave(x)])
    module.unregistered += {"a global": [None], "a list that has grown": [own]}.get(where, [])
    weave = model.weave(x, given=own if where == "an argument" else None)
    monkeypatch.setattr(DROPOUT if where == "a global" else own, "training", False)
    with pytest.raises(ValueError, match="training flag"):
        model([weave])


def test_a_flag_that_the_example_sets_is_set_again():
    model = td.autobatch(Custom(lambda self, x: self.drop.eval()(x)))
    weave = model.weave(1.0)
    assert model.train()([weave]).item() == 1


def test_a_weave_runs_the_operation_that_has_the_name_now():
    module = Custom(lambda self, x: self.scale(x, 2.0))
    model = td.autobatch(module)
    weaves = [model.weave(3.0)]
    for function, expected in [(torch.add, 5), (torch.sub, 1), (torch.pow, 9)]:
        module.scale = None  # so that the next may get its address
        module.scale = td.batched(function)
        assert model(weaves).item() == expected


def test_a_replaced_module_is_freed():
    model = td.autobatch(encoder := Encoder())
    model([model.weave(1)])
    weight = weakref.ref(encoder.leaf.weight)
    encoder.leaf = td.batched(nn.Embedding(10, 4))
    model([1])
    gc.collect()
    assert weight() is None


def test_a_weave_of_an_unmarked_layer_follows_autocast():
    module = nn.Sequential(td.batched(nn.Embedding(5, 2)), nn.Linear(2, 2))
    weaves = list(map(td.autobatch(module).weave, [1, 2]))
    with torch.autocast("cpu"):
        assert_close(td.autobatch(module)(weaves), loop(module, [1, 2]))


@pytest.mark.parametrize("same", [torch.Tensor.float, lambda x: x.to(x.device)])
def test_a_call_that_returns_its_argument_under_no_grad_keeps_its_gradient(same):
    layer = nn.Linear(2, 2)

    def example(x):
        h = layer(x)
        with torch.no_grad():
            return same(h)

    model, batch = td.autobatch(example), torch.randn(2, 2)
    assert_same(model(list(map(model.weave, batch))), loop(example, batch), layer.parameters())
