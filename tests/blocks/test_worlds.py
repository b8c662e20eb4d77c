"""One compiled block as a torch module and as a node of a graph."""

import copy
import itertools
import pickle

import cloudpickle
import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import treefold as td
import treefold.graph as tf

LISTS = [[1.0, 2.0], [], [3.0, -1.0, 0.5]]


def mixed():
    item = (
        td.Scalar()
        >> td.AllOf(td.Identity())
        >> td.Concat()
        >> td.FC(3, tf.tanh)
        >> nn.Linear(3, 2)
    )
    return td.Compiler.create(td.Map(item) >> td.Sum())


def in_session(model, sess, examples=LISTS):
    return torch.tensor(sess.run(model.output_tensors[0], model.build_feed_dict(examples)))


def test_both_kinds_of_optimiser_train_one_set_of_weights(sess):
    model = mixed()
    module_weights = model.layers[0].weight.clone()
    step = tf.train.GradientDescentOptimizer(0.1).minimize(tf.nn.l2_loss(model.output_tensors[0]))
    sess.run(tf.global_variables_initializer())
    assert torch.equal(model.layers[0].weight, module_weights)
    for train in (
        lambda: sess.run(step, model.build_feed_dict(LISTS)),
        lambda: (model(LISTS).sum().backward(), torch.optim.SGD(model.parameters(), 0.1).step()),
    ):
        before = copy.deepcopy(model.state_dict())
        train()
        assert not any(torch.equal(x, before[name]) for name, x in model.state_dict().items())
        assert_close(in_session(model, sess), model(LISTS))


def test_the_parameters_follow_the_last_session_to_initialise_them(sess):
    model, other = mixed(), tf.Session()
    sess.run(tf.global_variables_initializer())
    first = in_session(model, sess)
    other.run(tf.global_variables_initializer())
    assert_close(in_session(model, other), model(LISTS))
    assert torch.equal(in_session(model, sess), first) and not torch.equal(first, model(LISTS))


def test_eval_in_a_new_session_keeps_what_torch_has_trained():
    model = mixed()
    nn.init.ones_(model.variables["0_weights"])
    expected = model(LISTS)[0]
    assert_close(torch.tensor(model.root.eval(LISTS[0], session=tf.Session())), expected)


def test_keys_do_not_depend_on_what_else_was_built():
    first, second = mixed(), mixed()
    second.load_state_dict(first.state_dict())
    assert_close(second(LISTS), first(LISTS))
    assert [*first.state_dict()] == [
        "layers.0.weight",
        "layers.0.bias",
        "variables.0_weights",
        "variables.1_bias",
    ]


def test_a_saver_covers_modules_too(sess, tmp_path):
    model = mixed()
    model.output_tensors  # noqa: B018
    sess.run(tf.global_variables_initializer())
    saver, expected = tf.train.Saver(), model(LISTS)
    path = saver.save(sess, tmp_path / "m")
    for x in model.parameters():
        nn.init.zeros_(x)
    saver.restore(sess, path)
    assert_close(model(LISTS), expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(cloudpickle.dumps(x))])
def test_a_copy_has_weights_of_its_own(duplicate):
    model = mixed()
    expected, twin = model(LISTS), duplicate(model)
    assert_close(twin(LISTS), expected)
    for x in twin.parameters():
        nn.init.zeros_(x)
    assert not twin(LISTS).any() and torch.equal(model(LISTS), expected)


def test_a_deep_copy_does_not_run_on_the_weights_in_a_closure():
    layer = nn.Linear(2, 1)
    model = td.Compiler.create(td.Vector(2) >> td.Function(lambda x: layer(x).tanh()))
    twin = copy.deepcopy(model)
    assert_close(twin.state_dict(), model.state_dict())
    with pytest.raises(RuntimeError, match="deepcopy"):
        twin(LISTS[:1])
    assert_close(pickle.loads(cloudpickle.dumps(model))(LISTS[:1]), model(LISTS[:1]))


def test_a_model_can_change_its_precision():
    model = mixed()
    expected, weaves = model(LISTS), list(map(model.weave, LISTS))
    with torch.autocast("cpu"):
        assert_close(model(LISTS).float(), expected, atol=0.05, rtol=0)
    assert_close(
        [model.double()(x) for x in (LISTS, weaves)], [expected.double()] * 2, atol=1e-6, rtol=0
    )


def test_sequences_and_empty_batches_come_out_in_both_worlds(sess):
    model = td.Compiler.create(td.Map(td.Map((td.Scalar("int32"), td.Void()))))
    examples = [[[(1, 0), (2, 0)], []], [[(3, 0)]]]
    numbers, nothing = model(examples)
    assert (numbers[0][0].tolist(), nothing) == ([1, 2], None)
    for batch, expected in [(examples, [[1, 2, 3], [0, 2, 2, 3], [0, 2, 3]]), ([], [[], [0], [0]])]:
        (((values, inner), outer),) = sess.run(model.output_tensors, model.build_feed_dict(batch))
        assert [x.tolist() for x in (values, inner, outer)] == expected and values.dtype == np.int32


def test_a_block_is_called_from_plain_python_and_its_weights_are_found():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = td.Map(td.Scalar("int64") >> td.Embedding(5, 2)) >> td.Sum()
            self.pool = td.Map(nn.Linear(2, 2)) >> td.Max()

        def forward(self, text):
            return self.pool([self.words(sentence).tanh() for sentence in text])

    module, texts = Outer(), [[[1, 2], [3]], [[4, 4, 0]]]
    weights = list(module.parameters())
    assert len(weights) == 3
    results = td.autobatch(module)(texts), torch.stack(list(map(module, texts)))
    assert_close(*[(x, torch.autograd.grad(x.sum(), weights)) for x in results])
    assert max(step.rows for step in td.explain(td.autobatch(module), texts).steps) == 6


