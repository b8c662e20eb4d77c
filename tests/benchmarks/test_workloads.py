"""Each workload's contenders compute the same thing, and the workloads are as described."""

import statistics
import sys

import harness
import pytest
import syntax_data
import workload_child_sum
import workload_decoder
import workloads
from syntax_data import Node

FILE = next(file for file in syntax_data.library_files() if file.name == "heapq.py")
TINY = ["--batch-size", "3", "--hidden", "8", "--steps", "1", "--check-only"]


@pytest.fixture(autouse=True)
def one_file(monkeypatch):
    monkeypatch.setattr(syntax_data, "library_files", lambda: [FILE])


@pytest.mark.parametrize(
    ("workload", "checked"), [("child-sum", "marked, weaves"), ("decoder", "marked, with td.fork")]
)
def test_treefold_agrees_with_the_loop(capsys, workload, checked):
    workloads.main(["--workloads", workload, *TINY])
    assert capsys.readouterr().out.endswith(f" {checked}\n")


def test_the_peer_agrees_with_the_loop():
    pytest.importorskip("treelstm")
    trees, words = syntax_data.read_functions([FILE])
    contenders = workload_child_sum.contenders(words, hidden=4)
    assert "pytorch-tree-lstm" in harness.check_agreement(contenders, "loop", trees[:3])


def test_a_missing_peer_is_skipped(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "treelstm", None)
    assert "pytorch-tree-lstm" not in workload_child_sum.contenders(words=3, hidden=4)
    assert "treelstm is not installed" in capsys.readouterr().out


def test_decoded_trees_vary_and_have_about_thirty_nodes():
    cells = workload_decoder.Cells(hidden=128)
    sizes = [workload_decoder.count_nodes(cells, code) for code in range(64)]
    assert 25 < statistics.mean(sizes) < 35
    assert len(set(sizes)) > 10


def test_only_functions_of_a_middling_size_are_kept(tmp_path):
    path = tmp_path / "module.py"
    path.write_text("".join(f"def f(): [{'x,' * items}]\n" for items in (15, 16, 196, 197)))
    trees, words = syntax_data.read_functions([path])
    assert [*map(syntax_data.count_nodes, trees)] == [20, 200]
    assert trees[0] == Node(0, [Node(1, []), Node(2, [Node(3, [Node(4, [])] * 16)])])
    assert words == 5
