"""A gather and a sum over edges run as one sparse product, with the loop's derivatives."""

import pytest
import torch
from with_loop import assert_like_loop, assert_one_step

import treefold as td
from treefold._tuning import thresholds

LAYERS = {
    "index_add": lambda x, s, t, w: x.index_add(0, t, x[s]),
    "scaled": lambda x, s, t, w: x.index_add(0, t, x.index_select(0, s) * w[:, None].sin()),
    "scatter_add": lambda x, s, t, w: torch.zeros_like(x).scatter_add(
        0, t[:, None].expand(-1, 3), w.cos().view(-1, 1) * x[s]
    ),
}


@pytest.fixture(autouse=True)
def _small(monkeypatch, always_batched):
    monkeypatch.setattr(thresholds, "message_numbers", 0)


def graphs(*sizes):
    nodes = [torch.randn(n, 3, dtype=torch.float64) for n, _ in sizes]
    sources, targets = ([torch.randint(n, (edges,)) for n, edges in sizes] for _ in range(2))
    return nodes, sources, targets, [torch.randn(len(x), dtype=torch.float64) for x in sources]


@pytest.mark.parametrize("name", LAYERS)
def test_values_and_gradients(name, counts):
    a, b = weights = [torch.nn.Parameter(torch.randn((), dtype=torch.float64)) for _ in range(2)]
    batch = graphs((3, 5), (6, 2), (2, 9), (4, 4))
    assert_one_step(lambda x, s, t, w: LAYERS[name](x * a, s, t, w * b), *batch, weights=weights)
    assert counts.sparse_products


@pytest.mark.parametrize("name", LAYERS)
def test_second_derivatives(name, counts):
    nodes, sources, targets, scales = graphs((3, 4), (2, 3))
    model = td.autobatch(td.traced(lambda *graph: LAYERS[name](*graph).square().sum(0)))

    def run(*given):
        return model(given[:2], sources, targets, given[2:])

    given = [x.requires_grad_() for x in (*nodes, *scales)]
    assert torch.autograd.gradgradcheck(run, given, fast_mode=True) and counts.sparse_products


@pytest.mark.parametrize("one", [1, 3])
def test_sources_or_scales_may_be_broadcast(one):
    batch = list(graphs((3, 5), (6, 2), (2, 9)))
    batch[one] = [x[:1] for x in batch[one]]
    assert_like_loop(LAYERS["scaled"], *batch)


def test_an_edge_cannot_reach_into_another_graph():
    model = td.autobatch(LAYERS["scaled"], stack=False)
    nodes, sources, targets, scales = graphs((3, 4), (5, 3), (4, 6))
    model(nodes, sources, targets, scales)
    sources[1][0] = 5
    with pytest.raises((IndexError, RuntimeError)) as caught:
        model(nodes, sources, targets, scales)
    assert caught.value.example_index == 1
