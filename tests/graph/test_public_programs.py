"""Faults met in public TensorFlow 1 and Fold programs.

What is expected comes from Fold's sources and the programs' own use. It was not recorded.
"""

import io
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import treefold as td
import treefold.graph as tf
from treefold._files import save_tensors


def test_a_whole_float_is_a_size(sess):
    channels = 6
    assert tf.get_variable("w", [3, channels / 2]).shape.as_list() == [3, 3]


def test_the_shape_of_a_fully_known_tensor_needs_no_feed(sess):
    fan_in = tf.cast(tf.shape(tf.placeholder(tf.float32, [2, 8]))[1], tf.float32)
    w = tf.get_variable(
        "w", [8, 4], initializer=tf.truncated_normal_initializer(stddev=tf.rsqrt(fan_in))
    )
    sess.run(tf.global_variables_initializer())
    assert sess.run(w).shape == (8, 4)


@pytest.mark.parametrize("side", ["a", "b"])
def test_matmul_takes_adjoint(sess, side):
    x = tf.constant(np.random.rand(2, 3, 3), tf.float32)
    got, want = sess.run(
        [tf.matmul(x, x, **{f"{how}_{side}": True}) for how in ("adjoint", "transpose")]
    )
    np.testing.assert_allclose(got, want)


@pytest.mark.parametrize("name", ["PrepareSession", "ShouldStop", "Stop", "SummaryComputed"])
def test_a_supervisor_has_its_older_method_names(name):
    assert callable(getattr(tf.train.Supervisor, name))


def test_a_supervisor_can_wait_for_a_checkpoint(sess, tmp_path):
    x, supervisor = tf.Variable(3.0, name="x"), tf.train.Supervisor(logdir=tmp_path)
    options = {"wait_for_checkpoint": True, "start_standard_services": False}
    assert supervisor.PrepareSession("", max_wait_secs=0.01, **options).run(x) == 3
    sess.run(tf.assign(x, 5.0))
    (later := threading.Timer(0.1, supervisor.saver.save, [sess, tmp_path / "model"])).start()
    assert supervisor.PrepareSession("", max_wait_secs=60, **options).run(x) == 5
    later.join()


