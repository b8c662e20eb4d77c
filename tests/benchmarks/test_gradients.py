import gradients
import pytest
import torch


def test_each_program_agrees_with_the_loop_and_is_timed(capsys, monkeypatch):
    pytest.importorskip("torchdiffeq")
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(gradients, "WARM_UP", 1)
    gradients.main(["--batch-size", "2", "--steps", "1"])
    _, _, *rows = capsys.readouterr().out.splitlines()
    names = [line.split()[1].rstrip(",") for line in rows]
    assert names == ["clipping", "clipping", "maml", "dopri5", "maml"]
    assert all("x |" in line for line in rows)
