import contextvars
import gc
import sys
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from greenlet import getcurrent, greenlet
from models import Outside, assert_like_loop, assert_same, loop, steps
from scipy.optimize import linear_sum_assignment
from torch import nn
from torch.testing import assert_close

import treefold as td
from treefold._device.transfers import to_host
from treefold._torch.internals import function_modes
from treefold._torch.mode import current_mode
from treefold._tuning import thresholds

less = td.batched(lambda n: n - 1, name="less")


def count_down(n):
    rounds = 0
    while n > 0:
        n, rounds = less(n), rounds + 1
    return rounds


def rows(model, batch, op="less"):
    return [rows for name, rows in steps(model, batch) if name == op]


def test_finished_examples_drop_out():
    model = td.autobatch(count_down)
    assert model([3, 1, 0, 2]).tolist() == [3, 1, 0, 2]
    assert rows(model, [3, 1, 0, 2]) == [3, 2, 1]


def test_max_examples_keeps_the_batch_full():
    model = td.autobatch(count_down, max_examples=2)
    assert model([4, 1, 1, 2]).tolist() == [4, 1, 1, 2]
    assert rows(model, [4, 1, 1, 2]) == [2, 2, 2, 2]


@pytest.mark.parametrize(
    "read",
    [
        bool,
        int,
        float,
        np.asarray,
        lambda x: x.item(),
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: x.detach().cpu().numpy(),
        lambda x: [10, 11, 12][x],
        lambda x: len(range(x)),
        lambda x: int(f"{x:d}"),
    ],
)
def test_each_way_to_read_waits_for_the_others(read):
    model = td.autobatch(lambda n: read(less(n)))
    assert model([1, 2, 3]).tolist() == [read(x) for x in torch.arange(3)]
    assert rows(model, [1, 2, 3]) == [3]


def test_examples_that_never_pause_share_one_greenlet():
    seen = set()
    td.autobatch(lambda n: (seen.add(getcurrent()), less(n))[1])(range(5))
    assert len(seen) == 1


def test_a_computed_value_does_not_pause_again():
    order = []

    def example(n):
        x = less(n)
        for _ in range(2):
            order.append(int(x))

    td.autobatch(example)([1, 2])
    assert order == [0, 0, 1, 1]


def test_work_that_no_read_waits_for_runs_once():
    note = td.batched(torch.neg, name="note")

    def example(n):
        notes = []
        while n > 0:
            notes.append(note(n := less(n)))
        return notes

    assert rows(td.autobatch(example), [3, 2], "note") == [5]


