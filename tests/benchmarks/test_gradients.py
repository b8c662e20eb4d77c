import gradients
import pytest
import torch


def test_each_program_agrees_with_the_loop_and_is_timed(capsys, monkeypatch):
    pytest.importorskip("torchdiffeq")
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(gradients, "WARM_UP", 1)
    gradients.main(["--batch-size", "2", "--steps", "1"])
    *timed, against_vmap = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in timed] == ["clipping", "clipping", "maml", "dopri5"]
    assert all("x the loop" in line for line in timed)
    assert "torch.vmap" in against_vmap
