"""What `docs/guarantees.md` says of differences, errors and limits, where no other test does.

Each model is new, and has the default options. Later batches of such tiny models run as loops.
"""

import copy
import functools
import gc
import io
import sys
import time
import warnings
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from indexing import peak_bytes
from models import assert_same
from torch import nn
from torch.testing import assert_close

import treefold as td

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def layer():
    return nn.Linear(4, 4)


@pytest.fixture
def xs():
    return list(torch.randn(8, 4))


def test_a_sum_may_round_otherwise_and_so_turn_a_near_tie():
    def total(x):
        return (x * scale).sum()

    scale, batch = nn.Parameter(torch.ones(())), [torch.randn(n) for n in range(100, 132)]
    expected, found = torch.stack(list(map(total, batch))), td.autobatch(total)(batch)
    assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert not td.autobatch(lambda x, tie: bool(total(x) == tie))(batch, expected.tolist()).all()


def test_draws_have_the_loops_distribution_but_go_to_other_examples(layer):
    def draw(x):
        h = layer(x)
        return torch.rand_like(h), torch.rand_like(h.tanh())

    batch = torch.randn(100, 4)
    torch.manual_seed(1)
    expected = torch.stack([torch.stack(draw(x)) for x in batch])
    torch.manual_seed(1)
    found = torch.stack(td.autobatch(draw)(batch), 1)
    assert not torch.equal(found, expected)
    assert_close(found.flatten().sort().values, expected.flatten().sort().values, rtol=0, atol=0.1)


def test_prints_come_in_another_order(layer, xs, capsys):
    def example(x, name):
        print(name, end="")
        layer(x).sum().item()
        print(name.upper(), end="")

    td.autobatch(example)(xs[:3], ["a", "b", "c"])
    printed = capsys.readouterr().out
    assert printed != "aAbBcC" and sorted(printed) == sorted("aAbBcC")


def test_prints_come_in_order_when_a_batch_runs_as_a_loop(layer, xs, capsys):
    def example(x, name):
        print(name, end="")
        layer(x).sum().item()
        print(name, end="")

    td.autobatch(example, max_examples=1)(xs[:2], ["a", "b"])
    assert capsys.readouterr().out == "aabb"


def test_prints_repeat_if_an_example_starts_again(layer, xs, capsys):
    def example(x, index):
        print(index)
        log.append((index, layer(x).sum().item()))

    log = []
    td.autobatch(example)(xs, range(8))
    assert [index for index, _ in log] == list(range(8))
    assert capsys.readouterr().out.split().count("7") > 1


@pytest.mark.parametrize("stack", [True, False])
def test_no_gradient_goes_from_one_result_to_another(layer, xs, stack):
    found, seen = td.autobatch(lambda x: (h := layer(x), h.tanh()), stack=stack)(xs), []
    h, y = found if stack else found[0]
    with pytest.raises(RuntimeError, match="not have been used"):
        torch.autograd.grad(y.sum(), h)
    h.register_hook(seen.append)
    y.sum().backward()
    assert not seen and layer.bias.grad.any()


def test_a_gradient_by_a_result_can_be_taken_inside_the_example(layer, xs):
    def example(x):
        h = layer(x)
        return torch.autograd.grad(h.tanh().sum(), h)[0]

    assert_close(td.autobatch(example)(xs), torch.stack(list(map(example, xs))))


@torch.no_grad()
def test_a_write_to_a_stacked_result_reaches_nothing_that_the_example_kept(layer, xs):
    def example(state, x):
        state.h = layer(x)
        return state.h

    td.autobatch(example)(states := [SimpleNamespace() for _ in xs], xs).zero_()
    assert_close([state.h for state in states], list(map(layer, xs)))


def test_a_hook_on_a_tensor_left_in_an_object_sees_a_gradient_only_if_it_was_put_inside(layer, xs):
    def example(state, x, hook):
        state.h = layer(x)
        if hook:
            state.h.register_hook(hook)
        state.y = state.h.tanh()

    for is_inside in (False, True):
        states, seen = [SimpleNamespace() for _ in xs], []
        td.autobatch(example)(states, xs, hook=is_inside and seen.append)
        if not is_inside:
            states[0].h.register_hook(seen.append)
        states[0].y.sum().backward()
        assert_close(seen, [1 - layer(xs[0]).tanh() ** 2] * is_inside)


