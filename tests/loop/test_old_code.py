"""Habits of published models. Each test asserts what a user expects."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Variable

import treefold as td

torch.set_num_threads(1)


def steps(report, name):
    return [step for step in report.steps if name in str(step.op)]


def test_variable_of_a_pending_value():
    """Old code wraps tensors in Variable."""
    layer = nn.Linear(4, 4)

    def one(x):
        return layer(x) + Variable(layer(x).data.new(4).fill_(1.0))

    xs = torch.randn(3, 4)
    assert torch.allclose(td.autobatch(one)(xs), torch.stack([one(x) for x in xs]), atol=1e-6)


def test_data_new_is_not_run_call_by_call():
    """`h.data.new(n)` needs only h's dtype and device."""
    layer = nn.Linear(4, 4)

    def one(x):
        h = layer(x)
        return h + h.data.new(4).fill_(0.0)

    assert "not batched" not in str(td.explain(td.autobatch(one), torch.randn(3, 4)))


def test_a_linear_layer_shares_a_step_across_lengths():
    """Linear, LayerNorm, GELU and Embedding treat positions alike, whatever their number."""
    embed, layer = nn.Embedding(10, 4), nn.Linear(4, 4)
    model = td.autobatch(lambda words: layer(embed(words)).mean(0), trace=False)
    report = td.explain(model, [torch.randint(10, (n,)) for n in (2, 3, 4, 5)])
    assert len(steps(report, "linear")) == 1


def test_attention_of_equal_shapes_is_batched():
    layer = nn.Linear(8, 8)

    def one(x):
        q = layer(x).view(1, 5, 2, 4).transpose(1, 2)
        return F.scaled_dot_product_attention(q, q, q)

    with torch.no_grad():
        assert "not batched" not in str(td.explain(td.autobatch(one), torch.randn(3, 5, 8)))


def test_an_own_cell_may_meet_a_leaf_first():
    """Every bottom-up recursion starts at a leaf."""
    embed = nn.Embedding(10, 4)

    @td.batched
    def cell(word, children):
        return embed(word) + children.sum()

    def one(tree):
        return cell(tree[0], [one(child) for child in tree[1:]])

    assert td.autobatch(one)([(1, (2,), (3,))]).shape == (1, 4)


def test_torchfold_data_does_not_silently_mix_examples():
    """torchfold's data is [1, width]. It arrives as [rows, 1, width] and broadcasts across rows."""
    layer = nn.Linear(4, 4)

    @td.batched
    def error(x, target):
        return (layer(x) - target).square().sum(1)

    xs, targets = torch.randn(3, 4), torch.randn(3, 1, 4)
    try:
        got = td.autobatch(error)(xs, targets)
    except Exception as refusal:
        assert "row" in str(refusal)
    else:
        assert torch.allclose(
            got, torch.stack([error(*e) for e in zip(xs, targets, strict=True)]), atol=1e-5
        )
