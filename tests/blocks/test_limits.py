"""What TensorFlow Fold could not do."""

import numpy as np
import pytest
import torch
from google.protobuf.descriptor_pb2 import DescriptorProto
from torch import nn

import treefold as td
import treefold.graph as tf


def test_a_chain_of_any_depth_runs_and_differentiates():
    weight, rest = nn.Parameter(torch.tensor(1.0)), td.ForwardDeclaration()
    link = td.Optional(
        td.GetItem(0) >> rest() >> td.Function(lambda x: x + weight).set_output_type([])
    )
    rest.resolve_to(link)
    chain = None
    for _ in range(100_000):
        chain = [chain]
    result = td.Compiler.create(link)([chain, None])
    result.sum().backward()
    assert result.tolist() == [100_000, 0] and weight.grad == 100_000


def test_a_long_fold_runs_and_differentiates(sess):
    start = tf.Variable(0.0)
    model = td.Compiler.create(td.Map(td.Scalar()) >> td.Fold(td.Function(tf.add), start))
    sess.run(start.initializer)
    fetches = [*model.output_tensors, *tf.gradients(model.output_tensors, start)]
    assert sess.run(fetches, model.build_feed_dict([[1.0] * 100_000])) == [100_000, 1]


def test_eval_adds_nothing_to_the_graph_and_reads_the_example_once(sess, graph):
    block = td.Map(td.Vector(1) >> td.FC(1)) >> td.Length()
    block.eval([])
    graph.finalize()
    assert block.eval(iter([[1], [2]])) == 2


def test_layers_and_means_take_float64_and_arrays():
    layer = td.FC(1, None, initializer=np.array([[0.1]]))
    assert layer.output_type == td.TensorType([1])
    result = (td.Map(td.Vector(1, "float64") >> layer) >> td.Mean()).eval([[1], [2]])
    assert result.dtype == np.float64 and result == (0.1 + 0.2) / 2


def test_one_hot_may_stop_at_zero():
    assert td.OneHot(-2, 0).eval(-1, tolist=True) == [0, 1]


def test_the_state_of_one_lstm_feeds_another():
    def lstm(size):
        return td.RNN(td.ScopedLayer(tf.contrib.rnn.BasicLSTMCell(size))) >> td.GetItem(1)

    _, h = (td.Map(td.Map(td.Vector(1)) >> lstm(2)) >> lstm(3)).eval([[[1], [2]], []])
    assert h.shape == (3,)


def test_branches_on_values_are_batched():
    halve = td.While(td.Function(lambda x: x >= 2), td.Function(lambda x: x / 2, name="halve"))
    model = td.Compiler.create(td.Scalar() >> halve)
    assert model([12, 1, 5]).tolist() == [1.5, 1, 1.25]
    assert [x.rows for x in td.explain(model, [12, 1, 5]).steps if x.op == "halve"] == [2, 2, 1]
    with pytest.raises(RuntimeError, match="weave"):
        model.weave(1)


def test_max_depth_counts_operations_in_a_row():
    block = td.Map(td.OneHot(2)) >> td.Fold(td.Function(tf.add), tf.zeros([2]))
    assert [block.max_depth([0] * n) for n in range(3)] == [0, 1, 2]
    with pytest.raises(AssertionError, match="depth 3"):
        td.Compiler.create(block, max_depth=2).build_feed_dict([[0, 0], [0, 0, 0]])


def test_a_message_becomes_nested_dicts():
    data = DescriptorProto(name="a", field=[{"label": "LABEL_REPEATED"}]).SerializeToString()
    tree = td.SerializedMessageToTree("google.protobuf.DescriptorProto").eval(data)
    assert (tree["name"], tree["options"], tree["nested_type"]) == ("a", None, [])
    assert tree["field"][0]["label"] | {"index": 0} == {
        "name": "LABEL_REPEATED",
        "index": 0,
        "number": 3,
    }