def version_after_a_write(h):
    return h.add_(1)._version


def is_freed(h):
    return weakref.ref(h.tanh())() is None


def shares_memory(pair):
    pair[0].zero_()
    return not pair[1].any()


def saved_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def count_of_saved_tensors(h):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(1) or x, lambda x: x):
        h.tanh()
    return len(saved)


def count_of_warnings(h):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        h[:1].std()
    return len(caught)


TELLS = {
    "__class__": lambda h: h.__class__ is torch.Tensor,
    "_version": version_after_a_write,
    "_base": lambda h: h[:2]._base is h,
    "weak reference": is_freed,
    "text": lambda h: "grad_fn" in str(h),
    "deepcopy": lambda h: shares_memory(copy.deepcopy([h := h.detach(), h[:2]])),
    "torch.save": lambda h: shares_memory(saved_and_loaded([h := h.detach(), h[:2]])),
    "saved_tensors_hooks": count_of_saved_tensors,
    "catch_warnings": count_of_warnings,
}


@pytest.mark.parametrize("name", TELLS)
def test_a_stand_in_passes_for_a_tensor_but_can_be_told_from_one(layer, xs, name):
    def example(x):
        h = layer(x).tanh()
        return isinstance(h, torch.Tensor), type(h) is torch.Tensor, TELLS[name](h)

    assert example(xs[-1]) == (True, True, 1)
    assert td.autobatch(example, stack=False)(xs)[-1] == (True, True, 0)


@torch.no_grad()
def test_under_no_grad_a_result_needs_no_gradient(layer, xs):
    example = torch.enable_grad()(lambda x: layer(x))
    assert example(xs[0]).requires_grad and not td.autobatch(example)(xs).requires_grad
    assert not td.autobatch(example, stack=False)(xs)[0].requires_grad


def test_an_error_for_a_layout_may_not_come(layer, xs):
    def example(x, flatten=torch.Tensor.view):
        return flatten(layer(x.expand(3, 4)).T, (-1,))

    with pytest.raises(RuntimeError, match="view size"):
        example(xs[0])
    expected = torch.stack([example(x, torch.reshape) for x in xs])
    assert_same(td.autobatch(example)(xs), expected, layer.parameters())


def test_an_error_for_a_version_may_not_come_and_the_gradient_is_that_before_the_write(layer, xs):
    def example(x, writes=True):
        h = layer(x)
        y = h * h
        if writes:
            h.add_(1)
        return y

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        example(xs[0]).sum().backward()
    expected = torch.stack([example(x, False) for x in xs])
    assert_same(td.autobatch(example)(xs), expected, layer.parameters())


def test_a_blocks_function_runs_once_on_all_rows_of_a_step():
    model = td.Compiler.create(td.Scalar() >> td.Function(lambda x: x - x.mean()))
    assert model([1, 2, 6]).tolist() == [-2, -1, 3]


def test_the_effects_of_forked_branches_interleave(layer, xs, capsys):
    def branch(name):
        print(name, end="")
        layer(xs[0]).sum().item()
        print(name.upper(), end="")

    td.autobatch(lambda names: td.fork(branch, list(names)), stack=False)(["ab"])
    assert capsys.readouterr().out == "abAB"


def test_a_weave_stands_for_its_example_as_that_was_and_repeats_no_print(capsys):
    model = td.autobatch(lambda numbers: print("woven") or torch.tensor(numbers).sum())
    weave = model.weave(numbers := [1, 2])
    numbers.append(4)
    assert model([weave, weave]).tolist() == [3, 3]
    assert capsys.readouterr().out == "woven\n"


def test_an_iterator_is_read_to_its_end_before_any_example_runs(layer, xs, capsys):
    td.autobatch(lambda x: print("run") or layer(x))(print("read") or x for x in xs)
    assert capsys.readouterr().out.split() == ["read"] * 8 + ["run"] * 8


def test_an_example_in_progress_in_a_stream_goes_on_with_changed_weights():
    def example(turns):
        return [scale(torch.ones(1)).item() for _ in range(turns)]

    nn.init.ones_((scale := nn.Linear(1, 1, bias=False)).weight)
    stream = td.autobatch(example).stream([1, 400])
    next(stream)
    nn.init.zeros_(scale.weight)
    first, *_, last = next(stream)
    assert (first, last) == (1, 0)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacrev, torch.func.vmap])
