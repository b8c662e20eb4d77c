import copy

import pytest
import torch
from models import TREES, Encoder, assert_like_loop, gradients
from torch import nn
from torch.testing import assert_close

import treefold as td

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=cuda)])
@pytest.mark.parametrize("woven", [False, True])
def test_everything_follows_the_parameters(device, woven):
    model = td.autobatch(Encoder())
    batch = [model.weave(tree) for tree in TREES] if woven else TREES

    def outcome(model):
        result = model(batch)
        return [result, *gradients(result, model.parameters())]

    expected, actual = outcome(model), outcome(copy.deepcopy(model).to(device))
    assert [(x.device.type, x.shape) for x in actual] == [(device, x.shape) for x in expected]
    if device != "meta":
        assert_close(actual, expected, check_device=False)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=cuda)])
def test_constants_and_results_go_to_the_chosen_device(device):
    add, on_host, there = td.batched(torch.add), torch.ones(()), torch.ones((), device=device)
    model = td.autobatch(lambda x: ([add(add(there, there), add(on_host, x))], 1), device=device)
    sums, ones = model([1.0, 2.0])
    assert {x.device.type for x in (sums.values, sums.offsets, ones)} == {device}


@cuda
def test_autocast_on_a_gpu():
    with torch.autocast("cuda", torch.float16):
        assert_like_loop(Encoder().cuda(), [TREES[0], TREES[2]], atol=0.02, rtol=0.02)


@cuda
def test_probes_leave_the_random_state_of_a_gpu_alone():
    model, results = td.autobatch(Encoder(nn.Sequential(nn.Linear(8, 4), nn.Dropout())).cuda()), []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(model(TREES))
    assert_close(*results)
