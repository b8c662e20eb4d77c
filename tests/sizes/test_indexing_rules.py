"""Reads and writes at indices and masks, which must share a step and give what a loop gives."""

import pytest
import torch
import torch.nn.functional as F
from loops import same_as_loop, sequences
from torch import nn
from torch.testing import assert_close

import treefold as td

pytestmark = pytest.mark.filterwarnings("ignore")
marks = pytest.mark.parametrize("mark", [lambda f: f, td.traced], ids=["wrapped", "traced"])
one = nn.Parameter(torch.ones(()))


def own(x):
    """Return a copy that is pending, so that calls on it are recorded."""
    return x * one


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_like_loop(function, *columns, weights=()):
    """Compare values, and gradients for the weights and for all arguments that are floats."""
    given = [x for column in columns for x in column if torch.is_tensor(x)]
    inputs = [*weights, *[x.requires_grad_() for x in given if x.is_floating_point()]]

    def observe(results):
        total = sum((y.flatten() * torch.arange(1, y.numel() + 1)).sum() for y in results)
        return list(results), torch.autograd.grad(total, inputs, materialize_grads=True)

    actual = observe(td.autobatch(function, stack=False)(*columns))
    assert_close(actual, observe(list(map(function, *columns))), equal_nan=True)


def batched_steps(function, *columns):
    """Return the names of the steps, none of which may run its calls one at a time."""
    report = td.explain(td.autobatch(function, stack=False, trace=False), *columns)
    assert all(step.batched for step in report.steps), report
    return [step.op for step in report.steps]


BY_INTEGER = {
    "row": lambda table, i: table[i].tanh(),
    "column": lambda table, i: table[:, i] * 2,
    "two": lambda table, i: table[i, None, ..., -i - 1] * 2,
    "beside a list": lambda table, i: table[[2, 0], i] * 2,
    "between tensors": lambda table, i: table[torch.arange(2), i, torch.arange(2)] * 2,
}


@pytest.mark.parametrize("name", BY_INTEGER)
def test_a_python_integer_as_an_index_takes_one_step(name):
    table = nn.Parameter(torch.randn(5, 5, 5))
    pick = td.traced(lambda i: BY_INTEGER[name](table, i))
    assert_like_loop(pick, range(-5, 5), weights=[table])
    assert len(batched_steps(pick, range(-5, 5))) == 1


def test_a_python_integer_counts_from_the_end_of_each_examples_own_tensor():
    @td.traced
    def swap(x, i):
        y = x.clone()
        y[i] = x[0]
        y[i, 1:] *= 2
        return y + x[i]

    columns = sequences(), [-1, 6, -5, 1]
    assert_like_loop(swap, *columns)
    assert len(batched_steps(swap, *columns)) == 1


@pytest.mark.parametrize("index", [3, -4])
def test_a_python_integer_out_of_range_raises(index):
    table = torch.randn(3, 4)
    model = td.autobatch(td.traced(lambda i: table[i].tanh()))
    model([0, 1, 2])
    with pytest.raises(IndexError, match="out of bounds"):
        model([0, index, 2])


def test_masked_scatter_in_place_shares_a_step():
    layer = nn.Linear(4, 1)

    def energy(x, chosen):
        found = layer(x[chosen])[:, 0]
        return found.new_zeros(len(x)).masked_scatter_(chosen, found)

    xs = sequences(range(4, 12))
    columns = xs, [torch.arange(len(x)) % 2 == 0 for x in xs]
    assert_like_loop(energy, *columns, weights=layer.parameters())
    assert batched_steps(energy, *columns).count("masked_scatter_") == 1


@marks
@pytest.mark.parametrize("width", [1, 4])
def test_masked_scatter_leaves_spare_numbers_unused(mark, width):
    scatter = mark(lambda x, mask, source: own(x).T.masked_scatter(mask.T, source))
    xs = sequences((3, 7, 1, 0, 5))
    sources = sequences((4, 8, 2, 2, 6))
    for source in sources:
        source[-1] = torch.nan
    columns = xs, [torch.rand(len(x), width) < 0.5 for x in xs], sources
    assert_like_loop(scatter, *columns)
    batched_steps(scatter, *columns)


def test_masked_scatter_takes_no_numbers_from_another_example():
    @td.traced
    def scatter(x, source):
        x.masked_scatter(x > 0, source)  # which must fail although nothing reads it
        return x.sum()

    with pytest.raises(RuntimeError, match="source"):
        td.autobatch(scatter)([torch.ones(2), torch.ones(3)], [torch.ones(9), torch.ones(2)])


@pytest.mark.parametrize("dim", [0, 1])
def test_an_unsorted_topk_is_traced_and_keeps_torchs_order(dim):
    def best(x):
        return own(x).tanh().topk(3, dim, sorted=False)[0].cumsum(dim).sum(0)[:3]

    assert_like_loop(best, sets := sequences(range(3, 19)))
    assert not td.explain(td.autobatch(best), sets).not_traced


def test_take_along_dim_shares_a_step():
    score = nn.Linear(4, 1)

    def best(x):
        return torch.take_along_dim(x, score(x).topk(2, dim=0).indices, dim=0)

    assert_like_loop(best, sets := sequences(range(3, 19)))
    assert batched_steps(best, sets).count("take_along_dim") == 1


