import re

import pytest


def test_it_learns_from_a_worker_and_writes_no_files(tmp_path, monkeypatch, capsys):
    pytest.importorskip("lightning")
    import lightning_trainer

    monkeypatch.chdir(tmp_path)
    lightning_trainer.main(["--epochs", "2"])
    assert float(re.search(r"validation accuracy (.*)%", capsys.readouterr().out)[1]) > 70
    assert not any(tmp_path.iterdir())
