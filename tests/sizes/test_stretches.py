"""Runs of layers over large inputs, which go one call at a time inside a step."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import treefold as td
from treefold._tuning import counts


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 16, 3, padding=1))
        self.norm, self.second = nn.GroupNorm(4, 16), nn.Conv2d(16, 16, 3, padding=1)
        self.head = nn.Linear(16, 2)

    def forward(self, image):
        x = self.norm(self.first(image[None])).tanh()
        x = F.max_pool2d(x + self.second(x) / x.shape[-1], 2)
        return self.head(x.mean((0, 2, 3))), x[0, 0]


@pytest.mark.parametrize(
    ("sizes", "is_apart"),
    [([(90, 20), (20, 90), (50, 50)], True), ([(6, 4), (4, 6), (5, 5)], False)],
)
def test_only_large_images_run_apart(sizes, is_apart):
    torch.manual_seed(0)
    network = Network().double()
    images = [torch.randn(3, *size, dtype=torch.float64, requires_grad=True) for size in sizes]
    model, before = td.autobatch(td.traced(network), stack=False), counts.stretches

    def observe(results):
        total = sum(y.sin().sum() * i for i, ys in enumerate(results, 1) for y in ys)
        return results, torch.autograd.grad(total, [*images, *network.parameters()])

    assert_close(observe(list(model(images))), observe(list(map(network, images))))
    assert (counts.stretches > before) == is_apart
    assert [(step.rows, step.batched) for step in td.explain(model, images).steps] == [(3, True)]


@pytest.mark.filterwarnings("ignore:.*share so little work")
@pytest.mark.parametrize(("length", "is_loop"), [(20, False), (30_000, True)])
def test_large_arithmetic_that_is_not_compiled_goes_back_to_a_loop(length, is_loop, counts):
    def example(x):
        for _ in range(20):
            x = x.cumsum(0).tanh()
        return head(x[:4])

    head = nn.Linear(4, 1)
    model, batch = td.autobatch(example, fuse=False), [torch.randn(length + n) for n in range(32)]
    for _ in range(4):
        model(batch)
    assert bool(counts.looped_examples) == is_loop
