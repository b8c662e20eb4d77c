import contextlib
import copy
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from models import TREES, Encoder, gradients
from torch.nn.attention import SDPBackend, sdpa_kernel

import treefold as td
from treefold._device.transfers import HOST, moved
from treefold._torch.mode import current_mode
from treefold._torch.settings import current_settings, have_switched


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


@contextlib.contextmanager
def matmul_precision(value):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(value)
    yield
    torch.set_float32_matmul_precision(before)


SETTINGS = {
    "tf32": (
        lambda: torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        lambda: torch.backends.cudnn.allow_tf32,
    ),
    "matmul": (lambda: matmul_precision("high"), torch.get_float32_matmul_precision),
    "attention": (
        lambda: sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], set_priority=True),
        lambda: torch._C._get_sdp_priority_order()[0],
    ),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_step_runs_under_the_settings_of_its_call(name):
    (block, read), seen = SETTINGS[name], []
    operation, before = td.batched(lambda x: seen.append(read()) or x @ torch.eye(2)), read()
    with block():
        inside = read()

    def example(x):
        with block():
            return operation(x)

    td.autobatch(example)([torch.ones(2)] * 3)
    assert set(seen) == {inside} != {before} == {read()}


def test_a_server_works_on_its_creators_stream(monkeypatch):
    """A stream belongs to a thread, and is played here by a thread's local variable."""
    local, seen = threading.local(), []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    for name, function in {
        "_cuda_getDevice": lambda: 0,
        "_cuda_getCurrentStream": lambda _: getattr(local, "stream", (0, 0, 1)),
        "_cuda_setStream": lambda *stream: setattr(local, "stream", stream),
    }.items():
        monkeypatch.setattr(torch._C, name, function, raising=False)
    local.stream = 7, 1, 1
    with td.autobatch(td.batched(lambda x: seen.append(local.stream) or x)).serve() as server:
        server.submit(torch.ones(2)).result()
    assert set(seen) == {(7, 1, 1)}


def test_torchs_own_change_of_the_attention_order_is_no_effect():
    """On CUDA, the first call of attention puts the kernels in the order that suits the device."""
    before = torch._C._get_sdp_priority_order()
    try:
        settings = current_settings()
        torch._C._set_sdp_priority_order(before[::-1])
        assert not have_switched(settings)
        with sdpa_kernel(SDPBackend.MATH):
            assert have_switched(settings)
    finally:
        torch._C._set_sdp_priority_order(before)
