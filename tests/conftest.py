import os
import shutil

import pytest
import torch

from treefold._plan import recycling
from treefold._record import shortcuts
from treefold._run import weights
from treefold._torch import random_state

torch.set_num_threads(1)
weights.MIN_DEFERRED = 0  # the tests' layers are small, and should take the path of large ones


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=60, help="random programs per property test")
    parser.addoption("--fused", type=int, default=2, help="how many of those run with fuse=True")
    parser.addoption("--device", help="run tests/devices on this one, such as sim or cuda")


def pytest_ignore_collect(collection_path, config):
    """The simulated device cannot be undone, so `test_devices.py` gives it a process."""
    return (collection_path.name == "devices" and not config.getoption("device")) or None


def pytest_runtest_setup(item):
    if item.get_closest_marker("fuses") and (os.name == "nt" or not shutil.which("c++")):
        pytest.skip("fusing needs GCC or Clang")


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("seeds")))


@pytest.fixture(autouse=True)
def _same_random_state():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _only_helper_threads(request, monkeypatch):
    """The time of the test runner's own thread must not look like that of one that draws."""
    if not request.node.get_closest_marker("threads"):
        monkeypatch.setattr(random_state, "_has_helper_threads", lambda: True)


@pytest.fixture
def options(request, seed, monkeypatch):
    """Those of the models in property tests, which also take the paths meant for large batches."""
    monkeypatch.setattr(shortcuts, "_AFTER_CALLS", 1 + seed % 3)
    monkeypatch.setattr(shortcuts, "_AFTER_TORCH_CALLS", 1 + seed % 4)
    monkeypatch.setattr(recycling, "_MIN_RECYCLED", 0)
    monkeypatch.setattr(weights, "MIN_DEFERRED", 2**12 * (seed % 5 == 4))
    return {"fuse": seed < request.config.getoption("fused")}