def test_a_transform_around_a_batch_raises(layer, transform):
    model = td.autobatch(layer)
    with pytest.raises(RuntimeError, match=r"inside a torch\.func transform"):
        transform(lambda batch: model(batch).sum())(torch.ones(2, 3, 4))


def test_backward_on_one_result_after_another_needs_retain_graph(layer, xs):
    model = td.autobatch(example := lambda x: layer(x).tanh().sum(), stack=False)
    losses = model(xs)
    for loss in losses:
        loss.backward(retain_graph=True)
    assert_close(layer.bias.grad, torch.autograd.grad(sum(map(example, xs)), layer.bias)[0])
    losses[0].backward()
    with pytest.raises(RuntimeError, match="second time"):
        losses[1].backward()


def test_set_on_a_computed_value_raises(layer, xs):
    with pytest.raises(RuntimeError, match="cannot change in place"):
        td.autobatch(lambda x: layer(x).detach().set_(torch.ones(2)))(xs)


@torch.no_grad()
def test_a_clone_of_a_view_may_be_left_beside_its_base(layer, xs):
    def example(state, x):
        state.h = layer(x)
        state.head = state.h[:2].clone()

    td.autobatch(example)(states := [SimpleNamespace() for _ in xs], xs)
    states[0].h.zero_()
    assert_close(states[0].head, layer(xs[0])[:2])


def test_a_cached_tensor_raises_if_its_example_starts_again_unless_it_was_made_before(layer, xs):
    def example(x, n):
        row = cached(n)
        log.append(layer(x).sum().item())
        return row * log[-1]

    cached, log = functools.lru_cache(lambda n: layer(torch.ones(4) * n)), []
    with pytest.raises(RuntimeError, match="started again"):
        td.autobatch(example)(xs, range(8))
    cached.cache_clear()
    expected = torch.stack(list(map(example, xs, range(8))))
    assert_close(td.autobatch(example)(xs, range(8)), expected)


def test_an_example_cannot_start_again_once_it_has_advanced_its_iterator(layer, xs):
    def example(items, index):
        total = sum(layer(x).sum().item() for x in items)
        if index == 3:  # by when later examples have started
            log.append(total)

    log = []
    with pytest.raises(RuntimeError, match="cannot be put back"):
        td.autobatch(example)([iter([x]) for x in xs], range(8))
    log.clear()
    td.autobatch(example)([[x] for x in xs], range(8))
    assert log == pytest.approx([layer(xs[3]).sum().item()], abs=1e-5)


def test_a_computed_value_cannot_be_an_operations_weight(layer, xs):
    def example(x):
        return torch.func.functional_call(operation, {"bias": layer(x)}, x)

    operation = td.batched(nn.Linear(4, 4))
    with pytest.raises(RuntimeError, match="Pass it as an argument"):
        td.autobatch(example)(xs)


def test_blocks_may_be_nested_about_a_tenth_of_max_calls_deep():
    def nested(depth):
        return functools.reduce(lambda inner, _: [inner], range(depth), None)

    rest = td.ForwardDeclaration(td.PyObjectType(), [])
    rest.resolve_to(link := td.Optional(td.GetItem(0) >> rest()))
    model = td.Compiler.create(link, max_calls=20_000)
    assert model([nested(1900)]).tolist() == [0]
    with pytest.raises(RecursionError):
        model([nested(2500)])


