import pytest

from treefold._compile.fuser import Fuser


@pytest.fixture
def walks(monkeypatch):
    """For each call into compiled code, the names of its operations and its number of steps.

    The counts cannot tell which steps shared a call.
    """
    found, original = [], Fuser._walk

    def noting(self, execution, steps, bound):
        original(self, execution, steps, bound)
        found.append(({execution.signatures[kind].name for kind in bound}, len(steps)))

    monkeypatch.setattr(Fuser, "_walk", noting)
    return found
