"""Backward gives each weight and input what a loop would, whichever results it starts from."""

import gc
import random
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import treefold as td

WAYS = ["list", "weaves", "schedule", "fused"]
MARKS = {"unmarked": lambda f: f, "batched": td.batched, "traced": td.traced}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def run(function, examples, way="list", stack=False):
    if way == "loop":
        return [function(x) for x in examples]
    model = td.autobatch(function, stack=stack, fuse=way == "fused")
    if way == "weaves":
        return model([model.weave(x) for x in examples])
    return model(model.collate(examples) if way == "schedule" else examples)


def gradients(loss, weights, **options):
    found = torch.autograd.grad(loss, list(weights), allow_unused=True, **options)
    return [x if x is None else x.to_dense() for x in found]


def assert_like_loop(function, examples, loss, weights, way="list"):
    weights = list(weights)
    found = [gradients(loss(run(function, examples, x)), weights) for x in (way, "loop")]
    assert_close(*found, equal_nan=True, rtol=1e-4, atol=1e-5)


def finite_sum(losses):
    return sum(x for x in losses if x.isfinite())


def poisoned(shapes):
    xs = [torch.randn(shape) for shape in shapes]
    xs[1].view(-1)[0] = torch.nan
    return xs


class Net(nn.Module):
    """At a width of 64 its weights' gradients are deferred. It uses one layer twice."""

    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)
        self.matrix = nn.Parameter(torch.randn(width, width) / width)

    def forward(self, x):
        h = self.first(self.second(self.first(x).tanh()).sigmoid())
        return (h @ self.matrix).square().mean(-1)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("mark", MARKS)
@pytest.mark.parametrize("width", [4, 64])
def test_a_skipped_nan_loss_spoils_nothing(way, mark, width):
    net = Net(width)
    assert_like_loop(MARKS[mark](net), poisoned([width] * 4), finite_sum, net.parameters(), way)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("mark", ["unmarked", "traced"])
def test_nor_among_examples_of_different_sizes(way, mark):
    net, attention = Net(64), nn.MultiheadAttention(64, 2)
    function = MARKS[mark](lambda x: net(attention(x, x, x, need_weights=False)[0]).sum())
    xs, weights = poisoned([(n, 64) for n in (3, 7, 5, 2)]), nn.ModuleList([net, attention])
    assert_like_loop(function, xs, finite_sum, weights.parameters(), way)


def test_nor_where_a_step_gets_padded_arguments():
    layer, xs = nn.Linear(4, 4), poisoned([(n, 4) for n in (3, 7, 5, 2)])

    def function(x):
        h = layer(x)
        return layer((h @ h.T).softmax(1) @ h).square().sum()

    assert_like_loop(function, xs, finite_sum, layer.parameters())


def test_a_nan_loss_that_is_used_spoils_what_it_would_in_a_loop():
    table, xs = nn.Embedding(5, 3), [(0, 1.0), (1, torch.nan), (2, torch.nan), (3, 2.0)]
    function = td.batched(lambda i, x: (table(i) * x[:, None]).tanh().sum(1))
    found = run(lambda x: function(*x), xs)
    (gradient,) = gradients(found[0] + found[1], [table.weight])
    assert gradient.isnan().any(1).tolist() == [False, True, False, False, False]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("sparse", [False, True])
def test_an_infinite_derivative_after_a_lookup(way, sparse):
    table = nn.Embedding(4, 3, sparse=sparse)
    with torch.no_grad():
        table.weight.abs_()[2] = 0
    root = td.batched(lambda i: table(i).sqrt())
    ids = [i % 4 for i in range(20)]

    def loss(results):
        return sum(x.sum() for x, i in list(zip(results, ids, strict=True))[5:] if i != 2)

    assert_like_loop(root, ids, loss, [table.weight], way)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("mark", MARKS)
