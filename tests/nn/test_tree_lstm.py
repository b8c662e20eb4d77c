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


def test_child_sum_follows_the_paper_with_all_arities_in_one_step():
    cell, words = td.nn.ChildSumTreeLSTM(3, 2), torch.randn(4, 3, requires_grad=True)
    trees, marked = [[[], [[], [], []]], [], [[]]], td.batched(cell)

    def encode(tree):
        return marked(words[len(tree)], [encode(child) for child in tree])

    def by_the_paper(tree):
        x, children = words[len(tree)], list(map(by_the_paper, tree))
        total = sum((h for h, _ in children), torch.zeros(2))
        i, o, u = (cell.input_gates(x) + cell.sum_gates(total)).split(2)
        kept = sum((cell.input_forget(x) + cell.child_forget(h)).sigmoid() * c for h, c in children)
        c = i.sigmoid() * u.tanh() + kept
        return o.sigmoid() * c.tanh(), c

    model, expected = td.autobatch(encode), loop(lambda t: torch.cat(by_the_paper(t)), trees)
    assert_same(torch.cat(model(trees), 1), expected, [words, *cell.parameters()])
    assert [rows for _, rows in steps(model, trees)] == [6, 2, 1]
