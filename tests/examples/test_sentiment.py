import itertools
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import sentiment
import torch
import treebank
from torch.testing import assert_close

import treefold as td

WORDS = {"awful": 0, "dull": 1, "long": 2, "nice": 3, "superb": 4}
TREES = "(3 (2 8\xa01\\/2) (4 Café))\n(1 (2 a) (1 (1 dull) (2 film)))\n"
VECTORS = "Nice 9 9\nnice 0.5 -1e-1\nNICE 8 8\n.\xa0. 1 2\nfresh 3 4\nunused 5 6\n"
SAVED_AS = {
    "plain": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "tabs": lambda text: text.replace(" ", "\t"),
    "trailing spaces": lambda text: text.replace("\n", " \n"),
}


def write(name, text):
    Path(name).write_bytes(text.encode())
    return Path(name)


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    pairs = itertools.product(WORDS.items(), ["film", "plot"])
    text = "".join(f"({n} ({n} {word}) (2 {noun}))\n" for (word, n), noun in pairs)
    write("train.txt", text)
    write("dev.txt", text)
    write("test.txt", text.replace("plot", "fresh"))


def train(options=""):
    sentiment.main(f"--data . --embedding 8 --hidden 8 --batch-size 5 {options}".split())


@pytest.mark.parametrize("saved", SAVED_AS.values(), ids=SAVED_AS)
def test_readers_do_not_mind_how_a_file_was_saved(saved):
    first, second = treebank.read_trees(write("trees", saved(TREES)))
    assert first.leaves() == ["8\xa01\\/2", "Café"]
    assert [node.label() for node in second.subtrees()] == [1, 2, 1, 1, 2]
    for header in ("", "6 2\n"):
        vectors = treebank.read_vectors(write("words", saved(header + VECTORS)), {"nice", ".\xa0."})
        assert_close(vectors, {"nice": torch.tensor([0.5, -0.1]), ".\xa0.": torch.tensor([1.0, 2])})


@pytest.mark.parametrize(
    "line", ["(2 (2 a) (2 b)", "(5 a)", "(2 (2 a))", "(2 a b)", "(2 (2 a) (2 b) (2 c))", "(2)", "a"]
)
def test_a_malformed_tree_is_located(line):
    with pytest.raises(ValueError, match="trees, line 4: "):
        treebank.read_trees(write("trees", f"{TREES}\n{line}\n"))


@pytest.mark.parametrize("line", ["b", "b 1", "b 1 2 3", "b 1 x", "b 1 nan"])
def test_a_malformed_vector_is_located(line):
    with pytest.raises(ValueError, match="words, line 2: "):
        treebank.read_vectors(write("words", f"a 1 2\n{line}\n"), {"a", "b"})


@pytest.mark.parametrize(
    "text", ["(only (2 stars))", "((only) ((2) (stars)))", "(1 (2 only) (2 (2 2) (2 stars)))"]
)
def test_labels_are_optional_in_a_typed_tree(text):
    assert [part.leaves() for part in treebank.parse_typed(text)] == [["only"], ["2", "stars"]]


def test_batching_changes_nothing():
    torch.manual_seed(0)
    model = td.autobatch(sentiment.Sentiment(["a", "dull"], embedding=4, hidden=3, dropout=0))
    td.check(model, treebank.read_trees(write("trees", TREES)))


def test_accuracy_is_taken_at_the_root_and_binary_leaves_out_neutral():
    offsets = torch.tensor([0, 2, 3, 4])
    logits = td.Ragged(9 * torch.eye(5)[[0, 4, 1, 0]], offsets)
    labels = td.Ragged(torch.tensor([0, 3, 1, 2]), offsets)
    assert sentiment.evaluate(torch.nn.Identity(), (logits, labels)) == pytest.approx((1 / 3, 1))


def test_it_learns_and_classifies(capsys):
    train("--epochs 15 --dropout 0 --learning-rate 0.3")
    assert "dev five-class 100.0%, binary 100.0%" in capsys.readouterr().out
    sentiment.main(["--classify", "(Superb film)"])
    assert "Superb film: very positive" in capsys.readouterr().out
    sentiment.main(["--classify", "(awful (new film))"])
    assert "unknown words: new\n" in capsys.readouterr().out


def test_resuming_is_exact():
    train("--epochs 3 --checkpoint whole.pt")
    train("--epochs 1")
    train("--epochs 3 --resume --seed 9 --learning-rate 1")
    whole, resumed = (torch.load(name, weights_only=True) for name in ("whole.pt", "sentiment.pt"))
    for key in ("model", "best", "random", "epoch"):
        assert_close(resumed[key], whole[key], rtol=0, atol=0)


def torchrun(options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    options = f"--data . --embedding 8 --hidden 8 --batch-size 2 {options}"
    command = [sys.executable, *launch.split(), sentiment.__file__, *options.split()]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    lines = subprocess.check_output(command, env=env, text=True, timeout=180).splitlines()
    return [x for x in lines if x and "Gloo" not in x and "peer ranks" not in x]  # as of torch 2.10


@pytest.mark.skipif(sys.platform == "win32", reason="its wheels of torch lack libuv for torchrun")
def test_under_torchrun_one_rank_prints_and_saves():
    write("train.txt", Path("train.txt").read_text() + "(4 superb)\n" * 11)  # some never join
    *epochs, best = torchrun("--epochs 12 --dropout 0 --learning-rate 0.3")
    assert len(epochs) == 12 and "dev five-class 100.0%" in epochs[-1] and "is best" in best
    assert sentiment.load(Path("sentiment.pt"))["epoch"] == 12


def test_a_failed_save_keeps_the_checkpoint():
    sentiment.save({"epoch": 1}, path := Path("sentiment.pt"))
    with pytest.raises(TypeError):
        sentiment.save({"epoch": (n for n in [2])}, path)
    assert torch.load(path) == {"epoch": 1}


def test_a_word_outside_training_keeps_its_vector():
    train(f"--epochs 1 --vectors {write('words', VECTORS)}")
    state = sentiment.load(Path("sentiment.pt"))
    row = sentiment.Sentiment(**state["config"]).index["fresh"]
    assert state["model"]["embed.0.weight"][row].tolist() == [3, 4]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--classify", "(a very good)"], "must be binary.*'a very good' has 3"),
        (["--classify", "good"], "no checkpoint"),
        (["--classify", "good", "--checkpoint", "dev.txt"], "cannot be read as a checkpoint"),
        (["--data", "missing"], "train.txt"),
    ],
)
def test_mistakes_end_in_a_message(argv, message):
    with pytest.raises(SystemExit, match=message):
        sentiment.main(argv)


@pytest.mark.fuses
@pytest.mark.filterwarnings("error:.*not fused")
def test_fusing_trains_the_same_weights():
    for name, flag in [("plain", ""), ("fused", "--fuse")]:
        train(f"--epochs 1 --dropout 0 --checkpoint {name} {flag}")
    plain, fused = (sentiment.load(Path(name))["model"] for name in ("plain", "fused"))
    assert_close(fused, plain, atol=1e-3, rtol=0)
