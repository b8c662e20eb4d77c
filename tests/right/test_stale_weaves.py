"""A weave or a collated batch gives what the model does when it runs, not when it was made."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch
from loops import same_as_loop, sequences
from torch import nn
from torch.utils.data import DataLoader

import treefold as td

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.temperature = nn.Linear(4, 3), 1.0

    def forward(self, x):
        return (self.head(x).mean(0) / self.temperature).softmax(0)


@same_as_loop
def test_a_changed_attribute(autobatch):
    model = autobatch(net := Annealed())
    weaves = [model.weave(x) for x in sequences()]
    net.temperature = 0.1
    return model(weaves)


@pytest.mark.parametrize(("name", "value"), [("scale", 2), ("shift", 1), ("squash", torch.sin)])
def test_an_attribute_that_comes_to_exist(name, value):
    class WithDefaults(nn.Linear):
        scale = 1

        def squash(self, x):
            return x.tanh()

        def forward(self, x):
            return self.squash(super().forward(x)) * self.scale + getattr(self, "shift", 0)

    model, xs = td.autobatch(net := WithDefaults(4, 2)), torch.randn(3, 4)
    weaves = [model.weave(x) for x in xs]
    setattr(net, name, value)
    torch.testing.assert_close(model(weaves), net(xs))


@same_as_loop
def test_a_changed_variable_of_a_closure(autobatch):
    layer, temperature = nn.Linear(4, 4), 1.0
    model = autobatch(lambda x: layer(x) / temperature)
    weaves = [model.weave(x) for x in torch.randn(3, 4)]
    temperature = 2.0
    return model(weaves)


@same_as_loop
def test_a_replaced_layer(autobatch):
    model = autobatch(net := nn.Sequential(nn.Linear(4, 4), nn.ReLU()))
    weaves = [model.weave(x) for x in torch.randn(3, 4)]
    net[1] = nn.Tanh()
    return model(weaves)


@same_as_loop
def test_batch_norm_that_starts_training(autobatch):
    net = nn.Sequential(nn.Conv1d(1, 2, 2), nn.BatchNorm1d(2)).eval()
    cell = td.batched(net)
    model = autobatch(lambda x: cell(x))
    weaves = [model.weave(x) for x in torch.randn(3, 1, 5)]
    net.train()
    return model(weaves), net.state_dict()


@same_as_loop
def test_a_batched_layer_that_gets_a_hook(autobatch):
    layer, activations = nn.Linear(4, 4), []
    cell = td.batched(layer)
    model = autobatch(lambda x: cell(cell(x)))
    weaves = [model.weave(x) for x in torch.randn(3, 4)]
    layer.register_forward_hook(lambda module, given, result: activations.append(result))
    return model(weaves), torch.cat(activations)


@same_as_loop
def test_a_traced_layer_that_starts_counting_its_calls(autobatch):
    class Counting(nn.Linear):
        is_counting, calls = False, 0

        def forward(self, x):
            if self.is_counting:
                self.calls += 1
            return super().forward(x) * self.calls

    cell = td.traced(layer := Counting(4, 4))
    model = autobatch(lambda x: cell(cell(x)))
    weaves = [model.weave(x) for x in torch.randn(3, 4)]
    layer.is_counting = True
    return model(weaves)


@same_as_loop
def test_a_change_between_collating_and_running(autobatch):
    model, results = autobatch(net := Annealed()), []
    for examples in DataLoader(sequences((3, 4) * 4), 4, collate_fn=model.collate):
        net.temperature /= 2
        results.append(model(examples))
    return results


@same_as_loop
def test_a_change_that_a_loaders_worker_does_not_see(autobatch):
    layer, settings, results = nn.Linear(4, 4), {"temperature": 1.0}, []
    model = autobatch(lambda x: layer(x) / settings["temperature"])
    for examples in DataLoader(list(torch.randn(8, 4)), 2, collate_fn=model.collate, num_workers=1):
        settings["temperature"] /= 2
        results.append(model(examples))
    return results


@same_as_loop
def test_a_loaders_workers_do_not_repeat_the_draws_of_the_models_generator(autobatch):
    layer, generator, results = nn.Linear(4, 4), random.Random(0), []
    model = autobatch(lambda x: layer(x) * generator.random())
    for _ in range(2):
        loader = DataLoader(list(torch.randn(8, 4)), 4, collate_fn=model.collate, num_workers=2)
        results += map(model, loader)
    return results


def test_a_weave_sees_the_flag_of_a_lazy_module_that_is_no_part_of_the_model():
    holder = SimpleNamespace(layer=nn.LazyLinear(2))
    model = td.autobatch(lambda x: x * (2 if holder.layer.training else 3))
    weave = model.weave(torch.ones(2))
    holder.layer.eval()
    with pytest.raises(ValueError, match="training flag"):
        model([weave])


def test_the_weave_that_initialises_a_lazy_module_follows_its_attributes():
    layer, x = td.batched(nn.LazyLinear(2)), torch.ones(2)
    layer.scale = 2.0
    model = td.autobatch(example := lambda x: layer(x) * layer.scale)
    weave = model.weave(x)
    assert len(weave) > 0
    layer.scale = 5.0
    torch.testing.assert_close(model([weave])[0], example(x))


def test_a_weave_does_not_freeze_the_item_of_an_iterator():
    holder = SimpleNamespace(scales=itertools.cycle([2.0, 2.0, 3.0]))
    model = td.autobatch(lambda x: x * next(holder.scales))
    weave = model.weave(torch.ones(()))
    assert {model([weave]).item() for _ in range(3)} == {2.0, 3.0}
