"""Files that TensorFlow wrote can be read, and damaged ones are refused by name."""

import gzip
import runpy
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

import treefold.graph as tf

WRITTEN = Path(__file__).with_name("written_by_tensorflow")
WRITER = runpy.run_path(str(WRITTEN / "write.py"))


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(WRITTEN, tmp_path / "copy")


def damaged(data):
    """The bytes cut short at each place, and then with each one changed."""
    yield from (data[:i] for i in range(len(data)))
    yield from (data[:i] + bytes([x ^ 0x81]) + data[i + 1 :] for i, x in enumerate(data))


def test_a_trained_model_gives_the_same_outputs_and_trains_on_with_each_optimizer(sess):
    logits, steps = WRITER["model"](tf)
    tf.train.Saver().restore(sess, tf.train.latest_checkpoint(WRITTEN / "trained"))
    expected = dict(np.load(WRITTEN / "trained/expected.npz"))
    np.testing.assert_allclose(sess.run(logits), expected.pop("restored logits"), atol=1e-6)
    for step in steps * 2:
        sess.run(step)
    found = sess.run({x.op.name: x for x in tf.global_variables()})
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, 1e-4, 1e-5, err_msg=name)


def test_each_dtype_is_read_from_its_shard(sess):
    variables = WRITER["of_each_dtype"](tf)
    tf.train.Saver().restore(sess, WRITTEN / "dtypes")
    for name, value in WRITER["VALUES"].items():
        np.testing.assert_array_equal(sess.run(variables[name]), value, strict=True)


@pytest.mark.parametrize(
    ("name", "error", "cause"),
    [
        ("absent", tf.errors.NotFoundError, "no variable"),
        ("parts", tf.errors.InvalidArgumentError, "partitions"),
        ("half", tf.errors.InvalidArgumentError, "dtype"),
        ("float32", tf.errors.InvalidArgumentError, "shape"),
    ],
)
def test_a_variable_that_cannot_be_restored_is_named(sess, name, error, cause):
    first = tf.Variable(0)
    saver = tf.train.Saver({"int32": first, name: tf.Variable([0.0, 0.0])})
    sess.run(first.initializer)
    with pytest.raises(error, match=cause) as caught:
        saver.restore(sess, WRITTEN / "dtypes")
    assert name in str(caught.value) and sess.run(first) == 0


@pytest.mark.parametrize("suffix", ["index", "data-00001-of-00003", "data-00002-of-00003"])
def test_damage_anywhere_is_refused_by_name_or_changes_no_value(sess, folder, suffix):
    variables, file = WRITER["of_each_dtype"](tf), folder / f"dtypes.{suffix}"
    saver, whole, refused = tf.train.Saver(), file.read_bytes(), 0
    clear = [x.assign(tf.zeros_like(x)) for x in variables.values()]
    for data in damaged(whole):
        file.write_bytes(data)
        sess.run(clear)
        try:
            saver.restore(sess, folder / "dtypes")
        except tf.errors.DataLossError as error:
            assert f"{file} is damaged" in str(error)
            assert not any(x.any() for x in sess.run(variables).values())
            refused += 1
        else:  # the byte is padding, or belongs to a tensor that is not asked for
            np.testing.assert_equal(sess.run(variables), WRITER["VALUES"])
    assert refused > len(whole)


def test_a_missing_data_file_is_named(sess, folder):
    (folder / "trained/model-2.data-00000-of-00001").unlink()
    saver = tf.train.Saver([tf.get_variable("words", [5, 2])])
    with pytest.raises(ValueError, match=r"model-2\.data-00000-of-00001 is missing"):
        saver.restore(sess, tf.train.latest_checkpoint(folder / "trained"))


