"""`batched` and `shared`: the wrapper, its arguments and its results."""

import copy
import pickle
from collections import OrderedDict

import numpy as np
import pytest
import torch
from models import TREES, Encoder, assert_like_loop, loop, steps
from programs import Gated, Pair
from torch import nn
from torch.testing import assert_close

import treefold as td


@td.batched
def double(x):
    """Twice as much."""
    return 2 * x


class Methods(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.cell = nn.Embedding(10, 4), nn.Linear(8, 4)
        self.leaf = td.batched(self.look_up)

    def look_up(self, words):
        return self.table(words)

    @td.batched
    def join(self, left, right):
        return self.cell(torch.cat([left, right], 1)).tanh()

    def forward(self, tree):
        return self.join(*map(self, tree)) if isinstance(tree, tuple) else self.leaf(tree)


def test_state_dict_keys_do_not_change():
    plain, model = Encoder(nn.BatchNorm1d(8), lambda x: x), td.autobatch(Encoder(nn.BatchNorm1d(8)))
    assert list(model.state_dict()) == list(plain.state_dict())
    assert list(dict(model.named_parameters())) == list(dict(plain.named_parameters()))
    for assign in (False, True):
        model.load_state_dict(plain.state_dict(), assign=assign)
        assert_close(nn.Sequential(model).state_dict(), nn.Sequential(plain).state_dict())


def test_attributes_forward_to_an_untouched_module():
    layer = nn.Linear(2, 3)
    wrapper = td.batched(layer)
    assert wrapper.module is layer and wrapper.weight is layer.weight and wrapper.in_features == 2
    assert type(layer) is nn.Linear and layer(torch.ones(5, 2)).shape == (5, 3)
    wrapper.bias = None
    assert layer.bias is None
    assert not hasattr(wrapper, "missing")
    assert (double.__name__, double.__doc__) == ("double", "Twice as much.")


def test_decorated_methods():
    assert_like_loop(Methods())
    assert steps(td.autobatch(Methods()), TREES)[1:] == [("join", 4), ("join", 2), ("join", 1)]


def test_autobatch_holds_the_owner_of_a_decorated_method():
    owner = Methods()
    assert td.autobatch(owner.join).module is owner


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("make", [Encoder, Methods, lambda: Methods().forward])
def test_a_copy_has_weights_of_its_own(make, clone):
    model = td.autobatch(make())
    expected, other = model(TREES), clone(model)
    for weight in model.parameters():
        nn.init.zeros_(weight)
    assert_close(other(TREES), expected)
    other(TREES).sum().backward()
    assert all(weight.grad is not None for weight in other.parameters())
    assert all(weight.grad is None for weight in model.parameters())


def test_a_decorated_function_pickles_by_name():
    assert copy.deepcopy(double) is double


def test_inside_an_operation_it_is_a_plain_call():
    outer = td.batched(lambda x: double(x.sum(1)), name="outer")
    assert td.autobatch(outer)(torch.ones(3, 2)).tolist() == [4, 4, 4]
    assert steps(td.autobatch(outer), torch.ones(3, 2)) == [("outer", 3)]


def test_two_wrappers_of_one_module_are_one_operation():
    layer = nn.Linear(2, 2)
    a, b = td.batched(layer), td.batched(td.batched(layer))
    assert len(steps(td.autobatch(lambda x: (a(x), b(x))), torch.ones(3, 2))) == 1


@pytest.mark.parametrize("wrap", [td.batched, td.autobatch])
@pytest.mark.parametrize("wrong", [nn.Linear, 3])
def test_only_callable_instances_are_wrapped(wrap, wrong):
    with pytest.raises(TypeError, match="module instance"):
        wrap(wrong)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (3, torch.int64),
        (np.int32(3), torch.int64),
        (True, torch.bool),
        (np.True_, torch.bool),
        (0.1, torch.float64),
        (np.float32(0.5), torch.float64),
        (np.ones((2, 0), np.float32), torch.float64),
        (np.arange(3, dtype=np.uint8)[::-1], torch.uint8),
        (torch.ones(2), torch.float32),
    ],
)
def test_constants_take_the_promised_dtype(value, dtype):
    same = td.batched(nn.Identity())
    same.register_buffer("weight", torch.ones(1).double())
    model, expected = td.autobatch(same), torch.tensor(np.asarray(value).tolist(), dtype=dtype)
    for actual in same(value), model([value])[0], model([model.weave(value)])[0]:
        assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    "pack",
    [
        lambda a, b: (a, (b,)),
        Pair,
        Gated,
        lambda a, b: {"a": a, 2: Pair(b, ())},
        lambda a, b: OrderedDict(z=a, y=b),
    ],
)
def test_containers_go_item_by_item(pack):
    same = td.batched(lambda x: x)
    actual = td.autobatch(lambda x: same(same(pack(x, x + 0.5))))([1, 2])
    assert repr(actual) == repr(pack(torch.tensor([1, 2]), torch.tensor([1.5, 2.5])))


def test_an_operation_may_return_none():
    pair = td.batched(lambda x: (x, None))
    assert td.autobatch(lambda x: pair(x)[1] is None)([1]).item()


def test_an_operation_may_return_what_torch_does():
    largest = td.batched(lambda x: x.max(1))
    result = td.autobatch(largest)(torch.tensor([[1, 5], [7, 2]]))
    assert (result.values.tolist(), result.indices.tolist()) == ([5, 7], [1, 0])


def test_the_order_of_keywords_does_not_split_a_step():
    minus = td.batched(lambda *, a, b: a - b)
    model = td.autobatch(lambda x: [minus(a=x, b=1), minus(b=x, a=1)])
    assert model([5]).values.tolist() == [4, -4]
    assert len(steps(model, [5])) == 1


ONES = torch.ones(2)


@pytest.mark.parametrize(
    ("a", "b", "together"),
    [
        ("x", "x", True),
        ("x", None, False),
        (td.shared(1000), td.shared(int("1000")), True),
        (td.shared(1), td.shared(1.0), False),
        (td.shared((1,)), td.shared((True,)), False),
        (td.shared(0.0), td.shared(-0.0), False),
        (td.shared(ONES), td.shared(ONES), True),
        (td.shared(ONES), td.shared(ONES.clone()), False),
        (td.shared([1]), td.shared([1]), False),
    ],
)
def test_whole_arguments_group_calls(a, b, together):
    length = td.batched(lambda x, whole: x * len(repr(whole)))
    model = td.autobatch(lambda whole: length(1, whole))
    assert_close(model([a, b]), loop(lambda whole: length(1, whole), [a, b]))
    assert len(steps(model, [a, b])) == (1 if together else 2)


def test_a_closure_variable_that_changes_after_the_call_is_read_as_it_was():
    def function(x):
        for k in (2.0, 3.0):
            x = td.batched(lambda v: v * k)(x)  # noqa: B023
        return x

    assert td.autobatch(function)([1.0, 2.0]).tolist() == [6, 12]


def test_a_parametrization_belongs_on_the_module():
    with pytest.raises(TypeError, match=r"\.module"):
        nn.utils.parametrizations.weight_norm(td.batched(nn.Linear(2, 2)))


def test_a_stacked_flag_points_to_shared():
    with pytest.raises(TypeError) as caught:
        td.autobatch(lambda x: td.batched(torch.softmax)(x, dim=-1))(torch.ones(1, 2))
    assert "td.shared" in caught.value.__notes__[-1]
