"""What a release pickled or saved opens, and gives the values and gradients that it gave."""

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

FOLDER = Path(__file__).parent / "b897a72"


@pytest.fixture(autouse=True)
def _own_graph():
    with tf.Graph().as_default():
        yield


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", MODELS)
def test_weaves_and_schedules_run_on_a_new_model(name, tmp_path):
    model, stored = MODELS[name](), torch.load(FOLDER / f"{name}.pth")
    model.load_state_dict(stored["state"])
    weaves, schedule = unpickled(f"{name}-weaves")
    td.save_weaves(weaves, tmp_path / "again")
    files = map(td.load_weaves, [FOLDER / f"{name}-weaves.safetensors", tmp_path / "again"])
    for batch in (weaves, schedule, *files, pickle.loads(pickle.dumps(weaves))):
        assert_close(outcome(model, batch), stored["outcome"])
    doubled = outcome(model.double(), weaves)
    assert_close(doubled, stored["outcome"], check_dtype=False, atol=1e-4, rtol=1e-4)


def test_a_stored_weave_still_knows_the_flag_that_it_read():
    for weaves in unpickled("plain-weaves")[0], td.load_weaves(FOLDER / "plain-weaves.safetensors"):
        with pytest.raises(ValueError, match="training flag"):
            MODELS["plain"]().eval()(weaves)


@pytest.mark.parametrize("name", MODELS)
def test_a_pickled_model_goes_on(name):
    if name == "layers" and sys.version_info[:2] != (3, 11):
        pytest.skip("cloudpickle stores bytecode, which only the same Python can run")
    model, stored = unpickled(f"{name}-model"), torch.load(FOLDER / f"{name}.pth")
    assert_close(model.state_dict(), stored["state"])
    assert len(released.tensors_in(model([]))) <= len(stored["outcome"])
    for batch in (TREES, list(map(model.weave, TREES)), unpickled(f"{name}-weaves")[0]):
        assert_close(outcome(model, batch), stored["outcome"])


def test_smaller_things():
    stored = unpickled("others")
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


def test_a_pickle_opens_before_treefold_is_imported():
    script = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))[0])"
    command = [sys.executable, "-c", script, FOLDER / "blocks-weaves.pickle"]
    assert subprocess.check_output(command, text=True).count("<Weave of") == len(TREES)
