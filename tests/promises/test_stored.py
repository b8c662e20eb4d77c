"""What a release pickled or saved opens, and gives the values and gradients that it gave."""

import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import released
import torch
from released import MODELS, NUMBER, TREES, outcome
from torch.testing import assert_close

import treefold as td
import treefold.graph as tf
from treefold import loom

HERE = Path(__file__).parent
RELEASES = ["b897a72", "812cf98"]
STORED = [(x, name) for x in RELEASES for name in MODELS if (x, name) != ("b897a72", "traced")]


@pytest.fixture(autouse=True)
def _own_graph():
    with tf.Graph().as_default():
        yield


def unpickled(release, name):
    return pickle.loads((HERE / release / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize(("release", "name"), STORED)
def test_weaves_and_schedules_run_on_a_new_model(release, name, tmp_path):
    model, stored = MODELS[name](), torch.load(HERE / release / f"{name}.pth")
    model.load_state_dict(stored["state"])
    weaves, schedule = unpickled(release, f"{name}-weaves")
    td.save_weaves(weaves, tmp_path / "again")
    files = map(td.load_weaves, [HERE / release / f"{name}-weaves.safetensors", tmp_path / "again"])
    for batch in (weaves, schedule, *files, *pickle.loads(pickle.dumps((weaves, schedule)))):
        assert_close(outcome(model, batch), stored["outcome"])
    doubled = outcome(model.double(), weaves)
    assert_close(doubled, stored["outcome"], check_dtype=False, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_weave_still_knows_the_flag_that_it_read(release):
    saved = td.load_weaves(HERE / release / "plain-weaves.safetensors")
    for weaves in unpickled(release, "plain-weaves")[0], saved:
        with pytest.raises(ValueError, match="training flag"):
            MODELS["plain"]().eval()(weaves)


@pytest.mark.parametrize(("release", "name"), STORED)
def test_a_pickled_model_goes_on(release, name):
    if name == "layers" and sys.version_info[:2] != (3, 11):
        pytest.skip("cloudpickle stores bytecode, which only the same Python can run")
    model, stored = unpickled(release, f"{name}-model"), torch.load(HERE / release / f"{name}.pth")
    assert_close(model.state_dict(), stored["state"])
    assert len(released.tensors_in(model([]))) <= len(stored["outcome"])
    for batch in (TREES, list(map(model.weave, TREES)), unpickled(release, f"{name}-weaves")[0]):
        assert_close(outcome(model, batch), stored["outcome"])


@pytest.mark.parametrize("release", RELEASES)
def test_smaller_things(release):
    stored = unpickled(release, "others")
    assert list(stored["sampler"]) == [[0, 2], [1, 3]]
    assert stored["ragged"].sum().tolist() == [0, 3]
    one = torch.ones(())
    assert (
        stored["operation"](released.Pair(one, one), stored["shared"], how="neg")["mixed"] == -1.5
    )
    assert len(stored["collate"]([1, 2])) == 2
    net = loom.Loom(named_ops={"exp": released.Exp()})
    weaver = net.deserialize_weaver(stored["weaver"])
    feed = weaver.build_feed_dict([weaver.exp(1)])
    assert np.allclose(tf.Session().run(net.output_tensor(NUMBER), feed), [1, np.e])


def test_pickled_public_functions_and_classes_are_todays():
    stored = unpickled("812cf98", "others")
    assert stored["functions"] and stored["classes"]
    assert all(x is getattr(td, x.__name__) for x in stored["functions"] + stored["classes"])
    assert td.autobatch(lambda x, y: x + y)([10, 20], y=stored["each"]).tolist() == [11, 22]


@pytest.mark.parametrize("release", RELEASES)
def test_a_pickle_opens_before_treefold_is_imported(release):
    script = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))[0])"
    command = [sys.executable, "-c", script, HERE / release / "blocks-weaves.pickle"]
    assert subprocess.check_output(command, text=True).count("<Weave of") == len(TREES)


def test_importing_treefold_invents_no_module():
    script = """import sys, treefold
ours = [x for name, x in sys.modules.items() if name.startswith("treefold")]
print([x for x in ours if not vars(x).get("__file__")])"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def private_names_in_pickle(x):
    found = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("treefold") and "._" in f"{module}.{name}":
                found.add(f"{module}.{name}")
            return super().find_class(module, name)

    Unpickler(io.BytesIO(pickle.dumps(x))).load()
    return found


@pytest.mark.parametrize("name", MODELS)
def test_new_pickles_of_weaves_and_schedules_name_nothing_private(name):
    model = MODELS[name]()
    weaves = [model.weave(tree) for tree in TREES]
    assert not private_names_in_pickle([weaves, model.collate(TREES), model.collate(weaves)])


@pytest.mark.parametrize("name", ["plain", "method", "traced"])
def test_new_pickles_of_models_name_nothing_private(name):
    model = MODELS[name]()
    model(TREES)
    assert not private_names_in_pickle(model)
    empty, expected = (x([]) for x in (pickle.loads(pickle.dumps(model)), model))
    assert_close(released.tensors_in(empty), released.tensors_in(expected))
    assert type(empty) is type(expected)


THINGS = {
    "ragged": lambda: td.Ragged.from_padded(torch.ones(2, 2), [1, 2]),
    "sampler": lambda: td.BalancedSampler([1, 2], 2),
    "cells": lambda: [getattr(td.nn, name)(2, 2) for name in td.nn.__all__],
    "each": lambda: td.each([1, 2]),
    "functions": lambda: [td.autobatch, td.fork, td.ragged, td.Ragged.sum, td.Autobatch],
    "shared": lambda: td.shared(0.5),
    "operations": lambda: [released.blend, td.batched(torch.neg), td.traced(torch.nn.Tanh())],
}


@pytest.mark.parametrize("name", THINGS)
def test_new_pickles_of_smaller_things_name_nothing_private(name):
    assert not private_names_in_pickle(THINGS[name]())