def test_plain_recursion_has_pythons_own_limit(layer):
    def descend(n):
        return descend(n - 1) if n else layer(torch.ones(4))

    model, limit = td.autobatch(descend), sys.getrecursionlimit()
    assert_close(model([limit * 3 // 4])[0], descend(0))
    with pytest.raises(RecursionError):
        model([limit])


def test_a_read_that_waits_counts_as_twenty_calls():
    def example(reads):
        return [double(n).item() for n in range(reads)]

    double = td.batched(lambda x: 2 * x)
    limit = 5 + 4 * 20  # the count at the last call, which comes before the last read
    assert len(td.autobatch(example, max_calls=limit)([5])[0]) == 5
    with pytest.raises(RuntimeError, match="more than 84 calls"):
        td.autobatch(example, max_calls=limit - 1)([5])


def test_a_plain_loop_counts_torch_calls_only_under_a_lowered_limit(layer, xs):
    def example(x, calls):
        layer(x).data_ptr()  # which takes a loop
        return sum(map(torch.Tensor.dim, [x] * calls))

    assert td.autobatch(example)(xs[:1], calls=2_000_001).item() == 2_000_001
    with pytest.raises(RuntimeError, match="more than 100 calls"):
        td.autobatch(example, max_calls=100)(xs[:1], calls=101)


def test_a_loop_inside_an_operation_or_without_calls_is_not_stopped():
    count = td.batched(lambda x: sum(x for _ in range(50)))
    model = td.autobatch(lambda x: count(x * sum(1 for _ in range(1000))), max_calls=10)
    assert model([1, 2]).tolist() == [50_000, 100_000]


def chain(layer, x):
    h = x[0]
    for _ in range(len(x)):
        h = layer(h).tanh()
    return h


def by_computed_index(layer, x):
    y = layer(x)
    return sum(y[i].tanh() for i in y[:, 0].argsort())


def by_growing_slice(layer, x):
    y = layer(x)
    return sum(y[: t + 1].sum(0) for t in range(len(x)))


def by_cat(layer, x):
    y = layer(x[:1])
    for t in range(len(x)):
        y = torch.cat([y, layer(x[t : t + 1])])
    return y.sum(0)


@pytest.mark.parametrize("program", [chain, by_computed_index, by_growing_slice, by_cat])
def test_memory_is_linear_unless_each_turn_copies_a_long_tensor(program):
    def peak(length):
        model, batch = td.autobatch(lambda x: program(layer, x)), torch.randn(2, length, 32)
        return peak_bytes(lambda: model(batch).sum().backward())

    layer = nn.Linear(32, 32)
    growth = peak(96) / peak(24)
    assert growth < 5 if program is chain else growth > 8


def test_a_trace_does_not_notice_numpys_clock(layer, xs):
    model = td.autobatch(lambda x: layer(x).tanh() * (np.datetime64("now").astype(int).item() % 7))
    first, start = model(xs), np.datetime64("now")
    while np.datetime64("now") == start:
        time.sleep(0.02)
    assert_close(model(xs), first)


def test_pythons_own_clock_is_asked_in_every_batch(layer, xs):
    model = td.autobatch(lambda x: (layer(x).tanh() * 2, time.time()), stack=False)
    first, second = (model(xs)[0][1] for _ in range(2))
    assert first < second


@pytest.mark.parametrize(
    "call", [lambda f, x: next(map(f, [x])), lambda f, x: functools.partial(f, x)()]
)
def test_cpp_that_is_called_unseen_finds_no_memory_behind_a_computed_value(layer, xs, call):
    def example(x):
        return call(torch._C._data_address, layer(x)) != 0

    assert example(xs[0]) and not td.autobatch(example, trace=False)(xs).any()


def test_an_infinite_gradient_may_be_nan_after_a_convolution_but_stays_in_its_example():
    layer = nn.Conv2d(1, 2, 3, padding=1)
    images = [torch.randn(1, n, 6, requires_grad=True) for n in range(4, 20)]

    def corner(x):
        return layer(x)[0, 0, 0]

    weights = torch.tensor([torch.inf] + [1] * 15)
    looped = torch.autograd.grad(torch.stack(list(map(corner, images))), images, weights)
    batched = torch.autograd.grad(td.autobatch(corner)(images), images, weights)
    assert looped[0].isnan().sum() < batched[0].isnan().sum()
    assert_close(batched[1:], looped[1:])


@pytest.mark.parametrize("is_detached", [False, True])
def test_a_model_that_keeps_its_marked_methods_result_is_freed_if_it_detaches_it(xs, is_detached):
    class Model(nn.Linear):
        @td.batched
        def cell(self, x):
            return super().forward(x).tanh()

        def forward(self, x):
            return self.cell(self.cell(x))

    result = td.autobatch(model := Model(4, 4), stack=False)(xs)[0]
    model.kept, reference = result.detach() if is_detached else result, weakref.ref(model)
    del model, result
    while gc.collect():
        pass
    assert (reference() is None) == is_detached


def test_a_warning_points_at_the_line_that_calls_the_model(layer, xs):
    seen = []

    def example(x):
        seen.append(len(seen))
        return layer(x).sum().item() + len(seen)

    model = td.autobatch(example)
    with pytest.warns(UserWarning, match="one after another") as caught:
        model([xs[0]] * 16)
    assert {x.filename for x in caught} == {__file__}
