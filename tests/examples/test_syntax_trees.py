import re

import pytest
import service
import syntax_trees
import torch
from fastapi.testclient import TestClient

import treefold as td

SOURCE = """# coding: latin-1
def _get_size(tree): return sum(_get_size(child) for child in tree.children)
def isEmpty(text): return text == "é"
def shuffle(): pass
"""


@pytest.fixture(autouse=True)
def keep_threads(monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)


@pytest.fixture
def functions(tmp_path):
    path = tmp_path / "module.py"
    path.write_text(SOURCE, encoding="latin-1")
    return list(syntax_trees.read_functions([path]))


def test_a_function_is_labelled_by_its_first_word(functions):
    assert [syntax_trees.VERBS[function.verb] for function in functions] == ["get", "is"]


def test_a_tree_does_not_hold_its_own_name(functions):
    words = syntax_trees.words_of(functions[0].tree)
    assert "children" in words and "get" not in words


def test_batching_changes_nothing(functions):
    model = td.autobatch(syntax_trees.Namer(["tree", "Return", "Call"], width=8))
    td.check(model, [function.tree for function in functions])


def test_a_short_run_beats_the_best_constant_guess(monkeypatch, tmp_path, capsys):
    # Made-up files, because what a short run learns from real ones varies with Python's version.
    for noun in ("size", "name", "path", "mode", "time"):
        (tmp_path / f"{noun}.py").write_text(
            f"def get_{noun}(self): return self.{noun}\n"
            f"def set_{noun}(self, x): self.{noun} = x\n"
            f"def is_{noun}(self, x): return self.{noun} == x\n"
        )
    monkeypatch.setattr(syntax_trees, "library_files", lambda: sorted(tmp_path.iterdir()))
    syntax_trees.main(["--epochs", "20"])
    guess, *_, accuracy = re.findall(r"[\d.]+%", capsys.readouterr().out)
    assert (guess, accuracy) == ("33.3%", "100.0%")


def test_the_library_is_read_without_its_tests_or_installed_packages():
    names = {file.name for file in syntax_trees.library_files()}
    assert "argparse.py" in names and not names & {"test_argparse.py", "_tensor.py"}


def test_the_service_answers_as_the_model_does_and_refuses_bad_requests():
    model = td.autobatch(syntax_trees.Namer(["Return", "self"], width=8)).eval()
    source = "def f(self): return 'é'"
    expected = model([service.parse(source.encode())])[0].softmax(0).tolist()
    with model.serve() as server, TestClient(service.make_app(server)) as client:
        for body in (source.encode(), (source + "\r\n").encode("utf-8-sig")):
            assert [*client.post("/score", content=body).json().values()] == pytest.approx(expected)
        bodies = [b"", b"def", b"\xff", b"def f(): 1" + b"+1" * 3000, b" " * 30_000]
        assert [client.post("/score", content=x).status_code for x in bodies] == [422] * 4 + [413]
