"""The normal draws have their mean, and the truncated ones stay within two deviations."""

import treefold.graph as tf


def test_normal_numbers_have_their_mean():
    with tf.Graph().as_default(), tf.Session():
        assert round(tf.random_normal([10000], mean=5.0).eval().mean().item()) == 5


def test_truncated_numbers_lie_within_two_deviations():
    with tf.Graph().as_default(), tf.Session():
        assert abs(tf.truncated_normal([1000]).eval()).max().item() <= 2
