"""`tf.device` places operations, and changes no result."""

import pytest
import torch
from conformance.test_conformance import assert_matches, recorded
from torch import nn

import treefold as td
import treefold.graph as tf
from treefold import loom
from treefold.graph._state.foreign import parameter_of

CASES = [x for x in recorded("graph") + recorded("fold") if "'raises'" not in str(x.values[1])]


@pytest.mark.parametrize(("case", "expected"), [x for x in CASES if "device" not in x.id])
def test_a_case_gives_the_same_on_a_gpu(device, case, expected):
    with tf.Graph().as_default(), tf.Session(), tf.device("/gpu:0"):
        assert_matches(case(td, tf, loom), expected)


def test_training_keeps_its_state_where_it_was_placed(device, count):
    with tf.Graph().as_default(), tf.Session() as sess:
        with tf.device("/cpu:0"):
            table = tf.Variable(tf.ones([5, 2]))
            rows = tf.nn.embedding_lookup(table, [1, 2])
        with tf.device("/gpu:0"):
            weight = tf.Variable(tf.ones([2, 2]))
        with tf.device("/gpu:99"):
            loss = tf.reduce_sum(tf.square(tf.matmul(rows, weight)))
        step = tf.train.MomentumOptimizer(0.01, 0.5).minimize(loss)
        sess.run(tf.global_variables_initializer())
        places = [parameter_of(x).device for x in tf.global_variables()]
        assert places == [torch.device("cpu"), device] * 2
        assert not count or "mm" in dict(dict(count(sess.run, step).where("kernel")).keys())
        assert sess.run(loss) < 16


def test_a_module_on_the_device_runs_there_in_a_session(device):
    layer = nn.Linear(2, 1).to(device)
    with tf.Graph().as_default(), tf.Session() as sess:
        model = td.Compiler.create(td.Vector(2) >> td.Function(layer))
        total = tf.reduce_sum(model.output_tensors[0]) + tf.reduce_sum(layer(tf.ones([1, 2])))
        step, before = tf.train.GradientDescentOptimizer(1).minimize(total), layer.bias.item()
        sess.run(step, model.build_feed_dict([[1, 2], [3, 4]]))
    assert layer.bias.item() == pytest.approx(before - 3)
