"""PyTorch's features work as in a loop, through every front end, fused or not."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import pytest
import torch
from models import assert_same, gradients, loss
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import treefold as td

TREES = [((1, 2), (3, (1, 0))), 4, ((2, 2), 0), (3, 1)]
pytestmark = [
    pytest.mark.filterwarnings("ignore:.*default path"),
    pytest.mark.filterwarnings("error:.*compiling it raised"),
]


class Join(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.drop = nn.Linear(3, 3), nn.Linear(3, 3), nn.Dropout(0.0)

    def forward(self, a, b):
        return self.drop(self.left(a).add_(self.right(b)).tanh())


class Cells(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.join = nn.Embedding(5, 3, sparse=True), Join()

    def forward(self, trees=TREES):
        return torch.cat(list(map(self.alone, trees)))

    def alone(self, tree):
        if isinstance(tree, int):
            return self.embed(torch.tensor([tree]))
        return self.join(*map(self.alone, tree))


class Plain(nn.Module):
    def __init__(self, cells):
        super().__init__()
        self.embed, self.join = td.batched(cells.embed), td.batched(cells.join)

    def forward(self, tree):
        return self.embed(tree) if isinstance(tree, int) else self.join(*map(self, tree))


def in_blocks(cells, **options):
    subtree = td.ForwardDeclaration()
    cases = {
        int: td.Scalar("int64") >> cells.embed,
        tuple: (subtree(), subtree()) >> td.Function(cells.join),
    }
    subtree.resolve_to(tree := td.OneOf(type, cases))
    return td.Compiler.create(tree, **options)


@pytest.fixture(
    params=[
        "plain",
        "blocks",
        *[pytest.param(x, marks=pytest.mark.fuses) for x in ("plain fused", "blocks fused")],
    ]
)
def make(request):
    fuse = "fused" in request.param
    if "blocks" in request.param:
        return lambda cells: in_blocks(cells, fuse=fuse)
    return lambda cells: td.autobatch(Plain(cells), fuse=fuse)


@pytest.fixture
def cells():
    return Cells()


def assert_like_loop(model, cells):
    assert_same(model(TREES), cells(), cells.parameters())


def freeze(cells):
    cells.join.left.requires_grad_(False)


def tie(cells):
    cells.join.right.weight = cells.join.left.weight


def make_lazy(cells):
    cells.join.right = nn.LazyLinear(3)


def parametrize(cells):
    weight_norm(cells.join.left)


def hook_module(cells):
    cells.join.left.register_forward_hook(lambda module, args, result: 2 * result)


@pytest.mark.parametrize("change", [freeze, tie, make_lazy, parametrize, hook_module])
def test_weights_of_every_kind(make, cells, change):
    change(cells)
    model = make(cells)
    assert_like_loop(model, cells)
    assert set(model.parameters()) == set(cells.parameters())


def test_a_parameters_hook_sees_its_whole_gradient_once(make, cells):
    seen, weight = [], cells.join.left.weight
    (expected,) = gradients(cells(), [weight])
    weight.register_hook(seen.append)
    loss(make(cells)(TREES)).backward()
    assert_close(seen, [expected])
    assert cells.embed.weight.grad.is_sparse


def test_several_backwards_and_several_forwards(make, cells):
    model, weights = make(cells), list(cells.parameters())
    actual, expected = model(TREES) * model(TREES[::-1]), cells() * cells(TREES[::-1])
    for wanted in (weights[-1:], weights, weights[:1]):
        assert_close(*[gradients(x, wanted, retain_graph=True) for x in (actual, expected)])


def test_a_second_derivative_is_right(make, cells):
    def second(result):
        (first,) = gradients(result, [weight := cells.join.left.weight], create_graph=True)
        return gradients(first * first, [weight])

    assert_close(second(make(cells)(TREES)), second(cells()))


def test_forward_mode_is_refused(make, cells):
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        make(cells)(TREES)


def test_a_checkpoint_around_the_model(make, cells):
    assert_same(checkpoint(make(cells), TREES, use_reentrant=False), cells(), cells.parameters())


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_training_after_another_mode(make, cells, mode):
    model, trees = make(cells), [(1, 2), (3, 4)]
    with mode():
        assert_close(model(trees), cells(trees), atol=0.01, rtol=0)
    assert_like_loop(model, cells)


def test_train_and_eval(make, cells):
    cells.join.drop.p, model = 1.0, make(cells)
    assert not model([(1, 2)]).any()
    assert_like_loop(model.eval(), cells)


def test_another_dtype(make, cells):
    (model := make(cells))(TREES)
    assert model.double()(TREES).dtype == torch.float64
    assert_like_loop(model, cells)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: pickle.loads(cloudpickle.dumps(x)),
    ],
)
def test_a_copy_goes_its_own_way(make, cells, duplicate):
    (model := make(cells))(TREES)
    twin, twin_cells = duplicate((model, cells))
    nn.init.normal_(twin_cells.join.left.weight)
    assert_like_loop(twin, twin_cells)
    assert_like_loop(model, cells)


def test_threads_share_a_model(make, cells):
    model, weights = make(cells), list(cells.parameters())
    expected = gradients(model(TREES), weights)
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda _: gradients(model(TREES), weights), range(30)))
    assert_close(found, [expected] * 30)


def test_one_batch_inside_another(make, cells):
    inner = make(cells)
    outer = td.autobatch(lambda tree: inner([tree, tree]).mean(0))
    assert_same(outer(TREES), cells(), cells.parameters())


def test_an_interrupt_leaves_the_model_whole(make, cells, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (model := make(cells))(TREES)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(nn.Dropout, "forward", interrupt)
        model(TREES)
    assert all(type(x) is nn.Parameter for x in model.parameters())
    assert_like_loop(model, cells)


@pytest.mark.parametrize("bad", [(1, 5), (1, -1), (1, None), (1, "a"), (1,)], ids=str)
def test_a_bad_example_is_named_and_leaves_the_model_whole(make, cells, bad):
    model = make(cells)
    with pytest.raises((IndexError, KeyError, TypeError, RecursionError)) as caught:
        model([*TREES, bad, *TREES])
    assert caught.value.example_index == len(TREES)
    assert_like_loop(model, cells)


def test_a_batch_is_freed_without_the_cycle_collector(make, cells):
    def engines():
        return sum(type(x).__name__ in ("Buffers", "Tape", "Layout") for x in gc.get_objects())

    loss((model := make(cells))(TREES)).backward()
    gc.collect()
    gc.disable()
    try:
        before, result = engines(), model(TREES)
        loss(result).backward()
        result = weakref.ref(result)
        assert result() is None and engines() == before
    finally:
        gc.enable()
