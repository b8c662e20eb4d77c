"""Saving is like writing to the file itself, and survives crashes and damage."""

import os
import signal
import stat
import subprocess
import sys

import pytest

import treefold.graph as tf
from treefold._compile import build
from treefold._files import write_atomically

posix = pytest.mark.skipif(os.name == "nt", reason="it uses modes, links or signals")


@posix
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o444])
def test_a_file_keeps_its_mode_and_gets_a_new_time(tmp_path, mode):
    (path := tmp_path / "file").write_bytes(b"old")
    path.chmod(mode)
    os.utime(path, (0, 0))
    write_atomically(path, b"new")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"new", mode)
    assert path.stat().st_mtime > 0


def test_a_new_file_has_the_usual_mode_and_may_have_a_long_name(tmp_path):
    (plain := tmp_path / "plain").write_bytes(b"")
    write_atomically(path := tmp_path / ("x" * 250), b"new")
    assert path.stat().st_mode == plain.stat().st_mode


@posix
def test_a_link_is_followed_even_to_a_file_that_is_not_there_yet(tmp_path):
    (tmp_path / "other").mkdir()
    (link := tmp_path / "link").symlink_to("other/real")
    for data in (b"first", b"second"):
        write_atomically(link, data)
        assert link.is_symlink() and (tmp_path / "other/real").read_bytes() == data


@posix
def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(path, b"data")
        assert reader.read() == b"data" and path.is_fifo()


@posix
def test_the_next_save_removes_what_a_killed_one_left(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    script = f"""if True:
        import os, pathlib, signal
        from treefold._files import write_atomically
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        write_atomically(pathlib.Path({str(path)!r}), b"new")"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    write_atomically(tmp_path / "other", b"")
    assert sorted(os.listdir(tmp_path)) == ["file", "other"] and path.read_bytes() == b"old"


def test_a_save_leaves_the_draft_of_one_in_progress_alone(tmp_path, monkeypatch):
    def save_another(_):
        monkeypatch.undo()
        write_atomically(tmp_path / "inner", b"inner")

    monkeypatch.setattr(os, "fsync", save_another)
    write_atomically(tmp_path / "outer", b"outer")
    assert sorted(x.read_bytes() for x in tmp_path.iterdir()) == [b"inner", b"outer"]


@pytest.fixture
def step():
    with tf.Graph().as_default():
        yield tf.train.get_or_create_global_step()


def save_steps(step, folder, numbers, **options):
    saver = tf.train.Saver(**options)
    with tf.Session() as session:
        for number in numbers:
            session.run(step.assign(number))
            saver.save(session, folder / "model.ckpt", number)


@posix
def test_the_folder_is_synced_before_an_older_checkpoint_is_deleted(step, tmp_path, monkeypatch):
    listings = []

    def note(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            listings.append(sorted(os.listdir(descriptor)))

    monkeypatch.setattr(os, "fsync", note)
    save_steps(step, tmp_path, [1, 2], max_to_keep=1)
    assert listings[-1] == ["checkpoint", "model.ckpt-1.safetensors", "model.ckpt-2.safetensors"]
    assert sorted(os.listdir(tmp_path)) == ["checkpoint", "model.ckpt-2.safetensors"]


@pytest.mark.parametrize(
    ("lost", "expected"),
    [(["*-10.*"], 9), (["*-10.*", "*-9.*"], 8), (["checkpoint"], 10), (["model*"], 0)],
)
def test_a_supervisor_resumes_from_the_newest_that_remains(step, tmp_path, lost, expected):
    save_steps(step, tmp_path, [8])  # which the next saver does not list
    save_steps(step, tmp_path, [9, 10])
    (tmp_path / "weights.safetensors").write_bytes(b"no checkpoint")
    for path in [x for pattern in lost for x in tmp_path.glob(pattern)]:
        path.unlink()
    with tf.train.Supervisor(logdir=tmp_path, save_model_secs=0).managed_session() as session:
        assert session.run(step) == expected


@pytest.mark.fuses
@pytest.mark.parametrize("kept", [0, 0.1, 0.9])
def test_a_damaged_library_is_compiled_again(tmp_path, monkeypatch, capsys, kept):
    source = 'extern "C" int answer() { return 42; }'
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "whole"))
    build.Library(source, "it").load()
    (whole,) = tmp_path.glob("whole/treefold/*")
    data = whole.read_bytes()
    (damaged := tmp_path / "damaged/treefold" / whole.name).parent.mkdir(parents=True)
    damaged.write_bytes(data[: int(kept * len(data))])
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "damaged"))
    assert [build.Library(source, "it").load().answer() for _ in range(2)] == [42, 42]
    assert capsys.readouterr().err.count("compiling") == 2
