import pytest
import torch

torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=60, help="random programs per property test")


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("seeds")))


@pytest.fixture(autouse=True)
def _same_random_state():
    torch.manual_seed(0)


@pytest.fixture
def options():
    """Those of the models in property tests."""
    return {}
