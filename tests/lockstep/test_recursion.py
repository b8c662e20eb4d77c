"""A recursion that reads values takes a few steps for each level of its trees, if it may."""

import pytest
import torch
from like_a_loop import Programs
from torch import nn
from torch.testing import assert_close
from with_loop import assert_like_loop

import treefold as td

pytestmark = pytest.mark.filterwarnings("ignore")
torch.manual_seed(0)
ONE, TWO = LAYERS = nn.ModuleList(nn.Linear(4, 4) for _ in range(2)).double()
MARKED = td.batched(lambda h: (ONE(h).sin() * 3, TWO(h).sin() * 3))
ABREAST, IN_ORDER = Programs(), Programs()
ROOTS, DEPTH = list(torch.randn(12, 4).double()), 4


def is_leaf(h, depth):
    return depth >= DEPTH or h[0] > 1.2


def children(h):
    return ONE(h).sin() * 3, TWO(h).sin() * 3


@ABREAST
def statements(h, depth=0):
    if is_leaf(h, depth):
        return [h.sum()]
    left = statements(ONE(h).sin() * 3, depth + 1)
    right = statements(TWO(h).sin() * 3, depth + 1)
    return [*left, h.mean(), *right]


@ABREAST
def one_expression(h, depth=0):
    if is_leaf(h, depth):
        return h.tanh()
    return one_expression(ONE(h) * 2, depth + 1) * one_expression(TWO(h) * 2, depth + 1)


@ABREAST
def optional_children(h, depth=0):
    left = right = h
    if not is_leaf(h, depth):
        left = optional_children(ONE(h).sin(), depth + 1)
    if not is_leaf(-h, depth):
        right = optional_children(TWO(h).sin(), depth + 1)
    return (left - right * 0.5).tanh()


@ABREAST
def by_map(h, depth=0):
    if is_leaf(h, depth):
        return h.tanh()
    left, right = map(lambda x: by_map(x + h, depth + 1), children(h))  # noqa: C417
    return left * right


@ABREAST
def by_fork_with_marked_code(h, depth=0):
    if is_leaf(h, depth):
        return [h]
    left, right = td.fork(lambda x: by_fork_with_marked_code(x, depth + 1), MARKED(h))
    return left + right


@ABREAST
def by_an_inner_function(root):
    shift = ONE(root)

    def grow(h, depth):
        if is_leaf(h, depth):
            return h + shift
        return sum([grow(x, depth + 1) for x in children(h)]).tanh()

    return grow(root, 0)


@IN_ORDER
def into_one_list(root):
    def grow(h, depth):
        nodes.append(h)
        if not is_leaf(h, depth):
            grow(ONE(h).sin() * 3, depth + 1)
            grow(TWO(h).sin() * 3, depth + 1)

    nodes = []
    grow(root, 0)
    return nodes


def _add_to(total, h, depth):
    total *= 0.5
    total += h
    if not is_leaf(h, depth):
        _add_to(total, ONE(h).sin() * 3, depth + 1)
        _add_to(total, TWO(h).sin() * 3, depth + 1)


@IN_ORDER
def into_one_tensor(root):
    total = root * 1
    _add_to(total, root, 0)
    return total


def _along(path, h):
    path.append(h)
    if is_leaf(h, len(path)):
        found = sum(path).tanh()
    else:
        found = _along(path, ONE(h).sin()) * _along(path, TWO(h).sin())
    path.pop()
    return found


@IN_ORDER
def with_a_list_that_is_put_back(root):
    return _along([], root)


def _grower():
    def grow(h, nodes, depth=0):
        nodes.append(h)
        if not is_leaf(h, depth + 2):
            grow(ONE(h), nodes, depth + 1)
            grow(TWO(h), nodes, depth + 1)

    return grow


@IN_ORDER
def with_a_function_that_each_run_makes_anew(root):
    nodes = []
    _grower()(root, nodes)
    return nodes


@IN_ORDER
def with_a_write_between_the_calls(h, depth=0):
    if is_leaf(h, depth + 1):
        return h.tanh()
    x = ONE(h).detach() * 2
    left = with_a_write_between_the_calls(x, depth + 1)
    x *= -1
    return left - with_a_write_between_the_calls(x, depth + 1) * 2


@IN_ORDER
def with_a_map_that_is_read_later(h, depth=0):
    if is_leaf(h, depth + 1):
        return h.tanh()
    later = map(lambda x: with_a_map_that_is_read_later(x + h, depth + 1), children(h))  # noqa: C417
    h = -h
    left, right = later
    return left * right


@pytest.mark.parametrize("name", ABREAST)
def test_its_steps_grow_with_its_depth_and_not_with_its_nodes(name):
    report = assert_like_loop(ABREAST[name], ROOTS, weights=LAYERS.parameters())
    assert "the model runs in lockstep" in str(report)
    assert max(x.rows for x in report.steps) > 2 * len(ROOTS), report


@pytest.mark.parametrize("name", IN_ORDER)
def test_calls_that_could_see_each_other_keep_their_order(name):
    assert_like_loop(IN_ORDER[name], ROOTS, weights=LAYERS.parameters())


def test_lists_are_stacked_as_on_the_tape(counts):
    model = td.autobatch(lambda h: (statements(h), h * 2))
    on_tape, *stepped = [model(ROOTS) for _ in range(3)]
    assert counts.lockstep_batches == 2
    for lists, doubled in stepped:
        expected = on_tape[0].values, on_tape[0].offsets, on_tape[1]
        assert_close((lists.values, lists.offsets, doubled), expected)


@torch.no_grad()
def test_code_that_mixes_rows_still_gets_all_the_rows_of_its_step():
    centre = td.batched(lambda x: x - x.mean(0), mixes_rows=True)

    def example(h):
        for _ in range(4):
            h = ONE(h) if h[0] < 99 else h
        return centre(h)

    model = td.autobatch(example)
    first, *later = [model(ROOTS) for _ in range(3)]
    assert first.abs().sum() > 0
    assert_close(later, [first] * 2)


def test_one_that_is_too_deep_for_lockstep_is_recorded():
    def chain(h, left):
        return h if left == 0 or h[0] > 9 else chain(ONE(h).tanh(), left - 1)

    model = td.autobatch(chain)
    for depth in (5, 5, 150):
        assert_close(model(ROOTS, [depth] * 12), torch.stack([chain(x, depth) for x in ROOTS]))


def test_one_without_an_end_raises_and_names_its_example():
    def endless(h, has_end):
        if h.sum() > -99 and has_end:
            return endless(ONE(h), has_end - 1) + endless(TWO(h), has_end - 1)
        return h

    model = td.autobatch(endless)
    for _ in range(2):
        model(ROOTS, [3] * 12)
    with pytest.raises(RecursionError) as caught:
        model([x * 0 for x in ROOTS], [3, 3, -1, *[3] * 9])
    assert caught.value.example_index == 2
