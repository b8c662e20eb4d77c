"""What has been released keeps working: its names and signatures, and the files it stored.

`surface.txt` has what the docs show. It may gain lines, and parameters with defaults.
The files beside it never change.
"""

import inspect
import pkgutil
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from released import SENTENCES, Reader
from torch import nn

import treefold as td
import treefold.graph as tf

HERE = Path(__file__).parent
SURFACE = (HERE / "surface.txt").read_text("utf-8").splitlines()
TREES = [(1, (2, 0)), 2]


def parameters(function):
    def shown(x):
        plain = isinstance(x.default, int | float | str | None) or x.default is x.empty
        return x.replace(annotation=x.empty, default=x.default if plain else ...)

    try:
        return str(inspect.Signature(map(shown, inspect.signature(function).parameters.values())))
    except (TypeError, ValueError):
        return ""


def current(line):
    """A line of `surface.txt` as it would be today. Only some lines pin parameters."""
    name, pinned = re.fullmatch(r"((?:explain\(\))?[\w.]+)(.*)", line).groups()
    path, _, member = name.rpartition(".")
    is_report = path == "explain()"
    owner = type(td.explain(td.autobatch(abs), [1])) if is_report else pkgutil.resolve_name(path)
    x = getattr(owner, member)
    x = getattr(x, "__func__", x) if inspect.isclass(owner) else x
    return name + (pinned and parameters(x))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = td.batched(nn.Embedding(3, 2))
        self.cell = td.batched(td.nn.BinaryTreeLSTM(2, 2))
        self.pool = td.batched(td.nn.ChildSumTreeLSTM(2, 2))

    def forward(self, tree):
        if isinstance(tree, int):
            return self.pool(self.embed(tree), [self.cell(self.embed.weight[0] * 2.0)])
        return self.cell(*map(self, tree))


def in_blocks():
    subtree = td.ForwardDeclaration()
    join = (subtree(), subtree()) >> td.Concat() >> td.FC(2, tf.tanh) >> nn.Linear(2, 2)
    subtree.resolve_to(
        tree := td.OneOf(type, {int: td.Scalar("int32") >> td.Embedding(3, 2), tuple: join})
    )
    return td.Compiler.create(tree >> td.AllOf(td.Identity(), td.Metric("root")))


MODELS = {"plain": lambda: td.autobatch(Encoder()), "blocks": in_blocks}


def trainer():
    w = tf.get_variable("w", initializer=[1.0, -2.0])
    return w, tf.train.AdamOptimizer(0.1).minimize(w * w, tf.train.get_or_create_global_step())


def test_the_public_names_and_signatures_are_pinned():
    assert list(map(current, SURFACE)) == SURFACE


def test_every_exported_name_is_pinned():
    pinned = {line.partition("(")[0] for line in SURFACE}
    assert {f"{x.__name__}.{name}" for x in (td, td.nn, td.loom) for name in x.__all__} <= pinned


def test_stored_weights_and_weaves_give_the_stored_results():
    for name, make in MODELS.items():
        model, stored = make(), torch.load(HERE / f"{name}.pth")
        model.load_state_dict(stored["state"])
        for batch in (TREES, td.load_weaves(HERE / f"{name}-weaves.safetensors")):
            torch.testing.assert_close(model(batch), stored["result"])


def sized():
    layers = nn.Sequential(nn.Embedding(3, 2), td.traced(nn.Softmax(0)), nn.Linear(2, 2))
    return layers, td.autobatch(lambda words: td.ragged(layers(torch.tensor(words))))


def test_weaves_of_version_2_give_the_loops_results():
    layers, model = sized()
    expected = [layers(torch.tensor(words)) for words in ([0], [2, 1, 1], [1, 2])]
    result = model(td.load_weaves(HERE / "sized-weaves.safetensors"))
    torch.testing.assert_close(list(result), expected)


def reader_and_weaves():
    """The model has met the sentences, so it has the vocabulary with which they were stored."""
    reader = Reader()
    for words in SENTENCES:
        reader(words)
    return reader, td.load_weaves(HERE / "reader-weaves.safetensors")


def test_weaves_of_version_3_give_the_loops_results_even_with_a_larger_vocabulary(tmp_path):
    reader, weaves = reader_and_weaves()
    reader(["new"])
    td.save_weaves(weaves, tmp_path / "again")
    expected = torch.stack(list(map(reader, SENTENCES)))
    for batch in (weaves, td.load_weaves(tmp_path / "again")):
        torch.testing.assert_close(td.autobatch(reader)(batch), expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", 0.5),
        ("counts", np.array([1.0, 4.0])),
        ("stop_words", {"a", "of"}),
        ("vocabulary", {"b": 0, "a": 1, "c": 2}),
        ("activation", nn.ReLU()),
    ],
)
def test_weaves_of_version_3_still_know_what_they_read(name, value):
    reader, weaves = reader_and_weaves()
    setattr(reader, name, value)
    with pytest.raises(ValueError, match=f"{name}.*has changed"):
        td.autobatch(reader)(weaves)


def test_each_weave_of_version_3_has_its_own_reads():
    reader, (long, short, _) = reader_and_weaves()
    reader.bonus = 5.0
    torch.testing.assert_close(td.autobatch(reader)([long])[0], reader(SENTENCES[0]))
    with pytest.raises(ValueError, match=r"bonus.*has changed"):
        td.autobatch(reader)([short])


def scoped_trainer():
    """Its optimizers' state had no scope in version 1, where the second one's was `w/Adam_2`."""
    w = tf.get_variable("w", initializer=[1.0, -2.0])
    with tf.variable_scope("first"):
        first = tf.train.AdamOptimizer(0.1).minimize(w * w)
    return w, [first, tf.train.AdamOptimizer(0.01, 0.5).minimize(w)]


def layered_trainer():
    """Up to version 2 its layers were `FC_1`, `FC_1_1` and `FC_1_2`. Now the second is `FC_1_2`."""
    y = tf.ones([1, 1])
    for layer in [td.FC(1, None, tf.constant_initializer(start)) for start in (1.0, 2.0, 3.0)]:
        y = layer(y)
    with tf.variable_scope("step"):
        return y, tf.train.AdamOptimizer(0.1).minimize(y * y)


@pytest.mark.parametrize(
    ("path", "build"),
    [
        ("model-1", trainer),
        ("scoped-version-1", scoped_trainer),
        ("scoped-version-2", scoped_trainer),
        ("layered-version-2", layered_trainer),
        ("layered-version-3", layered_trainer),
    ],
)
def test_a_stored_checkpoint_goes_on_training(path, build):
    assert tf.train.latest_checkpoint(HERE) == str(HERE / "model-1")
    with tf.Graph().as_default():
        (w, step), fresh, restored = build(), tf.Session(), tf.Session()
        tf.train.Saver().restore(restored, HERE / path)
        fresh.run(tf.global_variables_initializer())
        for sess in (fresh, fresh, restored):
            sess.run(step)
        torch.testing.assert_close(restored.run(w), fresh.run(w))
