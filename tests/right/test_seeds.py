"""An example that seeds a generator, or restores its state, draws what it would in a loop."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from loops import same_as_loop
from torch import nn

import treefold as td

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def seeded_dropout(x):
    torch.manual_seed(1)
    return F.dropout(x, 0.5)


@same_as_loop
def test_each_request_samples_with_its_own_seed(autobatch):
    head = nn.Linear(4, 50)

    def sample(x, seed):
        torch.manual_seed(seed)
        return torch.multinomial(head(x).softmax(0), 3)

    return autobatch(sample)(torch.ones(4, 4), [1, 1, 2, 3])


@same_as_loop
def test_an_example_that_seeds_numpy_keeps_its_stream_across_a_read(autobatch):
    layer = nn.Linear(4, 1)

    def noisy(x, seed):
        np.random.seed(seed)
        return layer(x).item() + np.random.rand()

    return autobatch(noisy)(torch.randn(8, 4), range(8))


@same_as_loop
def test_a_seed_inside_a_batched_operation(autobatch):
    drop = td.batched(seeded_dropout)
    return autobatch(lambda x: drop(x))(torch.ones(5, 8))


@same_as_loop
def test_a_seed_inside_a_traced_function(autobatch):
    model = autobatch(td.traced(seeded_dropout))
    return [model(torch.ones(5, 8)) for _ in range(2)]


@same_as_loop
def test_a_seed_that_leaves_the_generator_as_it_was(autobatch):
    layer, xs = nn.Linear(4, 8), torch.randn(4, 4)

    def noisy(x):
        torch.manual_seed(0)
        return F.dropout(layer(x), 0.5)

    torch.manual_seed(0)
    return autobatch(noisy)(xs)


@same_as_loop
def test_a_seed_set_by_another_library(autobatch):
    transformers, layer = pytest.importorskip("transformers"), nn.Linear(4, 8)

    def noisy(x, seed):
        transformers.set_seed(seed)
        return F.dropout(layer(x), 0.5)

    return autobatch(noisy)(torch.randn(4, 4), [0, 0, 1, 2])


@same_as_loop
def test_a_seed_set_through_a_computed_name(autobatch):
    layer = nn.Linear(4, 8)

    def noisy(x, seed):
        getattr(torch, "MANUAL_SEED".lower())(seed)
        return F.dropout(layer(x), 0.5)

    return autobatch(noisy)(torch.randn(4, 4), [5, 5, 1, 2])


@same_as_loop
def test_a_seed_set_by_a_callback_that_comes_with_the_example(autobatch):
    layer = nn.Linear(4, 8)

    def noisy(x, callback):
        callback()
        return F.dropout(layer(x), 0.5)

    return autobatch(noisy)(torch.randn(2, 4), [functools.partial(torch.manual_seed, 0)] * 2)


@same_as_loop
def test_a_restored_state_repeats_a_draw(autobatch):
    layer = nn.Linear(4, 8)

    def twice(x):
        state = torch.get_rng_state()
        first = F.dropout(layer(x), 0.5)
        torch.set_rng_state(state)
        return first - F.dropout(layer(x) * 2, 0.5)

    return autobatch(twice)(torch.randn(4, 4))


@same_as_loop
def test_a_shared_generator_keeps_an_examples_seed_across_a_read(autobatch):
    layer, generator = nn.Linear(4, 8), torch.Generator()

    def sample(x, seed):
        generator.manual_seed(seed)
        chosen = torch.multinomial(layer(x).softmax(0), 2, generator=generator)
        return chosen + layer(x).argmax().item() + torch.randint(9, (), generator=generator)

    return autobatch(sample)(torch.randn(4, 4), [5, 5, 1, 2])