def test_a_script_may_keep_its_own_modules_inside_folds_package(tmp_path):
    folder = tmp_path / "tensorflow_fold" / "blocks" / "examples"
    folder.mkdir(parents=True)
    (folder / "sizes.py").write_text("WIDTH = 3\n")
    (folder.parent / "util.py").write_text("raise SystemExit('Fold itself must stay hidden')")
    (folder / "main.py").write_text(
        "from tensorflow_fold.blocks.examples import sizes\nassert sizes.WIDTH == 3\n"
        "from tensorflow_fold.blocks import util\nassert util.epochs\n"
        "from tensorflow.examples.tutorials.mnist import input_data\n"
        "from tensorflow.contrib.learn.python.learn.datasets.mnist import read_data_sets\n"
        "assert input_data.read_data_sets is read_data_sets\n"
    )
    command = [sys.executable, "-m", "treefold.compat", "tensorflow_fold/blocks/examples/main.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-200:]


def doubling_plan(folder):
    plan = td.InferPlan()
    plan.compiler = td.Compiler.create(td.Scalar() >> td.Function(lambda x: x * 2))
    plan.logdir, plan.examples, plan.batch_size = str(folder), [1, 2, 3], 2
    return plan


def test_a_plan_with_no_losses_or_metrics_needs_no_finalize_stats(sess, tmp_path):
    plan, rows = doubling_plan(tmp_path), []
    plan.outputs, plan.results_fn = plan.compiler.output_tensors, rows.extend
    plan.run(session=sess)
    assert rows == [(2,), (4,), (6,)]


def test_checking_a_plan_does_not_take_the_truth_of_a_tensor(sess, tmp_path):
    plan = doubling_plan(tmp_path)
    plan.outputs = plan.compiler.output_tensors[0]
    plan.finalize_stats()
    plan.results_fn = (rows := []).extend
    plan.run(session=sess)
    assert rows == [(2,), (4,), (6,)]


def evaluation(folder):
    plan = td.EvalPlan()
    plan.compiler = td.Compiler.create(td.Scalar())
    plan.logdir, plan.logdir_restore = str(folder / "eval"), str(folder)
    plan.examples, plan.print_file, plan.save_best = [1, 3], io.StringIO(), False
    plan.losses["size"] = plan.compiler.output_tensors[0]
    plan.metrics["recall"] = tf.constant([0.125, 0.875])
    plan.finalize_stats()
    return plan


def test_a_metric_that_is_a_vector_is_reported_entry_by_entry(sess, tmp_path):
    plan = evaluation(tmp_path)
    start, supervisor = tf.global_variables_initializer(), plan.create_supervisor()
    sess.run(start)
    supervisor.saver.save(sess, str(tmp_path / "model"), global_step=1)
    plan.run(supervisor, sess)
    assert "recall[0]: 1.250e-01 recall[1]: 8.750e-01" in plan.print_file.getvalue()


def test_a_metric_whose_shape_follows_the_batch_is_refused(sess, tmp_path):
    plan = evaluation(tmp_path)
    plan.examples, plan.batch_size, plan.metrics["rows"] = [1, 2, 3], 2, plan.losses["size"]
    sess.run(tf.global_variables_initializer())
    tf.train.Saver().save(sess, tmp_path / "model")
    with pytest.raises(ValueError, match="'rows' has another shape"):
        plan.run()


def test_a_scope_made_twice_inside_another_is_numbered_as_in_fold(sess):
    with tf.variable_scope("model"):
        td.create_variable_scope("cell")
        assert td.create_variable_scope("cell").name == "model/cell_2"
    with tf.variable_scope("model"):
        assert td.create_variable_scope("cell").name == "model/cell_3"


def test_arg_min_is_there_as_arg_max_is(sess):
    assert sess.run(tf.arg_min(tf.constant([3.0, 1.0, 2.0]), 0)) == 1


def test_initialize_variables_is_there_as_initialize_all_variables_is(sess):
    x = tf.Variable(2.0)
    sess.run(tf.initialize_variables([x]))
    assert sess.run(x) == 2


def test_a_device_setter_for_no_servers_does_nothing(sess):
    with tf.device(tf.train.replica_device_setter(0)):
        assert sess.run(tf.constant(1)) == 1
    with pytest.raises(ValueError, match="ps_tasks"):
        tf.train.replica_device_setter(2)


def test_constant_strings_can_be_compared(sess):
    assert sess.run(
        tf.equal(tf.constant("train", dtype=tf.string), tf.constant("train", dtype=tf.string))
    )


def test_the_decay_builder_is_public(sess):
    options = {"algorithm": "exponential_decay", "decay_steps": 1, "decay_rate": 0.5}
    rate = td.blocks.plan.build_learning_rate_decay_from_params(options, tf.constant(2), 1.0)
    assert sess.run(rate) == pytest.approx(0.25)


@pytest.mark.parametrize(
    "use",
    [
        tf.Variable,
        tf.zeros_like,
        lambda x: tf.cast(x, tf.int32),
        lambda x: tf.reshape(x, [-1]),
        lambda x: tf.TensorArray(x.dtype, 1).write(0, x),
        lambda x: td.Scalar(x.dtype),
    ],
)
def test_other_uses_of_strings_are_refused_at_build(use):
    with pytest.raises(TypeError, match="string"):
        use(tf.constant(["a"]))


def test_a_vocabulary_can_be_fitted_to_an_iterator():
    processor = tf.contrib.learn.preprocessing.VocabularyProcessor(2)
    assert [x.tolist() for x in processor.fit_transform(iter(["a b", "b"]))] == [[1, 2], [2, 0]]


def test_averages_of_moments_have_tensorflows_names(sess):
    with tf.variable_scope("bn"):
        tf.train.ExponentialMovingAverage(0.5).apply(tf.nn.moments(tf.ones([4, 3]), [0]))
    assert [x.op.name for x in tf.global_variables()] == [
        "bn/bn/moments/Squeeze/ExponentialMovingAverage",
        "bn/bn/moments/Squeeze_1/ExponentialMovingAverage",
    ]


def test_a_layer_numbered_after_folds_layers_gets_its_own_weights_from_version_2(sess, tmp_path):
    def scale(x, scope=None):
        with tf.variable_scope(scope, "scale"):
            return x * tf.get_variable("k", [1])

    layers = [td.ScopedLayer(scale), td.ScopedLayer(scale), scale]
    outputs = [layer(tf.ones([1])) for layer in layers]
    saved = {f"scale{x}/k": torch.tensor([float(i)]) for i, x in enumerate(["", "_1", "_2"])}
    save_tensors(tmp_path / "old.safetensors", saved, "treefold checkpoint", 2)
    tf.train.Saver().restore(sess, tmp_path / "old")
    assert np.ravel(sess.run(outputs)).tolist() == [0, 1, 2]


def test_integer_losses_keep_their_fractional_weights(sess):
    loss = sess.run(tf.losses.compute_weighted_loss([1, 2, 4], [0.5, 0.5, 0.5]))
    assert (loss, loss.dtype) == (1, np.int32)


def test_a_causal_convolution_does_not_read_ahead(sess):
    x, ones = tf.reshape([1.0, 2.0, 4.0, 8.0], [1, 4, 1]), tf.ones_initializer()
    y = tf.layers.conv1d(x, 1, 2, padding="causal", dilation_rate=2, kernel_initializer=ones)
    sess.run(tf.global_variables_initializer())
    assert sess.run(y).ravel().tolist() == [1, 2, 5, 10]


def test_depthwise_conv2d_takes_dilations(sess):
    x = tf.reshape([1.0, 2.0, 4.0], [1, 1, 3, 1])
    y = tf.nn.depthwise_conv2d(x, tf.ones([1, 2, 1, 1]), 1, "VALID", dilations=[1, 2])
    assert sess.run(y).ravel().tolist() == [5]


def test_a_pooling_layer_can_be_fetched_by_tensorflows_name(sess):
    tf.layers.max_pooling2d([[[[1.0], [2.0]]]], [1, 2], 1, name="pool")
    assert sess.run("pool/MaxPool:0").item() == 2


def test_none_in_a_noise_shape_is_the_inputs_size(sess):
    x = tf.placeholder(tf.float32, [None, 3])
    y = tf.layers.dropout(x, noise_shape=[None, 1], seed=0, training=True)
    assert set(sess.run(y, {x: np.ones([50, 3])}).sum(1)) == {0, 6}


def test_contribs_dropout_takes_the_share_to_keep(sess):
    keep, training = tf.placeholder(tf.float32), tf.placeholder(tf.bool)
    y = tf.contrib.layers.dropout(tf.ones([200]), keep, is_training=training, seed=0)
    assert set(sess.run(y, {keep: 0.25, training: True})) == {0, 4}
    assert set(sess.run(y, {keep: 0.25, training: False})) == {1}


def test_a_negative_min_frequency_numbers_words_as_they_come():
    processor = tf.contrib.learn.preprocessing.VocabularyProcessor(3, -1)
    assert next(processor.fit_transform(["b a a"])).tolist() == [1, 2, 2]


def test_gathering_strings_is_refused_at_build(sess):
    with pytest.raises(TypeError, match="strings can only be"):
        tf.gather(tf.constant(["a", "b"]), [1])
