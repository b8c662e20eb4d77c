"""Deferring the weights' gradients follows whatever an operation does with them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from models import TREES, Encoder, assert_like_loop
from torch import nn

import treefold as td

pytestmark = pytest.mark.usefixtures("small_weights_deferred")


class Cell(nn.Linear):
    """Does the same in another way in the steps of one row, which come last."""

    def __init__(self, other_way):
        super().__init__(8, 4)
        self.other_way = other_way

    def forward(self, x):
        return (self.other_way if len(x) == 1 else F.linear)(x, self.weight, self.bias).tanh()


def in_another_thread(*args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(F.linear, *args).result()


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w, b: F.linear(x.view(-1, w.shape[1]), w, b),
        lambda x, w, b: F.linear(x, torch.cat([w]), b),
        lambda x, w, b: F.linear(x, torch.mul(torch.ones(()), other=w), b),
        in_another_thread,
    ],
)
def test_a_weight_can_be_used_in_a_new_way_in_a_later_step(use):
    encoder = Encoder(Cell(use))
    assert_like_loop(encoder)
    assert {type(weight) for weight in encoder.parameters()} == {nn.Parameter}


def test_an_interrupted_step_leaves_plain_parameters():
    def interrupt(*_):
        raise KeyboardInterrupt

    encoder = Encoder(Cell(interrupt))
    with pytest.raises(KeyboardInterrupt):
        td.autobatch(encoder)(TREES)
    assert {type(weight) for weight in encoder.parameters()} == {nn.Parameter}