def test_an_unused_head_gets_none_and_its_hooks_are_not_called(way, mark):
    trunk, heads, calls = nn.Linear(64, 64), nn.ModuleList([Net(64), Net(64)]), []
    marked, squash = [MARKS[mark](x) for x in heads], MARKS[mark](lambda x: x.tanh())
    for weight in heads[1].parameters():
        weight.register_hook(calls.append)
    examples = [(torch.randn(64), i % 2) for i in range(4)]
    weights = [*trunk.parameters(), *heads.parameters()]

    def function(x):
        return squash(marked[x[1]](trunk(x[0])))

    assert_like_loop(function, examples, lambda results: results[0], weights, way)
    assert not calls
    run(function, examples, way)[1].backward()
    assert len(calls) == 5


@pytest.mark.parametrize("shapes", [[(2, 4)] * 4, [(n, 4) for n in (1, 2, 3, 4, 5, 6)]])
def test_an_input_of_an_ignored_example_gets_none(shapes):
    layer, xs = nn.Linear(4, 1), [x.requires_grad_() for x in poisoned(shapes)]
    assert_like_loop(lambda x: layer(x).square().sum(), xs, finite_sum, [*xs, layer.weight])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("mark", MARKS)
def test_one_part_of_a_result_is_ignored_in_some_examples(way, mark):
    trunk, policy, value, target = (nn.Linear(3, 3) for _ in range(4))
    weights = list(nn.ModuleList([trunk, policy, value, target]).parameters())

    @MARKS[mark]
    def heads(x, y):
        h = trunk(x).tanh()
        return policy(h).sum(-1), (value(h) - y).square().sum(-1)

    def function(x):
        return heads(x[0], target(x[1]).tanh())

    xs = list(zip(torch.randn(4, 3), poisoned([3] * 4), strict=True))
    assert_like_loop(function, xs, lambda r: finite_sum(x for y in r for x in y), weights, way)
    assert_like_loop(function, xs, lambda r: r[0][1] + r[1][0], weights, way)
    assert_like_loop(function, xs, lambda r: sum(x for x, _ in r), weights, way)

    def chosen(x):
        return function(x)[bool(x[1].isfinite().all())]

    found = [run(chosen, xs, way, stack=True), torch.stack(run(chosen, xs, "loop"))]
    assert_close(*[gradients(x.sum(), weights) for x in found])


@pytest.mark.parametrize("way", WAYS)
def test_one_part_of_a_stacked_tuple_is_ignored(way):
    layer, other = nn.Linear(3, 1), nn.Linear(3, 3)
    score, encode = td.batched(lambda x: layer(x).tanh()), td.batched(other)
    xs = list(zip(torch.randn(4, 3), poisoned([3] * 4), strict=True))
    found, _ = run(lambda x: (score(x[0]), score(encode(x[1]))), xs, way, stack=True)
    expected = torch.stack([layer(x).tanh() for x, _ in xs])
    assert_close(*[gradients(x.sum(), [layer.weight, other.weight]) for x in (found, expected)])


def test_a_call_that_reaches_the_result_only_through_detach():
    online, target = nn.Linear(3, 3), nn.Linear(3, 3)

    def function(x):
        return (online(x).tanh() - target(x).tanh().detach()).square().sum()

    xs, weights = torch.randn(4, 3), [online.weight, target.weight]
    found = [run(function, xs, stack=True), torch.stack(run(function, xs, "loop"))]
    assert_close(*[gradients(x.sum(), weights) for x in found])


@pytest.mark.parametrize("way", ["list", "fused"])
@pytest.mark.parametrize("mark", MARKS)
def test_calls_that_ran_for_a_read_and_were_dropped(way, mark):
    net, critic = Net(4), nn.Linear(4, 1)
    marked, value = MARKS[mark](net), MARKS[mark](critic)

    def function(x):
        loss = marked(x)
        if not loss.isfinite():
            return marked(torch.ones(4))
        return loss * value(x).item()

    xs, weights = poisoned([4] * 4), [*net.parameters(), *critic.parameters()]
    found = [run(function, xs, way, stack=True), torch.stack(run(function, xs, "loop"))]
    assert_close(*[gradients(x.sum(), weights) for x in found])


