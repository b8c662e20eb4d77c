import os

import numpy as np
import pytest
import safetensors.torch
import torch

import treefold.graph as tf


@pytest.fixture
def w(sess):
    variable = tf.Variable([1.0, 2.0], name="w")
    sess.run(variable.initializer)
    return variable


def test_training_resumes_exactly(sess, w, tmp_path):
    step, saver = tf.train.AdamOptimizer(0.1).minimize(w * w), tf.train.Saver()
    sess.run(tf.global_variables_initializer())
    tf.get_default_graph().finalize()
    sess.run(step)
    saver.restore(other := tf.Session(), saver.save(sess, tmp_path / "new" / "model"))
    sess.run(step), other.run(step)
    assert np.array_equal(sess.run(w), other.run(w))


def test_only_the_newest_are_kept(sess, w, tmp_path):
    saver = tf.train.Saver(max_to_keep=2)
    assert tf.train.latest_checkpoint(tmp_path) is None
    paths = [saver.save(sess, tmp_path / "m", step) for step in (1, 2, 1, 3)]
    assert sorted(os.listdir(tmp_path)) == ["checkpoint", "m-1.safetensors", "m-3.safetensors"]
    assert tf.train.latest_checkpoint(tmp_path) == paths[-1]


def test_an_interrupted_save_leaves_the_last_one_whole(sess, w, tmp_path, monkeypatch):
    saver = tf.train.Saver()
    path = saver.save(sess, tmp_path / "m")
    sess.run(w.assign([0, 0]))

    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        saver.save(sess, path)
    saver.restore(sess, tf.train.latest_checkpoint(tmp_path))
    assert w.eval().tolist() == [1, 2] and len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize(
    ("name", "error"), [("absent", tf.errors.NotFoundError), ("v", tf.errors.InvalidArgumentError)]
)
def test_a_restore_that_fails_changes_nothing(sess, w, tmp_path, name, error):
    path = tf.train.Saver({"w": w, "v": w}).save(sess, tmp_path / "m")
    sess.run(w.assign([0, 0]))
    with pytest.raises(error, match=name):
        tf.train.Saver({"w": w, name: tf.Variable(0.0)}).restore(sess, path)
    assert w.eval().tolist() == [0, 0]


def test_a_file_that_cannot_be_read_is_refused_by_name(sess, w, tmp_path):
    saver, file = tf.train.Saver(), tmp_path / "m.safetensors"
    path = saver.save(sess, tmp_path / "m")
    newer = {"format": "treefold checkpoint", "version": "4"}
    for data, complaint in [
        (file.read_bytes()[:-1], "damaged"),
        (safetensors.torch.save({"w": torch.ones(2)}), "not a treefold checkpoint"),
        (safetensors.torch.save({"w": torch.ones(2)}, newer), "version 4"),
    ]:
        file.write_bytes(data)
        with pytest.raises(ValueError, match=f"m.safetensors .*{complaint}"):
            saver.restore(sess, path)


def test_a_path_may_be_a_folder_with_its_slash(sess, w, tmp_path):
    path = tf.train.Saver().save(sess, f"{tmp_path}/")
    assert tf.train.latest_checkpoint(tmp_path) == path