def test_the_list_of_checkpoints_may_be_escaped_retyped_or_stale(folder):
    folder = (folder / "trained").rename(folder / "é [1]")
    first, second = str(folder / "model-1"), str(folder / "model-2")
    assert tf.train.get_checkpoint_state(folder) == (second, [first, second])
    for path in first, first.replace("é", r"\303\251"):
        text = f'model_checkpoint_path: "{path}"\r\nall_model_checkpoint_paths: "model-2"\r\n'
        (folder / "checkpoint").write_bytes(text.encode("utf-8-sig"))
        assert tf.train.get_checkpoint_state(folder) == (first, [second, first])
    (folder / "checkpoint").write_text('model_checkpoint_pa\nall_model_checkpoint_paths: "model-1"')
    with pytest.raises(ValueError, match="checkpoint is damaged"):
        tf.train.latest_checkpoint(folder)
    (folder / "checkpoint").write_text('model_checkpoint_path: "/moved/away/model-2"')
    (folder / "model-2.index").touch()
    (folder / "search.index").touch()
    assert tf.train.latest_checkpoint(folder) == second


def test_a_supervisor_goes_on_from_tensorflows_checkpoint_and_leaves_it_alone(folder):
    count, folder = tf.train.get_or_create_global_step(), folder / "trained"
    theirs = {x: x.read_bytes() for x in folder.glob("model-*")}
    supervisor = tf.train.Supervisor(logdir=folder, saver=tf.train.Saver(max_to_keep=1))
    with supervisor.managed_session(start_standard_services=False) as session:
        assert session.run(count.assign_add(1)) == 3
        path = supervisor.saver.save(session, folder / "model", count)
    assert tf.train.latest_checkpoint(folder) == path
    assert theirs == {x: x.read_bytes() for x in theirs}


def test_a_vocabulary_is_restored_whoever_saved_it(tmp_path):
    restore = tf.contrib.learn.preprocessing.VocabularyProcessor.restore
    restore(WRITTEN / "vocabulary").save(file := tmp_path / "again")
    assert [x.tolist() for x in restore(file).transform(["café new a"])] == [[2, 0, 1]]
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ValueError, match="again is damaged"):
        restore(file)


def test_a_damaged_record_is_never_given_out(tmp_path):
    with tf.python_io.TFRecordWriter(file := tmp_path / "records") as writer:
        writer.write(b"one")
    for data in filter(None, damaged(file.read_bytes())):
        file.write_bytes(data)
        with pytest.raises(tf.errors.DataLossError, match="records is damaged"):
            next(tf.python_io.tf_record_iterator(file))


def test_mnist_shuffles_images_with_their_labels_and_refuses_damaged_files(tmp_path):
    read = tf.contrib.learn.datasets.mnist.read_data_sets
    images = struct.pack(">4I", 2051, 9, 1, 1) + bytes(range(9))
    labels = struct.pack(">2I", 2049, 9) + bytes(range(9))
    for part in "train", "t10k":
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (tmp_path / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    x, y = read(tmp_path, dtype=tf.uint8, validation_size=0, seed=1).train.next_batch(18)
    assert x[:, 0].tolist() == y.tolist() and y[:9].tolist() != y[9:].tolist()
    assert sorted(y[:9]) == sorted(y[9:]) == list(range(9))
    for data in images, gzip.compress(images)[:-3], *map(gzip.compress, [images[:-1], labels]):
        (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(data)
        with pytest.raises(ValueError, match=r"train-images-idx3-ubyte\.gz is damaged"):
            read(tmp_path)


@pytest.mark.parametrize("former", ["/moved/away/", r"C:\\runs\\"])
def test_a_moved_folder_keeps_its_latest_checkpoint_whatever_the_files_dates(folder, former):
    folder = folder / "trained"
    (folder / "checkpoint").write_text(f'model_checkpoint_path: "{former}model-1"')
    (folder / "model-2.index").touch()
    assert tf.train.latest_checkpoint(folder) == str(folder / "model-1")


def test_a_file_given_in_place_of_a_checkpoints_path_gets_advice(sess):
    with pytest.raises(ValueError, match="Leave out the suffix"):
        tf.train.Saver([tf.Variable(0)]).restore(sess, WRITTEN / "dtypes.index")
