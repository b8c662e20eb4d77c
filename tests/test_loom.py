import pickle

import numpy as np
import pytest
import torch

import treefold.graph as tf
from treefold import loom

NUMBER = loom.TypeShape("float32", ())


class Apply(loom.LoomOp):
    def __init__(self, function):
        super().__init__([NUMBER], [NUMBER])
        self.function = function

    def instantiate_batch(self, inputs):
        return [self.function(*inputs)]


@pytest.fixture(autouse=True)
def _session():
    with tf.Graph().as_default(), tf.Session():
        yield


def test_a_weaver_from_a_dry_run_goes_on_in_the_real_loom():
    ops = {"exp": Apply(torch.exp)}
    weaver = loom.Loom(named_ops=ops, dry_run=True).make_weaver()
    weaver.add_output(one := weaver.exp(weaver(np.float32(0))))
    real = loom.Loom(named_ops=ops, max_depth=2)
    weaver = real.deserialize_weaver(pickle.loads(pickle.dumps(weaver.serialize())))
    feed = weaver.build_feed_dict([e := weaver.exp(one)])
    assert np.allclose(real.output_tensor(NUMBER).eval(feed), [1, np.e]) and weaver.deepest == 2
    with pytest.raises(AssertionError, match="max_depth"):
        weaver.exp(e)


def test_misuse_is_refused():
    with pytest.raises(ValueError, match="a result of cut"):
        loom.Loom(named_ops={"cut": Apply(tf.to_int32)})
    net, other = (loom.Loom(named_ops={name: Apply(tf.exp)}) for name in "ab")
    with pytest.raises(NameError):
        net.make_weaver().op("b", [])
    with pytest.raises(TypeError, match="no result"):
        net.make_weaver().a(1.0)
    with pytest.raises(ValueError, match="other operations"):
        net.output_tensor(NUMBER).eval({net.input_tensor: other.make_weaver().serialize()})