@pytest.mark.parametrize("dim", [0, 1, None])
def test_take_along_dim_broadcasts(dim):
    take = td.traced(lambda x, index: x[:, :, None].take_along_dim(index, dim))
    xs = sequences()
    columns = xs, [torch.randint(2, (len(x), 1, 3)) for x in xs]
    assert_like_loop(take, *columns)
    assert len(batched_steps(take, *columns)) == 1


def test_write_by_an_index_and_a_mask_is_batched():
    net = nn.Linear(4, 2)

    def assign(anchors, boxes):
        cost = (net(anchors)[None] - boxes[:, None]).square().sum(-1)
        match = (cost < cost.mean()).float()
        contested = match.sum(0) > 1
        winner = cost[:, contested].argmin(0)
        match[:, contested] = 0
        match[winner, contested] = 1
        return (match * cost).mean()

    columns = sequences([20] * 12), [torch.randn(2 + n % 4, 2) for n in range(12)]
    assert_like_loop(assign, *columns, weights=net.parameters())
    batched_steps(assign, *columns)


WRITES = {
    "number": lambda y, mask, index, new: y.__setitem__((mask, index), 1.0),
    "vector": lambda y, mask, index, new: y.__setitem__((mask, index), new),
    "sum": lambda y, mask, index, new: y.index_put_((mask, index), new, accumulate=True),
    "mask last": lambda y, mask, index, new: y.T.__setitem__((index, mask), new),
    "one row": lambda y, mask, index, new: y.T.__setitem__((index[0], mask), 1.0),
    "one row of numbers": lambda y, mask, index, new: y.__setitem__((mask, index[0]), new),
    "columns": lambda y, mask, index, new: y.T.__setitem__((slice(None), mask), new),
    "matrix": lambda y, mask, index, new: y.__setitem__(mask[:, None] & (y == y[:, :1]), new),
}


@marks
@pytest.mark.parametrize("name", WRITES)
def test_write_by_a_mask(mark, name):
    @mark
    def write(x, mask, index, new):
        y = own(x)
        WRITES[name](y, mask, index, new)
        return y

    xs, counts = sequences((3, 7, 5, 4)), (2, 4, 1, 3)
    masks = [torch.randperm(len(x)) < n for x, n in zip(xs, counts, strict=True)]
    columns = xs, masks, [torch.randint(-4, 4, (n,)) for n in counts], [*map(torch.randn, counts)]
    assert_like_loop(write, *columns)
    # Torch drops a leading size of 1 from the numbers, so that size has a trace of its own.
    assert len(batched_steps(write, *columns)) <= (2 if mark is td.traced else 12)


def test_a_mask_and_an_index_broadcast_or_raise_as_in_a_loop():
    @td.traced
    def write(x, mask, index):
        y = x.clone()
        y[mask, index] = 0
        return y

    masks = [torch.arange(n) < true for n, true in [(3, 2), (7, 1), (5, 4), (2, 0)]]
    assert_like_loop(write, sequences(), masks, [torch.arange(n) for n in (2, 3, 1, 1)])
    with pytest.raises(IndexError, match="shape mismatch"):
        td.autobatch(write, stack=False)(sequences(), masks, [*map(torch.arange, (2, 3, 2, 0))])


@marks
@pytest.mark.parametrize("way", ["from edges", "from a matrix"])
def test_selecting_from_a_computed_coo_tensor(mark, way):
    score = nn.Linear(4, 1)

    @mark
    def pool(x, edges):
        s = score(x)[:, 0]
        if way == "from edges":
            links = torch.sparse_coo_tensor(edges, s[edges[0]].sigmoid(), (len(x), len(x)))
        else:
            links = (s[:, None] * s).to_sparse()
        return links.coalesce().index_select(1, s.topk(2).indices).to_dense().T @ x

    xs = sequences((4, 7, 5))
    edges = [torch.randint(len(x), (2, 2 * len(x))) for x in xs]
    with torch.no_grad():  # torch has no derivative for this `index_select`
        assert_close(td.autobatch(pool)(xs, edges), torch.stack([*map(pool, xs, edges)]))


class Remembers(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.layer, self.source = nn.Linear(4, 4), source
        self.register_buffer("last", torch.zeros(4))

    def forward(self, x):
        h = self.layer(x).tanh()
        self.last.copy_({"result": h, "data": x, "weight": self.layer.bias * 2}[self.source])
        return h + self.last


@marks
@pytest.mark.parametrize("source", ["result", "data", "weight"])
@same_as_loop
def test_a_model_that_copies_into_its_own_buffer(autobatch, mark, source):
    module = Remembers(source)
    model = autobatch(mark(module))
    batches = [[torch.randn(4, requires_grad=True) for _ in range(3)] for _ in range(3)]
    results = torch.stack(list(map(model, batches)))
    return results, module.last, torch.autograd.grad(results.square().sum(), module.parameters())


class OwnParameters(nn.Module):
    def __init__(self):
        super().__init__()
        self.store = nn.ParameterList([torch.randn(4, 4)])

    def parameters(self):
        return self.store

    def forward(self, x):
        return F.linear(x, self.store[0])


@same_as_loop
def test_a_traced_function_calls_a_module_that_overrides_parameters(autobatch):
    net = OwnParameters()
    return autobatch(td.traced(lambda x: net(x)))(torch.randn(8, 4))


def test_explain_takes_a_module_that_overrides_parameters():
    net = OwnParameters()
    assert td.explain(td.autobatch(lambda x: net(x)), torch.randn(8, 4)).steps
