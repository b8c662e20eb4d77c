"""These tests run on the device that `--device` names. Only the simulated one can count."""

import sys

import pytest
import torch

collect_ignore = ["simdevice.py"]


@pytest.fixture(scope="session")
def device(request):
    if simdevice := sys.modules.get("simdevice"):
        simdevice.forbid_in_children()
    return torch.empty(0, device=request.config.getoption("device")).device


@pytest.fixture
def sim(device):
    if not (simdevice := sys.modules.get("simdevice")):
        pytest.skip("needs the simulated device")
    yield simdevice
    assert not simdevice.take_assert()


@pytest.fixture
def count(request):
    """What a function launches, copies and waits for, once it has run before.

    On a real device it is None, and a test checks only values.
    """
    if "simdevice" not in sys.modules:
        return None
    sim = request.getfixturevalue("sim")

    def count(function, *args):
        for _ in range(2):  # the second may try lockstep
            function(*args)
        with sim.counting() as found:
            function(*args)
        return found

    return count
