"""Probes learn an operation's types, and leave no other trace."""

import copy
import gc
import random
import threading
import weakref

import numpy as np
import pytest
import torch
from models import TREES, Encoder, Outside, assert_like_loop
from torch import nn
from torch.testing import assert_close

import treefold as td


def test_random_state_is_left_alone():
    def noisy(x):
        return x + torch.rand_like(x) + random.random() + np.random.rand()

    operation, results = td.batched(noisy, mixes_rows=True), []
    for function in td.autobatch(lambda x: operation(operation(x))), lambda x: noisy(noisy(x)):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        results.append(function(torch.zeros(3, 2)))
    assert_close(*results)


def test_batch_norm_sees_only_the_real_batch():
    norm, inputs, after = nn.BatchNorm1d(2), torch.randn(5, 2), td.batched(lambda x: x + 1)
    twin, operation = copy.deepcopy(norm), td.batched(lambda x: norm(x), mixes_rows=True)
    assert_close(td.autobatch(lambda x: after(operation(x)))(inputs), twin(inputs) + 1)
    assert_close(norm.state_dict(), twin.state_dict())


def test_lazy_modules_get_weights_of_their_own():
    encoder = Encoder(nn.Sequential(nn.LazyLinear(8), nn.LazyLinear(8), nn.LazyLinear(4)))
    assert_like_loop(encoder)
    a, b = td.batched(nn.LazyLinear(2)), td.batched(nn.LazyLinear(2))
    td.autobatch(lambda x: b(a(x)))(torch.ones(1, 2))
    assert not torch.equal(a.weight, b.weight)


def test_lazy_batch_norm_starts_from_fresh_statistics():
    lazy, twin, inputs = nn.LazyBatchNorm1d(), nn.BatchNorm1d(2), torch.randn(5, 2)
    assert_close(td.autobatch(td.batched(lazy, mixes_rows=True))(inputs), twin(inputs))
    assert_close(lazy.state_dict(), twin.state_dict())


def test_a_probe_gets_real_arguments():
    one_hot = td.batched(lambda i: torch.eye(3)[i - 5])
    sample = td.batched(lambda weights: torch.multinomial(weights, 1)[:, 0])
    assert td.autobatch(lambda i: sample(one_hot(i)))([7, 5]).tolist() == [2, 0]


@pytest.mark.on_default_path
def test_there_is_one_probe_for_all_batches():
    rows = Outside()
    scale = td.batched(lambda x, by: rows.append(len(x)) or x * by, mixes_rows=True)
    model = td.autobatch(lambda x, by: scale(x, td.shared(by)))
    for _ in range(2):
        model([1, 2, 3], by=torch.ones(()))
    assert list(rows) == [2, 3, 3]


def test_types_follow_a_replaced_layer():
    layers = td.batched(nn.Sequential(nn.Linear(2, 3)))
    model = td.autobatch(layers)
    model(torch.ones(1, 2))
    layers.module[0] = nn.Linear(2, 5)
    assert model(torch.ones(1, 2)).shape == (1, 5)


def test_cached_parametrizations_keep_their_gradient():
    encoder = Encoder(nn.utils.parametrizations.weight_norm(nn.Linear(8, 4)))
    with nn.utils.parametrize.cached():
        td.autobatch(encoder)(TREES).sum().backward()
    assert all(weight.grad is not None for weight in encoder.parameters())


def test_remembered_types_keep_no_model_alive():
    encoder = Encoder()
    td.autobatch(encoder)(TREES)
    ref = weakref.ref(encoder.join.module)
    del encoder
    gc.collect()
    assert ref() is None


@pytest.mark.parametrize(
    "mixing", [lambda x: x.cumsum(0), lambda x: x.flip(0).cumsum(0), lambda x: x - x.amax(0)]
)
def test_rows_that_mix_in_either_direction_are_refused(mixing):
    with pytest.raises(RuntimeError, match="mixes rows"):
        td.autobatch(td.batched(mixing))(torch.randn(3, 8))


def test_helper_threads_leave_a_seeded_run_as_it_is(monkeypatch):
    def helped(x):
        """As a rank's or a loader's threads do, it takes the processor and draws nothing."""
        (helper := threading.Thread(target=sum, args=[range(10**5)], daemon=True)).start()
        helper.join()
        return torch.dropout(x, 0.5, True)

    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    torch.manual_seed(0)
    found = td.autobatch(td.batched(helped))(torch.ones(4, 8))
    torch.manual_seed(0)
    assert torch.equal(found, torch.stack([torch.dropout(x, 0.5, True) for x in torch.ones(4, 8)]))


class OwnLazy(nn.Module):
    """Makes its weight in `forward`, from numbers that are drawn into another tensor."""

    def __init__(self):
        super().__init__()
        self.weight = nn.UninitializedParameter()

    def forward(self, x):
        if nn.parameter.is_lazy(self.weight):
            self.weight.materialize((3, 3))
            nn.init.orthogonal_(self.weight)
        return x @ self.weight


class OrthogonalLinear(nn.LazyLinear):
    def reset_parameters(self):
        if not self.has_uninitialized_params() and self.in_features:
            nn.init.orthogonal_(self.weight)


@pytest.mark.parametrize("mark", [td.batched, td.traced])
@pytest.mark.parametrize("make", [OwnLazy, lambda: OrthogonalLinear(3, bias=False)])
def test_lazy_layers_get_the_weights_of_the_loop(mark, make):
    batch, found = torch.randn(4, 3), []
    for wrap in (lambda f: lambda xs: torch.stack(list(map(f, xs))), td.autobatch):
        torch.manual_seed(1)
        found.append(wrap(nn.Sequential(mark(make()), mark(make())))(batch))
    torch.testing.assert_close(*found)
