import numpy as np
import pytest

import treefold.graph as tf


def test_a_long_chain_runs_and_differentiates(sess):
    y = x = tf.constant(0.0, tf.float64)
    for _ in range(10_000):
        y = y + x + 1
    assert sess.run([y, *tf.gradients(y, x)]) == [10_000, 10_001]


def test_a_long_loop_runs_and_differentiates(sess):
    x = tf.constant(2.0)
    _, y = tf.while_loop(lambda i, y: i < 100_000, lambda i, y: (i + 1, y + x), (0, 0.0))
    assert sess.run([y, *tf.gradients(y, x)]) == [200_000, 100_000]


def test_constructs_nest_deeper_than_pythons_blocks():
    def nest(depth, x):
        if not depth:
            return x + 1
        loop = lambda: tf.while_loop(lambda y: y < 1, lambda y: nest(depth - 1, y), [x])  # noqa: E731
        return tf.cond(x < 1, loop, lambda: x)

    assert nest(30, tf.constant(0)).eval() == 1


def test_what_serves_only_an_unwanted_result_does_not_run():
    unfed = tf.placeholder(tf.int32, [])
    wanted, _ = tf.cond(tf.constant(True), lambda: (1, unfed), lambda: (2, unfed))
    counted, _ = tf.while_loop(lambda i, n: i < 3, lambda i, n: (i + 1, n + unfed), (0, 0))
    assert (wanted + counted).eval() == 4


def test_scalar_integers_wrap_around_as_tensors_do(sess):
    big = tf.constant(2**31 - 1)
    assert sess.run([big + 2, big * big]) == sess.run([(big[None] + 2)[0], (big[None] * big)[0]])


def test_a_run_that_fails_changes_no_variable(sess):
    v = tf.Variable(1)
    sess.run(v.initializer)
    with pytest.raises(tf.errors.InvalidArgumentError) as caught:
        sess.run(tf.floordiv(v.assign_add(1), 0, name="halve"))
    assert caught.value.op.name == "halve" and v.eval() == 1


def test_variables_can_be_swapped_and_initialised_from_one_another(sess):
    a = tf.Variable(tf.random_normal([2]))
    b, c = tf.Variable(a.initialized_value() + 1), tf.Variable(a * 2)
    sess.run(tf.global_variables_initializer())
    first, second, third = sess.run([a, b, c])
    assert np.allclose([second, third], [first + 1, first * 2])
    sess.run([a.assign(b), b.assign(a)])
    assert np.array_equal(sess.run([b, a]), [first, second])


def test_a_fed_variable_is_fed_to_every_read():
    v = tf.Variable(1.0)
    _, total = tf.while_loop(lambda i, t: i < 3, lambda i, t: (i + 1, t + v), (0, v.read_value()))
    assert total.eval({v: 2}) == 8


def test_a_nested_key_is_fed_item_by_item(sess):
    state = tf.contrib.rnn.BasicLSTMCell(1).zero_state(1, tf.float32)
    assert sess.run(state.c - state.h, {state: ([[3]], [[1]])}) == 2


def test_operations_join_the_graph_of_their_inputs():
    with tf.Graph().as_default() as other:
        x = tf.ones([2])
    y = tf.nn.dropout(tf.concat([2 * x, [1]], 0), 1.0)
    assert y.eval(session=tf.Session(graph=other)).tolist() == [2, 2, 1]
    assert not tf.get_default_graph().get_operations()


def test_seeded_draws_differ_between_operations_and_iterations(sess):
    tf.set_random_seed(1)
    draws = [tf.random_normal([2]), tf.map_fn(lambda _: tf.random_normal([]), tf.zeros([2]))]
    first = np.ravel(sess.run(draws))
    assert len(set(first)) == 4 and np.array_equal(first, np.ravel(tf.Session().run(draws)))


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("data", "DataLoader"),
        ("contrib.layers.conv2d", "tf.layers"),
        ("math.lgamma", "own functions"),
        ("contrib.crf", "PyTorch"),
        ("cumsum", "own functions"),
    ],
)
def test_a_name_that_is_left_out_says_what_to_use(name, advice):
    with pytest.raises(AttributeError, match=advice):
        eval(f"tf.{name}")
