"""Pending values, and changes in place."""

import numpy as np
import pytest
import torch
from models import TREES, Encoder, Outside, assert_same, loop
from torch import nn
from torch.testing import assert_close

import treefold as td

double = td.batched(lambda x: 2 * x)


def test_a_pending_value_knows_its_type():
    def describe(x):
        y = double(x)
        return isinstance(y, torch.Tensor), y.shape, y.dtype, y.device, len(y)

    x = torch.ones(2, 3, dtype=torch.half)
    assert td.autobatch(describe, stack=False)([x]) == [describe(x)]


def test_a_value_kept_past_its_batch_acts_as_its_tensor():
    encoder, kept = Encoder(), []
    td.autobatch(lambda tree: kept.append(encoder(tree)))(TREES)
    expected = loop(encoder)
    assert kept[0].tolist() == pytest.approx(expected[0].tolist(), abs=1e-6)
    assert repr(kept[0]).startswith("tensor(")
    assert_close(double(kept[1]), 2 * expected[1])
    assert_close(td.autobatch(double)(kept), 2 * expected)
    assert_same(torch.stack(kept), expected, encoder.parameters())


def test_a_value_from_a_failed_batch_raises():
    kept = Outside()
    with pytest.raises(ZeroDivisionError):
        td.autobatch(lambda x: kept.append(double(1 / x)))([1, 0])
    with pytest.raises(RuntimeError, match="never computed"):
        kept[0] + 1


@pytest.mark.parametrize("use", [double, lambda x: x])
def test_a_value_of_an_earlier_example_serves_as_in_a_loop(use):
    kept = []
    found = td.autobatch(lambda x: kept.append(double(x)) or use(kept[0]))([1, 2])
    assert kept == [2, 4] and found.tolist() == [use(kept[0])] * 2


@pytest.mark.parametrize(
    "hide",
    [lambda y: td.batched(torch.add)(1, td.shared(y)), lambda y: td.batched(lambda x: x + y)(1)],
)
def test_a_hidden_value_raises(hide):
    with pytest.raises(RuntimeError, match="Pass it as an argument"):
        td.autobatch(lambda x: hide(double(x)))([1])


def test_a_reused_numpy_buffer_is_copied():
    buffer = np.zeros(1, np.float32)
    alias = torch.from_numpy(buffer)

    def function(x):
        buffer[0] = x
        return double(buffer), double(alias)

    assert [x.tolist() for x in td.autobatch(function)([1, 2])] == [[[2], [4]]] * 2


def test_a_recorded_tensor_may_change():
    add = td.batched(torch.add)

    def function(x, how):
        y = add(1.0, how(x))
        x += 1
        return y

    assert td.autobatch(function)([torch.ones(())], how=lambda x: x).tolist() == [2]
    assert td.autobatch(function)([torch.ones(())], how=td.shared).tolist() == [2]


@pytest.mark.parametrize("woven", [False, True])
def test_an_operation_that_writes_to_its_argument_acts_as_in_the_loop(woven):
    encoder, relu = Encoder(), td.batched(nn.ReLU(inplace=True))

    def function(word):
        x = encoder(word)
        before = double(x)
        return before, relu(x), double(x), x

    model = td.autobatch(function)
    actual = torch.cat(model([model.weave(1), model.weave(2)] if woven else [1, 2]), 1)
    assert_same(actual, loop(lambda word: torch.cat(function(word)), [1, 2]), encoder.parameters())


def test_an_operation_may_write_to_a_real_tensor_of_its_example():
    model, inputs = td.autobatch(td.batched(torch.relu_)), [-torch.ones(3), -torch.ones(3)]
    assert not model(inputs).any() and not torch.stack(inputs).any()
    assert not model(rows := -torch.ones(2, 3)).any() and not rows.any()
