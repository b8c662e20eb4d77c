import math

import pytest

from treefold._tuning import thresholds


@pytest.fixture(autouse=True)
def _in_lockstep(always_batched, monkeypatch):
    """Take lockstep whatever it costs, as these models are tiny."""
    monkeypatch.setattr(thresholds, "lockstep_dearness", math.inf)
