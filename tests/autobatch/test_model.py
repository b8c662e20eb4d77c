"""`autobatch`: its arguments, its results, and its life as a module."""

import numpy as np
import pytest
import torch
from models import TREES, Encoder, assert_like_loop, assert_same, loop, steps
from programs import Gated, Pair
from torch import nn
from torch.testing import assert_close

import treefold as td

double = td.batched(lambda x: 2 * x)
add = td.batched(torch.add)


def test_it_maps_over_positional_arguments():
    model = td.autobatch(lambda a, b, *, c: add(add(a, b), c))
    assert model(torch.tensor([1, 2]), iter([10, 20]), c=100).tolist() == [111, 122]
    groups = td.Ragged(torch.ones(3), torch.tensor([0, 1, 3]))
    assert td.autobatch(lambda group: double(len(group)))(groups).tolist() == [2, 4]


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((), TypeError, "needs a batch"),
        ((3,), TypeError, "one item per example"),
        (({"a": 1},), TypeError, "one item per example"),
        (([1], [1, 2]), ValueError, r"different numbers of examples: \[1, 2\]"),
    ],
)
def test_what_is_no_batch_is_refused(args, error, message):
    with pytest.raises(error, match=message):
        td.autobatch(add)(*args)


def test_limits():
    assert [rows for _, rows in steps(td.autobatch(double, max_rows=2), range(5))] == [2, 2, 1]
    assert len(td.autobatch(Encoder(), max_calls=9)(TREES)) == 4
    with pytest.raises(RuntimeError, match="more than 8 calls"):
        td.autobatch(Encoder(), max_calls=8)(TREES)
    with pytest.raises(ValueError, match="max_rows"):
        td.autobatch(double, max_rows=0)


def test_it_holds_the_owner_of_a_method():
    encoder = Encoder()
    model = td.autobatch(encoder.forward)
    assert model.module is encoder and list(model.state_dict()) == list(encoder.state_dict())


def test_train_and_eval_reach_the_operations():
    model = td.autobatch(Encoder(nn.Sequential(nn.Linear(8, 4), nn.Dropout(1.0))))
    assert not model([(1, 2)]).any()
    assert model.eval() is model and model([(1, 2)]).all()
    assert not any(x.training for x in [model, model.module, model.module.join])
    assert not model.train()([(1, 2)]).any()


def test_double_after_running():
    encoder = Encoder()
    td.autobatch(encoder)(TREES)
    assert td.autobatch(encoder).double()(TREES).dtype == torch.float64
    assert_like_loop(encoder)


def test_one_batch_may_run_inside_an_operation():
    inner = td.autobatch(Encoder())
    encode = td.batched(lambda ids: inner([TREES[i] for i in ids.tolist()]))
    assert_same(td.autobatch(encode)(range(4)), loop(inner.module), inner.parameters())


@pytest.mark.parametrize("woven", [False, True])
def test_results_of_every_structure(woven):
    def describe(n):
        members = [double(i) for i in range(n)]
        return {
            "record": Gated(double(n), Pair(n / 2, n > 0)),
            "mixed": double(0.5) if n else 0,
            "array": np.full(2, n / 2),
            "pairs": [(x, f"#{i}") for i, x in enumerate(members)],
            "nested": [members[:i] for i in range(n)],
            "text": str(n),
            "nothing": None,
        }

    model = td.autobatch(describe)
    result = model([model.weave(n) for n in (2, 0)] if woven else [2, 0])
    assert_close(result["record"].value, torch.tensor([4, 0]))
    assert_close(result["record"].gate, Pair(torch.tensor([1.0, 0]), torch.tensor([True, False])))
    assert_close(result["mixed"], torch.tensor([1.0, 0]))
    assert_close(result["array"], torch.tensor([[1.0, 1], [0, 0]]))
    numbers, labels = result["pairs"]
    assert ([x.tolist() for x in numbers], labels) == ([[0, 2], []], [["#0", "#1"], []])
    assert [[x.tolist() for x in inner] for inner in result["nested"]] == [[[], [0]], []]
    assert (result["text"], result["nothing"]) == (["2", "0"], [None, None])


def test_a_number_takes_the_dtype_of_tensors_beside_it():
    half = torch.ones((), dtype=torch.half)
    result = td.autobatch(lambda x: double(x) if x is half else x)([3, half, 0.5])
    assert_close(result, torch.tensor([3, 2, 0.5], dtype=torch.half))


def test_dicts_are_stacked_by_key():
    result = td.autobatch(lambda x: x)([{"a": 1, "b": 2}, {"b": 3, "a": 4}])
    assert {key: x.tolist() for key, x in result.items()} == {"a": [1, 4], "b": [2, 3]}


@pytest.mark.parametrize("odd", [(1, 2), [1], None, torch.ones(2)])
def test_results_that_differ_need_stack_false(odd):
    def function(i):
        return odd if i == 2 else double(i)

    with pytest.raises(ValueError, match="stack=False") as caught:
        td.autobatch(function)(range(4))
    assert caught.value.example_index == 2
    assert_close(td.autobatch(function, stack=False)(range(3)), [*torch.tensor([0, 2]), odd])


def test_an_unstacked_result_may_have_any_depth():
    def chain(depth):
        result = ()
        for i in range(depth):
            result = double(i), result
        return result

    assert td.autobatch(chain, stack=False)([3000])[0][1][0] == 2 * 2998


def test_an_empty_batch_gives_zero_rows_once_types_are_known():
    encoder = Encoder()
    model = td.autobatch(lambda tree: (encoder(tree), [encoder(tree)]))
    with pytest.raises(ValueError, match="has not run yet"):
        model([])
    model(TREES)
    roots, lists = model([])
    assert roots.shape == lists.values.shape == (0, 4) and len(lists) == 0
    assert td.autobatch(encoder, stack=False)([]) == []


def test_an_empty_batch_follows_a_change_of_dtype():
    model = td.autobatch(Encoder())
    model(TREES)
    assert model.double()([]).dtype == torch.float64


def test_results_can_be_changed_in_place():
    inputs = torch.ones(2, 3)
    a, b, c = td.autobatch(lambda x: (y := double(x), y, x))(inputs)
    a += 1
    c += 1
    assert (b == 2).all() and (inputs == 1).all()


def test_setting_an_attribute_reaches_the_module():
    model = td.autobatch(nn.Dropout(0.5))
    model.p = 0.1
    assert model.module.p == 0.1
