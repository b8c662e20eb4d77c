"""`make gpu` runs the device tests and then each benchmark, or says why it cannot."""

import gpu
import pytest


def test_without_a_gpu_nothing_runs(monkeypatch):
    monkeypatch.setattr(gpu, "has_gpu", lambda: False)
    with pytest.raises(SystemExit, match="Nothing was run"):
        gpu.main()


def test_a_failed_test_fails_the_run_but_spares_no_benchmark(monkeypatch):
    commands = []
    monkeypatch.setattr(gpu, "has_gpu", lambda: True)
    monkeypatch.setattr(gpu, "passes", lambda _, *x: commands.append(x) or "pytest" not in x)
    with pytest.raises(SystemExit) as stopped:
        gpu.main()
    assert stopped.value.code and all("cuda" in x for x in commands)
    assert [x[0].name for x in commands[1:] if x[0].exists()] == ["zoo.py", "field.py", "sst.py"]
