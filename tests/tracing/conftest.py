import pytest


@pytest.fixture(autouse=True)
def _batched(always_batched):
    """These models are tiny, and a plain loop would pass every test."""