@pytest.mark.parametrize("is_returned", [False, True])
def test_only_some_kept_values_get_a_backward(is_returned):
    net, xs, found = Net(4), poisoned([4] * 4), []
    for way in ("list", "loop"):
        kept = []

        def function(x, kept=kept):
            kept.append(net(x))
            return kept[-1] * 2 if is_returned else 0

        run(function, xs, way, stack=True)
        found.append(gradients(finite_sum(kept), net.parameters()))
    assert_close(*found)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("mark", MARKS)
def test_each_result_needs_a_gradient_only_if_it_would_in_a_loop(way, mark):
    layers = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3).requires_grad_(False)])
    frozen = nn.Linear(3, 3).requires_grad_(False)
    both = MARKS[mark](lambda x, y: (frozen(x).tanh(), x + y))

    def function(x):
        return both(layers[x % 2](torch.ones(3) * x), layers[x // 2](torch.ones(3) * x))

    found = [
        [[x.requires_grad for x in y] for y in run(function, range(4), z)] for z in (way, "loop")
    ]
    assert found[0] == found[1]


@pytest.mark.parametrize("way", ["list", "fused"])
@pytest.mark.parametrize("lengths", [(4, 4, 4, 4), (3, 7, 5, 2)])
def test_a_rerun_repeats_the_random_draws(way, lengths):
    weight, xs = torch.ones(6, requires_grad=True), poisoned([(n, 6) for n in lengths])
    function = td.traced(lambda x: F.dropout(x * weight, 0.5).square().sum(0))
    found = run(function, xs, way)
    total, state = found[0] + found[2], torch.get_rng_state()
    assert_close(gradients(total.sum(), [weight]), [2 * total.detach()])
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("mark", MARKS)
@pytest.mark.parametrize(("width", "batched"), [(4, "list"), (64, "list"), (4, "fused")])
def test_second_derivatives(mark, width, batched):
    net, found = Net(width).double(), []
    xs, weights = [x.double() for x in poisoned([width] * 4)], list(net.parameters())
    for way in (batched, "loop"):
        first = gradients(finite_sum(run(MARKS[mark](net), xs, way)), weights, create_graph=True)
        found.append(gradients(sum(x.square().sum() for x in first), weights))
    assert_close(*found)


@pytest.mark.parametrize("mark", MARKS)
def test_under_autocast(mark):
    net, xs, found = Net(64), poisoned([64] * 4), []
    for way in ("list", "loop"):
        with torch.autocast("cpu", torch.bfloat16):
            losses = run(lambda x, f=MARKS[mark](net): f(x) + f(x * 2), xs, way)  # noqa: B008
        found.append(gradients(finite_sum(losses), net.parameters()))
    assert_close(*found, atol=1e-3, rtol=0.1)


def test_inside_a_checkpoint():
    net, xs = Net(64), poisoned([64] * 4)
    losses = checkpoint(partial(run, td.batched(net), xs), use_reentrant=False)
    found = [losses, run(net, xs, "loop")]
    assert_close(*[gradients(finite_sum(x), net.parameters()) for x in found])


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, (gradient * x).sum(0)


def test_weights_that_a_function_takes():
    used, unused = (torch.ones(3, requires_grad=True) for _ in range(2))
    scales = [td.batched(lambda x, w=w: Scale.apply(x, w)) for w in (used, unused)]
    xs = list(zip(poisoned([3] * 4), [0, 0, 0, 1], strict=True))
    found = run(lambda x: scales[x[1]](x[0]).sum(), xs)
    assert_close(gradients(found[0] + found[2], [used, unused]), [xs[0][0] + xs[2][0], None])


@pytest.mark.parametrize("way", ["list", "fused"])
def test_each_pass_over_a_retained_graph_has_its_own_live_calls(way):
    net, xs = Net(4), poisoned([4] * 4)
    found = [run(td.batched(net), xs, x) for x in (way, "loop")]
    for place in (0, 1, 3, 0):
        each = [gradients(x[place], net.parameters(), retain_graph=True) for x in found]
        assert_close(*each, equal_nan=True)


def test_hooks_see_the_whole_gradient_once():
    net, xs, seen = Net(4), poisoned([4] * 4), []
    net.first.weight.register_hook(lambda x: seen.append(x) or 2 * x)
    assert_like_loop(td.batched(net), xs, finite_sum, net.parameters())
    assert_close(seen[:-1], seen[-1:])


def test_the_hook_of_an_ignored_example_is_not_called():
    layer, seen = nn.Linear(3, 3), []

    def function(index):
        h = layer(torch.ones(3) * index)
        h.register_hook(lambda gradient: seen.append(index) or gradient.clamp(-0.1, 0.1))
        return h.square().sum()

    assert_like_loop(function, range(3), lambda results: results[1], layer.parameters())
    assert seen == [1, 1]


@pytest.mark.parametrize("way", WAYS)
def test_random_trees_with_bad_leaves(way, seed):
    rng, cells = random.Random(seed), nn.ModuleList([nn.Linear(3, 6) for _ in range(3)])
    leaves = [td.batched(lambda x, f=f: f(x).tanh().chunk(2, 1)) for f in cells[:2]]

    @td.batched
    def join(h, c):
        gates = cells[2](h.sum()).sigmoid()
        c = gates[:, :3] * c.sum()
        return gates[:, 3:] * c.tanh(), c

    def grow(depth):
        if not depth or rng.random() < 0.3:
            return rng.randrange(2), torch.randn(3) * (torch.nan if rng.random() < 0.1 else 1)
        return [grow(depth - 1) for _ in range(rng.randint(1, 3))]

    def encode(tree):
        if isinstance(tree, tuple):
            return leaves[tree[0]](tree[1])
        return join(*map(list, zip(*map(encode, tree), strict=True)))

    trees = [(0, torch.ones(3)), *[grow(3) for _ in range(8)]]
    chosen = [(0, 0)] + [(i, j) for i in range(1, 9) for j in range(2) if rng.random() < 0.4]

    def loss(results):
        return finite_sum(results[i][j].sum() for i, j in chosen)

    assert_like_loop(encode, trees, loss, cells.parameters(), way)


@pytest.mark.parametrize("backward", [False, True])
def test_what_was_kept_for_a_rerun_is_freed_without_the_cycle_collector(backward):
    model, storages = td.autobatch(td.batched(Net(4)), stack=False), []
    model(poisoned([4] * 4))

    def note(x):
        if x.grad_fn and not x._is_view():  # which leaves out the weights
            storages.append(weakref.ref(x.untyped_storage()))
        return x.detach()

    gc.disable()
    try:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            losses = model(poisoned([4] * 4))
        assert any(ref() is not None for ref in storages)
        finite_sum(losses).backward() if backward else losses.clear()
        assert all(ref() is None for ref in storages)
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_lockstep_first", [False, True])
def test_a_state_that_is_not_read_sends_no_gradient(is_lockstep_first, monkeypatch):
    usual, rare = nn.Linear(4, 4), nn.Linear(4, 4)

    def cell(h, c):
        return usual(h).tanh(), c.sin()

    def example(x):
        print(end="")
        is_rare = x[0].item() > 5
        c = rare(x) if is_rare else usual(x)
        h, c = cell(x, c)
        return h if is_rare else h + c

    monkeypatch.setattr("treefold._tuning.thresholds.is_lockstep_first", is_lockstep_first)
    batch = [torch.full((4,), x) for x in (1.0, 9.0, 2.0)]
    loss = td.autobatch(example)(batch).sum()
    assert torch.autograd.grad(loss, rare.weight, allow_unused=True) == (None,)


@pytest.mark.filterwarnings("ignore")
def test_a_dead_tensor_may_have_been_written_to_after_autograd_saved_it():
    layer = nn.Linear(4, 4)

    def example(x):
        state = x.tanh()
        dead = layer(state * 1)
        state *= 0.5
        return layer(x * 2), dead

    xs = [torch.randn(4, requires_grad=True) for _ in range(5)]
    found, expected = td.autobatch(example, stack=False, trace=False)(xs), map(example, xs)
    losses = [sum(x.sum() for x, _ in results) for results in (found, expected)]
    assert_close(*[torch.autograd.grad(x, xs) for x in losses])
