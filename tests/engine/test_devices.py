import copy
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from models import TREES, Encoder, gradients

import treefold as td
from treefold._device.transfers import HOST, moved
from treefold._torch.mode import current_mode


@pytest.mark.parametrize("device", ["sim", "cuda"])
def test_on_a_device(device, request):
    """The simulated one cannot be undone, so each gets a process of its own."""
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    is_pips = (Path(torch.__file__).parent / "include/c10").is_dir() and sys.platform == "linux"
    suits = is_pips and torch.__version__.startswith("2.13") and shutil.which("c++")
    if device == "sim" and not (suits and torch.version.cuda is None):
        pytest.skip("the simulated device needs Linux, a compiler and a CPU build of torch 2.13")
    seeds = str(request.config.getoption("seeds") // 3)
    command = [sys.executable, "-m", "pytest", "-q", "--device", "cuda", "--seeds", seeds]
    command += ["-p", "simdevice"] * (device == "sim")
    run = subprocess.run(
        [*command, Path(__file__).parents[1] / "devices"], capture_output=True, text=True
    )
    assert not run.returncode, run.stdout + run.stderr


@pytest.mark.parametrize("woven", [False, True])
def test_everything_follows_the_parameters(woven, device="meta"):
    model = td.autobatch(Encoder())
    batch = [model.weave(tree) for tree in TREES] if woven else TREES

    def outcome(model):
        result = model(batch)
        return [result, *gradients(result, model.parameters())]

    expected, actual = outcome(model), outcome(copy.deepcopy(model).to(device))
    assert [(x.device.type, x.shape) for x in actual] == [(device, x.shape) for x in expected]


def test_constants_and_results_go_to_the_chosen_device(device="meta"):
    add, on_host, there = td.batched(torch.add), torch.ones(()), torch.ones((), device=device)
    model = td.autobatch(lambda x: ([add(add(there, there), add(on_host, x))], 1), device=device)
    sums, ones = model([1.0, 2.0])
    assert {x.device.type for x in (sums.values, sums.offsets, ones)} == {device}


def test_autocast_on_apples_gpus_is_noticed():
    torch.set_autocast_enabled("mps", True)
    try:
        assert dict(current_mode().autocast).keys() == {"mps"}
    finally:
        torch.set_autocast_enabled("mps", False)


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_only_a_copy_to_apples_gpus_waits(kind):
    x = Mock(device=HOST, is_cpu=True, is_pinned=lambda: False)
    moved(x, device := torch.device(kind))
    x.to.assert_called_once_with(device, non_blocking=kind != "mps")
