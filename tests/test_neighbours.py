"""Other threads, debuggers and importers notice nothing of a batch, and it nothing of them."""

import builtins
import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from models import TREES, Encoder, assert_like_loop
from torch import nn
from torch.testing import assert_close

import treefold as td


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def run_script(script):
    paths = f"import sys; sys.path[:0] = {[str(Path(__file__).parent), *sys.path]}\n"
    subprocess.run([sys.executable, "-c", paths + script], check=True)


@pytest.mark.parametrize("how", ["raw", "woven", "fused"])
def test_another_thread_sees_the_model_and_python_unchanged(how):
    layer, seen = nn.Linear(2, 2), set()

    def look():
        twin = pickle.loads(pickle.dumps(layer)) if how == "woven" else copy.deepcopy(layer)
        flags = layer.training, vars(layer)["training"], "training" in vars(nn.Module)
        types = type(layer), type(layer.weight), type(twin.weight), *map(type, vars(twin))
        return builtins.len, flags, frozenset(types)

    @td.batched
    def cell(x):
        seen.add(in_another_thread(look))
        return layer(x.view(len(x), -1)).tanh().sin()

    def example(x):
        seen.add(in_another_thread(look))
        return cell(cell(cell(x)))

    model, batch = td.autobatch(example, fuse=how == "fused"), torch.ones(3, 2)
    model(list(map(model.weave, batch)) if how == "woven" else batch)
    assert seen == {look()}


def test_a_flag_that_another_thread_reads_is_not_the_weaves():
    class Model(nn.Linear):
        def forward(self, x):
            in_another_thread(lambda: self.training)
            return super().forward(x)

    model = td.autobatch(Model(2, 2))
    weave = model.weave(torch.ones(2))
    assert_close(model.eval()([weave]), model(torch.ones(1, 2)))


def test_a_flag_is_noticed_in_a_module_that_has_no_name():
    holder = SimpleNamespace(parts=[nn.Identity()])
    model = td.autobatch(lambda x: x * (2 if holder.parts[0].training else 3))
    weave = model.weave(1)
    holder.parts[0].eval()
    with pytest.raises(ValueError, match="training flag"):
        model([weave])


def test_a_left_over_normal_deviate_counts_as_a_draw():
    np.random.seed(0)
    np.random.randn()  # which makes two
    with pytest.raises(RuntimeError, match="random numbers"):
        td.autobatch(lambda _: np.random.randn()).weave(0)


def test_results_are_right_when_imported_under_a_debugger():
    run_script(
        """if True:
        import torch
        def trace(frame, event, arg):
            if "treefold" in frame.f_code.co_filename:
                frame.f_locals
                return trace
        sys.settrace(trace)
        import models
        models.assert_like_loop(models.Encoder(), models.TREES * 40)
        sys.settrace(None)
        models.assert_like_loop(models.Encoder(), models.TREES * 40)
        """
    )


@pytest.mark.parametrize("count", [1, 2, 100])
def test_reference_counts_that_tell_nothing_change_no_value(count, monkeypatch):
    monkeypatch.setattr("treefold._record.pool.getrefcount", lambda _: count)
    assert_like_loop(Encoder().double(), TREES * 40)


def test_the_blocks_and_the_graph_load_when_first_used():
    run_script(
        """if True:
        import treefold as td
        td.autobatch(abs)([1])
        assert not {"treefold._blocks", "treefold.graph", "treefold._loom"} & set(sys.modules)
        assert "Map" in dir(td) and td.Map and td.graph.constant
        """
    )
