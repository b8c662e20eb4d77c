"""Layers and the rarer operations, against their definitions in NumPy."""

import itertools
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose

import treefold.graph as tf


def noise(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape)


def windows(x, spans, strides, rates, is_same, fill):
    """`[batch, rows, columns, *spans, channels]`."""
    reach = [(n - 1) * rate + 1 for n, rate in zip(spans, rates, strict=True)]
    totals = [
        is_same * max((-(-size // stride) - 1) * stride + n - size, 0)
        for size, stride, n in zip(x.shape[1:3], strides, reach, strict=True)
    ]
    x = np.pad(x, [(0, 0), *[(n // 2, n - n // 2) for n in totals], (0, 0)], constant_values=fill)
    found = np.lib.stride_tricks.sliding_window_view(x, reach, (1, 2))
    return np.moveaxis(found[:, :: strides[0], :: strides[1], :, :: rates[0], :: rates[1]], 3, -1)


def test_convolutions_and_pools(sess, seed):
    rng = random.Random(seed)
    spans, strides, rates = ([rng.randint(1, top) for _ in "hw"] for top in (3, 3, 1 + seed % 2))
    padding, layout = rng.choice(["SAME", "VALID"]), rng.choice(["NHWC", "NCHW"])
    x, kernel = noise(2, rng.randint(5, 8), rng.randint(5, 8), 2), noise(*spans, 2, 3)
    order = ["NHWC".index(axis) for axis in layout]
    given, options = tf.constant(x.transpose(order)), {"padding": padding, "data_format": layout}

    def check(y, how, fill, rates=(1, 1)):
        expected = how(windows(x, spans, strides, rates, padding == "SAME", fill)).transpose(order)
        assert y.shape == expected.shape
        assert_allclose(sess.run(y), expected, atol=1e-9)

    y = tf.nn.conv2d(given, kernel, strides, dilations=rates, **options)
    check(y, lambda found: np.tensordot(found, kernel, 3), 0, rates)
    check(tf.nn.max_pool(given, spans, strides, **options), lambda y: y.max((3, 4)), -np.inf)
    check(tf.nn.avg_pool(given, spans, strides, **options), lambda y: np.nanmean(y, (3, 4)), np.nan)
    y = tf.nn.conv2d(given, kernel, strides, **options)
    back = tf.nn.conv2d_transpose(y, kernel, tf.shape(given), strides, **options)
    assert_allclose(*sess.run([back, tf.gradients(y, given, y)[0]]), atol=1e-9)


@pytest.mark.parametrize("shape", [(5, 3), (2, 2, 2, 3), (1, 3)])
def test_batch_normalisation(sess, shape):
    x, training, axes = noise(*shape), tf.placeholder(tf.bool, []), tuple(range(len(shape) - 1))
    y = tf.layers.batch_normalization(x, momentum=0.5, training=training)
    updates = tf.get_collection(tf.GraphKeys.UPDATE_OPS)
    by_parts = tf.nn.batch_normalization(x, *tf.nn.moments(x, axes), None, None, 0.001)
    in_place = tf.contrib.layers.batch_norm(x, 0.5, updates_collections=None)
    sess.run(tf.global_variables_initializer())
    for found in sess.run([y, by_parts, in_place, updates], {training: True})[:3]:
        assert_allclose(found, (x - x.mean(axes)) / np.sqrt(x.var(axes) + 0.001), atol=1e-9)
    mean, variance = x.mean(axes) / 2, (1 + x.var(axes, ddof=len(shape) == 4)) / 2
    for _ in range(2):
        found, _ = sess.run([y, updates], {training: False})
        assert_allclose(found, (x - mean) / np.sqrt(variance + 0.001))
    assert_allclose(sess.run("BatchNorm/moving_mean:0"), mean)


def test_dynamic_and_static_rnns_agree(sess):
    class Own(tf.contrib.rnn.RNNCell):
        state_size = output_size = 2

        def call(self, x, h):
            return (tf.layers.dense(tf.concat([x, h], 1), 2, tf.tanh),) * 2

    rnn, x = tf.contrib.rnn, tf.constant(noise(3, 4, 2))
    cell = rnn.MultiRNNCell([rnn.LSTMCell(3, True, 0.5, num_proj=2), Own(), rnn.BasicRNNCell(2)])
    options = {"sequence_length": [4.0, 0.0, 2.0], "dtype": tf.float64}
    outputs, state = tf.nn.dynamic_rnn(cell, x, **options)
    listed, other = rnn.static_rnn(cell, tf.unstack(x, axis=1), **options)
    assert len(tf.trainable_variables()) == 10
    assert tf.trainable_variables()[6].name == "rnn/multi_rnn_cell/cell_1/own/dense/kernel:0"
    sess.run(tf.global_variables_initializer())
    for pair in [(outputs, tf.stack(listed, 1)), (state[0].c, other[0].c), (state[2], other[2])]:
        assert_allclose(*sess.run(pair))


def test_arrays_are_rearranged_as_numpy_does(sess):
    x, margins = noise(3, 4), [[1, 2], [0, 3]]
    pairs = [
        (tf.pad(x, given, mode), np.pad(x, margins, mode.lower()))
        for mode, given in itertools.product(
            ["CONSTANT", "REFLECT", "SYMMETRIC"], [margins, tf.constant(margins)]
        )
    ]
    pairs += [
        (tf.einsum(e, x, x), np.einsum(e, x, x)) for e in ["ij,kj", "...j,...j->...", "ij,ij->"]
    ]
    pairs += [(tf.tensordot(x, x, 0), np.tensordot(x, x, 0)), (tf.reverse(x, [1]), x[:, ::-1])]
    pairs += [(tf.sequence_mask([2, 0]), np.array([[True, True], [False, False]]))]
    pairs += [(tf.nn.top_k(x, 2).indices, (-x).argsort()[:, :2])]
    pairs += [(tf.clip_by_norm(x, 1), x / np.linalg.norm(x))]
    for y, expected in pairs:
        assert y.shape.is_compatible_with(expected.shape)
        assert_allclose(sess.run(y), expected)
    for bad in (tf.gather_nd(x, [[-1, 0]]), tf.scatter_nd([[3]], [1.0], [3])):
        with pytest.raises(tf.errors.InvalidArgumentError):
            sess.run(bad)


def test_a_registered_gradient_reads_its_operation_and_placeholders(sess):
    scale, x = tf.placeholder(tf.float32, []), tf.constant([0.5, -2.0])
    name = f"StraightThrough{id(sess)}"
    tf.RegisterGradient(name)(lambda op, g: g * scale * tf.to_float(abs(op.inputs[0]) < 1))
    with sess.graph.gradient_override_map({"Sign": name}):
        y, rows = tf.sign(x), tf.map_fn(tf.sign, x)
    assert sess.run(y).tolist() == [1, -1]
    assert sess.run(tf.gradients([y, rows], x), {scale: 3})[0].tolist() == [6, 0]


def test_a_partial_run_differentiates_what_it_drew_earlier(sess):
    w, reward = tf.Variable(tf.ones([50])), tf.placeholder(tf.float32, [])
    action = tf.nn.dropout(w, 0.5) * w
    step = tf.train.GradientDescentOptimizer(1.0).minimize(reward * action)
    for _ in range(2):
        sess.run(w.initializer)
        handle = sess.partial_run_setup([action, step], [reward])
        drawn = sess.partial_run(handle, action)
        for again in (step, action):
            with pytest.raises(tf.errors.InvalidArgumentError):
                sess.partial_run(handle, again)
        sess.partial_run(handle, step, {reward: 3})
        assert_allclose(w.eval(), 1 - 6 * drawn)


def test_decays_and_the_rarer_optimizers(sess):
    train, step = tf.train, tf.constant(15)
    rates = [
        *(
            train.exponential_decay(2, step, 10, 0.5, True),
            train.inverse_time_decay(2, step, 10, 2),
        ),
        *(train.natural_exp_decay(2, step, 15, 1), train.polynomial_decay(2, step, 10, 1, 2, True)),
        train.piecewise_constant(step, [5, 15], [3.0, 2.0, 1.0]),
    ]
    assert_allclose(sess.run(rates), [1, 0.5, 2 / np.e, 1.0625, 2], 1e-6)
    root = 4.1**0.5
    for optimizer, expected in [
        (train.AdadeltaOptimizer(1.0, 0.5, 2.0, use_locking=True), 1 - 2 * 0.5**0.5),
        (train.FtrlOptimizer(1.0, l1_regularization_strength=0.1), (root - 0.1**0.5 - 1.9) / root),
        (train.AdagradDAOptimizer(1.0, step, l1_regularization_strength=0.1), -0.4 / root),
        (train.AdamOptimizer(0.1, tf.constant(0.5)), 0.9),
    ]:
        update = optimizer.minimize(2 * (w := tf.Variable(1.0)), aggregation_method=2)
        sess.run(tf.variables_initializer([w, *optimizer.variables()]))
        sess.run(update)
        assert w.eval() == pytest.approx(expected, 1e-5)


def test_shared_batch_normalisation_updates_in_turn_and_a_frozen_one_does_not(sess):
    for trainable in (True, True, True, False):
        options = {"training": True, "trainable": trainable, "reuse": tf.AUTO_REUSE}
        tf.layers.batch_normalization([[8.0], [8.0]], momentum=0.5, **options)
    sess.run(tf.global_variables_initializer())
    sess.run(tf.get_collection(tf.GraphKeys.UPDATE_OPS))
    assert sess.run("batch_normalization/moving_mean:0") == 7


def test_layers_keep_known_sizes_and_a_subclass_keeps_its_call(sess):
    class Negated(tf.contrib.rnn.GRUCell):
        def call(self, x, h):
            return tf.negative(super().call(x, h)[0], "mine"), h

    x = tf.placeholder(tf.float32, [None, 4, 4, 3])
    assert tf.layers.conv2d_transpose(x, 2, 3, 2).shape.as_list() == [None, 9, 9, 2]
    outputs, _ = tf.nn.dynamic_rnn(Negated(5), x[:, 0], dtype=tf.float32)
    assert outputs.shape.as_list() == [None, 4, 5]
    assert any(op.name.endswith("mine") for op in sess.graph.get_operations())
