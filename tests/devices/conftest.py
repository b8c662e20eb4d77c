"""These tests run on the device that pytest's `--device` names. Only "sim" can count."""

import pytest
import torch

collect_ignore = ["simdevice.py"]


@pytest.fixture(scope="session")
def device(request):
    if (name := request.config.getoption("device")) == "sim":
        import simdevice

        simdevice.forbid_in_children()
    return torch.empty(0, device=name).device


@pytest.fixture
def sim(device):
    if device.type != "sim":
        pytest.skip("needs the simulated device")
    import simdevice

    yield simdevice
    assert not simdevice.take_assert()


@pytest.fixture
def counts(sim):
    """What a function launches, copies and waits for, once it has run before."""

    def counts(function, *args):
        function(*args)
        with sim.counting() as found:
            function(*args)
        return found

    return counts