class Matcher(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = td.batched(nn.Embedding(9, 4))

    def forward(self, pair):
        left, right = (torch.stack([self.embed(i) for i in side]) for side in pair)
        cost = (left[:, None] - right).square().sum(-1)
        return cost[linear_sum_assignment(cost.detach().numpy())].sum()


def test_a_host_routine_runs_in_the_middle_of_training():
    assert_like_loop(Matcher(), [([0, 1, 2], [3, 4, 5]), ([6, 7], [8, 0]), ([1, 5, 8], [2, 3, 7])])


def test_a_call_that_a_branch_discards_does_not_spoil_gradients():
    weight = nn.Parameter(torch.ones(3))

    def normalised(x):
        h = x * weight
        size = h.square().sum().sqrt()
        return h / size if size > 0 else h

    batch = torch.tensor([[0.0, 0, 0], [1, 2, 3]])
    assert_same(td.autobatch(normalised)(batch), loop(normalised, batch), [weight])


def test_siblings_pause_together():
    model = td.autobatch(lambda ns: td.fork(count_down, ns))
    assert model([[2, 1, 2], [], [1]]).values.tolist() == [2, 1, 2, 1]
    assert rows(model, [[2, 1, 2], [], [1]]) == [4, 2]


@pytest.mark.parametrize("inside", [False, True])
def test_fork_has_no_depth_limit(inside):
    def descend(n):
        return td.fork(descend, [n - 1])[0] + 1 if n else int(less(1))

    depth = 20 * sys.getrecursionlimit()
    assert (td.autobatch(descend)([depth]) if inside else descend(depth)) == depth


def test_the_parent_can_catch_a_siblings_error():
    def child(n):
        return 6 // int(less(n))

    def example(ns):
        try:
            return sum(td.fork(child, ns))
        except ZeroDivisionError:
            return -1

    assert td.autobatch(example)([[2, 3], [2, 1, 3]]).tolist() == [9, -1]


def test_each_example_keeps_its_own_modes_and_variables():
    variable = contextvars.ContextVar("variable")
    variable.set("outer")

    def example(n):
        before = variable.get()
        variable.set(n)
        with torch.set_grad_enabled(n == 1), torch.autocast("cpu", enabled=n == 2):
            int(less(n))
            inside = td.fork(lambda _: (int(less(n)), torch.is_grad_enabled())[1], range(2))
            return before, variable.get(), inside, torch.is_autocast_enabled("cpu")

    assert td.autobatch(example, stack=False)(range(3)) == [
        ("outer", n, [n == 1] * 2, n == 2) for n in range(3)
    ]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("place", ["example", "fork", "operation"])
def test_an_error_unwinds_all_paused_examples_and_leaves_no_mode_on(error, place):
    entered, left = Outside(), Outside()

    def fail(n):
        if 4 not in list(entered) and (torch.as_tensor(n) == 2).any():
            raise error
        return n

    failing = {
        "example": fail,
        "fork": lambda n: td.fork(fail, [0, n])[1],
        "operation": td.batched(fail),
    }[place]

    def example(n):
        entered.append(n)
        try:
            with torch.no_grad(), torch.autocast("cpu"), torch.inference_mode(n == 0):
                count_down(1)
                return td.fork(count_down, [3, less(failing(n))])
        finally:
            left.append(n)

    before, model = current_mode(), td.autobatch(example)
    with pytest.raises(error) as caught:
        model(range(4))
    assert sorted(left) == list(entered) == [0, 1, 2, 3]
    assert current_mode() == before and not function_modes()
    assert getattr(caught.value, "example_index", None) == (2 if error is ValueError else None)
    assert model([4]).values.tolist() == [3, 3]


def test_a_value_kept_on_the_model_across_a_pause_is_the_examples_own():
    state = {}

    def example(n):
        state["memory"] = less(n)
        count_down(1)
        return less(state["memory"])

    assert td.autobatch(example)([1, 2, 3]).tolist() == [-1, 0, 1]


def test_a_warning_from_torch_after_a_pause_is_only_a_warning():
    def example(n):
        count_down(n)
        return torch.tensor([float(n)]).std()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert td.autobatch(example)([1, 2, 3]).isnan().all()
    assert len(caught) == 3


def test_a_weave_cannot_read_a_value():
    with pytest.raises(RuntimeError, match="reads a computed value"):
        td.autobatch(count_down).weave(2)


def test_without_gradients_memory_follows_what_is_still_referred_to(monkeypatch):
    monkeypatch.setattr(thresholds, "garbage_bytes", 2**16)
    monkeypatch.setattr(thresholds, "freed_bytes", 2**16)
    turn, sizes = td.batched(lambda x: x.roll(1, dims=1) + 1), Outside()

    def example(start):
        first = state = turn(torch.full([8], start))
        kept = td.ragged([first, turn(first)])
        for step in range(600):
            state = turn(state)
            assert int(state[0]) == start + step + 2
            if start == 0 and step % 100 == 99:
                gc.collect()
                sizes.append(tracemalloc.get_traced_memory()[0])
        return first[0], kept.sum(), state[0]

    tracemalloc.start()
    try:
        with torch.no_grad():
            result = td.autobatch(example)(range(4))
    finally:
        tracemalloc.stop()
    n = torch.arange(4)
    assert_close(result, (n + 1, 16 * n + 24, n + 601))
    assert max(sizes) - next(iter(sizes)) < 2**17


def test_one_transfer_brings_values_of_any_types_to_the_host():
    tensors = [torch.tensor(True), torch.randn(2, 3).t(), torch.arange(3), torch.empty(0).half()]
    assert_close(to_host(tensors), tensors)


def test_an_operation_that_returns_its_argument_under_no_grad_passes_no_gradient():
    layer, same = td.batched(nn.Linear(2, 2)), td.batched(lambda x: x)

    def program(x):
        h = layer(x)
        with torch.no_grad():
            frozen = same(h)
        return h * frozen

    x = torch.randn(3, 2)
    h = layer.module(x)
    expected = torch.autograd.grad((h * h.detach()).sum(), layer.weight)
    assert_close(torch.autograd.grad(td.autobatch(program)(x).sum(), layer.weight), expected)


def test_forks_and_reads_without_end_are_stopped():
    def descend(x):
        return td.fork(descend, [x]) if x else 0

    with pytest.raises(RecursionError, match="nested more than 2,000 deep") as caught:
        td.autobatch(descend, max_calls=20_000)([0, 1])
    assert caught.value.example_index == 1
    with pytest.raises(RuntimeError, match="for each read"):
        td.autobatch(count_down, max_calls=2000)([1, 500])


def test_a_mode_that_an_example_leaves_behind_reaches_no_other():
    layer = nn.Linear(2, 2)

    def example(x, learns):
        torch.set_grad_enabled(learns)
        return layer(x if layer(x).sum() > 0 else -x)

    xs, flags = torch.randn(6, 2), [False, True] * 3
    expected = torch.stack(list(map(example, xs, flags)))
    assert_same(td.autobatch(example)(xs, flags), expected, layer.parameters())


def test_a_thread_that_ends_leaves_no_greenlets():
    def count():
        gc.collect()
        return sum(issubclass(type(x), greenlet) for x in gc.get_objects())

    before = count()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(td.autobatch(count_down), [2] * 50).result()
    assert count() < before + 10
