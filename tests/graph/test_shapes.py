"""Static shapes agree with the run, and what a build refuses, a run refuses too."""

import random

import numpy as np
import pytest
from numpy.testing import assert_allclose

import treefold.graph as tf

X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("f")
MASK = np.array([True, False, True])
AGREE = {
    "broadcast": (lambda x: x + tf.ones([5, 1, 1, 4]), X + np.ones([5, 1, 1, 4])),
    "sum": (lambda x: tf.reduce_sum(x, [0, -1], True), X.sum((0, 2), keepdims=True)),
    "prod": (lambda x: tf.reduce_prod(x, [2, 0]), X.prod((0, 2))),
    "no axes": (lambda x: tf.reduce_max(x, []), X),
    "empty max": (lambda x: tf.reduce_max(x[:0], 0), np.full([3, 4], -np.inf)),
    "norm": (lambda x: tf.norm(x, np.inf, 1), abs(X).max(1)),
    "argmin": (lambda x: tf.argmin(x, -1), X.argmin(-1)),
    "matmul": (lambda x: tf.matmul(x, x[0], transpose_b=True), X @ X[0].T),
    "reshape": (lambda x: tf.reshape(x, [tf.shape(x)[0], -1]), X.reshape(2, -1)),
    "transpose": (lambda x: tf.transpose(x, [2, 0, 1]), X.transpose(2, 0, 1)),
    "squeeze": (lambda x: tf.squeeze(tf.expand_dims(x, -2), 2), X),
    "concat": (lambda x: tf.concat([x, x[:, :1]], -2), np.concatenate([X, X[:, :1]], 1)),
    "split": (lambda x: tf.split(x, [1, -1], 2)[1], X[..., 1:]),
    "unstack": (lambda x: tf.unstack(x, 3, 1)[2], X[:, 2]),
    "slice": (lambda x: tf.slice(x, [1, 0, 1], [1, -1, 2]), X[1:, :, 1:3]),
    "tile": (lambda x: tf.tile(x, [1, 0, 2]), np.tile(X, [1, 0, 2])),
    "gather": (lambda x: tf.gather(x, [[3], [0]], axis=-1), X.take([[3], [0]], -1)),
    "mask": (lambda x: tf.boolean_mask(x, MASK, 1), X[:, MASK]),
    "where": (lambda x: tf.where([True, False], x, -x), np.stack([X[0], -X[1]])),
    "segments": (lambda x: tf.unsorted_segment_sum(x, np.zeros([2, 3], "i"), 1)[0], X.sum((0, 1))),
    "map": (lambda x: tf.map_fn(tf.transpose, x), X.transpose(0, 2, 1)),
}
MISFITS = {
    "broadcast": lambda x: x + tf.ones([3]),
    "axis": lambda x: tf.reduce_sum(x, 3),
    "add_n": lambda x: tf.add_n([x, tf.ones([4])]),
    "matmul": lambda x: tf.matmul(x, x),
    "vector": lambda x: tf.matmul(x, x[0, 0]),
    "reshape": lambda x: tf.reshape(x, [5, -1]),
    "squeeze": lambda x: tf.squeeze(x, 0),
    "split": lambda x: tf.split(x, 2, 1),
    "unstack": lambda x: tf.unstack(x, 3),
    "slice": lambda x: tf.slice(x, [0, 0, 2], [1, 1, 3]),
    "tile": lambda x: tf.tile(x, [2, 2]),
    "index": lambda x: x[2],
    "mask": lambda x: tf.boolean_mask(x, MASK),
    "where": lambda x: tf.where(x > 0, x, x[:1]),
    "clip": lambda x: tf.clip_by_value(x[0], x, x),
    "segments": lambda x: tf.segment_sum(x, [0, 0, 1]),
    "unique": lambda x: tf.unique(x),
    "labels": lambda x: tf.nn.sparse_softmax_cross_entropy_with_logits(labels=[[0]], logits=x),
    "pred": lambda x: tf.cond(x[0, 0, :1] > 0, lambda: 1, lambda: 2),
    "assign": lambda x: tf.assign(tf.Variable(X[:1]), x),
    "set_shape": lambda x: (y := x + 1).set_shape([2, 3, 5]) or y,
    "loop": lambda x: tf.while_loop(lambda y: True, lambda y: x, [X[:1]], maximum_iterations=1),
}
KNOWLEDGE = [[2, 3, 4], [None, 3, None], [None] * 3, None]


@pytest.mark.parametrize("shape", KNOWLEDGE, ids=str)
@pytest.mark.parametrize("name", AGREE)
def test_a_result_has_its_static_shape(name, shape):
    (build, expected), x = AGREE[name], tf.placeholder(tf.float32, shape)
    result = build(x)
    assert_allclose(actual := result.eval({x: X}), expected, atol=1e-5)
    assert actual.shape == expected.shape and result.shape.is_compatible_with(actual.shape)
    assert result.shape.is_fully_defined() or shape != KNOWLEDGE[0] or name == "mask"


@pytest.mark.parametrize("name", MISFITS)
def test_a_misfit_fails_at_build_or_else_in_the_run(name, sess):
    with pytest.raises(ValueError):
        MISFITS[name](tf.constant(X))
    result = MISFITS[name](x := tf.placeholder(tf.float32))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"built at .*test_shapes.py:\d+"):
        sess.run(result, {x: X})


def test_indexing_is_numpys(seed):
    rng = random.Random(seed)

    def bound():
        return rng.choice([None, *range(-5, 6)])

    def part():
        step = rng.choice([None, 2, -1, -2])
        return rng.choice([rng.randrange(-2, 2), None, slice(bound(), bound(), step)])

    def at_run_time(x):
        if isinstance(x, slice):
            return slice(*map(at_run_time, (x.start, x.stop, x.step)))
        return tf.placeholder_with_default(x, []) if isinstance(x, int) else x

    key = [part() for _ in range(rng.randrange(4))]
    key.insert(rng.randrange(len(key) + 1), ...)
    expected, x = X[tuple(key)], tf.constant(X)
    assert x[tuple(key)].shape == expected.shape
    for index in (key, map(at_run_time, key)):
        assert np.array_equal(x[tuple(index)].eval(), expected)


def test_sizes_that_follow_from_constants_are_known_and_fed_ones_are_not():
    rows, columns, _ = tf.unstack(tf.shape(X))
    assert tf.zeros([rows + 0, columns * 2]).shape == [2, 6]
    assert tf.reduce_sum(X, tf.range(2)).shape == [4]
    assert tf.zeros([tf.placeholder_with_default(2, [])]).shape.as_list() == [None]
    assert tf.zeros([tf.placeholder(tf.int32)]).shape.as_list() == [None]
    with pytest.raises(ValueError, match="cannot be fed"):
        tf.reduce_sum(X, axis := tf.constant(0)).eval({axis: 1})


def test_a_branch_knows_only_what_both_arrays_share():
    def array(value, dtype=tf.float32):
        return lambda: tf.TensorArray(dtype, 1).write(0, value)

    assert tf.cond(tf.constant(False), array([1]), array([1, 2])).stack().shape == [1, None]
    with pytest.raises(ValueError, match="dtype"):
        tf.cond(tf.constant(False), array(1), array(1, tf.int32))
