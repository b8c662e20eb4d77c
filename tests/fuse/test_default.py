"""By default a model is compiled once it has run for a while, which changes only its rounding."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from models import assert_same
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

import treefold as td
from treefold._compile import build, formulas
from treefold._tuning import thresholds

pytestmark = [pytest.mark.fuses, pytest.mark.filterwarnings("error")]

TREES = [(1, (2, 3)), 4, ((0, 1), (2, (3, 4))), ((1, 1), 2)]
BAGS = [torch.linspace(-1, n, 4 * n, dtype=torch.float64).view(n, 4) for n in (2, 7, 3, 5)]


class Trees(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.table, self.layer = nn.Embedding(5, 4).double(), nn.Linear(8, 4).double()
        self.leaf, self.join = td.batched(self.table), td.batched(self._join)
        self.dropout = dropout

    def _join(self, left, right):
        return F.dropout(self.layer(torch.cat([left, right], -1)), self.dropout).tanh()

    def forward(self, tree):
        return self.join(*map(self, tree)) if isinstance(tree, tuple) else self.leaf(tree)

    def plainly(self, tree):
        if isinstance(tree, tuple):
            return self._join(*map(self.plainly, tree))
        return self.table.weight[tree]


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4).double()

    def forward(self, x):
        return self.layer(x).tanh().mean(0)

    plainly = forward


BOTH = pytest.mark.parametrize(("kind", "batch"), [(Trees, TREES), (Bags, BAGS)])


@pytest.fixture
def at_once(always_batched, monkeypatch):
    monkeypatch.setattr(thresholds, "seconds_before_compiling", 0)


def compiled(counts):
    return counts.compiled_steps + counts.kernel_calls


def looped(module, batch):
    return torch.stack([*map(module.plainly, batch)])


@BOTH
def test_it_goes_over_at_the_same_batch_whether_or_not_the_cache_is_warm(
    kind, batch, counts, always_batched, monkeypatch, tmp_path, capfd
):
    build.runtime()
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setattr(thresholds, "seconds_before_compiling", 0.3)
    module, batch, firsts = kind(), batch * 64, []
    for _ in range(2):
        model, before, batches = td.autobatch(module), compiled(counts), 0
        while compiled(counts) == before and batches < 3000:
            result, batches = model(batch), batches + 1
        firsts.append(batches)
        assert_same(result, looped(module, batch), module.parameters())
    assert 20 < firsts[0] == firsts[1] < 3000 and capfd.readouterr() == ("", "")
    assert "compiled" in [x.how for x in td.explain(model, batch).steps]


@BOTH
def test_a_missing_compiler_is_not_mentioned(kind, batch, at_once, counts, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    model = td.autobatch(module := kind())
    for _ in range(3):
        assert_same(model(batch), looped(module, batch), module.parameters())
    assert not compiled(counts)


@BOTH
@pytest.mark.parametrize("stack", [True, False])
def test_second_derivatives(kind, batch, stack, at_once, counts):
    model, weights = td.autobatch(module := kind(), stack=stack), [*module.parameters()]
    for _ in range(2):
        found = []
        for results in model(batch), looped(module, batch):
            loss = results[0].sin().sum() + results[2].sum()
            first = torch.autograd.grad(loss, weights, create_graph=True)
            found.append(torch.cat([loss[None], *[x.flatten() for x in first]]))
        assert_same(*found, weights)
    assert compiled(counts)


@BOTH
def test_batched_gradients(kind, batch, at_once, counts):
    model, seeds = td.autobatch(module := kind()), torch.randn(3, 4, 4, dtype=torch.float64)
    found = [
        torch.autograd.grad(x, [*module.parameters()], seeds, is_grads_batched=True)
        for x in (model(batch), looped(module, batch))
    ]
    assert_close(*found)
    assert compiled(counts)


def test_a_seed_gives_the_same_draws(at_once, counts):
    module, found = Trees(dropout=0.5), []
    for fuse in None, False:
        torch.manual_seed(1)
        model = td.autobatch(module, fuse=fuse)
        found.append(torch.cat([model(TREES), model(TREES)]))
    assert_same(*found, module.parameters())
    assert counts.compiled_steps


def test_a_hook_stops_only_its_own_module_from_being_compiled(at_once):
    model = td.autobatch(module := Trees())
    before = model(TREES)
    with module.table.register_forward_hook(lambda _, __, y: y * 2):
        steps = td.explain(model, TREES).steps
        assert_close(model(TREES)[1], before[1] * 2)
    assert [x.how == "compiled" for x in steps] == [False, True, True, True]
    assert td.explain(model, TREES).steps[0].how == "compiled"


@BOTH
def test_modes_autocast_and_checkpoints_take_the_usual_path(kind, batch, at_once, counts):
    model = td.autobatch(module := kind().float())
    batch = [x.float() if torch.is_tensor(x) else x for x in batch]
    with FlopCounterMode(display=False) as flops, warnings.catch_warnings(action="ignore"):
        model(batch)
    with torch.autocast("cpu"):
        model(batch[::2])
    found = checkpoint(model, batch, use_reentrant=False)
    assert_same(found, looped(module, batch), module.parameters())
    assert flops.get_total_flops() and not compiled(counts)


def test_schedules_and_copies_are_compiled_too(at_once, counts):
    model = copy.deepcopy(td.autobatch(Trees()))
    for schedule in DataLoader(TREES, 4, collate_fn=model.collate):
        counts.plans = 0
        assert_close(model(schedule), looped(model.module, TREES))
    assert counts.compiled_steps == 4 and counts.plans <= 2  # those that check the two programs


def test_a_float_argument_needs_no_new_code(at_once, counts, monkeypatch):
    layer, started = nn.Linear(3, 3), []
    cell = td.traced(lambda x, rate: layer(x).tanh() * rate)
    model, xs = (
        td.autobatch(lambda x, rate: cell(cell(x, rate), rate / 3), trace=False),
        torch.randn(4, 3),
    )
    for rates in [0.5] * 4, [0.1, 0.2, 0.3, 0.4], [0.7] * 4, [0.9, 0.2, 0.6, 0.5]:
        counts.kernel_calls, column = 0, torch.tensor(rates)[:, None]
        assert_close(model(xs, rates), layer(layer(xs).tanh() * column).tanh() * column / 3)
        monkeypatch.setattr(build, "Library", started.append)
    assert counts.kernel_calls and not started


@pytest.mark.parametrize("mark", [td.batched, td.traced])
def test_one_step_of_a_recurrent_layer(mark, counts):
    layer, xs = nn.GRU(3, 4), torch.randn(5, 3)
    step = mark(lambda x, h: layer(x[None], h[None])[0][0])
    found = td.autobatch(lambda x: step(x, step(x, torch.zeros(4))), fuse=True)(xs)
    assert_same(found, layer(xs.expand(2, 5, 3))[0][1], layer.parameters())
    assert compiled(counts)


def test_an_operation_whose_backward_is_wrong_is_refused(monkeypatch):
    monkeypatch.setitem(formulas.FORMULAS, "tanh_backward", "{0} * (1 - {1})")
    layer = nn.Linear(3, 7)
    cell, xs = td.batched(lambda x: layer(x).tanh()), torch.randn(4, 3)
    with pytest.warns(UserWarning, match="other values or gradients"):
        assert_same(td.autobatch(cell, fuse=True)(xs), layer(xs).tanh(), layer.parameters())


@BOTH
def test_check_runs_the_compiled_code(kind, batch, at_once, counts):
    td.check(td.autobatch(kind()), batch)
    assert compiled(counts)
