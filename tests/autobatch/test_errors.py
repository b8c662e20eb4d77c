"""An error keeps its class and traceback, names its example and operation, and breaks nothing."""

import pytest
import torch
from models import TREES, Encoder, assert_like_loop
from torch import nn

import treefold as td


def notes(caught):
    return "\n".join(caught.value.__notes__)


def test_an_error_in_the_examples_own_code():
    with pytest.raises(ZeroDivisionError) as caught:
        td.autobatch(lambda x: 1 / x)([1, 2, 0, 3])
    assert caught.value.example_index == 2
    assert "example:   2 (of 4" in notes(caught)
    assert caught.traceback[-1].name == "<lambda>"


@pytest.mark.parametrize("index", [0, 1, 4])
@pytest.mark.parametrize("source", ["first batch", "later batch", "weaves"])
def test_an_error_inside_a_batched_call(source, index):
    encoder = Encoder()
    model, batch = td.autobatch(encoder), [*TREES[:index], (99, 1), *TREES[index:]]
    if source != "first batch":
        model(TREES)
    if source == "weaves":
        batch = [model.weave(tree) for tree in batch]
    with pytest.raises(IndexError) as caught:
        model(batch)
    assert caught.value.example_index == index
    assert f"example:   {index} (of 5" in notes(caught)
    assert "operation: leaf, called with int64[]" in notes(caught)
    assert_like_loop(encoder)


def test_a_wrong_shape_names_the_types():
    model = td.autobatch(td.batched(nn.Linear(2, 2), name="layer"))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as caught:
        model([torch.ones(2), torch.ones(3)])
    assert caught.value.example_index == 1
    assert "layer, called with float32[3]" in notes(caught)


def test_an_error_of_the_whole_step_blames_no_example():
    small = td.batched(lambda x: x + torch.arange(2)[: len(x)], name="small")
    with pytest.raises(RuntimeError) as caught:
        td.autobatch(small)([1, 2, 3])
    assert "none fails alone" in notes(caught) and "small" in notes(caught)
    assert not hasattr(caught.value, "example_index")


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x.sum(), ValueError, "one row per call"),
        (lambda x: x[:1], ValueError, "one row per call"),
        (lambda x: [x], TypeError, "not list"),
        (lambda x: (x, 1), TypeError, "not int"),
        (lambda x: torch.ones(len(x), int(x.max())), RuntimeError, "must not depend on the values"),
    ],
)
def test_wrong_results_are_refused(function, error, message):
    with pytest.raises(error, match=message) as caught:
        td.autobatch(td.batched(function, name="wrong", mixes_rows=True))([1, 2])
    assert "operation: wrong" in notes(caught)


def test_the_model_works_after_an_interrupt():
    def interrupt(*_):
        raise KeyboardInterrupt

    encoder = Encoder()
    td.autobatch(encoder)(TREES)
    with encoder.join.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        td.autobatch(encoder)(TREES)
    assert_like_loop(encoder)
