import numpy as np
import pytest
from numpy.testing import assert_allclose

import treefold.graph as tf


def test_a_fed_value_between_x_and_y_is_used_and_passed_through():
    x = tf.constant(0.3)
    middle = tf.tanh(x)
    (gradient,) = tf.gradients(middle * middle, x)
    assert_allclose(gradient.eval({middle: 0.5}), 2 * 0.5 * (1 - 0.5**2))


def test_an_entry_needs_only_its_own_paths():
    unfed, a = tf.placeholder(tf.float32, []), tf.constant(3.0)
    b = unfed * 2
    for_a, for_b = tf.gradients([a * a, b * b], [a, b])
    assert (for_a.eval(), for_b.eval({b: 4})) == (6, 8)


def test_an_alias_has_a_gradient_of_its_own(sess):
    x = tf.constant(1.0)
    alias = tf.identity(x)
    assert sess.run(tf.gradients(2 * x + 3 * alias, [x, alias, x])) == [5, 3, 5]


def test_lookups_in_loops_and_branches_stay_sparse(sess):
    table, flag = tf.Variable(np.ones([5, 1], "f")), tf.placeholder(tf.bool, [])
    rows = tf.map_fn(
        lambda i: tf.gather(table, i) * tf.to_float(i), tf.constant([4, 2, 4]), tf.float32
    )
    extra = tf.cond(flag, lambda: tf.gather(table, 0), lambda: tf.zeros([1]))
    (gradient,) = tf.gradients([rows, extra], table)
    sess.run(table.initializer)
    values, indices, shape = sess.run(gradient, {flag: False})
    assert (values.tolist(), indices.tolist(), list(shape)) == ([[4], [2], [4]], [4, 2, 4], [5, 1])
    assert gradient.indices.eval({flag: True}).tolist() == [4, 2, 4, 0]
    assert isinstance(tf.gradients([rows, table * 2], table)[0], tf.Tensor)


def test_a_gradient_inside_a_loop_stays_within_its_iteration():
    w = tf.constant(2.0)

    def body(i, h, total):
        return i + 1, h * w, total + tf.gradients(h * w, w)[0]

    assert tf.while_loop(lambda i, *_: i < 3, body, (0, 1.0, 0.0))[2].eval() == 1 + 2 + 4


def test_an_optimizer_can_step_inside_a_loop(sess):
    w = tf.Variable(8.0)

    def body(i):
        with tf.control_dependencies([tf.train.GradientDescentOptimizer(0.25).minimize(w * w)]):
            return i + 1

    sess.run([w.initializer, tf.while_loop(lambda i: i < 3, body, [0])])
    assert w.eval() == 1


def test_a_loss_that_is_built_after_its_step_is_still_the_one_before(sess):
    w = tf.Variable(3.0)
    step = tf.train.GradientDescentOptimizer(1.0).minimize(w * w)
    sess.run(w.initializer)
    assert sess.run([step, w * w])[1] == 9


def test_a_read_after_a_sparse_step_sees_it(sess):
    table = tf.Variable([[1.0], [2.0]])
    step = tf.train.GradientDescentOptimizer(1.0).minimize(tf.gather(table, [1, 1]))
    with tf.control_dependencies([step]):
        after = table.read_value()
    sess.run(table.initializer)
    assert after.eval().tolist() == table.eval().tolist() == [[1], [0]]


@pytest.mark.parametrize("back_prop", [True, False])
def test_back_prop_decides_whether_a_loop_has_gradients(back_prop):
    x = tf.ones([2])
    (gradient,) = tf.gradients([tf.map_fn(tf.square, x, back_prop=back_prop), x], x)
    assert gradient.eval().tolist() == [1 + 2 * back_prop] * 2


def test_feeding_a_value_that_is_passed_through_leaves_its_source_alone(sess):
    x = tf.constant([1.0, 2.0])
    source = tf.nn.relu(x)
    passed = tf.identity(source)
    loss = tf.reduce_sum(passed * passed + source * source)
    assert sess.run([loss, tf.gradients(loss, x)], {passed: [5, 5]})[0] == 55


def test_a_lookup_that_only_an_untaken_branch_uses_keeps_its_rows(sess):
    table = tf.constant([[1.0], [2.0], [3.0]])
    rows = tf.gather(table, [0, 2])
    y = tf.cond(tf.constant(False), lambda: tf.reduce_sum(rows), lambda: 0.0)
    values, indices, _ = sess.run(tf.gradients(y, table)[0])
    assert (values.tolist(), indices.tolist()) == ([[0], [0]], [0, 2])


def test_a_negative_base_sends_nothing_to_the_exponent():
    power = tf.constant(2.0)
    assert_allclose(tf.gradients([-2.0, 3.0] ** power, power)[0].eval(), 9 * np.log(3), 1e-6)


def test_a_gradient_inside_a_loop_does_not_follow_an_array_into_earlier_iterations():
    x = tf.constant(2.0)

    def body(i, array):
        return i + 1, array.write(i + 1, tf.gradients(array.read(i) * x, x)[0] * x)

    start = tf.TensorArray(tf.float32, 4, clear_after_read=False).write(0, 1.0)
    _, array = tf.while_loop(lambda i, _: i < 3, body, (0, start))
    assert array.stack().eval().tolist() == [1, 2, 4, 8]


def test_a_loop_without_back_prop_cuts_only_its_own_array():
    x = tf.constant(2.0)
    array = tf.TensorArray(tf.float32, 1, clear_after_read=False).write(0, x * x)
    cut = tf.while_loop(lambda _: False, lambda a: a, [array], back_prop=False)
    assert tf.gradients(cut.read(0) + array.read(0), x)[0].eval() == 4


def test_a_later_loop_sees_the_weights_from_before_the_step(sess):
    w = tf.Variable(3.0)
    step = tf.train.GradientDescentOptimizer(1.0).minimize(w * w)
    sess.run(w.initializer)
    assert sess.run([step, tf.map_fn(lambda x: x * w, tf.ones([1]))])[1] == 3


def test_cross_entropies_keep_their_digits():
    small = tf.nn.sigmoid_cross_entropy_with_logits(labels=[0.0], logits=[-17.0])
    assert_allclose(small.eval(), np.exp(-17), 1e-5)
    logits = tf.constant([1e8, 1e8])
    loss = tf.nn.softmax_cross_entropy_with_logits(labels=[0.0, 0.0], logits=logits)
    assert tf.gradients(loss, logits)[0].eval().tolist() == [0.5, 0.5]
