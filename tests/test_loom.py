import pickle
import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close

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


class Mix(loom.LoomOp):
    def __init__(self, weight):
        super().__init__([NUMBER, NUMBER], [NUMBER, NUMBER])
        self.weight = weight

    def instantiate_batch(self, inputs):
        a, b = inputs
        return [tf.tanh(a * self.weight - b), a * tf.sigmoid(b)]


def test_random_calls_agree_with_one_at_a_time(seed):
    rng, starts = random.Random(seed), [np.float32(0.7), np.float32(-0.3), np.float32([1, 2, 3])]
    weight, named, rows = variables = list(map(tf.Variable, starts))
    real = [torch.tensor(x, requires_grad=True) for x in starts]
    ops = {"mix": Mix(weight), "sin": Apply(torch.sin)}
    net = loom.Loom(named_tensors={"named": named}, named_ops=ops, batch_inputs={NUMBER: rows})
    weavers, expected = [net.make_weaver() for _ in range(rng.randint(1, 3))], []
    for weaver in weavers:
        row, number = rng.randrange(3), np.float32(rng.random())
        made = [weaver.named, weaver.batch_input(NUMBER, row), weaver(number)]
        values = dict(zip(made, [real[1], real[2][row], torch.tensor(number)], strict=True))
        for _ in range(rng.randrange(12)):
            (i, a), (j, b) = rng.choices(list(values.items()), k=2)
            if rng.random() < 0.4:
                values[weaver.sin(i)] = a.sin()
            else:
                results = (a * real[0] - b).tanh(), a * b.sigmoid()
                values.update(zip(weaver.mix(i, j), results, strict=True))
        for result in rng.choices(list(values), k=3):
            weaver.add_output(result)
            expected.append(values[result])
    expected, output = torch.stack(expected) + 0 * real[0], net.output_tensor(NUMBER)
    uneven = torch.arange(len(expected)).cos()
    wanted = [expected, *torch.autograd.grad(expected, real, uneven, materialize_grads=True)]
    session, feed = tf.get_default_session(), {net.input_tensor: [x.serialize() for x in weavers]}
    session.run(tf.global_variables_initializer())
    found = session.run([output, *tf.gradients(output, variables, uneven.numpy())], feed)
    assert_close(list(map(torch.tensor, found)), wanted)


def test_a_bad_row_names_its_weaver_and_leaves_the_loom_whole():
    rows = tf.constant([0.0, 1.0])
    net = loom.Loom(named_ops={"exp": Apply(tf.exp)}, batch_inputs={NUMBER: rows})

    def run(*chosen):
        weavers = [net.make_weaver() for _ in chosen]
        for weaver, row in zip(weavers, chosen, strict=True):
            weaver.add_output(weaver.exp(weaver.batch_input(NUMBER, row)))
        return net.output_tensor(NUMBER).eval({net.input_tensor: [x.serialize() for x in weavers]})

    with pytest.raises(Exception, match="has 2 rows, and no row 2") as caught:
        run(0, 2, 1)
    assert caught.value.example_index == 1
    assert np.allclose(run(1, 0), [np.e, 1])
