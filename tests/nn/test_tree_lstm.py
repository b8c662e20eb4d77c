import pytest
import torch
from models import TREES, assert_same, loop, steps
from torch.testing import assert_close

import treefold as td


def test_the_equations_of_the_paper():
    cell = td.nn.BinaryTreeLSTM(3, 2)
    x, (h1, c1, h2, c2) = torch.randn(5, 3), torch.randn(4, 5, 2)
    i, o, u = cell.leaf(x).split(2, 1)
    c = i.sigmoid() * u.tanh()
    assert_close(cell(x), (o.sigmoid() * c.tanh(), c))
    i, o, u, f1, f2 = cell.join(torch.cat([h1, h2], 1)).split(2, 1)
    c = i.sigmoid() * u.tanh() + f1.sigmoid() * c1 + f2.sigmoid() * c2
    assert_close(cell((h1, c1), (h2, c2)), (o.sigmoid() * c.tanh(), c))


def test_trees_take_a_step_per_level():
    cell, words = td.batched(td.nn.BinaryTreeLSTM(3, 2)), torch.randn(10, 3, requires_grad=True)

    def encode(tree):
        return cell(*map(encode, tree)) if isinstance(tree, tuple) else cell(words[tree])

    model, expected = td.autobatch(encode), loop(lambda tree: torch.cat(encode(tree)))
    assert_same(torch.cat(model(TREES), 1), expected, [words, *cell.parameters()])
    assert [rows for _, rows in steps(model, TREES)] == [11, 4, 2, 1]


def test_a_lone_child_is_refused():
    with pytest.raises(TypeError, match="two children"):
        td.nn.BinaryTreeLSTM(2, 2)((torch.ones(1, 2), torch.ones(1, 2)))
