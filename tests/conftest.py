import dataclasses
import gc
import math
import os
import shutil

import harness
import pytest
import torch

from treefold import _tuning
from treefold._tuning import thresholds

torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=25, help="random programs per property test")
    parser.addoption("--fused", type=int, default=2, help="how many of those run with fuse=True")
    parser.addoption("--compile", action="store_true", help="make the default compile all, at once")
    parser.addoption("--device", help="run tests/devices on this one, such as cuda")


def pytest_ignore_collect(collection_path, config):
    """The simulated device cannot be undone, so `test_devices.py` gives it a process."""
    return (collection_path.name == "devices" and not config.getoption("device")) or None


def pytest_collection_finish():
    """Keep the tests and all that they import out of the many garbage collections to come."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    has_compiler = os.name != "nt" and shutil.which(os.environ.get("CXX", "c++").split()[0])
    if item.get_closest_marker("fuses") and not has_compiler:
        pytest.skip("fusing needs GCC or Clang")


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("seeds")))


@pytest.fixture(autouse=True)
def _compile_at_once_if_asked(request, monkeypatch):
    if request.config.getoption("compile") and not request.node.get_closest_marker(
        "on_default_path"
    ):
        monkeypatch.setattr(thresholds, "seconds_before_compiling", 0)
        monkeypatch.setattr(thresholds, "kernel_nodes", 1)


@pytest.fixture(autouse=True)
def _quick_benchmarks(monkeypatch):
    monkeypatch.setattr(harness, "SETTLING", 0)


@pytest.fixture(autouse=True)
def _same_random_state():
    torch.manual_seed(0)


@pytest.fixture
def counts():
    """Give the counts of the paths that batches take, from zero."""
    for field in dataclasses.fields(_tuning.counts):
        setattr(_tuning.counts, field.name, 0)
    return _tuning.counts


@pytest.fixture
def small_weights_deferred(monkeypatch):
    """Make small layers defer their weights' gradients, as large ones do."""
    monkeypatch.setattr(thresholds, "deferred_weight", 0)


@pytest.fixture
def always_batched(monkeypatch):
    """Keep batching a model that is too small to gain from it."""
    monkeypatch.setattr(thresholds, "loss_before_loop", math.inf)


@pytest.fixture
def options(request, seed, monkeypatch):
    """Give the options of the models in property tests.

    Two seeds in five run on the defaults. The others take the paths meant for large batches,
    and one in ten traces no unmarked code.
    """
    if seed % 5 < 3:
        monkeypatch.setattr(thresholds, "shortcut_calls", 1 + seed % 3)
        monkeypatch.setattr(thresholds, "shortcut_torch_calls", 1 + seed % 4)
        monkeypatch.setattr(thresholds, "recycled_numbers", 0)
        monkeypatch.setattr(thresholds, "matcher_calls", 1 + seed % 2)
        monkeypatch.setattr(thresholds, "message_numbers", 0)
        monkeypatch.setattr(thresholds, "carried_numbers", 1)
        request.getfixturevalue("always_batched")
        request.getfixturevalue("small_weights_deferred")
    return {"fuse": seed < request.config.getoption("fused") or None, "trace": seed % 10 != 7}