def test_blocks_around_one_module_are_one_operation():
    layer = nn.Linear(1, 1)
    model = td.Compiler.create((td.Vector(1) >> layer, td.Vector(1) >> layer))
    td.check(model, examples := [([1], [2]), ([3], [4])])
    assert [(step.op, step.rows) for step in td.explain(model, examples).steps] == [("Linear", 4)]


@pytest.mark.parametrize("function", [lambda f: f, lambda f: lambda x: f(tf.identity(x))])
def test_dropout_in_a_module_follows_eval(function):
    model = td.Compiler.create(td.Vector(50) >> td.Function(function(nn.Dropout())))
    assert not model([[1] * 50]).all() and (model.eval()([[1] * 50]) == 1).all()


def test_a_function_may_write_to_its_argument():
    block = td.Vector(1) >> td.AllOf(nn.ReLU(inplace=True), td.Function(torch.neg))
    assert block.eval([-1], tolist=True) == ([0], [1])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * np.array([2, 2]),
        lambda x: x * x.get_shape().as_list()[1],
        lambda x: x + x[:, ::-1],
    ],
)
def test_a_function_in_tensorflows_idiom_is_traced(function):
    assert (td.Vector(2) >> td.Function(function)).eval([3, 3], tolist=True) == [6, 6]


def test_workers_record_in_order_with_labels(sess):
    item = td.AllOf(td.Scalar() >> td.Function(tf.square), td.InputTransform(lambda n: -n))
    model = td.Compiler.create(item >> td.Metric("m"))
    with model.multiprocessing_pool(2):
        feed, labels = model.build_feed_dict(range(9), 2, metric_labels=True, ordered=True)
        with pytest.raises(TypeError) as caught:
            model.build_feed_dict([1, 2, 3, None], 2)
    assert labels["m"] == [-n for n in range(9)] and caught.value.example_index == 3
    assert sess.run(model.metric_tensors["m"], feed).tolist() == [n * n for n in range(9)]


def test_a_tensors_rows_can_be_the_examples(sess):
    rows = tf.placeholder(tf.float32, [None, 2])
    model = td.Compiler.create(td.Vector(2) >> td.Function(tf.square), input_tensor=rows)
    assert sess.run(tf.gradients(model.output_tensors, rows)[0], {rows: [[1, 2]]}).tolist() == [
        [2, 4]
    ]


def test_drop_path_makes_one_choice_for_a_whole_run():
    net = td.FractalNet(1, 2, lambda name: td.FC(2, tf.tanh, name=name), drop_path=True)
    model = td.Compiler.create(td.Vector(2) >> net, max_rows=1)
    runs = torch.stack([model([[1, 2], [1, 2]]) for _ in range(20)])
    assert torch.equal(runs[:, 0], runs[:, 1]) and len(runs.unique(dim=0)) > 3
    net.drop_path = False
    assert torch.equal(model([[1, 2]]), model([[1, 2]]))


def test_a_parameter_in_a_traced_function_stays_a_parameter():
    w = nn.Parameter(torch.ones(1))
    model = td.Compiler.create(td.Vector(1) >> td.Function(lambda x: tf.identity(x) * w))
    model([[3]]).backward()
    assert w.grad == 3 and [*model.parameters()] == [w]
    with pytest.raises(TypeError, match="freeze"):
        td.Compiler.create(td.Vector(1) >> td.Function(lambda x: tf.identity(x) * w.exp()))


def test_weights_are_found_where_a_trial_cannot_reach_them():
    table, layer = nn.Embedding(5, 2), nn.Linear(2, 2)
    late = td.Function(lambda x: layer(table(x - 2)), infer_output_type=False).set_output_type(2)
    assert len([*td.Compiler.create(td.Scalar("int64") >> late).parameters()]) == 3
    assert len([*nn.ModuleList([td.Function(lambda x: layer(x))]).parameters()]) == 2


def test_assigned_weights_are_used():
    first, second = mixed(), mixed()
    second.load_state_dict(first.state_dict(), assign=True)
    assert_close(second(LISTS), first(LISTS))


def test_look_alikes_keep_their_meaning(sess):
    assert td.Map(td.Scalar()).eval(itertools.repeat(1, 2), tolist=True) == [1, 1]
    one_hot = td.Compiler.create(td.OneHotFromList([1, 3], strict=False))
    assert one_hot(torch.tensor([3])).tolist() == [[0, 1]]
    with pytest.raises(TypeError, match="float32"):
        td.Function(torch.neg).set_input_type("int64")(torch.tensor(0.5))
    td.FC(3) >> (after := td.Identity())
    assert after.input_type == td.TensorType([3])
    normed = td.Compiler.create(td.Vector(1) >> nn.BatchNorm1d(1)).eval()
    assert_close(in_session(normed, sess, [[2]]), normed([[2]]))


def test_a_copy_leaves_an_unrelated_graph_behind_and_joins_with_its_own_weights(sess):
    tf.random_normal([])  # which pickle cannot take
    model = td.Compiler.create(td.Vector(1) >> nn.Linear(1, 1, bias=False))
    before, twin = in_session(model, sess, [[1]]), pickle.loads(pickle.dumps(model))
    nn.init.zeros_(twin.layers[0].weight)
    assert in_session(twin, sess, [[1]]) == 0 != before


def test_finding_a_functions_type_draws_no_numbers(monkeypatch):
    monkeypatch.setattr("treefold._device.generators.watch_other_threads", lambda: lambda: True)
    state = torch.get_rng_state()
    assert (td.Vector(3) >> td.Function(torch.tanh)).eval([0, 0, 0]).tolist() == [0, 0, 0]
    assert torch.equal(torch.get_rng_state(), state)
